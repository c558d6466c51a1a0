// The entries of a checkpoint, and the names under which they are stored.
#pragma once

#include <map>
#include <optional>

#include "rankops/checkpoint/detail/borrowed.hpp"
#include "rankops/checkpoint/detail/json.hpp"

namespace rankops::detail {

struct TensorEntry : BorrowedTensor {
  using Locate = std::function<BorrowedTensor(const char* op)>;

  std::optional<int> sharded_axis;
  Locate locate;  // empty unless the tensor's memory may move
};

/// In the order of their names, so that ranks may add them in any.
struct Entries {
  std::map<std::string, TensorEntry, std::less<>> tensors;
  std::map<std::string, TableRef, std::less<>> tables;
};

/// What follows a table's name in the names of its tensors.
namespace suffix {
inline constexpr const char* keys = ".keys";
inline constexpr const char* rows = ".rows";
inline constexpr const char* state = ".state";
inline constexpr const char* idle_steps = ".idle_steps";
inline constexpr const char* steps = ".steps";
inline constexpr const char* seed = ".seed";
inline constexpr const char* all[] = {keys, rows, state, idle_steps, steps, seed};
}  // namespace suffix

inline constexpr const char* metadata_name = "__metadata__";

inline bool is_entry(const Entries& entries, std::string_view name) {
  return entries.tensors.contains(name) || entries.tables.contains(name);
}

/// Whether an entry has this name, or stores a tensor under it.
inline bool is_taken(const Entries& entries, std::string_view name) {
  for (const std::string_view end : suffix::all) {
    if (name.ends_with(end) && entries.tables.contains(name.substr(0, name.size() - end.size()))) {
      return true;
    }
  }
  return is_entry(entries, name);
}

[[noreturn]] inline void refuse_entry(const char* op, std::string_view name,
                                      const std::string& cause) {
  fail<ShapeError>(op, in_quotes(name), ' ', cause);
}

inline constexpr const char* add_op = "Checkpoint::add";

inline void check_name(const Entries& entries, std::string_view name) {
  constexpr std::size_t longest = 65536;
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
  check_tensor(add_op, name, tensor, sharded_axis);
  TensorEntry entry{tensor, {}, std::move(locate)};
  if (sharded_axis) entry.sharded_axis = static_cast<int>(*sharded_axis);
  entries.tensors.emplace(name, std::move(entry));
}

/// The entries with the addresses and shapes that their arrays have now.
inline Entries located(const char* op, Entries entries) {
  for (auto& [name, tensor] : entries.tensors) {
    if (!tensor.locate) continue;
    static_cast<BorrowedTensor&>(tensor) = tensor.locate(op);
    check_tensor(op, name, tensor, tensor.sharded_axis);
  }
  return entries;
}

inline void add_table(Entries& entries, std::string_view name, const TableRef& table) {
  check_name(entries, name);
  for (const char* const end : suffix::all) {
    if (const std::string stored = std::string(name) + end; is_entry(entries, stored)) {
      refuse_entry(add_op, name, "clashes with the entry " + in_quotes(stored));
    }
  }
  entries.tables.emplace(name, table);
}

}  // namespace rankops::detail
