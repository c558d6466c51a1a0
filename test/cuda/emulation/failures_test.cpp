// Failures that only the stand-ins can stage: other devices, lost ranks and failed allocations.
#include <barrier>
#include <catch2/generators/catch_generators.hpp>

#include "../../../python/src/report_faults.cuh"
#include "../on_device.hpp"
#include "support/checks.hpp"

namespace rankops::test::failures {

using std::chrono::milliseconds;

TEST_CASE("a call with another device current, or another device's stream, says so") {
  Backend backend;
  const OnDevice<float> x({1, 1, 1}, zero), y({1, 1, 1});
  const auto forward = [&] { batch_fc_forward(backend.gpu(), {x, x, {}, y}); };
  succeed(cudaSetDevice(1));
  CHECK_NOTHROW(expect_error<CudaError>(forward, {"device 0", "device 1 is current"}));
  CHECK_THROWS_AS(backend.gpu().synchronize(), CudaError);
  CHECK_NOTHROW(expect_error<CudaError>([&] { const Cuda other(backend.gpu().stream()); },
                                        {"the stream belongs to device 0"}));
  succeed(cudaSetDevice(0));
  backend.run([&](Cuda& /*gpu*/) { forward(); });
  CHECK(y.values() == std::vector{0.F});
}

inline ncclComm_t non_blocking(const ncclUniqueId& id, int rank) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t handle = nullptr;
  REQUIRE(ncclCommInitRankConfig(&handle, 2, id, rank, &config) == ncclInProgress);
  return handle;
}

/// Two ranks' non-blocking handles. Those that were aborted are set to null.
struct Pair {
  Pair() {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    for (const int rank : {0, 1}) handles[rank] = non_blocking(id, rank);
  }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() {
    for (ncclComm_t handle : handles) ncclCommDestroy(handle);
  }

  /// Has both ranks make their first collective.
  void connect() const {
    on_threads(2, [&](int rank) {
      ncclAllGather(nullptr, nullptr, 0, ncclUint8, handles[rank], nullptr);
      succeed(cudaStreamSynchronize(nullptr));
    });
  }

  ncclComm_t handles[2] = {};
};

TEST_CASE("a rank that never connects, stops or dies gives a CommError and no hang") {
  enum class Peer : std::uint8_t { never_connects, stops, dies };
  const Peer peer = GENERATE(Peer::never_connects, Peer::stops, Peer::dies);
  Pair pair;
  if (peer != Peer::never_connects) pair.connect();
  Backend backend({.check_ranks = GENERATE(false, true), .native_sums = GENERATE(false, true)});
  NcclComm comm(std::exchange(pair.handles[0], nullptr),
                {.timeout = milliseconds(peer == Peer::dies ? 100'000 : 30)});
  const OnDevice<float> x({4}, zero);
  const auto sum = [&] { backend.run([&](Cuda& gpu) { all_reduce_sum(gpu, comm, {x, x}); }); };
  if (peer == Peer::dies) {
    emulation::enqueue(backend.gpu().stream(),
                       [&] { ncclCommAbort(std::exchange(pair.handles[1], nullptr)); });
  }
  CHECK_NOTHROW(expect_error<CommError>(sum, {peer == Peer::dies ? "rank died" : "timed out"}));
  CHECK(comm.aborted());
  CHECK_NOTHROW(expect_error<CommError>(sum, {"closed"}));
  CHECK_NOTHROW(backend.gpu().synchronize());
}

TEST_CASE("a rank that is never made gives a CommError from the constructor") {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  CHECK_NOTHROW(expect_error<CommError>(
      [&] { const NcclComm comm(non_blocking(id, 0), {.timeout = milliseconds(30)}); },
      {"timed out"}));
}

TEST_CASE("a timeout arrives while a graph holds a collective") {
  Pair pair;
  pair.connect();
  Backend backend;
  NcclComm comm(std::exchange(pair.handles[0], nullptr), {.timeout = milliseconds(30)});
  const OnDevice<float> x({4}, zero);
  const Graph replay(backend.gpu(), [&](Cuda& gpu) { all_reduce_sum(gpu, comm, {x, x}); });
  CHECK_NOTHROW(expect_error<CommError>([&] { backend.run(replay); }, {"timed out"}));
  CHECK(comm.aborted());
  CHECK_NOTHROW(backend.gpu().synchronize());
}

TEST_CASE("a fatal status of NCCL aborts the communicator") {
  Pair pair;
  Backend backend;
  NcclComm comm(std::exchange(pair.handles[0], nullptr));
  const OnDevice<float> x({4}, zero);
  emulation::state().nccl_fails = true;
  CHECK_NOTHROW(expect_error<CommError>([&] { all_reduce_sum(backend.gpu(), comm, {x, x}); },
                                        {"unhandled system error"}));
  emulation::state().nccl_fails = false;
  CHECK(comm.aborted());
}

TEST_CASE("a non-blocking communicator refuses the per-thread stream") {
  Pair pair;
  Cuda gpu(cudaStreamPerThread);
  NcclComm comm(std::exchange(pair.handles[0], nullptr));
  const OnDevice<float> x({4}, zero);
  CHECK_NOTHROW(
      expect_error<CommError>([&] { all_reduce_sum(gpu, comm, {x, x}); }, {"cudaStreamPerThread"}));
  CHECK(comm.aborted());
}

TEST_CASE("a communicator refuses another device's context, and NCCL one thread for two ranks") {
  Pair pair;
  Backend backend;
  const OnDevice<float> x({4}, zero);
  NcclComm second(pair.handles[1]);
  CHECK_NOTHROW(expect_error<CudaError>([&] { all_reduce_sum(backend.gpu(), second, {x, x}); },
                                        {"the communicator belongs to device 1"}));
  const auto sum = [&](int rank) {
    return ncclAllReduce(x.data(), x.data(), 4, ncclFloat32, ncclSum, pair.handles[rank], nullptr);
  };
  CHECK(sum(0) == ncclInProgress);
  CHECK(sum(1) == ncclInvalidUsage);
  ncclCommAbort(std::exchange(pair.handles[0], nullptr));
}

/// Rank 1's allocation number `failing` fails in the first of two steps. Returns whether it had
/// one.
template <class Collective>
bool fails_in_step(Index failing, bool check_ranks, const Collective& collective) {
  Pair pair;
  std::atomic<bool> failed = false;
  std::barrier both(2);
  on_threads(2, [&](int rank) {
    succeed(cudaSetDevice(rank));
    Backend backend({.check_ranks = check_ranks, .native_sums = false});
    NcclComm comm(pair.handles[rank], {.timeout = std::chrono::minutes(1)});
    both.arrive_and_wait();
    for (const float step : {1.F, 2.F}) {
      const OnDevice<float> in({2, 6}, [&](Index /*at*/) { return step; }), out({2, 6}, zero);
      emulation::state().allocations_left = rank == 1 && step == 1 ? failing : -1;
      try {
        backend.run([&](Cuda& gpu) { collective(gpu, comm, in, out); });
        const float got = out.values()[0];
        expect(got == step || got == 2 * step, "a result comes from one step alone");
      } catch (const CudaError&) {
        failed = true;
        expect(comm.closed(), "a failure that the other rank cannot know of closes the link");
        comm.abort();  // which spares the other rank its timeout
      } catch (const CommError&) {
        expect(comm.closed(), "a rank that lost the other stays closed");
      }
      emulation::state().allocations_left = -1;
    }
    if (comm.aborted()) pair.handles[rank] = nullptr;
    both.arrive_and_wait();
  });
  return failed;
}

TEST_CASE("ranks stay in step when any allocation of a collective fails on one") {
  using In = const DeviceView<float>&;
  const bool check_ranks = GENERATE(false, true);
  const OnDevice<Index> ids({2}, std::vector<Index>{0, 3});
  const auto half = [](In whole) { return whole.sliced(1, 0, 3); };
  const std::function<void(Cuda&, NcclComm&, In, In)> collectives[] = {
      [&](Cuda& gpu, NcclComm& comm, In in, In out) { all_reduce_sum(gpu, comm, {in, out}); },
      [&](Cuda& gpu, NcclComm& comm, In in, In out) {
        c_concat_forward(gpu, comm, {half(in), out});
      },
      [&](Cuda& gpu, NcclComm& comm, In in, In out) {
        c_split_backward(gpu, comm, {half(in), out});
      },
      [&](Cuda& gpu, NcclComm& comm, In in, In out) {
        c_concat_backward(gpu, comm, {in, half(out), Upstream::partial});
      },
      [&](Cuda& gpu, NcclComm& comm, In in, In out) {
        sharded_embedding_forward(gpu, comm, {half(in), ids, half(out), 4});
      }};
  for (const auto& collective : collectives) {
    Index allocations = 0;
    while (fails_in_step(allocations, check_ranks, collective)) ++allocations;
    CHECK(allocations > 0);
  }
}

TEST_CASE("an update that runs out of memory at any point changes nothing") {
  const OnDevice<Index> ids({2000}, [](Index at) { return at < 1000 ? at % 200 : 7; });
  const OnDevice<float> grad({2000, 1}, trit), table({200, 1}, zero);
  const std::vector<float> before = table.values();
  for (Index failing = 0; table.values() == before; ++failing) {
    REQUIRE(failing < 20);
    Backend backend;
    emulation::state().allocations_left = failing;
    try {
      c_embedding_update(backend.gpu(), {table, {}, ids, grad}, Sgd{1});
      backend.gpu().synchronize();
    } catch (const CudaError&) {
      backend.gpu().synchronize();
      CHECK(table.values() == before);
    }
    emulation::state().allocations_left = -1;
  }
}

TEST_CASE("the PyTorch package reports a bad id in a graph that is replayed on another stream") {
  Backend side, current;
  const OnDevice<float> table({2, 1}, zero), row({1, 1});
  const OnDevice<Index> id({1}, zero);
  const auto look_up = [&](Cuda& gpu) {
    c_embedding_forward(gpu, {table, id, row});
    rankops_torch::report_faults(gpu);
  };
  side.run(look_up);
  const Graph replay(side.gpu(), look_up);
  CHECK_NOTHROW(current.run(replay));
  id.set(0, 2);
  CHECK_THROWS_AS(current.run(replay), CudaError);
  emulation::state().has_trapped = false;
}

TEST_CASE("a sparse gradient of more ids than an old CUB can count is refused at once") {
  constexpr Index many = Index{1} << 31U;
  Backend backend;
  const OnDevice<Index> id({1}, zero), rows(Shape{1});
  const OnDevice<float> grad({1, 1}, zero), grad_rows({1, 1});
  const DeviceView<Index> ids(id.data(), {many}, {0});
  const DeviceView<float> grads(grad.data(), {many, 1}, {0, 1});
  CHECK_NOTHROW(expect_error<ShapeError>(
      [&] { c_embedding_backward_sparse(backend.gpu(), {ids, grads, rows, grad_rows, 1}); },
      {"before CUDA 12.8", "2147483648"}));
}

}  // namespace rankops::test::failures
