// A push: gradients go the way that their keys went, and then through the pipeline of tables.
#pragma once

#include "rankops/cpu/detail/keyed/slots.hpp"
#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/tables/check_gradient.hpp"
#include "rankops/cpu/detail/tables/optimizer_step.hpp"

namespace rankops::detail {

/// The `RowLocator` of a keyed table, whose rows are its slots.
template <class S>
class RecordRows {
 public:
  explicit RecordRows(const KeyedRows& table)
      : records_(table.records()),
        state_offset_(table.format().state_offset),
        width_(table.options().width),
        needs_keys_(HalfBits<S> && table.options().rounding == Rounding::stochastic) {}

  TrainedRow<S> operator()(Index slot) const {
    std::byte* const record = records_[slot];
    return {reinterpret_cast<S*>(record + sizeof(RecordHead)),
            reinterpret_cast<Computed<S>*>(record + state_offset_),
            needs_keys_ ? static_cast<Index>(reinterpret_cast<RecordHead*>(record)->key) : 0};
  }

  TrainedStrides strides() const { return {.between_states = width_}; }

 private:
  RecordMap records_;
  Index state_offset_;
  Index width_;
  bool needs_keys_;
};

/// The sink that steps rows, and notes the step in each while it is still in cache.
template <class Optimizer, class S>
class KeyedStep {
  using Step = OptimizerStep<Optimizer, S, RecordRows<S>>;

 public:
  static constexpr Index write_cost = Step::write_cost;

  KeyedStep(Workspace& work, const StepSettings<Optimizer, Computed<S>>& settings,
            const KeyedRows& table, Index most_groups)
      : step_(work, settings, RecordRows<S>(table), most_groups, table.options().width),
        table_(table) {}

  void begin(Workspace& work, const RowGroups& groups) const { step_.begin(work, groups); }

  void take(const GroupedTerms<Computed<S>>& grouped, Range part, int worker) const {
    const RecordMap records = table_.records();
    const Index* const slots = grouped.groups.rows;
    const Index this_step = table_.steps() + 1;
    in_index_blocks(part, [&](Range block) {
      step_.take(grouped, block, worker);
      for (Index at = block.begin; at < block.end; ++at) {
        records.head(slots[at]).last_step = this_step;
      }
    });
  }

 private:
  Step step_;
  const KeyedRows& table_;
};

inline void require_own_pull(const char* op, const KeyedRows& table, const PullState& pulled,
                             Placement caller) {
  if (!pulled.holds_a_pull()) {
    fail<ShapeError>(op, "the Pulled holds no rows: call pull_rows with it first");
  }
  if (pulled.table != table.identity()) {
    fail<ShapeError>(op, "the Pulled holds the rows of another table");
  }
  if (pulled.pushed) {
    fail<ShapeError>(op, "the Pulled was pushed already: each pull allows one push");
  }
  if (pulled.loads != table.loads()) {
    fail<ShapeError>(op, "the table was loaded after the pull: pull again");
  }
  if (pulled.placement != caller) {
    fail<ShapeError>(op, "the Pulled was pulled as rank ", pulled.placement.rank, " of ",
                     pulled.placement.nranks, ", but is pushed as rank ", caller.rank, " of ",
                     caller.nranks);
  }
  table.require_placement(op, caller);
}

/// Groups the gradients of the served keys by their slots, each group in rank order. This rank's
/// own stay where they are, and the others will lie after all of its gradients.
inline RowGroups group_gradients(Workspace& work, const KeyedRows& table, const PullState& pulled) {
  const auto [rank, nranks] = pulled.placement;
  const KeyRoutes routes = pulled.routes();
  const Index count = routes.served[nranks];
  Index* const found_again = work.take<Index>(pulled.most_served);
  Index* const labels = work.take<Index>(pulled.most_served);
  const bool slots_hold = pulled.all_found && pulled.moves == table.moves();
  const Index* const slots = slots_hold ? pulled.arrays.slots : found_again;
  const bool all_found =
      slots_hold || find_slots(work, table, pulled.arrays.served_keys, count, found_again);

  // One rank's keys all differ, so they are groups already. The sort then only takes its scratch.
  const bool grouped = nranks == 1 && all_found;
  const Range used{0, grouped ? 0 : count};
  const Range own{routes.served[rank], routes.served[rank + 1]};
  for (Index at = 0; at < used.end; ++at) labels[at] = pulled.distinct + at;
  for (Index at = own.begin; at < lesser(own.end, used.end); ++at) {
    labels[at] = routes.asked[rank] + at - own.begin;
  }
  const RowGroups groups =
      group_rows(work, {slots, pulled.most_served, used, {.rows = most_keyed_rows}}, labels,
                 pulled.distinct + count);
  return grouped ? RowGroups{.count = count, .rows = slots} : groups;
}

/// Agrees on the call, and brings the other ranks' gradients to where `group_gradients` has them.
template <class C>
void send_gradients(Ranks<C>& ranks, PullState& pulled, Index row_bytes) {
  if (ranks.size == 1) return;
  const AllToAll<C> exchange(ranks);
  ranks.agree();
  const Lent lent(ranks, pulled.memory);
  std::byte* const gradients = pulled.arrays.gradients;
  exchange(gradients, pulled.routes().asked, gradients + pulled.distinct * row_bytes,
           pulled.routes().served, row_bytes);
}

template <class T, class Optimizer, class C>
void push(Ranks<C>& ranks, KeyedRows& table, PullState& pulled, const Optimizer& optimizer,
          bool strict) {
  using Real = SumType<T>;
  const KeyedTableOptions& options = table.options();
  require_own_pull(ranks.op, table, pulled, {ranks.rank, ranks.size});
  const StepSettings<Optimizer, Real> settings{optimizer, static_cast<double>(table.steps() + 1),
                                               options.rounding, options.seed};
  if (settings.is_bad()) settings.refuse(ranks.op);
  ranks.compare([&](AgreedValues& values) {
    list_table(values, table, element_type_of<T>, StepRule<Optimizer, Real>::name);
    list_settings(values, optimizer);
    values.add("one pull to push", "the Pulled of pull ", pulled.ticket);
  });
  const GroupedTerms<Real> grouped{
      .groups = group_gradients(ranks.work, table, pulled),
      .terms = {reinterpret_cast<const Real*>(pulled.arrays.gradients), options.width},
      .columns = options.width};
  if (strict && !all_safe(ranks.work, grouped.terms, pulled.distinct, options.width)) {
    for (Index row = 0; row < pulled.distinct; ++row) {
      if (const auto bad = first_unsafe(grouped.terms, row, options.width))
        bad->refuse(ranks.op, "grad_rows()");
    }
  }
  const KeyedStep<Optimizer, Stored<T>> sink(ranks.work, settings, table, pulled.most_served);
  send_gradients(ranks, pulled, options.width * bytes_of<Real>);
  sum_groups(ranks.work, grouped, sink);
  table.count_step();
  pulled.pushed = true;
}

}  // namespace rankops::detail
