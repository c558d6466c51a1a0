// Knows at all times which record has been idle longest, for little more than a byte a record.
//
// It is a tournament tree. A leaf holds the oldest of 16 neighbouring records, and a node above it
// the oldest of 8 children. Using a record costs nothing more unless it was its leaf's oldest.
#pragma once

#include <array>

#include "rankops/cpu/detail/store/records.hpp"

namespace rankops::detail {

/// The smaller of two ages has been idle longer, or as long and has the smaller key.
struct [[gnu::packed]] Age {
  Index last_use = max_index;  // which stands for no record
  std::uint64_t key = 0;
  std::uint32_t record = 0;

  bool operator<(const Age& other) const {
    return last_use != other.last_use ? last_use < other.last_use : key < other.key;
  }
  bool operator==(const Age&) const = default;
};

class Ages {
 public:
  const Age& oldest() const { return oldest_; }

  Index bytes() const {
    Index sum = 0;
    for (const Level& level : levels_) sum += level.families.bytes();
    return sum;
  }

  /// Makes room for the records below `count`. If that fails, the tree is still right.
  void reserve(Index count) {
    Index families = ceil_div(count, leaf_records * fan_out);
    for (std::size_t level = 0; level < levels_.size() || families > 0; ++level) {
      if (level == levels_.size()) {
        Level top;
        top.reserve(1);
        top.family(0)[0] = oldest_;
        levels_.push_back(std::move(top));
      }
      levels_[level].reserve(families);
      families = families > 1 ? ceil_div(families, fan_out) : 0;
    }
  }

  /// Takes in any change to the records [first, end), of which those below `size` exist.
  void update(const RecordMap& records, Index size, Index first, Index end) noexcept {
    for (Index leaf = first / leaf_records; leaf * leaf_records < end; ++leaf) {
      Age age;
      for (Index at = leaf * leaf_records; at < lesser((leaf + 1) * leaf_records, size); ++at) {
        const RecordHead& head = records.head(at);
        const Age its{head.last_use, head.key, static_cast<std::uint32_t>(at)};
        if (its < age) age = its;
      }
      raise(leaf, age);
    }
  }

  /// Takes in that a record has become younger.
  void note_use(const RecordMap& records, Index size, Index record) noexcept {
    const Index leaf = record / leaf_records;
    if (levels_[0].family(leaf / fan_out)[to_size(leaf % fan_out)].record != record) return;
    update(records, size, record, record + 1);
  }

 private:
  static constexpr Index leaf_records = 16;
  static constexpr Index fan_out = 8;

  /// The children of one node.
  using Family = std::array<Age, fan_out>;

  struct Level {
    Family& family(Index at) const { return *reinterpret_cast<Family*>(families.map()[at]); }

    void reserve(Index count) {
      families.reserve(count);
      for (; size < count; ++size) new (families.map()[size]) Family;
    }

    Records families{sizeof(Family)};
    Index size = 0;
  };

  // Sets a leaf, and its ancestors as far as they change.
  void raise(Index node, Age age) noexcept {
    for (const Level& level : levels_) {
      Family& family = level.family(node / fan_out);
      if (std::exchange(family[to_size(node % fan_out)], age) == age) return;
      for (const Age& sibling : family) {
        if (sibling < age) age = sibling;
      }
      node /= fan_out;
    }
    oldest_ = age;
  }

  std::vector<Level> levels_;  // the leaves first; the last has one family
  Age oldest_;
};

}  // namespace rankops::detail
