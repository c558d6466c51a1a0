// Exchanges in which each pair of ranks has data of its own, on any communicator.
#pragma once

#include <cstring>

#include "rankops/cpu/detail/ranks/ranks.hpp"

namespace rankops::detail {

/// The communicator of a call that has none.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void all_to_all(Cpu& /*cpu*/, std::span<const Transfer> /*transfers*/) {}
  static void all_gather(Cpu& /*cpu*/, const void* send, void* receive,
                         std::span<const Index> bytes) {
    if (bytes[0] > 0) std::memcpy(receive, send, to_size(bytes[0]));
  }
};

/// The communicator's `all_to_all`, or else one made of `all_gather`, in which every rank gets
/// what any sends. That goes in pieces, so its scratch does not depend on the data.
template <Communicator C>
class AllToAll {
 public:
  explicit AllToAll(Ranks<C>& ranks) : ranks_(ranks) {
    if constexpr (!AllToAllCommunicator<C>) {
      const Index size = ranks.size;
      sizes_ = ranks.work.template take<Index>((size + 1) * size);
      pieces_ = ranks.work.template take<std::byte>(size * piece_bytes());
    }
  }

  /// Makes transfer_with(q) with each other rank q.
  template <std::invocable<int> TransferWith>
  void operator()(const TransferWith& transfer_with) const {
    const int size = ranks_.size;
    if (size == 1) return;
    if constexpr (AllToAllCommunicator<C>) {
      ranks_.all_to_all(transfer_with);
    } else {
      Index* const own = sizes_ + Index{size} * size;
      for (int shift = 0; shift < size; ++shift) {
        own[shift] = shift == 0 ? 0 : transfer_with((ranks_.rank + shift) % size).send_bytes;
      }
      ranks_.all_gather(own, sizes_, [&](int /*rank*/) { return size * bytes_of<Index>; });
      for (int shift = 1; shift < size; ++shift) {
        pass_on(shift, transfer_with((ranks_.rank + shift) % size).send,
                transfer_with(source_at(shift)));
      }
    }
  }

  /// Sends each other rank q the items [sent[q], sent[q + 1]) of `send`, and puts those from it at
  /// [received[q], received[q + 1]) of `receive`.
  void operator()(const void* send, const Index* sent, void* receive, const Index* received,
                  Index item_bytes) const {
    (*this)([&](int peer) {
      return Transfer{static_cast<const std::byte*>(send) + sent[peer] * item_bytes,
                      (sent[peer + 1] - sent[peer]) * item_bytes,
                      static_cast<std::byte*>(receive) + received[peer] * item_bytes,
                      (received[peer + 1] - received[peer]) * item_bytes};
    });
  }

 private:
  Index piece_bytes() const { return greater(exchange_bytes / ranks_.size, 4096); }
  int source_at(int shift) const { return (ranks_.rank + ranks_.size - shift) % ranks_.size; }

  /// Every rank sends to the one `shift` places after it.
  void pass_on(int shift, const void* send, const Transfer& incoming) const {
    const auto size_from = [&](int rank) { return sizes_[Index{rank} * ranks_.size + shift]; };
    const int source = source_at(shift);
    if (size_from(source) != incoming.receive_bytes) {
      fail<Error>(ranks_.op, "rank ", source, " sends ", size_from(source), " bytes, but rank ",
                  ranks_.rank, " expects ", incoming.receive_bytes);
    }
    Index longest = 0;
    for (int rank = 0; rank < ranks_.size; ++rank) longest = greater(longest, size_from(rank));
    for (Index done = 0; done < longest; done += piece_bytes()) {
      const auto piece_from = [&](int rank) {
        return greater(lesser(size_from(rank) - done, piece_bytes()), 0);
      };
      ranks_.all_gather(static_cast<const std::byte*>(send) + lesser(done, size_from(ranks_.rank)),
                        pieces_, piece_from);
      if (piece_from(source) == 0) continue;
      Index start = 0;
      for (int rank = 0; rank < source; ++rank) start += piece_from(rank);
      std::memcpy(static_cast<std::byte*>(incoming.receive) + done, pieces_ + start,
                  to_size(piece_from(source)));
    }
  }

  Ranks<C>& ranks_;
  Index* sizes_ = nullptr;  // [P, P] by sender and shift, and then this rank's
  std::byte* pieces_ = nullptr;
};

}  // namespace rankops::detail
