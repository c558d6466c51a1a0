// Sums the rows that share a key, in a fixed order and without atomics.
//
// The sorted entries are cut into equal chunks, whatever their keys, so a hot id spreads over as
// many blocks as cold ones do. A run of equal keys inside a chunk is finished there. A chunk's
// first and last runs may go on in its neighbours: their sums form a list 16 times shorter, which
// is again sorted, and is summed in the same way.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cuda/detail/tables/id_sort.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

inline constexpr Index chunk_entries = 32;

/// Position p adds scales[p] times row sources[p].
template <class T, class Unit = T>
struct Terms {
  Rows<const Unit> rows;
  const Index* sources = nullptr;      // null for row p itself
  const SumType<T>* scales = nullptr;  // null for 1

  template <int N>
  Terms<T, Pack<T, N>> in_packs() const {
    return {rows.template in_packs<N>(), sources, scales};
  }
};

/// Two entries for each chunk: its first run and its last. Without rows there is only one chunk.
template <class Sums>
struct Edges {
  Numbers keys;
  Rows<Sums> sums;

  __device__ void set(Index edge, Index column, Index key, const Sums& sum) const {
    if (column == 0) keys.set(edge, key);
    sums(edge, column) = sum;
  }
};

template <class In, class Out, int N>
__global__ void __launch_bounds__(block_threads)
    sum_chunks(SortedKeys sorted, Terms<In, Pack<In, N>> terms, Rows<Pack<Out, N>> totals,
               bool adds, Edges<Pack<SumType<In>, N>> edges) {
  using Sum = SumType<In>;
  const bool has_edges = edges.sums.count > 0;
  for (const Cell cell : ThreadCells(ceil_div(sorted.count, chunk_entries), totals.width)) {
    const Index begin = cell.row * chunk_entries;
    const Index end = lesser(begin + chunk_entries, sorted.count);
    Index key = sorted.keys[begin];
    Pack<Sum, N> sum{};
    bool in_first_run = has_edges;
    const auto end_run = [&] {
      if (in_first_run) {
        edges.set(2 * cell.row, cell.column, key, sum);
      } else if (key < sorted.limit) {
        deliver(totals(key, cell.column), sum, adds);
      }
      in_first_run = false;
      sum = {};
    };

#pragma unroll 1
    for (Index at = begin; at < end; at += loads_in_flight) {
      Index keys[loads_in_flight];
      Index positions[loads_in_flight];
      Sum scales[loads_in_flight] = {};
      Pack<In, N> values[loads_in_flight] = {};
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) {
        keys[k] = at + k < end ? sorted.keys[at + k] : sorted.limit;
        positions[k] = sorted.position(lesser(at + k, end - 1));
      }
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) {
        if (keys[k] == sorted.limit) continue;
        const Index p = positions[k];
        values[k] = terms.rows(terms.sources != nullptr ? terms.sources[p] : p, cell.column);
        scales[k] = terms.scales != nullptr ? terms.scales[p] : 1;
      }
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) {
        if (keys[k] != key) end_run();
        key = keys[k];
        sum.add_scaled(scales[k], widen(values[k]));
      }
    }
    // A chunk of one run gives its sum as the first edge, and zero as the last.
    if (in_first_run || !has_edges) end_run();
    if (has_edges) edges.set(2 * cell.row + 1, cell.column, key, sum);
  }
}

template <class In, class Out, int N>
void sum_levels(Call& call, const SortedKeys& sorted, const Terms<In>& terms,
                const Rows<Pack<Out, N>>& totals, bool adds) {
  using Sum = SumType<In>;
  const Index chunks = ceil_div(sorted.count, chunk_entries);
  const Index edge_count = chunks > 1 ? 2 * chunks : 0;
  const Numbers keys = Numbers::in_scratch(call, edge_count, sorted.keys.wide);
  const Rows<Sum> sums = scratch_rows<Sum>(call, edge_count, terms.rows.width);
  call.launch(sum_chunks<In, Out, N>, threads_for(chunks * totals.width), sorted,
              terms.template in_packs<N>(), totals, adds,
              Edges<Pack<Sum, N>>{keys, sums.template in_packs<N>()});
  if (edge_count == 0) return;
  sum_levels(call, {.keys = keys, .positions = {}, .count = edge_count, .limit = sorted.limit},
             Terms<Sum>{sums.read_only()}, totals, adds);
}

/// Row k of `totals` gets the sum of the terms whose key is k. Rows without one are not touched.
template <class In, class Out>
void sum_runs(Call& call, const SortedKeys& sorted, const Terms<In>& terms, const Rows<Out>& totals,
              bool adds = false) {
  if (totals.size() == 0) return;
  with_widest_packs<In>(
      [&](auto lanes) {
        sum_levels(call, sorted, terms, totals.template in_packs<lanes.value>(), adds);
      },
      terms.rows, totals);
}

/// As `sum_runs`, for a whole gradient: unless it is added to, the other rows become zero.
template <class In, class T>
void sum_into_gradient(Call& call, const SortedKeys& sorted, const Terms<In>& terms,
                       const Grad<T, Device>& gradient) {
  if (!gradient.accumulates()) fill_zeros(call, rows_of(gradient.view()));
  sum_runs(call, sorted, terms, rows_of(gradient.view()), gradient.accumulates());
}

/// Writes the `rows`, `grad_rows` and `count` of a sparse backward pass.
template <class In, class SparseArgs>
void sum_into_sparse_gradient(Call& call, const SortedKeys& sorted, const Terms<In>& terms,
                              const SparseArgs& args) {
  sum_runs(call, list_distinct_keys(call, sorted, args.rows, args.count.data()), terms,
           rows_of(args.grad_rows));
}

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
