// The entries of a checkpoint, and the names under which they are stored.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <span>

#include "rankops/checkpoint/detail/borrowed.hpp"
#include "rankops/checkpoint/detail/compiled_once.hpp"

namespace rankops::detail {

struct TensorEntry : BorrowedTensor {
  using Locate = std::function<BorrowedTensor(const char* op)>;

  std::optional<int> sharded_axis;
  Locate locate;  // empty unless the tensor's memory may move
};

/// What follows a table's name in the names of its tensors.
namespace suffix {
inline constexpr const char* keys = ".keys";
inline constexpr const char* rows = ".rows";
inline constexpr const char* state = ".state";
inline constexpr const char* idle_steps = ".idle_steps";
inline constexpr const char* steps = ".steps";
inline constexpr const char* seed = ".seed";
inline constexpr const char* of_checkpoint[] = {keys, rows, state, idle_steps, steps, seed};
inline constexpr const char* dropped_keys = ".dropped_keys";
inline constexpr const char* of_feed[] = {keys, rows, dropped_keys};

// An entry may have one of these names, so a tag of underscores follows them.
inline constexpr const char* waiting_keys = ".waiting_keys";
inline constexpr const char* waiting_counts = ".waiting_counts";
inline constexpr const char* waiting_idle_steps = ".waiting_idle_steps";
inline constexpr const char* of_waiting_keys[] = {waiting_keys, waiting_counts, waiting_idle_steps};
}  // namespace suffix

inline constexpr const char* metadata_name = "__metadata__";

/// What a list of entries may hold.
struct EntryRules {
  const char* add_op = "Checkpoint::add";
  std::span<const char* const> suffixes = suffix::of_checkpoint;
  bool needs_even_widths = false;
};

/// In the order of their names, so that ranks may add them in any.
struct Entries {
  std::map<std::string, TensorEntry, std::less<>> tensors{};
  std::map<std::string, TableRef, std::less<>> tables{};
  EntryRules rules{};
};

inline bool is_entry(const Entries& entries, std::string_view name) {
  return entries.tensors.contains(name) || entries.tables.contains(name);
}

/// Whether this is the name of a table and then one of the suffixes.
inline bool is_of_a_table(const Entries& entries, std::string_view name,
                          std::span<const char* const> suffixes) {
  return std::ranges::any_of(suffixes, [&](std::string_view end) {
    return name.ends_with(end) && entries.tables.contains(name.substr(0, name.size() - end.size()));
  });
}

/// Whether an entry has this name, or reserves it for a tensor.
inline bool is_taken(const Entries& entries, std::string_view name) {
  return is_entry(entries, name) || is_of_a_table(entries, name, entries.rules.suffixes);
}

/// Whether a load of these entries may need the stored tensor of this name.
inline bool may_need(const Entries& entries, std::string_view name) {
  const std::string_view untagged = name.substr(0, name.find_last_not_of('_') + 1);
  return is_taken(entries, name) || is_of_a_table(entries, untagged, suffix::of_waiting_keys);
}

/// The fewest underscores with which the tensors of waiting keys clash with no entry.
inline std::string waiting_tag_for(const Entries& entries) {
  std::string tag;
  const auto clashes = [&](const auto& table) {
    return std::ranges::any_of(suffix::of_waiting_keys, [&](const char* end) {
      return is_entry(entries, table.first + end + tag);
    });
  };
  while (std::ranges::any_of(entries.tables, clashes)) tag += '_';
  return tag;
}

[[noreturn]] inline void refuse_entry(const char* op, std::string_view name,
                                      const std::string& cause) {
  fail<ShapeError>(op, in_quotes(name), ' ', cause);
}

inline void check_name(const Entries& entries, std::string_view name) {
  constexpr std::size_t longest = 65536;
  const char* const add_op = entries.rules.add_op;
  if (name.size() > longest) refuse_entry(add_op, name, "is longer than 65536 bytes");
  if (!is_utf8(name)) refuse_entry(add_op, name, "is not valid UTF-8");
  if (name == metadata_name) refuse_entry(add_op, name, "clashes with a name of safetensors' own");
  if (is_entry(entries, name)) refuse_entry(add_op, name, "clashes with an entry of that name");
  if (is_taken(entries, name)) refuse_entry(add_op, name, "clashes with a tensor of a keyed table");
}

inline void check_tensor(const char* op, std::string_view name, const BorrowedTensor& tensor,
                         std::optional<Index> sharded_axis) {
  if (!tensor.present) refuse_entry(op, name, "is absent");
  if (tensor.data == nullptr && tensor.layout.size > 0) {
    refuse_entry(op, name, "has elements, but its data is null");
  }
  if (!product_fits(tensor.layout.size, tensor.type.bytes())) {
    refuse_entry(op, name, "has more bytes than fit in 63 bits");
  }
  if (sharded_axis && !is_below(*sharded_axis, tensor.layout.shape.ndim())) {
    fail<ShapeError>(op, "the sharded_axis of ", in_quotes(name),
                     " must lie in [0, ndim) (got sharded_axis ", *sharded_axis, ", shape ",
                     tensor.layout.shape, ')');
  }
}

inline void add_tensor(Entries& entries, std::string_view name, const BorrowedTensor& tensor,
                       std::optional<Index> sharded_axis, TensorEntry::Locate locate = {}) {
  check_name(entries, name);
  check_tensor(entries.rules.add_op, name, tensor, sharded_axis);
  TensorEntry entry{tensor, {}, std::move(locate)};
  if (sharded_axis) entry.sharded_axis = static_cast<int>(*sharded_axis);
  entries.tensors.emplace(name, std::move(entry));
}

inline void check_table(const char* op, const EntryRules& rules, std::string_view name,
                        const TableRef& table) {
  if (const Index width = table->options().width; rules.needs_even_widths && width % 2 != 0) {
    refuse_entry(op, name,
                 "has the width " + std::to_string(width) + ", but 4 bits need an even one");
  }
}

inline void add_table(Entries& entries, std::string_view name, const TableRef& table) {
  check_name(entries, name);
  check_table(entries.rules.add_op, entries.rules, name, table);
  for (const char* const end : entries.rules.suffixes) {
    if (const std::string stored = std::string(name) + end; is_entry(entries, stored)) {
      refuse_entry(entries.rules.add_op, name, "clashes with the entry " + in_quotes(stored));
    }
  }
  entries.tables.emplace(name, table);
}

}  // namespace rankops::detail
