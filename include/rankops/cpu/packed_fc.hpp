// A layer for serving, whose weights are laid out once and then multiplied by many times.
#pragma once

#include <memory>

#include "rankops/cpu/detail/products/multiply_slots.hpp"
#include "rankops/cpu/detail/products/packed_store.hpp"

namespace rankops {

struct PackedFcForwardArgs;

/// A copy of weights [S, I, O] in the layout and precision in which this processor multiplies. It
/// never changes, so any number of threads may use it at once, and its copies share their memory.
class PackedWeights {
 public:
  /// Absent weights, which `packed_fc_forward` refuses.
  PackedWeights() = default;

  /// `weight` may have any layout. It is a `ShapeError` unless it has three axes, and a
  /// `ValueError` if an element is not finite, or would not be in that precision.
  template <std::same_as<float> T = float>  // so that only files that pack compile the kernels
  PackedWeights(Cpu& cpu, const std::type_identity_t<View<const T>>& weight,
                Precision precision = Precision::float32)
      : shape_(weight.shape()), precision_(precision) {
    using namespace detail;
    constexpr const char* op = "PackedWeights";
    check_operands(op, {{Role::input, "weight", weight}});
    require(weight.ndim() == 3, op, "weight must have 3 axes, [S, I, O]", "weight", shape_);
    Workspace work(cpu);
    with_element(op, precision, [&](auto element) {
      store_ = std::make_shared<const PackedStore>(work, op, weight, element);
    });
  }

  const Shape& shape() const { return shape_; }
  Precision precision() const { return precision_; }

  /// The memory that the weights take.
  Index bytes() const { return store_ != nullptr ? store_->bytes() : 0; }

 private:
  friend void packed_fc_forward(Cpu& cpu, const PackedFcForwardArgs& args);

  Shape shape_;
  Precision precision_ = Precision::float32;
  std::shared_ptr<const detail::PackedStore> store_;
};

/// Borrows `PackedWeights`, as a `View` borrows a tensor.
class PackedView {
 public:
  PackedView() = default;
  PackedView(const PackedWeights& weights) : weights_(&weights) {}

 private:
  friend void packed_fc_forward(Cpu& cpu, const PackedFcForwardArgs& args);

  const PackedWeights* weights_ = nullptr;
};

struct PackedFcForwardArgs {
  View<const float> input{};  ///< [S, N, I]
  PackedView weight{};        ///< [S, I, O]
  View<const float> bias{};   ///< [S, O], optional
  View<float> output{};       ///< [S, N, O]
  Activation activation = Activation::none;
  View<const float> gate{};      ///< [S, N, O], optional
  View<const float> residual{};  ///< [S, N, O], optional
};

/// output[s] = activation(input[s] · weight[s] + bias[s]) · gate[s] + residual[s], in the weights'
/// precision. A row's bits do not depend on the other rows. `output` must not overlap another
/// tensor.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and has then written nothing.
inline void packed_fc_forward(Cpu& cpu, const PackedFcForwardArgs& args) {
  using namespace detail;
  constexpr const char* op = "packed_fc_forward";
  const PackedWeights* const weights = args.weight.weights_;
  if (weights == nullptr || weights->store_ == nullptr) {
    fail<ShapeError>(op, "weight is required, but is absent");
  }
  check_packed_fc(op, args, weights->shape());
  if (args.output.size() == 0) return;

  Workspace work(cpu);
  const Shape& shape = args.output.shape();
  const PackedLayout& layout = weights->store_->layout();
  const auto input = read_rows(work, args.input);
  const auto bias = read_rows(work, args.bias);
  const MultiplyPacked all{.m = shape[1],
                           .n = shape[2],
                           .k = args.input.shape()[2],
                           .a = input.rows_of(0),
                           .b = weights->store_->slots(),
                           .bias = bias.first.data,
                           .series = {shape[0], input.stride, 0, 0, bias.stride},
                           .cold = is_cold(args.input, args.output, args.gate, args.residual)};
  const Cycles cost = static_cast<Cycles>(shape[0]) * cycles_to_multiply(all.m, all.n, all.k) /
                      static_cast<Cycles>(layout.word_terms);
  const Crew crew = work.crew_for(cost);
  const ForwardCut cut =
      cut_forward<float>(shape, cost, crew.size, ProductOutput<float>::is_staged(args.output),
                         layout.panel_columns, all.n);
  multiply_in_parts(
      work, crew, cut, all, args.output,
      {.activation = args.activation,
       .gate = matrices_of(args.gate),
       .residual = matrices_of(args.residual)},
      packed_scratch(all.m, all.k),
      [multiply = layout.multiply](const MultiplyPacked& job, const Part&) { multiply(job); });
}

}  // namespace rankops
