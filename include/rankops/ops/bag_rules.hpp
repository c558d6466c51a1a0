// What a bag call makes of its offsets, features and ids, for host and device.
#pragma once

#include "rankops/ops/id_rules.hpp"
#include "rankops/ops/offset_rules.hpp"

namespace rankops {

enum class Pooling : std::uint8_t {
  sum,
  mean  ///< counts every id but `padding_id`, so that shards still sum to the whole
};

namespace detail {

/// One row of `features`: its ids 0 .. count − 1 stand for first .. first + count − 1.
struct Feature {
  Index first = 0;
  Index count = 0;

  RANKOPS_HOST_DEVICE constexpr bool is_bad() const {
    return first < 0 || count < 0 || first > max_index - count;
  }
};

struct ResolvedId {
  Index row = -1;  // of the shard; −1 adds nothing, and has no gradient
  bool is_bad = false;
};

/// Ids, offsets and features come to these rules widened to 64 bits, and not saturated.
struct BagRules {
  IdRules ids{};
  Index id_count = 0;
  Index bags = 0;
  Index bags_per_feature = dynamic;  // dynamic without `features`
  Index padding_id = 0;
  bool has_padding = false;
  bool mean = false;
  bool zero_bad_ids = false;
  bool strict = false;

  RANKOPS_HOST_DEVICE constexpr bool has_features() const { return bags_per_feature != dynamic; }

  /// Padding does not count in a mean.
  RANKOPS_HOST_DEVICE constexpr bool is_padding(Index id) const {
    return has_padding && id == padding_id;
  }

  RANKOPS_HOST_DEVICE constexpr OffsetRules offsets() const { return {id_count, bags, strict}; }

  /// Without features. This also holds for an id that lies in no bag.
  RANKOPS_HOST_DEVICE constexpr ResolvedId resolve(Index id) const {
    if (is_padding(id)) return {};
    return {ids.row_of(id), ids.refuses(id)};
  }

  /// With features, for an id of one of this feature's bags. Ids in no bag are ignored.
  RANKOPS_HOST_DEVICE constexpr ResolvedId resolve(Index id, Feature feature) const {
    if (is_padding(id)) return {};
    if (!is_below(id, feature.count)) return {-1, !zero_bad_ids};
    const auto shifted = static_cast<Index>(to_size(feature.first) + to_size(id));
    return {ids.row_of(shifted), ids.refuses(shifted)};
  }
};

/// For a call whose `ids` and `offsets` have passed their shape rules. Without `offsets`, each id
/// is a bag.
template <class Args>
BagRules bag_rules(const char* op, const IdRules& ids, const Args& args, bool strict) {
  BagRules rules{.ids = ids,
                 .id_count = args.ids.size(),
                 .bags = args.offsets.present() ? args.offsets.size() - 1 : args.ids.size(),
                 .padding_id = args.padding_id.value_or(0),
                 .has_padding = args.padding_id.has_value(),
                 .mean = args.pooling == Pooling::mean,
                 .zero_bad_ids = args.bad_ids == BadIds::zero,
                 .strict = strict};
  if (rules.has_padding) require_possible_padding(op, "padding_id", rules.padding_id, args.ids);
  if (!args.features.present()) return rules;
  const Shape& features = args.features.shape();
  require(features.ndim() == 2 && features[1] == 2, op,
          "features must have shape [F, 2], with a first id and a count for each", "features",
          features);
  rules.bags_per_feature = rules.bags / greater(features[0], 1);
  require(rules.bags_per_feature * features[0] == rules.bags, op,
          "the bags must form one equal group for each feature", "bags", rules.bags, "features",
          features[0]);
  return rules;
}

[[noreturn]] inline void refuse_feature(const char* op, Index feature, IndexValue first,
                                        IndexValue count) {
  fail<IndexError>(op, "feature ", feature, " has the first id ", first, " and the count ", count,
                   ", but both must be at least 0, and their sum must fit in 63 bits");
}

/// For an id that is bad in the feature with this `number`.
[[noreturn]] inline void refuse_feature_id(const char* op, IndexValue id, Index position,
                                           Index number, Feature feature, Index vocab_size) {
  if (!is_below(id.bits, feature.count)) {
    fail<IndexError>(op, "ids holds id ", id, " at position ", position,
                     ", but the ids of feature ", number, " must lie in [0, ", feature.count, ')');
  }
  fail<IndexError>(op, "ids holds id ", id, " at position ", position, ", which in feature ",
                   number, " stands for ", feature.first + id.bits,
                   ", but that must lie in [0, vocab_size) = [0, ", vocab_size, ')');
}

}  // namespace detail
}  // namespace rankops
