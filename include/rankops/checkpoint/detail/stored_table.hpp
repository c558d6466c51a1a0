// Finds and checks the tensors in which a checkpoint holds a keyed table.
#pragma once

#include "rankops/checkpoint/detail/source.hpp"

namespace rankops::detail {

/// Whether elements that are stored as one type may be loaded into the other.
inline bool may_load(Restore restore, std::string_view stored, ElementType type) {
  return stored == dtype_name(type) ||
         (restore == Restore::weights && is_real(type) && is_real(type_named(stored)));
}

/// The tensors of one part's rows, or of its waiting keys. Those that are not read are null.
struct KeyColumns {
  Index count() const { return keys != nullptr ? keys->shape[0] : 0; }

  const StoredTensor* keys = nullptr;
  const StoredTensor* weights = nullptr;
  const StoredTensor* state = nullptr;
  const StoredTensor* idle_steps = nullptr;
  const StoredTensor* counts = nullptr;
};

class StoredTable {
 public:
  /// Checks what the manifest says of the table that is to be loaded into `table`.
  StoredTable(Source& source, const std::string& name, const KeyedStore& table, Restore restore)
      : source_(source), name_(name), table_(table), restore_(restore) {
    source.has_manifest() ? check_listed() : check_single_file();
  }

  /// Returns the table's own seed, and 0 steps, where the stored ones are not read.
  std::pair<std::uint64_t, Index> seed_and_steps(SourcePart& first) const {
    std::uint64_t seed = table_.options().seed;
    Index steps = 0;
    if (reads(first, suffix::seed)) {
      first.read(first.tensor(name_ + suffix::seed, key_type, {}).offset, &seed, 8);
    }
    if (reads(first, suffix::steps)) {
      first.read(first.tensor(name_ + suffix::steps, count_type, {}).offset, &steps, 8);
    }
    if (!is_below(steps, Index{1} << 62U)) {
      refuse_file(first.path, in_quotes(name_ + suffix::steps), " must lie in [0, 2^62), but is ",
                  steps);
    }
    return {seed, steps};
  }

  KeyColumns rows_in(const SourcePart& part) const {
    // PyTorch's users keep hashes in signed integers, which have the same bits.
    const StoredTensor* const given = part.find(name_ + suffix::keys);
    const bool is_signed = !source_.has_manifest() && given != nullptr && given->type == "I64";
    KeyColumns columns{
        &part.tensor(name_ + suffix::keys, is_signed ? count_type : key_type, {dynamic})};
    const Index count = columns.count();
    columns.weights = &part.tensor(name_ + suffix::rows, element_, {count, width()});
    if (restore_ == Restore::all && table_.format().state > 0) {
      columns.state = &part.tensor(name_ + suffix::state, table_.type().sum,
                                   table_.type().state_shape(count, width()));
    }
    if (reads(part, suffix::idle_steps)) {
      columns.idle_steps = &part.tensor(name_ + suffix::idle_steps, count_type, {count});
    }
    return columns;
  }

  /// Without a tag in the header, tensors of these names are the user's own.
  KeyColumns waiting_in(const SourcePart& part) const {
    const std::optional<std::string>& tag = part.header.waiting_tag;
    if (restore_ == Restore::weights || !tag) return {};
    const auto name_of = [&](const char* end) { return name_ + end + *tag; };
    const auto is_stored = [&](const char* end) { return part.find(name_of(end)) != nullptr; };
    if (std::ranges::none_of(suffix::of_waiting_keys, is_stored)) return {};
    KeyColumns columns{&part.tensor(name_of(suffix::waiting_keys), key_type, {dynamic})};
    const Shape shape{columns.count()};
    columns.idle_steps = &part.tensor(name_of(suffix::waiting_idle_steps), count_type, shape);
    columns.counts = &part.tensor(name_of(suffix::waiting_counts), count_type, shape);
    return columns;
  }

 private:
  static constexpr ElementType key_type = element_type_of<std::uint64_t>;
  static constexpr ElementType count_type = element_type_of<Index>;

  Index width() const { return table_.options().width; }

  bool takes_any_optimizer() const {
    return restore_ == Restore::weights ||
           std::string_view(table_.type().optimizer) == StepRule<Sgd, float>::name;
  }

  // A file of another program's needs only keys and rows.
  bool reads(const SourcePart& part, const char* end) const {
    return restore_ == Restore::all &&
           (source_.has_manifest() || part.find(name_ + end) != nullptr);
  }

  void check_listed() {
    const Manifest& manifest = source_.manifest();
    const auto found = manifest.tables.find(name_);
    if (found == manifest.tables.end()) {
      refuse_file(source_.index(), "it has no keyed table ", in_quotes(name_),
                  manifest.tensors.contains(name_) ? ", but a tensor of that name"
                                                   : "; it holds " + manifest.names.text());
    }
    const Manifest::Table& stored = found->second;
    if (!may_load(restore_, stored.type, element_) || stored.width != width()) {
      refuse_file(source_.index(), in_quotes(name_), " is stored with rows of ",
                  described(stored.type, {stored.width}), ", but the table's are ",
                  described(dtype_name(element_), {width()}));
    }
    if (stored.optimizer != table_.type().optimizer && !takes_any_optimizer()) {
      refuse_file(source_.index(), in_quotes(name_), " was trained with ",
                  in_quotes(stored.optimizer), ", but the table is for ",
                  in_quotes(table_.type().optimizer),
                  "; warm_start takes the weights of any table, and so does a KeyedTable<Sgd>");
    }
    element_ = type_named(stored.type);
  }

  void check_single_file() {
    if (!takes_any_optimizer()) {
      refuse_file(source_.index(), "a single file names no optimiser, so ", in_quotes(name_),
                  " needs warm_start or a KeyedTable<Sgd>, but is for ",
                  in_quotes(table_.type().optimizer));
    }
    source_.with_part(0, [&](SourcePart& part) {
      if (!part.header.label.empty() && part.header.label != part_label(0, 1)) {
        refuse_file(part.path, "it is part ", in_quotes(part.header.label),
                    ", and holds only some keys of ", in_quotes(name_), "; load its directory");
      }
      const StoredTensor* const rows = part.find(name_ + suffix::rows);
      if (rows != nullptr && may_load(restore_, rows->type, element_)) {
        element_ = type_named(rows->type);
      }
    });
  }

  Source& source_;
  const std::string& name_;
  const KeyedStore& table_;
  Restore restore_;
  ElementType element_ = table_.type().element;  // of the stored rows
};

}  // namespace rankops::detail
