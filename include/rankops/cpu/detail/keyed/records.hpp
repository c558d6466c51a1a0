// Where a keyed table keeps its rows: numbered records, in chunks that never move.
#pragma once

#include <cstdint>

#include "rankops/cpu/detail/runtime/pages.hpp"

namespace rankops::detail {

/// How each record starts. Its weights and its state follow, so that finding a key also fetches
/// the start of its row.
struct [[gnu::packed, gnu::may_alias]] RecordHead {
  std::uint64_t key;
  Index last_step;  // the table's steps when the row was made or last pushed
};

/// The sizes of a record's parts, in bytes.
struct RecordFormat {
  Index weights = 0;
  Index state = 0;
  Index state_offset = 0;  // from the record's start
  Index whole = 0;
};

/// Finds a record by its slot. Loops copy it, to keep it in registers.
struct RecordMap {
  struct Chunk {
    Chunk() = default;
    Chunk& operator=(Chunk&&) noexcept = default;
    ~Chunk() = default;

    std::byte* data = nullptr;
    Pages slab;  // of the first chunk of each allocation
  };

  std::byte* operator[](Index slot) const {
    const auto narrow = static_cast<std::uint32_t>(slot);
    return chunks[narrow / per_chunk].data + narrow % per_chunk * record_bytes;
  }

  RecordHead& head(Index slot) const { return *reinterpret_cast<RecordHead*>((*this)[slot]); }

  std::byte* weights(Index slot) const { return (*this)[slot] + sizeof(RecordHead); }

  Chunk* chunks = nullptr;
  std::uint32_t per_chunk = 1;
  Index record_bytes = 0;
};

class Records {
 public:
  Records(Index record_bytes, Index most_records)
      : map_{.per_chunk = static_cast<std::uint32_t>(
                 greater(lesser(Pages::huge / record_bytes, most_records), 1)),
             .record_bytes = record_bytes} {}

  Records(const Records&) = delete;
  Records& operator=(const Records&) = delete;
  ~Records() { delete[] map_.chunks; }

  /// Valid until the next `reserve`.
  const RecordMap& map() const { return map_; }

  Index bytes() const { return slab_bytes_ + directory_size_ * bytes_of<RecordMap::Chunk>; }

  /// Makes room for the slots below `count`. If that fails, nothing has changed.
  void reserve(Index count) {
    const Index missing = ceil_div(count, map_.per_chunk) - chunks_;
    if (missing <= 0) return;
    // Slabs grow slowly with the table, because a process may only have so many mappings.
    const Index added = greater(missing, chunks_ / 256);
    const Index used = map_.per_chunk * map_.record_bytes;
    // A chunk fills a huge page if that wastes little, but a small table is not worth one.
    const bool whole_pages = chunks_ + added > 1 && is_below(Pages::huge - used, Pages::huge / 256);
    const Index chunk_bytes = whole_pages ? Pages::huge : used;
    if (!product_fits(added, chunk_bytes)) throw std::bad_alloc();
    make_directory_for(chunks_ + added);
    Pages& slab = map_.chunks[chunks_].slab = Pages(added * chunk_bytes);
    for (Index at = 0; at < added; ++at) {
      map_.chunks[chunks_++].data = slab.data() + at * chunk_bytes;
    }
    slab_bytes_ += slab.bytes();
  }

 private:
  void make_directory_for(Index chunks) {
    if (chunks <= directory_size_) return;
    auto* const larger = new RecordMap::Chunk[to_size(2 * chunks)];
    for (Index at = 0; at < chunks_; ++at) larger[at] = std::move(map_.chunks[at]);
    delete[] std::exchange(map_.chunks, larger);
    directory_size_ = 2 * chunks;
  }

  RecordMap map_;
  Index chunks_ = 0;
  Index directory_size_ = 0;
  Index slab_bytes_ = 0;
};

}  // namespace rankops::detail
