// How records go out of a table and come into one: as packed arrays, a piece at a time.
#pragma once

#include "rankops/cpu/detail/store/table_type.hpp"

namespace rankops::detail {

/// Rows, or waiting keys. An export leaves out the arrays that are null, and an import takes a null
/// `state` or `idle_steps` for zeros. `steps` is always that of the table.
struct KeyedPiece {
  RecordHead head(Index at, Index steps) const {
    return {keys[at], steps - (idle_steps != nullptr ? idle_steps[at] : 0)};
  }

  void set_head(Index at, const RecordHead& head, Index steps) const {
    if (keys != nullptr) keys[at] = head.key;
    if (idle_steps != nullptr) idle_steps[at] = steps - head.last_use;
  }

  void copy_to_record(Index at, std::byte* record, const RecordFormat& format, Index steps) const {
    *reinterpret_cast<RecordHead*>(record) = head(at, steps);
    std::memcpy(record + sizeof(RecordHead), item(weights, at, format.weights),
                to_size(format.weights));
    if (state == nullptr) return format.zero_state(record);
    std::memcpy(record + format.state_offset, item(state, at, format.state), to_size(format.state));
  }

  void copy_from_record(Index at, const std::byte* record, const RecordFormat& format,
                        Index steps) const {
    set_head(at, *reinterpret_cast<const RecordHead*>(record), steps);
    if (weights != nullptr) {
      std::memcpy(item(weights, at, format.weights), record + sizeof(RecordHead),
                  to_size(format.weights));
    }
    if (state != nullptr) {
      std::memcpy(item(state, at, format.state), record + format.state_offset,
                  to_size(format.state));
    }
  }

  std::uint64_t* keys = nullptr;
  void* weights = nullptr;
  void* state = nullptr;
  Index* idle_steps = nullptr;  // the pushes since the last use
  Index* counts = nullptr;      // of waiting keys: the creating pulls that have named them

 private:
  static std::byte* item(void* array, Index at, Index bytes) {
    return static_cast<std::byte*>(array) + at * bytes;
  }
};

}  // namespace rankops::detail
