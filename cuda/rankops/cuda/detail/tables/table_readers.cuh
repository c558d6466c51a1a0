// The tables whose rows can be pooled: plain ones, and quantised ones that are decoded in
// registers.
#pragma once

#include "rankops/cuda/detail/tensors/rows.cuh"
#include "rankops/ops/row_format.hpp"

namespace rankops::detail::on_gpu {

/// Reads one pack of a row in two steps, so that several loads can start before the first is used:
/// `load(row, column)` gives a `Loaded`, and `decode(loaded, column)` its sums. All zeros decode to
/// zeros.
template <class R>
concept TableReader = std::is_trivially_copyable_v<R> && requires { typename R::Loaded; };

template <class T>
struct RealTable {
  static constexpr int plain_lanes = vector_lanes<T>;
  Rows<const T> rows;

  template <Form F>
  struct Reader {
    using Loaded = on_gpu::Loaded<T, F::lanes>;
    RowsIn<const T, F> rows;

    __device__ Loaded load(Index row, Index column) const { return start_load(rows(row, column)); }
    __device__ static auto decode(Loaded loaded, Index /*column*/) { return widen(loaded); }
  };

  bool fits(Form auto form) const { return rows.fits(form); }

  template <Form F>
  Reader<F> in(F form) const {
    return {rows.in(form)};
  }
};

/// Eight codes are as large as a trailer, so a plain row is an array of such words.
template <int Bits, class Sum>
struct QuantizedTable {
  using Format = RowFormat<Bits>;
  using Word = typename Format::Trailer;
  static constexpr int plain_lanes = 8;
  Rows<const std::uint8_t> bytes;

  struct Codes {
    Word codes;
    Word trailer;
  };

  template <int Lanes>
  __device__ static Pack<Sum, Lanes> decoded(Codes loaded) {
    const RowScale row = Format::scale_in(loaded.trailer);
    Pack<Sum, Lanes> sums;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      const auto code = static_cast<unsigned>(loaded.codes >> (lane * Bits)) & Format::largest_code;
      sums[lane] = Sum{row.scale} * static_cast<Sum>(code) + Sum{row.bias};
    }
    return sums;
  }

  struct WordReader {
    using Loaded = Codes;
    PlainRows<const Word> words;

    __device__ Codes load(Index row, Index column) const {
      return {words(row, column), words(row, words.width - 1)};
    }
    __device__ static auto decode(Codes loaded, Index /*column*/) {
      return decoded<plain_lanes>(loaded);
    }
  };

  struct ByteReader {
    using Loaded = Codes;
    Rows<const std::uint8_t> bytes;

    __device__ Codes load(Index row, Index column) const {
      const std::uint8_t* const first = &bytes(row, 0);
      const Index trailer = bytes.width - Format::trailer_bytes;
      return {first[Format::byte_of(column) * bytes.step],
              Format::read_trailer(first + trailer * bytes.step, bytes.step)};
    }
    __device__ static auto decode(Codes loaded, Index column) {
      return decoded<1>({loaded.codes >> Format::shift_of(column), loaded.trailer});
    }
  };

  bool fits(Plain<plain_lanes> /*form*/) const { return bytes.is_plain_in<Word>(); }
  WordReader in(Plain<plain_lanes> /*form*/) const { return {bytes.plainly_as<Word>()}; }
  ByteReader in(AnyLayout /*form*/) const { return {bytes}; }
};

}  // namespace rankops::detail::on_gpu
