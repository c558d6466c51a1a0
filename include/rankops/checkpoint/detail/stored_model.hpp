// Keeps a save or a first publish from replacing a model by another, or by a worse one.
#pragma once

#include "rankops/checkpoint/detail/source_part.hpp"

namespace rankops::detail {

/// The model that a directory holds, to be compared with the one that is to take its place.
struct StoredModel {
  /// Throws a `FileError` which says what would be lost, and how to go on.
  template <class... Pieces>
  [[noreturn]] void refuse(const std::string& name, const Pieces&... loss) const {
    refuse_file(
        directory, in_quotes(name), ' ', loss...,
        "; if this is the same model, load its checkpoint first and add all its entries; to "
        "replace it on purpose, ",
        how_to_replace);
  }

  /// Requires that `next` has each stored entry, and each table at its width.
  void require_entries_in(const Manifest& next) const {
    for (const auto& [name, tensor] : manifest.tensors) {
      if (next.tensors.contains(name)) continue;
      refuse(name, "is stored as a tensor of ", described(tensor.type, tensor.shape), ", but ",
             next.tables.contains(name) ? "would become a keyed table" : "would vanish");
    }
    for (const auto& [name, table] : manifest.tables) {
      const auto found = next.tables.find(name);
      if (found == next.tables.end()) {
        refuse(name, "is stored as a keyed table of width ", table.width, ", but ",
               next.tensors.contains(name) ? "would become a tensor" : "would vanish");
      }
      if (found->second.width == table.width) continue;
      refuse(name, "is stored with the width ", table.width, ", but would get the width ",
             found->second.width);
    }
  }

  const Path& directory;
  const Manifest& manifest;
  const char* how_to_replace;
};

}  // namespace rankops::detail
