// The jobs of attention, each of which is about one head of one sequence.
#pragma once

#include "rankops/cpu/detail/kernels/memory.hpp"

namespace rankops::detail {

/// A job takes queries in *bands* of so many, which are transposed once and stay in the second
/// cache. Every instruction set's blocks of queries divide it.
inline constexpr Index band_queries = 192;

/// Keys are taken so many at a time, with which their values and scores stay in the first cache.
inline constexpr Index block_keys = 64;

/// One head of one sequence. Its keys are the *history*, and then the candidates.
template <class T>
struct AttendedHead {
  /// Of this query among the keys.
  RANKOPS_PER_ISA Index position_of(Index a_query) const { return keys - queries + a_query; }

  /// How many keys of the history this query sees.
  RANKOPS_PER_ISA Index history_of(Index a_query) const {
    return causal ? greater(lesser(position_of(a_query) + 1, history), 0) : history;
  }

  /// One query would fill one lane, so such a head has kernels with the keys in the lanes. A
  /// candidate takes the usual ones, to get the same bits as among others.
  RANKOPS_PER_ISA bool has_a_lone_query() const { return queries == 1 && history == keys; }

  Index queries = 0;
  Index keys = 0;
  Index history = 0;
  Index key_width = 0;
  Index value_width = 0;
  AdjacentRows<const T> query{};
  AdjacentRows<const T> key{};
  AdjacentRows<const T> value{};
  T scale = 1;
  bool causal = false;
  bool softmax = true;
};

/// The first rows that a thread's next job will read, for prefetching.
template <class T>
struct Upcoming {
  Index queries = 0;
  Index keys = 0;
  AdjacentRows<const T> query{};
  AdjacentRows<const T> grad_output{};
  AdjacentRows<const T> key{};
  AdjacentRows<const T> value{};
};

/// How many elements a job's `scratch` has. That depends on no length beyond one band's.
constexpr Index attention_scratch(Index queries, Index key_width, Index value_width) {
  constexpr Index most_lanes = 16;
  const Index band = round_up(lesser(queries, band_queries), most_lanes);
  return (2 * band + block_keys) * (key_width + value_width) +
         (2 * block_keys + 2 * most_lanes) * block_keys + 2 * band_queries;
}

/// Writes the outputs of the queries [begin, end), which are one band.
template <class T>
struct Attend {
  AttendedHead<T> head{};
  Index begin = 0;
  Index end = 0;
  AdjacentRows<T> output{};
  AdjacentRows<T> log_sums{};  // of one element each; null if they are not wanted
  Upcoming<T> next{};
  T* scratch = nullptr;
};

/// The same, with factors that are rounded to bf16 if the processor is then faster.
struct AttendRounded : Attend<float> {};

/// Writes those gradients that are not null, from the pairs of these queries and keys. Both ranges
/// start at a multiple of `band_queries`, so that no bit depends on how a head is cut into jobs.
template <class T>
struct DifferentiateAttention {
  AttendedHead<T> head{};
  Index query_begin = 0;
  Index query_end = 0;
  Index key_begin = 0;
  Index key_end = 0;
  AdjacentRows<const T> output{};
  AdjacentRows<const T> log_sums{};
  AdjacentRows<const T> grad_output{};
  AdjacentRows<T> grad_query{};
  AdjacentRows<T> grad_key{};
  AdjacentRows<T> grad_value{};
  Upcoming<T> next{};
  T* scratch = nullptr;
};

static_assert(band_queries % block_keys == 0);

}  // namespace rankops::detail
