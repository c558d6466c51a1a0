// Loads a keyed table. The format does not say which part holds a key, so each part is first
// counted by one rank, and a rank then reads only those that hold keys of its own.
#pragma once

#include "rankops/checkpoint/detail/repeated_key.hpp"
#include "rankops/checkpoint/detail/source.hpp"

namespace rankops::detail {

/// Room for some rows. All tables of a load share one.
struct RowBuffers {
  /// Only grows.
  void reserve(Index rows, const RecordFormat& format) {
    const auto grow = [](auto& column, Index size) {
      column.resize(to_size(greater(std::ssize(column), size)));
    };
    grow(keys, rows);
    grow(idle_steps, rows);
    grow(weights, rows * format.weights);
    grow(state, rows * format.state);
  }

  std::vector<std::uint64_t> keys;
  std::vector<Index> idle_steps;
  std::vector<std::byte> weights;
  std::vector<std::byte> state;
};

class TableLoad {
 public:
  /// Checks what the manifest says of the table.
  TableLoad(AnyRanks& ranks, Source& source, const std::string& name, const TableRef& table,
            RowBuffers& piece)
      : ranks_(ranks), source_(source), name_(name), table_(table), piece_(piece) {
    source.has_manifest() ? check_listed() : check_single_file();
  }

  /// Collective. Checks the table's tensors and makes room for them; it changes no row.
  void prepare() {
    piece_.reserve(piece_rows_, rows_.format());
    source_.with_part(0, [&](SourcePart& part) { read_scalars(part); });

    const Index rounds = ceil_div(source_.parts(), ranks_.size);
    std::vector<Index> counted(to_size(rounds * ranks_.size));  // [round, owner]
    for (Index number = ranks_.rank; number < source_.parts(); number += ranks_.size) {
      Index* const by_owner = &counted[to_size(number / ranks_.size * ranks_.size)];
      source_.with_part(number, [&](SourcePart& part) { count_keys(part, by_owner); });
    }
    const std::vector<Index> all = ranks_.gather_values(counted);
    Index total = 0;
    for (Index number = 0; number < source_.parts(); ++number) {
      const Index counter = number % ranks_.size;
      const Index own =
          all[to_size((counter * rounds + number / ranks_.size) * ranks_.size + ranks_.rank)];
      if (own == 0) continue;
      total += own;
      source_.with_part(
          number, [&](SourcePart& part) { shares_.push_back({number, own, columns_of(part)}); });
    }
    require_distinct_keys(total);
    const std::string op = ranks_.op + (": " + in_quotes(name_));
    rows_.reserve_import(op.c_str(), total);
  }

  /// Replaces the table's contents.
  void fill() {
    rows_.restart(seed_, steps_, {ranks_.rank, ranks_.size});
    for (const Share& share : shares_) {
      source_.with_part(share.part, [&](SourcePart& part) { append(part, share); });
    }
  }

 private:
  // Where a part's tensors start. Those that are not read are `dynamic`.
  struct Columns {
    Index count = 0;
    Index keys = dynamic;
    Index weights = dynamic;
    Index state = dynamic;
    Index idle_steps = dynamic;
  };

  struct Share {
    Index part;
    Index own_rows;
    Columns columns;
  };

  bool takes_any_optimizer() const {
    return std::string_view(table_->type().optimizer) == StepRule<Sgd, float>::name;
  }

  void check_listed() const {
    const Manifest& manifest = source_.manifest();
    const auto found = manifest.tables.find(name_);
    if (found == manifest.tables.end()) {
      refuse_file(source_.index(), "it has no keyed table ", in_quotes(name_),
                  manifest.tensors.contains(name_) ? ", but a tensor of that name"
                                                   : "; it holds " + manifest.names.text());
    }
    const Manifest::Table& stored = found->second;
    if (stored.type != dtype_name(table_->type().element) ||
        stored.width != table_->options().width) {
      refuse_file(source_.index(), in_quotes(name_), " is stored with rows of ",
                  described(stored.type, {stored.width}), ", but the table's are ",
                  described(dtype_name(table_->type().element), {table_->options().width}));
    }
    if (stored.optimizer != table_->type().optimizer && !takes_any_optimizer()) {
      refuse_file(source_.index(), in_quotes(name_), " was trained with ",
                  in_quotes(stored.optimizer), ", but the table is for ",
                  in_quotes(table_->type().optimizer), "; only a KeyedTable<Sgd> loads any table");
    }
  }

  void check_single_file() {
    if (!takes_any_optimizer()) {
      refuse_file(source_.index(), "a single file names no optimiser, so ", in_quotes(name_),
                  " must be a KeyedTable<Sgd>, but is for ", in_quotes(table_->type().optimizer));
    }
    source_.with_part(0, [&](SourcePart& part) {
      if (part.header.label.empty() || part.header.label == part_label(0, 1)) return;
      refuse_file(part.path, "it is part ", in_quotes(part.header.label),
                  " of a checkpoint, and holds only some keys of ", in_quotes(name_),
                  "; load its directory");
    });
  }

  // A file of another program's needs only keys and rows.
  bool reads(const SourcePart& part, const char* end) const {
    return source_.has_manifest() || part.find(name_ + end) != nullptr;
  }

  void read_scalars(SourcePart& part) {
    if (reads(part, suffix::seed)) {
      part.read(part.tensor(name_ + suffix::seed, element_type_of<std::uint64_t>, {}).offset,
                &seed_, 8);
    }
    if (reads(part, suffix::steps)) {
      part.read(part.tensor(name_ + suffix::steps, element_type_of<Index>, {}).offset, &steps_, 8);
    }
    if (!is_below(steps_, Index{1} << 62U)) {
      refuse_file(part.path, in_quotes(name_ + suffix::steps), " must lie in [0, 2^62), but is ",
                  steps_);
    }
  }

  Columns columns_of(const SourcePart& part) const {
    // PyTorch's users keep hashes in signed integers, which have the same bits.
    const StoredTensor* const given = part.find(name_ + suffix::keys);
    const bool is_signed = !source_.has_manifest() && given != nullptr && given->type == "I64";
    const StoredTensor& keys =
        part.tensor(name_ + suffix::keys,
                    is_signed ? element_type_of<Index> : element_type_of<std::uint64_t>, {dynamic});
    const Index count = keys.shape[0];
    const auto offset = [&](const char* end, ElementType type, const Shape& shape) {
      return part.tensor(name_ + end, type, shape).offset;
    };
    Columns columns{count, keys.offset,
                    offset(suffix::rows, table_->type().element, {count, table_->options().width})};
    if (rows_.format().state > 0) {
      columns.state = offset(suffix::state, table_->type().sum,
                             table_->type().state_shape(count, table_->options().width));
    }
    if (reads(part, suffix::idle_steps)) {
      columns.idle_steps = offset(suffix::idle_steps, element_type_of<Index>, {count});
    }
    return columns;
  }

  // Reads the keys and idle times of the piece that starts at row `first`, and returns its size.
  Index read_heads(SourcePart& part, const Columns& columns, Index first) {
    const Index count = lesser(piece_rows_, columns.count - first);
    part.read(columns.keys + first * 8, piece_.keys.data(), count * 8);
    if (columns.idle_steps == dynamic) {
      std::fill_n(piece_.idle_steps.begin(), count, 0);
    } else {
      part.read(columns.idle_steps + first * 8, piece_.idle_steps.data(), count * 8);
    }
    for (const Index idle : std::span(piece_.idle_steps.data(), to_size(count))) {
      if (is_below(idle, steps_ + 1)) continue;
      refuse_file(part.path, in_quotes(name_ + suffix::idle_steps), " holds ", idle,
                  ", but the table has taken ", steps_, " steps");
    }
    return count;
  }

  void count_keys(SourcePart& part, Index* by_owner) {
    const Columns columns = columns_of(part);
    for (Index first = 0; first < columns.count; first += piece_rows_) {
      const Index count = read_heads(part, columns, first);
      if (ranks_.size == 1) {
        *by_owner += count;
        continue;
      }
      for (const std::uint64_t key : std::span(piece_.keys.data(), to_size(count))) {
        ++by_owner[owner_of(key, ranks_.size)];
      }
    }
  }

  // Both occurrences of a key have one owner, so each rank looks at its own keys alone.
  void require_distinct_keys(Index own_rows) {
    const auto read_keys = [&](const TakeKeys& take) {
      for (const Share& share : shares_) {
        source_.with_part(share.part, [&](SourcePart& part) { read_own_keys(part, share, take); });
      }
    };
    if (const std::optional<std::uint64_t> key = repeated_key(own_rows, read_keys)) {
      refuse_file(source_.index(), in_quotes(name_), " has the key ", *key, " twice");
    }
  }

  void read_own_keys(SourcePart& part, const Share& share, const TakeKeys& take) {
    const Columns& columns = share.columns;
    const auto is_foreign = [&](std::uint64_t key) {
      return owner_of(key, ranks_.size) != ranks_.rank;
    };
    for (Index first = 0; first < columns.count; first += piece_rows_) {
      const std::span keys(piece_.keys.data(), to_size(lesser(piece_rows_, columns.count - first)));
      part.read(columns.keys + first * 8, keys.data(), std::ssize(keys) * 8);
      const bool all_own = share.own_rows == columns.count;
      take({keys.begin(),
            all_own ? keys.end() : std::remove_if(keys.begin(), keys.end(), is_foreign)});
    }
  }

  // Moves this rank's rows to the front of the piece, and returns how many they are.
  Index keep_own(Index count) {
    const auto move = [](std::vector<std::byte>& column, Index bytes, Index from, Index to) {
      std::copy_n(column.begin() + from * bytes, bytes, column.begin() + to * bytes);
    };
    Index kept = 0;
    for (Index at = 0; at < count; ++at) {
      if (owner_of(piece_.keys[to_size(at)], ranks_.size) != ranks_.rank) continue;
      if (const Index to = kept++; to != at) {
        piece_.keys[to_size(to)] = piece_.keys[to_size(at)];
        piece_.idle_steps[to_size(to)] = piece_.idle_steps[to_size(at)];
        move(piece_.weights, rows_.format().weights, at, to);
        move(piece_.state, rows_.format().state, at, to);
      }
    }
    return kept;
  }

  void append(SourcePart& part, const Share& share) {
    const Columns& columns = share.columns;
    const RecordFormat& format = rows_.format();
    const KeyedPiece piece{piece_.keys.data(), piece_.weights.data(), piece_.state.data(),
                           piece_.idle_steps.data()};
    Index left = share.own_rows;
    for (Index first = 0; first < columns.count; first += piece_rows_) {
      const Index count = read_heads(part, columns, first);
      part.read(columns.weights + first * format.weights, piece.weights, count * format.weights);
      part.read(columns.state + first * format.state, piece.state, count * format.state);
      const Index own = ranks_.size == 1 ? count : keep_own(count);
      if (own > left || rows_.import_rows(own, piece) < own)
        break;  // not the keys that were checked
      left -= own;
    }
    if (left != 0) refuse_file(part.path, "it changed while it was read");
  }

  AnyRanks& ranks_;
  Source& source_;
  const std::string& name_;
  const TableRef& table_;
  RowBuffers& piece_;
  KeyedStore& rows_ = *table_.writable();
  Index piece_rows_ = greater(piece_bytes / rows_.format().whole, 1);
  std::uint64_t seed_ = rows_.options().seed;
  Index steps_ = 0;
  std::vector<Share> shares_;
};

}  // namespace rankops::detail
