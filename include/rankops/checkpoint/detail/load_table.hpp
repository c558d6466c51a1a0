// Loads a keyed table. The format does not say which part holds a key, so each part is first
// counted by one rank, and a rank then reads only those that hold keys of its own.
#pragma once

#include "rankops/checkpoint/detail/repeated_key.hpp"
#include "rankops/checkpoint/detail/stored_table.hpp"

namespace rankops::detail {

/// Room for some rows or waiting keys. All tables of a load share one.
struct RowBuffers {
  /// Only grows.
  void reserve(Index rows, const RecordFormat& format) {
    const auto grow = [](auto& column, Index size) {
      column.resize(to_size(greater(std::ssize(column), size)));
    };
    grow(keys, rows);
    grow(idle_steps, rows);
    grow(counts, rows);
    grow(weights, rows * format.weights);
    grow(state, rows * format.state);
  }

  std::vector<std::uint64_t> keys;
  std::vector<Index> idle_steps;
  std::vector<Index> counts;
  std::vector<std::byte> weights;
  std::vector<std::byte> state;
};

class TableLoad {
 public:
  /// Checks what the manifest says of the table.
  TableLoad(AnyRanks& ranks, Source& source, const std::string& name, KeyedStore& table,
            Restore restore, RowBuffers& buffers)
      : ranks_(ranks),
        source_(source),
        name_(name),
        table_(table),
        stored_(source, name, table, restore),
        buffers_(buffers) {}

  /// Collective. Checks the table's tensors and makes room for them; it changes no row.
  void prepare() {
    buffers_.reserve(piece_rows_, table_.format());
    source_.with_part(
        0, [&](SourcePart& part) { std::tie(seed_, steps_) = stored_.seed_and_steps(part); });

    const Index rounds = ceil_div(source_.parts(), ranks_.size);
    std::vector<Counts> counted(to_size(rounds * ranks_.size));  // [round, owner]
    for (Index number = ranks_.rank; number < source_.parts(); number += ranks_.size) {
      Counts* const by_owner = &counted[to_size(number / ranks_.size * ranks_.size)];
      source_.with_part(number, [&](SourcePart& part) {
        check_and_count(part, stored_.rows_in(part), by_owner, &Counts::rows);
        check_and_count(part, stored_.waiting_in(part), by_owner, &Counts::waiting);
        part.require_fit(table_.type().element, name_ + suffix::rows);
      });
    }
    const std::vector<Counts> all = ranks_.gather_values(counted);
    Counts total;
    for (Index number = 0; number < source_.parts(); ++number) {
      const Index counter = number % ranks_.size;
      const Counts own =
          all[to_size((counter * rounds + number / ranks_.size) * ranks_.size + ranks_.rank)];
      if (own.rows + own.waiting == 0) continue;
      total = {total.rows + own.rows, total.waiting + own.waiting};
      source_.with_part(number, [&](SourcePart& part) {
        if (own.rows > 0) shares_.push_back({number, own.rows, stored_.rows_in(part)});
        if (own.waiting > 0) shares_.push_back({number, own.waiting, stored_.waiting_in(part)});
      });
    }
    require_distinct_keys(total.rows + total.waiting);
    const std::string op = ranks_.op + (": " + in_quotes(name_));
    table_.reserve_import(op.c_str(), total.rows, total.waiting, piece_rows_);
  }

  /// Replaces the table's contents.
  void fill() {
    table_.restart(seed_, steps_, {ranks_.rank, ranks_.size});
    for (const Share& share : shares_) {
      source_.with_part(share.part, [&](SourcePart& part) { append(part, share); });
    }
  }

 private:
  struct Counts {
    Index rows = 0;
    Index waiting = 0;
  };

  // The rows or the waiting keys of one part, of which some are this rank's.
  struct Share {
    Index part;
    Index own;
    KeyColumns columns;
  };

  bool owns(std::uint64_t key) const { return owner_of(key, ranks_.size) == ranks_.rank; }

  // Returns the piece of a column of 64-bit numbers that starts at `first`, or nothing.
  template <class T>
  std::span<T> read_numbers(SourcePart& part, const StoredTensor* column, Index first,
                            std::vector<T>& buffer) const {
    if (column == nullptr) return {};
    const Index count = lesser(piece_rows_, column->shape[0] - first);
    part.read(column->offset + first * 8, buffer.data(), count * 8);
    return {buffer.data(), to_size(count)};
  }

  // Reads and checks the idle times and counts of the piece that starts at `first`.
  KeyedPiece read_ages(SourcePart& part, const KeyColumns& columns, Index first) {
    const std::span idle = read_numbers(part, columns.idle_steps, first, buffers_.idle_steps);
    const std::span counts = read_numbers(part, columns.counts, first, buffers_.counts);
    for (const Index steps : idle) {
      if (is_below(steps, steps_ + 1)) continue;
      const char* const end = counts.empty() ? suffix::idle_steps : suffix::waiting_idle_steps;
      refuse_file(part.path, in_quotes(name_ + end), " holds ", steps, ", but the table has taken ",
                  steps_, " steps");
    }
    for (const Index count : counts) {
      if (count >= 1) continue;
      refuse_file(part.path, in_quotes(name_ + suffix::waiting_counts), " holds ", count,
                  ", but a waiting key has been named at least once");
    }
    return {.idle_steps = idle.data(), .counts = counts.data()};
  }

  void check_and_count(SourcePart& part, const KeyColumns& columns, Counts* by_owner,
                       Index Counts::* kind) {
    if (ranks_.size == 1) by_owner->*kind = columns.count();
    for (Index first = 0; first < columns.count(); first += piece_rows_) {
      read_ages(part, columns, first);
      if (ranks_.size == 1) continue;
      for (const std::uint64_t key : read_numbers(part, columns.keys, first, buffers_.keys)) {
        ++(by_owner[owner_of(key, ranks_.size)].*kind);
      }
    }
  }

  // Both occurrences of a key have one owner, so each rank looks at its own keys alone.
  void require_distinct_keys(Index own_keys) {
    const auto read_keys = [&](const TakeKeys& take) {
      for (const Share& share : shares_) {
        source_.with_part(share.part, [&](SourcePart& part) { read_own_keys(part, share, take); });
      }
    };
    if (const std::optional<std::uint64_t> key = repeated_key(own_keys, read_keys)) {
      refuse_file(source_.index(), in_quotes(name_), " has the key ", *key,
                  " twice, among its rows and its waiting keys");
    }
  }

  void read_own_keys(SourcePart& part, const Share& share, const TakeKeys& take) {
    const auto is_foreign = [&](std::uint64_t key) { return !owns(key); };
    for (Index first = 0; first < share.columns.count(); first += piece_rows_) {
      const std::span keys = read_numbers(part, share.columns.keys, first, buffers_.keys);
      const bool all_own = share.own == share.columns.count();
      take({keys.begin(),
            all_own ? keys.end() : std::remove_if(keys.begin(), keys.end(), is_foreign)});
    }
  }

  // Moves this rank's keys to the front of the piece, and returns how many they are.
  Index keep_own(const KeyedPiece& piece, Index count) const {
    Index kept = 0;
    for (Index at = 0; at < count; ++at) {
      if (!owns(piece.keys[at])) continue;
      const auto move = [at, kept](void* column, Index bytes) {
        auto* const items = static_cast<std::byte*>(column);
        if (items != nullptr)
          std::memmove(items + kept * bytes, items + at * bytes, to_size(bytes));
      };
      move(piece.keys, 8);
      move(piece.idle_steps, 8);
      move(piece.counts, 8);
      move(piece.weights, table_.format().weights);
      move(piece.state, table_.format().state);
      ++kept;
    }
    return kept;
  }

  void append(SourcePart& part, const Share& share) {
    const KeyColumns& columns = share.columns;
    const Index width = table_.options().width;
    const Index state_bytes = table_.format().state;
    Index left = share.own;
    for (Index first = 0; first < columns.count(); first += piece_rows_) {
      KeyedPiece piece = read_ages(part, columns, first);
      const Index count = std::ssize(read_numbers(part, columns.keys, first, buffers_.keys));
      piece.keys = buffers_.keys.data();
      if (columns.weights != nullptr) {
        piece.weights = buffers_.weights.data();
        part.read_as(table_.type().element, *columns.weights, first * width, count * width,
                     piece.weights);
      }
      if (columns.state != nullptr) {
        piece.state = buffers_.state.data();
        part.read(columns.state->offset + first * state_bytes, piece.state, count * state_bytes);
      }
      const Index own = share.own == columns.count() ? count : keep_own(piece, count);
      if (own > left) break;  // these are not the keys that were checked
      const bool are_rows = columns.weights != nullptr;
      if ((are_rows ? table_.import_rows(own, piece) : table_.import_waiting(own, piece)) < own)
        break;
      left -= own;
    }
    if (left != 0) refuse_file(part.path, "it changed while it was read");
  }

  AnyRanks& ranks_;
  Source& source_;
  const std::string& name_;
  KeyedStore& table_;
  StoredTable stored_;
  RowBuffers& buffers_;
  Index piece_rows_ = greater(piece_bytes / table_.format().whole, 1);
  std::uint64_t seed_ = 0;
  Index steps_ = 0;
  std::vector<Share> shares_;
};

}  // namespace rankops::detail
