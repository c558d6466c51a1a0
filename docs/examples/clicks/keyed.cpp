// Trains the click model with hashed keys, each of P ranks on its share of every batch. The ranks
// are threads, or the processes of mpirun if that started the program.
#include <charconv>
#include <cstdlib>

#include "keyed_model.hpp"
#include "train.hpp"

#if defined(CLICKS_HAS_MPI)
#include <rankops/comm/mpi.hpp>
#endif

namespace clicks {
namespace {

struct KeyedJob {
  int nranks = 0;
  Job logs;
};

KeyedJob read_keyed_job(int argc, char** argv, bool speaks) {
  constexpr const char* usage = "the arguments are P [DIR], for P ranks from 1 to 1024";
  const option options[] = {{}};
  KeyedJob job;
  if (getopt_long(argc, argv, "", options, nullptr) != -1) throw std::runtime_error(usage);
  if (argc == optind || argc > optind + 2) throw std::runtime_error(usage);
  const char* const end = argv[optind] + std::strlen(argv[optind]);
  if (std::from_chars(argv[optind], end, job.nranks).ptr != end || job.nranks < 1 ||
      job.nranks > 1024) {
    throw std::runtime_error(usage);
  }
  read_logs(job.logs, argv[optind + 1], speaks);
  return job;
}

template <rankops::Communicator Comm>
void train_keyed(Comm& comm, const KeyedJob& job) {
  const bool speaks = comm.rank() == 0;
  Machine machine;
  KeyedModel model(machine, comm);
  const Log<float> train(machine, job.logs.train);
  const Log<float> test(machine, job.logs.test);
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    run_epoch(epoch, job.logs.train, speaks, [&](const Batch& batch) {
      const Batch own = share_of(job.logs.train, batch, comm.size(), comm.rank());
      return model.train(train[own], batch.rows(), optimizer);
    });
  }
  if (speaks) {
    std::cout << "rank 0 of " << comm.size() << " holds " << model.table.size() << " keys"
              << std::endl;
  }
  run_test(job.logs.test, speaks, [&](const Batch& batch) {
    return model.score(test[share_of(job.logs.test, batch, comm.size(), comm.rank())]);
  });
}

/// By what the launchers of Open MPI, MPICH and Slurm set.
bool started_by_mpirun() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

void train_on_processes([[maybe_unused]] int argc, [[maybe_unused]] char** argv) {
#if defined(CLICKS_HAS_MPI)
  MPI_Init(&argc, &argv);
  try {
    rankops::MpiComm comm(MPI_COMM_WORLD);
    const KeyedJob job = read_keyed_job(argc, argv, comm.rank() == 0);
    if (job.nranks != comm.size()) {
      throw std::runtime_error("P is " + std::to_string(job.nranks) + ", but mpirun started " +
                               std::to_string(comm.size()) + " processes");
    }
    train_keyed(comm, job);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
#else
  throw std::runtime_error("mpirun started this program, but it was built without MPI");
#endif
}

void train_on_threads(int argc, char** argv) {
  const KeyedJob job = read_keyed_job(argc, argv, true);
  rankops::run_ranks(job.nranks, [&](rankops::ThreadComm& comm) { train_keyed(comm, job); });
}

}  // namespace
}  // namespace clicks

int main(int argc, char** argv) try {
  using namespace clicks;
  started_by_mpirun() ? train_on_processes(argc, argv) : train_on_threads(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
