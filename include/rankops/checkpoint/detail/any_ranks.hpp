// The ranks of a save or a load, without the communicator's type. They work apart, and meet from
// time to time; a `FileError` on one of them ends the next meeting, and is thrown on all.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankops/cpu/detail/ranks/in_step.hpp"

namespace rankops::detail {

class AnyRanks {
 public:
  /// Returns all ranks' bytes in rank order. They are valid until the next meeting.
  virtual std::string_view gather(std::string_view own) = 0;

  /// Returns once all ranks have come this far. It allocates nothing.
  void meet() { gather({}); }

  /// Returns all ranks' values in rank order.
  template <Element T>
  std::vector<T> gather_values(const std::vector<T>& own) {
    const std::string_view bytes =
        gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(T)});
    std::vector<T> all(bytes.size() / sizeof(T));
    if (!all.empty()) std::memcpy(all.data(), bytes.data(), bytes.size());
    return all;
  }

  /// Returns what rank 0 gives.
  std::string from_first(std::string_view text) {
    return std::string(gather(rank == 0 ? text : std::string_view()));
  }

  /// Throws a `CommError` on all ranks, which names `what`, unless all have the same lines.
  virtual void require_same(const char* what, const std::vector<std::string>& lines) = 0;

  const char* op;
  int rank;
  int size;

 protected:
  AnyRanks(const char* its_op, int its_rank, int its_size)
      : op(its_op), rank(its_rank), size(its_size) {}
  ~AnyRanks() = default;
};

/// Between meetings the ranks are preparing, so `in_step` tells the others of any other failure.
template <Communicator C>
class ErasedRanks final : public AnyRanks {
 public:
  explicit ErasedRanks(Ranks<C>& ranks)
      : AnyRanks(ranks.op, ranks.rank, ranks.size),
        ranks_(ranks),
        notices_(ranks.work.template take<Notice>(ranks.size + 1)) {}

  std::string_view gather(std::string_view own) override {
    const std::string_view all = exchange(own, /*failed=*/false);
    if (!failure_.empty()) throw FailedElsewhere{};
    ranks_.prepare_more();
    return all;
  }

  void require_same(const char* what, const std::vector<std::string>& lines) override {
    meet();  // a rank with a `FileError` would come with no lines
    ranks_.compare([what, &lines](AgreedValues& values) {
      for (const std::string& line : lines) values.add(what, line);
    });
    ranks_.agree();
    ranks_.prepare_more();
  }

  /// Runs body(ranks) on every rank. Returns the message of a `FileError` on any, or nothing.
  template <std::invocable<AnyRanks&> Body>
  std::string run(const Body& body) {
    try {
      body(*this);
      exchange({}, /*failed=*/false);
    } catch (const FileError& error) {
      std::string message = error.what();
      exchange(message, /*failed=*/true);
      return message;
    } catch (const FailedElsewhere&) {
    }
    return std::move(failure_);
  }

 private:
  struct FailedElsewhere {};

  struct Notice {
    Index bytes;
    Index failed;
  };

  // If a rank has failed, the first that has is the only one to send, and `failure_` gets its text.
  std::string_view exchange(std::string_view own, bool failed) {
    notices_[size] = {std::ssize(own), failed};
    ranks_.agree();
    ranks_.all_gather(notices_ + size, notices_, [](int /*peer*/) { return bytes_of<Notice>; });
    int culprit = 0;
    while (culprit < size && notices_[culprit].failed == 0) ++culprit;
    const auto bytes_from = [&](int peer) {
      return culprit == size || peer == culprit ? notices_[peer].bytes : 0;
    };
    Index total = 0;
    for (int peer = 0; peer < size; ++peer) total += bytes_from(peer);
    if (total == 0) return {};

    ranks_.prepare_more();
    Workspace& scratch = scratch_.emplace(ranks_.cpu);
    char* const sent = scratch.take<char>(bytes_from(rank));
    char* const all = scratch.take<char>(total);
    own.copy(sent, to_size(bytes_from(rank)));
    if (culprit < size) {
      failure_ = "on rank " + std::to_string(culprit) + ": ";
      failure_.reserve(failure_.size() + to_size(total));
    }
    ranks_.agree();
    ranks_.all_gather(sent, all, bytes_from);
    if (culprit < size) failure_.append(all, to_size(total));
    return {all, to_size(total)};
  }

  Ranks<C>& ranks_;
  Notice* notices_;  // of each rank, and then this rank's own
  std::optional<Workspace> scratch_;
  std::string failure_;
};

/// Runs body(ranks) as one collective call, whatever the context's `check_ranks` says.
template <Communicator C, std::invocable<AnyRanks&> Body>
void with_any_ranks(Cpu& cpu, C& comm, const char* op, const Body& body) {
  const std::string failure = in_step(cpu, comm, op, /*check_ranks=*/true, [&](Ranks<C>& ranks) {
    return ErasedRanks<C>(ranks).run(body);
  });
  if (!failure.empty()) fail<FileError>(op, failure);
}

}  // namespace rankops::detail
