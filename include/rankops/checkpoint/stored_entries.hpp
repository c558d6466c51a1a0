// What a checkpoint holds, for a program that does not know.
#pragma once

#include "rankops/checkpoint/detail/compiled_once.hpp"
#include "rankops/core/shape.hpp"

namespace rankops {

struct StoredEntry {
  std::string name;
  Shape shape;        ///< of the whole tensor; [rows, width] of a table
  std::string dtype;  ///< as safetensors calls it, such as "F32"
  bool is_table = false;

  bool operator==(const StoredEntry&) const = default;
};

/// The entries of a checkpoint's directory, or the tensors of one safetensors file, in the order of
/// their names. It reads no tensor's data, and so checks no checksum. A file that is missing or
/// malformed is a `FileError`.
std::vector<StoredEntry> stored_entries(const std::filesystem::path& path);

}  // namespace rankops
