// Copies rows of bytes, in order or picked by ids: the inner loop of all that only moves data.
#pragma once

#include <cstddef>

#include "rankops/cpu/detail/kernels/memory.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// target[i] = source[rules.row_of(ids[i])], or zeros where that is −1. Without ids, source[i].
struct GatherRows {
  Index count = 0;
  Index bytes = 0;  // in a row; more than 0
  AdjacentRows<const std::byte> source{};
  AdjacentRows<std::byte> target{};
  const Index* ids = nullptr;
  IdRules rules{};
  const std::byte* const* addresses = nullptr;  // of each row, in place of `source`; null is zeros
  bool scattered = false;  // the rows come in no order that the hardware could foresee
  bool streaming = false;  // the whole output is too large to stay in cache
};

inline namespace RANKOPS_ISA {

/// What a missing row is copied from.
inline constexpr Index zero_row_bytes = most_unrolled_lines * cache_line;
alignas(cache_line) inline constexpr std::byte zero_row[zero_row_bytes] = {};

/// Rows to copy. While it copies each of the first `prefetched`, the kernel prefetches a later one.
struct RowBatch {
  const std::byte* const* sources;
  Index count;
  Index prefetched;
  AdjacentRows<std::byte> target;
  Index bytes;
  bool straddles;
};

/// Rows of more than `Pieces` − 1 and at most `Pieces` moves; the last may overlap the one before.
/// `Pieces` = 0 is for rows of any length from `Piece` up.
template <Index Piece, int Pieces, bool Streaming>
void copy_rows(const RowBatch& shared_batch) {
  constexpr Index move = lesser(Piece, Streaming ? 16 : widest_move);
  const RowBatch batch = shared_batch;
  const Index last = batch.bytes - Piece;
  std::byte* to = batch.target.data;
  for (Index at = 0; at < batch.count; ++at, to += batch.target.stride) {
    if (at < batch.prefetched) {
      if constexpr (Pieces == 0) {
        prefetch(batch.sources[at + rows_ahead], batch.bytes);
      } else {
        constexpr int lines = static_cast<int>(ceil_div(Piece * Pieces, cache_line));
        prefetch_lines<lines>(batch.sources[at + rows_ahead], batch.bytes, batch.straddles);
      }
    }
    const std::byte* const from = batch.sources[at];
    const auto copy_piece = [&](Index start) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (Index part = 0; part < Piece; part += move) {
        move_piece<move, Streaming>(to + start + part, from + start + part);
      }
    };
    if constexpr (Pieces > 0) {
      RANKOPS_UNROLL
      for (int piece = 0; piece + 1 < Pieces; ++piece) copy_piece(piece * Piece);
    } else if (from == zero_row && batch.bytes > zero_row_bytes) {
      __builtin_memset(to, 0, to_size(batch.bytes));
      continue;
    } else {
      for (Index start = 0; start < last; start += Piece) copy_piece(start);
    }
    copy_piece(last);
  }
}

using RowCopier = void (*)(const RowBatch&);

template <bool Streaming, Index Piece = cache_line>
RowCopier copier_for(Index bytes) {
  if constexpr (Piece > (Streaming ? 16 : 1)) {
    if (bytes < Piece) return copier_for<Streaming, Piece / 2>(bytes);
  }
  // Streamed pieces must not overlap, or a line would be sent to memory twice.
  if (Streaming && bytes % Piece != 0) return copy_rows<16, 0, Streaming>;
  constexpr int most = Piece == cache_line ? most_unrolled_lines : 2;
  RowCopier copier = copy_rows<cache_line, 0, Streaming>;
  if (bytes <= most * Piece) {
    with_constant<most>(ceil_div(bytes, Piece),
                        [&]<int Pieces>() { copier = copy_rows<Piece, Pieces, Streaming>; });
  }
  return copier;
}

/// Finds where the rows of ids start. Whether one is missing is too hard to predict, so that is
/// decided without a branch.
inline void find_rows(const AdjacentRows<const std::byte> table, const Index* __restrict ids,
                      const IdRules rules, Index count, const std::byte** __restrict rows) {
  const auto zeros = reinterpret_cast<std::uintptr_t>(zero_row);
  const std::uintptr_t base = reinterpret_cast<std::uintptr_t>(table.data) - zeros;
  in_blocks<32>(count, [&](Index at) {
    const std::uintptr_t row = to_size(ids[at]) - to_size(rules.start);
    const std::uintptr_t present = 0 - static_cast<std::uintptr_t>(row < to_size(rules.rows));
    rows[at] = reinterpret_cast<const std::byte*>(zeros +
                                                  ((base + row * to_size(table.stride)) & present));
  });
}

inline void find_sources(const GatherRows job, Index first, Index count,
                         const std::byte** sources) {
  if (job.ids != nullptr) return find_rows(job.source, job.ids + first, job.rules, count, sources);
  if (job.addresses != nullptr) {
    for (Index at = 0; at < count; ++at) {
      sources[at] = job.addresses[first + at] != nullptr ? job.addresses[first + at] : zero_row;
    }
    return;
  }
  for (Index at = 0; at < count; ++at) {
    sources[at] = job.source.data + (first + at) * job.source.stride;
  }
}

inline void execute(const GatherRows& job) {
  const bool streams =
      job.streaming && job.target.stride == job.bytes &&
      (reinterpret_cast<std::uintptr_t>(job.target.data) | to_size(job.bytes)) % 16 == 0;
  const RowCopier copy = streams ? copier_for<true>(job.bytes) : copier_for<false>(job.bytes);
  const bool straddles =
      job.addresses != nullptr || may_straddle(job.source.data, job.source.stride);
  const std::byte* sources[located_rows + rows_ahead];
  for (Index first = 0; first < job.count; first += located_rows) {
    const Index known =
        lesser(job.count - first, job.scattered ? located_rows + rows_ahead : located_rows);
    find_sources(job, first, known, sources);
    copy({sources, lesser(known, located_rows), job.scattered ? known - rows_ahead : 0,
          job.target.from(first, 0), job.bytes, straddles});
  }
  if (streams) finish_streaming();
}

}  // namespace
}  // namespace rankops::detail
