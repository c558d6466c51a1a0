// What the fused updates promise on the CPU alone, on calls of many tiles and several threads.
#include "support/checks.hpp"
#include "support/plain_optimizers.hpp"

namespace rankops::test::cpu_update_tests {
namespace {

/// A table, and a batch of values whose sums depend on their order.
template <class T, class Optimizer>
struct Training {
  Training(Index rows, Index width, Index count)
      : shape{rows, width},
        id_values(random.integers(count, 0, rows - 1)),
        table(shape, random.reals(size_of(shape))),
        state(state_shape(optimizer, shape), Values::zeros(size_of(state_shape(optimizer, shape)))),
        weights({count}, random.reals(count)),
        grad_output({count, width}, random.reals(count * width)),
        touched(Shape{count}),
        grad_rows({count, width}) {
    for (Index at = 0; at < count; at += 3) id_values[at] = rows / 2;
    while (bounds.back() < count) {
      bounds.push_back(std::min(count, bounds.back() + random.between(1, 5)));
    }
  }

  IndexView<> ids() const { return {id_values.data(), {id_values.count()}}; }
  IndexView<> offsets() const { return {bounds.data(), {bounds.count()}}; }
  View<T> grad_bags() const { return grad_output.view().sliced(0, 0, bounds.count() - 1); }

  /// A step on plain ids, and one on the same ids in bags.
  void step_fused(Cpu& cpu) const {
    c_embedding_update<T>(cpu,
                          {.table = table.view(),
                           .state = state.view(),
                           .ids = ids(),
                           .grad_output = grad_output.view(),
                           .step = 1},
                          optimizer);
    embedding_bag_update<T>(cpu,
                            {.table = table.view(),
                             .state = state.view(),
                             .ids = ids(),
                             .offsets = offsets(),
                             .weights = weights.view(),
                             .grad_output = grad_bags(),
                             .pooling = Pooling::mean,
                             .step = 2},
                            optimizer);
  }

  void step_unfused(Cpu& cpu) const {
    UpdateRowsArgs<T> update{table.view(), state.view(), touched.view(), grad_rows.view(), 0, 1};
    c_embedding_backward_sparse<T>(
        cpu, {ids(), grad_output.view(), touched.view(), grad_rows.view(), shape[0]});
    update_rows(cpu, update, optimizer);
    embedding_bag_backward_sparse<T>(cpu, {.ids = ids(),
                                           .offsets = offsets(),
                                           .weights = weights.view(),
                                           .grad_output = grad_bags(),
                                           .rows = touched.view(),
                                           .grad_rows = grad_rows.view(),
                                           .table_rows = shape[0],
                                           .pooling = Pooling::mean});
    ++update.step;
    update_rows(cpu, update, optimizer);
  }

  Random random{1};
  Optimizer optimizer = telling(Optimizer());
  Shape shape;
  Integers id_values;
  Integers bounds{0};
  Tensor<T> table;
  Tensor<T> state;
  Tensor<T> weights;
  Tensor<T> grad_output;
  Tensor<Index> touched;
  Tensor<T> grad_rows;
};

template <class T, class Optimizer>
void expect_unfused_bits() {
  for (const Shape& size : {Shape{5000, 13, 9000}, Shape{400, 70, 900}, Shape{7, 4500, 12}}) {
    CAPTURE(size[1]);
    Cpu alone;
    const Training<T, Optimizer> unfused(size[0], size[1], size[2]);
    unfused.step_unfused(alone);
    for (const int threads : {1, 3}) {
      Cpu cpu({.threads = threads});
      const Training<T, Optimizer> fused(size[0], size[1], size[2]);
      fused.step_fused(cpu);
      CHECK(static_cast<bool>(fused.table.values() == unfused.table.values()));
      CHECK(static_cast<bool>(fused.state.values() == unfused.state.values()));
    }
  }
}

TEST_CASE("a fused update gives the bits of the sparse gradient and update_rows", "[update]") {
  expect_unfused_bits<float, RowwiseAdagrad>();
  expect_unfused_bits<double, Adam>();
}

TEST_CASE("a fused update's scratch does not grow with the width", "[update]") {
  const auto scratch_at = [](Index width) {
    Cpu cpu;
    Training<float, RowwiseAdagrad>(50, width, 100).step_fused(cpu);
    return cpu.scratch_bytes();
  };
  CHECK(scratch_at(2048) == scratch_at(4));
}

}  // namespace
}  // namespace rankops::test::cpu_update_tests
