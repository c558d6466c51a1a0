// The comparisons that the other tests rely on.
#include "support/checks.hpp"

namespace rankops::test::checks_tests {

TEST_CASE("no tolerance lets a finite value pass for an infinite one, or a NaN for any",
          "[checks]") {
  CHECK_NOTHROW(expect_values(Values{INFINITY, 1.05}, {INFINITY, 1}, 0.1));
  for (const double got : Values{1e300, -INFINITY, NAN})
    CHECK_THROWS(expect_values(Values{got}, {INFINITY}, 0.1));
  CHECK_THROWS(expect_values(Values{NAN}, {1}, 0.1));
}

}  // namespace rankops::test::checks_tests
