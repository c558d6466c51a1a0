// What both tensor-core kernels share: rows loaded straight into registers, and the arithmetic.
//
// A product stays the same if the depth of both factors is permuted alike. So each lane loads
// neighbours of a row at once and uses them as its part of a fragment, and the other factor is
// permuted to match. Rows then need no shared memory, and may be gathered.
#pragma once

#include "rankops/cuda/detail/products/product.cuh"
#include "rankops/cuda/detail/runtime/instructions.cuh"

namespace rankops::detail::on_gpu {

/// A lane's group of four, and its place in that group, by which `mma` lays out its fragments.
struct Lane {
  int g = static_cast<int>(threadIdx.x % warp_threads / 4);
  int t = static_cast<int>(threadIdx.x % 4);
};

template <class T>
inline constexpr int per_register = static_cast<int>(sizeof(Register) / sizeof(T));

/// N neighbours of a row.
template <class T, int N>
using Registers = Pack<Register, N / per_register<T>>;

/// The first `count` of N elements that lie `step` apart, each in a register of its own.
template <int N, class T>
__device__ Pack<Register, N> load_elements(const T* first, Index step, Index count) {
  Pack<Register, N> loaded{};
  const auto* bits = reinterpret_cast<const Unsigned<sizeof(T)>*>(first);
#pragma unroll
  for (int at = 0; at < N; ++at) {
    if (at < count) loaded[at] = bits[at * step];
  }
  return loaded;
}

/// This waits for the elements, so it comes after all loads have started.
template <class T, int N>
__device__ Registers<T, N> joined(const Pack<Register, N>& elements) {
  Registers<T, N> registers{};
#pragma unroll
  for (int at = 0; at < N; ++at) {
    registers[at / per_register<T>] |= elements[at] << (at % per_register<T> * 16);
  }
  return registers;
}

/// Whether `load_rows` takes the N columns of a row in one piece.
template <int N, class T>
__device__ bool loads_packs(const Lines<const T>& lines, Range columns) {
  return columns.end - columns.begin >= N && lines.template has_packs<N>();
}

/// Loads the N columns from `columns.begin` on of each row. A null row, and what lies past
/// `columns.end`, is zero.
template <int N, class T, std::size_t Count>
__device__ void load_rows(Registers<T, N> (&to)[Count], const T* const (&rows)[Count],
                          const Lines<const T>& lines, Range columns) {
  const Index count = columns.end - columns.begin;
#pragma unroll
  for (std::size_t row = 0; row < Count; ++row) to[row] = {};
  if (loads_packs<N>(lines, columns)) {
#pragma unroll
    for (std::size_t row = 0; row < Count; ++row) {
      if (rows[row] == nullptr) continue;
      to[row] = *reinterpret_cast<const Registers<T, N>*>(rows[row] + columns.begin);
    }
  } else if (count > 0) {
    Pack<Register, N> elements[Count] = {};
#pragma unroll
    for (std::size_t row = 0; row < Count; ++row) {
      if (rows[row] == nullptr) continue;
      elements[row] = load_elements<N>(rows[row] + columns.begin * lines.step, lines.step, count);
    }
#pragma unroll
    for (std::size_t row = 0; row < Count; ++row) to[row] = joined<T>(elements[row]);
  }
}

/// One `mma` for each product: exact for 16-bit floats, and TF32 for float.
template <class T>
struct OneTerm {
  using Element = T;
  static constexpr int terms = 1;

  template <std::size_t N>
  struct Fragment {
    Register values[N];

    __device__ void set(int at, Register rounded_bits) { values[at] = rounded_bits; }
  };

  /// Tensor cores would cut a float off, which biases every product towards zero.
  __device__ static Register rounded(Register bits) {
    return std::same_as<T, float> ? round_to_tf32(bits) : bits;
  }

  template <std::size_t Steps>
  __device__ static void add(Quad<float>& sums, const Fragment<4> (&a)[Steps],
                             const Fragment<2> (&b)[Steps]) {
#pragma unroll
    for (std::size_t step = 0; step < Steps; ++step) {
      mma<T>(sums.lanes, a[step].values, b[step].values);
    }
  }
};

/// Nearly float's accuracy from three TF32 products. The product of the two low parts is left out.
struct ThreeTerms {
  using Element = float;
  static constexpr int terms = 3;

  template <std::size_t N>
  struct Fragment {
    Register high[N];
    Register low[N];

    __device__ void set(int at, Register bits) {
      high[at] = round_to_tf32(bits);
      low[at] = with_bits_of<Register>(with_bits_of<float>(bits) - with_bits_of<float>(high[at]));
    }
  };

  __device__ static Register rounded(Register bits) { return bits; }

  /// Tensor cores truncate their sums, so they only make short ones.
  template <std::size_t Steps>
  __device__ static void add(Quad<float>& sums, const Fragment<4> (&a)[Steps],
                             const Fragment<2> (&b)[Steps]) {
    Quad<float> part{};
#pragma unroll
    for (std::size_t step = 0; step < Steps; ++step) {
      mma<float>(part.lanes, a[step].low, b[step].high);
      mma<float>(part.lanes, a[step].high, b[step].low);
      mma<float>(part.lanes, a[step].high, b[step].high);
    }
    sums += part;
  }
};

template <class A>
concept TensorArithmetic =
    std::same_as<A, ThreeTerms> || std::same_as<A, OneTerm<typename A::Element>>;

}  // namespace rankops::detail::on_gpu
