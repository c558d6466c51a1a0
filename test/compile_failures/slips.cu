// The first error after each `// says` must hold its words. See slips.py.
#include <rankops/cuda/cuda.cuh>
#include <vector>

using namespace rankops;

extern Cuda gpu;
extern DeviceView<float> x, y;
extern DeviceView<double> doubles;
extern DeviceView<int> ids;
extern View<float> on_host;
extern std::vector<int> host_ids;

void slips() {
  // says host memory in a CUDA call
  batch_fc_forward(gpu, {.input = on_host, .weight = x, .output = y});
  // says host memory in a CUDA call
  c_embedding_forward(gpu, {x, host_ids, y});
  // says host memory in a CUDA call
  c_embedding_backward(gpu, {.ids = ids, .grad_output = x, .grad_table = add_to(on_host)});
  // says host memory in a CUDA call
  update_rows(gpu, {.table = on_host, .rows = ids, .grad_rows = x}, Sgd{});
  // says wrong element type
  batch_fc_forward(gpu, {.input = x, .weight = doubles, .output = y});
}
