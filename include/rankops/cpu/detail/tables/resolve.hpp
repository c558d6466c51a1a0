// The first stage of every table call: checks ids, offsets and features, and says which row of the
// shard each id stands for.
#pragma once

#include <algorithm>
#include <optional>

#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/cpu/detail/tensors/ragged.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/bag_rules.hpp"

namespace rankops::detail {

/// The id at each position in `used` stands for the row rules.row_of(values[position]), or for
/// none. Plain ids are thus resolved where they lie, with no copy.
struct ResolvedIds {
  const Index* values = nullptr;
  Index count = 0;
  Range used{};
  IdRules rules{};
};

inline ResolvedIds resolve_ids(Workspace& work, const char* op, const IndexView<Host>& ids,
                               const IdRules& rules) {
  return {checked_ids(work, op, ids, rules), ids.size(), {0, ids.size()}, rules};
}

/// A bag call's ids, offsets and weights, checked and adjacent.
template <class Sum>
struct Bags {
  ResolvedIds ids{};
  Ragged runs{};  // of each bag's ids
  const Sum* weights = nullptr;
  bool mean = false;
  std::optional<Index> padding{};  // stands for it among the ids, and does not count in a mean

  /// How many of the ids at these positions are no padding.
  Index length(const Index* values, Range own) const {
    return own.size() - (padding ? std::count(values + own.begin, values + own.end, *padding) : 0);
  }

  /// What a mean divides by.
  Sum divisor(Index bag) const {
    return static_cast<Sum>(greater(length(ids.values, runs[bag]), 1));
  }

  /// Calls visit(bag, its positions) for each bag, in parallel.
  template <std::invocable<Index, Range> Visit>
  void for_each(Workspace& work, const Visit& visit) const {
    for_runs_of_rows(work, runs, /*row_bytes=*/0, /*write_cost=*/1,
                     [&](Range bags, int /*worker*/) {
                       for (Index bag = bags.begin; bag < bags.end; ++bag) visit(bag, runs[bag]);
                     });
  }
};

/// What padding is resolved to. It differs from the −1 of other shards' ids, which count in a mean.
inline constexpr Index padding_row = -2;

/// Sets rows[at] to the row of ids[at] at these positions, and returns the first that is bad, or
/// their end. It takes one `Feature` or none.
template <std::same_as<Feature>... Its>
Index write_rows(const Index* ids, Range positions, Index* rows, const BagRules rules,
                 const Its... feature) {
  for (Index at = positions.begin; at < positions.end; ++at) {
    const ResolvedId id = rules.resolve(ids[at], feature...);
    if (id.is_bad) [[unlikely]] {
      return at;
    }
    rows[at] = rules.is_padding(ids[at]) ? padding_row : id.row;
  }
  return positions.end;
}

/// The least of what first_bad(range) finds in the parts of `positions`, or their end.
template <std::invocable<Range> FirstBad>
Index first_in_parts(Workspace& work, Range positions, const FirstBad& first_bad) {
  const bool any =
      any_range(work, positions.size(), static_cast<Cycles>(positions.size()), [&](Range part) {
        const Range own{positions.begin + part.begin, positions.begin + part.end};
        return first_bad(own) < own.end;
      });
  return any ? first_bad(positions) : positions.end;
}

/// The row of every id, for a call that has padding and no features.
inline const Index* padded_rows(Workspace& work, const char* op, const IndexView<Host>& view,
                                const Index* ids, const BagRules& rules) {
  Index* const rows = work.take<Index>(rules.id_count);
  const Index bad = first_in_parts(work, {0, rules.id_count},
                                   [&](Range part) { return write_rows(ids, part, rows, rules); });
  if (bad < rules.id_count) refuse_id(op, value_at(view, bad), bad, rules.ids.vocab_size);
  return rows;
}

/// The row of every id that lies in a bag, for a call that has features.
inline const Index* feature_rows(Workspace& work, const char* op, const IndexView<Host>& view,
                                 const Index* ids, Ragged runs, const IndexView<Host>& features,
                                 const BagRules& rules) {
  const Index count = features.shape()[0];
  const auto feature = [pairs = read_bits(work, features)](Index number) {
    return Feature{pairs[2 * number], pairs[2 * number + 1]};
  };
  for (Index number = 0; number < count; ++number) {
    if (!feature(number).is_bad()) continue;
    refuse_feature(op, number, value_at(features, 2 * number), value_at(features, 2 * number + 1));
  }
  const auto end_of = [&](Index number) {
    return runs.start((number + 1) * rules.bags_per_feature);
  };
  const auto number_at = [&](Index position) {
    return first_where(count, [&](Index number) { return end_of(number) > position; });
  };
  Index* const rows = work.take<Index>(rules.id_count);
  const Range used = runs.items_of({0, runs.count});
  const Index bad = first_in_parts(work, used, [&](Range part) {
    for (Index number = number_at(part.begin); part.size() > 0; ++number) {
      const Range own{part.begin, lesser(end_of(number), part.end)};
      part.begin = write_rows(ids, own, rows, rules, feature(number));
      if (part.begin < own.end) break;
    }
    return part.begin;
  });
  if (bad < used.end) {
    refuse_feature_id(op, value_at(view, bad), bad, number_at(bad), feature(number_at(bad)),
                      rules.ids.vocab_size);
  }
  return rows;
}

/// The bags of ids that are not resolved to rows yet.
template <class Sum, class Args>
Bags<Sum> checked_bags(Workspace& work, const char* op, const Args& args, const BagRules& rules,
                       const Index* ids) {
  const Ragged runs = checked_offsets(work, op, args.offsets, rules.offsets());
  return {.ids = {ids, rules.id_count, runs.items_of({0, runs.count}), rules.ids},
          .runs = runs,
          .weights = staged_input<Sum>(work, args.weights, Need::row_major).data(),
          .mean = rules.mean,
          .padding = rules.has_padding ? std::optional(rules.padding_id) : std::nullopt};
}

template <class Sum, class Args>
Bags<Sum> resolve_bags(Workspace& work, const char* op, const Args& args, const BagRules& rules) {
  if (!rules.has_features() && !rules.has_padding) {
    return checked_bags<Sum>(work, op, args, rules, checked_ids(work, op, args.ids, rules.ids));
  }
  const Index* const ids = read_bits(work, args.ids);
  const Index* rows = rules.has_features() ? nullptr : padded_rows(work, op, args.ids, ids, rules);
  Bags<Sum> bags = checked_bags<Sum>(work, op, args, rules, ids);
  if (rules.has_features()) {
    rows = feature_rows(work, op, args.ids, ids, bags.runs, args.features, rules);
  }
  bags.ids.values = rows;
  bags.ids.rules = {.rows = rules.ids.rows};
  if (bags.padding) bags.padding = padding_row;
  return bags;
}

}  // namespace rankops::detail
