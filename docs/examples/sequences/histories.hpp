// Users' histories: read from a file or made up, and cut into the sequences that the model takes.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <rankops/core/index.hpp>
#include <set>
#include <span>
#include <sstream>
#include <vector>

namespace sequences {

using rankops::Index;
using Item = std::uint64_t;
using History = std::vector<Item>;  // oldest first
using Random = std::mt19937_64;

/// Each line is a user's id, and then the ids of that user's items.
inline std::vector<History> read_histories(const std::filesystem::path& path) {
  std::ifstream file(path);
  std::vector<History> all;
  Index number = 0;
  for (std::string line; std::getline(file, line);) {
    if (++number == 1 && line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
    History ids;
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      const auto [end, error] =
          std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
      if (error == std::errc() && end == word.data() + word.size()) continue;
      std::ranges::replace(word, '\0', '?');
      throw std::runtime_error(
          path.string() + ", line " + std::to_string(number) + ": \"" + word.substr(0, 40) +
          "\" is no id; a line holds whole numbers below 2^64, in ASCII, with spaces between them");
    }
    if (ids.size() > 1) all.emplace_back(ids.begin() + 1, ids.end());
  }
  if (!file.eof()) throw std::runtime_error("cannot read " + path.string());
  return all;
}

/// Each user wanders through one of 20 shelves, mostly from an item to a neighbour, and sometimes
/// changes shelves.
inline std::vector<History> make_up_histories(Random& random) {
  constexpr Item shelf = 50, items = 20 * shelf;
  std::vector<History> all(4000);
  for (History& history : all) {
    history = {random() % items};
    for (auto more = 4 + random() % 8; more > 0; --more) {
      const Item last = history.back();
      history.push_back(random() % 5 == 0
                            ? random() % items
                            : last - last % shelf + (last + 1 + random() % 5) % shelf);
    }
  }
  return all;
}

inline constexpr Index longest_history = 16;

/// Sequences without padding. Each is a history at the positions n to 1, and then its candidates at
/// position 0. The history has no label, so it has the weight 0.
struct Batch {
  void add_history(std::span<const Item> before) {
    for (Index left = std::min(std::ssize(before), longest_history); left > 0; --left)
      add_token(before.end()[-left], left, 0, 0);
    offsets.push_back(tokens());
    candidates.push_back(0);
  }

  void add_candidate(Item item, float label, float weight) {
    add_token(item, 0, label, weight);
    ++offsets.back();
    ++candidates.back();
  }

  Index tokens() const { return std::ssize(keys); }

  std::vector<Item> keys;
  std::vector<Index> positions, offsets{0}, candidates;
  std::vector<float> labels, weights;

 private:
  void add_token(Item item, Index position, float label, float weight) {
    keys.push_back(item);
    positions.push_back(position);
    labels.push_back(label);
    weights.push_back(weight);
  }
};

/// A user's last item is the test. The one before it is kept for validation, and is not trained on
/// either.
class Dataset {
 public:
  /// The item at `at` of the items that a user is trained on.
  struct Example {
    std::span<const Item> trained;
    std::size_t at;
  };

  explicit Dataset(std::vector<History> its_users) : users(std::move(its_users)) {
    std::set<Item> distinct;
    for (const History& user : users) {
      distinct.insert(user.begin(), user.end());
      for (std::size_t at = 1; at + 2 < user.size(); ++at)
        examples.push_back({std::span(user).first(user.size() - 2), at});
    }
    items.assign(distinct.begin(), distinct.end());
    if (examples.empty())
      throw std::runtime_error("no user has four items, so there is nothing to train on");
  }

  Dataset(const Dataset&) = delete;

  /// The candidates are the item and the next two, which count less, and 15 drawn at random.
  void add_example(Batch& batch, const Example& example, Random& random) const {
    batch.add_history(example.trained.first(example.at));
    float weight = 2;
    for (std::size_t at = example.at; at < std::min(example.at + 3, example.trained.size()); ++at) {
      batch.add_candidate(example.trained[at], 1, weight /= 2);
    }
    for (int drawn = 0; drawn < 15; ++drawn)
      batch.add_candidate(items[random() % items.size()], 0, 1);
  }

  /// The candidates are the last item and 99 that the user never had, if there are so many, in any
  /// order.
  void add_test(Batch& batch, const History& user, Random& random) const {
    std::set<Item> taken(user.begin(), user.end());
    History ranked{user.back()};
    while (ranked.size() < 100 && taken.size() < items.size()) {
      if (const Item item = items[random() % items.size()]; taken.insert(item).second)
        ranked.push_back(item);
    }
    std::ranges::shuffle(ranked, random);
    batch.add_history(std::span(user).first(user.size() - 1));
    for (const Item item : ranked) batch.add_candidate(item, item == user.back() ? 1 : 0, 1);
  }

  std::vector<History> users;
  std::vector<Item> items;
  std::vector<Example> examples;
};

}  // namespace sequences
