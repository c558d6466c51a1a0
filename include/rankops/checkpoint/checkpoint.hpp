// Saves and loads tensors and keyed tables. It includes no kernels, so that nvcc can compile it.
#pragma once

#include "rankops/checkpoint/detail/arrays.hpp"
#include "rankops/checkpoint/detail/load.hpp"
#include "rankops/checkpoint/detail/save.hpp"
#include "rankops/cpu/detail/ranks/all_to_all.hpp"

namespace rankops {

struct EntryOptions {
  /// The tensor is this rank's `shard_of` that axis of a whole one. Without it, the tensor is the
  /// same on every rank, and is stored once.
  std::optional<Index> sharded_axis{};
};

/// A list of named tensors and tables, for both saving and loading. It borrows them, so they must
/// outlive its calls, and nothing else may write to them during one.
class Checkpoint {
 public:
  Checkpoint() = default;

  /// Lists a tensor in any layout, whose memory must stay where it is. A const one can only be
  /// saved. It is a `ShapeError` if the name is not UTF-8 or clashes with another, if the tensor is
  /// absent, or if it has no such `sharded_axis`.
  template <detail::StoredElement T>
  void add(std::string_view name, const View<T>& tensor, const EntryOptions& options = {}) {
    add(name, detail::borrowed(tensor), options);
  }

  /// The same for an array that makes a `View`. One that owns its memory, such as a vector or an
  /// xtensor array, is viewed anew at each save and load, so it may be assigned to or resized.
  template <detail::StoredArray Array>
  void add(std::string_view name, Array& array, const EntryOptions& options = {}) {
    detail::add_tensor(entries_, name, detail::borrowed(View(array)), options.sharded_axis,
                       detail::locator_of(name, array));
  }

  /// Lists what `through_host` makes of a tensor on a GPU.
  void add(std::string_view name, const detail::BorrowedTensor& tensor,
           const EntryOptions& options = {}) {
    detail::add_tensor(entries_, name, tensor, options.sharded_axis);
  }

  /// Lists a table: its keys, rows, state, idle times, `steps()` and seed. A name that is not UTF-8
  /// or clashes with another is a `ShapeError`.
  template <detail::KnownOptimizer Optimizer, detail::StoredElement T>
  void add(std::string_view name, KeyedTable<Optimizer, T>& table) {
    detail::add_table(entries_, name, detail::KeyedAccess::borrow(table));
  }

  /// Lists a table that can only be saved.
  template <detail::KnownOptimizer Optimizer, detail::StoredElement T>
  void add(std::string_view name, const KeyedTable<Optimizer, T>& table) {
    detail::add_table(entries_, name, detail::KeyedAccess::borrow(table));
  }

  template <detail::KnownOptimizer Optimizer, detail::StoredElement T>
  void add(std::string_view name, const KeyedTable<Optimizer, T>&& temporary) = delete;

  /// Replaces the checkpoint in `directory`, which it makes if need be, and which all ranks share.
  /// However it is stopped, the directory holds the old checkpoint or the new one. If a rank cannot
  /// write, or another job is saving there, all throw a `FileError`. A list with no entries is a
  /// `ShapeError`. Ranks whose entries differ get a `CommError`, and under `strict` so do ranks
  /// that hold different values in a tensor with no `sharded_axis`.
  template <Communicator C>
  void save(Cpu& cpu, C& comm, const std::filesystem::path& directory) const {
    std::optional<detail::SaveDirectory> held;  // until all ranks have stopped writing
    detail::with_any_ranks(cpu, comm, detail::save_op, [&](detail::AnyRanks& ranks) {
      detail::save_entries(ranks, detail::located(ranks.op, entries_), directory, cpu.strict(),
                           held);
    });
  }

  /// For one process.
  void save(Cpu& cpu, const std::filesystem::path& directory) const {
    detail::Alone alone;
    save(cpu, alone, directory);
  }

  /// Fills the entries from a directory that any number of ranks saved, or from one safetensors
  /// file. It verifies all first, so a `FileError`, which all ranks throw, has changed nothing
  /// unless it says so. Entries that are const or share memory are a `ShapeError`, and ranks whose
  /// entries differ get a `CommError`.
  template <Communicator C>
  void load(Cpu& cpu, C& comm, const std::filesystem::path& path) const {
    detail::with_any_ranks(cpu, comm, detail::load_op, [&](detail::AnyRanks& ranks) {
      detail::load_entries(ranks, detail::located(ranks.op, entries_), path);
    });
  }

  /// For one process.
  void load(Cpu& cpu, const std::filesystem::path& path) const {
    detail::Alone alone;
    load(cpu, alone, path);
  }

 private:
  detail::Entries entries_;
};

}  // namespace rankops
