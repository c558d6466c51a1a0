// Finds the different ids of a batch, where they need not be sorted.
#pragma once

#include <algorithm>
#include <bit>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail {

/// Numbered as they first appear, so that a walk along the batch meets their rows in order.
struct DistinctIds {
  Index count = 0;
  const Index* ids = nullptr;  // [count]
  Index* numbers = nullptr;    // for each position of the batch; −1 for an id that is left out
};

/// A hash table with open addressing from an id to its number, which is of the type Number.
template <std::signed_integral Number>
class NumberedIds {
 public:
  static Index buckets_for(Index ids) {
    return static_cast<Index>(std::bit_ceil(to_size(ids + ids / 2 + 1)));
  }

  /// `found` will list the ids by their numbers. It needs one spare element at either end.
  NumberedIds(void* buckets, Index most_distinct, Index* found)
      : buckets_(static_cast<Number*>(buckets)),
        mask_(buckets_for(most_distinct) - 1),
        found_(found) {}

  /// Starts anew with these ids, and returns how many differ.
  template <std::predicate<Index> IsLeftOut>
  [[gnu::noinline]] Index fill(const Index* ids, Index count, Index* numbers,
                               const IsLeftOut is_left_out) const {
    const NumberedIds self = *this;
    std::fill_n(self.buckets_, self.mask_ + 1, -1);
    self.found_[-1] = 0;
    Index homes[keys_ahead] = {};  // of the ids that come next, in a ring
    for (Index at = 0; at < lesser(keys_ahead, count); ++at) homes[at] = self.home(ids[at]);
    Index total = 0;
    for (Index at = 0; at < count; ++at) {
      // An id waits for its bucket, and then for the id that this names.
      const Index later = self.home(ids[lesser(at + keys_ahead, count - 1)]);
      Index bucket = std::exchange(homes[to_size(at) % keys_ahead], later);
      __builtin_prefetch(self.buckets_ + later);
      __builtin_prefetch(self.found_ +
                         self.buckets_[homes[to_size(at + keys_ahead / 2) % keys_ahead]]);
      const Index id = ids[at];
      if (is_left_out(id)) [[unlikely]] {
        numbers[at] = -1;
        continue;
      }
      // Whether an id is new is too hard to predict, so an empty bucket is made to match as well.
      self.found_[-1] = self.found_[total] = id;
      while (self.found_[self.buckets_[bucket]] != id) bucket = (bucket + 1) & self.mask_;
      Number& number = self.buckets_[bucket];
      const Index is_new = number < 0 ? 1 : 0;
      total += is_new;
      numbers[at] = number = static_cast<Number>(number + total * is_new);
    }
    return total;
  }

  /// Sets numbers[i] to the number of ids[i], or to −1 if it has none.
  void look_up(const Index* ids, Range range, Index* numbers) const {
    const NumberedIds self = *this;
    for (Index at = range.begin; at < range.end; ++at) {
      __builtin_prefetch(self.buckets_ + self.home(ids[lesser(at + keys_ahead, range.end - 1)]));
      for (Index bucket = self.home(ids[at]);; bucket = (bucket + 1) & self.mask_) {
        const Index number = numbers[at] = self.buckets_[bucket];
        const bool matches = self.found_[number] == ids[at];  // read first, to save a branch
        if (matches || number < 0) break;
      }
    }
  }

 private:
  // No result depends on the buckets' address, and no batch can be made to collide without it.
  Index home(Index id) const {
    const auto salt = static_cast<Index>(reinterpret_cast<std::uintptr_t>(buckets_) >> 6U);
    return static_cast<Index>(id_hash(id, salt) >> 8U) & mask_;
  }

  Number* buckets_;
  Index mask_;
  Index* found_;
};

/// Each call overwrites the result of the one before. A large batch goes to two threads, in halves;
/// more parts would cost more to join than they save.
class IdNumbering {
 public:
  /// Takes the scratch for a batch of `most_ids`, of which `most_distinct` differ.
  IdNumbering(Workspace& work, Index most_ids, Index most_distinct)
      : work_(work), most_distinct_(most_distinct), numbers_(work.take<Index>(most_ids)) {
    for (Index part = 0; part < (is_shared(most_ids) ? 2 : 1); ++part) {
      buckets_[part] = work.take<std::byte>(NumberedIds<Index>::buckets_for(most_distinct) *
                                            (is_narrow() ? 4 : 8));
      found_[part] = work.take<Index>(most_distinct + 2) + 1;
    }
    if (is_shared(most_ids)) joined_ = work.take<Index>(most_distinct + 1) + 1;
  }

  template <std::predicate<Index> IsLeftOut>
  DistinctIds operator()(const Index* ids, Index count, const IsLeftOut& is_left_out) const {
    const Index distinct = is_narrow() ? number<std::int32_t>(ids, count, is_left_out)
                                       : number<Index>(ids, count, is_left_out);
    return {.count = distinct, .ids = found_[0], .numbers = numbers_};
  }

 private:
  // Numbers of 32 bits take half the cache.
  bool is_narrow() const { return most_distinct_ < Index{1} << 31U; }
  bool is_shared(Index ids) const { return work_.workers_for(4 * static_cast<Cycles>(ids)) > 1; }

  template <class Number, class IsLeftOut>
  Index number(const Index* ids, Index count, const IsLeftOut& is_left_out) const {
    const Index middle = is_shared(count) ? ceil_div(count, 2) : count;
    const auto table = [&](Index part) {
      return NumberedIds<Number>(buckets_[part], lesser(middle, most_distinct_), found_[part]);
    };
    Index distinct[2] = {};
    work_.for_each(middle < count ? 2 : 1, 2, [&](Index part, int /*worker*/) {
      const Range own = nth_range(part, middle, count);
      distinct[part] =
          table(part).fill(ids + own.begin, own.size(), numbers_ + own.begin, is_left_out);
    });
    if (middle == count) return distinct[0];

    // The second half's ids keep the first half's number if they have one, and else get the next.
    Index* const joined = joined_;
    work_.for_ranges(distinct[1], 20 * static_cast<Cycles>(distinct[1]),
                     [&](Range range) { table(0).look_up(found_[1], range, joined); });
    Index total = distinct[0];
    for (Index at = 0; at < distinct[1]; ++at) {
      const Index is_new = joined[at] < 0 ? 1 : 0;
      found_[0][total] = found_[1][at];
      total += is_new;
      joined[at] += total * is_new;
    }
    joined[-1] = -1;
    work_.for_ranges(count - middle, 2 * static_cast<Cycles>(count), [&](Range range) {
      for (Index at = middle + range.begin; at < middle + range.end; ++at)
        numbers_[at] = joined[numbers_[at]];
    });
    return total;
  }

  Workspace& work_;
  Index most_distinct_;
  Index* numbers_;
  void* buckets_[2] = {};
  Index* found_[2] = {};
  Index* joined_ = nullptr;  // the final number of each of the second half's ids
};

}  // namespace rankops::detail
