#include <catch2/generators/catch_generators.hpp>
#include <latch>
#include <set>

#include "rankops/comm/self_test.hpp"
#include "support/soak.hpp"

namespace rankops::test::threads_tests {
namespace {

using namespace std::chrono_literals;

static_assert(SharedMemoryCommunicator<ThreadComm> && ClosableCommunicator<ThreadComm> &&
              !SharedMemoryCommunicator<MinimalComm<ThreadComm>>);

void sum_one(ThreadComm& comm, const CpuOptions& options = {}, Index count = 1) {
  Cpu cpu(options);
  float values[2] = {1, 1};
  all_reduce_sum(cpu, comm, {{values, {count}}, {values, {count}}});
}

TEST_CASE("a rank that leaves wakes the others", "[comm][threads]") {
  const bool throws = GENERATE(false, true);
  const bool leaves_late = GENERATE(false, true);
  std::atomic<int> woken = 0;
  const auto run = [&] {
    run_ranks(3, [&](ThreadComm& comm) {
      if ((comm.rank() == 1) == leaves_late) std::this_thread::sleep_for(20ms);
      if (comm.rank() == 1 && throws) throw std::domain_error("the cause");
      if (comm.rank() == 1) return;
      expect_error<CommError>([&] { sum_one(comm); },
                              {throws ? "rank 1 threw" : "rank 1 returned"});
      ++woken;
      sum_one(comm);
    });
  };
  if (throws) {
    CHECK_THROWS_AS(run(), std::domain_error);
  } else {
    CHECK_THROWS_AS(run(), CommError);
  }
  CHECK(woken == 2);
}

TEST_CASE("a rank that never arrives is a timeout, which closes the communicator",
          "[comm][threads]") {
  std::latch gave_up(2);
  const auto body = [&](ThreadComm& comm) {
    if (comm.rank() == 2) {
      gave_up.wait();
    } else {
      expect_error<CommError>([&] { sum_one(comm); }, {"did not arrive", "200 ms"});
      gave_up.count_down();
    }
    expect_error<CommError>([&] { sum_one(comm); }, {"closed"});
  };
  CHECK_NOTHROW(run_ranks(3, body, {.timeout = 200ms}));
  CHECK_NOTHROW(
      run_ranks(2, [](ThreadComm& comm) { sum_one(comm); }, {std::chrono::milliseconds::max()}));
  CHECK_THROWS_AS(run_ranks(0, body), ShapeError);
}

TEST_CASE("without check_ranks, unequal calls on threads still throw", "[comm][threads]") {
  CHECK_NOTHROW(run_ranks(2, [](ThreadComm& comm) {
    expect_error<CommError>([&] { sum_one(comm, {.check_ranks = false}, 1 + comm.rank()); },
                            {"the same call"});
    expect_error<CommError>([&] { sum_one(comm, {.check_ranks = comm.rank() == 0}); },
                            {"the same call"});
    sum_one(comm, {.check_ranks = false});
  }));
}

TEST_CASE("a direct all_gather that one rank gets wrong closes the communicator", "[threads]") {
  const auto wrong = GENERATE(Integers{2, 0}, Integers{2});
  CHECK_NOTHROW(run_ranks(2, [&](ThreadComm& comm) {
    Cpu cpu;
    const Integers bytes = comm.rank() == 1 ? wrong : Integers{1, 1};
    const char send[2] = {};
    char receive[2];
    expect_error<Error>(
        [&] {
          comm.all_gather(cpu, send, receive, bytes);
          sum_one(comm);
        },
        {"rank"});
    expect(comm.closed(), "the communicator is closed");
  }));
}

TEST_CASE("10,000 mixed collectives with delays and faults neither hang nor err",
          "[comm][threads]") {
  const int nranks = GENERATE(2, 3, 4);
  CHECK_NOTHROW(run_ranks(nranks, [](ThreadComm& comm) { soak(comm, 10'000); }));
}

/// Fails, and keeps the buffer that it was given.
struct ClingingComm {
  static int rank() { return 0; }
  static int size() { return 2; }

  void all_gather(Cpu& /*cpu*/, const void* /*send*/, void* receive,
                  std::span<const Index> /*bytes*/) {
    kept.push_back(static_cast<char*>(receive));
    throw CommError("lost");
  }

  std::vector<char*> kept;
};

TEST_CASE("scratch that a failed transport may still write is neither freed nor used again",
          "[comm]") {
  Cpu cpu;
  ClingingComm comm;
  float value = 1;
  for (int call = 0; call < 3; ++call) {
    CHECK_THROWS_AS(all_reduce_sum(cpu, comm, {{&value, {1}}, {&value, {1}}}), CommError);
  }
  for (char* const buffer : comm.kept) *buffer = 1;
  CHECK(std::set(comm.kept.begin(), comm.kept.end()).size() == 3);
}

class ForgetfulComm : public MinimalComm<ThreadComm> {
 public:
  using MinimalComm::MinimalComm;

  void all_gather(Cpu& cpu, const void* send, void* receive, std::span<const Index> bytes) {
    MinimalComm::all_gather(cpu, send, receive, bytes);
    if (bytes[0] > 1000) static_cast<char*>(receive)[1000] = 0;
  }
};

TEST_CASE("the self-test passes our communicator and names a faulty one's fault",
          "[comm][threads]") {
  const int nranks = GENERATE(1, 2, 3, 4);
  CHECK_NOTHROW(run_ranks(nranks, [](ThreadComm& comm) {
    Cpu cpu;
    test_communicator(cpu, comm);
    ForgetfulComm forgetful(comm);
    expect_error<CommError>([&] { test_communicator(cpu, forgetful); },
                            {"all_gather", "element 1000 is 0"});
  }));
}

}  // namespace
}  // namespace rankops::test::threads_tests
