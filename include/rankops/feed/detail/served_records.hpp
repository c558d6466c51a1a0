// The memory of a served table's records, and which of them are free.
#pragma once

#include <bit>

#include "rankops/core/error.hpp"
#include "rankops/feed/detail/served_index.hpp"

namespace rankops::detail {

/// Free records are known by their *turn*: `take(n)` will take those of the turns 0 to n − 1. So a
/// refresh can write to them first, and has nothing to undo if it fails.
class ServedRecords {
 public:
  explicit ServedRecords(Index row_bytes)
      : record_bytes_(bytes_of<ServedHead> + row_bytes),
        shift_(static_cast<unsigned>(
                   std::bit_width(to_size(greater(chunk_bytes / record_bytes_, 1)))) -
               1) {}

  ServedChunks chunks() const { return {starts_.data(), shift_, record_bytes_}; }
  std::span<std::byte* const> starts() const { return starts_; }
  std::shared_ptr<const void> slabs() const { return slabs_; }
  const std::byte* lowest() const { return lowest_; }

  /// How many were used once, and are free again.
  Index spare() const { return std::ssize(spare_); }

  RecordNumber in_turn(Index turn) const {
    return turn < spare() ? spare_[to_size(spare() - 1 - turn)]
                          : static_cast<RecordNumber>(unused_ + turn - spare());
  }

  /// Makes room for the turns below `count`.
  void reserve(Index count) {
    const Index records = unused_ + count - spare();
    if (records >= no_older_record)
      fail<Error>("Subscriber::refresh", "a served table holds fewer than 2^32 rows");
    const Index lacking = ceil_div(greater(records, 0), Index{1} << shift_) - std::ssize(starts_);
    if (lacking > 0) add_slab(greater(lacking, std::ssize(starts_) / 64));
  }

  void take(Index count) noexcept {
    unused_ += greater(count - spare(), 0);
    spare_.resize(to_size(greater(spare() - count, 0)));
  }

  /// If it fails, none was freed.
  void free(std::span<const RecordNumber> records) {
    spare_.insert(spare_.end(), records.begin(), records.end());
  }

 private:
  // Larger chunks would waste memory in small tables, and smaller ones the cache, with their
  // starts.
  static constexpr Index chunk_bytes = Index{128} << 10U;

  void add_slab(Index count) {
    const Index bytes = record_bytes_ << shift_;
    if (!product_fits(count, bytes)) throw std::bad_alloc();
    starts_.reserve(starts_.size() + to_size(count));
    std::byte* const first = slabs_->emplace_back(count * bytes).data();
    for (Index at = 0; at < count; ++at) starts_.push_back(first + at * bytes);
    if (lowest_ == nullptr || std::less<>()(first, lowest_)) lowest_ = first;
  }

  Index record_bytes_;
  unsigned shift_;
  std::shared_ptr<std::vector<Pages>> slabs_ = std::make_shared<std::vector<Pages>>();
  std::vector<std::byte*> starts_;
  const std::byte* lowest_ = nullptr;
  std::vector<RecordNumber> spare_;
  Index unused_ = 0;  // the records from this one on were never taken
};

}  // namespace rankops::detail
