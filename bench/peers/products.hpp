// The peers that only multiply.
#pragma once

#include "peers/peers.hpp"
#include "rankops/core/half.hpp"

namespace rankops::bench {

/// How each slot's weights are stored: [I, O], or [O, I] as by `torch.nn.Linear`.
enum class Weights : std::uint8_t { plain, transposed };

Contender libxsmm_fc(FcProblem<float>& problem, Pass pass, Weights weights = Weights::plain);
Contender onednn_fc(FcProblem<float>& problem, Pass pass);
Contender onednn_fc(FcProblem<BFloat16>& problem, Pass pass);
Contender openblas_fc(FcProblem<float>& problem, Pass pass);

/// With a ReLU, and with transposed weights that it rounds to fp16.
Contender fbgemm_fp16(FcProblem<float>& problem);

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
