// Trains the click model on one GPU, or on two if there are two, with a thread for each.
#define CLICKS_ON_CUDA

#include <rankops/cuda/nccl.cuh>
#include <thread>

#include "train.hpp"

namespace {

[[noreturn]] void give_up(const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  std::_Exit(1);  // the other rank would wait for this one until its timeout
}

void check(ncclResult_t status) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw rankops::CommError(ncclGetErrorString(status));
}

void train_on(int rank, int nranks, const ncclUniqueId& id, const clicks::Job& job) try {
  clicks::check(cudaSetDevice(rank));
  // A blocking communicator would wait for a missing rank inside NCCL, where no timeout reaches.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t handle = nullptr;
  check(ncclCommInitRankConfig(&handle, nranks, id, rank, &config));
  rankops::NcclComm comm(handle);
  clicks::train(comm, job);
  ncclCommDestroy(handle);
} catch (const std::exception& error) {
  give_up(error);
}

}  // namespace

int main(int argc, char** argv) try {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    throw std::runtime_error("no GPU is available");
  }
  cudaDeviceProp properties{};
  clicks::check(cudaGetDeviceProperties(&properties, 0));
  std::cout << "running on " << properties.name << '\n';
  const clicks::Job job = clicks::read_job(argc, argv, true);

  const int nranks = std::min(devices, 2);
  ncclUniqueId id;
  check(ncclGetUniqueId(&id));
  std::jthread ranks[2];
  for (int rank = 0; rank < nranks; ++rank) {
    ranks[rank] = std::jthread(train_on, rank, nranks, std::cref(id), std::cref(job));
  }
} catch (const std::exception& error) {
  give_up(error);
}
