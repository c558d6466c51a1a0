// How a step changes a store's rows where they lie, without knowing the layout of a record.
#pragma once

#include "rankops/cpu/detail/store/table_type.hpp"

namespace rankops::detail {

/// Valid until the store makes or drops a row. Loops copy it, to keep it in registers.
class RowsInPlace {
 public:
  struct Row {
    std::byte* weights;
    std::byte* state;
    const RecordHead* head;
  };

  /// `step` is the number of the step that is being taken.
  RowsInPlace(const RecordMap& records, const RecordFormat& format, Index step)
      : records_(records), state_offset_(format.state_offset), step_(step) {}

  Row operator[](Index number) const {
    std::byte* const record = records_[number];
    return {record + sizeof(RecordHead), record + state_offset_,
            reinterpret_cast<const RecordHead*>(record)};
  }

  /// Counts the row as used in this step.
  void note_use(Index number) const { records_.head(number).last_use = step_; }

 private:
  RecordMap records_;
  Index state_offset_;
  Index step_;
};

}  // namespace rankops::detail
