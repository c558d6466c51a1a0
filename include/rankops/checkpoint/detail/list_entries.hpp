// Lists what a checkpoint holds, from its manifest and its parts' headers.
#pragma once

#include "rankops/checkpoint/detail/source.hpp"
#include "rankops/checkpoint/stored_entries.hpp"
#include "rankops/cpu/detail/ranks/all_to_all.hpp"

RANKOPS_COMPILED_ONCE std::vector<rankops::StoredEntry> rankops::stored_entries(
    const std::filesystem::path& path) {
  using namespace detail;
  std::vector<StoredEntry> entries;
  Cpu cpu;
  Alone alone;
  with_any_ranks(cpu, alone, "stored_entries", [&](AnyRanks& ranks) {
    check_path("the checkpoint", path);
    Source source(ranks, path, any_name, /*buffer=*/nullptr);
    for (const auto& [name, tensor] : source.manifest().tensors) {
      entries.push_back({name, tensor.shape, tensor.type});
    }
    for (const auto& [name, table] : source.manifest().tables) {
      const std::string keys = name + suffix::keys;
      Index rows = 0;
      for (Index number = 0; number < source.parts(); ++number) {
        source.with_part(number, [&](const SourcePart& part) {
          rows += part.tensor(keys, element_type_of<std::uint64_t>, {dynamic}).shape[0];
        });
      }
      entries.push_back({name, {rows, table.width}, table.type, true});
    }
  });
  std::ranges::sort(entries, {}, &StoredEntry::name);
  return entries;
}
