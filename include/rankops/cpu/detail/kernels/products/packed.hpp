// Products with weights that were packed beforehand, in each precision.
#pragma once

#include "rankops/cpu/detail/kernels/products/bf16_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/block.hpp"
#include "rankops/cpu/detail/kernels/products/dots.hpp"
#include "rankops/cpu/detail/kernels/products/int8_kernel.hpp"

namespace rankops::detail {

/// The packed slots of weights [k, columns]. A slot is cut into blocks of a layout's `depth` terms,
/// and each of those into panels. Only 8-bit codes have `scales`.
struct PackedSlots {
  Index columns = 0;
  const std::byte* panels = nullptr;
  Index slot_bytes = 0;
  const float* scales = nullptr;  // [slots, columns]
};

/// As `Multiply`, for the slots and the columns of B at which `destination` starts. The first of
/// those columns starts a panel.
struct MultiplyPacked {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  AdjacentRows<const float> a{};
  PackedSlots b{};
  AdjacentRows<float> c{};
  const float* bias = nullptr;
  float* pack = nullptr;  // packed_scratch(m, k)
  Series series{1, 0, 0, 0, 0};
  Destination<float> destination{};
  bool cold = false;
};

/// What a kernel declares of its weights, and the code that multiplies by them. Weights keep both,
/// so they never meet the kernels of another instruction set.
struct PackedLayout {
  Index panel_columns = 0;
  Index word_terms = 0;
  Index depth = 0;
  int zero_point = 0;  // of the weights' codes
  void (*multiply)(const MultiplyPacked&) = nullptr;
};

/// Asks for the layout of weights whose elements are W.
template <class W>
struct DescribePacked {
  PackedLayout* layout = nullptr;
};

/// The element of 8-bit weights.
struct Code {
  std::uint8_t bits;
};

inline namespace RANKOPS_ISA {

/// How far apart converted rows of A lie, in floats: an odd number of cache lines, so that they do
/// not share sets of the cache.
constexpr Index converted_stride(Index k) {
  constexpr Index line = cache_line / bytes_of<float>;
  return round_up(k, line) | line;
}

/// How many rows of A pass the weights together.
constexpr Index packed_band(Index k) {
  return band_rows * greater(1, lesser(packed_band_bytes / (band_rows * 4 * converted_stride(k)),
                                       most_packed_bands));
}

/// In floats: a band of converted rows, their scales and starts, and the totals of a very long sum.
constexpr Index packed_scratch(Index m, Index k) {
  const Index totals = k > most_exact_terms ? 2 * gemm_width<float> : 0;
  return lesser(m, packed_band(k)) * (converted_stride(k) + totals + 3 + k / most_exact_terms);
}

/// Kernel K on weights whose elements are W.
template <ProductKernel K, class W>
class PackedMultiplication {
  using L = typename K::L;
  using Left = typename K::Left;

 public:
  /// Floats keep the order of `batch_fc`'s sums.
  static constexpr Index depth = SumsIntegers<K> ? most_exact_terms : gemm_depth * K::terms;

  static void run(const MultiplyPacked& job) {
    PackedMultiplication work(job);
    const Index band = packed_band(job.k);
    for (Index at = 0; at < job.series.count; ++at) {
      for (Index row = 0; row < job.m; row += band) {
        work.multiply(at, row, lesser(band, job.m - row));
      }
    }
  }

 private:
  explicit PackedMultiplication(const MultiplyPacked& job)
      : job_(job), finish_(job.destination.ending, true) {}

  void multiply(Index at, Index row, Index rows) {
    to_ = job_.destination.from(at, row, 0);
    c_ = job_.c.from(row, at * job_.series.c);
    bias_ = job_.bias != nullptr ? job_.bias + at * job_.series.bias : nullptr;
    const AdjacentRows<const float> from = job_.a.from(row, at * job_.series.a);
    if constexpr (SumsIntegers<K>) {
      if (job_.b.columns == 1 && job_.k <= depth) return as_dots_of_codes(from, rows);
    }
    convert(from, rows);
    if constexpr (!SumsIntegers<K>) {
      if (job_.b.columns == 1 && job_.k / K::terms >= least_dot_words) return as_dots(rows);
    }
    // Blocks of whole panels that stay in the second cache. One row uses each weight once.
    const Index column_bytes = greater(lesser(job_.k, depth), 1) * bytes_of<W>;
    const Index most = rows == 1 && job_.k <= most_exact_terms
                           ? job_.n + panel_columns<K>
                           : lesser(gemm_width<float>, packed_block_bytes / column_bytes);
    const Index width = greater(most / panel_columns<K>, 1) * panel_columns<K>;
    for (Index column = 0; column < job_.n; column += width) {
      const Index columns = lesser(width, job_.n - column);
      if constexpr (SumsIntegers<K>) {
        if (job_.k > depth) {
          sum_exactly(rows, column, columns);
          continue;
        }
      }
      in_blocks(rows, column, columns);
    }
  }

  /// Makes `a_` the rows as words: quantised, rounded, or as they are.
  void convert(const AdjacentRows<const float>& from, Index rows) {
    const Index stride = converted_stride(job_.k);
    auto* const words = reinterpret_cast<Left*>(job_.pack);
    a_ = {words, stride * bytes_of<float> / bytes_of<Left>};
    if constexpr (SumsIntegers<K>) {
      row_scales_ = job_.pack + rows * stride;
      row_starts_ = reinterpret_cast<std::int32_t*>(row_scales_ + rows);
      quantize_inputs<K>(from, rows, job_.k, {words, a_.stride}, row_scales_, row_starts_);
    } else if constexpr (std::same_as<W, Bf16Bits>) {
      for (Index row = 0; row < rows; ++row) round_inputs(from[row], words + row * stride);
    } else {
      a_ = from;
    }
  }

  /// Writes whole vectors, which end with zeros.
  void round_inputs(const float* from, float* to) const {
    in_vectors<L>(job_.k, [=](auto lanes, Index at) __attribute__((always_inline)) {
      if constexpr (K::terms == 2) {
        L::store(reinterpret_cast<Bf16Bits*>(to) + at, lanes.load(from + at));
      } else {
        using Words = typename CompilerVector<std::uint32_t, sizeof(typename L::Vector)>::Type;
        const auto rounded = narrow_bf16<Words>(__builtin_bit_cast(Words, lanes.load(from + at)));
        L::store(to + at, __builtin_bit_cast(typename L::Vector, rounded << 16U));
      }
    });
  }

  /// The panels of the block from `term` on, from the job's `column` on.
  const std::byte* panels(Index term, Index column) const {
    const Index terms = round_up(lesser(depth, job_.k - term), K::terms);
    return job_.b.panels + to_.matrix * job_.b.slot_bytes +
           (term * job_.b.columns + (to_.column + column) * terms) * bytes_of<W>;
  }

  const float* scales(Index column) const {
    return job_.b.scales + to_.matrix * job_.b.columns + to_.column + column;
  }

  Block<K> block_at(Index term, Index column, Index columns) const {
    const Index terms = lesser(depth, job_.k - term);
    Block<K> block(terms, columns, false);
    block.adopt(reinterpret_cast<const typename K::Right*>(panels(term, column)));
    block.bias = bias_ != nullptr && term == 0 ? bias_ + column : nullptr;
    block.store = finish_.store(term > 0, term + terms == job_.k);
    block.prefetch_c = job_.cold && terms >= least_depth_to_prefetch;
    return block;
  }

  void in_blocks(Index rows, Index column, Index columns) const {
    Index term = 0;
    do {
      Block<K> block = block_at(term, column, columns);
      const bool ends = finish_.has_work() && term + depth >= job_.k;
      const Index band = ends ? rows_to_end<K>(columns) : rows;
      for (Index row = 0; row < rows; row += band) {
        block.a = a_.from(row, term / K::terms);
        block.c = c_.from(row, column);
        if constexpr (SumsIntegers<K>) {
          block.scales = {row_starts_ + row, row_scales_ + row, scales(column)};
        }
        if (ends) {
          block.multiply_and_end(lesser(band, rows - row), finish_, to_.from(0, row, column),
                                 job_.cold);
        } else {
          block.multiply(rows);
        }
      }
    } while ((term += depth) < job_.k);
  }

  /// The sums of the blocks pass through C as integers, and are added in 64 bits.
  void sum_exactly(Index rows, Index column, Index columns) const {
    auto* const totals = reinterpret_cast<std::int64_t*>(
        row_scales_ + round_up(rows * (1 + ceil_div(job_.k, depth)), 2));
    const AdjacentRows<float> c = c_.from(0, column);
    for (Index term = 0; term < job_.k; term += depth) {
      Block<K> block = block_at(term, column, columns);
      block.a = a_.from(0, term / K::terms);
      block.c = c;
      block.store = {false, false};
      block.scales = {row_starts_ + term / depth * rows, nullptr, nullptr};
      block.multiply(rows);
      for (Index at = 0; at < rows * columns; ++at) {
        const Index row = at / columns;
        const Index own = at % columns;
        totals[at] = (term > 0 ? totals[at] : 0) + __builtin_bit_cast(std::int32_t, c[row][own]);
        if (term + depth < job_.k) continue;
        c[row][own] = Scalar<float>::multiply_add(static_cast<float>(totals[at]),
                                                  scales(column)[own] * row_scales_[row],
                                                  bias_ != nullptr ? bias_[column + own] : 0);
      }
    }
    Finisher<L, float>(to_.ending, false)({rows, columns, c, to_.from(0, 0, column)});
  }

  /// A single column is packed as it lay.
  void as_dots(Index rows) const {
    for (Index term = 0; term < job_.k; term += dot_depth) {
      const Index terms = lesser(dot_depth, job_.k - term);
      dot_column(
          Dots<K, W>{terms, a_.from(0, term / K::terms),
                     reinterpret_cast<const W*>(panels(0, 0)) + term, 0, c_,
                     term == 0 ? bias_ : nullptr, finish_.store(term > 0, term + terms == job_.k)},
          rows, 0);
    }
    finish_({rows, 1, c_, to_});
  }

  /// The same for codes, which then need not be stored.
  void as_dots_of_codes(const AdjacentRows<const float>& from, Index rows) const {
    auto* const column = reinterpret_cast<std::int32_t*>(job_.pack);
    const auto* const codes = reinterpret_cast<const Code*>(panels(0, 0));
    for (Index at = 0; at < round_up(job_.k, L::width); ++at) {
      column[at] = static_cast<std::int8_t>(codes[at].bits - ByteLanes::zero_point);
    }
    float* const row_scales = job_.pack + rows * converted_stride(job_.k);
    auto* const sums = reinterpret_cast<std::int32_t*>(row_scales + rows);
    dot_codes<K>(from, rows, column, job_.k, row_scales, sums);
    for (Index row = 0; row < rows; ++row) {
      *c_[row] =
          Scalar<float>::multiply_add(static_cast<float>(sums[row]), *scales(0) * row_scales[row],
                                      bias_ != nullptr ? *bias_ : 0);
    }
    Finisher<L, float>(to_.ending, false)({rows, 1, c_, to_});
  }

  const MultiplyPacked& job_;
  Finisher<Lanes<float>, float> finish_;
  // Of the band of rows in hand:
  Destination<float> to_;
  AdjacentRows<const Left> a_;
  AdjacentRows<float> c_;
  const float* bias_ = nullptr;
  float* row_scales_ = nullptr;
  std::int32_t* row_starts_ = nullptr;
};

template <class W>
void execute(const DescribePacked<W>& job) {
  using Plain = std::conditional_t<std::same_as<W, Code>, Int8Kernel, FloatKernel<float, W>>;
  with_kernel<W, W, Plain>([&]<class K>(K) {
    using Product = PackedMultiplication<K, W>;
    *job.layout = {panel_columns<K>, K::terms, Product::depth,
                   SumsIntegers<K> ? ByteLanes::zero_point : 0, &Product::run};
  });
}

}  // namespace
}  // namespace rankops::detail
