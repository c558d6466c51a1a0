// Quantised rows by plain loops, in any back end's memory.
#pragma once

#include <bit>

#include "support/checks.hpp"

namespace rankops::test {

/// An even width, if 4 bits need one.
inline Index width_for(int bits, Index width) { return bits == 4 ? width + width % 2 : width; }

/// A table's bytes, and the elements that they stand for.
struct PlainQuantized {
  PlainQuantized(Index its_width, int its_bits) : width(its_width), bits(its_bits) {}

  /// Rows whose elements are multiples of 1/8, so that sums of them are exact in any order.
  static PlainQuantized random_rows(Random& random, Index rows, Index width, int bits) {
    PlainQuantized table(width, bits);
    while (table.rows < rows) {
      const Integers codes = random.integers(width, 0, (1 << bits) - 1);
      const auto scale = random.pick<float>({0.125F, 0.25F, -0.5F, 1});
      table.add_row(codes, scale, static_cast<float>(random.between(-40, 40)) / 4);
    }
    return table;
  }

  void add_row(const Integers& codes, float scale, float bias) {
    for (Index d = 0; d < width; ++d) {
      const auto code = static_cast<double>(codes[d]);
      elements.push_back(scale * code + bias);
      if (bits == 4 && d % 2 == 1) {
        bytes.back() += 16 * code;
      } else {
        bytes.push_back(code);
      }
    }
    for (const float field : {scale, bias}) {
      const std::uint32_t pattern = bits == 8
                                        ? std::bit_cast<std::uint32_t>(field)
                                        : std::bit_cast<std::uint16_t>(from_double<Fp16>(field));
      for (int at = 0; at < bits / 2; ++at) bytes.push_back((pattern >> (8 * at)) & 0xFFU);
    }
    ++rows;
  }

  Shape shape() const { return {rows, bits == 8 ? width + 8 : width / 2 + 4}; }

  Tensor<std::uint8_t> tensor(Order order = Order::row_major) const {
    return {shape(), bytes, order};
  }

  Index width;
  int bits;
  Index rows = 0;
  Values bytes;
  Values elements;
};

}  // namespace rankops::test
