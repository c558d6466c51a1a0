// The operators for CPU tensors.
#include <sys/mman.h>

#include <rankops/rankops.hpp>

#include "bags.hpp"
#include "on_cpu.hpp"
#include "operators.hpp"

namespace rankops_torch {
namespace {

namespace detail = rankops::detail;

/// Throws what a step on these bags would throw for their gradient, and changes nothing.
void check_bag_gradient(const Tensor& table, const Tensor& ids, const Tensor& offsets,
                        const std::optional<Tensor>& weights, const std::string& mode,
                        std::optional<Index> padding_id, const Tensor& grad_output) {
  constexpr const char* op = "embedding_bag_update";
  run<OnCpu>(op, table, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    const rankops::EmbeddingBagUpdateArgs<T> args{
        .table = call.write("weight", table),
        .ids = call.indices("input", ids),
        .offsets = call.indices("offsets", offsets),
        .weights = call.read("per_sample_weights", weights),
        .grad_output = call.read("grad_output", grad_output),
        .pooling = pooling_named(mode),
        .padding_id = padding_id};
    const detail::BagRules rules = detail::check<rankops::Sgd>(args, /*strict=*/true);
    detail::Workspace work(OnCpu::context());
    const auto bags = detail::resolve_bags<rankops::SumType<T>>(work, op, args, rules);
    detail::check_gradient(work, op, "grad_output",
                           detail::bag_gradient(work, bags, args.grad_output), bags.weights);
  });
}

/// Throws what pooling would throw for these offsets, which a keyed module must know before it
/// makes any row.
void check_offsets(const Tensor& offsets, Index ids) {
  constexpr const char* op = "KeyedEmbeddingBag";
  const Index bags = rankops::embedding_bag_shape({0, 0}, {ids}, shape_of(offsets))[0];
  detail::Workspace work(OnCpu::context());
  detail::checked_offsets(work, op, HostTensors<float>(op, offsets).indices("offsets", offsets),
                          {.id_count = ids, .bags = bags, .strict = true});
}

void add_bag_gradient(const Tensor& grad_table, const Tensor& ids, const Tensor& offsets,
                      const std::optional<Tensor>& weights, const std::string& mode,
                      std::optional<Index> padding_id, const Tensor& grad_output) {
  run<OnCpu>(
      "KeyedEmbeddingBag", grad_table, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
        rankops::embedding_bag_backward<T>(
            OnCpu::context(), {.ids = call.indices("input", ids),
                               .offsets = call.indices("offsets", offsets),
                               .weights = call.read("per_sample_weights", weights),
                               .grad_output = call.read("grad_output", grad_output),
                               .grad_table = rankops::add_to(call.write("grad_table", grad_table)),
                               .pooling = pooling_named(mode),
                               .padding_id = padding_id});
      });
}

/// For a packed table that has not been written yet. Without huge pages, reading rows at random
/// mostly waits for page walks.
void prefer_huge_pages([[maybe_unused]] const Tensor& table) {
#if defined(MADV_HUGEPAGE)
  constexpr auto huge = static_cast<std::size_t>(detail::Pages::huge);
  void* first = table.mutable_data_ptr();
  std::size_t bytes = static_cast<std::size_t>(table.numel()) * table.element_size();
  if (std::align(huge, huge, first, bytes) == nullptr) return;
  madvise(first, bytes / huge * huge, MADV_HUGEPAGE);  // only a hint
#endif
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def(
      "_check_bag_gradient(Tensor table, Tensor ids, Tensor offsets, Tensor? weights, str mode, "
      "int? padding_id, Tensor grad_output) -> ()");
  library.def("_check_offsets(Tensor offsets, int ids) -> ()");
  library.def(
      "_add_bag_gradient(Tensor(a!) grad_table, Tensor ids, Tensor offsets, Tensor? weights, "
      "str mode, int? padding_id, Tensor grad_output) -> ()");
  library.def("_prefer_huge_pages(Tensor table) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CPU, library) {
  Operators<OnCpu>::register_in(library);
  BagOperators<OnCpu>::register_in(library);
  library.impl("_check_bag_gradient", TORCH_BOX(&check_bag_gradient));
  library.impl("_check_offsets", TORCH_BOX(&check_offsets));
  library.impl("_add_bag_gradient", TORCH_BOX(&add_bag_gradient));
  library.impl("_prefer_huge_pages", TORCH_BOX(&prefer_huge_pages));
}

}  // namespace
}  // namespace rankops_torch
