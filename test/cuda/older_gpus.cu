// Compiled for older architectures than the tests are: one call of each kind of kernel, and all
// that depends on having tensor cores.
#include "rankops/cuda/cuda.cuh"

void call_some_operators(rankops::Cuda& gpu) {
  using namespace rankops;
  batch_fc_backward<__nv_bfloat16>(gpu, {});
  build_rank_offset(gpu, {});
  c_embedding_forward<__half, float>(gpu, {});
  embedding_bag_forward(gpu, {});
  update_dense<__half>(gpu, {}, RowwiseAdagrad());
}
