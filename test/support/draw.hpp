// Seeded trials that also meet every extent at 0 and at 1, with every choice of optional tensors.
#pragma once

#include "support/checks.hpp"

namespace rankops::test {

inline constexpr bool on_host = std::same_as<Space, Host>;

/// A trial's extents and options: at random, or the digits of one corner's number.
class Draw {
 public:
  explicit Draw(Random& its_random, Index corner = dynamic) : random(its_random), corner_(corner) {}

  /// In a corner it is 0, 1 or a few.
  Index extent(Index usual) {
    if (corner_ == dynamic) return usual;
    const Index choice = digit(3);
    return choice < 2 ? choice : random.between(2, 9);
  }

  bool option() { return corner_ == dynamic ? random.coin() : digit(2) == 1; }

  Random& random;

 private:
  Index digit(Index base) { return std::exchange(corner_, corner_ / base) % base; }

  Index corner_;
};

/// How many of each a trial draws.
struct Choices {
  int extents;
  int options;
};

/// Runs `trial` with some seeds, and then in every corner. A device, which may be emulated, gets
/// as many corners as seeds.
inline void for_draws(Index seeds, Choices choices, const std::function<void(Draw&)>& trial) {
  for_seeds(seeds, [&](Random& random) {
    Draw draw(random);
    trial(draw);
  });
  Index corners = Index{1} << choices.options;
  for (int extent = 0; extent < choices.extents; ++extent) corners *= 3;
  Index next = 0;
  for_seeds(on_host ? corners : seeds, [&](Random& random) {
    Draw draw(random, on_host ? next++ : random.between(0, corners - 1));
    trial(draw);
  });
}

/// A view, or an absent one.
template <class AnyView>
AnyView given(bool present, const AnyView& view) {
  return present ? view : AnyView();
}

}  // namespace rankops::test
