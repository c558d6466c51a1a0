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

void train_on(int device, ncclComm_t handle, const clicks::Job& job) try {
  clicks::check(cudaSetDevice(device));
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
  ncclComm_t handles[2] = {};
  if (const ncclResult_t status = ncclCommInitAll(handles, nranks, nullptr);
      status != ncclSuccess) {
    throw std::runtime_error(ncclGetErrorString(status));
  }
  std::jthread ranks[2];
  for (int rank = 0; rank < nranks; ++rank) {
    ranks[rank] = std::jthread(train_on, rank, handles[rank], std::cref(job));
  }
} catch (const std::exception& error) {
  give_up(error);
}
