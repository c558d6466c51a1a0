// What a Cuda context promises: late reports of bad indices, graph capture, and no limit on grids.
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <thread>

#include "training_step.hpp"

namespace rankops::test::context {

template <class Tensor>
concept LooksUpIn =
    requires(Cuda& gpu, Tensor table, DeviceView<Index> ids, DeviceView<float> out) {
      c_embedding_forward(gpu, {table, ids, out});
    };

template <class Tensor>
concept LooksUpBy =
    requires(Cuda& gpu, Tensor ids, DeviceView<float> table, DeviceView<float> out) {
      c_embedding_forward(gpu, {table, ids, out});
    };

TEST_CASE("a host view in a CUDA call does not compile", "[host]") {
  STATIC_CHECK(LooksUpIn<DeviceView<float>>);
  STATIC_CHECK(!LooksUpIn<View<float>>);
  STATIC_CHECK(LooksUpBy<DeviceView<Index>>);
  STATIC_CHECK(!LooksUpBy<View<Index>>);
}

TEST_CASE("a context without a GPU is a CudaError that says so", "[host]") {
#if defined(RANKOPS_TEST_EMULATED)
  const int devices = std::exchange(emulation::state().devices, 0);
#endif
  if (gpu_count() > 0) SKIP("there is a GPU");
  CHECK_THROWS_MATCHES(
      Cuda(), CudaError,
      Catch::Matchers::MessageMatches(Catch::Matchers::StartsWith("Cuda: no GPU is available")));
#if defined(RANKOPS_TEST_EMULATED)
  emulation::state().devices = devices;
#endif
}

inline auto names_id(Index id, Index position) {
  return Catch::Matchers::MessageMatches(Catch::Matchers::StartsWith(
      "c_embedding_forward: ids holds id " + std::to_string(id) + " at position " +
      std::to_string(position) + ", but ids must lie in [0, vocab_size) = [0, 50)"));
}

TEST_CASE("synchronize throws the first bad position of the first bad call, once") {
  Backend backend;
  Cuda& gpu = backend.gpu();
  const OnDevice<float> table({50, 1}, trit);
  const OnDevice<float> output({5000, 1});
  const OnDevice<Index> late({5000}, [](Index at) { return at < 1234 ? 0 : at; });
  const OnDevice<Index> early({5000}, [](Index at) { return -1 - at; });
  // Blocks may run in any order, and the emulation changes it from launch to launch.
  for (int round = 0; round < 2; ++round) {
    c_embedding_forward(gpu, {table, late, output, 0, 50});
    c_embedding_forward(gpu, {table, early, output, 0, 50});
    c_embedding_forward(gpu, {table, early, output, 0, 50});
    CHECK_THROWS_MATCHES(gpu.synchronize(), IndexError, names_id(1234, 1234));
    CHECK_NOTHROW(gpu.synchronize());
  }
}

TEST_CASE("a warm step is captured in a graph, and its replays read new inputs") {
  Backend backend;
  Cuda& gpu = backend.gpu();
  const TrainingStep eager;
  const TrainingStep replayed;
  backend.run(eager);
  backend.run(replayed);

  const Graph launch(gpu, replayed);

  // A larger call makes the context's scratch grow, which must not move what the graph uses.
  const OnDevice<Index> many({3000}, [](Index at) { return at % 7; });
  const OnDevice<double> grad({3000, 2}, trit);
  const OnDevice<double> sums({7, 2});
  backend.run([&](Cuda& /*gpu*/) { c_embedding_backward<double>(gpu, {many, grad, sums}); });

  const std::vector<double> before = replayed.table.values();
  eager.ids.set(3, 2);
  replayed.ids.set(3, 2);
  backend.run(eager);
  backend.run(launch);
  CHECK(replayed.table.values() == eager.table.values());
  CHECK(replayed.table.values() != before);

  replayed.ids.set(5, 50);
  CHECK_THROWS_MATCHES(backend.run(launch), IndexError, names_id(50, 5));
}

TEST_CASE("a captured update follows its schedule") {
  Backend backend;
  const OnDevice<double> table({1, 1}, std::vector{1.0}), state({1, 2, 1}, zero);
  const OnDevice<double> grad({1, 1}, std::vector{2.0}), schedule({2}, std::vector{1.0, 0.1});
  const auto update = [&](Cuda& gpu) {
    update_dense<double>(gpu, {.table = table, .state = state, .grad = grad, .schedule = schedule},
                         Adam());
  };
  backend.run(update);
  const Graph replay(backend.gpu(), update);
  grad.set(0, -1);
  schedule.set(0, 2);
  schedule.set(1, 0.2);
  backend.run(replay);
  // At a rate of 0.1, Adam's second step would lead from 0.9 to 0.873366.
  CHECK(std::abs(table.values()[0] - (0.9 - 2 * (0.9 - 0.873366))) < 2e-6);
}

TEST_CASE("capturing a cold call is a CudaError, and the context stays usable") {
  Backend backend;
  const TrainingStep step;
  cudaGraph_t graph = nullptr;
  succeed(cudaStreamBeginCapture(backend.gpu().stream(), cudaStreamCaptureModeGlobal));
  CHECK_THROWS_AS(step(backend.gpu()), CudaError);
  CHECK_THROWS_AS(succeed(cudaStreamEndCapture(backend.gpu().stream(), &graph)), CudaError);
  CHECK_NOTHROW(backend.run(step));
}

__global__ void count_visits(Index items, int* visits) {
  for (const Index item : detail::on_gpu::thread_items(items)) ++visits[item];
}

TEST_CASE("a launch is never empty and never too large") {
  constexpr Index items = 40'000;
  Backend backend;
  const OnDevice<int> visits({items}, zero);
  backend.run([&](Cuda& gpu) {
    const detail::on_gpu::Call call(gpu, "test");
    call.launch(count_visits, {0}, items, visits.data());
    call.launch(count_visits, {Index{1} << 40U}, items, visits.data());
  });
  CHECK(std::ranges::count(visits.values(), 1) == items);
}

TEST_CASE("an error that the caller has handled does not fail our call") {
  Backend backend;
  const OnDevice<Index> ids({3}, std::vector<Index>{1, 0, 1}), rows(Shape{2});
  const OnDevice<float> grad({3, 1}, std::vector{1.F, 2.F, 4.F}), sums({2, 1});
  void* too_much = nullptr;
  REQUIRE(cudaMalloc(&too_much, std::size_t{1} << 50U) == cudaErrorMemoryAllocation);
  backend.run([&](Cuda& gpu) { c_embedding_backward_sparse(gpu, {ids, grad, rows, sums, 2}); });
  CHECK(sums.values() == std::vector{2.F, 5.F});
}

TEST_CASE("a context on the per-thread stream keeps its order when it passes to another thread") {
  const OnDevice<float> x({1, 1, 1}, std::vector{3.F}), y({1, 1, 1}), z({1, 1, 1});
  Cuda gpu(cudaStreamPerThread);
  on_threads(1, [&](int /*rank*/) { batch_fc_forward(gpu, {x, x, {}, y}); });
  on_threads(1, [&](int /*rank*/) { batch_fc_forward(gpu, {y, x, {}, z}); });
  gpu.synchronize();
  CHECK(z.values() == std::vector{27.F});
}

TEST_CASE("a second caller of one context is refused, and the first is unharmed") {
  Backend backend;
  const OnDevice<float> x({1, 1, 1}, std::vector{3.F}), y({1, 1, 1});
  const auto square = [&](Cuda& gpu) { batch_fc_forward(gpu, {x, x, {}, y}); };
  detail::on_gpu::Call first(backend.gpu(), "test");
  CHECK_THROWS_WITH(on_threads(1, [&](int /*rank*/) { square(first.gpu()); }),
                    Catch::Matchers::ContainsSubstring("another thread"));
  backend.run(square);
  CHECK(y.values() == std::vector{9.F});
}

}  // namespace rankops::test::context
