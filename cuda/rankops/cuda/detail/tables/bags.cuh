// Bags as kernels see them: their checks, and the row, bag and weight of each id.
#pragma once

#include "rankops/cuda/detail/tables/lookup.cuh"
#include "rankops/ops/bag_rules.hpp"

namespace rankops::detail::on_gpu {

/// Whatever the offsets and features hold, no member reads outside a tensor.
struct Bags {
  Indices ids;
  Indices offsets;  // none if each id is a bag
  Indices features;
  BagRules rules;
  Numbers rows;                           // of each id; `rules.ids.rows` stands for none
  unsigned long long* padding = nullptr;  // how much each bag has, if a mean must know

  bool fits(Form auto form) const { return offsets.fits(form) && !rows.wide; }

  __host__ __device__ bool each_id_is_a_bag() const { return offsets.size() == 0; }

  template <Form F = AnyLayout>
  __device__ Index start(Index bag, F form = {}) const {
    if (each_id_is_a_bag()) return bag;
    return lesser(greater(offsets.exact(bag, form).bits, 0), rules.id_count);
  }

  /// −1 if the id lies in no bag.
  template <Form F = AnyLayout>
  __device__ Index bag_of(Index position, F form = {}) const {
    if (each_id_is_a_bag()) return position;
    const auto has_begun = [&](Index bag) { return start(bag, form) <= position; };
    const Index bag = partition_point(rules.bags + 1, has_begun) - 1;
    return bag < rules.bags ? bag : -1;
  }

  __device__ Feature feature(Index number) const {
    return {features.exact(2 * number).bits, features.exact(2 * number + 1).bits};
  }

  /// The number of an id's feature, or −1 if it lies in no bag.
  __device__ Index feature_at(Index position) const {
    const Index count = features.size() / 2;
    const auto has_begun = [&](Index at) { return start(at * rules.bags_per_feature) <= position; };
    const Index number = partition_point(count + 1, has_begun) - 1;
    return number < count ? number : -1;
  }

  /// An id's row of the shard, or −1.
  __device__ Index row(Index position) const {
    const Index row = rows(position);
    return row < rules.ids.rows ? row : -1;
  }

  /// What a bag's sum is divided by.
  template <Form F = AnyLayout>
  __device__ Index divisor(Index bag, F form = {}) const {
    if (!rules.mean) return 1;
    const auto skipped = static_cast<Index>(padding != nullptr ? padding[bag] : 0);
    return greater(start(bag + 1, form) - start(bag, form) - skipped, 1);
  }
};

struct BadBagOffset {
  Index at;
  Index previous;
  IndexValue offset;
  Index ids;

  [[noreturn]] void refuse(const char* op) const { refuse_offset(op, at, previous, offset, ids); }
};

struct BadFeature {
  Index number;
  IndexValue first;
  IndexValue count;

  [[noreturn]] void refuse(const char* op) const { refuse_feature(op, number, first, count); }
};

struct BadFeatureId {
  BadId id;
  Index number;
  Feature feature;

  [[noreturn]] void refuse(const char* op) const {
    refuse_feature_id(op, id.id, id.position, number, feature, id.vocab_size);
  }
};

/// Checks the offset, feature and id with one number, lists the id's row, and counts the padding.
/// The sinks stand in the order in which the CPU checks.
struct BagCheck {
  Bags bags;
  FaultSink<BadId> bad_ids;
  FaultSink<BadBagOffset> bad_offsets;
  FaultSink<BadFeature> bad_features;
  FaultSink<BadFeatureId> bad_feature_ids;

  Index size() const {
    return greater(greater(bags.offsets.size(), bags.features.size() / 2), bags.rules.id_count);
  }

  __device__ void operator()(Index at) const {
    if (at < bags.offsets.size()) check_offset(at);
    if (at < bags.features.size() / 2 && bags.feature(at).is_bad()) {
      bad_features.report(at, {at, bags.features.exact(2 * at), bags.features.exact(2 * at + 1)});
    }
    if (at < bags.rules.id_count) check_id(at);
  }

  __device__ void check_offset(Index at) const {
    const Index previous = at > 0 ? bags.offsets.exact(at - 1).bits : 0;
    const IndexValue offset = bags.offsets.exact(at);
    if (!bags.rules.offsets().refuses(at, previous, offset.bits)) return;
    bad_offsets.report(at, {at, previous, offset, bags.rules.id_count});
  }

  __device__ void check_id(Index position) const {
    const BagRules& rules = bags.rules;
    const BadId id{bags.ids.exact(position), position, rules.ids.vocab_size};
    if (bags.padding != nullptr && rules.is_padding(id.id.bits)) {
      if (const Index bag = bags.bag_of(position); bag >= 0) atomicAdd(&bags.padding[bag], 1ULL);
    }
    ResolvedId resolved;
    if (!rules.has_features()) {
      resolved = rules.resolve(id.id.bits);
      if (resolved.is_bad) bad_ids.report(position, id);
    } else if (const Index number = bags.feature_at(position); number >= 0) {
      resolved = rules.resolve(id.id.bits, bags.feature(number));
      if (resolved.is_bad) bad_feature_ids.report(position, {id, number, bags.feature(number)});
    }
    bags.rows.set(position, resolved.row < 0 ? rules.ids.rows : resolved.row);
  }
};

template <class Args>
Bags checked_bags(Call& call, const Args& args, const BagRules& rules) {
  const bool wide = greater(rules.id_count, rules.ids.rows) > INT32_MAX;
  Bags bags{Indices(args.ids), Indices(args.offsets), Indices(args.features), rules,
            Numbers::in_scratch(call, rules.id_count, wide)};
  if (rules.mean && rules.has_padding) bags.padding = call.zeros<unsigned long long>(rules.bags);
  check_all(call, BagCheck{bags, call.fault_sink<BadId>(), call.fault_sink<BadBagOffset>(),
                           call.fault_sink<BadFeature>(), call.fault_sink<BadFeatureId>()});
  return bags;
}

/// Resolves the ids of bags. An id's term is its bag's gradient. If that needs a scale, each id has
/// a term of its own, which is listed on the way.
template <class U>
struct BagEntries {
  Bags bags;
  Strand<const U> weights;
  Index* sources;
  SumType<U>* scales;

  __device__ Entry operator()(Index position) const {
    const Index bag = bags.bag_of(position);
    if (bag < 0) return {-1, 0};
    const Index row = bags.row(position);
    if (scales == nullptr) return {row, bag};
    sources[position] = bag;
    scales[position] = weight_at(weights, position) / static_cast<SumType<U>>(bags.divisor(bag));
    return {row, position};
  }
};

/// Sends the gradient that bags give their table to a sink.
template <class Args, class Sink>
void sum_bag_gradient(Call& call, const Bags& bags, const Args& args, const Sink& sink) {
  using U = std::remove_const_t<Stored<typename decltype(args.grad_output)::element_type>>;
  const Index count = bags.rules.id_count;
  const Index listed = bags.rules.mean || args.weights.present() ? count : 0;
  const BagEntries<U> entries{bags, strand_of(args.weights), call.scratch<Index>(listed),
                              call.scratch<SumType<U>>(listed)};
  sum_groups(call, group_rows(call, entries, count, bags.rules.ids.rows, bags.rules.bags),
             Terms<U>{rows_of(args.grad_output), entries.sources, entries.scales, entries.weights},
             sink);
}

}  // namespace rankops::detail::on_gpu
