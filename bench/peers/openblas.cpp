#include <dlfcn.h>

#include "peers/glue.hpp"

namespace rankops::bench {
namespace {

enum Cblas : int { row_major = 101, plain = 111, transposed = 112 };

using Sgemm = void (*)(Cblas, Cblas, Cblas, int m, int n, int k, float alpha, const float* a,
                       int lda, const float* b, int ldb, float beta, float* c, int ldc);

// Loaded by hand, because PyTorch's MKL already gives this process a cblas_sgemm.
template <class Function>
Function function_named(const char* name) {
  static void* const library =
      dlopen(RANKOPS_BENCH_OPENBLAS, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  return library != nullptr ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
}

// Its OpenMP build uses one thread inside a parallel loop, and all of them for a single slot.
void run(Sgemm sgemm, FcProblem<float>& p, Pass pass) {
  const auto n = static_cast<int>(p.rows);
  const auto i = static_cast<int>(p.inputs);
  const auto o = static_cast<int>(p.outputs);
  for_tasks(p.slots, true, [&](Index slot) {
    const float* const x = &p.input[slot * n * i];
    const float* const w = &p.weight[slot * i * o];
    float* const y = &p.output[slot * n * o];
    if (pass == Pass::forward) {
      fill_with_bias(&p.bias[slot * o], n, o, o, y);
      sgemm(row_major, plain, plain, n, o, i, 1, x, i, w, o, 1, y, o);
    } else {
      sgemm(row_major, plain, transposed, n, i, o, 1, y, o, w, o, 0, &p.grad_input[slot * n * i],
            i);
      sgemm(row_major, transposed, plain, i, o, n, 1, x, i, y, o, 0, &p.grad_weight[slot * i * o],
            o);
      std::fill_n(&p.grad_bias[slot * o], o, 0);
      add_rows(y, n, o, &p.grad_bias[slot * o]);
    }
  });
}

}  // namespace

Contender openblas_fc(FcProblem<float>& p, Pass pass) {
  const auto sgemm = function_named<Sgemm>("cblas_sgemm");
  if (sgemm == nullptr) return {"OpenBLAS", {}};
  return {"OpenBLAS", [&p, pass, sgemm] { run(sgemm, p, pass); }};
}

std::string openblas_kernels() {
  const auto core_name = function_named<const char* (*)()>("openblas_get_corename");
  return core_name != nullptr ? core_name() : "missing";
}

}  // namespace rankops::bench
