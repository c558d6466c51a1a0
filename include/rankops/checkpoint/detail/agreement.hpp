// What the ranks of a save or a load must have in common.
#pragma once

#include "rankops/checkpoint/detail/any_ranks.hpp"
#include "rankops/checkpoint/detail/safetensors.hpp"

namespace rankops::detail {

/// All of a name, on one line.
inline std::string spelled_out(const std::string& name) { return Json(name).dump(); }

/// Requires that all ranks have added the same entries, but for the extents of sharded axes.
inline void require_same_entries(AnyRanks& ranks, const Entries& entries) {
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : entries.tensors) {
    Shape shape = tensor.layout.shape;
    if (tensor.sharded_axis) shape[*tensor.sharded_axis] = dynamic;
    lines.push_back(spelled_out(name) + " as " + described(dtype_name(tensor.type), shape));
  }
  for (const auto& [name, table] : entries.tables) {
    lines.push_back(spelled_out(name) + " as a table of " +
                    described(dtype_name(table->type().element), {table->options().width}) +
                    " for " + std::string(table->type().optimizer));
  }
  ranks.require_same("the entries", lines);
}

/// The whole shapes of the tensors, in their order. Each rank must hold its `shard_of` them.
inline std::vector<Shape> whole_shapes(AnyRanks& ranks, const Entries& entries) {
  std::vector<Index> own;
  for (const auto& [name, tensor] : entries.tensors) {
    if (tensor.sharded_axis) own.push_back(tensor.layout.shape[*tensor.sharded_axis]);
  }
  const std::vector<Index> extents = ranks.gather_values(own);
  std::vector<Shape> shapes;
  std::size_t next = 0;
  for (const auto& [name, tensor] : entries.tensors) {
    Shape& whole = shapes.emplace_back(tensor.layout.shape);
    if (!tensor.sharded_axis) continue;
    Index total = 0;
    for (std::size_t at = next; at < extents.size(); at += own.size()) {
      total += lesser(extents[at], max_index - total);
    }
    if (const Index due = shard_of(total, ranks.size, ranks.rank).size; due != own[next++]) {
      fail<ShapeError>(ranks.op, in_quotes(name), " must be this rank's shard_of axis ",
                       *tensor.sharded_axis, ": of the ", total, " that all ranks hold, rank ",
                       ranks.rank, " should have ", due, " (got shape ", whole, ')');
    }
    whole[*tensor.sharded_axis] = total;
    Index size = 1;  // must fit, or the manifest would not load
    for (const Index extent : whole) size = times(ranks.op, size, greater(extent, 1));
  }
  return shapes;
}

}  // namespace rankops::detail
