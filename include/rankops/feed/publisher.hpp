// A trainer's end of a feed.
#pragma once

#include "rankops/checkpoint/detail/any_ranks.hpp"
#include "rankops/checkpoint/entry_list.hpp"
#include "rankops/cpu/detail/ranks/all_to_all.hpp"
#include "rankops/feed/detail/compiled_once.hpp"

#if defined(RANKOPS_DETAIL_INCLUDES_FILE_CODE)
#include "rankops/feed/detail/publication.hpp"
#endif

namespace rankops {

struct PublisherOptions {
  /// Of an element of a keyed table's rows: 8 or 4, as `quantize_rows` writes them, or 32 for
  /// floats. Tensors are sent as they are.
  int bits = 32;
  /// Lets the first version replace another model, or a much larger one.
  bool replace = false;
};

/// Writes versions of a model to a directory, for any number of `Subscriber`s. It borrows its
/// entries, so they must outlive its calls, and nothing may write to them during one. One that was
/// moved from may only be assigned to or destroyed.
class Publisher : private detail::EntryList {
 public:
  /// Reads and writes nothing. Other `bits` than 8, 4 and 32 are a `ShapeError`.
  explicit Publisher(const std::filesystem::path& directory, const PublisherOptions& options = {})
      : EntryList(
            {"Publisher::add", detail::suffix::of_feed, /*needs_even_widths=*/options.bits == 4}),
        state_(detail::new_publication(directory, options.bits, options.replace)) {
    detail::require(detail::is_feed_bits(options.bits), "Publisher", "bits must be 8, 4 or 32",
                    "bits", options.bits);
  }

  /// As for a `Checkpoint`. With 4 bits, a table of an odd width is a `ShapeError` too.
  using EntryList::add;

  /// Adds a version to the directory, which it makes if need be, and which all ranks share. Returns
  /// the version's number. After the first it writes the tensors, and only the rows that have
  /// changed.
  ///
  /// It is all or nothing, and after a failure the next version holds these changes too. A row or a
  /// tensor that is not finite, or a row that cannot be quantised, is a `ValueError` on its rank
  /// and a `CommError` on the others. If a rank cannot write, or another publisher has added a
  /// version since this one's first, all throw a `FileError`. It refuses the entries that
  /// `Checkpoint::save` does. Without `replace`, the first version is a `FileError` too if an entry
  /// of the feed would vanish, or a table would change its width or keep under half of its rows.
  template <Communicator C>
  Index publish(Cpu& cpu, C& comm) {
    std::shared_ptr<detail::SaveDirectory> held;  // until all ranks have stopped writing
    detail::with_any_ranks(cpu, comm, detail::publish_op, [&](detail::AnyRanks& ranks) {
      detail::write_version(*state_, cpu, ranks, entries_now(ranks.op), held);
    });
    return detail::finish_version(*state_);
  }

  /// For one process.
  Index publish(Cpu& cpu) {
    detail::Alone alone;
    return publish(cpu, alone);
  }

 private:
  detail::Opaque<detail::Publication> state_;
};

}  // namespace rankops
