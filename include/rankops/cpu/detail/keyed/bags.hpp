// The bags of a pull: they read this rank's rows where they lie, and give each key its gradient.
#pragma once

#include <new>

#include "rankops/cpu/detail/keyed/pull_state.hpp"
#include "rankops/cpu/detail/tables/check_gradient.hpp"
#include "rankops/cpu/detail/tables/gradient_sinks.hpp"
#include "rankops/cpu/detail/tables/pool_bags.hpp"
#include "rankops/ops/key_bags.hpp"

namespace rankops::detail {

/// Holds the `Args` of any element type. Who reads them has to know which.
template <template <class> class Args>
class AnyArgs {
 public:
  AnyArgs() = default;

  template <class U>
  explicit AnyArgs(const Args<U>& args) {
    static_assert(sizeof args == sizeof held_ && std::is_trivially_copyable_v<Args<U>>);
    new (held_) Args<U>(args);
  }

  template <class U>
  const Args<U>& as() const {
    return *std::launder(reinterpret_cast<const Args<U>*>(held_));
  }

 private:
  alignas(Args<float>) std::byte held_[sizeof(Args<float>)] = {};
};

/// What `Pulled::ids()` has for padding.
inline constexpr Index padding_place = -1;

/// The `RowLocator` of a pull.
template <class S>
struct RowsOfPlaces {
  using Element = S;
  static constexpr Index most_ids = max_index;
  static constexpr Index search_bytes = 0;

  PickedRows<S> operator()(Range positions, Index end, LocatorRoom& /*room*/) const {
    const Index* const own = places + positions.begin;
    const std::byte* const* const rows = row_at;
    // All blocks of a task use the end of its room, which then stays in the cache.
    const std::byte** const picked = addresses + end - positions.size();
    for (Index at = 0; at < positions.size(); ++at) picked[at] = rows[own[at]];
    return {.ids = own, .addresses = picked, .all_held = !has_padding, .known = positions.size()};
  }

  const Index* places;             // of each key of the batch
  const std::byte* const* row_at;  // each place's row, and null for padding
  const std::byte** addresses;     // room for each key's
  bool has_padding;
};

/// The bags of one table's pull, which have passed their checks and have their scratch.
class ReadyBags {
 public:
  /// row_at[p] is the row of the key at place p, and null for padding.
  virtual void pool(Workspace& work, const std::byte* const* row_at) const = 0;

 protected:
  ~ReadyBags() = default;  // it lies in scratch, and is never destroyed
};

/// For a table of S.
template <class S, class U>
class PulledBags final : public ReadyBags {
  using Sum = SumType<U>;

 public:
  /// The `prepare_bags` of a `PullCall`.
  static const ReadyBags* prepare(Workspace& work, const char* op, const AnyArgs<PullBagsArgs>& any,
                                  Index width, const Index* places) {
    const PullBagsArgs<U>& args = any.as<U>();
    BagRules rules = check_key_bags(op, args, width, /*strict=*/true);
    rules.padding_id = padding_place;
    const Bags<Sum> bags = checked_bags<Sum>(work, op, args, rules, places);
    return new (work.take<PulledBags>(1)) PulledBags(work, bags, args.output);
  }

  void pool(Workspace& work, const std::byte* const* row_at) const override {
    pool_bags(work,
              RowsOfPlaces<S>{bags_.ids.values, row_at, addresses_, bags_.padding.has_value()},
              bags_, output_.view().shape().back(), matrix_of(output_.view()));
    output_.commit();
  }

 private:
  PulledBags(Workspace& work, const Bags<Sum>& bags, const View<U>& output)
      : bags_(bags),
        output_(work, output, Need::even_rows),
        addresses_(work.take<const std::byte*>(bags.ids.count)) {}

  Bags<Sum> bags_;
  StagedOutput<U, U> output_;
  const std::byte** addresses_;
};

/// Gradients of up to this size are added up where they lie. Larger ones would miss the cache, and
/// are summed in groups instead: a step was then an eighth faster at 8 MB, but as much slower at 2
/// MB.
inline constexpr Index most_scattered_bytes = Index{4} << 20U;

/// The gradient of each key of a pull, from that of its bags. Both ways to it give the same bits.
template <class Real>
class KeyGradients {
 public:
  /// Checks the arguments, and with `strict` their values too.
  template <class U>
  KeyGradients(Workspace& work, const char* op, const PullState& pulled,
               const PushBagsArgs<U>& args, bool strict)
      : rows_(pulled.distinct) {
    check_operands(op, {{Role::optional_input, "offsets", args.offsets},
                        {Role::optional_input, "weights", args.weights},
                        {Role::input, "grad_output", args.grad_output}});
    BagRules rules = key_bag_rules(op, args, pulled.shape, "grad_output", args.grad_output.shape(),
                                   pulled.width, /*strict=*/true);
    rules.ids.rows = pulled.batch_size;
    rules.padding_id = padding_place;
    rules.has_padding = true;
    const Bags<Real> bags = checked_bags<Real>(work, op, args, rules, pulled.arrays.ids);
    terms_ = bag_gradient(work, bags, staged_input<Real>(work, args.grad_output, Need::row_major));
    if (strict) check_gradient(work, op, "grad_output", terms_, bags.weights);
    if (fit_the_cache(pulled.batch_size)) return;
    // Another batch of this size may need the sort, so its scratch is taken in any case.
    TableGradient<Real> sorted = terms_;
    if (fit_the_cache(rows_)) sorted.ids.used = {};
    grouped_ = group_terms(work, sorted);
  }

  /// Group p has the terms of the key at place p. There are none if it is quicker to `write`.
  const GroupedTerms<Real>& grouped() const { return grouped_; }

  /// Sets packed rows, one for each distinct key.
  void write(Workspace& work, Real* rows) const {
    const Matrix<Real> target{rows, terms_.columns};
    if (grouped_.groups.count == 0) {
      zero_view(work, View<Real>(rows, {rows_ * terms_.columns}));
      return scatter_alone(terms_, target);  // threads would pass its cache lines to and fro
    }
    for_runs_of_rows(work, {grouped_.groups.starts, rows_}, terms_.columns * bytes_of<Real>,
                     /*write_cost=*/1, [&](Range part, int /*worker*/) {
                       run_kernel(grouped_.sums(part, target.from(part.begin, 0)));
                     });
  }

 private:
  bool fit_the_cache(Index rows) const {
    return rows * terms_.columns * bytes_of<Real> <= most_scattered_bytes;
  }

  Index rows_;
  TableGradient<Real> terms_;
  GroupedTerms<Real> grouped_;
};

}  // namespace rankops::detail
