// PyTorch's forward passes for either layout of the weights, and the kernels that it runs them on.
#include <ATen/Version.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/from_blob.h>
#include <link.h>

#include <cstring>

#include "peers/products.hpp"

namespace rankops::bench {
namespace {

struct Tensors {
  Tensors(FcProblem<float>& p, Weights weights)
      : x(at::from_blob(p.input.data(), {p.slots, p.rows, p.inputs})),
        w(weights == Weights::plain
              ? at::from_blob(p.weight.data(), {p.slots, p.inputs, p.outputs})
              : at::from_blob(p.weight.data(), {p.slots, p.outputs, p.inputs}).mT()),
        b(at::from_blob(p.bias.data(), {p.slots, p.outputs})),
        y(at::from_blob(p.output.data(), {p.slots, p.rows, p.outputs})) {}

  at::Tensor x;
  at::Tensor w;
  at::Tensor b;
  at::Tensor y;
};

}  // namespace

// linear is addmm, here spared the making of its output and of its views.
Contender pytorch_linear(FcProblem<float>& p, Weights weights) {
  const Tensors t(p, weights);
  return {"linear",
          [x = t.x.unbind(), w = t.w.unbind(), b = t.b.unbind(), y = t.y.unbind()]() mutable {
            for (std::size_t slot = 0; slot < x.size(); ++slot) {
              at::addmm_out(y[slot], b[slot], x[slot], w[slot]);
            }
          }};
}

Contender pytorch_baddbmm(FcProblem<float>& p, Weights weights) {
  Tensors t(p, weights);
  return {"PyTorch", [t, b = t.b.unsqueeze(1)]() mutable { at::baddbmm_out(t.y, b, t.x, t.w); }};
}

std::string pytorch_kernels() { return at::get_cpu_capability(); }

// MKL loads one library of kernels at its first product.
std::string mkl_kernels() {
  FcProblem<float> problem{1, 64, 64, 64};
  pytorch_linear(problem, Weights::plain).run();
  std::string name = "unknown";
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* found) {
        for (const std::string set : {"def", "mc3", "avx2", "avx512", "avx10"}) {
          if (std::strstr(library->dlpi_name, ("libmkl_" + set + ".").c_str()) != nullptr) {
            *static_cast<std::string*>(found) = set;
          }
        }
        return 0;
      },
      &name);
  return name;
}

}  // namespace rankops::bench
