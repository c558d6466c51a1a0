// What a context owes its caller: sole use, the caller's floating-point mode, and bounded scratch.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <latch>
#include <optional>
#include <thread>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

#include "support/checks.hpp"

namespace rankops::test::context_tests {
namespace {

/// A layer that is worth waking threads for, with every input `x` and every weight `w`.
struct Layer {
  static constexpr Index rows = 512;
  static constexpr Index width = 64;

  Layer(float x, float w) : input(rows * width, x), weight(width * width, w) {}

  const std::vector<float>& run(Cpu& cpu) {
    batch_fc_forward(cpu, {.input = {input.data(), {1, rows, width}},
                           .weight = {weight.data(), {1, width, width}},
                           .output = {output.data(), {1, rows, width}}});
    return output;
  }

  bool all_are(float value) const { return std::ranges::count(output, value) == rows * width; }

  std::vector<float> input;
  std::vector<float> weight;
  std::vector<float> output = std::vector<float>(rows * width, -1);
};

TEST_CASE("after a fork, the child can use and destroy a context that has threads", "[threads]") {
  std::optional<Cpu> cpu(CpuOptions{.threads = 3});
  Layer layer(1, 2);
  for (const int pause : {0, 0, 0, 20}) {  // the helpers still poll, or have gone to sleep
    layer.run(*cpu);
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      std::ranges::fill(layer.output, -1);
      layer.run(*cpu);
      cpu.reset();
      _exit(layer.all_are(128) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  }
}

TEST_CASE("a second caller of a context is refused, and the first is unharmed", "[threads]") {
  std::function<void()> in_mid_call;
  Cpu cpu({.threads = 2, .executor = [&](Index count, const auto& task) {
             if (const auto visit = std::exchange(in_mid_call, nullptr)) visit();
             for (Index at = 0; at < count; ++at) task(at);
           }});
  Layer first(1, 2);
  Layer second(1, 3);
  std::string message;
  const auto call_from_another_thread = [&] {
    std::jthread([&] {
      try {
        second.run(cpu);
      } catch (const Error& error) {
        message = error.what();
      }
    }).join();
  };
  in_mid_call = call_from_another_thread;
  first.run(cpu);
  CHECK(message.find("one caller at a time") != std::string::npos);
  CHECK(first.all_are(128));
  CHECK(second.all_are(-1));

  call_from_another_thread();
  CHECK(second.all_are(192));
}

TEST_CASE("threads that race for one context each get their result or an Error", "[threads]") {
  Cpu cpu({.threads = 2});
  std::atomic<int> right = 0;
  std::atomic<int> refused = 0;
  const auto race = [&](float weight) {
    Layer layer(1, weight);
    for (int call = 0; call < 100; ++call) {
      try {
        std::ranges::fill(layer.output, -1.F);
        layer.run(cpu);
        right += layer.all_are(64 * weight) ? 1 : 0;
      } catch (const Error&) {
        refused += layer.all_are(-1) ? 1 : 0;
      }
    }
  };
  {
    const std::jthread other(race, 2);
    race(3);
  }
  CHECK(right > 0);
  CHECK(right + refused == 200);
}

TEST_CASE("ranks that share a context are told so", "[threads]") {
  Cpu cpu;
  CHECK_NOTHROW(run_ranks(2, [&](ThreadComm& comm) {
    float value = 1;
    expect_error<Error>([&] { all_reduce_sum(cpu, comm, {{&value, {}}, {&value, {}}}); },
                        {"one caller at a time"});
  }));
}

/// Runs each batch of tasks on a thread in the default mode, and checks that it is left in that.
void in_default_mode(Index count, const std::function<void(Index)>& task) {
  int rounding = 0;
  std::jthread([&] {
    std::fesetenv(FE_DFL_ENV);
    for (Index at = 0; at < count; ++at) task(at);
    rounding = std::fegetround();
  }).join();
  expect(rounding == FE_TONEAREST, "a thread gets its own mode back");
}

/// `set_mode` changes the layer's bits, and in the same way on any threads.
void expect_callers_mode(Layer layer, const std::function<void()>& set_mode) {
  Cpu alone;
  Cpu pooled({.threads = 2});
  Cpu borrowing({.threads = 2, .executor = in_default_mode});
  const std::vector<float> usual = layer.run(pooled);
  set_mode();
  const std::vector<float> results[] = {layer.run(alone), layer.run(pooled), layer.run(borrowing)};
  std::fesetenv(FE_DFL_ENV);
  expect(results[0] != usual, "the mode matters");
  expect(results[1] == results[0] && results[2] == results[0], "threads follow the mode");
}

TEST_CASE("tasks run in the caller's floating-point mode", "[threads]") {
  CHECK_NOTHROW(expect_callers_mode({0.1F, 0.3F}, [] { std::fesetround(FE_UPWARD); }));
#if defined(__SSE2__)
  CHECK_NOTHROW(
      expect_callers_mode({1e-20F, 1e-20F}, [] { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }));
#endif
}

TEMPLATE_TEST_CASE("rank_attention's scratch keeps to the manual's bound", "", float, Bf16) {
  constexpr Index d = 8;
  for (const auto& [n, r] : {std::pair<Index, Index>{10, 3}, {10, 30}, {10, 300}, {10'000, 30}}) {
    std::vector<TestType> param(static_cast<std::size_t>(r * r * d * d), TestType(1.F));
    std::vector<TestType> input(static_cast<std::size_t>(n * d), TestType(1.F));
    std::vector<TestType> output = input;
    const Integers offsets(static_cast<std::size_t>(n * (2 * r + 1)), 1);
    Cpu cpu;
    rank_attention_forward<TestType>(cpu, {{input.data(), {n, d}},
                                           {offsets.data(), {n, 2 * r + 1}},
                                           {param.data(), {r * r * d, d}},
                                           {output.data(), {n, d}}});
    const Index for_16_bits = HalfElement<TestType> ? 8 * n * r + 4 * d * std::min(n, 400 * r) : 0;
    CAPTURE(n, r);
    CHECK(static_cast<float>(output[0]) == static_cast<float>(r * d));
    CHECK(cpu.scratch_bytes() <= 20 * n * r + 16 * r * r + for_16_bits + 8192);
  }
}

TEST_CASE("16-bit products need no copies of their tensors") {
  constexpr Index slots = 40;
  constexpr Index width = 128;
  const Shape shape{slots, width, width};
  const std::vector<Bf16> ones(slots * width * width, Bf16(1.F));
  std::vector<Bf16> first = ones;
  std::vector<Bf16> second = ones;
  const View<const Bf16> x(ones, shape);
  Cpu cpu;
  batch_fc_forward<Bf16>(cpu, {x, x.transposed(1, 2), {}, {first, shape}});
  CHECK(static_cast<float>(first.back()) == width);
  batch_fc_backward<Bf16>(cpu, {x, x, x, {first, shape}, {second, shape}});
  CHECK(static_cast<float>(second.back()) == width);
  CHECK(cpu.scratch_bytes() < std::ssize(ones) * Index{sizeof(float)} / 6);
}

TEST_CASE("brief products in quick succession are right, whichever threads take them",
          "[threads]") {
  constexpr Index slots = 8;
  constexpr Index width = 64;
  const Shape rows{slots, 8, width};
  const std::vector<float> weight(slots * width * width, 1);
  std::vector<float> input(slots * 8 * width);
  std::vector<float> output = input;
  Cpu cpu({.threads = 2});
  int right = 0;
  for (int call = 0; call < 100; ++call) {
    std::ranges::fill(input, static_cast<float>(call));
    batch_fc_forward(cpu, {{input, rows}, {weight, {slots, width, width}}, {}, {output, rows}});
    right +=
        std::ranges::count(output, static_cast<float>(call * width)) == std::ssize(output) ? 1 : 0;
  }
  CHECK(right == 100);
}

TEST_CASE("for_each calls its task once for each index, on all threads", "[threads]") {
  Cpu cpu({.threads = 3});
  for (const int count : {0, 1, 1000}) {
    std::vector<int> calls(detail::to_size(count));
    cpu.for_each(count, [&](Index at) { ++calls[detail::to_size(at)]; });
    CHECK(std::ranges::count(calls, 1) == count);
  }
  std::latch all_three(3);
  cpu.for_each(3, [&](Index /*at*/) { all_three.arrive_and_wait(); });
  expect_error<ShapeError>([&] { cpu.for_each(-1, [](Index /*at*/) {}); }, {"count -1"});
}

TEST_CASE("for_each rethrows a task's exception, and keeps its context from tasks", "[threads]") {
  for (const int threads : {1, 3}) {
    Cpu cpu({.threads = threads});
    std::atomic<int> started = 0;
    const auto throwing = [&](Index /*at*/) {
      ++started;
      throw std::out_of_range("mine");
    };
    expect_error<std::out_of_range>([&] { cpu.for_each(1000, throwing); }, {"mine"});
    CHECK(started <= threads);
    Layer layer(1, 2);
    expect_error<Error>([&] { cpu.for_each(9, [&](Index /*at*/) { layer.run(cpu); }); },
                        {"for_each", "a context of its own"});
    CHECK(layer.all_are(-1));
    layer.run(cpu);
    CHECK(layer.all_are(2 * Layer::width));
  }
}

}  // namespace
}  // namespace rankops::test::context_tests
