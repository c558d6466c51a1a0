// Compiled twice, with -msse2 and with -mavx2, into one program.
#include "exercise.hpp"

void exercise_with_avx2();

#if defined(__AVX2__)
void exercise_with_avx2() { rankops::exercise<float>(); }
#else
int main() {
  rankops::exercise<float>();
  exercise_with_avx2();
}
#endif
