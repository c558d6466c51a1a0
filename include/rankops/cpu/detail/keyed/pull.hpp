// A pull: keys go to their owners, and rows come back.
#pragma once

#include "rankops/cpu/detail/keyed/bags.hpp"
#include "rankops/cpu/detail/keyed/requests.hpp"
#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/store/table_ref.hpp"

namespace rankops::detail {

/// The `DrawRow` of a table of S.
template <class S>
void draw_row(const KeyedTableOptions& options, std::uint64_t key, std::byte* weights) {
  using Lane = Scalar<Computed<S>>;
  const FirstWeights first(options, key);
  for (Index column = 0, width = options.width; column < width; ++column) {
    S weight;
    Lane::store(&weight, static_cast<Computed<S>>(first(column)));
    if constexpr (HalfBits<S>) {
      if (std::abs(Lane::load(&weight)) > options.init_scale) --weight.bits;  // it rounded outwards
    }
    std::memcpy(weights + column * bytes_of<S>, &weight, sizeof weight);
  }
}

/// One table's part in a pull, with its types erased.
struct PullCall {
  TableRef table;
  PullState* state;
  PullRowsArgs args;
  DrawRow draw;
  bool copies_rows = true;
  AnyArgs<PullBagsArgs> bags{};
  const ReadyBags* (*prepare_bags)(Workspace& work, const char* op,
                                   const AnyArgs<PullBagsArgs>& bags, Index width,
                                   const Index* places) = nullptr;
};

/// For a table of S.
template <class S, class U>
PullCall bags_call(TableRef table, PullState& state, const PullBagsArgs<U>& args) {
  return {.table = table,
          .state = &state,
          .args = {args.keys, args.create, args.padding_key},
          .draw = draw_row<S>,
          .copies_rows = args.keep_rows,
          .bags = AnyArgs<PullBagsArgs>(args),
          .prepare_bags = PulledBags<S, U>::prepare};
}

/// For a pull without a communicator, in which another rank's key would read as unknown.
inline void require_own_keys(const char* op, const KeyedStore& table, const IdsByOwner& asked) {
  const auto [rank, nranks] = table.placement();
  for (Index at = 0; nranks > 1 && at < asked.count(); ++at) {
    const std::uint64_t key = asked.keys()[at];
    if (owner_of(key, nranks) == rank) continue;
    fail<IndexError>(op, "key ", key, " belongs to rank ", owner_of(key, nranks),
                     ", but the table holds only the share of rank ", rank, " of ", nranks,
                     "; pass comm, or load a checkpoint into one process");
  }
}

/// Checks one table's arguments, and finds its batch's distinct keys.
inline IdsByOwner checked_keys(Workspace& work, const char* op, const PullCall& call,
                               Placement caller, bool strict) {
  const bool create = call.args.create;
  check(op, call.args);
  require(!create || call.table.writable() != nullptr, op, "a const table needs create = false",
          "create", "true");
  const bool reads_alone = !create && caller.nranks == 1;
  if (!reads_alone) call.table->require_usable_as(op, caller);
  const IdsByOwner asked = asked_keys(work, call.args.keys, call.args.padding_key, caller.nranks);
  if (reads_alone && strict) require_own_keys(op, *call.table, asked);
  return asked;
}

/// One table's pull once the keys have arrived. Only its constructor can refuse the call.
class TablePull {
 public:
  /// Finds or prepares the rows, and takes all memory. It changes neither the table nor the
  /// `Pulled`.
  TablePull(Workspace& work, const char* op, const PullCall& call, const Request& request,
            Placement placement)
      : work_(work),
        call_(call),
        request_(request),
        placement_(placement),
        records_(work.take<Index>(incoming_.most)) {
    if (call.prepare_bags != nullptr) {
      bags_ = call.prepare_bags(work, op, call.bags, table_.options().width, asked_.places());
      row_at_ = work.take<const std::byte*>(asked_.batch_size() + 1) + 1;
      zeros_ = work.take<std::byte>(table_.format().weights);
    }
    const PullLayout layout(table_, asked_.batch_size(), incoming_.most, placement.nranks);
    const bool fits = layout.bytes() <= state_.memory.bytes();
    state_.larger = fits ? Pages() : Pages(layout.bytes());
    arrays_ = layout.in((fits ? state_.memory : state_.larger).data());
    if (call.args.create) {
      newcomers_ = call.table.writable()->prepare(work, op, incoming_, call.draw, records_);
    } else {
      table_.find(work, incoming_.keys, incoming_.count, records_);
    }
  }

  /// Lists what the owners send back, at most two shipments, and returns the end of the list.
  Shipment* list_replies(Shipment* next) const {
    *next++ = request_.from_owners(rows_in_transit(), arrays_.rows, table_.format().weights);
    if (may_miss())
      *next++ = request_.from_owners(found_in_transit(), arrays_.found, bytes_of<bool>);
    return next;
  }

  /// Starts to overwrite the `Pulled`. This rank's own rows go straight to their place, if at all.
  void reply() const {
    state_.is_whole = false;
    if (state_.larger.data() != nullptr) state_.memory = std::move(state_.larger);
    if (!may_miss()) std::fill_n(arrays_.found, asked_.count(), true);
    const Index bytes = table_.format().weights;
    const Range own{incoming_.starts[placement_.rank], incoming_.starts[placement_.rank + 1]};
    for (const Range others : {Range{0, own.begin}, Range{own.end, incoming_.count}}) {
      if (others.size() == 0) continue;
      copy_out(others, rows_in_transit() + others.begin * bytes, found_in_transit() + others.begin);
    }
    const Index place = asked_.starts()[placement_.rank];
    if (call_.copies_rows) {
      copy_out(own, arrays_.rows + place * bytes, arrays_.found + place);
    } else if (may_miss()) {
      std::transform(records_ + own.begin, records_ + own.end, arrays_.found + place,
                     [](Index record) { return record != no_record; });
    }
  }

  /// Once the replies have arrived: changes the table, and completes the `Pulled`.
  void finish(std::uint64_t ticket) const {
    if (call_.args.create)
      call_.table.writable()->commit(work_, incoming_, newcomers_, placement_, records_);
    if (bags_ != nullptr) {
      locate_rows();
      bags_->pool(work_, row_at_);
    } else {
      zero_gradients();
    }
    work_.for_ranges(
        asked_.batch_size(), static_cast<Cycles>(asked_.batch_size()), [&](Range range) {
          std::copy_n(asked_.places() + range.begin, range.size(), arrays_.ids + range.begin);
        });
    std::copy_n(asked_.keys(), asked_.count(), arrays_.keys);
    if (placement_.nranks > 1) std::copy_n(incoming_.keys, incoming_.count, arrays_.incoming_keys);
    std::copy_n(records_, incoming_.count, arrays_.records);
    std::copy_n(asked_.starts(), placement_.nranks + 1, arrays_.asked_starts);
    std::copy_n(incoming_.starts, placement_.nranks + 1, arrays_.incoming_starts);
    state_ = {.memory = std::move(state_.memory),
              .larger = {},
              .arrays = arrays_,
              .shape = call_.args.keys.shape(),
              .batch_size = asked_.batch_size(),
              .distinct = asked_.count(),
              .width = table_.options().width,
              .most_incoming = incoming_.most,
              .placement = placement_,
              .table = table_.identity(),
              .ticket = ticket,
              .moves = table_.moves(),
              .is_whole = true,
              .has_rows = call_.copies_rows,
              .has_gradients = bags_ == nullptr};
  }

 private:
  // Whether a key can be left without a row. All ranks agree on that.
  bool may_miss() const { return !call_.args.create || table_.options().admit_after > 1; }

  std::byte* rows_in_transit() const {
    return arrays_.gradients + asked_.count() * table_.format().gradient;
  }
  bool* found_in_transit() const { return arrays_.found + asked_.count(); }

  // Packs the weights of some incoming keys, with zeros for those that have no row.
  void copy_out(Range keys, std::byte* rows, bool* found) const {
    const Index bytes = table_.format().weights;
    const Index* const records = records_ + keys.begin;
    const auto copy_block = [&](Range block) {
      const RecordMap map = table_.rows();
      const std::byte* addresses[index_block];
      for (Index at = block.begin; at < block.end; ++at) {
        found[at] = records[at] != no_record;
        addresses[at - block.begin] = records[at] != no_record ? map.payload(records[at]) : nullptr;
      }
      run_kernel(GatherRows{.count = block.size(),
                            .bytes = bytes,
                            .target = {rows + block.begin * bytes, bytes},
                            .addresses = addresses,
                            .scattered = true,
                            .streaming = is_streamed(keys.size() * bytes)});
    };
    work_.for_ranges(keys.size(), 2 * cycles_to_move(keys.size(), bytes),
                     [&](Range range) { in_index_blocks(range, copy_block); });
  }

  // This rank's own rows lie in the table, and those of the others where they have arrived.
  void locate_rows() const {
    const Index bytes = table_.format().weights;
    const Range own = asked_.of(placement_.rank);
    std::memset(zeros_, 0, to_size(bytes));
    row_at_[padding_place] = nullptr;
    work_.for_ranges(asked_.count(), 4 * static_cast<Cycles>(asked_.count()), [&](Range range) {
      const RecordMap map = table_.rows();
      const Index* const records = records_ + incoming_.starts[placement_.rank];
      for (Index place = range.begin; place < range.end; ++place) {
        if (!is_below(place - own.begin, own.size())) {
          row_at_[place] = arrays_.rows + place * bytes;
        } else {
          const Index record = records[place - own.begin];
          row_at_[place] = record != no_record ? map.payload(record) : zeros_;
        }
      }
    });
  }

  // Gradients that are too large for the cache are zeroed with streaming stores. Only `look_up` has
  // those, so it looks the keys up in an empty table, where each reads as a row of zeros.
  void zero_gradients() const {
    const Index row_bytes = table_.format().gradient;
    const Index bytes = asked_.count() * row_bytes;
    if (!is_streamed(bytes / 2))
      return zero_view(work_, View<std::byte>(arrays_.gradients, {bytes}));
    look_up<std::byte>(work_, {}, reinterpret_cast<const Index*>(asked_.keys()), asked_.count(),
                       {.rows = 0}, row_bytes, {arrays_.gradients, row_bytes});
  }

  Workspace& work_;
  const PullCall& call_;
  const Request& request_;
  const KeyedStore& table_ = *call_.table;
  PullState& state_ = *call_.state;
  const IdsByOwner& asked_ = request_.asked;
  const NamedKeys& incoming_ = request_.incoming;
  Placement placement_;
  Index* records_;  // of the incoming keys
  Newcomers newcomers_;
  PullArrays arrays_;
  const ReadyBags* bags_ = nullptr;
  const std::byte** row_at_ = nullptr;  // for bags, by a key's place
  std::byte* zeros_ = nullptr;          // the row of a key that has none
};

/// Pulls from the tables of call_at(0) to call_at(count − 1), in the exchanges that one would take.
template <Communicator C, std::invocable<Index> CallAt>
void pull(Ranks<C>& ranks, Index count, const CallAt& call_at) {
  Workspace& work = ranks.work;
  const Placement placement{ranks.rank, ranks.size};
  require_different(work, ranks.op, "table", count, [&](Index at) { return &*call_at(at).table; });
  require_different(work, ranks.op, "Pulled", count, [&](Index at) { return call_at(at).state; });
  ranks.compare([&](AgreedValues& values) {
    values.add("the number of tables", count);
    for (Index at = 0; at < count; ++at) {
      list_table(values, *call_at(at).table);
      values.add("create", call_at(at).args.create);
    }
  });
  const AllToAll<C> exchange(ranks);
  const auto requests = for_each_table<Request>(work, ranks.op, count, [&](Index at) {
    return Request{checked_keys(work, ranks.op, call_at(at), placement, ranks.cpu.strict())};
  });
  const std::uint64_t ticket = send_keys(ranks, exchange, requests);

  const auto pulls = for_each_table<TablePull>(work, ranks.op, count, [&](Index at) {
    return TablePull(work, ranks.op, call_at(at), requests[to_size(at)], placement);
  });
  Shipment* const replies = work.take<Shipment>(2 * count);
  Shipment* end = replies;
  for (const TablePull& one : pulls) end = one.list_replies(end);
  const JointExchange<C> ship(ranks, exchange, {replies, end});
  ranks.agree();
  if (count == 0) return;

  for (const TablePull& one : pulls) one.reply();
  const KeptIfInFlight kept(ranks,
                            call_at(0).state->memory);  // from which a single shipment travels
  ship();
  for (const TablePull& one : pulls) one.finish(ticket);
}

}  // namespace rankops::detail
