// Sums segments of picked rows in registers: bags of a table, and gradients of repeated ids.
#pragma once

#include "rankops/cpu/detail/kernels/row_sum.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// Segment s is the sum, in order and rounded once, of weights[k] · source[rules.row_of(ids[k])]
/// for k in [starts[s], starts[s + 1]). It goes to target[target_rows[s]], or to target[s].
template <class S, class To = S>
struct PoolRows {
  Index begin = 0;  // the segments to sum
  Index end = 0;
  Index columns = 0;
  Matrix<const S> source{};
  const Index* ids = nullptr;
  IdRules rules{};
  bool all_held = false;  // whether each id of these segments is known to have a row
  const Computed<To>* weights = nullptr;
  const Index* starts = nullptr;
  Index known_ids = 0;  // how far `ids` may be read ahead: at least starts[end]
  Matrix<To> target{};
  const Index* target_rows = nullptr;
  bool mean = false;
  const Index* lengths = nullptr;  // what a mean divides by, if not the segments' own lengths
  Computed<To> zero = 0;           // sums start from it; −0 keeps the sign of a single term
  bool accumulate = false;
};

inline namespace RANKOPS_ISA {

/// Finds where the row of an id starts.
class RowFinder {
 public:
  RowFinder(const AdjacentRows<const std::byte>& table, const IdRules& rules)
      : rules_(rules),
        stride_(to_size(table.stride)),
        of_id_0_(reinterpret_cast<std::uintptr_t>(table.data) - to_size(rules.start) * stride_) {}

  /// For an id that the table does not hold, the address may be prefetched but not read.
  [[gnu::always_inline]] const std::byte* held(Index id) const {
    return reinterpret_cast<const std::byte*>(of_id_0_ + to_size(id) * stride_);
  }

  [[gnu::always_inline]] const std::byte* held_or_zeros(Index id) const {
    return select_without_branch(rules_.holds(id), held(id), +zero_row);
  }

 private:
  IdRules rules_;
  std::uintptr_t stride_;
  std::uintptr_t of_id_0_;
};

/// Columns [first, first + columns) of segments [begin, end).
template <class L, int Vectors, bool Partial, class S, class To>
[[gnu::noinline]] void pool_columns(const PoolRows<S, To>& job, Index begin, Index end, Index first,
                                    Index columns) {
  using Reader = RowReader<L, Vectors, Partial, S>;
  static constexpr Computed<To> zero = 0;
  static constexpr Computed<To> one = 1;
  constexpr Index distance = pooled_rows_ahead(Reader::lines);
  const Reader reader(job.source, job.columns, first, columns);
  const RowFinder finder(reader.rows, job.rules);
  const Index* const ids = job.ids;
  const Index prefetching_end = job.known_ids - distance;
  const bool plain = job.all_held && job.weights == nullptr;
  const bool aligned =
      Reader::may_fill_lines && !may_straddle(reader.rows.data, reader.rows.stride);

  for (Index segment = begin; segment < end; ++segment) {
    RowSum<L, Vectors, Partial, S, To> sum(reader, columns, job.zero);
    const Index stop = job.starts[segment + 1];
    for (Index k = job.starts[segment]; k < stop;) {
      const Index* const upcoming = k < prefetching_end ? ids + distance : ids;
      const Index last = k < prefetching_end ? lesser(stop, prefetching_end) : stop;
      // The fewer instructions a row takes, the more rows the processor can wait for at once.
      const auto add_plainly = [&](bool straddles) __attribute__((always_inline)) {
        do {
          prefetch_lines<Reader::lines>(finder.held(upcoming[k]), reader.bytes, straddles);
          sum.add(finder.held(ids[k]));
        } while (++k < last);
      };
      if (plain && aligned) {
        add_plainly(false);
      } else if (plain) {
        add_plainly(true);
      } else {
        do {
          prefetch_lines<Reader::lines>(finder.held_or_zeros(upcoming[k]), reader.bytes, true);
          const std::byte* const row = finder.held_or_zeros(ids[k]);
          const Computed<To>* const weight = job.weights != nullptr ? job.weights + k : &one;
          sum.add(row, L::splat(*select_without_branch(row != zero_row, weight, &zero)));
        } while (++k < last);
      }
    }
    sum.finish();
    if (job.mean) {
      sum.divide(
          greater(job.lengths != nullptr ? job.lengths[segment] : stop - job.starts[segment], 1));
    }
    if (job.target_rows != nullptr && segment + rows_ahead < job.end) {
      constexpr Index bytes = Vectors * L::width * bytes_of<To>;
      prefetch_lines<ceil_div(bytes, cache_line)>(
          job.target.at(job.target_rows[segment + rows_ahead], first), columns * bytes_of<To>,
          true);
    }
    const Index target_row = job.target_rows != nullptr ? job.target_rows[segment] : segment;
    sum.store(job.target.at(target_row, first), job.accumulate);
  }
}

/// Wide rows take several passes, over a few ids at a time.
template <class S, class To>
void execute(const PoolRows<S, To>& job) {
  using T = Computed<To>;
  const bool adjacent = job.source.column_stride == 1 && job.target.column_stride == 1;
  const bool one_pass = job.columns <= (adjacent ? most_summed_vectors * Lanes<T>::width : 1);
  constexpr Index most_ids =
      RowReader<Scalar<T>, 1, false, S>::is_quantized ? quantized_ids_in_a_pass : ids_in_a_pass;
  for (Index begin = job.begin, end = 0; begin < job.end; begin = end) {
    end = one_pass ? job.end : begin + 1;
    while (end < job.end && job.starts[end] - job.starts[begin] < most_ids) ++end;
    for_row_sums<T>(job.columns, adjacent,
                    [&]<class L, int Vectors, bool Partial>(Index first, Index columns) {
                      pool_columns<L, Vectors, Partial>(job, begin, end, first, columns);
                    });
  }
}

}  // namespace
}  // namespace rankops::detail
