// Turns rows into codes, with a scale and a bias for each.
#pragma once

#include "rankops/cpu/detail/kernels/codes.hpp"

namespace rankops::detail {

/// A row that cannot be quantised, and its extremes as floats.
struct UnfitRow {
  Index row = -1;
  float least = 0;
  float most = 0;
};

/// Quantises rows [begin, end) up to the first that is unfit. Without a target it only checks.
template <class S>
struct QuantizeRows {
  Index begin = 0;
  Index end = 0;
  Index columns = 0;
  int bits = 8;
  Matrix<const S> source{};
  Matrix<std::uint8_t> target{};
  UnfitRow* unfit = nullptr;
};

inline namespace RANKOPS_ISA {

/// Maps the bits of floats to integers in the same order, and back. NaNs lie at both ends, and −0
/// below 0, so extremes do not depend on the order of a search.
template <class Ints>
[[gnu::always_inline]] inline Ints in_order(Ints bits) {
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

/// Combines the lanes of a vector of 32-bit integers, by halving it.
template <class Ints, class Combine>
[[gnu::always_inline]] inline std::int32_t across_lanes(Ints ints, const Combine& combine) {
  if constexpr (sizeof ints == sizeof(std::int32_t)) {
    return __builtin_bit_cast(std::int32_t, ints);
  } else {
    using Half [[gnu::vector_size(sizeof(Ints) / 2)]] = std::int32_t;
    Half low;
    Half high;
    __builtin_memcpy(&low, &ints, sizeof low);
    __builtin_memcpy(&high, reinterpret_cast<const char*>(&ints) + sizeof low, sizeof high);
    return across_lanes(combine(low, high), combine);
  }
}

/// One row of at least L::width columns, as floats.
template <class L, int Bits, class S>
class RowQuantizer {
  using Format = RowFormat<Bits>;
  using Ints = typename CodeLanes<L, Bits>::Ints;

 public:
  RowQuantizer(const Matrix<const S>& row, Index columns) : row_(row), columns_(columns) {}

  /// Whether every element lies within ±2¹⁵. Such a row fits, and this is quicker than `extremes`.
  bool is_modest() const {
    Ints signs{};
    for_vectors([&](Index column) {
      constexpr auto limit = __builtin_bit_cast(std::int32_t, 0x1p15F);
      signs |= limit - (__builtin_bit_cast(Ints, load(column)) & 0x7FFFFFFF);
    });
    return across_lanes(signs, [](auto a, auto b) { return a | b; }) >= 0;
  }

  UnfitRow extremes() const {
    if (columns_ == 0) return {};
    Ints least = in_order(__builtin_bit_cast(Ints, load(0)));
    Ints most = least;
    for_vectors([&](Index column) {
      const Ints keys = in_order(__builtin_bit_cast(Ints, load(column)));
      least = keys < least ? keys : least;
      most = keys > most ? keys : most;
    });
    const std::int32_t low = across_lanes(least, [](auto a, auto b) { return a < b ? a : b; });
    const std::int32_t high = across_lanes(most, [](auto a, auto b) { return a > b ? a : b; });
    return {.least = __builtin_bit_cast(float, in_order(low)),
            .most = __builtin_bit_cast(float, in_order(high))};
  }

  [[gnu::always_inline]] void write(const RowEncoding<typename Format::Trailer> encoding,
                                    const Matrix<std::uint8_t> to) const {
    for_vectors([&](Index column) {
      const auto exact = (load(column) - L::splat(encoding.bias)) * L::splat(encoding.factor);
      // A float's last place at 2²³ is 1, so this addition rounds to even.
      const auto rounded =
          L::clamp(exact, L::splat(0), L::splat(Format::largest_code)) + L::splat(0x1p23F);
      CodeLanes<L, Bits>::store(element<L>(to, 0, Format::byte_of(column)),
                                __builtin_bit_cast(Ints, rounded) & 0xFF, column);
    });
    RANKOPS_UNROLL
    for (Index at = 0; at < Format::trailer_bytes; ++at) {
      *element<L>(to, 0, Format::byte_of(columns_) + at) =
          static_cast<std::uint8_t>(encoding.trailer >> (8 * at));
    }
  }

 private:
  [[gnu::always_inline]] typename L::Vector load(Index column) const {
    const S* const from = element<L>(row_, 0, column);
    if constexpr (std::same_as<S, float> || HalfBits<S>) {
      return L::load(from);
    } else {
      float narrowed[L::width];
      for (Index lane = 0; lane < L::width; ++lane) narrowed[lane] = static_cast<float>(from[lane]);
      return L::load(narrowed);
    }
  }

  /// The last vector ends where the row ends, and so may overlap the one before it.
  template <class Step>
  [[gnu::always_inline]] void for_vectors(const Step& step) const {
    for (Index column = 0; column < columns_; column += L::width) {
      step(lesser(column, columns_ - L::width));
    }
  }

  Matrix<const S> row_;
  Index columns_;
};

template <class L, int Bits, class S>
void quantize_in_lanes(const QuantizeRows<S> job) {
  for (Index row = job.begin; row < job.end; ++row) {
    const RowQuantizer<L, Bits, S> quantizer(job.columns > 0 ? job.source.from(row, 0) : job.source,
                                             job.columns);
    if (job.target.data == nullptr && quantizer.is_modest()) continue;
    const UnfitRow extremes = quantizer.extremes();
    const auto encoding = RowFormat<Bits>::encoding(extremes.least, extremes.most);
    if (!encoding.fits) {
      *job.unfit = {row, extremes.least, extremes.most};
      return;
    }
    if (job.target.data != nullptr) quantizer.write(encoding, job.target.from(row, 0));
  }
}

template <class S>
void execute(const QuantizeRows<S>& job) {
  const bool adjacent = job.source.column_stride == 1 && job.target.column_stride == 1;
  with_bits(job.bits, [&]<int Bits>() {
    if (adjacent && job.columns >= Lanes<float>::width) {
      quantize_in_lanes<Lanes<float>, Bits>(job);
    } else {
      quantize_in_lanes<Scalar<float>, Bits>(job);
    }
  });
}

}  // namespace
}  // namespace rankops::detail
