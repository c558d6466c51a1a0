// Makes, fills, exports and edits keyed tables. _table.py is the other end.
#include "table.hpp"

#include <tuple>

namespace rankops_torch {
namespace {

constexpr const char* table_op = "keyed table";

template <class T>
T* packed(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

AnyKeyedTable empty_table(ScalarType type, const std::string& optimizer,
                          const rankops::KeyedTableOptions& options) {
  std::optional<AnyKeyedTable> table;
  run<OnCpu>(table_op, new_tensor(host, {0}, type),
             [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& /*call*/) {
               table = AnyKeyedTable::of<T>(optimizer_named(optimizer), options);
             });
  return std::move(*table);
}

AnyKeyedTable::Contents arrays_of(const Contents& contents) {
  return {.size = contents[0].numel(),
          .rows = {.keys = packed<std::uint64_t>(contents[0]),
                   .weights = packed<void>(contents[1]),
                   .idle_steps = packed<Index>(contents[2])},
          .waiting = contents[3].numel(),
          .waiting_keys = {.keys = packed<std::uint64_t>(contents[3]),
                           .idle_steps = packed<Index>(contents[5]),
                           .counts = packed<Index>(contents[4])}};
}

}  // namespace

Table::Table(ScalarType type, const rankops::KeyedTableOptions& options)
    : type_(type), rows_(empty_table(type, "Sgd", options)) {}  // which has no state

AnyKeyedTable& Table::resumed() {
  if (!loaded_state_) return rows_;
  const Tensor& keys = loaded_state_->keys;
  const Tensor state = converted(loaded_state_->state, sum_type(type_));
  AnyKeyedTable rows = rebuilt(rows_->type().optimizer, loaded_state_->steps);
  rows.import_state(OnCpu::context(),
                    {packed<std::uint64_t>(keys), static_cast<std::size_t>(keys.numel())},
                    state.const_data_ptr());
  loaded_state_.reset();
  return rows_ = std::move(rows);
}

Contents Table::contents() const {
  const auto integers = [](Index count) { return new_tensor(host, {count}, ScalarType::Long); };
  const Index size = rows_->size(), waiting = rows_->waiting();
  Contents contents{integers(size),    new_tensor(host, {size, rows_->options().width}, type_),
                    integers(size),    integers(waiting),
                    integers(waiting), integers(waiting)};
  rows_->export_rows(0, size, arrays_of(contents).rows);
  rows_->export_waiting(0, waiting, arrays_of(contents).waiting_keys);
  return contents;
}

OptimizerState Table::optimizer_state() const {
  if (loaded_state_) return *loaded_state_;
  const Shape shape = rows_->type().state_shape(rows_->size(), rows_->options().width);
  const Tensor keys = new_tensor(host, {rows_->size()}, ScalarType::Long);
  const Tensor state = new_tensor(host, shape, sum_type(type_));
  rows_->export_rows(0, rows_->size(),
                     {.keys = packed<std::uint64_t>(keys), .state = packed<void>(state)});
  return {keys, state, rows_->steps(), rows_->placement()};
}

AnyKeyedTable Table::filled(const Contents& contents, std::uint64_t seed, Share stored,
                            Share own) const {
  rankops::KeyedTableOptions options = rows_->options();
  options.seed = seed;
  AnyKeyedTable rows = empty_table(contents.at(1).scalar_type(), rows_->type().optimizer, options);
  rows.import_contents(OnCpu::context(), table_op, arrays_of(contents), rows_->steps(), stored,
                       own);
  return rows;
}

void Table::replace(AnyKeyedTable rows, ScalarType type, OptimizerState state) {
  rows_ = std::move(rows);
  type_ = type;
  loaded_state_.reset();
  if (state.state.numel() > 0 || state.steps != rows_->steps()) loaded_state_ = std::move(state);
}

void Table::restart(const std::string& optimizer) {
  rows_ = rebuilt(optimizer, 0);
  loaded_state_.reset();
}

std::shared_ptr<AnyPulled> Table::unused_pull() {
  if (pulls_[0].use_count() != 1) std::swap(pulls_[0], pulls_[1]);
  if (pulls_[0].use_count() != 1) pulls_[0] = std::make_shared<AnyPulled>();
  return pulls_[0];
}

std::shared_ptr<AnyPulled> Table::pull_of(const Tensor& gradient, Share caller) const {
  for (const auto& pull : pulls_) {
    if (pull == nullptr || !rows_.can_push(*pull, caller)) continue;
    if (pull->grad_rows<float>().data() == gradient.const_data_ptr() && gradient.is_contiguous()) {
      return pull;
    }
  }
  return nullptr;
}

AnyKeyedTable Table::rebuilt(const std::string& optimizer, Index steps) const {
  AnyKeyedTable rows = empty_table(type_, optimizer, rows_->options());
  rows.import_contents(OnCpu::context(), table_op, arrays_of(contents()), steps, rows_->placement(),
                       rows_->placement());
  return rows;
}

namespace {

Share share_from(const std::vector<Index>& numbers) {
  return {static_cast<int>(numbers.at(0)), static_cast<int>(numbers.at(1))};
}

/// `row` is an empty tensor with the table's type and width.
Tensor new_table(const Tensor& row, Index seed, double init_scale, Index max_rows,
                 const std::string& rounding, Index admit_after, const std::string& when_full) {
  return new_handle(std::make_unique<Table>(
      row.scalar_type(), rankops::KeyedTableOptions{.width = row.size(1),
                                                    .seed = static_cast<std::uint64_t>(seed),
                                                    .init_scale = init_scale,
                                                    .max_rows = max_rows,
                                                    .rounding = rounding_named(rounding),
                                                    .admit_after = admit_after,
                                                    .when_full = when_full_named(when_full)}));
}

/// The contents, and then the seed and the two numbers of the share.
std::tuple<Contents, std::vector<Index>> export_table(const Tensor& handle) {
  const Turn table({handle});
  const auto [rank, nranks] = table->rows()->placement();
  return {table->contents(), {static_cast<Index>(table->rows()->options().seed), rank, nranks}};
}

/// Replaces the table on all ranks of the group, or on none. `contents` are packed, and have been
/// checked for their shapes and types.
void load_table(const Tensor& handle, const Contents& contents, Index seed,
                const std::vector<Index>& stored, const std::vector<Index>& own,
                const GroupArgument& group) {
  const Turn table({handle});
  ProcessGroup comm(group);
  std::optional<AnyKeyedTable> rows;
  OptimizerState state;
  prepare_together(comm, [&] {
    rows = table->filled(contents, static_cast<std::uint64_t>(seed), share_from(stored),
                         share_from(own));
    state = table->optimizer_state();
  });
  numbers_of_all(comm, {0});  // throws if another rank has failed
  table->replace(std::move(*rows), contents[1].scalar_type(), std::move(state));
}

void restart_optimizer(const Tensor& handle, const std::string& optimizer) {
  Turn({handle})->restart(optimizer);
}

/// Copies of the keys and their state, and then the steps and the two numbers of the share.
std::tuple<Tensor, Tensor, std::vector<Index>> export_state(const Tensor& handle) {
  const auto [keys, state, steps, share] = Turn({handle})->optimizer_state();
  return {keys, state, {steps, share.rank, share.nranks}};
}

/// Keeps these tensors, which are packed, and have been checked.
void load_state(const Tensor& handle, const Tensor& keys, const Tensor& state, Index steps,
                const std::vector<Index>& share) {
  Turn({handle})->load_state({keys, state, steps, share_from(share)});
}

void require_share(const std::vector<Index>& stored, const std::vector<Index>& own) {
  AnyKeyedTable::require_share(table_op, share_from(stored), share_from(own));
}

/// The rows and the waiting keys.
std::vector<Index> count_keys(const Tensor& handle) {
  const Turn table({handle});
  return {table->rows()->size(), table->rows()->waiting()};
}

void assign_rows(const Tensor& handle, const Tensor& keys, const Tensor& rows,
                 const GroupArgument& group) {
  const Turn table({handle});
  ProcessGroup comm(group);
  rankops::IndexView<> named;
  Tensor typed;
  prepare_together(comm, [&] {
    named = keys_of(keys);
    typed = converted(rows, table->type());
    table->resumed();
  });
  run<OnCpu>("assign_rows", typed, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    table->rows().assign<T>(OnCpu::context(), comm, {named, call.read("rows", typed)});
  });
}

Index erase_rows(const Tensor& handle, const Tensor& keys, const GroupArgument& group) {
  const Turn table({handle});
  ProcessGroup comm(group);
  rankops::IndexView<> named;
  prepare_together(comm, [&] {
    named = keys_of(keys);
    table->resumed();
  });
  return table->rows().erase(OnCpu::context(), comm, {named});
}

Index evict_rows(const Tensor& handle, Index idle_steps) {
  return Turn({handle})->resumed().evict(idle_steps);
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def(
      "_new_table(Tensor row, int seed, float init_scale, int max_rows, str rounding, "
      "int admit_after, str when_full) -> Tensor");
  library.def("_export_table(Tensor table) -> (Tensor[], int[])");
  library.def(
      "_load_table(Tensor table, Tensor[] contents, int seed, int[] stored, int[] own, "
      "int[] group) -> ()");
  library.def("_restart_optimizer(Tensor table, str optimizer) -> ()");
  library.def("_export_state(Tensor table) -> (Tensor, Tensor, int[])");
  library.def("_load_state(Tensor table, Tensor keys, Tensor state, int steps, int[] share) -> ()");
  library.def("_require_share(int[] stored, int[] own) -> ()");
  library.def("_count_keys(Tensor table) -> int[]");
  library.def("_assign_rows(Tensor table, Tensor keys, Tensor rows, int[] group) -> ()");
  library.def("_erase_rows(Tensor table, Tensor keys, int[] group) -> int");
  library.def("_evict_rows(Tensor table, int idle_steps) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_new_table", TORCH_BOX(&new_table));
  library.impl("_export_table", TORCH_BOX(&export_table));
  library.impl("_load_table", TORCH_BOX(&load_table));
  library.impl("_restart_optimizer", TORCH_BOX(&restart_optimizer));
  library.impl("_export_state", TORCH_BOX(&export_state));
  library.impl("_load_state", TORCH_BOX(&load_state));
  library.impl("_require_share", TORCH_BOX(&require_share));
  library.impl("_count_keys", TORCH_BOX(&count_keys));
  library.impl("_assign_rows", TORCH_BOX(&assign_rows));
  library.impl("_erase_rows", TORCH_BOX(&erase_rows));
  library.impl("_evict_rows", TORCH_BOX(&evict_rows));
}

}  // namespace
}  // namespace rankops_torch
