// The sink of the table pipeline that applies a row's gradient while it is in registers.
#pragma once

#include "rankops/cuda/detail/runtime/instructions.cuh"
#include "rankops/cuda/detail/tables/check_gradient.cuh"
#include "rankops/ops/update.hpp"

namespace rankops::detail::on_gpu {

template <KnownOptimizer Optimizer, class Sum>
struct StepConstants {
  StepRule<Optimizer, Sum> rule;
  std::uint32_t noise_key;
};

/// An update's first kernel. It reads and checks the schedule.
template <KnownOptimizer Optimizer, class Sum, class Settings = StepSettings<Optimizer, Sum>>
__global__ void begin_step(Settings settings, Strand<const double> schedule,
                           FaultSink<Settings> faults, StepConstants<Optimizer, Sum>* constants) {
  if (schedule.data != nullptr) settings = settings.scheduled(schedule[0], schedule[1]);
  if (settings.is_bad()) {
    faults.report(0, settings);
  } else {
    constants->rule = settings.rule();
    constants->noise_key = settings.step_key();
  }
}

template <KnownOptimizer Optimizer, class T, Form F>
struct StepRows {
  using Sum = SumType<T>;
  using Sums = Pack<Sum, F::lanes>;
  using Rule = StepRule<Optimizer, Sum>;
  static constexpr bool spans_rows = Rule::has_row_state;
  static constexpr int states = Rule::element_states;

  RowsIn<T, F> table;
  RowsIn<Sum, F> element_state;  // `states` rows for each of the table's
  Strand<Sum> row_state;
  Team team;
  Sum* notes;  // one for each entry, if a row has several strips
  const StepConstants<Optimizer, Sum>* constants;
  const FaultLog* log;
  Index start_index;
  bool stochastic;

  /// All checks of this call have run by now. An earlier call's fault stops the step too, because
  /// the gradient may come from that call's outputs.
  __device__ bool is_closed() const { return log->has_fault(); }

  __device__ void expect(Index row, Index column) const {
    prefetch(&table(row, column));
    for (int k = 0; k < states; ++k) prefetch(&element_state(row * states + k, column));
    if (spans_rows && column == 0) prefetch(&row_state[row]);
  }

  __device__ void take(const Part& part, Sums gradient) const {
    const Rule rule = constants->rule;
    const bool steps = !spans_rows || (part.last_sweep && part.column < table.width);
    Loaded<T, F::lanes> loaded{};  // first, so that it overlaps the loads of the state
    if (steps) loaded = start_load(table(part.row, part.column));
    if constexpr (spans_rows) {
      const Sum scale = row_scale(rule, part, gradient);
      if (!steps) return;
      for (int lane = 0; lane < F::lanes; ++lane) gradient[lane] *= scale;
    }
    Sums state[std::size_t{states + 1}];
    for (int k = 0; k < states; ++k) state[k] = element_state(part.row * states + k, part.column);
    Sums weights = widen(loaded);
#pragma unroll
    for (int lane = 0; lane < F::lanes; ++lane) {
      Sum own[std::size_t{states + 1}];
      for (int k = 0; k < states; ++k) own[k] = state[k][lane];
      const Sum before = weights[lane];
      weights[lane] = rule.template step<OneLane<Sum>>(before, gradient[lane], own);
      if constexpr (HalfElement<T>)
        weights[lane] = saturated<half_format<T>>(weights[lane], before);
      for (int k = 0; k < states; ++k) state[k][lane] = own[k];
    }
    for (int k = 0; k < states; ++k) element_state(part.row * states + k, part.column) = state[k];
    if constexpr (HalfElement<T>) {
      if (stochastic) dither(weights, part);
    }
    deliver(table(part.row, part.column), weights, false);
  }

  __device__ void dither(Sums& weights, const Part& part) const {
    const std::uint32_t key = noise_key(constants->noise_key, to_size(start_index + part.row));
#pragma unroll
    for (int lane = 0; lane < F::lanes; ++lane) {
      const auto column = static_cast<std::uint32_t>(part.column * F::lanes + lane);
      weights[lane] = round_stochastically<half_format<T>>(weights[lane], key, column);
    }
  }

  /// With several strips, the entry's note holds the squares during the first sweep, and the scale
  /// during the second. Only the team's leader touches it, or the row's state.
  __device__ Sum row_scale(const Rule& rule, const Part& part, const Sums& gradient) const {
    Sum value = 0;
    if (notes == nullptr || !part.last_sweep) {
      for (int lane = 0; lane < F::lanes; ++lane) value += gradient[lane] * gradient[lane];
      value = team.sum(value);
    }
    if (team.leads()) {
      if (notes != nullptr && (part.last_sweep || !part.first_strip)) value += notes[part.entry];
      if (part.last_sweep && part.first_strip) {
        const Sum mean = value / static_cast<Sum>(Index{table.width} * F::lanes);
        value = rule.template row_scale<OneLane<Sum>>(row_state[part.row], mean);
      }
      if (notes != nullptr) notes[part.entry] = value;
    }
    return team.leaders(value);
  }
};

/// Make it before the call's ids are resolved, so that a bad schedule is reported before a bad id.
template <KnownOptimizer Optimizer, class T>
class OptimizerStep {
 public:
  using Sum = SumType<T>;
  using Settings = StepSettings<Optimizer, Sum>;

  /// `gradient_name` is a string literal, for messages.
  template <class Args>
  OptimizerStep(Call& call, const Args& args, const char* gradient_name, const Settings& settings,
                Index start_index)
      : table_(rows_of(args.table)),
        constants_(call.scratch<StepConstants<Optimizer, Sum>>(1)),
        gradient_name_(gradient_name),
        start_index_(start_index),
        stochastic_(args.rounding == Rounding::stochastic) {
    if (Settings::Rule::element_states > 0) element_state_ = rows_of(args.state);
    if (Settings::Rule::has_row_state) row_state_ = strand_of(args.state);
    call.launch(begin_step<Optimizer, Sum>, {1, 1}, settings, strand_of(args.schedule),
                call.fault_sink<Settings>(), constants_);
  }

  bool fits(Form auto form) const { return table_.fits(form) && element_state_.fits(form); }

  template <class U>
  RowGroups begin(Call& call, const RowGroups& groups, const Terms<U>& terms) const {
    if (call.gpu().options().strict) check_gradient(call, gradient_name_, groups, terms);
    return groups;
  }

  template <Form F>
  StepRows<Optimizer, Stored<T>, F> open(Call& call, const RowGroups& groups, F form) const {
    const Index width = table_.width / F::lanes;
    const Team team(width);
    const bool has_strips = Settings::Rule::has_row_state && team.size() < width;
    Sum* const notes = call.scratch<Sum>(has_strips ? groups.count : 0);
    return {table_.in(form), element_state_.in(form), row_state_,   team,       notes,
            constants_,      call.fault_log(),        start_index_, stochastic_};
  }

 private:
  Rows<Stored<T>> table_;
  Rows<Sum> element_state_;
  Strand<Sum> row_state_;
  StepConstants<Optimizer, Sum>* constants_;
  const char* gradient_name_;
  Index start_index_;
  bool stochastic_;
};

}  // namespace rankops::detail::on_gpu
