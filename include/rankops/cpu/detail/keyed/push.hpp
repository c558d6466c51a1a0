// A push: gradients go the way that their keys went, and then through the pipeline of tables.
#pragma once

#include <variant>

#include "rankops/cpu/detail/keyed/bags.hpp"
#include "rankops/cpu/detail/keyed/table_values.hpp"
#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/ranks/joint_exchange.hpp"
#include "rankops/cpu/detail/store/table_ref.hpp"
#include "rankops/cpu/detail/tables/optimizer_step.hpp"

namespace rankops::detail {

/// A step on one table that has passed its checks and has its scratch.
class ReadyStep {
 public:
  virtual void run(Workspace& work) const = 0;

 protected:
  ~ReadyStep() = default;  // it lies in scratch, and is never destroyed
};

/// One table's part in a push, with its types erased.
struct PushCall {
  TableRef table;
  PullState* pulled;
  Optimizers::Into<std::variant> optimizer;
  const ReadyStep* (*prepare)(Workspace& work, const char* op, const PushCall& call, bool strict);
  AnyArgs<PushBagsArgs> bags{};
};

inline void require_own_pull(const char* op, const KeyedStore& table, const PullState& pulled,
                             Placement caller) {
  if (!pulled.holds_a_pull()) {
    fail<ShapeError>(op, "the Pulled holds no rows: call pull_rows or pull_bags with it first");
  }
  if (pulled.table != table.identity()) {
    fail<ShapeError>(op,
                     "the Pulled holds the rows of another table, or of this one before a load");
  }
  if (pulled.was_pushed) {
    fail<ShapeError>(op, "the Pulled was pushed already: each pull allows one push");
  }
  if (pulled.placement != caller) {
    fail<ShapeError>(op, "the Pulled was pulled as rank ", pulled.placement.rank, " of ",
                     pulled.placement.nranks, ", but is pushed as rank ", caller.rank, " of ",
                     caller.nranks);
  }
  table.require_usable_as(op, caller);
}

/// The record of each incoming key that had a row at the pull and has one now, or else `no_record`.
inline const Index* current_records(Workspace& work, const KeyedStore& table,
                                    const PullState& pulled, Index count) {
  Index* const records = work.take<Index>(pulled.most_incoming);
  if (pulled.moves == table.moves()) return pulled.arrays.records;
  table.find(work, pulled.arrays.incoming_keys, count, records);
  for (Index at = 0; at < count; ++at) {
    if (pulled.arrays.records[at] == no_record) records[at] = no_record;
  }
  return records;
}

/// Groups the gradients of the incoming keys by their records, each group in rank order. This
/// rank's own stay where they are, and the others will lie after all of its gradients.
inline RowGroups group_gradients(Workspace& work, const KeyedStore& table,
                                 const PullState& pulled) {
  const auto [rank, nranks] = pulled.placement;
  const Index* const starts = pulled.arrays.incoming_starts;
  const Index count = starts[nranks];
  const Index* const records = current_records(work, table, pulled, count);
  Index* const labels = work.take<Index>(pulled.most_incoming);
  // One rank's keys all differ, so they are groups already. The sort then only takes its scratch.
  const bool grouped = nranks == 1 && first_outside(work, records, count, 0, max_index) < 0;
  const Range used{0, grouped ? 0 : count};
  for (Index at = 0; at < used.end; ++at) labels[at] = pulled.distinct + at;
  for (Index at = starts[rank]; at < lesser(starts[rank + 1], used.end); ++at) {
    labels[at] = pulled.arrays.asked_starts[rank] + at - starts[rank];
  }
  const RowGroups groups =
      group_rows(work, {records, pulled.most_incoming, used, {.rows = most_keyed_rows}}, labels,
                 pulled.distinct + count);
  return grouped ? RowGroups{.count = count, .rows = records} : groups;
}

/// The `TrainedRowLocator` of a keyed table, whose rows are numbered by their records.
template <class S>
class RecordRows {
 public:
  explicit RecordRows(KeyedStore& table)
      : rows_(table.rows_to_step()),
        width_(table.options().width),
        needs_keys_(HalfBits<S> && table.options().rounding == Rounding::stochastic) {}

  TrainedRow<S> operator()(Index record) const {
    const RowsInPlace::Row row = rows_[record];
    return {reinterpret_cast<S*>(row.weights), reinterpret_cast<Computed<S>*>(row.state),
            needs_keys_ ? static_cast<Index>(row.head->key) : 0};
  }
  TrainedStrides strides() const { return {.between_states = width_}; }

 private:
  RowsInPlace rows_;
  Index width_;
  bool needs_keys_;
};

/// The step of one table. It is its own sink, so as to note the use of each row while that is still
/// in the cache.
template <KnownOptimizer Optimizer, class S>
class KeyedStep final : public ReadyStep {
  using Real = Computed<S>;
  using Step = OptimizerStep<Optimizer, S, RecordRows<S>>;

 public:
  static constexpr Index write_cost = Step::write_cost;

  /// The `prepare` of a `PushCall` that sends `grad_rows()`.
  static const ReadyStep* prepare(Workspace& work, const char* op, const PushCall& call,
                                  bool strict) {
    if (!call.pulled->has_gradients) {
      fail<ShapeError>(op, "the Pulled has no grad_rows(): push the bags that it was pulled with");
    }
    const KeyedStep* const step = make(work, op, call);
    if (strict) step->check_gradients(work, op, *call.pulled);
    return step;
  }

  /// The same for bags of U.
  template <class U>
  static const ReadyStep* prepare_bags(Workspace& work, const char* op, const PushCall& call,
                                       bool strict) {
    const PullState& pulled = *call.pulled;
    if (pulled.has_gradients) {
      fail<ShapeError>(op, "the Pulled was pulled without bags: push its grad_rows()");
    }
    KeyedStep* const step = make(work, op, call);
    const KeyGradients<Real> gradients(work, op, pulled, call.bags.as<U>(), strict);
    const RowGroups stepped = step->grouped_.groups;
    if (stepped.starts == nullptr && gradients.grouped().groups.count > 0) {
      // Each key has a row on this rank, so its sum can go straight to the step.
      step->grouped_ = gradients.grouped();
      step->grouped_.groups.rows = stepped.rows;
    } else {
      gradients.write(work, reinterpret_cast<Real*>(pulled.arrays.gradients));
    }
    return step;
  }

  void run(Workspace& work) const override {
    sum_groups(work, grouped_, *this);
    table_.count_step(grouped_.groups.rows, grouped_.groups.count);
  }

  void begin(Workspace& work, const RowGroups& groups) const { step_.begin(work, groups); }

  void take(const GroupedTerms<Real>& grouped, Range part, int worker) const {
    const RowsInPlace rows = table_.rows_to_step();
    const Index* const records = grouped.groups.rows;
    in_index_blocks(part, [&](Range block) {
      step_.take(grouped, block, worker);
      for (Index at = block.begin; at < block.end; ++at) rows.note_use(records[at]);
    });
  }

 private:
  static KeyedStep* make(Workspace& work, const char* op, const PushCall& call) {
    const KeyedTableOptions& options = call.table->options();
    const StepSettings<Optimizer, Real> settings{std::get<Optimizer>(call.optimizer),
                                                 static_cast<double>(call.table->steps() + 1),
                                                 options.rounding, options.seed};
    if (settings.is_bad()) settings.refuse(op);
    return new (work.take<KeyedStep>(1)) KeyedStep(work, call, settings);
  }

  KeyedStep(Workspace& work, const PushCall& call, const StepSettings<Optimizer, Real>& settings)
      : table_(*call.table.writable()),
        grouped_{.groups = group_gradients(work, table_, *call.pulled),
                 .terms = {reinterpret_cast<const Real*>(call.pulled->arrays.gradients),
                           call.pulled->width},
                 .columns = call.pulled->width},
        step_(work, settings, RecordRows<S>(table_), call.pulled->most_incoming, grouped_.columns) {
  }

  void check_gradients(Workspace& work, const char* op, const PullState& pulled) const {
    if (all_safe(work, grouped_.terms, pulled.distinct, pulled.width)) return;
    for (Index row = 0; row < pulled.distinct; ++row) {
      if (!pulled.arrays.found[row]) continue;
      const auto bad = first_unsafe(grouped_.terms, row, pulled.width);
      if (!bad) continue;
      fail<ValueError>(op, "grad_rows() holds ", bad->value, " at position ", bad->position,
                       ", for key ", pulled.arrays.keys[row],
                       ", but a gradient must lie within +-2^", gradient_exponent<Real>);
    }
  }

  KeyedStore& table_;
  GroupedTerms<Real> grouped_;
  Step step_;
};

/// Brings the other ranks' gradients to where `group_gradients` expects them.
inline Shipment gradient_shipment(const PushCall& call) {
  const PullState& pulled = *call.pulled;
  const PullArrays& arrays = pulled.arrays;
  const Index bytes = call.table->format().gradient;
  return {arrays.gradients,
          arrays.asked_starts,
          arrays.gradients + pulled.distinct * bytes,
          arrays.incoming_starts,
          bytes,
          pulled.batch_size + pulled.most_incoming};
}

/// Pushes to the tables of call_at(0) to call_at(count − 1), in the exchanges that one would take.
template <Communicator C, std::invocable<Index> CallAt>
void push(Ranks<C>& ranks, Index count, const CallAt& call_at) {
  Workspace& work = ranks.work;
  require_different(work, ranks.op, "table", count, [&](Index at) { return &*call_at(at).table; });
  const auto steps = for_each_table<const ReadyStep*>(work, ranks.op, count, [&](Index at) {
    const PushCall& call = call_at(at);
    require_own_pull(ranks.op, *call.table, *call.pulled, {ranks.rank, ranks.size});
    return call.prepare(work, ranks.op, call, ranks.cpu.strict());
  });
  ranks.compare([&](AgreedValues& values) {
    values.add("the number of tables", count);
    for (Index at = 0; at < count; ++at) {
      const PushCall& call = call_at(at);
      list_table(values, *call.table);
      std::visit([&](const auto& optimizer) { list_settings(values, optimizer); }, call.optimizer);
      values.add("one pull to push", "the Pulled of pull ", call.pulled->ticket);
    }
  });
  const AllToAll<C> exchange(ranks);
  const JointExchange<C> ship(ranks, exchange, work.make<Shipment>(count, [&](Index at) {
    return gradient_shipment(call_at(at));
  }));
  ranks.agree();
  if (count == 0) return;

  const KeptIfInFlight kept(ranks,
                            call_at(0).pulled->memory);  // from which a single shipment travels
  ship();
  for (Index at = 0; at < count; ++at) {
    call_at(at).pulled->was_pushed = true;
    steps[to_size(at)]->run(work);
  }
}

}  // namespace rankops::detail
