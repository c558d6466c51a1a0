// Pools the rows of bags in registers.
//
// Only the device knows how long a bag is. So the ids are first cut into equal blocks, and each
// block that lies within one bag is summed; then blocks of those blocks, and so on. A bag adds the
// largest blocks that it covers, and what is left at its ends, so no chain of additions is long.
#pragma once

#include "rankops/cuda/detail/tables/bags.cuh"
#include "rankops/cuda/detail/tables/table_readers.cuh"

namespace rankops::detail::on_gpu {

template <TableReader Reader, class U, Form F>
struct Pool {
  using Sum = SumType<U>;
  using Sums = Pack<Sum, F::lanes>;
  using Position = std::conditional_t<F::is_plain, int, Index>;

  Bags bags;
  Reader table;
  Strand<const U> weights;
  Sums* blocks;  // the rows of level 1, then those of level 2, and so on
  Index width;   // in packs
  int block_bits;

  /// Level 0 is the ids.
  __host__ __device__ Index blocks_in(int level) const {
    return bags.rules.id_count >> (level * block_bits);
  }

  __host__ __device__ Index first_block_of(int level) const {
    Index first = 0;
    for (int below = 1; below < level; ++below) first += blocks_in(below);
    return first;
  }

  /// The sum of some ids of one bag, from the blocks of levels up to `top`.
  __device__ Sums sum(Range ids, Index column, int top) const {
    auto begin = static_cast<Position>(ids.begin);
    auto end = static_cast<Position>(ids.end);
    if (end - begin == 1) return sum_ids<1>({begin, 1, end, 0}, column);  // as most features have
    Sums total{};
    for (int level = 0; begin < end; ++level) {
      const Position first_above = ((begin - 1) >> block_bits) + 1;
      const Position end_above = end >> block_bits;
      const bool is_last = level == top || first_above >= end_above;
      const Position covered = is_last ? 0 : (end_above - first_above) << block_bits;
      const Remainder rest{begin, end - begin - covered, is_last ? end : first_above << block_bits,
                           covered};
      total +=
          level == 0 ? sum_ids<loads_in_flight>(rest, column) : sum_blocks(rest, level, column);
      if (is_last) break;
      begin = first_above;
      end = end_above;
    }
    return total;
  }

  /// `size` positions from `begin` on, without the `gap` that starts at `gap_begin`.
  struct Remainder {
    Position begin;
    Position size;
    Position gap_begin;
    Position gap;

    __device__ Position operator[](Position at) const {
      return begin + at + (begin + at < gap_begin ? 0 : gap);
    }
  };

  template <int Together>
  __device__ Sums sum_ids(const Remainder& rest, Index column) const {
    const auto none = static_cast<Position>(bags.rules.ids.rows);
    Sums total{};
#pragma unroll 1
    for (Position left = rest.size; left > 0; left -= Together) {
      const Position at = rest.size - left;
      Position rows[std::size_t{Together}];
      Loaded<U, 1> scales[std::size_t{Together}] = {};
      typename Reader::Loaded values[std::size_t{Together}] = {};
#pragma unroll
      for (int k = 0; k < Together; ++k) {
        rows[k] = k < left ? static_cast<Position>(bags.rows(rest[at + k], F())) : none;
      }
#pragma unroll
      for (int k = 0; k < Together; ++k) {
        if (rows[k] == none) continue;
        values[k] = table.load(rows[k], column);
        if (weights.data != nullptr) scales[k] = start_load(weights[rest[at + k]]);
      }
#pragma unroll
      for (int k = 0; k < Together; ++k) {
        total.add_scaled(weights.data != nullptr ? widen(scales[k])[0] : 1,
                         Reader::decode(values[k], column));
      }
    }
    return total;
  }

  __device__ Sums sum_blocks(const Remainder& rest, int level, Index column) const {
    const Sums* const first = blocks + first_block_of(level) * width + column;
    Sums total{};
#pragma unroll 4
    for (Position at = 0; at < rest.size; ++at) total += Sums(first[rest[at] * width]);
    return total;
  }
};

/// Fills `level` of the blocks. After the last, `level` is one more, and the bags are pooled.
template <TableReader Reader, class U, Form F>
__global__ void __launch_bounds__(block_threads, resident_pool_blocks)
    pool_level(Pool<Reader, U, F> pool, int level, int levels, RowsIn<U, F> output) {
  const Bags& bags = pool.bags;
  const bool of_bags = level > levels;
  const int bits = of_bags ? 0 : level * pool.block_bits;
  for (const Cell cell :
       ThreadCells(of_bags ? output.count : pool.blocks_in(level), output.width)) {
    const Range block{cell.row << bits, (cell.row + 1) << bits};
    const Index bag = of_bags ? cell.row : bags.bag_of(block.begin, F());
    if (bag < 0) continue;
    const Range whole{bags.start(bag, F()), bags.start(bag + 1, F())};
    if (!of_bags && whole.end < block.end) continue;
    auto sum = pool.sum(of_bags ? whole : block, cell.column, level - 1);
    if (!of_bags) {
      pool.blocks[(pool.first_block_of(level) + cell.row) * output.width + cell.column] = sum;
      continue;
    }
    if (bags.rules.mean) {
      const auto divisor = static_cast<SumType<U>>(bags.divisor(bag, F()));
      for (int lane = 0; lane < F::lanes; ++lane) sum[lane] /= divisor;
    }
    deliver(output[cell], sum, false);
  }
}

/// `table` is a `RealTable` or a `QuantizedTable`.
template <class Table, class U>
void pool_bags(Call& call, const Bags& bags, const Table& table, const Strand<const U>& weights,
               const Rows<U>& output) {
  const auto pool_in = [&]<Form F>(F form) {
    using Reader = decltype(table.in(form));
    const int block_bits = static_cast<int>(call.tuning().bag_block_bits);
    const Index width = output.width / F::lanes;
    Pool<Reader, U, F> pool{bags, table.in(form), weights, nullptr, width, block_bits};
    int levels = 0;
    while (!bags.each_id_is_a_bag() && (pool.blocks_in(levels) >> block_bits) > 1) ++levels;
    pool.blocks = call.scratch<Pack<SumType<U>, F::lanes>>(pool.first_block_of(levels + 1), width);
    for (int level = 1; level <= levels + 1; ++level) {
      const Index rows = level > levels ? output.count : pool.blocks_in(level);
      call.launch(pool_level<Reader, U, F>, threads_for(rows * width), pool, level, levels,
                  output.in(form));
    }
  };
  with_best_form<Table::plain_lanes>(pool_in, bags, table, output);
}

}  // namespace rankops::detail::on_gpu
