// Reads one set of a feed's parts. Each byte is read once, into memory that no snapshot sees yet,
// and a part's checksum is known at its end.
#pragma once

#include "rankops/checkpoint/detail/source_part.hpp"
#include "rankops/feed/detail/feed_manifest.hpp"
#include "rankops/feed/detail/live_table.hpp"
#include "rankops/feed/snapshot.hpp"

namespace rankops::detail {

/// A part, and what is to become of its tensors.
class PartReader {
 public:
  explicit PartReader(SourcePart&& part) : part_(std::move(part)) {}

  SourcePart& part() { return part_; }

  /// When the reading reaches this tensor, take(*this) has to `read` it.
  void plan(const StoredTensor& tensor, std::function<void(PartReader&)> take) {
    if (row_major(tensor.shape).size > 0) takers_.emplace(tensor.offset, std::move(take));
  }

  /// Reads the next bytes.
  void read(void* to, Index bytes) {
    part_.read(position_, to, bytes);
    checksum_.add(to, bytes);
    position_ += bytes;
  }

  /// Goes through the file. `buffer` has room for `piece_bytes`.
  void run(const Manifest::Part& listed, std::byte* buffer) {
    for (const auto& [offset, take] : takers_) {
      part_.add_to(checksum_, position_, offset, buffer);
      position_ = offset;
      take(*this);
    }
    part_.add_to(checksum_, position_, part_.fingerprint.bytes, buffer);
    part_.require_checksum(listed, checksum_.value());
    part_.require_unchanged();
    part_.close();
  }

 private:
  Checksum checksum_;
  SourcePart part_;
  std::map<Index, std::function<void(PartReader&)>> takers_;  // by their tensors' offsets
  Index position_ = 0;
};

class SetReader {
 public:
  /// Opens the parts. `buffers` has room for twice `piece_bytes`.
  SetReader(const Path& directory, const std::string& feed, const PartSet& set, std::byte* buffers)
      : set_(set), buffers_(buffers) {
    const Index count = std::ssize(set.parts);
    for (const Manifest::Part& listed : set.parts) {
      const Index number = std::ssize(parts_);
      parts_.emplace_back(open_part(directory, listed, set.label(feed, number, count), any_name));
      // An open file can still be read when the publisher has removed it.
      if (!parts_.back().part().may_stay_open) parts_.back().part().close();
    }
  }

  /// Gives `tensor` its memory, once the parts are known to hold that much.
  void plan_tensor(const std::string& name, const Manifest::Tensor& listed, ServedTensor& tensor) {
    tensor.type = type_named(listed.type);
    tensor.shape = listed.shape;
    const Index count = listed.sharded_axis ? std::ssize(parts_) : 1;
    for (Index number = 0; number < count; ++number) {
      PartReader& part = parts_[to_size(number)];
      const Box stored = shard_box(listed.shape, listed.sharded_axis, count, number);
      part.plan(part.part().tensor(name, tensor.type, stored.shape), [this, &tensor,
                                                                      stored](PartReader& reader) {
        const BorrowedTensor target{
            tensor.type, tensor.memory->data(), row_major(tensor.shape), true, true, {}, {}};
        stream_in(target, all_of(tensor.shape), stored, buffers_,
                  [&](Index /*offset*/, std::byte* to, Index bytes) { reader.read(to, bytes); });
      });
    }
    tensor.memory = std::make_shared<Pages>(row_major(tensor.shape).size * tensor.type.bytes());
  }

  /// Adds this set to a table's update.
  void plan_table(const std::string& name, const ServedFormat& format, LiveTable::Update& update) {
    const auto keys_in = [&](PartReader& part, const char* end) -> const StoredTensor& {
      return part.part().tensor(name + end, element_type_of<std::uint64_t>, {dynamic});
    };
    const auto rows_in = [&](PartReader& part) -> const StoredTensor& {
      return part.part().tensor(name + suffix::rows, format.element(),
                                format.shape(keys_in(part, suffix::keys).shape[0]));
    };
    Index rows = 0;
    Index drops = 0;
    for (PartReader& part : parts_) {
      rows += rows_in(part).shape[0];
      if (!set_.is_whole()) drops += keys_in(part, suffix::dropped_keys).shape[0];
    }
    auto [dropped, first] = update.add_set(drops, rows);
    for (PartReader& part : parts_) {
      const Index count = rows_in(part).shape[0];
      const Range own{first, first + count};
      first = own.end;
      part.plan(keys_in(part, suffix::keys), column_reader(update, own, 0, 8));
      part.plan(rows_in(part),
                column_reader(update, own, bytes_of<ServedHead>, format.row_bytes()));
      if (set_.is_whole()) continue;
      const StoredTensor& gone = keys_in(part, suffix::dropped_keys);
      part.plan(gone, [to = dropped, bytes = 8 * gone.shape[0]](PartReader& reader) {
        reader.read(to, bytes);
      });
      dropped += gone.shape[0];
    }
  }

  void run() {
    for (std::size_t number = 0; number < parts_.size(); ++number)
      parts_[number].run(set_.parts[number], buffers_);
  }

 private:
  // Reads `bytes` for each of these rows, to `offset` in its record.
  std::function<void(PartReader&)> column_reader(LiveTable::Update& update, Range rows,
                                                 Index offset, Index bytes) const {
    return [=, &update, buffer = buffers_](PartReader& reader) {
      const auto place = [&](Index row) {
        return reinterpret_cast<std::byte*>(&update[row]) + offset;
      };
      const Index most = piece_bytes / bytes;
      for (Index row = rows.begin; row < rows.end;) {
        if (most <= 1) {
          reader.read(place(row++), bytes);
          continue;
        }
        const Index count = lesser(most, rows.end - row);
        reader.read(buffer, count * bytes);
        for (Index at = 0; at < count; ++at, ++row) {
          __builtin_prefetch(place(lesser(row + keys_ahead, rows.end - 1)), 1);
          std::memcpy(place(row), buffer + at * bytes, to_size(bytes));
        }
      }
    };
  }

  const PartSet& set_;
  std::byte* buffers_;
  std::deque<PartReader> parts_;
};

}  // namespace rankops::detail
