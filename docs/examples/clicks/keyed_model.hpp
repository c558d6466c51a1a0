// The click model with a batch for each rank: each feature's ids are hashed to the keys of a table
// of its own, and each rank has a whole copy of the dense layers.
#pragma once

#include <array>
#include <rankops/checkpoint.hpp>  // which also brings xxHash
#include <span>
#include <string>

#include "dense_layers.hpp"

namespace clicks {

/// A real program would hash the query's text, or the document's address.
inline std::uint64_t key_of(std::int32_t id) {
  const std::string text = std::to_string(id);
  return XXH3_64bits(text.data(), text.size());
}

/// The keys of one feature of some items.
inline std::vector<std::uint64_t> keys_of(const Items<float>& items, Index slot) {
  std::vector<std::uint64_t> keys;
  for (Index item = 0; item < items.count; ++item) {
    keys.push_back(
        key_of(items.ids.data()[slot * items.ids.stride(0) + item * items.ids.stride(1)]));
  }
  return keys;
}

/// One feature's part [N, width] of the embeddings [slots, N, width].
inline View<float> slot_of(const View<float>& embedded, Index slot) {
  return embedded.sliced(0, slot, slot + 1).reshaped({embedded.shape()[1], width});
}

/// The communicator of layers that are not sharded.
struct OneRank {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void all_gather(rankops::Cpu& /*cpu*/, const void* send, void* receive,
                         std::span<const Index> bytes) {
    Machine::copy(receive, send, static_cast<std::size_t>(bytes[0]));
  }
};

template <rankops::Communicator Comm>
class KeyedModel {
 private:
  Machine& machine_;
  Comm& comm_;
  OneRank one_rank_;

 public:
  KeyedModel(Machine& machine, Comm& comm) : machine_(machine), comm_(comm) {}

  /// Returns the sum of all ranks' losses. Keys that have no row read as zeros.
  double score(const Items<float>& own) { return forward(own, own.count, /*create=*/false); }

  /// The same, and one step down the mean loss of the `batch_rows` items of all ranks.
  double train(const Items<float>& own, Index batch_rows, const Optimizer& optimizer) {
    using namespace rankops;
    Cpu& cpu = machine_.context;
    const double loss = forward(own, batch_rows, /*create=*/true);
    const auto grad_embedded = grad_embedded_.resized(embedded_.view().shape());
    dense.backward(embedded_.view(), grad_embedded);
    for (Index slot = 0; const Pulled<>* pulled : {&from_queries_, &from_documents_}) {
      c_embedding_backward(cpu, {.ids = pulled->ids(),
                                 .grad_output = slot_of(grad_embedded, slot++),
                                 .grad_table = add_to(pulled->grad_rows())});
    }
    push_rows(cpu, comm_,
              std::array{Push(queries, from_queries_, optimizer),
                         Push(documents, from_documents_, optimizer)});
    for (const Parameter<float>* parameter : dense.parameters()) {
      all_reduce_sum(cpu, comm_,
                     {.input = parameter->grad.view(), .output = parameter->grad.view()});
    }
    dense.update(optimizer);
    return loss;
  }

  rankops::KeyedTable<Optimizer> queries{options(1)};
  rankops::KeyedTable<Optimizer> documents{options(2)};
  DenseLayers<float, OneRank> dense{machine_, one_rank_};

 private:
  // Uniform in ±0.1·√3 has the deviation 0.1 of the other weights. A key that only one batch has
  // gets no row.
  static rankops::KeyedTableOptions options(std::uint64_t seed) {
    return {
        .width = width, .seed = seed, .init_scale = 0.1 * std::numbers::sqrt3, .admit_after = 2};
  }

  double forward(const Items<float>& own, Index batch_rows, bool create) {
    using namespace rankops;
    Cpu& cpu = machine_.context;
    const std::vector<std::uint64_t> query_keys = keys_of(own, 0);
    const std::vector<std::uint64_t> document_keys = keys_of(own, 1);
    pull_rows(
        cpu, comm_,
        std::array{Pull(queries, from_queries_, {.keys = query_keys, .create = create}),
                   Pull(documents, from_documents_, {.keys = document_keys, .create = create})});
    const auto embedded = embedded_.resized({slots, own.count, width});
    for (Index slot = 0; const Pulled<>* pulled : {&from_queries_, &from_documents_}) {
      c_embedding_forward(
          cpu,
          {.table = pulled->rows(), .ids = pulled->ids(), .output = slot_of(embedded, slot++)});
    }
    double loss = dense.forward(own, embedded, batch_rows);
    all_reduce_sum<double>(cpu, comm_, {.input = {&loss, {1}}, .output = {&loss, {1}}});
    return loss;
  }

  rankops::Pulled<> from_queries_, from_documents_;
  Tensor<float> embedded_{machine_}, grad_embedded_{machine_};
};

}  // namespace clicks
