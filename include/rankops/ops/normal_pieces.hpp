// The normal distribution as tables of cubics, for lanes that can each pick a table's entry.
#pragma once

#include <concepts>

#include "rankops/core/isa.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// A function of a ≥ 0 that dies away. Piece i serves around a = i · `step`, and the last is 0.
struct Cubics {
  static constexpr int pieces = 32;
  static constexpr double step = 3.0 / 16;
  static constexpr double reach = (pieces - 1) * step;

  /// Each piece meets the function at four Chebyshev points, which makes its error nearly the
  /// least.
  static consteval Cubics of(double (*function)(double)) {
    constexpr double points[4] = {-0.46194, -0.19134, 0.19134, 0.46194};
    Cubics all{};
    for (int piece = 0; piece + 1 < pieces; ++piece) {
      double places[4] = {};
      double cubic[4] = {};
      for (int at = 0; at < 4; ++at) {
        places[at] = (piece + points[at]) * step;
        cubic[at] = function(places[at]);
      }
      // Newton's divided differences, which are then multiplied out.
      for (int order = 1; order < 4; ++order) {
        for (int at = 3; at >= order; --at) {
          cubic[at] = (cubic[at] - cubic[at - 1]) / (places[at] - places[at - order]);
        }
      }
      for (int order = 2; order >= 0; --order) {
        for (int at = order; at < 3; ++at) cubic[at] -= places[order] * cubic[at + 1];
      }
      for (int at = 0; at < 4; ++at) all.factors[at][piece] = static_cast<float>(cubic[at]);
    }
    return all;
  }

  /// For no `a` beyond `reach`.
  template <class L, class V>
  [[gnu::always_inline]] V at(V a) const {
    // Adding this much leaves the nearest whole number in the low bits.
    const V piece = L::multiply_add(a, L::splat(static_cast<float>(1 / step)), L::splat(0x1.8p23F));
    const V high = L::multiply_add(L::pick(factors[3], piece), a, L::pick(factors[2], piece));
    return L::multiply_add(L::multiply_add(high, a, L::pick(factors[1], piece)), a,
                           L::pick(factors[0], piece));
  }

  alignas(64) float factors[4][pieces];  // of 1, a, a² and a³
};

template <class L>
concept PicksFromTables =
    requires(const Cubics table, typename L::Vector piece) { L::pick(table.factors[0], piece); };

/// Φ(−a) − `Slopes` · a · φ(a), by series without negative terms: φ(a) is 1 / (√2π · e^(a²/2)), and
/// Φ(−a) is ½ − φ(a) · (a + a³/3 + a⁵/15 + …).
template <int Slopes>
constexpr double normal_tail(double a) {
  double exponential = 1;
  double odd_powers = a;
  double even_term = 1;
  double odd_term = a;
  for (int n = 1; even_term > 1e-17 * exponential; ++n) {
    exponential += even_term *= a * a / (2 * n);
    odd_powers += odd_term *= a * a / (2 * n + 1);
  }
  return 0.5 - (odd_powers + Slopes * a) * 0.3989422804014327 / exponential;
}

/// A template, so that only the files that use these tables work them out.
template <std::same_as<float> Real>
struct NormalPieces {
  static constexpr Cubics tail = Cubics::of(normal_tail<0>);
  static constexpr Cubics slope = Cubics::of(normal_tail<1>);  // of GELU, at −a
};

}  // namespace rankops::detail
