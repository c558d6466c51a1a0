// The click model with a batch for each rank: ids are hashed to the keys of a keyed table, and each
// rank has a whole copy of the dense layers.
#pragma once

#include <span>
#include <string>

#include "dense_layers.hpp"

namespace clicks {

/// FNV-1a of a text such as "document=17". Any hash that stays the same from run to run will do.
inline std::uint64_t key_of(Index slot, std::int32_t id) {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (const char letter : (slot == 0 ? "query=" : "document=") + std::to_string(id)) {
    hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3U;
  }
  return hash;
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

  /// Returns the sum of all ranks' losses. Keys that training never met have rows of zeros.
  double score(const Items<float>& own) { return forward(own, own.count, /*create=*/false); }

  /// The same, and one step down the mean loss of the `batch_rows` items of all ranks.
  double train(const Items<float>& own, Index batch_rows, const Optimizer& optimizer) {
    using namespace rankops;
    Cpu& cpu = machine_.context;
    const double loss = forward(own, batch_rows, /*create=*/true);
    const auto grad_embedded = grad_embedded_.resized(embedded_.view().shape());
    dense.backward(embedded_.view(), grad_embedded);
    c_embedding_backward(cpu, {.ids = pulled_.ids(),
                               .grad_output = grad_embedded,
                               .grad_table = add_to(pulled_.grad_rows())});
    push_rows(cpu, comm_, table, pulled_, optimizer);
    for (const Parameter<float>* parameter : dense.parameters()) {
      all_reduce_sum(cpu, comm_,
                     {.input = parameter->grad.view(), .output = parameter->grad.view()});
    }
    dense.update(optimizer);
    return loss;
  }

  // Uniform in ±0.1·√3 has the deviation 0.1 of the other weights.
  rankops::KeyedTable<Optimizer> table{
      {.width = width, .seed = 1, .init_scale = 0.1 * std::numbers::sqrt3}};
  DenseLayers<float, OneRank> dense{machine_, one_rank_};

 private:
  double forward(const Items<float>& own, Index batch_rows, bool create) {
    using namespace rankops;
    Cpu& cpu = machine_.context;
    const auto keys = keys_.resized(own.ids.shape());
    for (Index slot = 0; slot < slots; ++slot) {
      for (Index item = 0; item < own.count; ++item) {
        const std::int32_t id = own.ids.data()[slot * own.ids.stride(0) + item * own.ids.stride(1)];
        keys.data()[slot * own.count + item] = key_of(slot, id);
      }
    }
    pull_rows(cpu, comm_, table, pulled_, {.keys = keys, .create = create});
    const auto embedded = embedded_.resized({slots, own.count, width});
    c_embedding_forward(cpu, {.table = pulled_.rows(), .ids = pulled_.ids(), .output = embedded});
    double loss = dense.forward(own, embedded, batch_rows);
    all_reduce_sum<double>(cpu, comm_, {.input = {&loss, {1}}, .output = {&loss, {1}}});
    return loss;
  }

  rankops::Pulled<> pulled_;
  Tensor<std::uint64_t> keys_{machine_};
  Tensor<float> embedded_{machine_}, grad_embedded_{machine_};
};

}  // namespace clicks
