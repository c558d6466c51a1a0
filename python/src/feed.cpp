// A `Publisher` whose entries are PyTorch's tensors and keyed modules.
#include <rankops/feed/publisher.hpp>
#include <utility>

#include "process_group.hpp"
#include "table.hpp"

namespace rankops_torch {
namespace {

namespace detail = rankops::detail;

struct Feed {
  rankops::Publisher publisher;
  std::size_t tensors = 0;
  const std::vector<Tensor>* published = nullptr;  // during a publish, in the order of their adding
};

detail::ElementType stored_type(const char* op, const Tensor& tensor) {
  constexpr std::pair<ScalarType, const char*> names[] = {
      {ScalarType::Bool, "BOOL"},    {ScalarType::Byte, "U8"},    {ScalarType::UInt16, "U16"},
      {ScalarType::UInt32, "U32"},   {ScalarType::UInt64, "U64"}, {ScalarType::Char, "I8"},
      {ScalarType::Short, "I16"},    {ScalarType::Int, "I32"},    {ScalarType::Long, "I64"},
      {ScalarType::Half, "F16"},     {ScalarType::Float, "F32"},  {ScalarType::Double, "F64"},
      {ScalarType::BFloat16, "BF16"}};
  for (const auto& [type, name] : names) {
    if (type == tensor.scalar_type()) return detail::type_named(name);
  }
  refuse_type(op, "a tensor", "Bool, of integers, or of reals of at least 16 bits", tensor);
}

detail::BorrowedTensor borrowed(const char* op, const Tensor& tensor) {
  const auto* const first = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
  auto result = detail::borrowed(
      rankops::View<const std::uint8_t>(first, shape_of(tensor), tensor.strides()));
  result.type = stored_type(op, tensor);  // the layout counts elements, so it holds for any type
  return result;
}

Tensor new_feed(const std::string& directory, Index bits) {
  if (!std::in_range<int>(bits)) throw rankops::ShapeError("Publisher: bits must be 8, 4 or 32");
  return new_handle(std::make_unique<Feed>(
      Feed{rankops::Publisher(directory, {.bits = static_cast<int>(bits)})}));
}

/// PyTorch may move a tensor's memory, so each publish brings the tensors anew.
void add_tensor(const Tensor& handle, const std::string& name, const Tensor& tensor) {
  Feed& feed = held_by<Feed>(handle);
  feed.publisher.add(
      name, borrowed("Publisher::add", tensor), {},
      [&feed, at = feed.tensors](const char* op) { return borrowed(op, feed.published->at(at)); });
  ++feed.tensors;
}

/// The table must outlive the feed.
void add_table(const Tensor& handle, const std::string& name, const Tensor& table) {
  held_by<Feed>(handle).publisher.add(name, detail::TableRef(held_by<Table>(table).store));
}

Index publish(const Tensor& handle, const std::vector<Tensor>& tensors,
              const GroupArgument& group) {
  Feed& feed = held_by<Feed>(handle);
  ProcessGroup comm(group);
  feed.published = &tensors;
  return feed.publisher.publish(OnCpu::context(), comm);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_new_feed(str directory, int bits) -> Tensor");
  library.def("_add_tensor(Tensor feed, str name, Tensor tensor) -> ()");
  library.def("_add_table(Tensor feed, str name, Tensor table) -> ()");
  library.def("_publish(Tensor feed, Tensor[] tensors, int[] group) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_new_feed", TORCH_BOX(&new_feed));
  library.impl("_add_tensor", TORCH_BOX(&add_tensor));
  library.impl("_add_table", TORCH_BOX(&add_table));
  library.impl("_publish", TORCH_BOX(&publish));
}

}  // namespace
}  // namespace rankops_torch
