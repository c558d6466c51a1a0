// The peers that only multiply.
#pragma once

#include "peers/peers.hpp"
#include "rankops/core/half.hpp"
#include "rankops/ops/packed_fc.hpp"

namespace rankops::bench {

/// How each slot's weights are stored: [I, O], or [O, I] as by `torch.nn.Linear`.
enum class Weights : std::uint8_t { plain, transposed };

Contender libxsmm_fc(FcProblem<float>& problem, Pass pass, Weights weights = Weights::plain);
Contender onednn_fc(FcProblem<float>& problem, Pass pass);
Contender onednn_fc(FcProblem<BFloat16>& problem, Pass pass);
Contender openblas_fc(FcProblem<float>& problem, Pass pass);

// These apply a ReLU, and pack the weights beforehand, which they take as transposed.
Contender fbgemm_fp16(FcProblem<float>& problem);
Contender fbgemm_int8(FcProblem<float>& problem);
Contender onednn_packed(FcProblem<float>& problem, Precision precision);
Contender onnx_runtime_int8(FcProblem<float>& problem, int threads);
Contender openvino_fc(FcProblem<float>& problem, Precision precision, int threads);

/// What `torch.nn.functional.linear` runs for each slot, and `baddbmm` on all at once.
Contender pytorch_linear(FcProblem<float>& problem, Weights weights);
Contender pytorch_baddbmm(FcProblem<float>& problem, Weights weights);

/// The kernels that each peer picked for this processor, in its own words.
std::string libxsmm_kernels();
std::string mkl_kernels();
std::string onednn_kernels();
std::string openblas_kernels();
std::string pytorch_kernels();

}  // namespace rankops::bench
