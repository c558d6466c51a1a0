#include "peers/glue.hpp"
// Second, because it changes macros that the standard library reads.
#include <libxsmm.h>

namespace rankops::bench {
namespace {

using Problem = FcProblem<float>;

/// Kernels are made beforehand, for bands of rows that stay in cache.
constexpr Index band = 96;

/// LIBXSMM is column-major, so each product appears transposed. A's and C's columns lie `stride`
/// apart.
class Product {
 public:
  Product(Index m, Index n, Index k, Index stride, bool adds, int flags = LIBXSMM_GEMM_FLAG_NONE) {
    constexpr libxsmm_datatype f32 = LIBXSMM_DATATYPE_F32;
    const Index ldb = flags == LIBXSMM_GEMM_FLAG_TRANS_B ? n : k;
    kernel_ = libxsmm_dispatch_gemm(
        libxsmm_create_gemm_shape(m, n, k, stride, ldb, stride, f32, f32, f32, f32),
        flags | (adds ? 0 : LIBXSMM_GEMM_FLAG_BETA_0), LIBXSMM_GEMM_PREFETCH_NONE);
  }

  void operator()(const float* a, const float* b, float* c) const {
    libxsmm_gemm_param operands;
    operands.a.primary = const_cast<float*>(a);
    operands.b.primary = const_cast<float*>(b);
    operands.c.primary = c;
    kernel_(&operands);
  }

 private:
  libxsmm_gemmfunction kernel_;
};

class Transposition {
 public:
  Transposition(Index rows, Index columns) {
    constexpr libxsmm_datatype f32 = LIBXSMM_DATATYPE_F32;
    kernel_ = libxsmm_dispatch_meltw_unary(
        LIBXSMM_MELTW_TYPE_UNARY_TRANSFORM_NORM_TO_NORMT,
        libxsmm_create_meltw_unary_shape(columns, rows, columns, rows, f32, f32, f32),
        LIBXSMM_MELTW_FLAG_UNARY_NONE);
  }

  void operator()(const float* from, float* to) const {
    libxsmm_meltw_unary_param operands;
    operands.in.primary = const_cast<float*>(from);
    operands.out.primary = to;
    kernel_(&operands);
  }

 private:
  libxsmm_meltwfunction_unary kernel_;
};

/// A task takes one of a slot's `row_parts` × `column_parts` equal parts.
Call forward(Problem& p, Index row_parts, Index column_parts, bool threaded) {
  const Index rows = p.rows / row_parts;
  const Index columns = p.outputs / column_parts;
  const auto whole = Product(columns, band, p.inputs, p.outputs, true);
  const auto last = Product(columns, (rows - 1) % band + 1, p.inputs, p.outputs, true);
  const auto multiply = [=, &p](Index slot, Index first_row, Index column) {
    for (Index row = 0; row < rows; row += band) {
      const Index at = slot * p.rows + first_row + row;
      float* const y = &p.output[at * p.outputs + column];
      fill_with_bias(&p.bias[slot * p.outputs + column], std::min(band, rows - row), columns,
                     p.outputs, y);
      (row + band < rows ? whole : last)(&p.weight[slot * p.inputs * p.outputs + column],
                                         &p.input[at * p.inputs], y);
      if (p.activation == Activation::relu)
        apply_relu(std::min(band, rows - row), columns, p.outputs, y);
    }
  };
  const Index parts = row_parts * column_parts;
  if (parts == 1) {
    return [=, &p] { for_tasks(p.slots, threaded, [&](Index slot) { multiply(slot, 0, 0); }); };
  }
  return [=, &p] {
    for_tasks(p.slots * parts, threaded, [&](Index task) {
      multiply(task / parts, task % row_parts * rows, task % parts / row_parts * columns);
    });
  };
}

// Weights that are stored as [O, I] are turned in each call, or else the rows are, before and
// after.
Call forward_turning_weights(Problem& p, bool threaded) {
  return [&p, threaded, multiply = Product(p.outputs, p.rows, p.inputs, p.outputs, true),
          turn = Transposition(p.outputs, p.inputs)] {
    for_tasks(p.slots, threaded, [&](Index slot) {
      thread_local Buffer<float> w;
      w.resize(p.inputs * p.outputs);
      turn(&p.weight[slot * p.inputs * p.outputs], w.data());
      float* const y = &p.output[slot * p.rows * p.outputs];
      fill_with_bias(&p.bias[slot * p.outputs], p.rows, p.outputs, p.outputs, y);
      multiply(w.data(), &p.input[slot * p.rows * p.inputs], y);
    });
  };
}

Call forward_turning_rows(Problem& p, bool threaded) {
  return [&p, threaded, multiply = Product(p.rows, p.outputs, p.inputs, p.rows, false),
          turn = Transposition(p.rows, p.inputs), turn_back = Transposition(p.outputs, p.rows)] {
    for_tasks(p.slots, threaded, [&](Index slot) {
      thread_local Buffer<float> turned;
      turned.resize(p.rows * (p.inputs + p.outputs));
      float* const x = turned.data();
      float* const product = x + p.rows * p.inputs;
      turn(&p.input[slot * p.rows * p.inputs], x);
      multiply(x, &p.weight[slot * p.inputs * p.outputs], product);
      float* const y = &p.output[slot * p.rows * p.outputs];
      turn_back(product, y);
      for (Index row = 0; row < p.rows; ++row) {
        add_rows(&p.bias[slot * p.outputs], 1, p.outputs, y + row * p.outputs);
      }
    });
  };
}

struct GradientKernels {
  const Problem& p;
  Index rows;
  Product grad_input = Product(p.inputs, rows, p.outputs, p.inputs, false);
  Product grad_weight =
      Product(p.outputs, p.inputs, rows, p.outputs, true, LIBXSMM_GEMM_FLAG_TRANS_B);
};

/// A task takes one of a slot's equal `parts` of rows. All but the first sum into `spare`.
Call backward(Problem& p, Index parts, bool threaded) {
  const Index rows = p.rows / parts;
  const Index weights = p.inputs * p.outputs;
  return [=, &p, whole = GradientKernels{p, band}, last = GradientKernels{p, (rows - 1) % band + 1},
          turn = Transposition(p.inputs, p.outputs),
          spare = Buffer<float>(p.slots * (parts - 1) * (weights + p.outputs))]() mutable {
    const auto spare_of = [&](Index slot, Index part) {
      return &spare[(slot * (parts - 1) + part - 1) * (weights + p.outputs)];
    };
    for_tasks(p.slots * parts, threaded, [&](Index task) {
      const Index slot = task / parts;
      const Index part = task % parts;
      float* const dw = part == 0 ? &p.grad_weight[slot * weights] : spare_of(slot, part);
      float* const db = part == 0 ? &p.grad_bias[slot * p.outputs] : dw + weights;
      thread_local Buffer<float> w;
      w.resize(weights);
      turn(&p.weight[slot * weights], w.data());
      std::fill_n(dw, weights, 0);
      std::fill_n(db, p.outputs, 0);
      for (Index row = 0; row < rows; row += band) {
        const GradientKernels& kernels = row + band < rows ? whole : last;
        const Index at = task * rows + row;
        const float* dy = &p.output[at * p.outputs];
        if (p.activation == Activation::relu) {
          thread_local Buffer<float> gated;
          gated.resize(band * p.outputs);
          copy_gated(p, at * p.outputs, kernels.rows * p.outputs, gated.data());
          dy = gated.data();
        }
        kernels.grad_input(w.data(), dy, &p.grad_input[at * p.inputs]);
        kernels.grad_weight(dy, &p.input[at * p.inputs], dw);
        add_rows(dy, kernels.rows, p.outputs, db);
      }
    });
    for (Index part = 1; part < parts; ++part) {
      for (Index slot = 0; slot < p.slots; ++slot) {
        add_rows(spare_of(slot, part), 1, weights, &p.grad_weight[slot * weights]);
        add_rows(spare_of(slot, part) + weights, 1, p.outputs, &p.grad_bias[slot * p.outputs]);
      }
    }
  };
}

}  // namespace

// With few slots the threads share each slot's rows or columns, and a small call may leave one
// idle.
Contender libxsmm_fc(Problem& p, Pass pass, Weights weights) {
  const Index parts = parts_per_slot(p.slots);
  const Index row_parts = p.rows % parts == 0 ? parts : 1;
  std::vector<Call> forms;
  for (const bool threaded : {false, true}) {
    if (threaded && omp_get_max_threads() == 1) break;
    if (pass == Pass::backward) {
      forms.push_back(backward(p, threaded ? row_parts : 1, threaded));
    } else if (weights == Weights::transposed) {
      forms.push_back(forward_turning_weights(p, threaded));
      forms.push_back(forward_turning_rows(p, threaded));
    } else {
      forms.push_back(forward(p, threaded ? row_parts : 1, 1, threaded));
      if (parts > 1 && p.outputs % parts == 0) forms.push_back(forward(p, 1, parts, threaded));
    }
  }
  return {"LIBXSMM", fastest_of(forms)};
}

std::string libxsmm_kernels() {
  libxsmm_init();
  return libxsmm_get_target_arch();
}

}  // namespace rankops::bench
