// Random bags, and their passes as plain loops.
#pragma once

#include <optional>

#include "support/table_gradient.hpp"

namespace rankops::test {

/// Draws 3 extents and 1 option: V, n and B, and whether there are features.
class RandomBags {
 public:
  explicit RandomBags(Draw& draw)
      : shard(draw, draw.extent(draw.random.pick<Index>({3, 20, 90, 280}))),
        count(draw.extent(draw.random.pick<Index>({2, 6, 12, 15}))),
        pooling(draw.random.coin() ? Pooling::sum : Pooling::mean),
        has_features(draw.option()),
        bounds(draw.random.integers(count + 1, 0, shard.ids.count())),
        given_ids(shard.ids) {
    Random& random = draw.random;
    std::sort(bounds.begin(), bounds.end());
    if (count > 0 && random.coin()) {
      bounds.front() = 0;
      bounds.back() = shard.ids.count();
    }
    if (has_features) split_into_features(random);
    if (random.coin()) pad(random);
  }

  bool is_loose() const {
    return shard.is_loose() || bounds.front() != 0 || bounds.back() != shard.ids.count();
  }

  Shape output_shape(Random& random, Index width) const {
    return count % 3 == 0 && random.coin() ? Shape{3, count / 3, width} : Shape{count, width};
  }

  /// Calls visit(bag, position, row, divisor) for each id that stands for a row of the shard.
  void for_members(const std::function<void(Index, Index, Index, double)>& visit) const {
    for (Index bag = 0; bag < count; ++bag) {
      double length = 0;
      for (Index at = bounds[bag]; at < bounds[bag + 1]; ++at) length += is_padding(at) ? 0 : 1;
      for (Index at = bounds[bag]; at < bounds[bag + 1]; ++at) {
        if (is_padding(at) || outside_feature_.contains(at) || shard.row(at) < 0) continue;
        visit(bag, at, shard.row(at), pooling == Pooling::mean ? length : 1);
      }
    }
  }

  ShardedIds shard;  // its ids are those that `given_ids` stand for
  Index count;
  Pooling pooling;
  bool has_features;
  Integers bounds;
  Integers given_ids;
  Integers features;
  std::optional<Index> padding_id;

 private:
  bool is_padding(Index at) const { return given_ids[at] == padding_id; }

  void split_into_features(Random& random) {
    Index groups = count == 0 ? random.between(0, 2) : random.between(1, count);
    while (count > 0 && count % groups != 0) --groups;
    std::fill(given_ids.begin(), given_ids.end(), 1000);  // stays where it lies in no bag
    for (Index group = 0; group < groups; ++group) {
      const Index first = random.between(0, shard.whole - 1);
      const Index size = random.between(1, shard.whole - first);
      features.insert(features.end(), {first, size});
      const Index spill = shard.bad_ids == BadIds::zero ? 1 : 0;
      for (Index at = bounds[group * count / groups]; at < bounds[(group + 1) * count / groups];
           ++at) {
        given_ids[at] = random.between(-spill, size - 1 + spill);
        shard.ids[at] = first + given_ids[at];
        if (given_ids[at] < 0 || given_ids[at] >= size) outside_feature_.insert(at);
      }
    }
  }

  void pad(Random& random) {
    padding_id = random.pick<Index>({-1, 0, 2, 5000});
    for (Index& id : given_ids) id = random.between(0, 3) == 0 ? *padding_id : id;
  }

  std::set<Index> outside_feature_;
};

/// The same bags in the back end's memory, in any layouts and integer types.
struct BagTensors {
  BagTensors(Random& random, const RandomBags& its_bags)
      : bags(its_bags),
        ids(Indices::any(random, {bags.given_ids.count()}, bags.given_ids, bags.padding_id == -1)),
        offsets(Indices::any(random, {bags.bounds.count()}, bags.bounds)),
        features(Indices::any(random, {bags.features.count() / 2, 2}, bags.features)) {}

  /// `args`, with the fields that all bag calls have.
  template <class Args>
  Args in(Args args) const {
    args.ids = ids.view();
    args.offsets = offsets.view();
    args.pooling = bags.pooling;
    args.start_index = bags.shard.start;
    args.vocab_size = bags.shard.vocab_size;
    args.bad_ids = bags.shard.bad_ids;
    args.features = given(bags.has_features, features.view());
    args.padding_id = bags.padding_id;
    return args;
  }

  const RandomBags& bags;
  Indices ids;
  Indices offsets;
  Indices features;
};

}  // namespace rankops::test
