// Knows at all times which record has been idle longest, for little more than a byte a record.
//
// It is a tournament tree. A leaf holds the oldest of 16 neighbouring records, and a node above it
// the oldest of 8 children. Using a record costs nothing more unless it was its leaf's oldest.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/store/records.hpp"

namespace rankops::detail {

/// Of two keys that have been idle equally long, the one with the smaller result goes first. Keys
/// often have their feature in the high bits, so their own order would drop one feature whole. It
/// differs from the hash that picks a key's rank, or the keys that stay would crowd on a few ranks.
constexpr std::uint64_t tie_breaker(std::uint64_t key) { return mixed_bits(key ^ 0xA6E5U); }

struct [[gnu::packed]] Age {
  bool operator==(const Age&) const = default;

  Index last_use = max_index;  // which stands for no record
  std::uint64_t tie_breaker = 0;
  std::uint32_t record = 0;
};

/// Of the ages at(0) to at(count − 1), the one that has been idle longest, and of those the one
/// with the smallest `tie_breaker`. Which that is cannot be predicted, so it is found without a
/// branch.
template <std::invocable<Index> At>
Index oldest_of(Index count, const At& at) {
  __extension__ using Rank = unsigned __int128;
  const auto rank_of = [&](Index place) {
    const Age& age = at(place);
    return Rank{to_size(age.last_use)} << 64U | age.tie_breaker;
  };
  Index oldest = 0;
  Rank least = rank_of(0);
  for (Index place = 1; place < count; ++place) {
    const Rank rank = rank_of(place);
    oldest += (place - oldest) & -Index{rank < least};
    least = std::min(least, rank);
  }
  return oldest;
}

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
      const Index start = leaf * leaf_records;
      const Index count = lesser(leaf_records, size - start);
      const RecordHead* heads[leaf_records];
      for (Index at = 0; at < count; ++at)
        __builtin_prefetch(heads[at] = &records.head(start + at));
      const auto age = [&](Index at) { return age_of(*heads[at], start + at); };
      raise(leaf, count > 0 ? age(oldest_of(count, age)) : Age());
    }
  }

  /// Takes in a record that has taken the place of none, or of one that was younger.
  void note_older(const RecordMap& records, Index record) noexcept {
    const Age both[] = {leaf_of(record), age_of(records.head(record), record)};
    if (oldest_of(2, [&](Index at) { return both[at]; }) == 1)
      raise(record / leaf_records, both[1]);
  }

  /// Takes in that a record has become younger.
  void note_use(const RecordMap& records, Index size, Index record) noexcept {
    if (leaf_of(record).record == record) update(records, size, record, record + 1);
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

  static Age age_of(const RecordHead& head, Index record) {
    return {head.last_use, tie_breaker(head.key), static_cast<std::uint32_t>(record)};
  }

  const Age& leaf_of(Index record) const {
    const Index leaf = record / leaf_records;
    return levels_[0].family(leaf / fan_out)[to_size(leaf % fan_out)];
  }

  // Sets a leaf, and its ancestors as far as they change.
  void raise(Index node, Age age) noexcept {
    for (const Level& level : levels_) {
      Family& family = level.family(node / fan_out);
      if (std::exchange(family[to_size(node % fan_out)], age) == age) return;
      const auto child = [&](Index at) -> const Age& { return family[to_size(at)]; };
      age = child(oldest_of(fan_out, child));
      node /= fan_out;
    }
    oldest_ = age;
  }

  std::vector<Level> levels_;  // the leaves first; the last has one family
  Age oldest_;
};

}  // namespace rankops::detail
