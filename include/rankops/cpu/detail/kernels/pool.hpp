// Sums segments of picked rows in registers: bags of a table, and gradients of repeated ids.
#pragma once

#include "rankops/cpu/detail/kernels/row_sum.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// Row k is table[rules.row_of(ids[k])], or else the adjacent elements at addresses[k]. One that is
/// not held, or null, is zeros.
template <class S>
struct PickedRows {
  Matrix<const S> table{};
  const Index* ids = nullptr;
  IdRules rules{};
  const std::byte* const* addresses = nullptr;
  bool all_held = false;  // whether each row that is summed is known to be there
  Index known = 0;        // how far `ids` or `addresses` may be read ahead
};

/// Segment s is the sum, in order and rounded once, of weights[k] · row k of `source` for k in
/// [starts[s], starts[s + 1]). It goes to target[target_rows[s]], or to target[s].
template <class S, class To = S>
struct PoolRows {
  Index segments = 0;
  Index columns = 0;
  PickedRows<S> source{};
  const Computed<To>* weights = nullptr;
  const Index* starts = nullptr;
  Matrix<To> target{};
  const Index* target_rows = nullptr;
  const Index* divisors = nullptr;  // of each segment, for a mean; 0 counts as 1
  Computed<To> zero = 0;            // sums start from it; −0 keeps the sign of a single term
  bool accumulate = false;
};

inline namespace RANKOPS_ISA {

/// Finds where a row starts, from its pick: its id, or the bits of its address. The same
/// multiply-add serves both, so the loops are compiled once.
class RowFinder {
 public:
  using Pick [[gnu::may_alias]] = Index;
  static_assert(sizeof(Pick) == sizeof(void*));

  RowFinder(const AdjacentRows<const std::byte>& table, const IdRules& rules)
      : first_(to_size(rules.start)),
        count_(to_size(rules.rows)),
        stride_(to_size(table.stride)),
        of_pick_0_(reinterpret_cast<std::uintptr_t>(table.data) - first_ * stride_) {}

  /// For addresses, of which only null is not held. Rows start `skipped` bytes after them.
  explicit RowFinder(Index skipped)
      : first_(1), count_(UINTPTR_MAX), stride_(1), of_pick_0_(to_size(skipped)) {}

  /// If the row is not held, the result may be prefetched but not read.
  [[gnu::always_inline]] const std::byte* held(Index pick) const {
    return reinterpret_cast<const std::byte*>(of_pick_0_ + to_size(pick) * stride_);
  }

  [[gnu::always_inline]] const std::byte* held_or_zeros(Index pick) const {
    return select_without_branch(to_size(pick) - first_ < count_, held(pick), +zero_row);
  }

 private:
  std::uintptr_t first_;
  std::uintptr_t count_;
  std::uintptr_t stride_;
  std::uintptr_t of_pick_0_;
};

/// Columns [first, first + columns) of segments [begin, end).
template <class L, int Vectors, bool Partial, class S, class To>
[[gnu::noinline]] void pool_columns(const PoolRows<S, To>& job, Index begin, Index end, Index first,
                                    Index columns) {
  using Reader = RowReader<L, Vectors, Partial, S>;
  static constexpr Computed<To> zero = 0;
  static constexpr Computed<To> one = 1;
  constexpr Index distance = pooled_rows_ahead(Reader::lines);
  const PickedRows<S>& source = job.source;
  const Reader reader(source.table, job.columns, first, columns);
  const bool by_id = source.addresses == nullptr;
  const RowFinder finder =
      by_id ? RowFinder(reader.rows, source.rules) : RowFinder(Reader::byte_of(first));
  const RowFinder::Pick* const picks =
      by_id ? source.ids : reinterpret_cast<const RowFinder::Pick*>(source.addresses);
  const Index prefetching_end = source.known - distance;
  const bool plain = source.all_held && job.weights == nullptr;
  const bool aligned =
      Reader::may_fill_lines && by_id && !may_straddle(reader.rows.data, reader.rows.stride);

  for (Index segment = begin; segment < end; ++segment) {
    RowSum<L, Vectors, Partial, S, To> sum(reader, columns, job.zero);
    const Index stop = job.starts[segment + 1];
    for (Index k = job.starts[segment]; k < stop;) {
      const RowFinder::Pick* const upcoming = k < prefetching_end ? picks + distance : picks;
      const Index last = k < prefetching_end ? lesser(stop, prefetching_end) : stop;
      // The fewer instructions a row takes, the more rows the processor can wait for at once.
      const auto add_plainly = [&](bool straddles) __attribute__((always_inline)) {
        do {
          prefetch_lines<Reader::lines>(finder.held(upcoming[k]), reader.bytes, straddles);
          sum.add(finder.held(picks[k]));
        } while (++k < last);
      };
      if (plain && aligned) {
        add_plainly(false);
      } else if (plain) {
        add_plainly(true);
      } else {
        do {
          prefetch_lines<Reader::lines>(finder.held_or_zeros(upcoming[k]), reader.bytes, true);
          const std::byte* const row = finder.held_or_zeros(picks[k]);
          const Computed<To>* const weight = job.weights != nullptr ? job.weights + k : &one;
          sum.add(row, L::splat(*select_without_branch(row != zero_row, weight, &zero)));
        } while (++k < last);
      }
    }
    sum.finish();
    if (job.divisors != nullptr) sum.divide(greater(job.divisors[segment], 1));
    if (job.target_rows != nullptr && segment + rows_ahead < job.segments) {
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
  const bool adjacent = job.source.table.column_stride == 1 && job.target.column_stride == 1;
  const bool one_pass = job.columns <= (adjacent ? most_summed_vectors * Lanes<T>::width : 1);
  constexpr Index most_ids =
      RowReader<Scalar<T>, 1, false, S>::is_quantized ? quantized_ids_in_a_pass : ids_in_a_pass;
  for (Index begin = 0, end = 0; begin < job.segments; begin = end) {
    end = one_pass ? job.segments : begin + 1;
    while (end < job.segments && job.starts[end] - job.starts[begin] < most_ids) ++end;
    for_row_sums<T>(job.columns, adjacent,
                    [&]<class L, int Vectors, bool Partial>(Index first, Index columns) {
                      pool_columns<L, Vectors, Partial>(job, begin, end, first, columns);
                    });
  }
}

}  // namespace
}  // namespace rankops::detail
