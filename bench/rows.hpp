// Each operator's rows. They are named group/operator pass/shape, in these groups:
//   main   the usual shapes, of which docs/performance.md reports some
//   sweep  odd widths, one slot, other precisions and other places in memory
//   scale  ten times the batch, and tiny calls
#pragma once

#include "peers/peers.hpp"
#include "rankops/rankops.hpp"

namespace rankops::bench {

void add_batch_fc_rows();
void add_packed_fc_rows();
void add_rank_attention_rows();
void add_attention_rows();
void add_layer_rows();
void add_c_embedding_rows();
void add_embedding_bag_rows();
void add_quantized_rows();
void add_serving_rows();
void add_memory_rows();
void add_keyed_rows();
void add_keyed_life_rows();
void add_update_rows();
void add_unzip_rows();

template <class T>
View<T> view(Buffer<T>& buffer, const Shape& shape) {
  return {buffer.data(), shape};
}

/// A context for us, and as many threads for PyTorch.
inline Cpu context(int threads) {
  pytorch::set_threads(threads);
  return Cpu({.threads = threads});
}

/// Races a job against itself at ten times the batch, and reports how its scratch grows too.
inline void race_tenfold(benchmark::State& state, int threads,
                         const std::function<Call(Cpu&, Index factor)>& job) {
  Cpu once = context(threads);
  Cpu tenfold = context(threads);
  race(state, job(once, 1), {{.name = "time at 10x", .run = job(tenfold, 10), .compared = false}},
       {});
  state.counters["scratch KiB"] = static_cast<double>(once.scratch_bytes()) / 1024;
  state.counters["scratch KiB at 10x"] = static_cast<double>(tenfold.scratch_bytes()) / 1024;
}

inline const TableSize main_tables[] = {{4'000'000, 16, 200'000, Spread::zipf},
                                        {2'000'000, 64, 100'000, Spread::zipf},
                                        {1'000'000, 128, 100'000, Spread::uniform},
                                        {1'000'000, 9, 200'000, Spread::zipf}};

/// Calls add(group, size) for the tables of both groups.
inline void for_tables(const std::function<void(const std::string&, const TableSize&)>& add) {
  for (const TableSize& size : main_tables) add("main", size);
  for (const Index width : {1, 7, 17, 33, 100}) {
    add("sweep", {1'000'000, width, 100'000, Spread::zipf});
  }
}

inline Buffer<std::uint8_t> quantized_table(const TableProblem& p, int bits) {
  const Index row_bytes = quantized_row_bytes(p.width, bits);
  Buffer<std::uint8_t> bytes(p.vocab_size * row_bytes);
  Cpu cpu({.threads = 2});
  quantize_rows(cpu,
                {{p.table, {p.vocab_size, p.width}}, {bytes, {p.vocab_size, row_bytes}}, bits});
  return bytes;
}

inline std::string label(const TableSize& size) {
  return label({size.vocab_size, size.width, size.count}) +
         (size.spread == Spread::zipf ? " Zipf" : " uniform");
}

}  // namespace rankops::bench
