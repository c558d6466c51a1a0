// The one sort. It brings equal ids together and keeps their order, which fixes the order of sums.
#pragma once

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

/// An array of numbers that are not negative, in 32 bits each unless they need 64.
struct Numbers {
  void* data = nullptr;
  bool wide = false;

  static Numbers in_scratch(Call& call, Index count, bool wide) {
    return {call.scratch<std::uint32_t>(count, wide ? 2 : 1), wide};
  }

  __device__ Index operator[](Index at) const {
    return wide ? static_cast<const Index*>(data)[at] : static_cast<const std::uint32_t*>(data)[at];
  }

  __device__ void set(Index at, Index value) const {
    if (wide) {
      static_cast<Index*>(data)[at] = value;
    } else {
      static_cast<std::uint32_t*>(data)[at] = static_cast<std::uint32_t>(value);
    }
  }
};

/// Keys in ascending order, each with the position that it came from. Positions without a key come
/// last, under the key `limit`.
struct SortedKeys {
  Numbers keys;
  Numbers positions;  // without data, entry i came from position i
  Index count = 0;
  Index limit = 0;

  __device__ Index position(Index at) const {
    return positions.data != nullptr ? positions[at] : at;
  }

  __device__ bool starts_run(Index at) const {
    return keys[at] < limit && (at == 0 || keys[at - 1] != keys[at]);
  }
};

/// CUB is called twice: first to learn how much scratch it needs.
template <class Algorithm>
void run_cub(Call& call, const char* name, const Algorithm& algorithm) {
  std::size_t bytes = 0;
  call.check(name, algorithm(nullptr, bytes));
  call.check(name, algorithm(call.scratch<char>(greater(static_cast<Index>(bytes), 1)), bytes));
}

template <class Source>
__global__ void write_keys(Source source, SortedKeys unsorted) {
  for (const Index position : thread_items(unsorted.count)) {
    const Index key = source(position);
    unsorted.keys.set(position, key < 0 ? unsorted.limit : key);
    unsorted.positions.set(position, position);
  }
}

template <std::unsigned_integral Number>
void radix_sort(Call& call, SortedKeys& pairs) {
  const auto with_spare = [&](const Numbers& numbers) {
    return cub::DoubleBuffer<Number>(static_cast<Number*>(numbers.data),
                                     call.scratch<Number>(pairs.count));
  };
  cub::DoubleBuffer<Number> keys = with_spare(pairs.keys);
  cub::DoubleBuffer<Number> positions = with_spare(pairs.positions);
  const int bits_in_use = static_cast<int>(std::bit_width(to_size(pairs.limit)));
  run_cub(call, "cub::DeviceRadixSort", [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, positions,
                                           static_cast<Number>(pairs.count), 0, bits_in_use,
                                           call.stream());
  });
  pairs.keys.data = keys.Current();
  pairs.positions.data = positions.Current();
}

/// Sorts source(0) .. source(count − 1), each of which is below `limit`, or negative for no key.
template <class Source>
SortedKeys sort_keys(Call& call, const Source& source, Index count, Index limit) {
  const bool wide = greater(count, limit) > INT32_MAX;
  SortedKeys pairs{.keys = Numbers::in_scratch(call, count, wide),
                   .positions = Numbers::in_scratch(call, count, wide),
                   .count = count,
                   .limit = limit};
  call.launch(write_keys<Source>, threads_for(count), source, pairs);
  if (count > 1 && limit > 0) {
    (wide ? radix_sort<std::uint64_t> : radix_sort<std::uint32_t>)(call, pairs);
  }
  return pairs;
}

template <std::unsigned_integral Number>
__global__ void mark_runs(SortedKeys sorted, Number* starts) {
  for (const Index at : thread_items(sorted.count)) starts[at] = sorted.starts_run(at) ? 1 : 0;
}

/// runs_so_far[i] counts the runs that start at or before entry i.
template <std::unsigned_integral Number>
__global__ void list_runs(SortedKeys sorted, const Number* runs_so_far, Numbers run_of_entry,
                          Rows<std::uint64_t> keys, Index* count) {
  const Index runs = sorted.count > 0 ? static_cast<Index>(runs_so_far[sorted.count - 1]) : 0;
  if (count != nullptr && grid_thread() == 0) *count = runs;
  for (const Index at : thread_items(sorted.count)) {
    const Index key = sorted.keys[at];
    const Index run = static_cast<Index>(runs_so_far[at]) - 1;
    run_of_entry.set(at, key < sorted.limit ? run : sorted.limit);
    if (sorted.starts_run(at)) keys(0, run) = to_size(key);
  }
  for (const Index unused : thread_items(keys.width - runs)) keys(0, runs + unused) = to_size(-1);
}

template <std::unsigned_integral Number>
Numbers scan_runs(Call& call, const SortedKeys& sorted, const DeviceView<Index>& keys,
                  Index* count) {
  auto* const runs_so_far = call.scratch<Number>(sorted.count);
  call.launch(mark_runs<Number>, threads_for(sorted.count), sorted, runs_so_far);
  if (sorted.count > 1) {
    run_cub(call, "cub::DeviceScan", [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, runs_so_far, runs_so_far,
                                           static_cast<Number>(sorted.count), call.stream());
    });
  }
  const Numbers run_of_entry = Numbers::in_scratch(call, sorted.count, sorted.keys.wide);
  call.launch(list_runs<Number>, threads_for(greater(greater(sorted.count, keys.size()), 1)),
              sorted, runs_so_far, run_of_entry, rows_of(keys), count);
  return run_of_entry;
}

/// Writes the distinct keys to `keys`, −1 after them, and how many they are to `count` unless it is
/// null. Returns `sorted` with each key replaced by its place in that list. A template, so that
/// only programs that call it compile the scan.
template <std::same_as<SortedKeys> Sorted>
Sorted list_distinct_keys(Call& call, Sorted sorted, const DeviceView<Index>& keys, Index* count) {
  sorted.keys = sorted.keys.wide ? scan_runs<std::uint64_t>(call, sorted, keys, count)
                                 : scan_runs<std::uint32_t>(call, sorted, keys, count);
  return sorted;
}

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
