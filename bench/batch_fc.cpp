#include "peers/products.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

// Views are made inside the timed call, as users make them.
template <class T>
void run(Cpu& cpu, FcProblem<T>& p, Pass pass, Weights weights = Weights::plain) {
  const View<T> x = view(p.input, {p.slots, p.rows, p.inputs});
  const View<T> w = weights == Weights::plain
                        ? view(p.weight, {p.slots, p.inputs, p.outputs})
                        : view(p.weight, {p.slots, p.outputs, p.inputs}).transposed(1, 2);
  const View<T> y = view(p.output, {p.slots, p.rows, p.outputs});
  if (pass == Pass::forward) {
    batch_fc_forward<T>(cpu, {x, w, view(p.bias, {p.slots, p.outputs}), y});
  } else {
    batch_fc_backward<T>(cpu,
                         {x, w, y, view(p.grad_input, x.shape()), view(p.grad_weight, w.shape()),
                          view(p.grad_bias, {p.slots, p.outputs})});
  }
}

std::string row_name(const std::string& group, Pass pass, const Shape& size) {
  return group + "/batch_fc " + name_of(pass) + "/" + label({size[0], size[1], size[2], size[3]});
}

template <class T = float>
void add(const std::string& group, Pass pass, const Shape& size) {
  constexpr bool is_float = std::same_as<T, float>;
  add_row(row_name(group, pass, size) + (is_float ? "" : " double"), [=](benchmark::State& state,
                                                                         int threads) {
    Cpu cpu = context(threads);
    FcProblem<T> p{size[0], size[1], size[2], size[3]};
    const auto products =
        static_cast<double>(std::ssize(p.output) * p.inputs * (pass == Pass::forward ? 1 : 2));
    std::vector rivals{pytorch::batch_fc(p, pass), fma_limit(products, sizeof(T), threads)};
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

void add_bf16(Pass pass, const Shape& size) {
  add_row(row_name("sweep", pass, size) + " bf16", [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    Cpu other = context(threads);
    FcProblem<BFloat16> narrow{size[0], size[1], size[2], size[3]};
    FcProblem<float> wide{size[0], size[1], size[2], size[3]};
    race(state, [&] { run(cpu, narrow, pass); },
         {{.name = "rankops in float", .run = [&] { run(other, wide, pass); }, .compared = false}},
         {});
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
    add("main", pass, {300, 512, 9, 16});
    add("main", pass, {26, 2048, 64, 64});
    add("main", pass, {8, 1024, 256, 256});
    add("main", pass, {64, 16, 32, 32});
    for (const Index width : {1, 7, 17, 33, 100}) add("sweep", pass, {16, 1024, width, width});
    add("sweep", pass, {16, 1024, 64, 1});
    add("sweep", pass, {16, 1024, 1, 64});
    add("sweep", pass, {1, 16384, 64, 64});
    add("sweep", pass, {1, 512, 1024, 1024});
    add<double>("sweep", pass, {300, 512, 9, 16});
    add<double>("sweep", pass, {8, 1024, 256, 256});
    add_bf16(pass, {26, 2048, 64, 64});
    add_bf16(pass, {26, 1, 256, 256});
    add_scaling(pass, {26, 2048, 64, 64});
    add_scaling(pass, {2, 2, 4, 4});
  }
  add("sweep", Pass::backward, {300, 1, 9, 16});
  add("sweep", Pass::backward, {26, 1, 256, 256});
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
