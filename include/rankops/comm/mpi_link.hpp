// Non-blocking MPI on a private communicator, with errors as exceptions and a limit on every wait.
#pragma once

#include <mpi.h>

#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "rankops/comm/options.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail {

class MpiLink {
 public:
  /// Whose memory a message lies in: the owner's of this link, which outlives a failure, or that of
  /// its caller.
  enum class Memory : std::uint8_t { own, callers };

  /// Local: `connect` comes next.
  MpiLink(MPI_Comm parent, std::chrono::milliseconds timeout) : timeout_(timeout) {
    int initialized = 0;
    MPI_Initialized(&initialized);
    if (initialized == 0 || finalized()) {
      fail<CommError>(op, "MPI must be running: construct it between MPI_Init and MPI_Finalize");
    }
    if (parent == MPI_COMM_NULL) fail<CommError>(op, "the communicator is MPI_COMM_NULL");
    int is_inter = 0;
    check("MPI_Comm_test_inter", MPI_Comm_test_inter(parent, &is_inter));
    if (is_inter != 0) fail<CommError>(op, "the communicator must not be an intercommunicator");
    check("MPI_Comm_rank", MPI_Comm_rank(parent, &rank_));
    check("MPI_Comm_size", MPI_Comm_size(parent, &size_));
    pending_.reserve(4 * to_size(size_));  // so that nothing allocates later, closing least of all
  }

  /// Collective over `parent`.
  void connect(MPI_Comm parent) {
    // On the heap, and left there on a timeout, when MPI may yet write to it.
    auto* const duplicate = new MPI_Comm(MPI_COMM_NULL);
    check("MPI_Comm_idup", MPI_Comm_idup(parent, duplicate, add(any_rank, false, Memory::own)));
    wait();
    comm_ = *std::unique_ptr<MPI_Comm>(duplicate);
    check("MPI_Comm_set_errhandler", MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN));
  }

  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  /// A closed communicator is never freed, so that a late message cannot reach its successor.
  ~MpiLink() {
    if (comm_ != MPI_COMM_NULL && !closed_ && !finalized()) MPI_Comm_free(&comm_);
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool closed() const { return closed_; }

  void require_open() const {
    if (closed_) {
      fail<CommError>(op, "an earlier failure closed the communicator: ",
                      why_closed_.empty() ? "this rank gave up" : why_closed_.c_str());
    }
    if (finalized()) fail<CommError>(op, "MPI_Finalize has been called");
  }

  /// Tag 0 is taken.
  void send(const void* data, int bytes, int peer, int tag, Memory memory) {
    check("MPI_Isend",
          MPI_Isend(data, bytes, MPI_BYTE, peer, tag, comm_, add(peer, false, memory)));
  }

  void receive(void* data, int bytes, int peer, int tag, Memory memory) {
    check("MPI_Irecv", MPI_Irecv(data, bytes, MPI_BYTE, peer, tag, comm_, add(peer, true, memory)));
  }

  void all_reduce_sum(const void* send, void* receive, int count, MPI_Datatype type) {
    check("MPI_Iallreduce",
          MPI_Iallreduce(send == receive ? MPI_IN_PLACE : send, receive, count, type, MPI_SUM,
                         comm_, add(any_rank, false, Memory::callers)));
  }

  /// Completes all that was started. If a rank has given up, transfers with the others still end
  /// first, so that MPI keeps as few buffers as possible.
  void wait() {
    const Deadline deadline = deadline_after(timeout_);
    std::optional<int> quitter;
    for (Pending& pending : pending_) {
      if (const std::optional<int> peer = complete(pending, deadline)) quitter = peer;
    }
    if (quitter) give_up("rank ", *quitter, " gave up, after a timeout, an error or close()");
    pending_.clear();
  }

  /// Drops all that was started, and tells the other ranks. Returns whether MPI may go on using
  /// the caller's memory.
  bool close() noexcept {
    if (std::exchange(closed_, true) || finalized()) return false;
    for (int peer = 0; peer < size_ && comm_ != MPI_COMM_NULL; ++peer) {
      if (peer == rank_) continue;
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, farewell_tag, comm_, add(peer, false, Memory::own));
    }
    bool in_flight = false;
    for (Pending& pending : pending_) {
      if (pending.request == MPI_REQUEST_NULL) continue;
      in_flight |= pending.memory == Memory::callers;
      if (pending.peer == any_rank) continue;  // a collective can be neither cancelled nor freed
      if (pending.is_receive) MPI_Cancel(&pending.request);
      MPI_Request_free(&pending.request);
    }
    pending_.clear();
    return in_flight;
  }

  /// Closes, and throws the reason.
  template <class... Pieces>
  [[noreturn]] void give_up(const Pieces&... why) {
    const bool in_flight = close();
    try {
      std::ostringstream text;
      (text << ... << why);
      why_closed_ = text.str();
      if (in_flight) {
        fail<InFlightError>(op, why_closed_.c_str(),
                            "; the communicator is now closed, and MPI may still use the call's "
                            "tensors");
      }
      fail<CommError>(op, why_closed_.c_str(), "; the communicator is now closed");
    } catch (const std::bad_alloc&) {
      if (in_flight) throw InFlightError(lost_transfer_);
      throw;
    }
  }

 private:
  static constexpr const char* op = "MpiComm";
  static constexpr int any_rank = MPI_ANY_SOURCE;
  static constexpr int farewell_tag = 0;

  struct Pending {
    MPI_Request request;
    int peer;
    bool is_receive;
    Memory memory;
  };

  static bool finalized() {
    int done = 0;
    MPI_Finalized(&done);
    return done != 0;
  }

  MPI_Request* add(int peer, bool is_receive, Memory memory) {
    return &pending_.emplace_back(Pending{MPI_REQUEST_NULL, peer, is_receive, memory}).request;
  }

  void check(const char* call, int status) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(status, text, &length);
    give_up(call, " failed: ", text);
  }

  // Returns the rank that will never complete the request, if there is one.
  std::optional<int> complete(Pending& pending, Deadline deadline) {
    for (int done = 0;; std::this_thread::yield()) {
      for (int poll = 0; poll < 64; ++poll) {
        check("MPI_Test", MPI_Test(&pending.request, &done, MPI_STATUS_IGNORE));
        if (done != 0) return std::nullopt;
      }
      if (comm_ != MPI_COMM_NULL) {
        MPI_Status farewell;
        check("MPI_Iprobe", MPI_Iprobe(pending.peer, farewell_tag, comm_, &done, &farewell));
        if (done != 0) {  // it may have done its part first, and that may have come with the probe
          check("MPI_Test", MPI_Test(&pending.request, &done, MPI_STATUS_IGNORE));
          return done != 0 ? std::nullopt : std::optional(farewell.MPI_SOURCE);
        }
      }
      if (std::chrono::steady_clock::now() > deadline) time_out(pending.peer);
    }
  }

  [[noreturn]] void time_out(int peer) {
    constexpr const char* late = " did not arrive within the timeout of ";
    if (peer != any_rank) give_up("rank ", peer, late, timeout_.count(), " ms");
    give_up("a rank", late, timeout_.count(), " ms",
            comm_ != MPI_COMM_NULL ? ""
                                   : "; MPI cannot cancel the duplication, so the parent "
                                     "communicator must not be used for another collective");
  }

  std::chrono::milliseconds timeout_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  std::vector<Pending> pending_;
  bool closed_ = false;
  std::string why_closed_;
  // Made beforehand, as callers free their buffers after any other exception. A copy cannot fail.
  InFlightError lost_transfer_{"MpiComm: a transfer failed; the communicator is now closed"};
};

}  // namespace rankops::detail
