// The seeded inputs and the outputs of each row, shared by rankops and its peers.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "rankops/core/aligned_vector.hpp"
#include "rankops/core/index.hpp"
#include "rankops/ops/activation.hpp"

namespace rankops::bench {

/// Aligned as PyTorch aligns its own tensors.
template <class T>
using Buffer = AlignedVector<T>;

template <class T>
Buffer<T> random_values(Index count) {
  Buffer<T> values(count);
  std::minstd_rand engine(static_cast<unsigned>(count) + 1);
  constexpr Index period = 100'003;  // drawing gigabytes would take longer than the races
  for (Index at = 0; at < count; ++at) {
    values[at] = at < period ? static_cast<T>(static_cast<float>(engine() % 2001) / 1000 - 1)
                             : values[at - period];
  }
  return values;
}

enum class Pass : std::uint8_t { forward, backward };

inline const char* name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

template <class T>
struct FcProblem {
  Index slots;
  Index rows;
  Index inputs;
  Index outputs;
  Activation activation = Activation::none;
  Buffer<T> input = random_values<T>(slots * rows * inputs);
  Buffer<T> weight = random_values<T>(slots * inputs * outputs);
  Buffer<T> bias = random_values<T>(slots * outputs);
  Buffer<T> output = random_values<T>(slots * rows * outputs);  ///< grad_output in backward
  Buffer<T> grad_input = input;
  Buffer<T> grad_weight = weight;
  Buffer<T> grad_bias = bias;
  /// The forward pass's output in backward. About half of it is above 0.
  Buffer<T> activated =
      random_values<T>(activation == Activation::none ? 0 : std::ssize(output) + 1);
};

template <class T>
struct AttentionProblem {
  Index rows;
  Index inputs;
  Index outputs;
  Index max_rank;
  Buffer<std::int32_t> rank_offset = Buffer<std::int32_t>(rows * (2 * max_rank + 1));
  Buffer<T> input = random_values<T>(rows * inputs);
  Buffer<T> param = random_values<T>(max_rank * max_rank * inputs * outputs);
  Buffer<T> output = random_values<T>(rows * outputs);  ///< grad_output in backward
  Buffer<T> grad_input = input;
  Buffer<T> grad_param = param;
};

enum class Spread : std::uint8_t { zipf, uniform, equal };

/// Zipf has the exponent 1.05, and its popular ids lie all over the table.
inline Buffer<Index> draw_ids(Index count, Index vocab_size, Spread spread) {
  std::mt19937_64 engine(1);
  std::vector<double> weights(spread == Spread::equal ? 1 : vocab_size, 1);
  for (Index id = 0; spread == Spread::zipf && id < vocab_size; ++id) {
    weights[id] = std::pow(id + 1, -1.05);
  }
  std::discrete_distribution<Index> popularity(weights.begin(), weights.end());
  std::vector<Index> place(vocab_size);
  std::iota(place.begin(), place.end(), 0);
  std::ranges::shuffle(place, engine);
  Buffer<Index> ids(count);
  for (Index& id : ids) id = place[popularity(engine)];
  return ids;
}

/// Many rows use the same ids, which take longer to draw than to race.
inline const Buffer<Index>& random_ids(Index count, Index vocab_size, Spread spread) {
  static std::map<std::tuple<Index, Index, Spread>, Buffer<Index>> drawn;
  const auto [entry, is_new] = drawn.try_emplace({count, vocab_size, spread});
  if (is_new) entry->second = draw_ids(count, vocab_size, spread);
  return entry->second;
}

/// Bags of 1 to 40 ids.
inline Buffer<Index> random_bags(Index ids) {
  std::mt19937_64 engine(2);
  Buffer<Index> offsets{0};
  while (offsets.back() < ids) {
    offsets.push_back(std::min(ids, offsets.back() + 1 + static_cast<Index>(engine() % 40)));
  }
  return offsets;
}

struct TableSize {
  Index vocab_size;
  Index width;
  Index count;
  Spread spread;
};

struct TableProblem : TableSize {
  static constexpr Index batches = 16;

  /// Calls that read the table take the batches in turn, so that only popular rows stay in cache.
  const Index* next_ids() { return &all_ids[turn[0]++ % batches * count]; }

  const Buffer<Index>& all_ids = random_ids(batches * count, vocab_size, spread);
  Buffer<Index> ids{all_ids.begin(), all_ids.begin() + count};
  Buffer<Index> turn{0};  ///< an output of the race, so that the compared calls get one batch
  Buffer<Index> offsets = random_bags(count);
  Index bags = std::ssize(offsets) - 1;
  Buffer<float> table = random_values<float>(vocab_size * width);  ///< grad_table in backward
  Buffer<float> output = random_values<float>(count * width);      ///< grad_output in backward
  Buffer<float> pooled = random_values<float>(bags * width);       ///< likewise, for bags
  Buffer<Index> rows = Buffer<Index>(count, -1);
  Buffer<float> grad_rows = output;
};

/// A small but whole model, which scores a page: bags, a layer for each slot, a layer over all
/// slots, attention within the page, and the score.
struct PageProblem {
  static constexpr Index items = 10;
  static constexpr Index slots = 26;  ///< each item has a bag for each
  static constexpr Index slot_outputs = 16;
  static constexpr Index hidden = 64;
  static constexpr Index attended = 16;

  /// Every page has the same bags, with ids of its own.
  const Index* ids_of(Index page) const {
    const Index count = offsets.back();
    return &requests.all_ids[page % (std::ssize(requests.all_ids) / count) * count];
  }

  TableProblem requests{{2'000'000, 64, 100'000, Spread::zipf}};
  Buffer<Index> offsets{requests.offsets.begin(), requests.offsets.begin() + slots* items + 1};
  Buffer<float> slot_weight = random_values<float>(slots * requests.width * slot_outputs);
  Buffer<float> hidden_weight = random_values<float>(slots * slot_outputs * hidden);
  Buffer<float> rank_param = random_values<float>(items * items * hidden * attended);
  Buffer<float> score_weight = random_values<float>(attended);
};

/// Finds the rows of a million keys among `known`. Calls take several batches in turn.
struct FindProblem {
  static constexpr Index sought = 1'000'000;
  static constexpr Index in_turn = 8;

  FindProblem(Index count, std::uint64_t (*key_of_row)(Index)) : known(count), key_at(key_of_row) {
    std::mt19937_64 engine(1);
    for (std::uint64_t& key : keys) key = key_at(static_cast<Index>(engine() % known));
  }

  const std::uint64_t* batch(Index turn) const { return &keys[turn % in_turn * sought]; }

  Index known;
  std::uint64_t (*key_at)(Index row);
  Buffer<std::uint64_t> keys = Buffer<std::uint64_t>(in_turn * sought);
  Buffer<Index> rows = Buffer<Index>(sought);
};

inline constexpr double learning_rate = 0.01;

}  // namespace rankops::bench
