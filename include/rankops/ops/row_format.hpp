// The bytes of a quantised row, for host and device. They are those of PyTorch's
// `embedding_bag_byte_prepack` and `embedding_bag_4bit_prepack`.
#pragma once

#include <type_traits>

#include "rankops/core/half.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail {

/// An element of a quantised row is scale · code + bias.
struct RowScale {
  float scale = 0;
  float bias = 0;
};

/// How one row is quantised: a code is (element − bias) · factor, clamped and rounded to even.
template <class Trailer>
struct RowEncoding {
  Trailer trailer = 0;
  float bias = 0;
  float factor = 0;
  bool fits = false;  // whether the scale and the bias are finite in the trailer's type
};

inline namespace RANKOPS_ISA {

/// A row is its codes, and then a trailer: the scale and the bias, as two floats for 8 bits and two
/// fp16 for 4. Trailers are little-endian, and need not be aligned.
template <int Bits>
  requires(Bits == 8 || Bits == 4)
struct RowFormat {
  using Trailer = std::conditional_t<Bits == 8, std::uint64_t, std::uint32_t>;

  static constexpr Index codes_per_byte = 8 / Bits;
  static constexpr Index trailer_bytes = sizeof(Trailer);
  static constexpr unsigned largest_code = (1U << Bits) - 1;

  /// The byte that holds this column. The trailer starts at byte_of(width).
  RANKOPS_HOST_DEVICE static constexpr Index byte_of(Index column) {
    return column >> (codes_per_byte - 1);
  }

  /// Where in that byte: of two columns, the even one has the low half.
  RANKOPS_HOST_DEVICE static constexpr unsigned shift_of(Index column) {
    return static_cast<unsigned>(column & (codes_per_byte - 1)) * Bits;
  }

  RANKOPS_HOST_DEVICE static constexpr unsigned code_in(std::uint8_t byte, Index column) {
    return (unsigned{byte} >> shift_of(column)) & largest_code;
  }

  /// From bytes that lie `stride` apart.
  RANKOPS_HOST_DEVICE static constexpr Trailer read_trailer(const std::uint8_t* first,
                                                            Index stride) {
    Trailer trailer = 0;
    for (Index at = 0; at < trailer_bytes; ++at) trailer |= Trailer{first[at * stride]} << (8 * at);
    return trailer;
  }

  RANKOPS_HOST_DEVICE static constexpr RowScale scale_in(Trailer trailer) {
    if constexpr (Bits == 8) {
      return {__builtin_bit_cast(float, static_cast<std::uint32_t>(trailer)),
              __builtin_bit_cast(float, static_cast<std::uint32_t>(trailer >> 32U))};
    } else {
      return {widen_fp16<float>(trailer & 0xFFFFU), widen_fp16<float>(trailer >> 16U)};
    }
  }

  /// For a row with these extremes. One that is not finite does not fit.
  static constexpr RowEncoding<Trailer> encoding(float least, float most) {
    if constexpr (Bits == 8) {
      const float range = most - least;
      const auto scale = __builtin_bit_cast(std::uint32_t, range / 255);
      return {.trailer = scale | (Trailer{__builtin_bit_cast(std::uint32_t, least)} << 32U),
              .bias = least,
              .factor = 255 / (range + 1e-8F),
              .fits = (scale & 0x7F800000U) != 0x7F800000U};
    } else {
      constexpr Trailer one = 0x3C00;
      const auto bias = narrow_fp16<Trailer>(least);
      // This is negative if the bias was rounded up past the whole row.
      const auto step = narrow_fp16<Trailer>((most - widen_fp16<float>(bias)) / 15);
      const Trailer scale = (step & 0x7FFFU) == 0 ? one : step;
      return {.trailer = scale | (bias << 16U),
              .bias = widen_fp16<float>(bias),
              .factor = 1 / widen_fp16<float>(scale),
              .fits = (scale & 0x7C00U) != 0x7C00U};
    }
  }
};

/// Calls body.operator()<bits>(), for `bits` that have passed their check.
template <class Body>
constexpr void with_bits(int bits, const Body& body) {
  if (bits == 8) {
    body.template operator()<8>();
  } else {
    body.template operator()<4>();
  }
}

}  // namespace
}  // namespace rankops::detail
