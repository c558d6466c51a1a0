// The trained click model, served on the CPU from a table of 8-bit or 4-bit rows, or from int8
// layers.
#pragma once

#include "model.hpp"

namespace clicks {

/// Takes the place of a `batch_fc_forward`, with a packed copy of its weights.
class Int8Layer {
 public:
  Int8Layer(Machine& machine, const Parameter<float>& weight)
      : cpu_(machine.context), weight_(cpu_, weight.value.view(), rankops::Precision::int8) {}

  void operator()(const rankops::BatchFcForwardArgs<float>& args) const {
    rankops::packed_fc_forward(cpu_, {.input = args.input,
                                      .weight = weight_,
                                      .bias = args.bias,
                                      .output = args.output,
                                      .activation = args.activation});
  }

 private:
  rankops::Cpu& cpu_;
  rankops::PackedWeights weight_;
};

/// It uses the dense layers of the model that it is made from, but no longer that model's table.
template <rankops::Communicator<Machine::Context> Comm>
class QuantizedModel {
 public:
  QuantizedModel(Machine& machine, Comm& comm, Model<float, Comm>& trained, int bits)
      : machine_(machine),
        comm_(comm),
        dense_(trained.dense),
        own_rows_(trained.own_rows),
        vocab_size_(trained.vocab_size()),
        bits_(bits) {
    rankops::quantize_rows(machine.context,
                           {.table = trained.table.view(), .output = table_.view(), .bits = bits});
  }

  /// Returns the sum of the items' losses.
  double forward(const Items<float>& items) {
    const View<float> embedded = embedded_.resized({slots, items.count, width});
    for (Index slot = 0; slot < slots; ++slot) {
      // Without offsets, each id is a bag of its own.
      rankops::quantized_bag_forward(
          machine_.context, {.table = table_.view(),
                             .ids = items.ids.sliced(0, slot, slot + 1).reshaped({items.count}),
                             .output = embedded.sliced(0, slot, slot + 1),
                             .bits = bits_,
                             .start_index = own_rows_.start,
                             .vocab_size = vocab_size_});
    }
    rankops::all_reduce_sum<float>(machine_.context, comm_,
                                   {.input = embedded, .output = embedded});
    return dense_.forward(items, embedded, items.count);
  }

 private:
  Machine& machine_;
  Comm& comm_;
  DenseLayers<float, Comm>& dense_;
  rankops::Shard own_rows_;
  Index vocab_size_;
  int bits_;
  Tensor<std::uint8_t> table_{machine_,
                              {own_rows_.size, rankops::quantized_row_bytes(width, bits_)}};
  Tensor<float> embedded_{machine_};
};

}  // namespace clicks
