// The kernels of products and tables in every type, at every remainder of their tiles.
#include "exercise.hpp"
#include "rankops/rankops.hpp"

namespace rankops {
namespace {

template <class T>
void exercise_products(Cpu& cpu, Index m, Index k, Index n) {
  exercise_forward<T>(cpu, m, k, n);
  static Numbers<T> x(3), w(5), b(11), dx(1), dw(1), db(1);
  batch_fc_backward<T>(cpu, {x.view({1, m, k}), w.view({1, k, n}), b.view({1, m, n}),
                             dx.view({1, m, k}), dw.view({1, k, n}), db.view({1, n})});
  for (Index j = 0; j < n; ++j) {
    require_equal("grad_bias", db[j], sum_of(m, [&](Index i) { return b[i * n + j]; }));
  }
  for (Index l = 0; l < k; ++l) {
    for (Index i = 0; i < m; ++i) {
      require_equal("grad_input", dx[i * k + l],
                    sum_of(n, [&](Index j) { return b[i * n + j] * w[l * n + j]; }));
    }
    for (Index j = 0; j < n; ++j) {
      require_equal("grad_weight", dw[l * n + j],
                    sum_of(m, [&](Index i) { return x[i * k + l] * b[i * n + j]; }));
    }
  }
}

/// Every line holds ±1 or only zeros, so it is exact as codes too, but for its scale.
void exercise_packed(Cpu& cpu, Index m, Index k, Index n) {
  static Numbers<float> x(3), w(5), y(1);
  for (const Precision precision :
       {Precision::float32, Precision::float16, Precision::bfloat16, Precision::int8}) {
    packed_fc_forward(cpu, {x.view({1, m, k}),
                            PackedWeights(cpu, w.view({1, k, n}), precision),
                            {},
                            y.view({1, m, n}),
                            Activation::gelu});
    for (Index at = 0; at < m * n; ++at) {
      double sum = 0;
      for (Index l = 0; l < k; ++l) sum += x[at / n * k + l] * w[l * n + at % n];
      require_equal("packed_fc", y[at], sum * __builtin_erfc(-sum * 0.7071067811865475) / 2, 1e-5);
    }
  }
}

template <class T>
void exercise_rows(Cpu& cpu, Index d) {
  static Numbers<T> table(5), rows(1), bags(1), grad_table(1), grad_weights(1);
  static Numbers<SumType<T>> history(1);
  const int id_values[] = {2, 0, 2, 1};
  const int bounds[] = {0, 3, 4};
  const IndexView<> ids(id_values, {4});
  const IndexView<> offsets(bounds, {3});
  c_embedding_forward<T>(cpu, {table.view({3, d}), ids, rows.view({4, d}), 0, 3});
  embedding_bag_forward<T>(cpu, {table.view({3, d}), ids, offsets, {}, bags.view({2, d})});
  embedding_bag_backward<T>(cpu, {table.view({3, d}),
                                  ids,
                                  offsets,
                                  {},
                                  bags.view({2, d}),
                                  grad_table.view({3, d}),
                                  grad_weights.view({4})});
  double squares = 0;
  for (Index j = 0; j < d; ++j) {
    require_equal("lookup", rows[3 * d + j], table[d + j]);
    require_equal("bag", bags[j], table[j] + 2 * table[2 * d + j]);
    require_equal("grad_table", grad_table[2 * d + j], 2 * bags[j]);
    squares += table[d + j] * table[d + j];
    history.values[j] = 0;
  }
  require_equal("grad_weights", grad_weights[3], squares);
  update_rows<T>(cpu, {rows.view({1, d}), history.view({1, d}), {bounds, {1}}, table.view({1, d})},
                 Adagrad{2});
  for (Index j = 0; j < d; ++j) {
    require_equal("adagrad", rows[j], table[2 * d + j] - 2 * table[j], sizeof(T) == 8 ? 1e-6 : 0);
  }
}

/// Each row runs from 0 to the largest code, so its scale is 1 and its codes are its elements.
void exercise_quantized(Cpu& cpu, Index d, int bits) {
  static Numbers<float> table(1), decoded(1), bag(1);
  static std::uint8_t packed[3000];
  const Index largest = (1 << bits) - 1;
  for (Index at = 0; at < 2 * d; ++at) {
    const Index code = at % d < 2 ? at % d * largest : at * 37 % (largest + 1);
    const Index row = at / d;
    table.values[at] = static_cast<float>(code - row);
  }
  const View<std::uint8_t> bytes(packed, {2, quantized_row_bytes(d, bits)});
  const int ids[] = {1, 0, 1};
  const int bounds[] = {0, 3};
  quantize_rows(cpu, {table.view({2, d}), bytes, bits});
  dequantize_rows(cpu, {bytes, decoded.view({2, d}), bits});
  quantized_bag_forward(
      cpu, {bytes, {ids, {3}}, {bounds, {2}}, {}, bag.view({1, d}), bits, Pooling::mean});
  for (Index j = 0; j < d; ++j) {
    require_equal("dequantised row", decoded[d + j], table[d + j]);
    require_equal("quantised mean", bag[j], static_cast<float>(table[j] + 2 * table[d + j]) / 3);
  }
}

template <class... Types>
void exercise() {
  Cpu cpu;
  for (Index width = 1; width <= 83; ++width) {
    for (Index rows = 1; rows <= 13; ++rows) {
      (exercise_products<Types>(cpu, rows, 14 - rows, width), ...);
    }
    (exercise_products<Types>(cpu, 1 + width % 17, width, 1 + width % 5), ...);
    exercise_packed(cpu, 1 + width % 11, 1 + width % 29, width);
    (exercise_rows<Types>(cpu, width), ...);
    (exercise_rows<Types>(cpu, 100 + width), ...);
    exercise_quantized(cpu, 1 + width, 8);
    exercise_quantized(cpu, 2 * width, 4);
  }
  exercise_plumbing();
  std::printf("right on %s\n", cpu_isa().data());
}

}  // namespace
}  // namespace rankops

int main() { rankops::exercise<float, double, rankops::Float16, rankops::BFloat16>(); }
