// The first stage of every table call: checks ids, offsets and features, and says which row of the
// shard each id stands for.
#pragma once

#include "rankops/cpu/detail/tables/segments.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"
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
  const Index* offsets = nullptr;
  Index count = 0;
  const Sum* weights = nullptr;
  bool mean = false;
  const Index* lengths = nullptr;  // without padding; only for a mean that has some

  /// What a mean divides by.
  Sum divisor(Index bag) const {
    return static_cast<Sum>(
        greater(lengths != nullptr ? lengths[bag] : offsets[bag + 1] - offsets[bag], 1));
  }

  /// Calls visit(bag, its positions) for each bag, in parallel.
  template <std::invocable<Index, Range> Visit>
  void for_each(Workspace& work, const Visit& visit) const {
    Segments(work, offsets, count, 0).for_each([&](Range bags, int /*worker*/) {
      for (Index bag = bags.begin; bag < bags.end; ++bag) {
        visit(bag, Range{offsets[bag], offsets[bag + 1]});
      }
    });
  }
};

/// The elements as their 64 bits: a large unsigned one is negative, where it would be saturated.
inline IndexView<Host> as_bits(const IndexView<Host>& view) {
  if (!is_uint64(index_type(view))) return view;
  return {static_cast<const Index*>(view.data()), view.shape(), layout_of(view).strides};
}

inline const Index* read_bits(Workspace& work, const IndexView<Host>& view) {
  return read_indices(work, as_bits(view));
}

/// The offsets 0, 1, ..., bags.
inline const Index* one_id_each(Workspace& work, Index bags) {
  if (bags <= index_block) return counting.values;
  Index* const offsets = work.take<Index>(bags + 1);
  in_blocks(bags + 1, [offsets](Index at) { offsets[at] = at; });
  return offsets;
}

inline const Index* checked_offsets(Workspace& work, const char* op, const IndexView<Host>& view,
                                    const BagRules& rules, const OffsetWords& words = {}) {
  if (!view.present()) return one_id_each(work, rules.bags);
  const Index* const offsets = read_bits(work, view);
  bool suspect = false;
  run_kernel(AnyBadStep{rules.bags, offsets, rules.id_count, false, &suspect});
  suspect = suspect || rules.refuses_offset(0, 0, offsets[0]) ||
            rules.refuses_offset(rules.bags, 0, offsets[rules.bags]);
  for (Index at = 0, previous = 0; suspect && at <= rules.bags; previous = offsets[at++]) {
    if (rules.refuses_offset(at, previous, offsets[at])) {
      refuse_bag_offset(op, at, previous, value_at(view, at), rules.id_count, words);
    }
  }
  return offsets;
}

/// Throws what pooling would throw for these offsets, for a caller that must know that before it
/// changes anything.
inline void check_offsets(Cpu& cpu, const char* op, const IndexView<Host>& offsets, Index ids) {
  Workspace work(cpu);
  checked_offsets(work, op, offsets,
                  {.id_count = ids, .bags = offsets.size() - 1, .strict = cpu.strict()});
}

/// Sets rows[at] to resolve(ids[at]).row at these positions, and returns the first that is bad, or
/// their end.
template <std::invocable<Index> Resolve>
Index write_rows(const Index* ids, Range positions, Index* rows, const Resolve resolve) {
  for (Index at = positions.begin; at < positions.end; ++at) {
    const ResolvedId id = resolve(ids[at]);
    if (id.is_bad) [[unlikely]] {
      return at;
    }
    rows[at] = id.row;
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
  const Index bad = first_in_parts(work, {0, rules.id_count}, [&](Range part) {
    return write_rows(ids, part, rows, [rules](Index id) { return rules.resolve(id); });
  });
  if (bad < rules.id_count) refuse_id(op, value_at(view, bad), bad, rules.ids.vocab_size);
  return rows;
}

/// The row of every id that lies in a bag, for a call that has features.
inline const Index* feature_rows(Workspace& work, const char* op, const IndexView<Host>& view,
                                 const Index* ids, const Index* offsets,
                                 const IndexView<Host>& features, const BagRules& rules) {
  const Index count = features.shape()[0];
  const auto feature = [pairs = read_bits(work, features)](Index number) {
    return Feature{pairs[2 * number], pairs[2 * number + 1]};
  };
  for (Index number = 0; number < count; ++number) {
    if (!feature(number).is_bad()) continue;
    refuse_feature(op, number, value_at(features, 2 * number), value_at(features, 2 * number + 1));
  }
  const auto end_of = [&](Index number) { return offsets[(number + 1) * rules.bags_per_feature]; };
  const auto number_at = [&](Index position) {
    return first_where(count, [&](Index number) { return end_of(number) > position; });
  };
  Index* const rows = work.take<Index>(rules.id_count);
  const Range used{offsets[0], offsets[rules.bags]};
  const Index bad = first_in_parts(work, used, [&](Range part) {
    for (Index number = number_at(part.begin); part.size() > 0; ++number) {
      const Range own{part.begin, lesser(end_of(number), part.end)};
      part.begin = write_rows(ids, own, rows, [rules, its = feature(number)](Index id) {
        return rules.resolve(id, its);
      });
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

template <class Sum, class Args>
Bags<Sum> resolve_bags(Workspace& work, const char* op, const Args& args, const BagRules& rules) {
  Bags<Sum> bags{.ids = {.count = rules.id_count, .rules = {.rows = rules.ids.rows}},
                 .count = rules.bags,
                 .mean = rules.mean};
  const bool plain = !rules.has_features() && !rules.has_padding;
  const Index* const ids = plain ? nullptr : read_bits(work, args.ids);
  if (plain) {
    bags.ids = resolve_ids(work, op, args.ids, rules.ids);
  } else if (!rules.has_features()) {
    bags.ids.values = padded_rows(work, op, args.ids, ids, rules);
  }
  bags.offsets = checked_offsets(work, op, args.offsets, rules);
  bags.ids.used = {bags.offsets[0], bags.offsets[bags.count]};
  if (rules.has_features()) {
    bags.ids.values = feature_rows(work, op, args.ids, ids, bags.offsets, args.features, rules);
  }
  if (rules.mean && rules.has_padding) {
    Index* const lengths = work.take<Index>(bags.count);
    bags.for_each(work, [&](Index bag, Range own) {
      Index length = 0;
      for (Index at = own.begin; at < own.end; ++at) length += rules.is_padding(ids[at]) ? 0 : 1;
      lengths[bag] = length;
    });
    bags.lengths = lengths;
  }
  bags.weights = staged_input<Sum>(work, args.weights, Need::row_major).data();
  return bags;
}

}  // namespace rankops::detail
