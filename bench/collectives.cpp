// The rows that span ranks. Runs under `mpirun -n 2`.
#include <mpi.h>

#include <cstring>
#include <deque>
#include <optional>
#include <thread>

#include "keyed_step.hpp"
#include "problems.hpp"
#include "rankops/comm/mpi.hpp"
#include "rankops/rankops.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

constexpr int nranks = 2;

int own_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// Sleeps while it waits, which leaves this process's core to the other one's thread ranks.
Index largest(Index value) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return value;
}

struct ConcatRank {
  ConcatRank(int rank, Index row_count, Index own_width)
      : rows(row_count), width(own_width), input(random_values<float>(rows * width + rank)) {}

  void run(auto& comm) {
    c_concat_forward(cpu, comm,
                     {{input.data(), {rows, width}}, {output.data(), {rows, nranks * width}}});
  }

  void run_peer() {
    const auto count = static_cast<int>(rows * width);
    MPI_Allgather(input.data(), count, MPI_FLOAT, gathered.data(), count, MPI_FLOAT,
                  MPI_COMM_WORLD);
    for (Index row = 0; row < rows; ++row) {
      for (Index rank = 0; rank < nranks; ++rank) {
        std::copy_n(&gathered[(rank * rows + row) * width], width,
                    &output[(row * nranks + rank) * width]);
      }
    }
  }

  Cpu cpu;
  Index rows;
  Index width;
  Buffer<float> input;
  Buffer<float> output = Buffer<float>(rows * width * nranks);
  Buffer<float> gathered = output;
};

struct EmbeddingRank {
  EmbeddingRank(int rank, const TableSize& table_size)
      : size(table_size),
        shard(shard_of(size.vocab_size, nranks, rank)),
        table(random_values<float>(shard.size * size.width + rank)) {}

  View<float> table_view() { return {table.data(), {shard.size, size.width}}; }
  View<float> output_view() { return {output.data(), {size.count, size.width}}; }

  void run(auto& comm) {
    sharded_embedding_forward(
        cpu, comm, {table_view(), {ids.data(), {size.count}}, output_view(), size.vocab_size});
  }

  void run_peer() {
    c_embedding_forward(
        cpu,
        {table_view(), {ids.data(), {size.count}}, output_view(), shard.start, size.vocab_size});
    MPI_Allreduce(MPI_IN_PLACE, output.data(), static_cast<int>(output.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  }

  Cpu cpu;
  TableSize size;
  Shard shard;
  Buffer<float> table;
  Buffer<Index> ids = random_ids(size.count, size.vocab_size, size.spread);
  Buffer<float> output = Buffer<float>(size.count * size.width);
};

/// The first process races with both thread ranks, while the second only plays the peer.
template <class Rank>
void race_threads(benchmark::State& state, Rank& own, Rank second, const Contender& peer) {
  if (own_rank() != 0) {
    race(state, [] {}, {peer}, {}, largest);
    return;
  }
  std::atomic<Index> calls = 0;  // −1 ends the second thread
  run_ranks(nranks, [&](ThreadComm& comm) {
    if (comm.rank() == 0) {
      const auto ours = [&] {
        ++calls;
        calls.notify_one();
        own.run(comm);
      };
      race(state, ours, {peer}, {own.output}, largest);
      calls = -1;
      calls.notify_one();
      return;
    }
    for (Index done = 0; calls.wait(done), calls >= 0; ++done) second.run(comm);
  });
}

template <class Rank, class... Sizes>
void add(const std::string& op, const std::string& shape, const std::string& peer_name,
         Sizes... sizes) {
  for (const bool threads : {true, false}) {
    const auto row = [=](benchmark::State& state) {
      Rank own(own_rank(), sizes...);
      const Contender peer{peer_name, [&] { own.run_peer(); }};
      if (threads) return race_threads(state, own, Rank(1, sizes...), peer);
      MpiComm comm(MPI_COMM_WORLD);
      race(state, [&] { own.run(comm); }, {peer}, {own.output}, largest);
    };
    add_one_row("main/" + op + (threads ? " on threads/" : " on MPI/") + shape + "/threads:2", row);
  }
}

/// Each process trains on a batch of its own. The rival is the first process alone, with both.
void add_keyed(Form form, const TableSize& size) {
  const auto row = [=](benchmark::State& state) {
    MpiComm comm(MPI_COMM_WORLD);
    Cpu cpu;
    Batches own(size, nranks, own_rank());
    KeyedStep shared(cpu, size, own, comm);
    Batches both(size, nranks, 0, nranks);
    std::optional<KeyedStep> alone;
    if (own_rank() == 0) alone.emplace(cpu, size, both);
    const Contender one_rank{.name = "one rank",
                             .run = [&] { alone ? alone->run(form, cpu) : void(); },
                             .publish =
                                 [&] {
                                   if (alone)
                                     std::copy_n(both.output.begin(), own.output.size(),
                                                 own.output.begin());
                                 }};
    shared.run(form, cpu, comm);  // so that the comparison sees rows that were stepped
    one_rank.run();
    race(
        state, [&] { shared.run(form, cpu, comm); }, {one_rank},
        alone ? std::vector<Output>{own.output} : std::vector<Output>{}, largest);
  };
  add_one_row((form == Form::rows ? "main/keyed step on MPI/" : "main/keyed bags on MPI/") +
                  label(size) + "/threads:2",
              row);
}

/// Many small tables in one call, against a call for each.
void add_many_tables(Index count, const TableSize& size) {
  const auto row = [=](benchmark::State& state) {
    MpiComm comm(MPI_COMM_WORLD);
    Cpu cpu;
    Batches own(size, nranks, own_rank());
    std::deque<KeyedStep> steps;
    while (std::ssize(steps) < count) steps.emplace_back(cpu, size, own, comm);
    std::vector<Pull> pulls;
    std::vector<Push> pushes;
    for (KeyedStep& step : steps) pushes.push_back(step.push(Form::bags));
    const auto together = [&] {
      pulls.clear();
      for (KeyedStep& step : steps) pulls.push_back(step.next_pull(Form::bags));
      pull_rows(cpu, comm, pulls);
      push_rows(cpu, comm, pushes);
    };
    const auto apart = [&] {
      for (KeyedStep& step : steps) pull_rows(cpu, comm, std::array{step.next_pull(Form::bags)});
      for (const Push& push : pushes) push_rows(cpu, comm, {&push, 1});
    };
    race(state, together, {{.name = "a call for each", .run = apart, .compared = false}}, {},
         largest);
  };
  add_one_row(
      "main/keyed tables on MPI/" + std::to_string(count) + " of " + label(size) + "/threads:2",
      row);
}

class Silent : public benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& /*runs*/) override {}
};

}  // namespace
}  // namespace rankops::bench

int main(int argc, char** argv) {
  using namespace rankops::bench;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  benchmark::Initialize(&argc, argv);
  add<ConcatRank>("c_concat", label({4096, 256}), "MPI_Allgather", 4096, 256);
  add<ConcatRank>("c_concat", label({65536, 8}), "MPI_Allgather", 65536, 8);
  add<EmbeddingRank>("sharded_embedding", label({2'000'000, 64, 100'000}) + " Zipf",
                     "MPI_Allreduce", TableSize{2'000'000, 64, 100'000, Spread::zipf});
  for (const Form form : {Form::rows, Form::bags}) {
    for (const TableSize& size : main_tables) add_keyed(form, size);
  }
  add_many_tables(26, {100'000, 16, 2000, Spread::zipf});
  Silent silent;
  benchmark::RunSpecifiedBenchmarks(own_rank() == 0 ? nullptr : &silent);
  MPI_Finalize();
}
