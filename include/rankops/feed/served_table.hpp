// A keyed table as a server has it.
#pragma once

#include "rankops/feed/detail/table_version.hpp"

namespace rankops {
namespace detail {
struct FeedAccess;
}  // namespace detail

/// One version of a table, from `Snapshot::table`. It never changes, any thread may use it, and it
/// keeps its whole snapshot alive. Default-constructed it is absent, and has no rows.
class ServedTable {
 public:
  ServedTable() = default;

  bool present() const { return version_ != nullptr; }

  /// The keys that have a row.
  Index size() const { return present() ? version_->size : 0; }

  Index width() const { return present() ? version_->format.width : 0; }

  /// 8, 4 or 32.
  int bits() const { return present() ? version_->format.bits : 0; }

  /// The bytes of a key's row, as `quantize_rows` writes them or as floats. It is absent if the key
  /// has no row, and valid while this table lives.
  View<const std::uint8_t> row(std::uint64_t key) const {
    const std::byte* const bytes = present() ? version_->row_of(key) : nullptr;
    if (bytes == nullptr) return {};
    return {reinterpret_cast<const std::uint8_t*>(bytes), {version_->format.row_bytes()}};
  }

 private:
  friend detail::FeedAccess;

  std::shared_ptr<const detail::TableVersion> version_;
};

struct detail::FeedAccess {
  static ServedTable table_of(std::shared_ptr<const TableVersion> version) {
    ServedTable table;
    table.version_ = std::move(version);
    return table;
  }

  static const TableVersion& version_of(const ServedTable& table) { return *table.version_; }
};

}  // namespace rankops
