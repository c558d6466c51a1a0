// Saves and loads tensors and keyed tables. It includes no kernels, so that nvcc can compile it.
#pragma once

#include "rankops/checkpoint/detail/any_ranks.hpp"
#include "rankops/checkpoint/entry_list.hpp"
#include "rankops/checkpoint/stored_entries.hpp"
#include "rankops/cpu/detail/ranks/all_to_all.hpp"

#if defined(RANKOPS_DETAIL_INCLUDES_FILE_CODE)
#include "rankops/checkpoint/detail/list_entries.hpp"
#include "rankops/checkpoint/detail/load.hpp"
#include "rankops/checkpoint/detail/save.hpp"
#endif

namespace rankops {

struct SaveOptions {
  /// Replaces the directory's checkpoint even if some of it is then lost. The same on all ranks.
  bool replace = false;
};

/// A list of named tensors and tables, for both saving and loading. It borrows them, so they must
/// outlive its calls, and nothing else may write to them during one.
class Checkpoint : private detail::EntryList {
 public:
  Checkpoint() = default;

  using EntryList::add;

  /// Replaces the checkpoint in `directory`, which it makes if need be, and which all ranks share.
  /// However it is stopped, the directory holds the old checkpoint or the new one. If a rank cannot
  /// write, or another job is saving there, all throw a `FileError`. A list with no entries is a
  /// `ShapeError`. Ranks whose entries differ get a `CommError`, and under `strict` so do ranks
  /// that hold different values in a tensor with no `sharded_axis`.
  ///
  /// Without `replace`, it is a `FileError` if a stored entry would vanish, or a table would change
  /// its width or optimiser, or go back in `steps()`. Under `strict`, a NaN in any entry, or an
  /// infinity in a table, is a `ValueError` on its rank and a `CommError` on the others.
  template <Communicator C>
  void save(Cpu& cpu, C& comm, const std::filesystem::path& directory,
            const SaveOptions& options = {}) const {
    std::shared_ptr<detail::SaveDirectory> held;  // until all ranks have stopped writing
    detail::with_any_ranks(cpu, comm, detail::save_op, [&](detail::AnyRanks& ranks) {
      detail::save_entries(ranks, entries_now(ranks.op), directory, cpu.strict(), options.replace,
                           held);
    });
  }

  /// For one process.
  void save(Cpu& cpu, const std::filesystem::path& directory,
            const SaveOptions& options = {}) const {
    detail::Alone alone;
    save(cpu, alone, directory, options);
  }

  /// Fills the entries from a directory that any number of ranks saved, or from one safetensors
  /// file. It verifies all first, so a `FileError`, which all ranks throw, has changed nothing
  /// unless it says so. Entries that are const or share memory are a `ShapeError`, and ranks whose
  /// entries differ get a `CommError`.
  template <Communicator C>
  void load(Cpu& cpu, C& comm, const std::filesystem::path& path) const {
    detail::with_any_ranks(cpu, comm, detail::load_op, [&](detail::AnyRanks& ranks) {
      detail::load_entries(ranks, entries_now(ranks.op), path, detail::Restore::all);
    });
  }

  /// For one process.
  void load(Cpu& cpu, const std::filesystem::path& path) const {
    detail::Alone alone;
    load(cpu, alone, path);
  }

  /// As `load`, but of weights alone, which it converts between the four real types. A table of any
  /// optimiser gets the stored keys and rows, keeps its seed, and has no state, steps, idle times
  /// or waiting keys afterwards. Another shape, or a value that is too large for the entry's type,
  /// is a `FileError`. Entries that are not stored stay as they are, and it returns their names in
  /// order. If none is stored, that is a `FileError` too.
  template <Communicator C>
  std::vector<std::string> warm_start(Cpu& cpu, C& comm, const std::filesystem::path& path) const {
    std::vector<std::string> not_stored;
    detail::with_any_ranks(cpu, comm, "Checkpoint::warm_start", [&](detail::AnyRanks& ranks) {
      not_stored =
          detail::load_entries(ranks, entries_now(ranks.op), path, detail::Restore::weights);
    });
    return not_stored;
  }

  /// For one process.
  std::vector<std::string> warm_start(Cpu& cpu, const std::filesystem::path& path) const {
    detail::Alone alone;
    return warm_start(cpu, alone, path);
  }
};

}  // namespace rankops
