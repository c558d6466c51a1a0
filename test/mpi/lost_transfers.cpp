// What is left when a rank gives up while MPI still holds something of its.
#include <span>

#include "mpi/interception.hpp"
#include "rankops/xtensor.hpp"
#include "support/checks.hpp"

namespace rankops::test::lost_transfers_tests {
namespace {

using namespace std::chrono_literals;
using Array = xt::xarray<float>;

constexpr std::size_t count = 30'000;
constexpr int long_message = 10'000;

Array ones() { return xt::ones<float>({count}); }

/// A duplicate of the first two processes, or null on the others.
MPI_Comm first_two() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < 2 ? 0 : MPI_UNDEFINED, rank, &pair);
  return pair;
}

/// Rank 1 stalls in mid-call until rank 0 has timed out and run `afterwards` on the floats that it
/// was sending. Rank 1 must then throw too.
void time_out_in_mid_transfer(const std::function<void(MpiComm&)>& call,
                              const std::function<void(std::span<const float>)>& afterwards) {
  MPI_Comm pair = first_two();
  if (pair == MPI_COMM_NULL) return;
  int rank = 0;
  MPI_Comm_rank(pair, &rank);
  MpiComm comm(pair, {.timeout = rank == 0 ? 2s : 60s});
  if (rank == 0) {
    std::span<const float> sent;
    before_send = [&](const void* data, int bytes) {
      if (bytes >= long_message) sent = {static_cast<const float*>(data), long_message / 4};
    };
    CHECK_THROWS_AS(call(comm), InFlightError);
    before_send = nullptr;
    afterwards(sent);
    MPI_Barrier(pair);
  } else {
    bool stalled = false;
    before_receive = [&](int bytes) {
      if (bytes >= long_message && !std::exchange(stalled, true)) MPI_Barrier(pair);
    };
    CHECK_THROWS_AS(call(comm), CommError);
    before_receive = nullptr;
  }
  CHECK(comm.closed());
  MPI_Barrier(pair);
  MPI_Comm_free(&pair);
}

TEST_CASE("a one-line form leaves its buffers to a transfer that is still in flight") {
  const auto still_ones = [](std::span<const float> sent) {
    std::vector<Array> later;
    for (std::size_t parts = 1; parts <= 8; ++parts) {
      later.push_back(xt::zeros<float>({parts * count / 2}));
    }
    CHECK(std::ranges::count(sent, 1.F) == long_message / 4);
  };
  const xt::xarray<int> ids = {0, 1};
  time_out_in_mid_transfer([](MpiComm& comm) { all_reduce_sum(comm, ones()); }, still_ones);
  time_out_in_mid_transfer([](MpiComm& comm) { c_concat(comm, ones()); }, still_ones);
  time_out_in_mid_transfer(
      [&](MpiComm& comm) { sharded_embedding(comm, xt::ones<float>({1UL, count}), ids, 2); },
      still_ones);
}

TEST_CASE("bytes that their sender has given up on are an error, not a result") {
  static Array part = ones();  // MPI may use these until the process ends
  static Array whole = xt::zeros<float>({2 * count});
  time_out_in_mid_transfer(
      [](MpiComm& comm) {
        Cpu cpu;
        c_concat_forward(cpu, comm, {part, whole});
      },
      [](std::span<const float> /*sent*/) { part.fill(-1); });
}

TEST_CASE("a timeout in the constructor says that the parent is spent, and spares the others") {
  MPI_Comm pair = first_two();
  if (pair != MPI_COMM_NULL) {
    MPI_Comm parent = MPI_COMM_NULL;
    MPI_Comm_dup(pair, &parent);
    int rank = 0;
    MPI_Comm_rank(pair, &rank);
    if (rank == 0) {
      expect_error<CommError>([&] { const MpiComm comm(parent, {.timeout = 50ms}); },
                              {"did not arrive", "parent communicator must not be used"});
    }
    int sum = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, pair);
    CHECK(sum == 3);
    if (rank == 1) const MpiComm late(parent);
    MPI_Barrier(pair);
    MPI_Comm_free(&pair);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace rankops::test::lost_transfers_tests
