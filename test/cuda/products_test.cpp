// Matrix products at the sizes that reach each tile, the cut depth and cuBLAS, in each arithmetic.
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "on_device.hpp"
#include "support/random.hpp"

namespace rankops::test::products {

/// Matrices [G, rows, columns] on the device, row-major or column-major.
template <class T>
class Matrices {
 public:
  Matrices(const Shape& shape, bool column_major, float (*value_at)(Index))
      : memory_(column_major ? Shape{shape[0], shape[2], shape[1]} : shape, value_at),
        view_(column_major ? memory_.transposed(1, 2) : DeviceView<T>(memory_)) {}

  const DeviceView<T>& view() const { return view_; }
  DeviceView<T> lines() const { return view_.reshaped({view_.shape()[0], view_.shape()[2]}); }

  /// Row by row, or column by column.
  std::vector<double> values(bool by_columns = false) const {
    const auto stored = memory_.values();
    const DeviceView<T> view = by_columns ? view_.transposed(1, 2) : view_;
    const Index rows = view.shape()[1], columns = view.shape()[2];
    const Index strides[] = {view.stride(0), view.stride(1), view.stride(2)};
    return tabulated<double>(view.size(), [&](Index at) {
      return stored.data()[at / columns / rows * strides[0] + at / columns % rows * strides[1] +
                           at % columns * strides[2]];
    });
  }

 private:
  OnDevice<T> memory_;
  DeviceView<T> view_;
};

/// How many elements of c [G, M, N] differ from start(group, column) + a · b, by plain loops.
template <class T, class Start>
Index wrong_elements(const std::vector<double>& a_rows, const std::vector<double>& b_columns,
                     const Matrices<T>& c, const Start& start) {
  const Index rows = c.view().shape()[1], columns = c.view().shape()[2];
  const Index depth = std::ssize(a_rows) / c.view().shape()[0] / rows;
  Index wrong = 0;
  for (Index at = 0; const double got : c.values()) {
    const Index group = at / columns / rows;
    const double* const row = a_rows.data() + at / columns * depth;
    const double* const column = b_columns.data() + (group * columns + at % columns) * depth;
    double sum = start(group * columns + at++ % columns);
    for (Index k = 0; k < depth; ++k) sum += row[k] * column[k];
    wrong += got != static_cast<float>(static_cast<T>(static_cast<float>(sum))) ? 1 : 0;
  }
  return wrong;
}

/// The bits of `transposed` say which of input, weight and output are column-major.
template <class T>
void check_batch_fc(Backend& backend, const Shape& size, unsigned transposed = 0) {
  CAPTURE(size, transposed);
  const Index slots = size[0], rows = size[1], inputs = size[2], outputs = size[3];
  const auto make = [&](Index height, Index width, unsigned bit, float (*value_at)(Index)) {
    return Matrices<T>({slots, height, width}, (transposed & bit) != 0, value_at);
  };
  const auto seven = [](Index /*at*/) { return 7.F; };
  const auto x = make(rows, inputs, 1, trit), dx = make(rows, inputs, 1, seven);
  const auto w = make(inputs, outputs, 2, trit), dw = make(inputs, outputs, 2, seven);
  const auto dy = make(rows, outputs, 4, trit), y = make(rows, outputs, 4, seven);
  const auto b = make(1, outputs, 0, trit), db = make(1, outputs, 0, seven);
  backend.run([&](Cuda& gpu) {
    batch_fc_forward<T>(gpu, {x.view(), w.view(), b.lines(), y.view()});
    batch_fc_backward<T>(gpu,
                         {x.view(), w.view(), dy.view(), dx.view(), add_to(dw.view()), db.lines()});
  });
  const std::vector<double> ones(detail::to_size(slots * rows), 1);
  CHECK(wrong_elements(x.values(), w.values(true), y, trit) == 0);
  CHECK(wrong_elements(dy.values(), w.values(), dx, zero) == 0);
  CHECK(wrong_elements(x.values(true), dy.values(true), dw, seven) == 0);
  CHECK(wrong_elements(ones, dy.values(true), db, zero) == 0);

  std::vector<double> positive_part = y.values();
  for (double& value : positive_part) value = std::max(value, 0.0);
  backend.run([&](Cuda& gpu) {
    batch_fc_forward<T>(gpu, {x.view(), w.view(), b.lines(), y.view(), Activation::relu});
  });
  CHECK(static_cast<bool>(y.values() == positive_part));
}

TEST_CASE("batch_fc is right in every plain tile, whole and cut short", "[products]") {
  Backend backend;
  const Index tile = tuning_of(backend).float_tile = GENERATE(0, 1, 2, 3, 4, 5);
  check_batch_fc<float>(backend, {2, 260, 16, 64});
  check_batch_fc<float>(backend, {1, 151, 67, 21}, 7);
  check_batch_fc<float>(backend, {2, 3, 520, 5});
  if (tile < 3) check_batch_fc<double>(backend, {1, 270, 15, 66});
}

template <class T>
void check_every_tensor_tile(const CudaOptions& options) {
  Backend backend(options);
  detail::on_gpu::Tuning& tuning = tuning_of(backend);
  for (const Index tile : {0, 1, 2}) {
    CAPTURE(tile);
    tuning.streamed_tile = tuning.outer_tile = tile;
    check_batch_fc<T>(backend, {2, 40, 32, 64});
    check_batch_fc<T>(backend, {1, 150, 67, 21}, tile == 1 ? 7 : 0);
  }
  // One job takes several passes, with weights that are staged once, and then in slabs.
  tuning.streamed_tile = tuning.outer_tile = dynamic;
  tuning.staging_overhead = 1 << 20;
  detail::on_gpu::ContextAccess::resources(backend.gpu()).multiprocessors = 1;
  check_batch_fc<T>(backend, {1, 600, 9, 16});
  tuning.streamed_kib = 2;
  check_batch_fc<T>(backend, {1, 300, 72, 12});
  check_batch_fc<T>(backend, {2, 3, 520, 5});
}

TEST_CASE("batch_fc is right in every tensor-core tile, whole and cut short", "[products]") {
  check_every_tensor_tile<__half>({});
  check_every_tensor_tile<__nv_bfloat16>({});
  check_every_tensor_tile<float>({.tf32 = true});
  check_every_tensor_tile<float>({.tf32x3 = true});
}

TEST_CASE("batch_fc is right with weights that need more than 48 KiB of a block", "[products]") {
  Backend backend({.tf32 = true});
  tuning_of(backend).streamed_tile = 0;
  check_batch_fc<float>(backend, {1, 5, 250, 20});
}

TEST_CASE("batch_fc is right through cuBLAS in every order of rows and columns", "[products]") {
  Backend backend;
  tuning_of(backend).blas_extent_float = tuning_of(backend).blas_extent_tensor_cores = 32;
  for (unsigned transposed = 0; transposed < 8; ++transposed) {
    check_batch_fc<double>(backend, {2, 33, 34, 35}, transposed);
  }
  check_batch_fc<float>(backend, {2, 33, 34, 35});
  check_batch_fc<__half>(backend, {2, 33, 34, 35});
  check_batch_fc<__nv_bfloat16>(backend, {2, 33, 34, 35});
}

TEST_CASE("batch_fc is right when wide slots share one weight", "[products]") {
  constexpr Index n = 32;
  const Matrices<double> x({2, n, n}, false, trit), y({2, n, n}, false, zero);
  const Matrices<double> twice({2, n, n}, false, [](Index at) { return trit(at % (n * n)); });
  const DeviceView<double> w(twice.view().data(), {2, n, n}, {0, n, 1});
  Backend().run([&](Cuda& gpu) { batch_fc_forward<double>(gpu, {x.view(), w, {}, y.view()}); });
  CHECK(wrong_elements(x.values(), twice.values(true), y, zero) == 0);
}

/// value · 1, as a product of n × n matrices.
inline float times_one(const CudaOptions& options, float value, Index n) {
  const OnDevice<float> x({1, n, n}, [&](Index at) { return at == 0 ? value : 0; });
  const OnDevice<float> identity({1, n, n}, [&](Index at) { return at % (n + 1) == 0 ? 1 : 0; });
  const OnDevice<float> y({1, n, n});
  Backend(options).run([&](Cuda& gpu) { batch_fc_forward(gpu, {x, identity, {}, y}); });
  return y.values()[0];
}

// `./run gpu` runs this with NVIDIA_TF32_OVERRIDE=1 too.
TEST_CASE("float stays float unless TF32 is asked for", "[products][tf32]") {
  constexpr float fine = 1 + 0x1p-20F;
  CHECK(times_one({}, fine, 256) == fine);
  CHECK(times_one({}, fine, 8) == fine);
  CHECK(times_one({.tf32x3 = true}, fine, 8) == fine);
}

TEST_CASE("TF32 rounds to the nearest, and keeps NaN and infinity", "[products]") {
  CHECK(times_one({.tf32 = true}, 1 + 0x1p-20F, 8) == 1);
  CHECK(times_one({.tf32 = true}, 1 - 0x1p-20F, 8) == 1);
  CHECK(std::isnan(times_one({.tf32 = true}, std::bit_cast<float>(0x7FFFFFFF), 8)));
  CHECK(times_one({.tf32 = true}, HUGE_VALF, 8) == HUGE_VALF);
  CHECK(std::isnan(times_one({.tf32x3 = true}, HUGE_VALF, 8)));
  CHECK_THROWS_AS(Backend({.tf32 = true, .tf32x3 = true}), ShapeError);
}

TEST_CASE("three TF32 terms keep to their bound, which one term would break", "[products]") {
  constexpr Index n = 16, depth = 200;
  const auto real = [](Index at) { return std::sin(static_cast<float>(at * at % 9973)); };
  const Matrices<float> x({1, n, depth}, false, real), w({1, depth, n}, false, real);
  const Matrices<float> y({1, n, n}, false, zero), dw({1, n, n}, false, zero);
  const std::vector<double> rows = x.values(), columns = w.values(true);
  // The worst error over Σ|t|, of the same sums from both kernels.
  const auto worst_error = [&](const CudaOptions& options) {
    Backend(options).run([&](Cuda& gpu) {
      batch_fc_forward(gpu, {x.view(), w.view(), {}, y.view()});
      batch_fc_backward(gpu, {x.view().transposed(1, 2), y.view(), w.view(), {}, dw.view()});
    });
    double worst = 0;
    for (const std::vector<double>& results : {y.values(), dw.values()}) {
      for (std::size_t at = 0; at < results.size(); ++at) {
        double sum = 0, size = 0;
        for (std::size_t k = 0; k < depth; ++k) {
          const double term = rows[at / n * depth + k] * columns[at % n * depth + k];
          sum += term;
          size += std::abs(term);
        }
        worst = std::max(worst, std::abs(results[at] - sum) / size);
      }
    }
    return worst;
  };
  CHECK(worst_error({.tf32x3 = true}) < 0x1p-20);
  const double of_one_term = worst_error({.tf32 = true});
  CHECK((of_one_term > 0x1p-16 && of_one_term < 0x1p-10));
}

TEST_CASE("cuBLAS gets no size that overflows its int, and no layout that it cannot take",
          "[host]") {
  using namespace detail::on_gpu;
  constexpr Index past = Index{1} << 31U;
  const auto takes = [](Index groups, Index rows, Index row_stride, Index step) {
    const EvenProduct<float> product{{nullptr, 64, row_stride, step},
                                     {nullptr, 64, 8, 1},
                                     {{nullptr, 64, 8, 1}},
                                     groups,
                                     rows,
                                     8,
                                     8};
    return BlasProduct<float>::of(product).has_value();
  };
  CHECK(takes(past - 1, past - 1, past - 1, 1));
  CHECK_FALSE(takes(past, 8, 8, 1));
  CHECK_FALSE(takes(1, past, 8, 1));
  CHECK_FALSE(takes(1, 8, past, 1));
  CHECK_FALSE(takes(1, 8, 0, 1));
  CHECK_FALSE(takes(1, 8, -8, 1));
  CHECK_FALSE(takes(1, 8, 16, 2));
}

template <class T>
void check_rank_attention(const CudaOptions& options, Index inputs, Index outputs) {
  constexpr Index rows = 400, slots = 2, columns = 2 * slots + 1;
  // Most rows have position 1, and those at position 2 have no peer at position 1.
  const auto offset_at = [&](Index at) {
    const Index own = at / columns % 9 == 0 ? 2 : 1;
    if (at % columns == 0) return own;
    return at % columns % 2 == 0 ? at * 31 % rows : std::max(own, at % 3) * (at % 11 > 0 ? 1 : 0);
  };
  const OnDevice<Index> offset({rows, columns}, offset_at);
  const OnDevice<T> x({rows, inputs}, trit), w({slots * slots * inputs, outputs}, trit);
  const OnDevice<T> dy({rows, outputs}, trit), y(dy.shape()), dx(x.shape()), dw(w.shape());
  Backend(options).run([&](Cuda& gpu) {
    rank_attention_forward<T>(gpu, {x, offset, w, y});
    rank_attention_backward<T>(gpu, {x, offset, w, dy, dx, dw});
  });

  auto plain_y = List<float>::zeros(y.size()), plain_dx = List<float>::zeros(x.size());
  auto plain_dw = List<float>::zeros(w.size());
  for (Index pair = 0; pair < rows * slots; ++pair) {
    const Index i = pair / slots;
    const Index position = offset_at(i * columns + 2 * (pair % slots) + 1);
    const Index j = offset_at(i * columns + 2 * (pair % slots) + 2);
    const Index block = (offset_at(i * columns) - 1) * slots + position - 1;
    for (Index at = 0; position > 0 && at < inputs * outputs; ++at) {
      const Index in = j * inputs + at / outputs, out = i * outputs + at % outputs;
      const Index weight = block * inputs * outputs + at;
      plain_y[out] += trit(in) * trit(weight);
      plain_dx[in] += trit(out) * trit(weight);
      plain_dw[weight] += trit(in) * trit(out);
    }
  }
  CHECK(y.values() == plain_y);
  CHECK(dx.values() == plain_dx);
  CHECK(dw.values() == plain_dw);
}

TEST_CASE("rank_attention is right when blocks span several tiles, or none", "[products]") {
  const Index inputs = GENERATE(7, 16);
  check_rank_attention<float>({}, inputs, 4 * inputs);
  check_rank_attention<float>({.tf32 = true}, inputs, 24);
  check_rank_attention<float>({.tf32x3 = true}, inputs, 8);
  check_rank_attention<__half>({}, inputs, 24);
}

}  // namespace rankops::test::products
