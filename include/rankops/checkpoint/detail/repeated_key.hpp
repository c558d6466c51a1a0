// Finds a key that occurs twice among more keys than we want to hold in memory.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/runtime/pages.hpp"

namespace rankops::detail {

/// A Bloom filter of 2 bytes a key, which sets four bits of one word for each. When it is full, it
/// wrongly claims to hold about 1 in 200 other keys.
class KeyFilter {
 public:
  explicit KeyFilter(Index keys) : size_(keys / 4 + 1), words_(size_ * bytes_of<std::uint64_t>) {
    std::fill_n(words_.data<std::uint64_t>(), size_, 0);
  }

  void add(std::uint64_t key) { *word_of(key) |= bits_of(key); }
  bool may_hold(std::uint64_t key) const { return (~*word_of(key) & bits_of(key)) == 0; }

  std::uint64_t* word_of(std::uint64_t key) const {
    return words_.data<std::uint64_t>() + hash_below(hash_of(key), size_);
  }

 private:
  // Not the hash that chooses a key's owner, or one rank's keys would crowd into a few words.
  static std::uint64_t hash_of(std::uint64_t key) { return mixed_bits(~key); }

  static std::uint64_t bits_of(std::uint64_t key) {
    const auto bit = [hash = hash_of(key)](unsigned shift) {
      return std::uint64_t{1} << (hash >> shift & 63U);
    };
    return bit(0) | bit(6) | bit(12) | bit(18);
  }

  Index size_;
  Pages words_;
};

using TakeKeys = std::function<void(std::span<const std::uint64_t>)>;

/// Each call of read_keys(take) passes the same `count` keys to `take`, in pieces. A first reading
/// finds the few that may have come before, and a second collects every occurrence of those.
inline std::optional<std::uint64_t> repeated_key(
    Index count, const std::function<void(const TakeKeys&)>& read_keys) {
  constexpr std::size_t ahead = 32;
  std::vector<std::uint64_t> suspects;
  KeyFilter filter(count);
  read_keys([&](std::span<const std::uint64_t> keys) {
    for (std::size_t at = 0; at < keys.size(); ++at) {
      if (at + ahead < keys.size()) __builtin_prefetch(filter.word_of(keys[at + ahead]));
      if (filter.may_hold(keys[at])) suspects.push_back(keys[at]);
      filter.add(keys[at]);
    }
  });
  if (suspects.empty()) return std::nullopt;

  filter = KeyFilter(4 * std::ssize(suspects));
  for (const std::uint64_t key : suspects) filter.add(key);
  suspects.clear();
  read_keys([&](std::span<const std::uint64_t> keys) {
    for (const std::uint64_t key : keys) {
      if (filter.may_hold(key)) suspects.push_back(key);
    }
  });
  std::ranges::sort(suspects);
  const auto twice = std::ranges::adjacent_find(suspects);
  return twice == suspects.end() ? std::nullopt : std::optional(*twice);
}

}  // namespace rankops::detail
