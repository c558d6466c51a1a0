// Writes one rank's part, a piece at a time.
#pragma once

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/safetensors.hpp"
#include "rankops/checkpoint/detail/value_checks.hpp"

namespace rankops::detail {

class PartWriter {
 public:
  struct Receipt {
    Index bytes = 0;
    std::uint64_t checksum = 0;
  };

  /// Packs the items [first, first + count) of a tensor's first axis.
  using Fill = std::function<void(Index first, Index count, void* to)>;

  /// Starts with the tensors that this rank stores, which it borrows. `rule` checks their values.
  PartWriter(Path path, const std::string& label, const Entries& entries, int rank,
             const ValueRule& rule)
      : path_(std::move(path)), notes_{{part_label_name, label}} {
    for (const auto& named : entries.tensors) {
      const BorrowedTensor& tensor = named.second;
      if (rank != 0 && !named.second.sharded_axis) continue;
      tensors_.push_back({named.first, tensor.type, tensor.layout.shape,
                          [this, rule, &named](const Append& append) {
                            stream_checked(rule, named.first, named.second, buffer_.data(), append);
                          }});
    }
  }

  PartWriter(const PartWriter&) = delete;
  PartWriter& operator=(const PartWriter&) = delete;

  void add_note(const char* name, const std::string& text) { notes_[name] = text; }

  template <StoredElement T>
  void add_scalar(const std::string& name, T value) {
    tensors_.push_back({name, element_type_of<T>, {}, [value](const Append& append) {
                          append(&value, bytes_of<T>);
                        }});
  }

  void add_column(const std::string& name, ElementType type, const Shape& shape, const Fill& fill) {
    const Index item_bytes = row_major(shape).strides[0] * type.bytes();
    buffer_bytes_ = greater(buffer_bytes_, item_bytes);
    const auto write = [this, fill, item_bytes, items = shape[0]](const Append& append) {
      const Index most = buffer_bytes_ / item_bytes;
      for (Index first = 0; first < items; first += most) {
        const Index count = lesser(most, items - first);
        fill(first, count, buffer_.data());
        append(buffer_.data(), count * item_bytes);
      }
    };
    tensors_.push_back({name, type, shape, write});
  }

  /// The size that the file will have. Nothing may be added afterwards.
  Index bytes() {
    Index sum = std::ssize(header());
    for (const OutgoingTensor& tensor : tensors_) {
      sum += row_major(tensor.shape).size * tensor.type.bytes();
    }
    return sum;
  }

  /// Returns when the file is on the disk.
  Receipt write(std::optional<Permissions> permissions) {
    const std::string& start = header();
    buffer_.resize(to_size(buffer_bytes_));
    File file = File::to_write(path_, permissions);
    Checksum checksum;
    Index written = 0;
    const Append append = [&](const void* bytes, Index count) {
      checksum.add(bytes, count);
      file.write(bytes, count);
      written += count;
      if (written % flush_bytes < count) file.start_flushing();
    };
    append(start.data(), std::ssize(start));
    for (const OutgoingTensor& tensor : tensors_) tensor.write(append);
    file.finish();
    return {written, checksum.value()};
  }

 private:
  using Append = OutgoingTensor::Append;

  // Few enough calls to cost nothing, and long runs for the disk.
  static constexpr Index flush_bytes = Index{16} << 20U;

  const std::string& header() {
    if (!header_.empty()) return header_;
    // Wide elements first, so that each is aligned for a reader that maps the file.
    std::sort(tensors_.begin(), tensors_.end(), [](const auto& a, const auto& b) {
      return a.type.bytes() != b.type.bytes() ? a.type.bytes() > b.type.bytes() : a.name < b.name;
    });
    return header_ = safetensors_header(path_, tensors_, notes_);
  }

  Path path_;
  Notes notes_;
  std::vector<OutgoingTensor> tensors_;
  std::string header_;
  Index buffer_bytes_ = piece_bytes;
  std::vector<std::byte> buffer_;
};

}  // namespace rankops::detail
