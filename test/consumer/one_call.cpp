// The call that instantiates the most kernels.
#include <rankops/rankops.hpp>

void differentiate(rankops::Cpu& cpu, const rankops::BatchFcBackwardArgs<float>& args) {
  rankops::batch_fc_backward(cpu, args);
}
