// The manifest of a feed: a checkpoint's, whose parts form several sets. docs/feed-format.md
// defines it.
#pragma once

#include <chrono>

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"
#include "rankops/feed/detail/compiled_once.hpp"

namespace rankops::detail {

inline constexpr Format feed_format{"rankops-feed", "feed", 1};

/// One part from each rank, with all of a version or with its changes.
struct PartSet {
  bool is_whole() const { return follows.empty(); }

  Index bytes() const {
    Index sum = 0;
    for (const Manifest::Part& part : parts) sum += lesser(part.bytes, max_index / 2 - sum);
    return sum;
  }

  std::string label(const std::string& feed, Index part, Index count) const {
    return part_label(part, count) + (is_whole() ? " of " : " of the changes in ") + "version " +
           std::to_string(version) + " of feed " + feed;
  }

  Index version = 0;
  std::string id{};       // of the version; random, as a restore gives numbers out again
  std::string follows{};  // the id of the version that these are changes to
  std::vector<Manifest::Part> parts{};
};

/// Where a version stands among all that a feed has had. Numbers cannot tell, because they go back
/// when the directory is restored from a backup. The first release wrote none of this.
struct Lineage {
  static constexpr std::size_t most_publishers = 256;

  bool has(const std::string& publisher) const {
    return std::ranges::find(publishers, publisher) != publishers.end();
  }

  /// That of the next version, if this publisher writes it now.
  Lineage continued_by(const std::string& publisher) const {
    using namespace std::chrono;
    const Index now = duration_cast<nanoseconds>(system_clock::now().time_since_epoch()).count();
    Lineage next{publishers, greater(now, lesser(published, max_index - 1) + 1)};
    if (publishers.empty() || publishers.back() != publisher) next.publishers.push_back(publisher);
    if (next.publishers.size() > most_publishers) next.publishers.erase(next.publishers.begin());
    return next;
  }

  std::vector<std::string> publishers{};  // the ids of the last few, ending with its own
  Index published = 0;  // in nanoseconds since 1970, and above that of the version before
};

struct FeedManifest {
  const PartSet& last() const { return changes.empty() ? whole : changes.back(); }

  /// The changes that lead from the version with this id to the last, if they are all here.
  std::optional<std::span<const PartSet>> changes_after(const std::string& id) const {
    const auto first = std::ranges::find(changes, id, &PartSet::follows);
    if (first == changes.end() && id != last().id) return std::nullopt;
    return std::span(first, changes.end());
  }

  /// The parts of all sets, in the file's order.
  std::vector<Manifest::Part> all_parts() const {
    std::vector<Manifest::Part> all = whole.parts;
    for (const PartSet& set : changes) all.insert(all.end(), set.parts.begin(), set.parts.end());
    return all;
  }

  std::string feed{};
  int bits = 32;
  Manifest entries{};  // of the last version, and without parts
  PartSet whole{};
  std::vector<PartSet> changes{};  // of consecutive versions
  Lineage lineage{};               // of the last version
};

/// A manifest starts with the checksum of all that follows, since no part confirms its versions.
inline std::string seal_of(std::string_view rest) {
  return "{\n  \"xxh3\": \"" + hexadecimal(XXH3_64bits(rest.data(), rest.size())) + "\",";
}

inline bool is_sealed(std::string_view text) {
  const std::size_t seal = seal_of({}).size();
  return text.size() >= seal && text.starts_with(seal_of(text.substr(seal)));
}

inline std::string feed_manifest_text(const Path& path, const FeedManifest& manifest) {
  Manifest flat = manifest.entries;
  flat.parts = manifest.all_parts();
  const auto add_more = [&](Json& json) {
    json["feed"] = manifest.feed;
    json["bits"] = manifest.bits;
    json["published"] = manifest.lineage.published;
    Json& publishers = json["publishers"] = Json::value_t::array;
    for (const std::string& id : manifest.lineage.publishers) publishers.push_back(id);
    Json& sets = json["sets"] = Json::value_t::array;
    const auto describe = [&sets](const PartSet& set) {
      Json& described = sets.emplace_back(Json::value_t::object);
      described["version"] = set.version;
      described["id"] = set.id;
      if (!set.is_whole()) described["follows"] = set.follows;
      described["parts"] = set.parts.size();
    };
    describe(manifest.whole);
    for (const PartSet& set : manifest.changes) describe(set);
  };
  const std::string rest = manifest_text(path, feed_format, flat, add_more).substr(1);
  return seal_of(rest) + rest;
}

inline constexpr std::size_t id_digits = 16;

/// Takes the set's parts from the front of `left`.
inline PartSet set_from(const JsonValue& value, std::span<Manifest::Part>& left) {
  const auto id_in = [&](const char* field) {
    if (value.text(field).size() != id_digits) value.refuse(field, "must have 16 digits");
    return value.text(field);
  };
  PartSet set{value.count("version"), id_in("id"),
              value.json.contains("follows") ? id_in("follows") : ""};
  if (!is_below(set.version - 1, Index{1} << 62U)) value.refuse("version", "must lie in [1, 2^62]");
  const Index count = value.count("parts");
  if (!is_below(count - 1, std::ssize(left)))
    value.refuse("parts", "must be some of those that are listed");
  set.parts.assign(std::make_move_iterator(left.begin()),
                   std::make_move_iterator(left.begin() + count));
  left = left.subspan(to_size(count));
  return set;
}

inline void add_to_lineage(Lineage& lineage, const std::string& member, const JsonValue& value) {
  if (member == "published") {
    if (!JsonValue::is_count(value.json))
      refuse_file(value.file, "its \"published\" must be a whole number in [0, 2^63)");
    value.json.get_to(lineage.published);
    return;
  }
  if (!value.json.is_string() || lineage.publishers.size() == Lineage::most_publishers ||
      value.json.get_to(lineage.publishers.emplace_back()).size() != id_digits) {
    refuse_file(value.file, "its \"publishers\" must be at most 256 ids of 16 digits");
  }
}

inline void require_one_history(const Path& path, const FeedManifest& manifest) {
  const auto is_gap = [](const PartSet& set, const PartSet& next) {
    return next.follows != set.id || next.version != set.version + 1;
  };
  const std::optional after = manifest.changes_after(manifest.whole.id);
  if (manifest.whole.parts.empty() || !manifest.whole.is_whole() || !after ||
      manifest.whole.version + std::ssize(*after) != manifest.last().version ||
      std::ranges::any_of(manifest.changes, &PartSet::is_whole) ||
      std::ranges::adjacent_find(manifest.changes, is_gap) != manifest.changes.end()) {
    refuse_file(path,
                "its \"sets\" must be a whole version, and changes that lead from it to the last");
  }
}

inline void require_known_entries(const Path& path, const FeedManifest& manifest) {
  for (const auto& [name, tensor] : manifest.entries.tensors) {
    if (type_named(tensor.type).bits > 0) continue;
    refuse_file(path, in_quotes(name), " has the unknown type ", in_quotes(tensor.type));
  }
  for (const auto& [name, table] : manifest.entries.tables) {
    if (is_below(table.width - 1, Index{1} << 31U) && (manifest.bits != 4 || table.width % 2 == 0))
      continue;
    refuse_file(path, in_quotes(name), " has the width ", table.width,
                ", which must lie in [1, 2^31], and be even for 4 bits");
  }
}

inline FeedManifest parse_feed_manifest(const Path& path, std::string_view text) {
  if (!is_sealed(text)) {
    require_known_format(path, feed_format, text);
    refuse_file(path, "it is damaged: it does not start with the checksum of its text");
  }
  FeedManifest manifest{.entries = parse_manifest(path, feed_format, text, any_name)};
  std::vector<Manifest::Part> parts = std::exchange(manifest.entries.parts, {});
  std::span left(parts);
  Index bits = 0;
  const auto choose = [](const std::string& member) {
    if (member == "sets" || member == "publishers") return Take::each_inside;
    return member == "feed" || member == "bits" || member == "published" ? Take::whole
                                                                         : Take::nothing;
  };
  JsonMembers::read(path, text, choose, [&](const std::string& member, const JsonValue& value) {
    if (member == "feed" && value.json.is_string()) value.json.get_to(manifest.feed);
    if (member == "bits" && JsonValue::is_count(value.json)) value.json.get_to(bits);
    if (member == "published" || member == "publishers")
      add_to_lineage(manifest.lineage, member, value);
    if (member != "sets") return;
    (manifest.whole.parts.empty() ? manifest.whole : manifest.changes.emplace_back()) =
        set_from(value, left);
  });
  if (manifest.feed.size() != id_digits) refuse_file(path, "its \"feed\" must have 16 digits");
  if (!is_feed_bits(bits)) refuse_file(path, "its \"bits\" must be 8, 4 or 32");
  if (!left.empty()) refuse_file(path, "it lists parts that are in none of its \"sets\"");
  manifest.bits = static_cast<int>(bits);
  require_one_history(path, manifest);
  require_known_entries(path, manifest);
  return manifest;
}

}  // namespace rankops::detail
