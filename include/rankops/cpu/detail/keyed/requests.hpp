// The first half of a pull or an assignment: each distinct key goes to the rank that owns it.
#pragma once

#include <cmath>

#include "rankops/cpu/detail/keyed/pull_state.hpp"
#include "rankops/cpu/detail/keyed/table_values.hpp"
#include "rankops/cpu/detail/ranks/all_to_all.hpp"
#include "rankops/cpu/detail/tables/distinct_ids.hpp"
#include "rankops/cpu/detail/tables/resolve.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"

namespace rankops::detail {

/// The pipeline of tables carries all 64 bits of a key in an Index.
inline const std::uint64_t* as_keys(const Index* bits) {
  return reinterpret_cast<const std::uint64_t*>(bits);
}

/// A batch's distinct keys, in the order of their owners, and then of their first appearance.
class AskedKeys {
 public:
  AskedKeys(Workspace& work, const IndexView<Host>& batch, std::optional<std::uint64_t> padding,
            int nranks)
      : batch_size_(batch.size()), one_owner_{0, 0} {
    distinct_ = IdNumbering(work, batch_size_, batch_size_)(
        read_bits(work, batch), batch_size_,
        [pads = padding.has_value(), skipped = static_cast<Index>(padding.value_or(0))](Index key) {
          return key == skipped && pads;
        });
    keys_ = as_keys(distinct_.ids);
    one_owner_[1] = distinct_.count;
    if (nranks > 1) sort_by_owner(work, nranks);
  }

  AskedKeys(const AskedKeys&) = delete;
  AskedKeys& operator=(const AskedKeys&) = delete;

  Index batch_size() const { return batch_size_; }
  Index count() const { return distinct_.count; }
  const std::uint64_t* keys() const { return keys_; }

  /// [P + 1]: where each owner's keys start.
  const Index* starts() const { return starts_; }

  /// Sets places[i] to the place of the batch's key i among `keys()`, or to −1 for padding.
  void write_places(Workspace& work, Index* places) const {
    work.for_ranges(batch_size_, static_cast<Cycles>(batch_size_), [&](Range range) {
      const Index* const numbers = distinct_.numbers;
      const Index* const place_of = place_of_;
      if (place_of == nullptr) {
        return copy_matrix<Index>({numbers + range.begin}, {places + range.begin}, 1, range.size());
      }
      for (Index at = range.begin; at < range.end; ++at) places[at] = place_of[numbers[at]];
    });
  }

 private:
  void sort_by_owner(Workspace& work, int nranks) {
    CountingSort sort(work, nranks, 8 * static_cast<Cycles>(batch_size_));
    auto* const sorted = work.take<std::uint64_t>(batch_size_);
    Index* const place_of = work.take<Index>(batch_size_ + 1) + 1;
    place_of[-1] = -1;
    starts_ = sort(
        count(), nranks,
        [keys = keys_, nranks](Range range, const auto& emit) {
          for (Index at = range.begin; at < range.end; ++at) emit(owner_of(keys[at], nranks), at);
        },
        [keys = keys_, sorted, place_of](Index place, Index number) {
          sorted[place] = keys[number];
          place_of[number] = place;
        });
    keys_ = sorted;
    place_of_ = place_of;
  }

  Index batch_size_;
  Index one_owner_[2];
  DistinctIds distinct_;
  const std::uint64_t* keys_ = nullptr;
  const Index* starts_ = one_owner_;
  const Index* place_of_ = nullptr;  // by a key's number; null if that is its place
};

/// The keys that all ranks ask of this one, in rank order. One may come from several.
struct ServedKeys {
  const std::uint64_t* keys = nullptr;
  const Index* starts = nullptr;  // [P + 1]
  Index count = 0;
  Index most = 0;            // at least `count`, and all but surely a function of batch sizes alone
  std::uint64_t ticket = 0;  // names this call, on all ranks
};

/// How many of a batch's keys one rank may own, unless chance is off by six deviations.
inline Index likely_share(Index batch_size, int nranks) {
  const Index even = batch_size / nranks;
  return lesser(batch_size,
                even + 6 * static_cast<Index>(std::sqrt(static_cast<double>(even))) + 16);
}

/// Agrees on the call, and sends the keys. It leaves the ranks in a new preparation.
template <class C>
ServedKeys send_keys(Ranks<C>& ranks, const AllToAll<C>& exchange, const AskedKeys& asked) {
  if (ranks.size == 1) return {asked.keys(), asked.starts(), asked.count(), asked.batch_size()};
  struct Notice {
    Index keys;
    Index batch_size;
    std::uint64_t ticket;
  };
  Workspace& work = ranks.work;
  Notice* const sent = work.take<Notice>(ranks.size);
  Notice* const received = work.take<Notice>(ranks.size);
  Index* const starts = work.take<Index>(ranks.size + 1);
  const std::uint64_t ticket = serial_of(&asked);
  for (int peer = 0; peer < ranks.size; ++peer) {
    sent[peer] = {asked.starts()[peer + 1] - asked.starts()[peer], asked.batch_size(), ticket};
  }
  received[ranks.rank] = sent[ranks.rank];
  ranks.agree();
  exchange([&](int peer) {
    return Transfer{sent + peer, bytes_of<Notice>, received + peer, bytes_of<Notice>};
  });

  ranks.prepare_more();
  Index likely = 0;
  starts[0] = 0;
  for (int peer = 0; peer < ranks.size; ++peer) {
    starts[peer + 1] = starts[peer] + received[peer].keys;
    likely += likely_share(received[peer].batch_size, ranks.size);
  }
  const Index most = greater(starts[ranks.size], likely);
  auto* const keys = work.take<std::uint64_t>(most);
  ranks.agree();
  exchange(asked.keys(), asked.starts(), keys, starts, bytes_of<std::uint64_t>);

  ranks.prepare_more();
  copy_matrix<std::uint64_t>({asked.keys() + asked.starts()[ranks.rank]},
                             {keys + starts[ranks.rank]}, 1, sent[ranks.rank].keys);
  return {keys, starts, starts[ranks.size], most, received[0].ticket};
}

}  // namespace rankops::detail
