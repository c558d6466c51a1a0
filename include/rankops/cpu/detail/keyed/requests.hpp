// The first half of a pull, an assignment or an erasure: each distinct key goes to its owner.
#pragma once

#include <cmath>

#include "rankops/cpu/detail/keyed/table_values.hpp"
#include "rankops/cpu/detail/ranks/joint_exchange.hpp"
#include "rankops/cpu/detail/tables/resolve.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"

namespace rankops::detail {

/// A batch's distinct keys, in the order of their owners, and then of their first appearance.
class AskedKeys {
 public:
  AskedKeys(Workspace& work, const IndexView<Host>& batch, std::optional<std::uint64_t> padding,
            int nranks)
      : batch_size_(batch.size()) {
    distinct_ = IdNumbering(work, batch_size_, batch_size_)(
        read_bits(work, batch), batch_size_,
        [pads = padding.has_value(), skipped = static_cast<Index>(padding.value_or(0))](Index key) {
          return key == skipped && pads;
        });
    keys_ = reinterpret_cast<const std::uint64_t*>(distinct_.ids);
    if (nranks > 1) {
      sort_by_owner(work, nranks);
    } else {
      starts_ = new (work.take<Index>(2)) Index[2]{0, count()};
    }
  }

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
  DistinctIds distinct_;
  const std::uint64_t* keys_ = nullptr;
  const Index* starts_ = nullptr;
  const Index* place_of_ = nullptr;  // by a key's number; null if that is its place
};

/// One table's keys in a call: those that this rank asks for, and those that it serves.
struct Request {
  AskedKeys asked;
  NamedKeys served{};

  /// What goes with each key to its owner, or comes back from there.
  Shipment to_owners(const void* send, void* receive, Index item_bytes) const {
    return {send,          asked.starts(), receive,
            served.starts, item_bytes,     asked.batch_size() + served.most};
  }
  Shipment from_owners(const void* send, void* receive, Index item_bytes) const {
    return {send,           served.starts, receive,
            asked.starts(), item_bytes,    asked.batch_size() + served.most};
  }
};

/// How many of a batch's keys one rank may own, unless chance is off by six deviations. Scratch is
/// sized by this, so that it all but surely depends on the batches' sizes alone.
inline Index likely_share(Index batch_size, int nranks) {
  const Index even = batch_size / nranks;
  return lesser(batch_size,
                even + 6 * static_cast<Index>(std::sqrt(static_cast<double>(even))) + 16);
}

/// What an owner learns of each rank's batch before the keys come.
struct Notice {
  Index keys;
  Index batch_size;
  std::uint64_t ticket;  // names the call
};

/// Agrees on the call, and returns the notices of all ranks, [P, requests].
template <Communicator C>
const Notice* exchange_notices(Ranks<C>& ranks, const AllToAll<C>& exchange,
                               std::span<const Request> requests) {
  const Index count = std::ssize(requests);
  Workspace& work = ranks.work;
  Notice* const sent = work.take<Notice>(ranks.size * count);
  Notice* const received = work.take<Notice>(ranks.size * count);
  const std::uint64_t ticket = serial_of(sent);
  for (Index at = 0; at < ranks.size * count; ++at) {
    const AskedKeys& asked = requests[to_size(at % count)].asked;
    const Index* const start = asked.starts() + at / count;
    received[at] = sent[at] = {start[1] - start[0], asked.batch_size(), ticket};
  }
  ranks.agree();
  exchange([&](int peer) {
    const Index bytes = count * bytes_of<Notice>;
    return Transfer{sent + peer * count, bytes, received + peer * count, bytes};
  });
  ranks.prepare_more();
  return received;
}

/// Agrees on the call, sends the keys, and fills in what each request serves. It leaves the ranks
/// in a new preparation, and returns a number that names this call on all of them.
template <Communicator C>
std::uint64_t send_keys(Ranks<C>& ranks, const AllToAll<C>& exchange, std::span<Request> requests) {
  if (ranks.size == 1) {
    for (auto& [asked, served] : requests)
      served = {asked.keys(), asked.starts(), asked.count(), asked.batch_size()};
    return 0;
  }
  Workspace& work = ranks.work;
  const Index count = std::ssize(requests);
  const Notice* const notices = exchange_notices<C>(ranks, exchange, requests);
  Shipment* const shipments = work.take<Shipment>(count);
  for (Index at = 0; Request & request : requests) {
    Index* const starts = work.take<Index>(ranks.size + 1);
    Index likely = starts[0] = 0;
    for (int peer = 0; peer < ranks.size; ++peer) {
      starts[peer + 1] = starts[peer] + notices[peer * count + at].keys;
      likely += likely_share(notices[peer * count + at].batch_size, ranks.size);
    }
    const Index most = greater(starts[ranks.size], likely);
    auto* const keys = work.take<std::uint64_t>(most);
    request.served = {keys, starts, starts[ranks.size], most};
    std::copy_n(request.asked.keys() + request.asked.starts()[ranks.rank],
                starts[ranks.rank + 1] - starts[ranks.rank], keys + starts[ranks.rank]);
    shipments[at++] = request.to_owners(request.asked.keys(), keys, bytes_of<std::uint64_t>);
  }
  const JointExchange<C> ship(ranks, exchange, {shipments, requests.size()});
  ranks.agree();
  ship();
  ranks.prepare_more();
  return count > 0 ? notices[0].ticket : 0;
}

}  // namespace rankops::detail
