// What a publisher checks before its first version takes the place of another's last.
#pragma once

#include "rankops/checkpoint/detail/stored_model.hpp"
#include "rankops/feed/detail/feed_manifest.hpp"

namespace rankops::detail {

/// A column of keys from all parts of a set, in ascending order.
inline std::vector<std::uint64_t> sorted_keys(const Path& directory, const std::string& feed,
                                              const PartSet& set, const std::string& column) {
  std::vector<std::uint64_t> keys;
  for (Index number = 0; const Manifest::Part& listed : set.parts) {
    SourcePart part = open_part(directory, listed, set.label(feed, number++, std::ssize(set.parts)),
                                [&](std::string_view name) { return name == column; });
    const StoredTensor& stored = part.tensor(column, element_type_of<std::uint64_t>, {dynamic});
    const std::size_t before = keys.size();
    keys.resize(before + to_size(stored.shape[0]));
    part.read(stored.offset, keys.data() + before, 8 * stored.shape[0]);
  }
  std::ranges::sort(keys);
  return keys;
}

/// The rows of a table in the last version, for a manifest that does not say.
inline Index count_rows(const Path& directory, const FeedManifest& manifest,
                        const std::string& name) {
  const auto keys_in = [&](const PartSet& set, const char* end) {
    return sorted_keys(directory, manifest.feed, set, name + end);
  };
  std::vector<std::uint64_t> keys = keys_in(manifest.whole, suffix::keys);
  std::vector<std::uint64_t> kept;
  const std::span<const PartSet> later = *manifest.changes_after(manifest.whole.id);
  for (const PartSet& set : later) {
    kept.clear();
    std::ranges::set_difference(keys, keys_in(set, suffix::dropped_keys), std::back_inserter(kept));
    keys.clear();
    std::ranges::set_union(kept, keys_in(set, suffix::keys), std::back_inserter(keys));
  }
  return std::ssize(keys);
}

/// Refuses `next` if servers would lose an entry of the feed's last version, or most of a table.
inline void require_same_model(const Path& directory, const FeedManifest& found,
                               const Manifest& next) {
  const StoredModel stored{directory, found.entries, "make the Publisher with {.replace = true}"};
  stored.require_entries_in(next);
  for (const auto& named : found.entries.tables) {
    const std::string& name = named.first;
    std::optional<Index> rows = named.second.rows;
    if (!rows && !is_readable([&] { rows = count_rows(directory, found, name); })) continue;
    if (const Index own = *next.tables.at(name).rows; own < *rows - own) {
      stored.refuse(name, "has ", *rows, " rows in version ", found.last().version,
                    ", but would have only ", own);
    }
  }
}

}  // namespace rankops::detail
