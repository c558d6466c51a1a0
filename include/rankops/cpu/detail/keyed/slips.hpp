// The overloads that name a slip in a call on a keyed table. See ops/slips.hpp.
#pragma once

#include "rankops/cpu/keyed.hpp"
#include "rankops/ops/slips.hpp"

namespace rankops {

namespace detail {

// PullRowsArgs and AssignRowsArgs over stand-ins: they have no parameter for the space.
struct PullRowsSlips {
  IndexView<NamingSlips<Host>> keys{};
  bool create = true;
  std::optional<std::uint64_t> padding_key{};
};

template <class T>
struct AssignRowsSlips {
  IndexView<NamingSlips<Host>> keys{};
  View<const T, NamingSlips<Host>> rows{};
};

}  // namespace detail

inline namespace RANKOPS_ISA {

template <Communicator C, class Optimizer, class T>
void pull_rows(volatile Cpu&, C&, KeyedTable<Optimizer, T>&, Pulled<T>&,
               const detail::PullRowsSlips&);

template <class Optimizer, class T>
void pull_rows(volatile Cpu&, const KeyedTable<Optimizer, T>&, Pulled<T>&,
               const detail::PullRowsSlips&);

template <Communicator C, class Optimizer, class T>
void assign_rows(volatile Cpu&, C&, KeyedTable<Optimizer, T>&,
                 const detail::AssignRowsSlips<std::type_identity_t<T>>&);

template <class Optimizer, class T>
void assign_rows(volatile Cpu&, KeyedTable<Optimizer, T>&,
                 const detail::AssignRowsSlips<std::type_identity_t<T>>&);

}  // namespace
}  // namespace rankops
