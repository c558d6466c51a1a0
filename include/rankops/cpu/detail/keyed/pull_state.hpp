// What a pull leaves behind: the caller's rows, and the way back for their gradients.
#pragma once

#include "rankops/cpu/detail/store/keyed_store.hpp"

namespace rankops::detail {

/// The arrays of a pull, for U distinct keys of this rank and S incoming ones, which it owns.
struct PullArrays {
  Index* ids = nullptr;                    // for each key of the batch
  std::uint64_t* keys = nullptr;           // [U]
  bool* found = nullptr;                   // [U], and after them [S] for what is in transit
  std::byte* rows = nullptr;               // [U, D]
  std::byte* gradients = nullptr;          // [U, D], and after them [S, D] for what is in transit
  std::uint64_t* incoming_keys = nullptr;  // [S]
  Index* records = nullptr;                // [S]; `no_record` for a key that had no row
  Index* asked_starts = nullptr;           // [P + 1]: where this rank's keys for each owner start
  Index* incoming_starts = nullptr;        // [P + 1]: where each rank's keys for this owner start
};

/// Lays those arrays out in one piece of memory. Their sizes follow from the batches' sizes, so
/// other keys need no more, and what a pull does not use it never touches.
class PullLayout {
 public:
  PullLayout(const KeyedStore& table, Index batch_size, Index most_incoming, int nranks) {
    const Index in_transit = nranks > 1 ? most_incoming : 0;  // one rank owns all its keys
    ids_ = add(batch_size, bytes_of<Index>);
    keys_ = add(batch_size, bytes_of<std::uint64_t>);
    found_ = add(batch_size + in_transit, bytes_of<bool>);
    rows_ = add(batch_size, table.format().weights);
    gradients_ = add(batch_size + in_transit, table.format().gradient);
    incoming_keys_ = nranks > 1 ? add(most_incoming, bytes_of<std::uint64_t>) : keys_;
    records_ = add(most_incoming, bytes_of<Index>);
    asked_starts_ = add(Index{nranks} + 1, bytes_of<Index>);
    incoming_starts_ = add(Index{nranks} + 1, bytes_of<Index>);
  }

  Index bytes() const { return bytes_; }

  PullArrays in(std::byte* memory) const {
    return {.ids = reinterpret_cast<Index*>(memory + ids_),
            .keys = reinterpret_cast<std::uint64_t*>(memory + keys_),
            .found = reinterpret_cast<bool*>(memory + found_),
            .rows = memory + rows_,
            .gradients = memory + gradients_,
            .incoming_keys = reinterpret_cast<std::uint64_t*>(memory + incoming_keys_),
            .records = reinterpret_cast<Index*>(memory + records_),
            .asked_starts = reinterpret_cast<Index*>(memory + asked_starts_),
            .incoming_starts = reinterpret_cast<Index*>(memory + incoming_starts_)};
  }

 private:
  Index add(Index count, Index each) {
    if (!product_fits(count, each) || count * each > max_index / 16) throw std::bad_alloc();
    // The spare line keeps the arrays of a batch of 2ⁿ keys out of each other's cache sets.
    return std::exchange(bytes_, bytes_ + round_up(count * each, cache_line) + cache_line);
  }

  Index bytes_ = 0;
  Index ids_, keys_, found_, rows_, gradients_, incoming_keys_, records_, asked_starts_,
      incoming_starts_;
};

struct PullState {
  bool holds_a_pull() const { return is_whole && memory.data() != nullptr; }

  Pages memory;
  Pages larger;  // for a pull that needs more, until that can no longer be refused
  PullArrays arrays;
  Shape shape;  // of the batch's keys
  Index batch_size = 0;
  Index distinct = 0;
  Index width = 0;
  Index most_incoming = 0;  // what scratch is sized by
  Placement placement;
  std::uint64_t table = 0;   // its identity
  std::uint64_t ticket = 0;  // the same on all ranks of one pull
  Index moves = 0;           // the table's, when `records` were found
  bool is_whole = false;     // false while a pull overwrites the arrays
  bool was_pushed = false;
  bool has_rows = false;       // this rank's own too, which bags read where they lie
  bool has_gradients = false;  // if not, a push has to bring the gradient of bags
};

}  // namespace rankops::detail
