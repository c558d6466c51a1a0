// Trains the click model with hashed keys, each of P ranks on its share of every batch. The ranks
// are threads, or the processes of mpirun if that started the program. It can also save the model
// after each epoch, and resume or score a saved one on any number of ranks.
#include <charconv>
#include <cstdlib>
#include <rankops/checkpoint.hpp>

#include "keyed_model.hpp"
#include "train.hpp"

#if defined(CLICKS_HAS_MPI)
#include <rankops/comm/mpi.hpp>
#endif

namespace clicks {
namespace {

struct KeyedJob {
  int nranks = 0;
  int last_epoch = epochs;
  const char* load_from = nullptr;
  const char* save_to = nullptr;
  Job logs;
};

constexpr const char* keyed_usage =
    "the arguments are P [DIR] [--epochs N] [--save MODEL] [--resume MODEL], or P [DIR] --score "
    "MODEL, where P and N are from 1 to 1024";

int count_from(std::string_view text) {
  int count = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1 || count > 1024) {
    throw std::runtime_error(keyed_usage);
  }
  return count;
}

KeyedJob read_keyed_job(int argc, char** argv, bool speaks) {
  const option options[] = {{"epochs", required_argument, nullptr, 'e'},
                            {"save", required_argument, nullptr, 's'},
                            {"resume", required_argument, nullptr, 'r'},
                            {"score", required_argument, nullptr, 'c'},
                            {}};
  KeyedJob job;
  bool scores = false;
  bool trains = false;
  for (int found = 0; (found = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
    (found == 'c' ? scores : trains) = true;
    if (found == '?' || (scores && trains)) throw std::runtime_error(keyed_usage);
    if (found == 'e') job.last_epoch = count_from(optarg);
    if (found == 's') job.save_to = optarg;
    if (found == 'r' || found == 'c') job.load_from = optarg;
  }
  if (scores) job.last_epoch = 0;
  if (argc == optind || argc > optind + 2) throw std::runtime_error(keyed_usage);
  job.nranks = count_from(argv[optind]);
  read_logs(job.logs, argv[optind + 1], speaks);
  return job;
}

/// All that training needs to go on: the weights, the optimiser's state, and how far it has come.
template <rankops::Communicator Comm>
rankops::Checkpoint checkpoint_of(KeyedModel<Comm>& model, int& epochs_done) {
  rankops::Checkpoint checkpoint;
  const auto add = [&](const std::string& name, const Parameter<float>& parameter) {
    checkpoint.add(name, parameter.value.view());
    checkpoint.add(name + ".state", parameter.state.view());
  };
  add("fc.weight", model.dense.fc_weight);
  add("fc.bias", model.dense.fc_bias);
  add("attention", model.dense.attention);
  add("head.weight", model.dense.head_weight);
  add("head.bias", model.dense.head_bias);
  checkpoint.add("queries", model.queries);
  checkpoint.add("documents", model.documents);
  checkpoint.add("epochs_done", View<int>(&epochs_done, {}));
  return checkpoint;
}

template <rankops::Communicator Comm>
void train_keyed(Comm& comm, const KeyedJob& job) {
  const bool speaks = comm.rank() == 0;
  Machine machine;
  KeyedModel model(machine, comm);
  const Log<float> train(machine, job.logs.train);
  const Log<float> test(machine, job.logs.test);
  int epoch = 0;
  const rankops::Checkpoint checkpoint = checkpoint_of(model, epoch);
  if (job.load_from != nullptr) {
    checkpoint.load(machine.context, comm, job.load_from);
    if (speaks) std::cout << "loaded the model as it was after epoch " << epoch << std::endl;
  }
  while (epoch < job.last_epoch) {
    run_epoch(++epoch, job.logs.train, speaks, [&](const Batch& batch) {
      const Batch own = share_of(job.logs.train, batch, comm.size(), comm.rank());
      return model.train(train[own], batch.rows(), optimizer);
    });
    if (job.save_to == nullptr) continue;
    checkpoint.save(machine.context, comm, job.save_to);
    if (speaks) std::cout << "saved the model to " << job.save_to << std::endl;
  }
  if (speaks) {
    std::cout << "rank 0 of " << comm.size() << " holds " << model.queries.size() << " queries and "
              << model.documents.size() << " documents" << std::endl;
  }
  run_test(machine, comm, model.dense, job.logs.test, [&](const Batch& batch) {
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
  int provided = 0;  // a context may start threads, but only this one calls MPI
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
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
