// A save: each rank writes its part, and rank 0 then makes them the checkpoint.
#pragma once

#include "rankops/checkpoint/detail/agreement.hpp"
#include "rankops/checkpoint/detail/directory.hpp"
#include "rankops/checkpoint/detail/pieces.hpp"

namespace rankops::detail {

inline constexpr const char* save_op = "Checkpoint::save";

/// What one rank writes.
class PartWriter {
 public:
  struct Receipt {
    Index bytes = 0;
    std::uint64_t checksum = 0;
  };

  PartWriter(const Entries& entries, int rank) {
    for (const auto& [name, tensor] : entries.tensors) {
      if (rank == 0 || tensor.sharded_axis) add_tensor(name, tensor);
    }
    for (const auto& [name, table] : entries.tables) add_table(name, table, rank == 0);
    // Wide elements first, so that each is aligned for a reader that maps the file.
    std::sort(tensors_.begin(), tensors_.end(), [](const auto& a, const auto& b) {
      return a.type.bytes() != b.type.bytes() ? a.type.bytes() > b.type.bytes() : a.name < b.name;
    });
  }

  PartWriter(const PartWriter&) = delete;
  PartWriter& operator=(const PartWriter&) = delete;

  /// Returns when the file is on the disk.
  Receipt write(const Path& path, const std::string& label,
                std::optional<Permissions> permissions) {
    const std::string header = safetensors_header(path, tensors_, label);
    File file = File::to_write(path, permissions);
    Receipt receipt;
    receipt.checksum = checksum_of([&](const auto& add_to_checksum) {
      const Append append = [&](const void* bytes, Index count) {
        add_to_checksum(bytes, count);
        file.write(bytes, count);
        receipt.bytes += count;
        if (receipt.bytes % flush_bytes < count) file.start_flushing();
      };
      append(header.data(), std::ssize(header));
      for (const OutgoingTensor& tensor : tensors_) tensor.write(append);
    });
    file.finish();
    return receipt;
  }

 private:
  // Few enough calls to cost nothing, and long runs for the disk.
  static constexpr Index flush_bytes = Index{16} << 20U;

  using Append = OutgoingTensor::Append;
  using Column = KeyedPiece (*)(void* memory);

  void add_tensor(const std::string& name, const BorrowedTensor& tensor) {
    tensors_.push_back(
        {name, tensor.type, tensor.layout.shape,
         [this, &tensor](const Append& append) { stream_out(tensor, buffer_.data(), append); }});
  }

  template <StoredElement T>
  void add_scalar(const std::string& name, T value) {
    tensors_.push_back({name, element_type_of<T>, {}, [value](const Append& append) {
                          append(&value, bytes_of<T>);
                        }});
  }

  void add_column(const std::string& name, ElementType type, const Shape& shape,
                  const KeyedStore& rows, Column column) {
    const Index row_bytes = row_major(shape).strides[0] * type.bytes();
    if (row_bytes > std::ssize(buffer_)) buffer_.resize(to_size(row_bytes));
    const auto write = [this, &rows, column, row_bytes](const Append& append) {
      const Index most = std::ssize(buffer_) / row_bytes;
      for (Index first = 0; first < rows.size(); first += most) {
        const Index count = lesser(most, rows.size() - first);
        rows.export_rows(first, count, column(buffer_.data()));
        append(buffer_.data(), count * row_bytes);
      }
    };
    tensors_.push_back({name, type, shape, write});
  }

  void add_table(const std::string& name, const TableRef& table, bool with_scalars) {
    const KeyedStore& rows = *table;
    const Index count = rows.size();
    add_column(name + suffix::keys, element_type_of<std::uint64_t>, {count}, rows,
               [](void* to) { return KeyedPiece{.keys = static_cast<std::uint64_t*>(to)}; });
    add_column(name + suffix::idle_steps, element_type_of<Index>, {count}, rows,
               [](void* to) { return KeyedPiece{.idle_steps = static_cast<Index*>(to)}; });
    add_column(name + suffix::rows, table->type().element, {count, table->options().width}, rows,
               [](void* to) { return KeyedPiece{.weights = to}; });
    if (rows.format().state > 0) {
      add_column(name + suffix::state, table->type().sum,
                 table->type().state_shape(count, table->options().width), rows,
                 [](void* to) { return KeyedPiece{.state = to}; });
    }
    if (!with_scalars) return;
    add_scalar(name + suffix::steps, rows.steps());
    add_scalar(name + suffix::seed, rows.options().seed);
  }

  std::vector<std::byte> buffer_ = std::vector<std::byte>(piece_bytes);
  std::vector<OutgoingTensor> tensors_;
};

/// Requires that each rank holds its own share of one table.
inline void require_whole_tables(AnyRanks& ranks, const Entries& entries) {
  std::vector<std::string> lines;
  for (const auto& [name, table] : entries.tables) {
    const KeyedStore& rows = *table;
    rows.require_placement(save_op, {ranks.rank, ranks.size});
    lines.push_back(spelled_out(name) + " with seed " + std::to_string(rows.options().seed) +
                    " after " + std::to_string(rows.steps()) + " steps");
  }
  ranks.require_same("their tables", lines);
}

/// Only rank 0's copy is stored, so a forgotten `sharded_axis` would lose the others' values.
inline void require_same_replicas(AnyRanks& ranks, const Entries& entries) {
  std::vector<std::byte> buffer(piece_bytes);
  std::vector<std::string> lines;
  for (const auto& named : entries.tensors) {
    if (named.second.sharded_axis) continue;
    const std::uint64_t checksum =
        checksum_of([&](const auto& add) { stream_out(named.second, buffer.data(), add); });
    lines.push_back(spelled_out(named.first) + " with checksum " + hexadecimal(checksum));
  }
  ranks.require_same("tensors that have no sharded_axis", lines);
}

/// All of the manifest but its parts.
inline Manifest manifest_of(const Entries& entries, const std::vector<Shape>& shapes) {
  Manifest manifest;
  auto shape = shapes.begin();
  for (const auto& [name, tensor] : entries.tensors) {
    manifest.tensors[name] = {std::string(dtype_name(tensor.type)), *shape++, tensor.sharded_axis};
  }
  for (const auto& [name, table] : entries.tables) {
    manifest.tables[name] = {std::string(dtype_name(table->type().element)), table->options().width,
                             std::string(table->type().optimizer)};
  }
  return manifest;
}

/// Rank 0 fills `directory`, which the caller keeps until all ranks have left the call.
inline void save_entries(AnyRanks& ranks, const Entries& entries, const Path& path, bool strict,
                         std::optional<SaveDirectory>& directory) {
  check_path("the directory", path);
  require_same_entries(ranks, entries);
  require_whole_tables(ranks, entries);
  Manifest manifest = manifest_of(entries, whole_shapes(ranks, entries));
  if (entries.tensors.empty() && entries.tables.empty()) {
    fail<ShapeError>(save_op, "no entry was added, so it would replace a checkpoint by nothing");
  }
  if (ranks.size > 1 && !ranks.gather(strict ? "strict" : "").empty()) {
    require_same_replicas(ranks, entries);
  }
  ranks.meet();

  std::vector<SavePlan> plans;
  if (ranks.rank == 0) plans.push_back(directory.emplace(path).plan());
  const SavePlan plan = ranks.gather_values(plans)[0];
  if (ranks.rank != 0) make_directory(path);  // this host may remember that it was missing
  const std::vector receipts = ranks.gather_values(
      std::vector{PartWriter(entries, ranks.rank)
                      .write(path / plan.part_name(ranks.rank), part_label(ranks.rank, ranks.size),
                             plan.permissions)});
  if (ranks.rank != 0) return;

  for (Index rank = 0; const PartWriter::Receipt& receipt : receipts) {
    manifest.parts.push_back(
        {plan.part_name(rank++), receipt.bytes, hexadecimal(receipt.checksum)});
  }
  directory->commit(manifest);
  directory.reset();  // so that it is free by the time that any rank returns
}

}  // namespace rankops::detail
