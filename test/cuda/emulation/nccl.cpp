// NCCL's calls as messages between threads. A stream stands still until its messages have come, or
// its communicator is aborted, which the other ranks see as an asynchronous error.
//
// Ranks meet when they are made, and again in their first collective, where they connect. A
// blocking communicator holds the host there, and a non-blocking one answers `ncclInProgress`.
#include <nccl.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace {

enum class Kind : std::uint8_t { point_to_point, all_gather, all_reduce };

/// What both sides of a message must agree on.
struct Signature {
  Kind kind;
  ncclDataType_t type;
  std::size_t count;

  bool operator==(const Signature&) const = default;

  std::size_t bytes() const {
    return count * (type == ncclUint8 ? 1 : type == ncclUint32 || type == ncclFloat32 ? 4 : 8);
  }
};

class Network {
 public:
  void send(int from, int to, Signature signature, const void* data) {
    const auto* const first = static_cast<const char*>(data);
    const std::scoped_lock lock(mutex_);
    mail_[{from, to}].push_back({signature, {first, first + signature.bytes()}});
  }

  bool has_mail(int from, int to) {
    const std::scoped_lock lock(mutex_);
    return !mail_[{from, to}].empty();
  }

  void receive(int from, int to, Signature signature, void* data) {
    const std::scoped_lock lock(mutex_);
    std::deque<Message>& box = mail_[{from, to}];
    if (box.front().signature != signature) emulation::die("ranks disagree on an NCCL call");
    std::ranges::copy(box.front().bytes, static_cast<char*>(data));
    box.pop_front();
  }

  ~Network() {
    for (const auto& [ranks, box] : mail_) {
      if (!box.empty() && !lost_a_rank) emulation::die("a message is never received");
    }
  }

  std::atomic<bool> lost_a_rank = false;
  std::atomic<int> ranks_made = 0;
  std::atomic<int> ranks_connecting = 0;

 private:
  struct Message {
    Signature signature;
    std::vector<char> bytes;
  };

  std::mutex mutex_;
  std::map<std::pair<int, int>, std::deque<Message>> mail_;
};

/// The calls of an open group. They reach their streams when it ends, and all of its sends are
/// under way before a receive waits.
struct Group {
  int depth = 0;
  bool blocks = true;
  std::vector<emulation::Work> sends, receives;
};

thread_local Group group;

/// From the last rank down, so that nothing can rest on rank order.
template <class T>
void add_parts(const void* parts, int ranks, std::size_t count, void* sums) {
  for (std::size_t at = 0; at < count; ++at) {
    const auto part = [&](int rank) {
      return static_cast<const T*>(parts)[static_cast<std::size_t>(rank) * count + at];
    };
    T sum = part(ranks - 1);
    for (int rank = ranks - 2; rank >= 0; --rank) sum = static_cast<T>(sum + part(rank));
    static_cast<T*>(sums)[at] = sum;
  }
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Network> network;
  int rank;
  int size;
  bool blocks = true;
  bool connects = false;  // from its first collective on
  bool has_failed = false;
  std::weak_ptr<void> graphs{};  // alive while a graph holds one of its calls
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);

  bool is_ready() const {
    return network->ranks_made == size && (!connects || network->ranks_connecting == size);
  }

  /// What a call returns once it has been accepted.
  ncclResult_t answer() const {
    if (!blocks) return ncclInProgress;
    emulation::wait_until([&] { return is_ready(); }, "a blocking NCCL call waits for ever");
    return ncclSuccess;
  }

  void queue_send(cudaStream_t stream, int peer, Signature signature, const void* data) {
    const std::shared_ptr<void> token = graphs.expired() ? std::make_shared<char>() : graphs.lock();
    graphs = token;
    emulation::keep_with_graph(stream, token);
    emulation::enqueue(stream, [=, *this] { network->send(rank, peer, signature, data); });
  }

  void queue_receive(cudaStream_t stream, int peer, Signature signature, void* data) const {
    emulation::enqueue(
        stream,
        [=, *this] {
          if (!*aborted) network->receive(peer, rank, signature, data);
        },
        [=, *this] { return *aborted || network->has_mail(peer, rank); });
  }

  /// Refuses a thread that speaks for two ranks: outside a group, the first call may block it.
  ncclResult_t gather(cudaStream_t stream, Signature signature, const void* send, void* receive) {
    thread_local std::pair<std::weak_ptr<Network>, int> last;
    if (last.first.lock() == network && last.second != rank) return ncclInvalidUsage;
    last = {network, rank};
    has_failed = has_failed || emulation::state().nccl_fails;
    if (has_failed) return ncclSystemError;
    if (!std::exchange(connects, true)) ++network->ranks_connecting;
    for (int peer = 0; peer < size; ++peer) queue_send(stream, peer, signature, send);
    auto* next = static_cast<char*>(receive);
    for (int peer = 0; peer < size; ++peer, next += signature.bytes()) {
      queue_receive(stream, peer, signature, next);
    }
    return answer();
  }

  /// Stricter than NCCL: outside a group, two ranks that both send first would block each other.
  ncclResult_t check_peer(int peer) const {
    if (peer < 0 || peer >= size) return ncclInvalidArgument;
    return group.depth > 0 ? ncclSuccess : ncclInvalidUsage;
  }
};

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclRemoteError) return "remote process exited or there was a network error";
  if (status == ncclSystemError) return "unhandled system error";
  return status == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  id->network = std::make_shared<Network>();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int count, const ncclUniqueId& id, int rank,
                                    ncclConfig_t* config) {
  const auto network = std::static_pointer_cast<Network>(id.network);
  *comm = new ncclComm{network, rank, count, config->blocking != 0};
  ++network->ranks_made;
  return (*comm)->answer();
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* /*devices*/) {
  if (count > emulation::state().devices) return ncclInvalidArgument;
  const auto network = std::make_shared<Network>();
  network->ranks_made = count;
  for (int rank = 0; rank < count; ++rank) comms[rank] = new ncclComm{network, rank, count};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  if (comm->has_failed && !*comm->aborted) emulation::die("a fatal status needs ncclCommAbort");
  emulation::wait_until([&] { return comm->graphs.expired(); },
                        "NCCL waits for ever for a graph to be destroyed");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm != nullptr) *comm->aborted = comm->network->lost_a_rank = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return ncclCommUserRank(comm, device);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  if (comm == nullptr || !comm->is_ready()) return ncclInvalidArgument;
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  if (comm == nullptr || !comm->is_ready()) return ncclInvalidArgument;
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  if (comm == nullptr) return ncclInvalidArgument;
  *status = comm->network->lost_a_rank ? ncclRemoteError
            : comm->is_ready()         ? ncclSuccess
                                       : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  for (const emulation::Work& queue : ended.sends) queue();
  for (const emulation::Work& queue : ended.receives) queue();
  return ended.blocks ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclSend(const void* send, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  if (const ncclResult_t status = comm->check_peer(peer); status != ncclSuccess) return status;
  group.sends.emplace_back(
      [=] { comm->queue_send(stream, peer, {Kind::point_to_point, type, count}, send); });
  group.blocks = comm->blocks;
  return group.blocks ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclRecv(void* receive, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  if (const ncclResult_t status = comm->check_peer(peer); status != ncclSuccess) return status;
  group.receives.emplace_back(
      [=] { comm->queue_receive(stream, peer, {Kind::point_to_point, type, count}, receive); });
  group.blocks = comm->blocks;
  return group.blocks ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclAllGather(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  if (group.depth > 0) emulation::die("collectives in a group are not emulated");
  const Signature signature{Kind::all_gather, type, count};
  const std::size_t part = signature.bytes();
  const bool in_place =
      send == static_cast<char*>(receive) + part * static_cast<std::size_t>(comm->rank);
  if (!in_place &&
      emulation::overlap(send, part, receive, part * static_cast<std::size_t>(comm->size))) {
    return ncclInvalidArgument;
  }
  return comm->gather(stream, signature, send, receive);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*operation*/, ncclComm_t comm, cudaStream_t stream) {
  if (group.depth > 0) emulation::die("collectives in a group are not emulated");
  const Signature signature{Kind::all_reduce, type, count};
  if (send != receive && emulation::overlap(send, signature.bytes(), receive, signature.bytes())) {
    return ncclInvalidArgument;
  }
  const auto add = type == ncclUint8     ? add_parts<std::uint8_t>
                   : type == ncclUint32  ? add_parts<std::uint32_t>
                   : type == ncclUint64  ? add_parts<std::uint64_t>
                   : type == ncclFloat32 ? add_parts<float>
                                         : add_parts<double>;
  const int ranks = comm->size;
  const auto parts =
      std::make_shared<std::vector<char>>(signature.bytes() * static_cast<std::size_t>(ranks));
  const ncclResult_t status = comm->gather(stream, signature, send, parts->data());
  if (status != ncclSuccess && status != ncclInProgress) return status;
  emulation::enqueue(stream, [=] { add(parts->data(), ranks, count, receive); });
  ++emulation::state().native_sums;
  return status;
}
