// The rules of bags of keys, in a served table and in a keyed one.
#pragma once

#include "rankops/ops/embedding_bag.hpp"

namespace rankops::detail {

/// The rules that the `offsets` and `weights` of `args` have for keys of this shape. `pooled` is
/// the shape of the tensor `name`, which has a row for each bag.
template <class Args>
BagRules key_bag_rules(const char* op, const Args& args, const Shape& keys, const char* name,
                       const Shape& pooled, Index width, bool strict) {
  const Index count = row_major(keys).size;
  const bool has_offsets = args.offsets.present();
  require(keys.ndim() == 1 || !has_offsets, op, "with offsets, keys must have one axis", "keys",
          keys);
  check_shape(op, "weights", args.weights, keys);
  const Shape offsets = has_offsets ? args.offsets.shape() : Shape{count + 1};
  Shape rows = pooled_shape(op, {0, width}, {count}, offsets, {count});
  const Index bags = rows[0];
  if (keys.ndim() != 1) (rows = keys).push_back(width);
  if (keys.ndim() == 1 ? !holds_bags(pooled, rows) : pooled != rows) {
    fail<ShapeError>(
        op, name, " must have one row of width D for each ",
        has_offsets ? "bag, and offsets need B + 1 entries" : "key, as there are no offsets",
        " (got ", name, ' ', pooled, ", but need ", rows, ')');
  }
  return {.id_count = count, .bags = bags, .mean = args.pooling == Pooling::mean, .strict = strict};
}

/// For a forward pass.
template <class Args>
BagRules check_key_bags(const char* op, const Args& args, Index width, bool strict) {
  check_operands(op, {{Role::input, "keys", args.keys},
                      {Role::optional_input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::output, "output", args.output}});
  BagRules rules =
      key_bag_rules(op, args, args.keys.shape(), "output", args.output.shape(), width, strict);
  rules.padding_id = static_cast<Index>(args.padding_key.value_or(0));
  rules.has_padding = args.padding_key.has_value();
  require_possible_padding(op, "padding_key", rules.padding_id, args.keys);
  return rules;
}

}  // namespace rankops::detail
