#include <boost/unordered/unordered_flat_map.hpp>
#include <memory>

#include "peers.hpp"

namespace rankops::bench {

Contender boost_find(FindProblem& problem) {
  const auto map = std::make_shared<boost::unordered_flat_map<std::uint64_t, Index>>();
  for (Index row = 0; row < problem.known; ++row) map->emplace(problem.key_at(row), row);
  return {"Boost", [map, &problem, turn = Index{0}]() mutable {
            const std::uint64_t* const keys = problem.batch(turn++);
            Index* const rows = problem.rows.data();
            for (Index at = 0; at < FindProblem::sought; ++at)
              rows[at] = map->find(keys[at])->second;
          }};
}

}  // namespace rankops::bench
