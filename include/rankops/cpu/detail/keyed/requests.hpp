// The first half of a pull, an assignment or an erasure: each distinct key goes to its owner.
#pragma once

#include <cmath>

#include "rankops/cpu/detail/keyed/table_values.hpp"
#include "rankops/cpu/detail/ranks/joint_exchange.hpp"
#include "rankops/cpu/detail/tables/ids_by_owner.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"

namespace rankops::detail {

inline IdsByOwner asked_keys(Workspace& work, const IndexView<Host>& batch,
                             std::optional<std::uint64_t> padding, int nranks) {
  const auto is_padding = [pads = padding.has_value(),
                           skipped = static_cast<Index>(padding.value_or(0))](Index key) {
    return key == skipped && pads;
  };
  const auto owner = [nranks](Index key) {
    return owner_of(static_cast<std::uint64_t>(key), nranks);
  };
  return {work, {read_bits(work, batch), to_size(batch.size())}, batch.size(), is_padding, nranks,
          owner};
}

/// One table's keys in a call: those that this rank asks for, and those that all ranks ask of it.
struct Request {
  IdsByOwner asked;
  NamedKeys incoming{};

  /// What goes with each key to its owner, or comes back from there.
  Shipment to_owners(const void* send, void* receive, Index item_bytes) const {
    return {send,       asked.starts(),
            receive,    incoming.starts,
            item_bytes, asked.batch_size() + incoming.most};
  }
  Shipment from_owners(const void* send, void* receive, Index item_bytes) const {
    return {send,           incoming.starts, receive,
            asked.starts(), item_bytes,      asked.batch_size() + incoming.most};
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
    const IdsByOwner& asked = requests[to_size(at % count)].asked;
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

/// Agrees on the call, sends the keys, and fills in each request's incoming keys. It leaves the
/// ranks in a new preparation, and returns a number that names this call on all of them.
template <Communicator C>
std::uint64_t send_keys(Ranks<C>& ranks, const AllToAll<C>& exchange, std::span<Request> requests) {
  if (ranks.size == 1) {
    for (auto& [asked, incoming] : requests)
      incoming = {asked.keys(), asked.starts(), asked.count(), asked.batch_size()};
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
    request.incoming = {keys, starts, starts[ranks.size], most};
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
