// c_concat and c_split over a process group.
#include <numeric>

#include "process_group.hpp"

namespace rankops_torch {
namespace {

/// Without `width`, that of the result, the ranks first tell each other theirs.
Tensor c_concat(const Tensor& input, std::optional<Index> width, const GroupArgument& group) {
  ProcessGroup comm(group);
  Shape shape;
  prepare_together(comm, [&] {
    run<OnCpu>("c_concat", input, [](const auto&... /*only its type is checked*/) {});
    shape = rankops::c_concat_shape(shape_of(input), 1);
  });
  if (!width) {
    const std::vector<Index> widths = numbers_of_all(comm, {shape.back()});
    width = std::reduce(widths.begin(), widths.end());
  }
  shape.back() = *width;
  Tensor output;
  prepare_together(comm, [&] { output = new_tensor(host, shape, input.scalar_type()); });
  run<OnCpu>("c_concat", input, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    rankops::c_concat_forward<T>(
        OnCpu::context(), comm,
        {.input = call.read("input", input), .output = call.write("output", output)});
  });
  return output;
}

/// This rank's columns of its own input, or of the sum of all ranks' inputs.
Tensor c_split(const Tensor& input, bool summed, const GroupArgument& group) {
  ProcessGroup comm(group);
  Tensor output;
  run<OnCpu>("c_split", input, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    const Shape shape = rankops::c_split_shape(shape_of(input), comm.size(), comm.rank());
    rankops::c_concat_backward<T>(
        OnCpu::context(), comm,
        {.grad_output = call.read("input", input),
         .grad_input = call.make(output, shape),
         .upstream = summed ? rankops::Upstream::partial : rankops::Upstream::replicated});
  });
  return output;
}

/// Takes this rank's part in the next call of the others. All then throw with this reason.
void refuse_call(const std::string& reason, const GroupArgument& group) {
  ProcessGroup comm(group);
  prepare_together(comm, [&] { throw rankops::Error(reason); });
}

/// Returns every rank's numbers, unless a rank refuses the call.
std::vector<Index> gather_numbers(const std::vector<Index>& own, const GroupArgument& group) {
  ProcessGroup comm(group);
  return numbers_of_all(comm, own);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_c_concat(Tensor input, int? width, int[] group) -> Tensor");
  library.def("_c_split(Tensor input, bool summed, int[] group) -> Tensor");
  library.def("_refuse_call(str reason, int[] group) -> ()");
  library.def("_gather_numbers(int[] own, int[] group) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_c_concat", TORCH_BOX(&c_concat));
  library.impl("_c_split", TORCH_BOX(&c_split));
  library.impl("_refuse_call", TORCH_BOX(&refuse_call));
  library.impl("_gather_numbers", TORCH_BOX(&gather_numbers));
}

}  // namespace
}  // namespace rankops_torch
