// What ranks must agree on in a call on a keyed table, beyond the header of every call.
#pragma once

#include <string_view>

#include "rankops/cpu/detail/keyed/keyed_rows.hpp"
#include "rankops/cpu/detail/ranks/ranks.hpp"

namespace rankops::detail {

/// The fields of any optimiser, in their order.
struct OptimizerSettings {
  static constexpr int most = 8;

  template <KnownOptimizer Optimizer>
  static OptimizerSettings of(const Optimizer& optimizer) {
    static_assert(sizeof optimizer <= sizeof values);
    OptimizerSettings settings{.count = sizeof optimizer / sizeof(double)};
    std::memcpy(settings.values, &optimizer, sizeof optimizer);
    for (double& value : settings.values) value += 0.0;  // −0 is 0
    return settings;
  }

  bool operator==(const OptimizerSettings&) const = default;

  Index count = 0;
  double values[most] = {};
};

inline std::ostream& operator<<(std::ostream& out, const OptimizerSettings& settings) {
  out.precision(15);
  for (Index at = 0; at < settings.count; ++at)
    out << (at == 0 ? "{" : ", ") << settings.values[at];
  return out << '}';
}

/// Whole words, so that it has no padding to hash.
struct KeyedTerms {
  char optimizer[24] = {};
  Index width = 0;
  std::uint64_t seed = 0;
  double init_scale = 0;
  Index stochastic = 0;
  Index steps = 0;
  Index create = 0;
  std::uint64_t ticket = 0;
  OptimizerSettings settings;
};

inline KeyedTerms terms_of(const KeyedRows& table, const char* optimizer) {
  const KeyedTableOptions& options = table.options();
  KeyedTerms terms{.width = options.width,
                   .seed = options.seed,
                   .init_scale = options.init_scale + 0.0,
                   .stochastic = options.rounding == Rounding::stochastic ? 1 : 0,
                   .steps = table.steps(),
                   .settings = {}};
  copy_text(terms.optimizer, optimizer);
  return terms;
}

[[noreturn, gnu::cold]] inline void refuse_other_terms(const char* op, int rank,
                                                       const KeyedTerms& first,
                                                       const KeyedTerms& other) {
  const auto agree = [&](const char* what, const auto& ours, const auto& theirs) {
    require_agreement(op, what, ours, rank, theirs);
  };
  const auto named = [](Index flag, std::string_view on, std::string_view off) {
    return flag != 0 ? on : off;
  };
  agree("the optimiser", std::string_view(first.optimizer), std::string_view(other.optimizer));
  agree("the table's width", first.width, other.width);
  agree("the table's seed", first.seed, other.seed);
  agree("init_scale", first.init_scale, other.init_scale);
  agree("rounding", named(first.stochastic, "stochastic", "nearest"),
        named(other.stochastic, "stochastic", "nearest"));
  agree("the table's steps()", first.steps, other.steps);
  agree("create", named(first.create, "true", "false"), named(other.create, "true", "false"));
  agree("the optimiser's settings", first.settings, other.settings);
  fail<CommError>(op,
                  "ranks must push the results of one pull, but the Pulled of rank 0 and of rank ",
                  rank, " come from different calls");
}

/// As `Ranks::agree`, and also throws on every rank if their terms differ. The header carries only
/// their hash.
template <class C>
void agree_on_terms(Ranks<C>& ranks, const KeyedTerms& terms) {
  Index words[sizeof terms / sizeof(Index)];
  std::memcpy(words, &terms, sizeof terms);
  std::uint64_t hash = 0;
  for (const Index word : words) hash = mixed_bits(hash + to_size(word));
  ranks.header.ids_hash = hash;
  ranks.agree();
  const int other = ranks.rank_with_other_ids();
  if (other == 0) return;
  const KeyedTerms* const both = ranks.show_both(other, &terms, 1);
  refuse_other_terms(ranks.op, other, both[0], both[1]);
}

}  // namespace rankops::detail
