// The third stage of the table pipeline: sums each group's terms in registers, in a fixed order and
// without atomics, and hands the sum to a sink.
//
// The entries are cut into equal chunks, whatever their rows, so a hot id spreads over as many
// blocks as cold ones do. A group inside a chunk is finished there. One that goes on in a neighbour
// leaves its sum at the chunk's edge. The edges form a much shorter list, summed in the same way.
#pragma once

#include <utility>

#include "rankops/cuda/detail/tables/row_groups.cuh"

namespace rankops::detail::on_gpu {

/// The weight of an id, which is 1 without weights.
template <class U>
__device__ SumType<U> weight_at(const Strand<const U>& weights, Index position) {
  return weights.data != nullptr ? widen(weights[position]) : 1;
}

/// Term t is scales[t] times row sources[t].
template <class T, class Matrix = Rows<const T>>
struct Terms {
  Matrix rows;
  const Index* sources = nullptr;      // null for row t itself
  const SumType<T>* scales = nullptr;  // null for 1
  Strand<const T> weights{};  // the caller's, which `scales` include; only checks read them

  template <Form F>
  Terms<T, RowsIn<const T, F>> in(F form) const {
    return {rows.in(form), sources, scales};
  }
};

/// Which part of a group's sum a sink is given.
struct Part {
  Index row;
  Index column;  // in packs; a team's spare lanes have one past the row's end, and a sum of zero
  Index entry;   // no other group of this launch has the same
  bool first_strip;
  bool last_sweep;
};

/// The device's side of a sink:
///
///   is_closed()          true if the kernel is to return at once
///   expect(row, column)  a hint that this part comes soon
///   take(part, sum)
///
/// One that `spans_rows` has a `team`, whose lanes come to `take` together, with one strip of a row
/// after another. If a row has several strips, all of them come in a first sweep, and then again.
template <class S>
concept RowSink = std::is_trivially_copyable_v<S> && requires {
  { S::spans_rows } -> std::convertible_to<bool>;
};

/// Two entries for each chunk: a first group that began earlier, and a last one that goes on.
template <class Sum, Form F>
struct Edges {
  Numbers rows;  // without data if no group crosses chunks
  RowsIn<Sum, F> sums;
};

/// One column of one chunk.
template <class In, Form F, RowSink Sink>
__device__ void sum_chunk(const RowGroups& groups, Range chunk, Index number, Part part,
                          const Terms<In, RowsIn<const In, F>>& terms,
                          const Edges<SumType<In>, F>& edges, const Sink& sink) {
  using Sum = SumType<In>;
  using Row = std::conditional_t<F::is_plain, int, Index>;
  const auto none = static_cast<Row>(groups.limit);
  const auto row_at = [&](Index at) {
    return is_below(at, groups.count) ? static_cast<Row>(groups.rows(at, F())) : none;
  };
  const bool has_column = part.column < terms.rows.width;
  bool began_earlier = row_at(chunk.begin - 1) == row_at(chunk.begin);
  if (edges.rows.data != nullptr && part.column == 0) {
    const bool goes_on = row_at(chunk.end - 1) == row_at(chunk.end);
    edges.rows.set(2 * number, began_earlier ? row_at(chunk.begin) : none);
    edges.rows.set(2 * number + 1, goes_on ? row_at(chunk.end) : none);
  }

  Pack<Sum, F::lanes> sum{};
#pragma unroll 1
  for (Index first = chunk.begin; first < chunk.end; first += loads_in_flight) {
    Row rows[loads_in_flight + 1];
    Row numbers[loads_in_flight];
    Sum scales[loads_in_flight] = {};
    Loaded<In, F::lanes> values[loads_in_flight] = {};
#pragma unroll
    for (int k = 0; k <= loads_in_flight; ++k) rows[k] = row_at(first + k);
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      numbers[k] = static_cast<Row>(groups.terms(lesser(first + k, chunk.end - 1), F()));
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      if (first + k >= chunk.end || rows[k] == none || !has_column) continue;
      const Index source = terms.sources != nullptr ? terms.sources[numbers[k]] : numbers[k];
      values[k] = start_load(terms.rows(source, part.column));
      scales[k] = terms.scales != nullptr ? terms.scales[numbers[k]] : 1;
      if (rows[k] != rows[k + 1]) sink.expect(rows[k], part.column);
    }
    // Shifting the arrays, rather than indexing them, keeps them in registers without unrolling
    // this loop and the sink's code with it.
#pragma unroll 1
    for (Index at = first; at < lesser(first + loads_in_flight, chunk.end); ++at) {
      sum.add_scaled(scales[0], widen(values[0]));
      const bool goes_on = rows[0] == rows[1];
      if (rows[0] != none && (!goes_on || at + 1 == chunk.end)) {
        if (!began_earlier && !goes_on) {
          part.row = rows[0];
          part.entry = at;
          sink.take(part, sum);
        } else if (has_column) {
          if (began_earlier) {
            edges.sums(2 * number, part.column) = sum;
            sum = {};
          }
          if (goes_on) edges.sums(2 * number + 1, part.column) = sum;
        }
        sum = {};
      }
      began_earlier = began_earlier && goes_on;
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) {
        rows[k] = rows[k + 1];
        if (k == 0) continue;
        values[k - 1] = values[k];
        scales[k - 1] = scales[k];
      }
    }
  }
}

/// The threads that share a chunk.
template <RowSink Sink>
__host__ __device__ Index lanes_for(const Sink& sink, Index width) {
  if constexpr (Sink::spans_rows) {
    return sink.team.size();
  } else {
    return width;
  }
}

template <class In, Form F, RowSink Sink>
__global__ void __launch_bounds__(block_threads, resident_table_blocks)
    sum_chunks(RowGroups groups, Index chunk_entries, Terms<In, RowsIn<const In, F>> terms,
               Edges<SumType<In>, F> edges, Sink sink) {
  if (sink.is_closed()) return;
  const Index width = terms.rows.width;
  const Index lanes = lanes_for(sink, width);
  const int sweeps = lanes < width ? 2 : 1;
  for (const auto [number, lane] : ThreadCells(ceil_div(groups.count, chunk_entries), lanes)) {
    const Range chunk{number * chunk_entries, lesser((number + 1) * chunk_entries, groups.count)};
    for (int sweep = 1; sweep <= sweeps; ++sweep) {
      for (Index strip = 0; strip < width; strip += lanes) {
        const Part part{0, strip + lane, 0, strip == 0, sweep == sweeps};
        sum_chunk<In, F>(groups, chunk, number, part, terms, edges, sink);
      }
    }
  }
}

/// Takes all its scratch before the first launch, so that a sink gets everything or nothing.
template <class In, Form F, RowSink Sink>
void sum_levels(Call& call, RowGroups groups, const Terms<In>& terms, F form, const Sink& sink) {
  using Sum = SumType<In>;
  const bool all_differ = groups.rows.data == nullptr;
  const Index chunk_entries = all_differ ? loads_in_flight : call.tuning().chunk_entries;
  const Index width = terms.rows.width;
  const auto edges_of = [&](Index count) {
    return all_differ || count <= chunk_entries ? 0 : 2 * ceil_div(count, chunk_entries);
  };
  struct Level {
    Numbers rows;
    Rows<Sum> sums;
  };
  const auto room_for = [&](Index count) {
    return Level{Numbers::in_scratch(call, count, groups.rows.wide),
                 packed_rows(call.scratch<Sum>(count, width), count, width)};
  };
  Level written = room_for(edges_of(groups.count));
  Level spare = room_for(edges_of(edges_of(groups.count)));

  const auto launch = [&]<class Term>(const Terms<Term>& its_terms) {
    const Index threads = ceil_div(groups.count, chunk_entries) * lanes_for(sink, width / F::lanes);
    const Numbers edge_rows = edges_of(groups.count) > 0 ? written.rows : Numbers();
    call.launch(sum_chunks<Term, F, Sink>, threads_for(threads), groups, chunk_entries,
                its_terms.in(form), Edges<Sum, F>{edge_rows, written.sums.in(form)}, sink);
  };
  launch(terms);
  while (edges_of(groups.count) > 0) {
    groups = {written.rows, {nullptr, written.rows.wide}, edges_of(groups.count), groups.limit};
    const Terms<Sum> edges{written.sums.read_only()};
    std::swap(written, spare);
    launch(edges);
  }
}

/// The host's side of a sink has `fits(form)`, and two steps. `begin(call, groups, terms)` queues
/// what must come before the sums, and returns the groups with the row numbers that the sink is to
/// be given. `open(call, groups, form)` then returns a `RowSink`.
template <class In, class Sink>
void sum_groups(Call& call, const RowGroups& groups, const Terms<In>& terms, const Sink& sink) {
  const RowGroups named = sink.begin(call, groups, terms);
  if (groups.count == 0 || groups.limit == 0 || terms.rows.width == 0) return;
  with_best_form<vector_lanes<In>>(
      [&](Form auto form) { sum_levels(call, named, terms, form, sink.open(call, named, form)); },
      named, terms.rows, sink);
}

}  // namespace rankops::detail::on_gpu
