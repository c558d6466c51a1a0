// The first error after each `// says` must hold its words. See slips.py.
#include <rankops/xtensor.hpp>
#include <vector>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xview.hpp>

using namespace rankops;

using Floats = std::vector<float>;
using Ids = std::vector<int>;

extern Cpu cpu;
extern ThreadComm& comm;
extern KeyedTable<Sgd> keyed;
extern Pulled<float> pulled;
extern Floats x, y;
extern Ids ids;
extern const Floats fixed;
extern std::vector<double> doubles;
extern std::vector<short> shorts;
extern xt::xarray<float> array;
extern const xt::xarray<float> fixed_array;
extern xt::xarray<double> double_array;
extern DeviceView<float> on_device;

void wrong_element_type() {
  // says wrong element type
  batch_fc_forward(cpu, {.input = doubles, .weight = x, .output = y});
  // says wrong element type
  rankops::batch_fc_forward(cpu, {double_array, double_array, {}, double_array});
  // says wrong element type
  batch_fc_forward<double>(cpu, {.input = doubles, .weight = array, .output = doubles});
  // says wrong element type
  unzip_forward(cpu, {.input = {doubles, {2, 2}}, .lod = ids, .output = {y, {2, 2}}});
  // says wrong element type
  all_reduce_sum(cpu, comm, {{doubles.data(), {4}, {1}}, y});
  // says wrong element type
  c_embedding_forward<Float16, float>(cpu, {.table = View(x), .ids = ids, .output = y});
  // says wrong element type
  c_embedding_backward(cpu, {.ids = ids, .grad_output = x, .grad_table = double_array});
  // says wrong element type
  c_embedding_backward(cpu, {.ids = ids, .grad_output = x, .grad_table = add_to(doubles)});
  // says wrong element type
  assign_rows(cpu, keyed, {.keys = ids, .rows = doubles});
}

void float_ids() {
  // says ids must be integers
  c_embedding_forward(cpu, {.table = x, .ids = x, .output = y});
  // says ids must be integers
  embedding_bag_forward(cpu, {.table = x, .ids = ids, .offsets = array, .output = y});
  // says ids must be integers of 32 or 64 bits
  update_rows(cpu, {.table = y, .rows = shorts, .grad_rows = x}, Sgd{});
  // says ids must be integers
  pull_rows(cpu, comm, keyed, pulled, {.keys = x, .create = false});
}

void const_output() {
  // says output must not be const
  batch_fc_forward(cpu, {.input = x, .weight = x, .output = fixed});
  // says output must not be const
  c_concat_forward(cpu, comm, {.input = x, .output = fixed_array});
  // says output must not be const
  batch_fc_backward(cpu, {.input = x, .grad_input = add_to(y), .grad_weight = fixed});
  // says output must not be const
  batch_fc_backward(cpu, {.input = x, .grad_input = add_to(fixed_array)});
  // says output must not be const
  add_to(View(fixed));
  // says output must not be const
  add_to(fixed, {2, 2});
}

void device_memory() {
  // says device memory in a CPU call
  batch_fc_forward(cpu, {.input = on_device, .weight = x, .output = y});
}

void expression() {
  // says expression must be stored in an array
  batch_fc_forward(cpu, {.input = array + array, .weight = x, .output = y});
  // says expression must be stored in an array
  c_embedding_forward(cpu, {.table = x, .ids = xt::arange(3), .output = y});
  // says expression must be stored in an array
  unzip_forward(cpu, {.input = xt::flatten(array), .lod = ids, .output = y});
  // says expression must be stored in an array
  unzip_backward(cpu, {.lod = ids, .grad_output = x, .grad_input = xt::reshape_view(array, {4})});
  // says expression must be stored in an array
  add_to(xt::view(array, xt::keep(0)));
}

void temporary() {
  // says temporary container would dangle
  batch_fc_forward(cpu, {.input = Floats(4), .weight = x, .output = y});
  // says temporary container would dangle
  c_embedding_forward(cpu, {.table = x, .ids = {Ids{0, 1}, {2, 1}}, .output = y});
  // says temporary container would dangle
  c_embedding_backward(cpu, {.ids = ids, .grad_output = x, .grad_table = Floats(4)});
  // says temporary container would dangle
  pull_rows(cpu, keyed, pulled, {Ids{1}});
  // says temporary container would dangle
  add_to(Floats(4));
}

void no_tensor() {
  // says braced values must be stored in a container
  embedding_bag_forward(cpu, {.table = x, .ids = {7, 42, 9, 1}, .offsets = ids, .output = y});
  // says pointer needs a shape
  batch_fc_forward(cpu, {.input = x, .weight = x, .output = y.data()});
}

// Later versions of GCC do not name these: see BracesSkipExplicit.
#if !defined(__clang__) && __GNUC__ * 100 + __GNUC_MINOR__ > 1202
#error the rest is skipped
#else
void made_by_name() {
  // says wrong element type
  View<const float>{doubles, {2, 2}};
  // says wrong element type
  Grad<float>{double_array};
  // says ids must be integers
  IndexView<>{array};
  // says output must not be const
  View<float>{fixed};
  // says expression must be stored in an array
  View<const float>{xt::zeros<float>({2})};
  // says temporary container would dangle
  View(Floats(4), {2, 2});
  // says host memory in a CUDA call
  DeviceView<float>{x};
}
#endif
