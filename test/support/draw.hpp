// Seeded trials and `for_edges` from one body, whose parts each draw their own extents and options.
#pragma once

#include "support/edges.hpp"

namespace rankops::test {

inline constexpr bool on_host = std::same_as<Space, Host>;

/// A trial's extents and options: at random, or those of one edge in turn.
class Draw {
 public:
  explicit Draw(Random& its_random) : random(its_random) {}
  Draw(Random& its_random, const Shape& extents, Given options)
      : random(its_random), extents_(extents), options_(options) {}

  /// On an edge it is 0, 1 or a few.
  Index extent(Index usual) {
    if (!on_edge()) return usual;
    const Index choice = extents_[extents_drawn_++];
    return choice < 2 ? choice : random.between(2, 9);
  }

  bool option() { return on_edge() ? options_[options_drawn_++] : random.coin(); }

  Random& random;

 private:
  bool on_edge() const { return extents_.ndim() > 0; }

  Shape extents_;
  Given options_;
  int extents_drawn_ = 0;
  int options_drawn_ = 0;
};

/// How many of each a trial draws.
struct Choices {
  int extents;
  int options;
};

/// Runs `trial` with some seeds, and then on every edge. A device, which may be emulated, gets
/// about as many edges as seeds.
inline void for_draws(Index seeds, Choices choices, const std::function<void(Draw&)>& trial) {
  for_seeds(seeds, [&](Random& random) {
    Draw draw(random);
    trial(draw);
  });
  const Shape beyond = Integers(static_cast<std::size_t>(choices.extents), 2);
  const Index edges = std::ssize(edge_extents(beyond)) << choices.options;
  for_edges(beyond, choices.options, [&](Random& random, const Shape& extents, Given options) {
    Draw draw(random, extents, options);
    if (on_host || random.between(1, edges) <= seeds) trial(draw);
  });
}

/// A view, or an absent one.
template <class AnyView>
AnyView given(bool present, const AnyView& view) {
  return present ? view : AnyView();
}

}  // namespace rankops::test
