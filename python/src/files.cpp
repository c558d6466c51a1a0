// A `Checkpoint` and a `Publisher` whose entries are PyTorch's tensors and keyed tables.
#include <rankops/checkpoint/checkpoint.hpp>
#include <rankops/feed/publisher.hpp>
#include <utility>

#include "table.hpp"

namespace rankops_torch {
namespace {

using Names = std::vector<std::string>;

template <class T>
auto borrowed_as(const Tensor& tensor) {
  // Only a load writes to it, and Python then marks the tensor as changed.
  auto* const first = static_cast<T*>(const_cast<void*>(tensor.const_data_ptr()));
  return rankops::detail::borrowed(rankops::View<T>(first, shape_of(tensor), tensor.strides()));
}

auto borrowed(const char* op, const Tensor& tensor) {
  using enum ScalarType;
  const std::pair<ScalarType, decltype(&borrowed_as<bool>)> ways[] = {
      {Bool, borrowed_as<bool>},
      {Byte, borrowed_as<std::uint8_t>},
      {UInt16, borrowed_as<std::uint16_t>},
      {UInt32, borrowed_as<std::uint32_t>},
      {UInt64, borrowed_as<std::uint64_t>},
      {Char, borrowed_as<std::int8_t>},
      {Short, borrowed_as<std::int16_t>},
      {Int, borrowed_as<std::int32_t>},
      {Long, borrowed_as<std::int64_t>},
      {Half, borrowed_as<rankops::Float16>},
      {BFloat16, borrowed_as<rankops::BFloat16>},
      {Float, borrowed_as<float>},
      {Double, borrowed_as<double>}};
  for (const auto& [type, borrow] : ways) {
    if (type == tensor.scalar_type()) return borrow(tensor);
  }
  refuse_type(op, "a tensor", "Bool, of integers, or of reals of at least 16 bits", tensor);
}

/// Makes a checkpoint of the tensors and then the tables, and does with it what `verb` says: "add",
/// which only checks the entries, "save", "replace", "load" or "warm_start". The last returns the
/// places of the names that are not stored.
std::vector<Index> use_checkpoint(const std::string& verb, const std::string& directory,
                                  const Names& names, const TensorList& tensors,
                                  const TensorList& handles, const GroupArgument& group) {
  const Turn tables(handles);
  ProcessGroup comm(group);
  rankops::Checkpoint checkpoint;
  prepare_together(comm, [&] {
    auto name = names.begin();
    for (const Tensor& tensor : tensors)
      checkpoint.add(*name++, borrowed("Checkpoint::add", tensor));
    for (std::size_t at = 0; at < handles.size(); ++at) {
      checkpoint.add(*name++, (verb == "add" ? tables[at].rows() : tables[at].resumed()).borrow());
    }
  });
  rankops::Cpu& cpu = OnCpu::context();
  std::vector<Index> not_stored;
  if (verb == "save" || verb == "replace") {
    checkpoint.save(cpu, comm, directory, {.replace = verb == "replace"});
  } else if (verb == "load") {
    checkpoint.load(cpu, comm, directory);
  } else if (verb == "warm_start") {
    for (const std::string& name : checkpoint.warm_start(cpu, comm, directory)) {
      not_stored.push_back(std::ranges::find(names, name) - names.begin());
    }
  }
  return not_stored;
}

struct Feed {
  rankops::Publisher publisher;
  TensorList tables{};
  std::size_t tensors = 0;
  const TensorList* published = nullptr;  // during a publish, in the order of their adding
};

Tensor new_feed(const std::string& directory, Index bits, bool replace) {
  if (!std::in_range<int>(bits)) throw rankops::ShapeError("Publisher: bits must be 8, 4 or 32");
  return new_handle(std::make_unique<Feed>(
      Feed{rankops::Publisher(directory, {.bits = static_cast<int>(bits), .replace = replace})}));
}

/// PyTorch may move a tensor's memory, so each publish brings the tensors anew.
void add_tensor(const Tensor& handle, const std::string& name, const Tensor& tensor) {
  Feed& feed = held_by<Feed>(handle);
  feed.publisher.add(
      name, borrowed("Publisher::add", tensor), {},
      [&feed, at = feed.tensors](const char* op) { return borrowed(op, feed.published->at(at)); });
  ++feed.tensors;
}

void add_table(const Tensor& handle, const std::string& name, const Tensor& table) {
  Feed& feed = held_by<Feed>(handle);
  feed.publisher.add(name, Turn({table})->rows().borrow());
  feed.tables.push_back(table);
}

Index publish(const Tensor& handle, const TensorList& tensors, const GroupArgument& group) {
  Feed& feed = held_by<Feed>(handle);
  const Turn tables(feed.tables);
  ProcessGroup comm(group);
  feed.published = &tensors;
  return feed.publisher.publish(OnCpu::context(), comm);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def(
      "_use_checkpoint(str verb, str directory, str[] names, Tensor[] tensors, Tensor[] tables, "
      "int[] group) -> int[]");
  library.def("_new_feed(str directory, int bits, bool replace) -> Tensor");
  library.def("_add_tensor(Tensor feed, str name, Tensor tensor) -> ()");
  library.def("_add_table(Tensor feed, str name, Tensor table) -> ()");
  library.def("_publish(Tensor feed, Tensor[] tensors, int[] group) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_use_checkpoint", TORCH_BOX(&use_checkpoint));
  library.impl("_new_feed", TORCH_BOX(&new_feed));
  library.impl("_add_tensor", TORCH_BOX(&add_tensor));
  library.impl("_add_table", TORCH_BOX(&add_table));
  library.impl("_publish", TORCH_BOX(&publish));
}

}  // namespace
}  // namespace rankops_torch
