// A load: a first pass checks everything, and only when all ranks have passed it does a second one
// write to the entries.
#pragma once

#include "rankops/checkpoint/detail/agreement.hpp"
#include "rankops/checkpoint/detail/load_table.hpp"

namespace rankops::detail {

/// The stored tensor may be sharded on another axis than the one that is loaded, or on none.
class TensorLoad {
 public:
  /// Checks what the manifest says of the tensor.
  TensorLoad(const AnyRanks& ranks, Source& source, const std::string& name,
             const TensorEntry& tensor, Restore restore)
      : source_(source), name_(name), tensor_(tensor), listed_(listed(source, name)) {
    const Shape& shape = tensor.layout.shape;
    const bool sharded = tensor.sharded_axis && listed_.shape.ndim() == shape.ndim();
    own_ = shard_box(listed_.shape, sharded ? tensor.sharded_axis : std::nullopt, ranks.size,
                     ranks.rank);
    if (may_load(restore, listed_.type, tensor.type) && own_.shape == shape) return;
    const std::string share = ", of which rank " + std::to_string(ranks.rank) + " of " +
                              std::to_string(ranks.size) + " gets " +
                              described(listed_.type, own_.shape);
    refuse_file(source.index(), in_quotes(name), " is stored as ",
                described(listed_.type, listed_.shape), sharded ? share : "", ", but was added as ",
                described(dtype_name(tensor.type), shape));
  }

  /// Checks the parts that hold some of this rank's elements.
  void prepare() {
    const Index parts = listed_.sharded_axis ? source_.parts() : 1;
    for (Index number = 0; number < parts; ++number) {
      const Box stored = stored_box(number);
      if (!overlap(stored, own_)) continue;
      source_.with_part(number, [&](SourcePart& part) {
        shards_.push_back({number, &part.tensor(name_, type_named(listed_.type), stored.shape)});
        part.require_fit(tensor_.type, name_);
      });
    }
  }

  /// `buffers` has room for twice `piece_bytes`.
  void fill(std::byte* buffers) const {
    const Index size = tensor_.type.bytes();
    for (const StoredShard& shard : shards_) {
      source_.with_part(shard.part, [&](SourcePart& part) {
        stream_in(tensor_, own_, stored_box(shard.part), buffers,
                  [&](Index at, std::byte* to, Index bytes) {
                    part.read_as(tensor_.type, *shard.tensor, at / size, bytes / size, to);
                  });
      });
    }
  }

 private:
  struct StoredShard {
    Index part;
    const StoredTensor* tensor;
  };

  static const Manifest::Tensor& listed(const Source& source, const std::string& name) {
    const Manifest& manifest = source.manifest();
    const auto found = manifest.tensors.find(name);
    if (found != manifest.tensors.end()) return found->second;
    refuse_file(source.index(), "it has no tensor ", in_quotes(name),
                manifest.tables.contains(name) ? ", but a keyed table of that name"
                                               : "; it holds " + manifest.names.text());
  }

  Box stored_box(Index part) const {
    return shard_box(listed_.shape, listed_.sharded_axis, source_.parts(), part);
  }

  Source& source_;
  const std::string& name_;
  const TensorEntry& tensor_;
  const Manifest::Tensor& listed_;
  Box own_;
  std::vector<StoredShard> shards_;
};

/// Aligned, because a Zen 3 copies several times slower to just past the start of a page, which is
/// where `malloc` puts large blocks.
struct alignas(64) LoadBuffers {
  std::byte bytes[2 * piece_bytes];
};

inline void require_writable(const char* op, const Entries& entries) {
  for (const auto& [name, tensor] : entries.tensors) {
    if (!tensor.writable) refuse_entry(op, name, "was added as const");
    if (repeats_elements(tensor.layout)) refuse_entry(op, name, "repeats elements");
  }
  for (const auto& [name, table] : entries.tables) {
    if (table.writable() == nullptr) refuse_entry(op, name, "was added as const");
  }
}

/// Elements side by side, counted from a tensor's first.
struct ElementRun {
  Index first = 0;
  Index size = 1;
};

/// All of a tensor that has no gaps and repeats no element, and else its first element.
inline ElementRun known_run(const Layout& layout) {
  ElementRun run;
  for (int axis = 0; axis < layout.shape.ndim(); ++axis) {
    const Index reach = layout.strides[axis] * (layout.shape[axis] - 1);
    run.first += lesser(reach, 0);
    run.size += magnitude(reach);
  }
  return run.size == layout.size ? run : ElementRun{};
}

/// Of two entries on one buffer, only the last to be filled would get its values. Tensors with gaps
/// may interleave, so only their first elements are compared.
inline void require_separate(const char* op, const Entries& entries) {
  struct Claim {
    std::uintptr_t start;
    Index bytes;
    const std::string* name;
  };
  std::vector<Claim> claims;
  for (const auto& [name, tensor] : entries.tensors) {
    if (tensor.layout.size == 0) continue;
    const ElementRun run = known_run(tensor.layout);
    claims.push_back(
        {reinterpret_cast<std::uintptr_t>(tensor.data + run.first * tensor.type.bytes()),
         run.size * tensor.type.bytes(), &name});
  }
  for (const auto& [name, table] : entries.tables) {
    claims.push_back({reinterpret_cast<std::uintptr_t>(&*table), 1, &name});
  }
  std::ranges::sort(claims, {}, &Claim::start);
  const auto clash = std::ranges::adjacent_find(claims, [](const Claim& low, const Claim& high) {
    return high.start - low.start < to_size(low.bytes);
  });
  if (clash == claims.end()) return;
  refuse_entry(op, *clash[0].name,
               "is written, so it must not overlap " + in_quotes(*clash[1].name));
}

/// Takes out the entries of which the source has no trace, and returns their names in order. If
/// that is all of them, the path or the names are wrong.
inline std::vector<std::string> remove_unstored(Entries& entries, const Source& source) {
  const auto has = [&manifest = source.manifest()](const std::string& name) {
    return manifest.tensors.contains(name) || manifest.tables.contains(name);
  };
  std::vector<std::string> names;
  for (const auto& [name, tensor] : entries.tensors) {
    if (!has(name)) names.push_back(name);
  }
  for (const auto& [name, table] : entries.tables) {
    const bool has_columns = has(name + suffix::keys) || has(name + suffix::rows);
    if (!has(name) && (source.has_manifest() || !has_columns)) names.push_back(name);
  }
  for (const std::string& name : names) entries.tensors.erase(name), entries.tables.erase(name);
  std::ranges::sort(names);
  if (!names.empty() && entries.tensors.empty() && entries.tables.empty()) {
    refuse_file(source.index(), "it has none of the entries, such as ", in_quotes(names[0]),
                ", so nothing would be loaded; it holds ", source.manifest().names.text());
  }
  return names;
}

RANKOPS_COMPILED_ONCE std::vector<std::string> load_entries(AnyRanks& ranks, Entries entries,
                                                            const Path& path, Restore restore) {
  check_path("the checkpoint", path);
  require_writable(ranks.op, entries);
  require_separate(ranks.op, entries);
  require_same_entries(ranks, entries);
  const auto buffers = std::make_unique<LoadBuffers>();
  const auto wanted = [&](std::string_view name) { return may_need(entries, name); };
  Source source(ranks, path, wanted, buffers->bytes);
  std::vector<std::string> not_stored;
  if (restore == Restore::weights) not_stored = remove_unstored(entries, source);
  RowBuffers rows;
  std::vector<TensorLoad> tensors;
  std::vector<TableLoad> tables;
  for (const auto& [name, tensor] : entries.tensors)
    tensors.emplace_back(ranks, source, name, tensor, restore);
  for (const auto& [name, table] : entries.tables)
    tables.emplace_back(ranks, source, name, *table.writable(), restore, rows);

  source.verify();  // first, so that the error names the damage, and not what follows from it
  for (TensorLoad& tensor : tensors) tensor.prepare();
  for (TableLoad& table : tables) table.prepare();
  ranks.meet();

  try {
    for (const TensorLoad& tensor : tensors) tensor.fill(buffers->bytes);
    for (TableLoad& table : tables) table.fill();
  } catch (const std::exception& error) {
    throw FileError(error.what() + std::string("; the entries are now unspecified"));
  }
  return not_stored;
}

}  // namespace rankops::detail
