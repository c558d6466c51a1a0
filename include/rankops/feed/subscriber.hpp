// A server's end of a feed.
#pragma once

#include "rankops/feed/detail/compiled_once.hpp"
#include "rankops/feed/snapshot.hpp"

#if defined(RANKOPS_DETAIL_INCLUDES_FILE_CODE)
#include "rankops/feed/detail/subscription.hpp"
#endif

namespace rankops {

/// Follows the versions that a `Publisher` writes to a directory, or that are copied there. It
/// copies what it reads, and keeps no file open. One that was moved from may only be assigned to or
/// destroyed.
class Subscriber {
 public:
  /// Reads nothing.
  explicit Subscriber(const std::filesystem::path& directory)
      : state_(detail::new_subscription(directory)) {}

  /// Goes to the directory's last version, and returns whether that is newer than the one before.
  /// It also frees what no snapshot needs any more. A directory with no version, and a file that is
  /// missing, damaged, half copied or from another feed, is a `FileError`. A refresh that fails
  /// changes nothing, so call it again later. Calls from several threads take turns. In a process
  /// that was forked during a refresh, it is an `Error`.
  bool refresh(Cpu& cpu) { return detail::refresh(*state_, cpu); }

  /// The version of the last refresh that returned true; an `Error` before the first. Any thread
  /// may call it at any time. It never waits, and allocates nothing.
  Snapshot snapshot() const { return Snapshot(detail::served_version(*state_)); }

 private:
  detail::Opaque<detail::Subscription> state_;
};

}  // namespace rankops
