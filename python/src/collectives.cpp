// c_concat and c_split over a process group.
#include <rankops/cpu/c_concat.hpp>

#include "process_group.hpp"

namespace rankops_torch {
namespace {

namespace detail = rankops::detail;

/// Without `width`, that of the result, the ranks first tell each other theirs.
Tensor c_concat(const Tensor& input, std::optional<Index> width, const GroupArgument& group) {
  Tensor output;
  in_step(group, "c_concat", [&](GroupCall& ranks) {
    run<OnCpu>(ranks.op, input, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
      const Shape shape = width ? detail::with_last(shape_of(input), *width)
                                : detail::concatenated_shape<T>(ranks, shape_of(input));
      detail::concatenate<T>(
          ranks, {.input = call.read("input", input), .output = call.make(output, shape)});
    });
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

/// Takes this rank's part in the next call of the others, which then throw with this reason.
void refuse_call(const std::string& reason, const GroupArgument& group) {
  ProcessGroup comm(group);
  detail::CallHeader refusal{.refused = true};
  detail::print_into(refusal.text, reason);
  detail::send_refusal(comm, refusal);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_c_concat(Tensor input, int? width, int[] group) -> Tensor");
  library.def("_c_split(Tensor input, bool summed, int[] group) -> Tensor");
  library.def("_refuse_call(str reason, int[] group) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_c_concat", TORCH_BOX(&c_concat));
  library.impl("_c_split", TORCH_BOX(&c_split));
  library.impl("_refuse_call", TORCH_BOX(&refuse_call));
}

}  // namespace
}  // namespace rankops_torch
