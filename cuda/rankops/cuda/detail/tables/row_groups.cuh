// The second stage of the table pipeline. One stable sort brings equal rows together, and so fixes
// the order of their sums.
#pragma once

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu {

/// An array of numbers that are not negative, in 32 bits each unless they need 64. Without data it
/// is 0, 1, 2 and so on.
struct Numbers {
  void* data = nullptr;
  bool wide = false;

  static Numbers in_scratch(Call& call, Index count, bool wide) {
    return {call.scratch<std::uint32_t>(count, wide ? 2 : 1), wide};
  }

  template <Form F = AnyLayout>
  __device__ Index operator()(Index at, F /*form*/ = {}) const {
    if (!F::is_plain && wide) return data != nullptr ? static_cast<const Index*>(data)[at] : at;
    return data != nullptr ? static_cast<const std::uint32_t*>(data)[at]
                           : static_cast<std::uint32_t>(at);
  }

  __device__ void set(Index at, Index value) const {
    if (wide) {
      static_cast<Index*>(data)[at] = value;
    } else {
      static_cast<std::uint32_t*>(data)[at] = static_cast<std::uint32_t>(value);
    }
  }
};

/// A resolved id: its row, or −1 for none, and the number of the term that it adds to that row.
struct Entry {
  Index row;
  Index term;
};

/// Entries with equal rows side by side. Those without a row have the row `limit`.
struct RowGroups {
  Numbers rows;
  Numbers terms;
  Index count = 0;
  Index limit = 0;

  /// Row i has term i alone.
  static RowGroups one_each(Index count) {
    const Numbers counting{nullptr, count > INT32_MAX};
    return {counting, counting, count, count};
  }

  bool fits(Form auto /*form*/) const { return !rows.wide; }

  __device__ bool starts_group(Index at) const {
    return rows(at) < limit && (at == 0 || rows(at - 1) != rows(at));
  }
};

/// CUB is called twice: first to learn how much scratch it needs.
template <std::invocable<void*, std::size_t&> Algorithm>
void run_cub(Call& call, const char* name, const Algorithm& algorithm) {
  // CUB would fail with the last error of this thread, though the caller may have handled it.
  static_cast<void>(cudaGetLastError());
  std::size_t bytes = 0;
  call.check(name, algorithm(nullptr, bytes));
  call.check(name, algorithm(call.scratch<char>(greater(static_cast<Index>(bytes), 1)), bytes));
}

__device__ inline Entry as_entry(Entry entry, Index /*position*/) { return entry; }
__device__ inline Entry as_entry(Index row, Index position) { return {row, position}; }

template <class Resolve>
__global__ void resolve_ids(Resolve resolve, RowGroups unsorted) {
  for (const Index position : thread_items(unsorted.count)) {
    const Entry entry = as_entry(resolve(position), position);
    unsorted.rows.set(position, entry.row < 0 ? unsorted.limit : entry.row);
    unsorted.terms.set(position, entry.term);
  }
}

template <std::unsigned_integral Number>
void radix_sort(Call& call, RowGroups& groups) {
  const auto with_spare = [&](const Numbers& numbers) {
    return cub::DoubleBuffer<Number>(static_cast<Number*>(numbers.data),
                                     call.scratch<Number>(groups.count));
  };
  cub::DoubleBuffer<Number> rows = with_spare(groups.rows);
  cub::DoubleBuffer<Number> terms = with_spare(groups.terms);
  const int bits_in_use = static_cast<int>(std::bit_width(to_size(groups.limit)));
  run_cub(call, "cub::DeviceRadixSort", [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, rows, terms,
                                           static_cast<Number>(groups.count), 0, bits_in_use,
                                           call.stream());
  });
  groups.rows.data = rows.Current();
  groups.terms.data = terms.Current();
}

/// Groups resolve(0) .. resolve(count − 1), in ascending order of their rows, which lie below
/// `limit`. Each is an `Entry` whose term lies below `count` or `terms`, or only a row, whose term
/// is then its position.
template <class Resolve>
RowGroups group_rows(Call& call, const Resolve& resolve, Index count, Index limit,
                     Index terms = 0) {
  const bool wide = greater(greater(count, terms), limit) > INT32_MAX;
  RowGroups groups{Numbers::in_scratch(call, count, wide), Numbers::in_scratch(call, count, wide),
                   count, limit};
  call.launch(resolve_ids<Resolve>, threads_for(count), resolve, groups);
  if (count > 1 && limit > 0) {
    (wide ? radix_sort<std::uint64_t> : radix_sort<std::uint32_t>)(call, groups);
  }
  return groups;
}

}  // namespace rankops::detail::on_gpu
