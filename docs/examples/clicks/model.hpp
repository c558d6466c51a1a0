// The click model: a table of embeddings, of whose rows each rank holds a shard, and then the dense
// layers. The same code runs on the CPU and on CUDA.
#pragma once

#include "dense_layers.hpp"

namespace clicks {

/// The table is stored as Stored, which is T or a 16-bit type.
template <class T, rankops::Communicator<Machine::Context> Comm, class Stored = T>
class Model {
 private:
  Machine& machine_;
  Comm& comm_;
  Index vocab_size_;

 public:
  Model(Machine& machine, Comm& comm, Index vocab_size)
      : machine_(machine), comm_(comm), vocab_size_(vocab_size) {
    randomise(table, 1, [&](Index at) { return own_rows.start * width + at; });
  }

  /// Returns the sum of the items' losses.
  double forward(const Items<T>& items) { return dense.forward(items, embed(items), items.count); }

  /// The items' rows of the table, as [slots, N, width].
  View<const T> embed(const Items<T>& items) {
    const View<T> embedded = embedded_.resized({slots, items.count, width});
    rankops::c_embedding_forward<Stored, T>(machine_.context, {.table = table.view(),
                                                               .ids = items.ids,
                                                               .output = embedded,
                                                               .start_index = own_rows.start,
                                                               .vocab_size = vocab_size_});
    rankops::all_reduce_sum<T>(machine_.context, comm_, {.input = embedded, .output = embedded});
    return embedded;
  }

  /// After `forward`: the gradients of the mean loss.
  void backward() {
    dense.backward(embedded_.view(), grad_embedded.resized(embedded_.view().shape()));
  }

  /// After `backward`. The table's gradient is summed and applied in one call.
  void update(const Items<T>& items, const Optimizer& optimizer, rankops::Rounding rounding) {
    rankops::c_embedding_update<Stored, T>(machine_.context,
                                           {.table = table.view(),
                                            .state = table_state_.view(),
                                            .ids = items.ids,
                                            .grad_output = grad_embedded.view(),
                                            .start_index = own_rows.start,
                                            .vocab_size = vocab_size_,
                                            .step = ++steps_,
                                            .rounding = rounding},
                                           optimizer);
    dense.update(optimizer);
  }

  Index vocab_size() const { return vocab_size_; }

  rankops::Shard own_rows = rankops::shard_of(vocab_size_, comm_.size(), comm_.rank());
  Tensor<Stored> table{machine_, {own_rows.size, width}};
  DenseLayers<T, Comm> dense{machine_, comm_};
  Tensor<T> grad_embedded{machine_};

 private:
  Tensor<T> table_state_{machine_, rankops::state_shape(Optimizer(), table.view().shape())};
  Tensor<T> embedded_{machine_};
  Index steps_ = 0;
};

}  // namespace clicks
