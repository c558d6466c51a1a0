// What both passes of attention are made of. Queries lie in the lanes, and keys are broadcast, so a
// softmax needs no sum across lanes and no query's bits depend on its neighbours.
#pragma once

#include <limits>

#include "rankops/cpu/detail/kernels/attention/jobs.hpp"
#include "rankops/cpu/detail/kernels/products/block.hpp"
#include "rankops/cpu/detail/kernels/row_sum.hpp"

namespace rankops::detail::inline RANKOPS_ISA::attention {

template <class T>
inline constexpr T hidden_score = -std::numeric_limits<T>::infinity();

template <class T>
[[gnu::always_inline]] inline AdjacentRows<const T> to_read(const AdjacentRows<T>& rows) {
  return {rows.data, rows.stride};
}

template <class T>
[[gnu::noinline]] void zero_rows(const AdjacentRows<T> rows, Index count, Index columns) {
  for (Index row = 0; row < count; ++row) {
    in_vectors<Lanes<T>>(
        columns, [to = rows[row]](auto lanes, Index at) { lanes.store(to + at, lanes.splat(0)); });
  }
}

/// to[row] = factors[row · step] · from[row]
template <class T>
[[gnu::noinline]] void scale_rows(const AdjacentRows<const T> from, const T* factors, Index step,
                                  const AdjacentRows<T> to, Index count, Index columns) {
  for (Index row = 0; row < count; ++row) {
    const auto factor = Lanes<T>::splat(factors[row * step]);
    in_vectors<Lanes<T>>(columns, [=, source = from[row], target = to[row]](auto lanes, Index at) {
      lanes.store(target + at, factor * lanes.load(source + at));
    });
  }
}

/// to += factor · from
template <class T>
[[gnu::noinline]] void add_scaled(T* to, T factor, const T* from, Index columns) {
  in_vectors<Lanes<T>>(columns, [=](auto lanes, Index at) {
    lanes.store(to + at, lanes.multiply_add(lanes.splat(factor), lanes.load(from + at),
                                            lanes.load(to + at)));
  });
}

template <class T>
[[gnu::always_inline]] inline T dot_of(const T* a, const T* b, Index columns) {
  using L = Lanes<T>;
  typename L::Vector sum = L::splat(0);
  in_vectors<Lanes<T>>(columns, [&](auto lanes, Index at) __attribute__((always_inline)) {
    sum = L::multiply_add(lanes.load(a + at), lanes.load(b + at), sum);
  });
  return L::total(sum);
}

/// to[at] = row · rows[at], for `count` rows. It may write a few more.
template <class T>
[[gnu::noinline]] void dots_with(const T* row, const AdjacentRows<const T> rows, Index count,
                                 Index columns, T* to, Lookahead& ahead) {
  using L = Lanes<T>;
  constexpr int side = Squares<T>::side;
  for (Index first = 0; first < count; first += side) {
    ahead.step();
    const T* own[side];
    typename L::Vector sums[side];
    RANKOPS_UNROLL
    for (int at = 0; at < side; ++at) {
      own[at] = rows.data + lesser(first + at, count - 1) * rows.stride;
      sums[at] = L::splat(0);
    }
    in_vectors<L>(columns, [&](auto lanes, Index column) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (int at = 0; at < side; ++at) {
        sums[at] =
            L::multiply_add(lanes.load(row + column), lanes.load(own[at] + column), sums[at]);
      }
    });
    const auto totals = Squares<T>::totals(sums);
    __builtin_memcpy(to + first, &totals, sizeof totals);
  }
}

/// to += Σ factors[at] · rows[at]. A tile of one row would wait for its few sums.
template <class T>
[[gnu::noinline]] void add_weighted(T* to, const T* factors, const AdjacentRows<const T> rows,
                                    Index count, Index all_columns) {
  if (all_columns == 0) return;
  for_row_sums<T>(all_columns, true,
                  [&]<class L, int Vectors, bool Partial>(Index first, Index columns) {
                    const RowReader<L, Vectors, Partial, T> reader({rows.data, rows.stride},
                                                                   all_columns, first, columns);
                    RowSum<L, Vectors, Partial, T, T> sum(reader, columns, 0);
                    for (Index at = 0; at < count; ++at)
                      sum.add(reader.rows.data + at * reader.rows.stride, L::splat(factors[at]));
                    sum.store(to + first, true);
                  });
}

/// Some rows of queries or of gradients, as scaled copies, and their words transposed.
template <class T>
struct BandRows {
  AdjacentRows<T> rows;
  T* columns;
};

/// A job's scratch, and the products that work in it. If K's words hold several terms, all factors
/// are copied into words, which rounds them.
template <class T, ProductKernel K = FloatKernel<T>>
class Band {
 public:
  using L = RuleLanes<T>;
  static constexpr bool rounds = K::terms > 1;

  /// For at most so many `count` queries at a time.
  Band(const AttendedHead<T>& head, Index count, T* scratch) : head_(head) {
    const auto take = [&scratch](Index size) { return scratch += size, scratch - size; };
    const auto rows_of = [&, padded = round_up(count, L::width)](Index width) {
      return BandRows<T>{{take(padded * width), width}, take(padded * width)};
    };
    scores = take(block_keys * block_keys);
    slopes = take(block_keys * block_keys);
    notes[0] = take(band_queries);
    notes[1] = take(band_queries);
    queries = rows_of(head.key_width);
    grads = rows_of(head.value_width);
    packed_keys_ = take(block_keys * head.key_width);
    packed_values_ = take(block_keys * head.value_width);
    narrow_panel_ = take(2 * block_keys * L::width);  // and room to read past the values
  }

  /// Fills `queries` or `grads`, whose columns go in blocks of `block` lanes. Zeros fill the last
  /// vector.
  void load(const BandRows<T>& to, const AdjacentRows<const T>& from, T factor, Index count,
            Index block) const {
    const Index padded = round_up(count, L::width);
    const Index width = to.rows.stride;
    scale_rows(from, &factor, 0, to.rows, count, width);
    zero_rows(to.rows.from(count, 0), 1, (padded - count) * width);
    for (Index first = 0; first < padded; first += block) {
      const Index lanes = lesser(block, padded - first);
      AdjacentRows<const T> words = to_read(to.rows.from(first, 0));
      if constexpr (rounds) words = copy_words(K(), words, lanes, width, packed_keys_);
      pack_columns<FloatKernel<T>>(words.data, words.stride, words.stride, lanes, lanes,
                                   to.columns + first * words.stride);
    }
  }

  /// Makes `keys` and `values` start at this key. Rows that several blocks of queries will read are
  /// copied, since the strides of a product's slices fill only a part of the cache.
  void go_to_keys(Index first, Index count, bool are_reused) {
    if constexpr (rounds) {
      keys = copy_words(K(), head_.key.from(first, 0), count, head_.key_width, packed_keys_);
      return go_to_values(first, count);
    }
    const auto rows_of = [&](const AdjacentRows<const T>& all, Index width, T* room) {
      if (!are_reused || all.stride == width) return all.from(first, 0);
      const T one = 1;
      scale_rows<T>(all.from(first, 0), &one, 0, {room, width}, count, width);
      return AdjacentRows<const T>{room, width};
    };
    keys = rows_of(head_.key, head_.key_width, packed_keys_);
    values = rows_of(head_.value, head_.value_width, packed_values_);
  }

  /// A word holds the values of neighbouring keys, and zeros in the place of any after these.
  void go_to_values(Index first, Index count) {
    if constexpr (rounds) {
      values = pairs_of(head_.value.from(first, 0), count, head_.value_width, packed_values_);
    }
  }

  /// So many rows, with the terms of each column in words.
  static AdjacentRows<const T> pairs_of(const AdjacentRows<const T>& rows, Index count,
                                        Index columns, T* room) {
    if constexpr (!rounds) return rows;
    pack_rows<K>(rows, count, columns, columns, room);
    return {room, columns};
  }

  /// Has about so many tiles prefetch the keys [first, end), or if there are none the next job's
  /// rows. Rows with gaps between them would otherwise arrive one by one, with the arithmetic idle.
  void look_ahead(Index first, Index end, const Upcoming<T>& next, Index tiles) {
    const bool is_last = first >= end;
    const Index count = lesser(is_last ? next.keys : end - first, block_keys);
    for (Lookahead& each : ahead) each = {};
    if (count > 0) {
      ahead[0].add(is_last ? next.key : head_.key.from(first, 0), count, head_.key_width);
      ahead[0].add(is_last ? next.value : head_.value.from(first, 0), count, head_.value_width);
    }
    if (is_last && next.queries > 0) {
      ahead[1].add(next.query, next.queries, head_.key_width);
      if (next.grad_output.data != nullptr)
        ahead[1].add(next.grad_output, next.queries, head_.value_width);
    }
    for (Lookahead& each : ahead) each.spread_over(greater(tiles, 1));
  }

  /// C = A · B, or C += A · B, by the tile of all products. Word (i, j) of A is a[i][j · a_step].
  [[gnu::noinline]] void multiply(const AdjacentRows<const T>& a, Index a_step,
                                  const AdjacentRows<const T>& b, const AdjacentRows<T>& c,
                                  Index rows, Index terms, Index columns, bool adds) const {
    Block<K> block(terms, columns);
    rounds ? block.read_in_place(b) : block.read(b, /*m=*/0, narrow_panel_);
    block.a = a;
    block.a_step = a_step;
    block.c = c;
    block.bias = nullptr;
    block.store = {adds, false};
    block.lookahead = &ahead[a_step == 1 ? 0 : 1];
    block.multiply(rows);
  }

  /// to[key][lane] = from[key] · the row of the band's query `first` + lane, for `count` keys.
  void pair_up(const AdjacentRows<const T>& from, Index count, const BandRows<T>& rows, Index first,
               Index lanes, T* to) const {
    const Index width = rows.rows.stride;
    multiply(from, 1, {rows.columns + first * ceil_div(width, K::terms), lanes}, {to, lanes}, count,
             width, lanes, /*adds=*/false);
  }

  /// Sets pairs[key][lane] to `filler` unless key < lane + `seen`, whatever it holds.
  static void hide(T* pairs, Index count, Index lanes, Index seen, T filler) {
    static constexpr T lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (Index lane = 0; lane < lanes && lane + seen < count; lane += L::width) {
      const Index first = greater(lane + seen, 0);
      auto margin = L::load(lane_numbers) + L::splat(static_cast<T>(lane + seen - first));
      for (Index key = first; key < count; ++key, margin -= L::splat(1)) {
        T* const own = pairs + key * lanes + lane;
        L::store(own, L::if_positive(margin, L::load(own), L::splat(filler)));
      }
    }
  }

  /// What a score is replaced by to get the weight 0.
  T filler() const { return head_.softmax ? hidden_score<T> : 0; }

  mutable Lookahead ahead[2];  // for the products over widths, and those over keys
  BandRows<T> queries;         // times the scale
  BandRows<T> grads;           // of the outputs, or in a forward pass the outputs
  AdjacentRows<const T> keys;
  AdjacentRows<const T> values;
  T* scores;    // [keys, lanes] of one block, which become weights
  T* slopes;    // the same for their gradients
  T* notes[2];  // a number for each query of the band

 private:
  const AttendedHead<T>& head_;
  T* narrow_panel_;
  T* packed_keys_;
  T* packed_values_;
};

/// Some queries of a band that fill the lanes of a few vectors, and the keys that they meet next.
struct PairBlock {
  Index first;  // in the band
  Index queries;
  Index lanes;  // `queries`, rounded up to vectors
  Index keys;
  Index seen;  // the first query sees so many of the keys, and each later one sees one more
};

/// Calls step(vectors abreast, their first lane) across a block's lanes.
template <class T, class Step>
[[gnu::always_inline]] inline void across_lanes(const PairBlock& block, const Step& step) {
  constexpr int most = std::same_as<T, float> ? widest_tile<FloatKernel<T>> : 1;
  using Wide = Abreast<Lanes<T>, most>;
  Index lane = 0;
  for (; lane + Wide::width <= block.lanes; lane += Wide::width) step(Wide{}, lane);
  for (; lane < block.lanes; lane += Lanes<T>::width) step(RuleLanes<T>{}, lane);
}

/// Calls visit(block) for the blocks of the queries [begin, end) that see some of the history's
/// keys [key, key + count).
template <class T, class Visit>
[[gnu::always_inline]] inline void for_pair_blocks(const AttendedHead<T>& head, Index begin,
                                                   Index end, Index block, Index key, Index count,
                                                   const Visit& visit) {
  for (Index first = begin; first < end; first += block) {
    const Index queries = lesser(block, end - first);
    const Index keys = lesser(head.history_of(first + queries - 1) - key, count);
    if (keys <= 0) continue;
    visit(PairBlock{first - begin, queries, round_up(queries, Lanes<T>::width), keys,
                    head.causal ? head.position_of(first) + 1 - key : keys});
  }
}

/// The same for the candidates' own keys, which form one row of pairs. Its first 1 − `seen` queries
/// are no candidates.
template <class T, class Visit>
[[gnu::always_inline]] inline void for_candidate_blocks(const AttendedHead<T>& head, Index begin,
                                                        Index end, Index block,
                                                        const Visit& visit) {
  for (Index first = begin; first < end; first += block) {
    const Index queries = lesser(block, end - first);
    const Index seen = head.position_of(first) + 1 - head.history;
    if (seen + queries <= 1) continue;
    visit(
        PairBlock{first - begin, queries, round_up(queries, Lanes<T>::width), 1, lesser(seen, 1)});
  }
}

}  // namespace rankops::detail
