// A save: each rank writes its part, and rank 0 then makes them the checkpoint.
#pragma once

#include "rankops/checkpoint/detail/agreement.hpp"
#include "rankops/checkpoint/detail/directory.hpp"
#include "rankops/checkpoint/detail/part_writer.hpp"
#include "rankops/checkpoint/detail/stored_model.hpp"

namespace rankops::detail {

/// An infinity in a tensor is fine: it may be a mask, or the best loss so far.
inline ValueRule rule_of_a_save(bool strict, bool of_a_table) {
  return {save_op, strict, of_a_table,
          ", so nothing was saved; a context without strict saves it all the same"};
}

/// Adds a column of 64-bit numbers, which export_piece(first, count, piece) writes to this member.
template <class T, class Export>
void add_numbers(PartWriter& part, const std::string& name, Index size, T* KeyedPiece::* member,
                 const Export& export_piece) {
  part.add_column(name, element_type_of<T>, {size}, [=](Index first, Index count, void* to) {
    KeyedPiece piece;
    piece.*member = static_cast<T*>(to);
    export_piece(first, count, piece);
  });
}

inline void add_rows(PartWriter& part, const std::string& name, const KeyedStore& table,
                     const ValueRule& rule) {
  const auto export_rows = [&table](Index first, Index count, const KeyedPiece& piece) {
    table.export_rows(first, count, piece);
  };
  const Index size = table.size();
  const Index width = table.options().width;
  add_numbers(part, name + suffix::keys, size, &KeyedPiece::keys, export_rows);
  add_numbers(part, name + suffix::idle_steps, size, &KeyedPiece::idle_steps, export_rows);
  const auto add_reals = [&](const char* end, const char* what, void* KeyedPiece::* member,
                             ElementType type, const Shape& shape) {
    const Index each = row_major(shape).strides[0];
    part.add_column(name + end, type, shape, [=, &name](Index first, Index count, void* to) {
      KeyedPiece piece;
      piece.*member = to;
      export_rows(first, count, piece);
      const Index at = rule.first_refused(to, type, count * each);
      if (at == count * each) return;
      std::uint64_t key = 0;
      export_rows(first + at / each, 1, {.keys = &key});
      fail<ValueError>(save_op, "the ", what, " of the key ", key, " in ", in_quotes(name),
                       " holds ", real_at(to, type, at), rule.advice);
    });
  };
  add_reals(suffix::rows, "row", &KeyedPiece::weights, table.type().element, {size, width});
  if (table.format().state == 0) return;
  add_reals(suffix::state, "optimiser state", &KeyedPiece::state, table.type().sum,
            table.type().state_shape(size, width));
}

inline void add_waiting_keys(PartWriter& part, const std::string& name, const KeyedStore& table,
                             const std::string& tag) {
  const auto export_keys = [&table](Index first, Index count, const KeyedPiece& piece) {
    table.export_waiting(first, count, piece);
  };
  const auto add = [&](const char* end, auto member) {
    add_numbers(part, name + end + tag, table.waiting(), member, export_keys);
  };
  add(suffix::waiting_keys, &KeyedPiece::keys);
  add(suffix::waiting_counts, &KeyedPiece::counts);
  add(suffix::waiting_idle_steps, &KeyedPiece::idle_steps);
  part.add_note(waiting_tag_name, tag);
}

inline void add_tables(PartWriter& part, const Entries& entries, int rank, const ValueRule& rule) {
  const std::string tag = waiting_tag_for(entries);
  for (const auto& [name, table] : entries.tables) {
    add_rows(part, name, *table, rule);
    if (table->waiting() > 0) add_waiting_keys(part, name, *table, tag);
    if (rank != 0) continue;
    part.add_scalar(name + suffix::steps, table->steps());
    part.add_scalar(name + suffix::seed, table->options().seed);
  }
}

/// Requires that each rank holds its own share of one table.
inline void require_whole_tables(AnyRanks& ranks, const Entries& entries) {
  std::vector<std::string> lines;
  for (const auto& [name, table] : entries.tables) {
    const KeyedStore& rows = *table;
    rows.require_placement(ranks.op, {ranks.rank, ranks.size});
    lines.push_back(spelled_out(name) + " with seed " + std::to_string(rows.options().seed) +
                    " after " + std::to_string(rows.steps()) + " steps");
  }
  ranks.require_same("their tables", lines);
}

/// Only rank 0's copy is stored, so a forgotten `sharded_axis` would lose the others' values.
inline void require_same_replicas(AnyRanks& ranks, const Entries& entries, const ValueRule& rule) {
  std::vector<std::byte> buffer(piece_bytes);
  std::vector<std::string> lines;
  for (const auto& named : entries.tensors) {
    if (named.second.sharded_axis) continue;
    Checksum checksum;
    stream_checked(rule, named.first, named.second, buffer.data(),
                   [&](const std::byte* bytes, Index count) { checksum.add(bytes, count); });
    lines.push_back(spelled_out(named.first) + " with checksum " + hexadecimal(checksum.value()));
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

/// Collective. Checks that the ranks' entries make one model, and returns its `manifest_of`.
inline Manifest checked_manifest(AnyRanks& ranks, const Entries& entries, bool strict,
                                 const ValueRule& rule) {
  require_same_entries(ranks, entries);
  require_whole_tables(ranks, entries);
  Manifest manifest = manifest_of(entries, whole_shapes(ranks, entries));
  if (entries.tensors.empty() && entries.tables.empty()) {
    fail<ShapeError>(ranks.op, "no entry was added, so it would replace a model by nothing");
  }
  if (ranks.size > 1 && !ranks.gather(strict ? "strict" : "").empty()) {
    require_same_replicas(ranks, entries, rule);
  }
  ranks.meet();
  return manifest;
}

/// Collective. Writes this rank's part, which has the plan's name for this kind, and returns all.
inline std::vector<Manifest::Part> write_parts(AnyRanks& ranks, PartWriter& own,
                                               const SavePlan& plan, std::string_view kind = "") {
  std::vector<Manifest::Part> parts;
  for (const PartWriter::Receipt& receipt :
       ranks.gather_values(std::vector{own.write(plan.permissions)})) {
    parts.push_back(
        {plan.part_name(std::ssize(parts), kind), receipt.bytes, hexadecimal(receipt.checksum)});
  }
  return parts;
}

/// Refuses to replace the directory's checkpoint by `next` if that would lose some of it.
inline void require_no_loss(const Path& path, const Manifest& next, const Entries& entries) {
  const Path file = path / manifest_name;
  if (is_missing(file)) return;
  const Manifest manifest =
      parse_manifest(file, checkpoint_format, read_manifest_text(file), any_name);
  const StoredModel stored{path, manifest, "save with {.replace = true}"};
  stored.require_entries_in(next);
  for (const auto& [name, table] : manifest.tables) {
    if (const std::string& own = next.tables.at(name).optimizer; own != table.optimizer) {
      stored.refuse(name, "is stored with the optimiser ", in_quotes(table.optimizer),
                    ", but would get ", in_quotes(own));
    }
  }
  // Without its first part the checkpoint no longer loads, so there is nothing left to protect.
  std::map<std::string, Index> steps;
  const auto read_steps = [&] {
    const auto wanted = [](std::string_view name) { return name.ends_with(suffix::steps); };
    SourcePart first =
        open_part(path, manifest.parts[0], part_label(0, std::ssize(manifest.parts)), wanted);
    for (const auto& [name, table] : manifest.tables) {
      first.read(first.tensor(name + suffix::steps, element_type_of<Index>, {}).offset,
                 &steps[name], 8);
    }
  };
  if (manifest.tables.empty() || !is_readable(read_steps)) return;
  for (const auto& [name, before] : steps) {
    if (const Index own = entries.tables.at(name)->steps(); own < before) {
      stored.refuse(name, "is stored after ", before, " steps, but would go back to ", own);
    }
  }
}

RANKOPS_COMPILED_ONCE void save_entries(AnyRanks& ranks, const Entries& entries, const Path& path,
                                        bool strict, bool replaces,
                                        std::shared_ptr<SaveDirectory>& directory) {
  check_path("the directory", path);
  const ValueRule of_tensors = rule_of_a_save(strict, /*of_a_table=*/false);
  Manifest manifest = checked_manifest(ranks, entries, strict, of_tensors);
  ranks.require_same("replace", {replaces ? "true" : "false"});
  std::vector<SavePlan> plans;
  if (ranks.rank == 0) {
    directory = std::make_shared<SaveDirectory>(path, checkpoint_format);
    directory->try_to_tidy();
    plans.push_back(directory->begin());
    // After the draft is made, so that a job which commits later overtakes this one.
    if (!replaces) require_no_loss(path, manifest, entries);
  }
  const SavePlan plan = ranks.gather_values(plans)[0];
  if (ranks.rank != 0) make_directory(path);  // this host may remember that it was missing
  PartWriter part(path / plan.part_name(ranks.rank), part_label(ranks.rank, ranks.size), entries,
                  ranks.rank, of_tensors);
  add_tables(part, entries, ranks.rank, rule_of_a_save(strict, /*of_a_table=*/true));
  manifest.parts = write_parts(ranks, part, plan);
  ranks.meet();  // after which no other rank can fail
  if (ranks.rank != 0) return;

  directory->commit(manifest.parts,
                    manifest_text(directory->manifest_path(), checkpoint_format, manifest));
  try {
    directory->tidy();
  } catch (const FileError& error) {
    throw FileError(error.what() + std::string("; the new checkpoint is in place"));
  }
  directory.reset();  // so that it is free by the time that any rank returns
}

}  // namespace rankops::detail
