// One safetensors file that is being read.
#pragma once

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"
#include "rankops/checkpoint/detail/pieces.hpp"
#include "rankops/checkpoint/detail/reals.hpp"

namespace rankops::detail {

/// A file, and its checked header.
class SourcePart {
 public:
  SourcePart(File&& file, const Wanted& wanted)
      : path(file.path()),
        fingerprint(file.fingerprint()),
        identity(file.identity()),
        header(file, fingerprint.bytes, wanted),
        may_stay_open(file.may_stay_open()),
        file_(std::move(file)) {}

  /// Null if there is none of that name.
  const StoredTensor* find(const std::string& name) const {
    const auto found = header.tensors.find(name);
    return found == header.tensors.end() ? nullptr : &found->second;
  }

  /// Refuses a tensor that is missing, or of another type or shape. An extent may be `dynamic`.
  const StoredTensor& tensor(const std::string& name, ElementType type, const Shape& shape) const {
    const StoredTensor* const found = find(name);
    if (found == nullptr) {
      refuse_file(path, "it has no tensor ", in_quotes(name), "; it holds ", header.names.text());
    }
    if (found->type != dtype_name(type) || !matches(found->shape, shape)) {
      refuse_file(path, in_quotes(name), " is stored as ", described(found->type, found->shape),
                  ", but must be ", described(dtype_name(type), shape));
    }
    return *found;
  }

  void read(Index offset, void* to, Index bytes) {
    if (!file_) file_.emplace(File::to_read(path));
    file_->read(offset, to, bytes);
  }

  /// Reads a tensor's elements [first, first + count) as `type`. If that is not their own, both
  /// must be real.
  void read_as(ElementType type, const StoredTensor& tensor, Index first, Index count, void* to) {
    const ElementType stored = type_named(tensor.type);
    if (stored == type) return read(tensor.offset + first * type.bytes(), to, count * type.bytes());
    double block[converted_together];
    for (Index done = 0; done < count; done += converted_together) {
      const Index size = lesser(converted_together, count - done);
      read_as(stored, tensor, first + done, size, block);
      convert_reals(block, stored, static_cast<std::byte*>(to) + done * type.bytes(), type, size);
    }
  }

  /// Refuses a tensor with a finite element that `type` would make infinite.
  void require_fit(ElementType type, const std::string& name) {
    const StoredTensor& tensor = *find(name);
    const ElementType stored = type_named(tensor.type);
    if (stored == type || stored.bits < type.bits) return;
    double block[converted_together];
    const Index count = row_major(tensor.shape).size;
    for (Index first = 0; first < count; first += converted_together) {
      const Index size = lesser(converted_together, count - first);
      read_as(type, tensor, first, size, block);
      for (Index at = 0; (at = first_not_finite(block, type, at, size)) < size; ++at) {
        double element = 0;
        read_as(stored, tensor, first + at, 1, &element);
        if (first_not_finite(&element, stored, 0, 1) == 0) continue;
        refuse_file(path, in_quotes(name), " holds ", real_at(&element, stored, 0),
                    ", which is too large for ", dtype_name(type));
      }
    }
  }

  /// Adds the bytes [begin, end) to `sum`. `buffer` has room for `piece_bytes`.
  void add_to(Checksum& sum, Index begin, Index end, std::byte* buffer) {
    for (Index at = begin; at < end; at += piece_bytes) {
      const Index count = lesser(piece_bytes, end - at);
      read(at, buffer, count);
      sum.add(buffer, count);
    }
  }

  /// Reads all of it.
  std::uint64_t checksum(std::byte* buffer) {
    Checksum sum;
    add_to(sum, 0, fingerprint.bytes, buffer);
    return sum.value();
  }

  void require_checksum(const Manifest::Part& listed, std::uint64_t found) const {
    if (hexadecimal(found) == listed.checksum) return;
    refuse_file(path, "it is damaged, or from another save: its checksum is ",
                in_quotes(hexadecimal(found)), ", but ", manifest_name, " says ",
                in_quotes(listed.checksum));
  }

  /// The next read opens it again.
  void close() { file_.reset(); }

  /// Refuses a file that was written to while it was being read.
  void require_unchanged() const {
    if (file_ && file_->fingerprint() != fingerprint)
      refuse_file(path, "it changed while it was read");
  }

  Path path;
  File::Fingerprint fingerprint;
  File::Identity identity;
  SafetensorsHeader header;
  bool may_stay_open;

 private:
  static constexpr Index converted_together = 2048;

  std::optional<File> file_;
};

/// Refuses a file that has another size than the manifest says.
inline File open_listed(const Path& directory, const Manifest::Part& listed) {
  File file = File::to_read(directory / listed.file);
  if (const Index bytes = file.fingerprint().bytes; bytes != listed.bytes) {
    refuse_file(file.path(), "it is ", bytes < listed.bytes ? "cut short" : "too long",
                ", or from another save: its size is ", bytes, " bytes, but ", manifest_name,
                " says ", listed.bytes);
  }
  return file;
}

/// Also refuses one that has another label.
inline SourcePart open_part(const Path& directory, const Manifest::Part& listed,
                            const std::string& label, const Wanted& wanted) {
  SourcePart part(open_listed(directory, listed), wanted);
  if (part.header.label != label) {
    refuse_file(part.path, "it calls itself part ", in_quotes(part.header.label), ", but ",
                manifest_name, " lists it as part ", in_quotes(label));
  }
  return part;
}

}  // namespace rankops::detail
