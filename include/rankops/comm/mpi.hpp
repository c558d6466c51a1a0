// Ranks as MPI processes. Link rankops::mpi.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "rankops/comm/communicator.hpp"
#include "rankops/comm/mpi_link.hpp"

namespace rankops {

struct MpiOptions {
  /// As in `CommOptions`. It limits each wait for other ranks, the constructor's too.
  std::chrono::milliseconds timeout = CommOptions{}.timeout;
  /// The longest single message, since MPI counts in `int`. The same on all ranks.
  Index chunk_bytes = Index{1} << 30U;
};

namespace detail {

template <class T>
concept MpiSummable = std::same_as<T, float> || std::same_as<T, double> ||
                      std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;

}  // namespace detail

/// Works on its own duplicate of a communicator, so it leaves the caller's messages and error
/// handler alone. It neither starts nor ends MPI. Constructing one is collective; if that
/// times out, `comm` is left with a collective pending and must not be used for another.
class MpiComm {
 public:
  explicit MpiComm(MPI_Comm comm, const MpiOptions& options = {})
      : chunk_bytes_(checked(options).chunk_bytes),
        link_(comm, options.timeout),
        transfers_(detail::to_size(size())),
        greetings_(new Greeting[2 * detail::to_size(size())]) {
    link_.connect(comm);  // last: a rank that failed after it would leave the others connected
  }

  MpiComm(const MpiComm&) = delete;
  MpiComm& operator=(const MpiComm&) = delete;

  ~MpiComm() {
    // After a failure MPI may still read greetings that were never received.
    if (link_.closed()) static_cast<void>(greetings_.release());
  }

  int rank() const { return link_.rank(); }
  int size() const { return link_.size(); }

  /// See `ClosableCommunicator`. The other ranks close theirs when they next wait for this one.
  void close() noexcept { link_.close(); }
  bool closed() const { return link_.closed(); }

  /// See `Communicator`.
  void all_gather(Cpu& cpu, const void* send, void* receive, std::span<const Index> bytes) {
    using detail::to_size;
    detail::check_or_close(*this,
                           [&] { detail::checked_total("MpiComm::all_gather", bytes, size()); });
    const Index own_bytes = bytes[to_size(rank())];
    auto* next = static_cast<std::byte*>(receive);
    for (std::size_t peer = 0; peer < bytes.size(); next += bytes[peer++]) {
      transfers_[peer] = {send, own_bytes, next, bytes[peer]};
    }
    void* const own = std::exchange(transfers_[to_size(rank())], {}).receive;
    all_to_all(cpu, transfers_);
    if (own_bytes > 0) std::memcpy(own, send, to_size(own_bytes));
  }

  /// See `AllToAllCommunicator`.
  void all_to_all(Cpu& /*cpu*/, std::span<const Transfer> transfers) {
    using detail::to_size;
    detail::check_or_close(*this, [&] {
      detail::check_per_rank("MpiComm::all_to_all", "transfers", transfers.size(), size());
    });
    const auto with = [&](int peer) { return transfers[to_size(peer)]; };
    greet(with, /*is_sum=*/false);
    // What the greetings did not carry.
    const auto rest_with = [&](int peer) {
      Transfer rest = with(peer);
      if (is_enclosed(rest.send_bytes)) rest.send_bytes = 0;
      if (is_enclosed(rest.receive_bytes)) rest.receive_bytes = 0;
      return rest;
    };
    Index longest = 0;
    for_peers([&](int peer) {
      const Transfer rest = rest_with(peer);
      longest = detail::greater(longest, detail::greater(rest.send_bytes, rest.receive_bytes));
    });
    for (Index done = 0; done < longest; done += chunk_bytes_) {
      for_peers([&](int peer) { start_chunk(rest_with(peer), peer, done); });
      link_.wait();
    }
    if (longest > 0) vouch(rest_with);
  }

  /// See `NativeSumCommunicator`: MPI's own sum, in an order that MPI chooses.
  template <detail::MpiSummable T>
  void all_reduce_sum(Cpu& /*cpu*/, const T* send, T* receive, Index count) {
    const Index bytes = count * detail::bytes_of<T>;
    const auto with = [&](int /*peer*/) { return Transfer{send, bytes, receive, bytes}; };
    greet(with, /*is_sum=*/true);
    const Index chunk = detail::greater(1, chunk_bytes_ / detail::bytes_of<T>);
    MPI_Datatype type = std::floating_point<T> ? (sizeof(T) == 4 ? MPI_FLOAT : MPI_DOUBLE)
                                               : (sizeof(T) == 4 ? MPI_INT32_T : MPI_INT64_T);
    for (Index done = 0; done < count; done += chunk) {
      const auto elements = static_cast<int>(detail::lesser(chunk, count - done));
      link_.all_reduce_sum(send + done, receive + done, elements, type);
      link_.wait();
    }
    vouch(with);
  }

 private:
  using Memory = detail::MpiLink::Memory;

  static constexpr int greeting_tag = 1;
  static constexpr int data_tag = 2;
  static constexpr int vouch_tag = 3;
  static constexpr Index most_enclosed = 512;  // more than a header of `check_ranks`

  struct Greeting {
    Index sends = 0;
    Index expects = 0;
    std::int32_t chunk_bytes = 0;
    std::int32_t is_sum = 0;
    std::byte enclosed[most_enclosed];  // a short transfer, which then takes no second message
  };

  bool is_enclosed(Index bytes) const { return bytes <= most_enclosed && bytes <= chunk_bytes_; }

  static const MpiOptions& checked(const MpiOptions& options) {
    detail::check("MpiComm", CommOptions{options.timeout});
    detail::require(
        options.chunk_bytes >= 1 && options.chunk_bytes <= std::numeric_limits<int>::max(),
        "MpiComm", "chunk_bytes must lie in [1, 2^31)", "chunk_bytes", options.chunk_bytes);
    return options;
  }

  // Each rank starts at its own neighbour, so that they do not all call on rank 0 first.
  template <std::invocable<int> Visit>
  void for_peers(const Visit& visit) const {
    for (int step = 1; step < size(); ++step) visit((rank() + step) % size());
  }

  // MPI cannot take back a send. So the caller's buffers are only handed to it once every rank has
  // arrived, with matching sizes: a rank that comes too late then finds nothing to read or write.
  template <std::invocable<int> TransferWith>
  void greet(const TransferWith& with, bool is_sum) {
    link_.require_open();
    Greeting* const ours = greetings_.get();
    Greeting* const theirs = ours + size();
    const auto enclosed_of = [&](Index bytes) {
      return !is_sum && bytes > 0 && is_enclosed(bytes) ? detail::to_size(bytes) : 0;
    };
    for_peers([&](int peer) {
      const Transfer transfer = with(peer);
      Greeting& our = ours[peer];
      our.sends = transfer.send_bytes;
      our.expects = transfer.receive_bytes;
      our.chunk_bytes = static_cast<std::int32_t>(chunk_bytes_);
      our.is_sum = is_sum ? 1 : 0;
      const std::size_t enclosed = enclosed_of(our.sends);
      if (enclosed > 0) std::memcpy(our.enclosed, transfer.send, enclosed);
      link_.receive(&theirs[peer], sizeof(Greeting), peer, greeting_tag, Memory::own);
      link_.send(&our, static_cast<int>(offsetof(Greeting, enclosed) + enclosed), peer,
                 greeting_tag, Memory::own);
    });
    link_.wait();
    for_peers([&](int peer) {
      const Greeting& our = ours[peer];
      const Greeting& their = theirs[peer];
      if (our.chunk_bytes != their.chunk_bytes) {
        link_.give_up("ranks must agree on chunk_bytes, but rank ", rank(), " has ",
                      our.chunk_bytes, " and rank ", peer, " has ", their.chunk_bytes);
      }
      if (our.is_sum != their.is_sum || our.sends != their.expects || our.expects != their.sends) {
        link_.give_up("ranks must make the same call, but rank ", rank(), " sends ", our.sends,
                      " bytes and expects ", our.expects, ", and rank ", peer, " sends ",
                      their.sends, " and expects ", their.expects);
      }
    });
    for_peers([&](int peer) {
      const std::size_t enclosed = enclosed_of(theirs[peer].sends);
      if (enclosed > 0) std::memcpy(with(peer).receive, theirs[peer].enclosed, enclosed);
    });
  }

  // A sender that gave up in mid-transfer may have reused its memory before we read it. So bytes
  // only count once their sender says that it saw the transfer end.
  template <std::invocable<int> TransferWith>
  void vouch(const TransferWith& with) {
    for_peers([&](int peer) {
      const Transfer transfer = with(peer);
      if (transfer.receive_bytes > 0) link_.receive(nullptr, 0, peer, vouch_tag, Memory::own);
      if (transfer.send_bytes > 0) link_.send(nullptr, 0, peer, vouch_tag, Memory::own);
    });
    link_.wait();
  }

  void start_chunk(const Transfer& transfer, int peer, Index done) {
    const auto chunk_of = [&](Index bytes) {
      return static_cast<int>(detail::lesser(chunk_bytes_, bytes - done));
    };
    if (done < transfer.receive_bytes) {
      link_.receive(static_cast<std::byte*>(transfer.receive) + done,
                    chunk_of(transfer.receive_bytes), peer, data_tag, Memory::callers);
    }
    if (done < transfer.send_bytes) {
      link_.send(static_cast<const std::byte*>(transfer.send) + done, chunk_of(transfer.send_bytes),
                 peer, data_tag, Memory::callers);
    }
  }

  Index chunk_bytes_;
  detail::MpiLink link_;
  std::vector<Transfer> transfers_;
  std::unique_ptr<Greeting[]> greetings_;  // ours to each rank, then theirs
};

}  // namespace rankops
