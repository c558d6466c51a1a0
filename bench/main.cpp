#include "peers/products.hpp"
#include "rows.hpp"

int main(int argc, char** argv) {
  using namespace rankops::bench;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("isa", std::string(rankops::cpu_isa()));
  benchmark::AddCustomContext("kernels of rankops", std::string(rankops::cpu_isa()));
  benchmark::AddCustomContext("kernels of PyTorch", pytorch_kernels());
  benchmark::AddCustomContext("kernels of MKL", mkl_kernels());
  benchmark::AddCustomContext("kernels of LIBXSMM", libxsmm_kernels());
  benchmark::AddCustomContext("kernels of oneDNN", onednn_kernels());
  benchmark::AddCustomContext("kernels of OpenBLAS", openblas_kernels());
  add_batch_fc_rows();
  add_packed_fc_rows();
  add_rank_attention_rows();
  add_attention_rows();
  add_layer_rows();
  add_c_embedding_rows();
  add_embedding_bag_rows();
  add_quantized_rows();
  add_serving_rows();
  add_memory_rows();
  add_keyed_rows();
  add_update_rows();
  add_unzip_rows();
  benchmark::RunSpecifiedBenchmarks();
}
