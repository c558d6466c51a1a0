#include "rows.hpp"

namespace rankops::bench {
namespace {

/// Pages of 1 to R items.
template <class T>
AttentionProblem<T> paged_problem(const Shape& size, Index factor = 1) {
  AttentionProblem<T> p{factor * size[0], size[1], size[2], size[3]};
  std::mt19937_64 engine(1);
  Buffer<Index> page;
  Buffer<Index> position;
  for (Index number = 0; std::ssize(page) < p.rows; ++number) {
    for (Index item = 1, items = 1 + static_cast<Index>(engine() % p.max_rank); item <= items;
         ++item) {
      page.push_back(number);
      position.push_back(item);
    }
  }
  Cpu cpu;
  build_rank_offset(cpu, {view(page, {p.rows}), view(position, {p.rows}),
                          view(p.rank_offset, {p.rows, 2 * p.max_rank + 1})});
  return p;
}

/// With no `outputs` the call only reads and checks rank_offset.
template <class T>
void run(Cpu& cpu, AttentionProblem<T>& p, Pass pass, Index outputs) {
  const View<T> x = view(p.input, {p.rows, p.inputs});
  const View<T> w = view(p.param, {p.max_rank * p.max_rank * p.inputs, outputs});
  const View<T> y = view(p.output, {p.rows, outputs});
  const IndexView<> offsets = view(p.rank_offset, {p.rows, 2 * p.max_rank + 1});
  if (pass == Pass::forward) {
    rank_attention_forward<T>(cpu, {x, offsets, w, y});
  } else {
    rank_attention_backward<T>(
        cpu, {x, offsets, w, y, view(p.grad_input, x.shape()), view(p.grad_param, w.shape())});
  }
}

template <class T>
double multiply_adds(const AttentionProblem<T>& p, Pass pass) {
  const Index columns = 2 * p.max_rank + 1;
  Index pairs = 0;
  for (Index at = 0; at < std::ssize(p.rank_offset); ++at) {
    pairs += at % columns % 2 == 1 && p.rank_offset[at] > 0 ? 1 : 0;
  }
  return static_cast<double>(pairs * p.inputs * p.outputs * (pass == Pass::forward ? 1 : 2));
}

std::string attention_row(const std::string& group, Pass pass, const Shape& size,
                          const std::string& kind = "") {
  return group + "/rank_attention " + kind + name_of(pass) + "/" +
         label({size[0], size[1], size[2], size[3]});
}

template <class T = float>
void add_attention(const std::string& group, Pass pass, const Shape& size) {
  const std::string name =
      attention_row(group, pass, size) + (std::same_as<T, float> ? "" : " double");
  add_row(name, [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    AttentionProblem<T> p = paged_problem<T>(size);
    std::vector rivals{pytorch::grouped_attention(p, pass, false),
                       fma_limit(multiply_adds(p, pass), sizeof(T), threads)};
    if (group == "main") {
      rivals.push_back(pytorch::grouped_attention(p, pass, true));
      rivals.push_back(pytorch::expanded_attention(p, pass));
    }
    if (group == "main" && pass == Pass::forward) {
      rivals.push_back(
          {.name = "checks alone", .run = [&] { run(cpu, p, pass, 0); }, .compared = false});
    }
    race(state, [&] { run(cpu, p, pass, p.outputs); }, rivals,
         {p.output, p.grad_input, p.grad_param});
  });
}

void add_bf16_attention(Pass pass, const Shape& size) {
  add_row(attention_row("main", pass, size, "bf16 "), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    AttentionProblem<BFloat16> p = paged_problem<BFloat16>(size);
    AttentionProblem<float> wide = paged_problem<float>(size);
    race(state, [&] { run(cpu, p, pass, p.outputs); },
         {pytorch::grouped_attention(p, pass, false),
          {.name = "rankops in float",
           .run = [&] { run(cpu, wide, pass, p.outputs); },
           .compared = false},
          fma_limit(multiply_adds(p, pass), sizeof(float), threads)},
         {p.output, p.grad_input, p.grad_param});
  });
}

void add_tenfold_attention(Pass pass, const Shape& size) {
  add_row(attention_row("scale", pass, size), [=](benchmark::State& state, int threads) {
    race_tenfold(state, threads, [&](Cpu& cpu, Index factor) -> Call {
      return [&cpu, pass, p = paged_problem<float>(size, factor)]() mutable {
        run(cpu, p, pass, p.outputs);
      };
    });
  });
}

}  // namespace

void add_rank_attention_rows() {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_attention("main", pass, {4096, 128, 64, 3});
    add_attention("main", pass, {2048, 512, 256, 3});
    add_attention("main", pass, {4096, 32, 32, 10});
    add_attention("main", pass, {32, 128, 64, 3});
    add_bf16_attention(pass, {4096, 128, 64, 3});
    for (const Index width : {1, 7, 17, 33, 100})
      add_attention("sweep", pass, {4096, width, width, 3});
    add_attention("sweep", pass, {4096, 64, 64, 1});
    add_attention("sweep", pass, {1, 128, 64, 3});
    add_attention<double>("sweep", pass, {4096, 128, 64, 3});
    add_tenfold_attention(pass, {4096, 128, 64, 3});
    add_tenfold_attention(pass, {2, 4, 4, 2});
  }
}

}  // namespace rankops::bench
