// A server's end of a feed.
#pragma once

#include "rankops/feed/detail/subscription.hpp"

namespace rankops {

/// Follows the versions that a `Publisher` writes to a directory, or that are copied there. It
/// copies what it reads, and keeps no file open. One that was moved from may only be assigned to or
/// destroyed.
class Subscriber {
 public:
  /// Reads nothing.
  explicit Subscriber(const std::filesystem::path& directory)
      : state_(new detail::Subscription(directory)) {}

  /// Goes to the directory's last version, and returns whether that is newer than the one before.
  /// It also frees what no snapshot needs any more. A directory with no version, and a file that is
  /// missing, damaged, half copied or from another feed, is a `FileError`. A refresh that fails
  /// changes nothing, so call it again later. Calls from several threads take turns. In a process
  /// that was forked during a refresh, it is an `Error`.
  bool refresh(Cpu& cpu) {
    try {
      return state_->refresh(cpu);
    } catch (const FileError& error) {
      detail::fail<FileError>(detail::refresh_op, error.what());
    }
  }

  /// The version of the last refresh that returned true; an `Error` before the first. Any thread
  /// may call it at any time. It never waits, and allocates nothing.
  Snapshot snapshot() const {
    std::shared_ptr<const detail::ModelVersion> version = state_->latest();
    if (version == nullptr) {
      detail::fail<Error>("Subscriber::snapshot", "there is no version yet, since no refresh from ",
                          state_->directory().c_str(), " has succeeded");
    }
    return Snapshot(std::move(version));
  }

 private:
  std::unique_ptr<detail::Subscription, detail::Subscription::Deleter> state_;
};

}  // namespace rankops
