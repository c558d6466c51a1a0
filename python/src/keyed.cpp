// The calls on keyed tables. _table.py checks the shapes and types of what it imports.
#include <tuple>

#include "names.hpp"
#include "process_group.hpp"
#include "table.hpp"

namespace rankops_torch {
namespace {

namespace detail = rankops::detail;
using detail::KeyedPiece;
using detail::KeyedStore;
using TensorList = std::vector<Tensor>;

constexpr const char* keyed_op = "KeyedEmbeddingBag";

template <class T>
T* packed(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

rankops::IndexView<> keys_of(const Tensor& keys) {
  return HostTensors<float>(keyed_op, keys).indices("keys", keys);
}

Tensor new_table() { return new_handle(std::make_unique<Table>()); }

/// Returns an empty table that holds the type of `rows`.
Table table_for(const Tensor& rows, const std::string& optimizer,
                const rankops::KeyedTableOptions& options) {
  Table table;
  table.type = rows.scalar_type();
  run<OnCpu>(keyed_op, rows, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& /*call*/) {
    const auto set_types = [&]<class Optimizer>(const Optimizer& /*settings*/) {
      table.store = std::make_unique<KeyedStore>(detail::TableType::of<Optimizer, T>(),
                                                 detail::checked<rankops::SumType<T>>(options));
      table.prepare_step = detail::KeyedStep<Optimizer, detail::Stored<T>>::prepare;
    };
    std::visit(set_types, optimizer_named(optimizer));
    table.draw = detail::draw_row<detail::Stored<T>>;
  });
  return table;
}

void require_imported(Index imported, const Tensor& keys) {
  if (imported == keys.numel()) return;
  detail::fail<rankops::ValueError>(keyed_op, "the key ", packed<Index>(keys)[imported],
                                    " is listed twice");
}

/// Replaces all that the table holds, or throws and changes nothing. `contents` are as
/// `export_table` gives them, and the optimiser's state starts at zero.
void fill_table(const Tensor& handle, const TensorList& contents, const std::vector<Index>& share,
                const std::string& optimizer, Index steps, Index seed, double init_scale,
                Index max_rows, const std::string& rounding, Index admit_after,
                const std::string& when_full) {
  const Tensor &keys = contents.at(0), &rows = contents.at(1), &waiting_keys = contents.at(3);
  Table table = table_for(rows, optimizer,
                          {.width = rows.size(1),
                           .init_scale = init_scale,
                           .max_rows = max_rows,
                           .rounding = rounding_named(rounding),
                           .admit_after = admit_after,
                           .when_full = when_full_named(when_full)});
  KeyedStore& store = *table.store;
  store.reserve_import(keyed_op, keys.numel(), waiting_keys.numel(), waiting_keys.numel());
  store.restart(static_cast<std::uint64_t>(seed), steps,
                {static_cast<int>(share.at(0)), static_cast<int>(share.at(1))});
  const KeyedPiece admitted{.keys = packed<std::uint64_t>(keys),
                            .weights = packed<void>(rows),
                            .idle_steps = packed<Index>(contents.at(2))};
  require_imported(store.import_rows(keys.numel(), admitted), keys);
  const KeyedPiece waiting{.keys = packed<std::uint64_t>(waiting_keys),
                           .idle_steps = packed<Index>(contents.at(5)),
                           .counts = packed<Index>(contents.at(4))};
  require_imported(store.import_waiting(waiting_keys.numel(), waiting), waiting_keys);
  held_by<Table>(handle) = std::move(table);
}

/// Copies of the keys, rows and idle steps, and of the waiting keys, counts and idle steps.
TensorList export_table(const Tensor& handle) {
  const Table& table = held_by<Table>(handle);
  const KeyedStore& store = *table.store;
  const auto integers = [&](Index count) { return new_tensor(handle, {count}, ScalarType::Long); };
  TensorList contents{integers(store.size()),
                      new_tensor(handle, {store.size(), store.options().width}, table.type),
                      integers(store.size()),
                      integers(store.waiting()),
                      integers(store.waiting()),
                      integers(store.waiting())};
  store.export_rows(0, store.size(),
                    {.keys = packed<std::uint64_t>(contents[0]),
                     .weights = packed<void>(contents[1]),
                     .idle_steps = packed<Index>(contents[2])});
  store.export_waiting(0, store.waiting(),
                       {.keys = packed<std::uint64_t>(contents[3]),
                        .idle_steps = packed<Index>(contents[5]),
                        .counts = packed<Index>(contents[4])});
  return contents;
}

/// Copies of the keys, and of their optimiser state.
std::tuple<Tensor, Tensor> export_state(const Tensor& handle) {
  const Table& table = held_by<Table>(handle);
  const KeyedStore& store = *table.store;
  const Shape shape = store.type().state_shape(store.size(), store.options().width);
  const Tensor keys = new_tensor(handle, {store.size()}, ScalarType::Long);
  const Tensor state = new_tensor(handle, shape, sum_type(table.type));
  store.export_rows(0, store.size(),
                    {.keys = packed<std::uint64_t>(keys), .state = packed<void>(state)});
  return {keys, state};
}

/// Sets the optimiser state of those of the keys that have a row.
void import_state(const Tensor& handle, const Tensor& keys, const Tensor& state) {
  const KeyedStore& store = *held_by<Table>(handle).store;
  const detail::RecordFormat& format = store.format();
  if (format.state == 0) return;
  std::vector<Index> records(detail::to_size(keys.numel()));
  detail::Workspace work(OnCpu::context());
  store.find(work, packed<std::uint64_t>(keys), keys.numel(), records.data());
  for (const std::byte* next = packed<std::byte>(state); const Index record : records) {
    if (record != detail::no_record) {
      std::memcpy(store.rows()[record] + format.state_offset, next, detail::to_size(format.state));
    }
    next += format.state;
  }
}

/// The rows, the waiting keys and the steps, and then the rank and size of the share.
std::vector<Index> table_counts(const Tensor& handle) {
  const KeyedStore& store = *held_by<Table>(handle).store;
  return {store.size(), store.waiting(), store.steps(), store.placement().rank,
          store.placement().nranks};
}

Tensor owners_of(const Tensor& keys, Index nranks) {
  const Tensor owners = new_tensor(keys, shape_of(keys), ScalarType::Int);
  const std::span all(packed<std::uint64_t>(keys), detail::to_size(keys.numel()));
  std::ranges::transform(all, packed<std::int32_t>(owners), [nranks](std::uint64_t key) {
    return detail::owner_of(key, static_cast<int>(nranks));
  });
  return owners;
}

/// Returns the rows, ids and `grad_rows` of each table's pull. They are valid until its next.
TensorList pull_tables(const TensorList& handles, const TensorList& keys,
                       const std::vector<std::optional<Index>>& padding_keys, bool create,
                       const GroupArgument& group) {
  in_step(group, "pull_rows", [&](GroupCall& ranks) {
    std::vector<detail::PullCall> calls;
    for (std::size_t at = 0; at < handles.size(); ++at) {
      Table& table = held_by<Table>(handles[at]);
      rankops::PullRowsArgs args{.keys = keys_of(keys.at(at)), .create = create};
      if (const auto padding = padding_keys.at(at)) args.padding_key = detail::to_size(*padding);
      calls.push_back({detail::TableRef(table.store), &table.pulled, args, table.draw});
    }
    detail::pull(ranks, std::ssize(calls),
                 [&](Index at) -> const detail::PullCall& { return calls[detail::to_size(at)]; });
  });
  TensorList views;
  for (const Tensor& handle : handles) {
    const Table& table = held_by<Table>(handle);
    const detail::PullArrays& arrays = table.pulled.arrays;
    const Shape rows{table.pulled.distinct, table.pulled.width};
    views.push_back(borrowing_tensor(arrays.rows, rows, table.type));
    views.push_back(borrowing_tensor(arrays.ids, table.pulled.shape, ScalarType::Long));
    views.push_back(borrowing_tensor(arrays.gradients, rows, sum_type(table.type)));
  }
  return views;
}

/// `settings` holds as many for each table.
void push_tables(const TensorList& handles, const std::vector<double>& settings,
                 const GroupArgument& group) {
  in_step(group, "push_rows", [&](GroupCall& ranks) {
    std::vector<detail::PushCall> calls;
    for (auto next = settings.begin(); const Tensor& handle : handles) {
      Table& table = held_by<Table>(handle);
      const auto first = std::exchange(next, next + std::ssize(settings) / std::ssize(handles));
      calls.push_back({detail::TableRef(table.store), &table.pulled,
                       optimizer_named(table.store->type().optimizer, {first, next}),
                       table.prepare_step});
    }
    detail::push(ranks, std::ssize(calls),
                 [&](Index at) -> const detail::PushCall& { return calls[detail::to_size(at)]; });
  });
}

/// `rows` are packed, and have the table's type and width.
void assign_rows(const Tensor& handle, const Tensor& keys, const Tensor& rows,
                 const GroupArgument& group) {
  KeyedStore& store = *held_by<Table>(handle).store;
  ProcessGroup comm(group);
  run<OnCpu>(keyed_op, rows, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    detail::assign<T>(OnCpu::context(), comm, store, {keys_of(keys), call.read("rows", rows)});
  });
}

Index erase_rows(const Tensor& handle, const Tensor& keys, const GroupArgument& group) {
  ProcessGroup comm(group);
  return detail::erase(OnCpu::context(), comm, *held_by<Table>(handle).store, {keys_of(keys)});
}

Index evict_rows(const Tensor& handle, Index idle_steps) {
  return held_by<Table>(handle).store->evict(idle_steps);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_new_table() -> Tensor");
  library.def(
      "_fill_table(Tensor table, Tensor[] contents, int[] share, str optimizer, int steps, "
      "int seed, float init_scale, int max_rows, str rounding, int admit_after, str when_full) "
      "-> ()");
  library.def("_export_table(Tensor table) -> Tensor[]");
  library.def("_export_state(Tensor table) -> (Tensor, Tensor)");
  library.def("_import_state(Tensor table, Tensor keys, Tensor state) -> ()");
  library.def("_table_counts(Tensor table) -> int[]");
  library.def("_owners_of(Tensor keys, int nranks) -> Tensor");
  library.def(
      "_pull_tables(Tensor[] tables, Tensor[] keys, int?[] padding_keys, bool create, "
      "int[] group) -> Tensor[]");
  library.def("_push_tables(Tensor[] tables, float[] settings, int[] group) -> ()");
  library.def("_assign_rows(Tensor table, Tensor keys, Tensor rows, int[] group) -> ()");
  library.def("_erase_rows(Tensor table, Tensor keys, int[] group) -> int");
  library.def("_evict_rows(Tensor table, int idle_steps) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_new_table", TORCH_BOX(&new_table));
  library.impl("_fill_table", TORCH_BOX(&fill_table));
  library.impl("_export_table", TORCH_BOX(&export_table));
  library.impl("_export_state", TORCH_BOX(&export_state));
  library.impl("_import_state", TORCH_BOX(&import_state));
  library.impl("_table_counts", TORCH_BOX(&table_counts));
  library.impl("_owners_of", TORCH_BOX(&owners_of));
  library.impl("_pull_tables", TORCH_BOX(&pull_tables));
  library.impl("_push_tables", TORCH_BOX(&push_tables));
  library.impl("_assign_rows", TORCH_BOX(&assign_rows));
  library.impl("_erase_rows", TORCH_BOX(&erase_rows));
  library.impl("_evict_rows", TORCH_BOX(&evict_rows));
}

}  // namespace
}  // namespace rankops_torch
