// A test that authors of communicators can run on theirs.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "rankops/comm/communicator.hpp"

namespace rankops {

namespace detail {

/// Its buffers are in host memory, whatever the context.
template <class C, class Context = Cpu>
class CommunicatorTest {
 public:
  CommunicatorTest(Context& context, C& comm)
      : context_(context), comm_(comm), rank_(comm.rank()), size_(comm.size()) {
    if (rank_ < 0 || rank_ >= size_) {
      fail<CommError>(op, "rank() must lie in [0, size()) (got ", rank_, " of ", size_, ')');
    }
  }

  /// A fault is only thrown at the end, so that no rank is left waiting for the one that saw it.
  void run() {
    for (const Index unit : {0, 1, 7, 4096, 100'003}) {
      gather("equal parts", [&](int /*rank*/) { return unit; });
      gather("uneven parts", [&](int rank) { return unit * (rank % 3) + rank % 2; });
      gather("one giver", [&](int rank) { return rank == size_ - 1 ? unit : 0; });
      if constexpr (AllToAllCommunicator<C, Context>) exchange(unit);
      if constexpr (NativeSumCommunicator<C, float, Context>) sum<float>(unit);
      if constexpr (NativeSumCommunicator<C, double, Context>) sum<double>(unit);
    }
    for (int call = 0; call < 50; ++call) {
      gather("calls in quick succession", [](int /*rank*/) { return 16; });
      if constexpr (SharedMemoryCommunicator<C, Context>) share();
    }
    if (!fault_.empty()) fail<CommError>(op, fault_);
  }

 private:
  static constexpr const char* op = "test_communicator";
  static constexpr std::size_t guard_bytes = 64;
  static constexpr int everyone = -1;
  using Bytes = std::vector<unsigned char>;

  // Differs from call to call, so that stale data shows, and is never 0, which is what guards hold.
  void append_message(Bytes& bytes, int from, int to, Index count) const {
    for (Index at = 0; at < count; ++at) {
      bytes.push_back(
          static_cast<unsigned char>(1 + (at + 31 * call_ + 17 * from + 5 * (to + 1)) % 251));
    }
  }

  template <class T>
  void expect(const std::string& what, const std::vector<T>& got, const std::vector<T>& expected) {
    const auto [ours, theirs] = std::ranges::mismatch(got, expected);
    if (ours == got.end() || !fault_.empty()) return;
    fault_ = what + ": on rank " + std::to_string(rank_) + ", element " +
             std::to_string(ours - got.begin()) + " is " + std::to_string(*ours) + " instead of " +
             std::to_string(*theirs);
  }

  template <std::invocable<int> BytesOf>
  void gather(const std::string& what, const BytesOf& bytes_from) {
    ++call_;
    std::vector<Index> counts;
    Bytes expected;
    for (int rank = 0; rank < size_; ++rank) {
      append_message(expected, rank, everyone, counts.emplace_back(bytes_from(rank)));
    }
    Bytes send;
    append_message(send, rank_, everyone, bytes_from(rank_));
    Bytes receive(expected.size() + guard_bytes);
    comm_.all_gather(context_, send.empty() ? nullptr : send.data(),
                     expected.empty() ? nullptr : receive.data(), std::span<const Index>(counts));
    std::ranges::fill(send, 0);  // the call has returned, so no rank may still be reading this
    expected.resize(receive.size());
    expect("all_gather of " + what, receive, expected);
  }

  void exchange(Index unit) {
    ++call_;
    const auto length = [&](int from, int to) {
      return from == to ? 0 : unit * ((from + 2 * to) % 3);
    };
    std::vector<Bytes> sends(to_size(size_));
    std::vector<Bytes> receives(to_size(size_));
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size_; ++peer) {
      append_message(sends[to_size(peer)], rank_, peer, length(rank_, peer));
      receives[to_size(peer)].resize(to_size(length(peer, rank_)) + guard_bytes);
      transfers.push_back({sends[to_size(peer)].data(), length(rank_, peer),
                           receives[to_size(peer)].data(), length(peer, rank_)});
    }
    comm_.all_to_all(context_, std::span<const Transfer>(transfers));
    for (int peer = 0; peer < size_; ++peer) {
      Bytes expected;
      append_message(expected, peer, rank_, length(peer, rank_));
      expected.resize(expected.size() + guard_bytes);
      expect("all_to_all from rank " + std::to_string(peer), receives[to_size(peer)], expected);
    }
  }

  template <class T>
  void sum(Index count) {
    std::vector<T> values;
    std::vector<T> expected;
    for (Index at = 0; at < count; ++at) {
      const Index others = Index{size_} * (size_ - 1) / 2;
      values.push_back(static_cast<T>(at % 13 + rank_));
      expected.push_back(static_cast<T>(at % 13 * size_ + others));
    }
    std::vector<T> sums(values.size());
    const T* const send = values.data();
    comm_.all_reduce_sum(context_, send, sums.data(), count);
    expect("all_reduce_sum", sums, expected);
    comm_.all_reduce_sum(context_, send, values.data(), count);
    expect("all_reduce_sum in place", values, expected);
  }

  void share() {
    std::vector<Index> seen(to_size(size_), -1);
    std::vector<Index> expected(to_size(size_));
    std::iota(expected.begin(), expected.end(), ++call_);
    Index mine = call_ + rank_;
    comm_.share(context_, &mine, [&](std::span<const void* const> all) {
      for (std::size_t rank = 0; rank < std::min(all.size(), seen.size()); ++rank) {
        seen[rank] = *static_cast<const Index*>(all[rank]);
      }
    });
    expect("share", seen, expected);
  }

  Context& context_;
  C& comm_;
  int rank_;
  int size_;
  Index call_ = 0;
  std::string fault_;
};

}  // namespace detail

/// Call on every rank. Tries `all_gather`, and each optional member that `comm` has, on empty,
/// uneven and large buffers. Throws a `CommError` that names the first wrong element.
template <Communicator C>
void test_communicator(Cpu& cpu, C& comm) {
  detail::CommunicatorTest<C>(cpu, comm).run();
}

}  // namespace rankops
