// The fused updates beside our own other ways. training_step.py races them against the peers.
#include "bag_step.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

constexpr RowwiseAdagrad optimizer{.learning_rate = learning_rate};

void add_fused(const std::string& group, const TableSize& size) {
  add_row(group + "/update fused/" + label(size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    Cpu other = context(threads);
    Cpu lenient({.threads = threads, .strict = false});
    TableProblem p{size};
    const Buffer<float> grad_output = p.pooled;
    Buffer<float> accumulator(p.vocab_size, 0.1F);
    const auto next_step = [&] {
      BagStep step = step_on(p);
      step.state = view(accumulator, {p.vocab_size});
      step.grad_output = {grad_output.data(), step.output.shape()};
      return step;
    };
    const auto fused = [&](Cpu& on) {
      const BagStep step = next_step();
      step.forward(on);
      step.update(on, optimizer);
    };
    race(state, [&] { fused(cpu); },
         {{"unfused", [&] { next_step().run_unfused(other, optimizer); }},
          {"without strict", [&] { fused(lenient); }}},
         {p.turn, p.pooled, p.table, accumulator});
    state.counters["scratch KiB"] = static_cast<double>(cpu.scratch_bytes()) / 1024;
  });
}

/// Every row once, against one row as often.
void add_hot(bool in_bags, Index width) {
  const TableSize size{1'000'000, width, 1'000'000, Spread::equal};
  const std::string name = std::string("scale/update ") + (in_bags ? "bags/" : "lookups/");
  add_row(name + label({size.vocab_size, width, size.count}), [=](benchmark::State& state,
                                                                  int threads) {
    Cpu cpu = context(threads);
    TableProblem p{size};
    Buffer<Index> different(p.count);
    std::iota(different.begin(), different.end(), 0);
    std::ranges::shuffle(different, std::mt19937_64(1));
    Buffer<float> accumulator(p.vocab_size, 0.1F);
    BagStep step = step_on(p);
    step.state = view(accumulator, {p.vocab_size});
    const auto update = [&](Buffer<Index>& ids) {
      step.ids = view(ids, {p.count});
      if (in_bags) return step.update(cpu, optimizer);
      c_embedding_update(
          cpu,
          {step.table, step.state, step.ids, view(p.output, {p.count, width}), 0, p.vocab_size},
          optimizer);
    };
    race(state, [&] { update(different); },
         {{.name = "with equal ids", .run = [&] { update(p.ids); }, .compared = false}}, {});
  });
}

}  // namespace

void add_update_rows() {
  for_tables(add_fused);
  for (const bool in_bags : {false, true}) {
    for (const Index width : {4, 64}) add_hot(in_bags, width);
  }
}

}  // namespace rankops::bench
