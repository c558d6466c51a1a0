// Numbered records of one size, in chunks, so that growing never copies more than one chunk. A
// trainer's table and a server's both keep their rows so.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "rankops/cpu/detail/runtime/pages.hpp"

namespace rankops::detail {

/// The number of a record that does not exist.
inline constexpr Index no_record = -1;

/// How the record of a key starts. Its payload follows, so that finding a key also fetches the
/// start of its row.
struct [[gnu::packed, gnu::may_alias]] RecordHead {
  std::uint64_t key;
  Index last_use;  // the table's steps at that time
};

/// The key that a record starts with, whatever else its head holds.
inline std::uint64_t key_in(const std::byte* record) {
  std::uint64_t key = 0;
  std::memcpy(&key, record, sizeof key);
  return key;
}

/// Finds a record by its number. Loops copy it, to keep it in registers.
struct RecordMap {
  std::byte* operator[](Index record) const {
    const auto narrow = static_cast<std::uint32_t>(record);
    return chunks[narrow / per_chunk] + narrow % per_chunk * record_bytes;
  }
  RecordHead& head(Index record) const { return *reinterpret_cast<RecordHead*>((*this)[record]); }
  std::byte* payload(Index record) const { return (*this)[record] + sizeof(RecordHead); }

  std::byte* const* chunks = nullptr;
  std::uint32_t per_chunk = 1;
  Index record_bytes = 0;
};

enum class Growth : std::uint8_t {
  may_move,  // a chunk is about a huge page, and the first starts small and doubles
  in_place   // all chunks are small, so the first needs no copying; for records that others read
};

/// Room for up to 2³² records.
class Records {
 public:
  explicit Records(Index record_bytes, Growth growth = Growth::may_move)
      : record_bytes_(record_bytes),
        per_chunk_(
            greater((growth == Growth::may_move ? Pages::huge : small_chunk) / record_bytes, 1)),
        least_first_room_(growth == Growth::may_move ? 0 : per_chunk_) {}

  /// Valid until the next `reserve`.
  RecordMap map() const {
    return {chunks_.data(), static_cast<std::uint32_t>(per_chunk_), record_bytes_};
  }

  /// Where the chunks start.
  std::span<std::byte* const> chunks() const { return chunks_; }

  Index bytes() const {
    return chunks_in_use_ > 1 ? chunks_in_use_ * chunk_bytes() : first_room_ * record_bytes_;
  }

  /// Makes room for the records below `count`. If that fails, no record has changed.
  void reserve(Index count) {
    if (first_room_ < lesser(count, per_chunk_)) grow_first_chunk(count);
    const Index chunks = ceil_div(count, per_chunk_);
    if (chunks > std::ssize(chunks_)) add_slab(chunks - std::ssize(chunks_));
    chunks_in_use_ = greater(chunks_in_use_, chunks);
  }

  /// Gives the chunks that the records below `count` do not need back to the system.
  void shrink(Index count) noexcept {
    const Index needed = greater(ceil_div(count, per_chunk_), 1);
    if (needed >= chunks_in_use_) return;
    chunks_in_use_ = needed;
    while (slabs_.size() > 1) {
      Pages& slab = slabs_.back();
      const Index first_chunk = std::ssize(chunks_) - slab.bytes() / chunk_bytes();
      slab.give_back(greater(chunks_in_use_ - first_chunk, 0) * chunk_bytes(), slab.bytes());
      if (first_chunk < chunks_in_use_) return;
      chunks_.resize(to_size(first_chunk));
      slabs_.pop_back();
    }
  }

  /// Gives the whole pages of the records [first, end) back to the system.
  void give_back(Index first, Index end) noexcept {
    for (Index next = 0; first < end; first = next) {
      next = lesser(round_up(first + 1, per_chunk_), end);
      detail::give_back(map()[first], map()[next - 1] + record_bytes_);
    }
  }

 private:
  // Larger chunks would waste memory in small tables, and smaller ones the cache, with their
  // starts.
  static constexpr Index small_chunk = Index{128} << 10U;

  // A chunk is padded to a whole huge page if that wastes little.
  Index chunk_bytes() const {
    const Index used = per_chunk_ * record_bytes_;
    return is_below(Pages::huge - used, Pages::huge / 256) ? Pages::huge : used;
  }

  void grow_first_chunk(Index count) {
    const Index room =
        lesser(greater(greater(count, 2 * first_room_), least_first_room_), per_chunk_);
    Pages larger(room == per_chunk_ ? chunk_bytes() : room * record_bytes_);
    chunks_.reserve(1);
    slabs_.resize(1);
    if (first_room_ > 0)
      std::memcpy(larger.data(), chunks_[0], to_size(first_room_ * record_bytes_));
    chunks_.assign(1, larger.data());
    slabs_[0] = std::move(larger);
    first_room_ = room;
  }

  // Slabs grow slowly with the table, because a process may only have so many mappings.
  void add_slab(Index least_chunks) {
    const Index added = greater(least_chunks, std::ssize(chunks_) / 256);
    if (!product_fits(added, chunk_bytes())) throw std::bad_alloc();
    Pages slab(added * chunk_bytes());
    if (const std::size_t all = chunks_.size() + to_size(added); all > chunks_.capacity()) {
      chunks_.reserve(2 * all);
    }
    std::byte* const first = slabs_.emplace_back(std::move(slab)).data();
    for (Index at = 0; at < added; ++at) chunks_.push_back(first + at * chunk_bytes());
  }

  Index record_bytes_;
  Index per_chunk_;
  Index least_first_room_;
  Index first_room_ = 0;  // in records
  Index chunks_in_use_ = 0;
  std::vector<std::byte*> chunks_;
  std::vector<Pages> slabs_;  // one allocation each, of one chunk or more
};

}  // namespace rankops::detail
