// Compiled twice, with -msse2 and with -mavx2, into one program. A product is what could go wrong,
// since its plan and its kernel must agree on the size of a tile.
#include "exercise.hpp"

static void exercise() {
  using namespace rankops;
  Cpu cpu;
  for (Index width = 1; width <= 83; ++width) {
    for (Index rows = 1; rows <= 13; ++rows) exercise_forward<float>(cpu, rows, 14 - rows, width);
  }
  exercise_plumbing();
  std::printf("right on %s\n", cpu_isa().data());
}

void exercise_with_avx2();

#if defined(__AVX2__)
void exercise_with_avx2() { exercise(); }
#else
int main() {
  exercise();
  exercise_with_avx2();
}
#endif
