// What ranks must agree on in a call on keyed tables, and what one rank checks of their list.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>

#include "rankops/comm/agreed_values.hpp"
#include "rankops/cpu/detail/store/keyed_store.hpp"

namespace rankops::detail {

inline void list_table(AgreedValues& values, const KeyedStore& table) {
  const KeyedTableOptions& options = table.options();
  values.add("the element type", table.type().element);
  values.add("the optimiser", table.type().optimizer);
  values.add("the table's width", options.width);
  values.add("the table's seed", options.seed);
  values.add("init_scale", options.init_scale);
  values.add("rounding", options.rounding == Rounding::stochastic ? "stochastic" : "nearest");
  values.add("admit_after", options.admit_after);
  values.add("when_full", options.when_full == WhenFull::evict ? "evict" : "error");
  values.add("the table's steps()", table.steps());
}

/// The fields of an optimiser, which are all doubles, in their order.
template <KnownOptimizer Optimizer>
void list_settings(AgreedValues& values, const Optimizer& optimizer) {
  using Fields = std::array<double, sizeof optimizer / sizeof(double)>;
  values.add("the optimiser's settings", std::span<const double>(std::bit_cast<Fields>(optimizer)));
}

/// Throws an E with the message of `error`, in which the table's place follows the call's name.
template <class E>
[[noreturn, gnu::cold]] void refuse_table(const char* op, Index place, const E& error) {
  std::string_view cause = error.what();
  if (cause.starts_with(op)) cause.remove_prefix(std::strlen(op) + std::strlen(": "));
  fail<E>(op, "table ", place, " of the list: ", cause);
}

/// The objects make_one(0) to make_one(count − 1), one for each table of a call. If there are
/// several, a refusal names its table's place in the list.
template <class T, std::invocable<Index> MakeOne>
std::span<T> for_each_table(Workspace& work, const char* op, Index count, const MakeOne& make_one) {
  return work.make<T>(count, [&](Index at) {
    if (count == 1) return make_one(at);
    try {
      return make_one(at);
    } catch (const ShapeError& error) {
      refuse_table(op, at, error);
    } catch (const IndexError& error) {
      refuse_table(op, at, error);
    } catch (const ValueError& error) {
      refuse_table(op, at, error);
    } catch (const Error& error) {
      refuse_table(op, at, error);
    }
  });
}

/// Throws if two of the `count` entries of a call have one address_of(i). `what` names that object.
template <std::invocable<Index> AddressOf>
void require_different(Workspace& work, const char* op, const char* what, Index count,
                       const AddressOf& address_of) {
  if (count < 2) return;
  using Entry = std::pair<const void*, Index>;
  const std::span entries(work.take<Entry>(count), to_size(count));
  for (Index at = 0; at < count; ++at) new (&entries[to_size(at)]) Entry(address_of(at), at);
  std::ranges::sort(entries);
  const auto twice = std::ranges::adjacent_find(entries, {}, &Entry::first);
  if (twice == entries.end()) return;
  fail<ShapeError>(op, "entries ", twice[0].second, " and ", twice[1].second, " name the same ",
                   what, ", but a call may name each only once");
}

}  // namespace rankops::detail
