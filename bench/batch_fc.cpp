#include "peers/products.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

template <class T, class W>
View<W> weights_of(const FcProblem<T>& p, Buffer<W>& values, Weights weights) {
  if (weights == Weights::plain) return view(values, {p.slots, p.inputs, p.outputs});
  return view(values, {p.slots, p.outputs, p.inputs}).transposed(1, 2);
}

// Views are made inside the timed call, as users make them.
template <class T>
void run(Cpu& cpu, FcProblem<T>& p, Pass pass, Weights weights = Weights::plain) {
  const View<T> x = view(p.input, {p.slots, p.rows, p.inputs});
  const View<T> w = weights_of(p, p.weight, weights);
  const View<T> y = view(p.output, {p.slots, p.rows, p.outputs});
  if (pass == Pass::forward) {
    batch_fc_forward<T>(cpu, {x, w, view(p.bias, {p.slots, p.outputs}), y, p.activation});
  } else {
    batch_fc_backward<T>(
        cpu, {x, w, y, view(p.grad_input, x.shape()), view(p.grad_weight, w.shape()),
              view(p.grad_bias, {p.slots, p.outputs}), p.activation,
              p.activation == Activation::none ? View<T>() : view(p.activated, y.shape())});
  }
}

std::string row_name(const std::string& group, Pass pass, const Shape& size,
                     const std::string& kind = "") {
  return group + "/batch_fc " + kind + name_of(pass) + "/" +
         label({size[0], size[1], size[2], size[3]});
}

/// 16-bit values are multiplied as floats.
template <class T>
Contender peak_of(const FcProblem<T>& p, Pass pass, int threads) {
  const Index products = std::ssize(p.output) * p.inputs * (pass == Pass::forward ? 1 : 2);
  return fma_limit(static_cast<double>(products), sizeof(SumType<T>), threads);
}

template <class T = float>
void add_fc(const std::string& group, Pass pass, const Shape& size) {
  constexpr bool is_float = std::same_as<T, float>;
  add_row(row_name(group, pass, size) + (is_float ? "" : " double"), [=](benchmark::State& state,
                                                                         int threads) {
    Cpu cpu = context(threads);
    FcProblem<T> p{size[0], size[1], size[2], size[3]};
    std::vector rivals{pytorch::batch_fc(p, pass), peak_of(p, pass, threads)};
    if constexpr (is_float) {
      rivals.insert(rivals.end(), {libxsmm_fc(p, pass), onednn_fc(p, pass), openblas_fc(p, pass)});
    }
    race(state, [&] { run(cpu, p, pass); }, rivals,
         {p.output, p.grad_input, p.grad_weight, p.grad_bias});
  });
}

void add_few_rows(const std::string& group, const Shape& size, Weights weights) {
  const std::string name = group + "/batch_fc few rows/" +
                           label({size[0], size[1], size[2], size[3]}) +
                           (weights == Weights::plain ? "" : " transposed");
  add_row(name, [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3]};
    race(state, [&] { run(cpu, p, Pass::forward, weights); },
         {libxsmm_fc(p, Pass::forward, weights), pytorch_linear(p, weights),
          pytorch_baddbmm(p, weights)},
         {p.output});
  });
}

void add_relu(Pass pass, const Shape& size) {
  add_row(row_name("main", pass, size, "ReLU "), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3], Activation::relu};
    const auto without = [&] {
      p.activation = Activation::none;
      run(cpu, p, pass);
      p.activation = Activation::relu;
    };
    race(state, [&] { run(cpu, p, pass); },
         {libxsmm_fc(p, pass),
          onednn_fc(p, pass),
          {.name = "without the ReLU", .run = without, .compared = false},
          peak_of(p, pass, threads)},
         {p.output, p.grad_input, p.grad_weight, p.grad_bias});
  });
}

void add_bf16(const std::string& group, Pass pass, const Shape& size) {
  add_row(row_name(group, pass, size, "bf16 "), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<BFloat16> p{size[0], size[1], size[2], size[3]};
    FcProblem<float> wide{size[0], size[1], size[2], size[3]};
    race(state, [&] { run(cpu, p, pass); },
         {pytorch::batch_fc(p, pass),
          onednn_fc(p, pass),
          {.name = "rankops in float", .run = [&] { run(cpu, wide, pass); }, .compared = false},
          peak_of(p, pass, threads)},
         {p.output, p.grad_input, p.grad_weight, p.grad_bias});
  });
}

/// The weights are transposed, as FBGEMM takes them from PyTorch.
void add_fp16_weights(const std::string& group, const Shape& size) {
  const std::string name =
      group + "/batch_fc fp16 weights/" + label({size[0], size[1], size[2], size[3]});
  add_row(name, [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3], Activation::relu};
    Buffer<Float16> narrow(p.weight.begin(), p.weight.end());
    const auto through = [&](Weights weights) {
      return [&, weights] {
        batch_fc_forward<Float16, float>(
            cpu, {view(p.input, {p.slots, p.rows, p.inputs}), weights_of(p, narrow, weights),
                  view(p.bias, {p.slots, p.outputs}), view(p.output, {p.slots, p.rows, p.outputs}),
                  p.activation});
      };
    };
    const auto in_float = [&] { run(cpu, p, Pass::forward, Weights::transposed); };
    race(state, through(Weights::transposed),
         {fbgemm_fp16(p),
          {.name = "rankops in float", .run = in_float, .compared = false},
          {.name = "not transposed", .run = through(Weights::plain), .compared = false},
          peak_of(p, Pass::forward, threads)},
         {p.output});
  });
}

void add_scaling(Pass pass, const Shape& size) {
  add_row(row_name("scale", pass, size), [=](benchmark::State& state, int threads) {
    race_tenfold(state, threads, [&](Cpu& cpu, Index factor) -> Call {
      return [&cpu, pass,
              p = FcProblem<float>{size[0], factor * size[1], size[2], size[3]}]() mutable {
        run(cpu, p, pass);
      };
    });
  });
}

}  // namespace

void add_batch_fc_rows() {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_fc("main", pass, {300, 512, 9, 16});
    add_fc("main", pass, {26, 2048, 64, 64});
    add_fc("main", pass, {8, 1024, 256, 256});
    add_fc("main", pass, {64, 16, 32, 32});
    for (const Index width : {1, 7, 17, 33, 100}) add_fc("sweep", pass, {16, 1024, width, width});
    add_fc("sweep", pass, {16, 1024, 64, 1});
    add_fc("sweep", pass, {16, 1024, 1, 64});
    add_fc("sweep", pass, {1, 16384, 64, 64});
    add_fc("sweep", pass, {1, 512, 1024, 1024});
    add_fc<double>("sweep", pass, {300, 512, 9, 16});
    add_fc<double>("sweep", pass, {8, 1024, 256, 256});
    add_bf16("main", pass, {26, 2048, 64, 64});
    add_bf16("main", pass, {8, 1024, 256, 256});
    add_bf16("main", pass, {1, 2048, 1024, 512});
    add_bf16("sweep", pass, {26, 1, 256, 256});
    for (const Index width : {56, 72, 280}) add_bf16("sweep", pass, {4, 1024, width, width});
    add_relu(pass, {1, 640, 70, 70});
    add_relu(pass, {1, 640, 70, 128});
    add_relu(pass, {1, 640, 118, 1});
    add_scaling(pass, {26, 2048, 64, 64});
    add_scaling(pass, {2, 2, 4, 4});
  }
  add_fc("sweep", Pass::backward, {300, 1, 9, 16});
  add_fc("sweep", Pass::backward, {26, 1, 256, 256});
  for (const Index rows : {1, 4, 16, 64}) add_fp16_weights("main", {1, rows, 1024, 1024});
  for (const Index rows : {1, 4, 16, 64}) add_fp16_weights("main", {1, rows, 512, 256});
  for (const Index rows : {1, 4, 16, 64}) add_fp16_weights("main", {26, rows, 256, 256});
  add_fp16_weights("sweep", {1, 7, 1000, 1000});
  add_fp16_weights("sweep", {4, 3, 300, 100});
  for (const Weights weights : {Weights::plain, Weights::transposed}) {
    for (const Index rows : {1, 2, 4, 8}) add_few_rows("main", {300, rows, 9, 16}, weights);
    for (const Index rows : {1, 2, 4, 8}) add_few_rows("main", {26, rows, 256, 256}, weights);
    for (const Index rows : {1, 2, 4, 8}) add_few_rows("main", {1, rows, 512, 512}, weights);
    add_few_rows("sweep", {40, 1, 50, 33}, weights);
    add_few_rows("sweep", {4, 3, 300, 100}, weights);
    add_few_rows("sweep", {1, 7, 1000, 1000}, weights);
    add_few_rows("sweep", {8, 16, 384, 384}, weights);
  }
}

}  // namespace rankops::bench
