#include <numeric>

#include "mpi/interception.hpp"
#include "rankops/comm/self_test.hpp"
#include "support/soak.hpp"

namespace rankops::test::mpi_comm_tests {
namespace {

using namespace std::chrono_literals;

static_assert(AllToAllCommunicator<MpiComm> && NativeSumCommunicator<MpiComm, float> &&
              ClosableCommunicator<MpiComm>);

float sum_one(MpiComm& comm, const CpuOptions& options = {}, Index count = 1) {
  Cpu cpu(options);
  float values[4] = {1, 1, 1, 1};
  all_reduce_sum(cpu, comm, {{values, {count}}, {values, {count}}});
  return values[0];
}

TEST_CASE("MpiComm passes the self-test", "[mpi]") {
  on_ranks({1, 2, 3, 4}, [](Backend& backend, MpiComm& comm) {
    backend.run([&](Cpu& cpu) { test_communicator(cpu, comm); });
  });
}

TEST_CASE("10,000 mixed collectives on MPI neither hang nor err", "[mpi]") {
  on_ranks({2, 4}, [](Backend& /*backend*/, MpiComm& comm) { soak(comm, 10'000); });
}

TEST_CASE("transfers are exact when cut into chunks of 7 bytes", "[mpi]") {
  const auto body = [](Backend& /*backend*/, MpiComm& comm) {
    Values whole = Values::zeros(20);
    std::iota(whole.begin(), whole.end(), 1);
    const Shard own = dealt(20, comm.size(), comm.rank());
    const Tensor<float> part({own.size}, Values(&whole[own.start], &whole[own.start] + own.size));
    const Tensor<float> output(Shape{20});
    Cpu cpu({.native_sums = true});
    c_concat_forward(cpu, comm, {part.view(), output.view()});
    expect_values(output, whole);
    all_reduce_sum(cpu, comm, {output.view(), output.view()});
    for (double& value : whole) value *= 3;
    expect_values(output, whole);
  };
  CHECK_NOTHROW(Backend::on_ranks(3, body, {.chunk_bytes = 7}));
}

TEST_CASE("the default sum adds in rank order", "[mpi]") {
  on_ranks({4}, [](Backend& /*backend*/, MpiComm& comm) {
    const Tensor<float> values({64}, Values(64, Values{1e8, 1, -1e8, 1}[comm.rank()]));
    Cpu cpu;
    all_reduce_sum(cpu, comm, {values.view(), values.view()});
    expect_values(values, Values(64, 1));
  });
}

TEST_CASE("a process that comes too late finds a closed communicator", "[mpi]") {
  const auto body = [](Backend& /*backend*/, MpiComm& comm) {
    if (comm.rank() == 2) std::this_thread::sleep_for(2s);
    expect_error<CommError>([&] { sum_one(comm); },
                            {comm.rank() == 2 ? "gave up" : "rank 2 did not arrive"});
    expect_error<CommError>([&] { sum_one(comm); }, {"an earlier failure closed"});
  };
  CHECK_NOTHROW(Backend::on_ranks(3, body, {.timeout = 1s}));
  on_ranks({3}, [](Backend& /*backend*/, MpiComm& fresh) {
    expect(sum_one(fresh) == 3, "a new one works");
  });
}

TEST_CASE("without check_ranks, unequal sizes still throw", "[mpi]") {
  on_ranks({2}, [](Backend& /*backend*/, MpiComm& comm) {
    expect_error<CommError>([&] { sum_one(comm, {.check_ranks = false}, 2 + 2 * comm.rank()); },
                            {"the same call"});
  });
}

TEST_CASE("an MPI error is a CommError, and the caller's communicator is left alone", "[mpi]") {
  {
    MpiComm comm(MPI_COMM_WORLD);
    int token = comm.rank();
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv(&token, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    CHECK(sum_one(comm) == static_cast<float>(comm.size()));
    const int own = 77;
    MPI_Send(&own, 1, MPI_INT, comm.rank(), 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(token == own);
    MPI_Barrier(MPI_COMM_WORLD);
    bool fails = comm.rank() == 1;
    before_send = [&](const void* /*data*/, int& bytes) {
      if (std::exchange(fails, false)) bytes = -1;
    };
    expect_error<CommError>([&] { sum_one(comm); },
                            {comm.rank() == 1 ? "MPI_Isend failed" : "gave up"});
    before_send = nullptr;
  }
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  CHECK(handler == MPI_ERRORS_ARE_FATAL);
  expect_error<CommError>([] { const MpiComm comm(MPI_COMM_NULL); }, {"MPI_COMM_NULL"});
}

// Needs about 7 GiB, so it only runs when asked for by its tag.
TEST_CASE("a transfer past 2 GiB is exact", "[.][huge]") {
  on_ranks({2}, [](Backend& /*backend*/, MpiComm& comm) {
    constexpr Index count = (Index{1} << 31) + 1001;
    const auto value_at = [](Index at) { return static_cast<char>(at ^ (at >> 13) ^ (at >> 27)); };
    const std::array<Index, 2> bytes{count, 0};
    List<char> send = List<char>::zeros(comm.rank() == 0 ? count : 0);
    for (Index at = 0; char& value : send) value = value_at(at++);
    List<char> receive = List<char>::zeros(count);
    Cpu cpu;
    comm.all_gather(cpu, send.data(), receive.data(), bytes);
    Index wrong = 0;
    for (Index at = 0; const char value : receive) wrong += value == value_at(at++) ? 0 : 1;
    expect(wrong == 0, "every byte arrives");
  });
}

}  // namespace
}  // namespace rankops::test::mpi_comm_tests
