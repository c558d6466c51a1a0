// Turns rank_offset into pairs of rows, checked and grouped by the weight block that they use.
#pragma once

#include <atomic>

#include "rankops/cpu/detail/tables/sort.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/ops/rank_attention.hpp"

namespace rankops::detail {

/// rank_offset, read as adjacent Index.
struct RankOffsets {
  const Index* values = nullptr;
  Index columns = 0;
  RankAttentionSizes sizes{};

  /// Calls visit(row, k, block, peer) for each peer of `range` that counts, until one is bad.
  /// Returns that value's position, or −1.
  template <std::invocable<Index, Index, Index, Index> Visit>
  [[gnu::always_inline]] Index for_peers(Range range, const Visit& visit) const {
    const RankOffsets self = *this;  // in registers, whatever `visit` writes
    for (Index row = range.begin; row < range.end; ++row) {
      const Index* const line = self.values + row * self.columns;
      const Index bad_column = decode_peers(
          self.sizes, 0, self.sizes.max_rank, [line](Index column) { return line[column]; },
          [&](Index k, Index block, Index peer) { visit(row, k, block, peer); });
      if (bad_column >= 0) return row * self.columns + bad_column;
    }
    return -1;
  }
};

inline RankOffsets read_rank_offsets(Workspace& work, const IndexView<Host>& view,
                                     const RankAttentionSizes& sizes) {
  return {.values = read_indices(work, view), .columns = view.shape()[1], .sizes = sizes};
}

/// Which row of a pair a product is added to.
enum class AddedTo : std::uint8_t { own_row, peer_row };

/// Each row with each of its peers that count, ordered by block, then by the chunk that holds their
/// destination row.
struct RankPairs {
  Index blocks = 0;
  Index chunk_rows = 1;
  Index chunks = 0;
  const Index* starts = nullptr;
  const Index* own = nullptr;
  const Index* peer = nullptr;

  Index count() const { return blocks == 0 ? 0 : starts[blocks * chunks]; }

  Range of(Index block, Range chunk_range) const {
    return {starts[block * chunks + chunk_range.begin], starts[block * chunks + chunk_range.end]};
  }
};

inline RankPairs group_pairs(Workspace& work, const char* op, const IndexView<Host>& view,
                             const RankOffsets& offsets, const RankAttentionSizes& sizes,
                             AddedTo added_to) {
  const auto refuse_first_fault = [&] {
    const Index at = offsets.for_peers({0, sizes.rows}, [](Index, Index, Index, Index) {});
    if (at < 0) return;
    refuse_rank_offset(op, at / offsets.columns, at % offsets.columns, value_at(view, at), sizes);
  };
  if (sizes.inputs == 0 || sizes.outputs == 0) {  // no weights, however large R is
    refuse_first_fault();
    return {.chunk_rows = greater(sizes.rows, 1), .chunks = 1};
  }

  // Chunks of at least 4·R rows keep the number of keys below the number of pairs.
  const auto shift = static_cast<Index>(std::bit_width(to_size(greater(16, 4 * sizes.max_rank))));
  const Index chunks = (sizes.rows >> shift) + 1;
  const Index blocks = sizes.max_rank * sizes.max_rank;
  const Index most_pairs = sizes.rows * sizes.max_rank;
  Index* const own = work.take<Index>(most_pairs);
  Index* const peer = work.take<Index>(most_pairs);
  CountingSort sort(work, blocks * chunks, 6 * static_cast<Cycles>(most_pairs));

  struct Pair {
    Index own;
    Index peer;
  };
  std::atomic<bool> faulty = false;
  const auto visit = [&](Range rows, const auto& emit) {
    const bool to_peer = added_to == AddedTo::peer_row;
    const auto emit_pair = [emit, to_peer, chunks, shift](Index row, Index, Index block,
                                                          Index other) {
      emit(block * chunks + ((to_peer ? other : row) >> shift), Pair{row, other});
    };
    if (offsets.for_peers(rows, emit_pair) >= 0) faulty = true;
  };
  const Index* const starts =
      sort(sizes.rows, blocks * chunks, visit, [own, peer](Index at, Pair pair) {
        own[at] = pair.own;
        peer[at] = pair.peer;
      });
  if (faulty) refuse_first_fault();
  return {.blocks = blocks,
          .chunk_rows = Index{1} << shift,
          .chunks = chunks,
          .starts = starts,
          .own = own,
          .peer = peer};
}

}  // namespace rankops::detail
