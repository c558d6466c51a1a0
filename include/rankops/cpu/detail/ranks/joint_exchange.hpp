// Sends several arrays between all ranks in one exchange.
#pragma once

#include "rankops/cpu/detail/ranks/all_to_all.hpp"

namespace rankops::detail {

/// An array of which each other rank q gets the items [sent[q], sent[q + 1]), and one in which the
/// items from q land at [received[q], received[q + 1]).
struct Shipment {
  const void* send = nullptr;
  const Index* sent = nullptr;
  void* receive = nullptr;
  const Index* received = nullptr;
  Index item_bytes = 0;
  Index most_items = 0;  // at least as many as are sent and received together
};

/// One shipment travels from and to its own arrays. Several are packed into a message for each
/// rank.
template <Communicator C>
class JointExchange {
 public:
  /// Takes the scratch.
  JointExchange(Ranks<C>& ranks, const AllToAll<C>& exchange, std::span<const Shipment> shipments)
      : ranks_(ranks), exchange_(exchange), shipments_(shipments) {
    if (ranks.size == 1 || shipments.size() == 1) return;
    Index bytes = 0;
    for (const Shipment& shipment : shipments) bytes += shipment.most_items * shipment.item_bytes;
    packed_ = ranks.work.template take<std::byte>(bytes);
    starts_ = ranks.work.template take<Index>(2 * (Index{ranks.size} + 1));
  }

  void operator()() const {
    if (ranks_.size == 1) return;
    if (shipments_.size() == 1) {
      const Shipment& only = shipments_[0];
      return exchange_(only.send, only.sent, only.receive, only.received, only.item_bytes);
    }
    Index* const sent = starts_;
    Index* const received = starts_ + ranks_.size + 1;
    for_parts(&Shipment::sent, sent,
              [&](const Shipment& shipment, Index offset, Index at, Index bytes) {
                std::memcpy(packed_ + at, static_cast<const std::byte*>(shipment.send) + offset,
                            to_size(bytes));
              });
    std::byte* const inbox = packed_ + sent[ranks_.size];
    for_parts(&Shipment::received, received, [](const Shipment&, Index, Index, Index) {});
    exchange_(packed_, sent, inbox, received, 1);
    for_parts(&Shipment::received, received,
              [&](const Shipment& shipment, Index offset, Index at, Index bytes) {
                std::memcpy(static_cast<std::byte*>(shipment.receive) + offset, inbox + at,
                            to_size(bytes));
              });
  }

 private:
  // Lays the messages of one direction out, rank after rank, and writes where each starts. It calls
  // visit(shipment, offset in its array, offset among the messages, bytes) for each of their parts.
  template <std::invocable<const Shipment&, Index, Index, Index> Visit>
  void for_parts(const Index* Shipment::* direction, Index* starts, const Visit& visit) const {
    Index at = 0;
    for (int peer = 0; peer < ranks_.size; ++peer) {
      starts[peer] = at;
      if (peer == ranks_.rank) continue;
      for (const Shipment& shipment : shipments_) {
        const Index* const items = shipment.*direction + peer;
        const Index bytes = (items[1] - items[0]) * shipment.item_bytes;
        visit(shipment, items[0] * shipment.item_bytes, at, bytes);
        at += bytes;
      }
    }
    starts[ranks_.size] = at;
  }

  Ranks<C>& ranks_;
  const AllToAll<C>& exchange_;
  std::span<const Shipment> shipments_;
  std::byte* packed_ = nullptr;
  Index* starts_ = nullptr;  // of the messages that are sent, and then of those that are received
};

}  // namespace rankops::detail
