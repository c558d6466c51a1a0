#include "bag_step.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

void add_float(const std::string& group, const TableSize& size) {
  add_row(group + "/embedding_bag forward/" + label(size), [=](benchmark::State& state,
                                                               int threads) {
    Cpu cpu = context(threads);
    TableProblem p{size};
    race(state, [&] { step_on(p).forward(cpu); },
         {pytorch::bag(p), memcpy_limit(std::ssize(p.output) * 4, threads)}, {p.turn, p.pooled});
  });
  if (group != "main") return;
  add_row(group + "/embedding_bag sparse/" + label(size),
          [=](benchmark::State& state, int threads) {
            Cpu cpu = context(threads);
            TableProblem p{size};
            race(state, [&, step = step_on(p)] { step.backward(cpu); },
                 {pytorch::bag_sparse_gradient(p)}, {p.rows, p.grad_rows});
          });
  add_row(group + "/embedding_bag step/" + label(size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    TableProblem p{size};
    const Buffer<float> grad_output = p.pooled;
    Buffer<float> accumulator(p.table.size(), 0.1F);
    const auto ours = [&] {
      BagStep step = step_on(p);
      step.state = view(accumulator, step.table.shape());
      step.grad_output = {grad_output.data(), step.output.shape()};
      step.run_unfused(cpu, Adagrad{learning_rate});
    };
    race(state, ours, {pytorch::bag_step(p, grad_output, accumulator)},
         {p.turn, p.pooled, p.table, accumulator});
  });
}

/// Each call takes the next of several batches of ids, so that no row is still in cache.
template <class T>
Call cold_lookup(Cpu& cpu, const TableSize& size) {
  constexpr Index batches = TableProblem::batches;
  const Buffer<Index> offsets = random_bags(size.count);
  const Index bags = std::ssize(offsets) - 1;
  return [&cpu, size, offsets, bags,
          ids = random_ids(batches * size.count, size.vocab_size, size.spread),
          table = random_values<T>(size.vocab_size * size.width),
          output = Buffer<T>(bags * size.width), batch = Index{0}]() mutable {
    embedding_bag_forward<T>(cpu, {.table = view(table, {size.vocab_size, size.width}),
                                   .ids = {&ids[batch++ % batches * size.count], {size.count}},
                                   .offsets = {offsets.data(), {bags + 1}},
                                   .output = view(output, {bags, size.width}),
                                   .vocab_size = size.vocab_size});
  };
}

template <class T>
void add_half(const std::string& type, const TableSize& size) {
  add_row("main/embedding_bag 16-bit/" + label(size) + " " + type, [=](benchmark::State& state,
                                                                       int threads) {
    Cpu cpu = context(threads);
    race(state, cold_lookup<T>(cpu, size),
         {{.name = "rankops in float", .run = cold_lookup<float>(cpu, size), .compared = false}},
         {});
  });
}

}  // namespace

void add_embedding_bag_rows() {
  for_tables(add_float);
  for (const TableSize& size :
       {TableSize{2'000'000, 64, 100'000, Spread::uniform}, main_tables[2]}) {
    add_half<Float16>("fp16", size);
    add_half<BFloat16>("bf16", size);
  }
}

}  // namespace rankops::bench
