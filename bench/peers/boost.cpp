#include <boost/unordered/unordered_flat_map.hpp>
#include <memory>

#include "peers.hpp"

namespace rankops::bench {

Numbering boost_numbering(Index known, std::uint64_t (*key_at)(Index), int threads) {
  const auto map = std::make_shared<boost::unordered_flat_map<std::uint64_t, Index>>();
  for (Index id = 0; id < known; ++id) map->emplace(key_at(id), id);
  return [=](const std::uint64_t* keys, Index count, Index* ids) {
#pragma omp parallel for num_threads(threads)
    for (Index at = 0; at < count; ++at) ids[at] = map->find(keys[at])->second;
  };
}

Contender boost_find(FindProblem& problem) {
  return {"Boost", [find = boost_numbering(problem.known, problem.key_at, 1), &problem,
                    turn = Index{0}]() mutable {
            find(problem.batch(turn++), FindProblem::sought, problem.rows.data());
          }};
}

}  // namespace rankops::bench
