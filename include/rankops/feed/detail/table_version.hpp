// A served table as one version has it.
#pragma once

#include "rankops/feed/detail/served_rows.hpp"
#include "rankops/ops/quantized.hpp"

namespace rankops::detail {

/// The rows of a table in a feed.
struct ServedFormat {
  Index row_bytes() const {
    return bits == 32 ? width * bytes_of<float> : quantized_row_bytes(width, bits);
  }

  /// What the row is an array of.
  ElementType element() const {
    return bits == 32 ? element_type_of<float> : element_type_of<std::uint8_t>;
  }

  Shape shape(Index rows) const { return {rows, row_bytes() / element().bytes()}; }

  bool operator==(const ServedFormat&) const = default;

  Index width = 0;
  int bits = 32;
};

/// While it lives, the records of its epoch stay.
struct TableVersion {
  /// Null for a key without a row.
  const std::byte* row_of(std::uint64_t key) const {
    ServedHead* const head =
        rows->read([&](const ServedProbe& probe) { return record_as_of(epoch, probe, key); });
    return head != nullptr ? head->row() : nullptr;
  }

  /// Sets addresses[i] to the row of keys[i], or to null, and prefetches its start. Returns how
  /// many have no row.
  Index find(const Index* keys, Index count, const std::byte** addresses) const {
    const auto key_at = [keys](Index at) { return static_cast<std::uint64_t>(keys[at]); };
    return rows->read([&](const ServedProbe& probe) {
      Index unknown = 0;
      const auto place = [=, &unknown, &probe, own = epoch](Index at, FoundRecord guess) {
        auto* head = reinterpret_cast<ServedHead*>(guess.address);
        if (head == nullptr || head->key != key_at(at) || head->stamp > own) [[unlikely]] {
          head = record_as_of(own, probe, key_at(at));
          unknown += head == nullptr ? 1 : 0;
        }
        addresses[at] = head != nullptr ? head->row() : nullptr;
      };
      probe.with_guesses<burst_keys>(count, probe.row_reach(), key_at, place);
      return unknown;
    });
  }

  ServedFormat format;
  std::shared_ptr<const ServedRows> rows;
  std::uint32_t epoch = 0;
  Index size = 0;
};

}  // namespace rankops::detail
