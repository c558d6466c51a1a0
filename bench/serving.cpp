// The latency of scoring one page, on servers that share one copy of the weights.
#include <chrono>
#include <latch>
#include <thread>

#include "rows.hpp"

namespace rankops::bench {
namespace {

constexpr Index items = PageProblem::items;
constexpr Index slots = PageProblem::slots;
constexpr Index slot_outputs = PageProblem::slot_outputs;
constexpr Index hidden = PageProblem::hidden;
constexpr Index attended = PageProblem::attended;
constexpr Index warming_pages = 200;
constexpr Index timed_pages = 5000;

struct Model : PageProblem {
  int bits;  ///< of the table: 32, 8 or 4
  Buffer<std::uint8_t> quantized =
      bits < 32 ? quantized_table(requests, bits) : Buffer<std::uint8_t>();
};

/// One thread's context and buffers.
class Server {
 public:
  explicit Server(const Model& model, int threads = 1) : model_(model), cpu_({.threads = threads}) {
    std::iota(positions_.begin(), positions_.end(), 1);
  }

  void score(Index page) {
    const TableProblem& p = model_.requests;
    const IndexView<> ids(model_.ids_of(page), {offsets_.back()});
    const View<float> pooled(pooled_, {slots, items, p.width});
    if (model_.bits == 32) {
      embedding_bag_forward(cpu_, {{p.table, {p.vocab_size, p.width}}, ids, offsets_, {}, pooled});
    } else {
      const Shape shape{p.vocab_size, quantized_row_bytes(p.width, model_.bits)};
      quantized_bag_forward(cpu_,
                            {{model_.quantized, shape}, ids, offsets_, {}, pooled, model_.bits});
    }
    const View<float> features(features_, {items, slots, slot_outputs});
    multiply(pooled, model_.slot_weight, features.transposed(0, 1));
    multiply(features.reshaped({1, items, slots * slot_outputs}), model_.hidden_weight,
             {hidden_, {1, items, hidden}});
    const View<std::int32_t> rank_offset(peers_, {items, 2 * items + 1});
    build_rank_offset(cpu_, {pages_, positions_, rank_offset});
    rank_attention_forward(cpu_, {{hidden_, {items, hidden}},
                                  rank_offset,
                                  {model_.rank_param, {items * items * hidden, attended}},
                                  {attended_, {items, attended}}});
    multiply({attended_, {1, items, attended}}, model_.score_weight, {scores_, {1, items, 1}});
  }

  Buffer<float>& scores() { return scores_; }

 private:
  void multiply(const View<const float>& input, const Buffer<float>& weight,
                const View<float>& output) {
    const Shape shape{input.shape()[0], input.shape()[2], output.shape()[2]};
    batch_fc_forward(cpu_, {.input = input, .weight = {weight, shape}, .output = output});
  }

  const Model& model_;
  Cpu cpu_;
  Buffer<Index> offsets_ = model_.offsets;
  std::vector<int> pages_ = std::vector<int>(items);
  std::vector<int> positions_ = std::vector<int>(items);
  Buffer<std::int32_t> peers_ = Buffer<std::int32_t>(items * (2 * items + 1));
  Buffer<float> pooled_ = Buffer<float>(slots * items * model_.requests.width);
  Buffer<float> features_ = Buffer<float>(items * slots * slot_outputs);
  Buffer<float> hidden_ = Buffer<float>(items * hidden);
  Buffer<float> attended_ = Buffer<float>(items * attended);
  Buffer<float> scores_ = Buffer<float>(items);
};

/// The seconds that each page took, in rising order. Servers take the pages in turn.
std::vector<double> latencies(const Model& model, int servers) {
  std::vector<double> seconds(servers * timed_pages);
  std::latch warm(servers);
  const auto serve = [&](int number) {
    Server server(model);
    for (Index turn = 0; turn < warming_pages + timed_pages; ++turn) {
      if (turn == warming_pages) warm.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      server.score(turn * servers + number);
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      if (turn >= warming_pages) {
        seconds[number * timed_pages + turn - warming_pages] = elapsed.count();
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int number = 0; number < servers; ++number) threads.emplace_back(serve, number);
  }
  std::ranges::sort(seconds);
  return seconds;
}

}  // namespace

void add_serving_rows() {
  add_row("main/model one page/32 bits", [](benchmark::State& state, int threads) {
    const Model model{{}, 32};
    Server server(model, threads);
    Buffer<Index> page{0};  // an output of the race, so that the compared calls get the same one
    race(state, [&] { server.score(page[0]++); },
         {onnx_runtime_page(model, threads, page[0], server.scores())}, {page, server.scores()});
  });

  // These rows' threads are their servers, and their time is the median.
  for (const int bits : {32, 8, 4}) {
    const std::string name = "main/serving one page/" + std::to_string(bits) + " bits";
    add_row(name, [=](benchmark::State& state, int servers) {
      const Model model{{}, bits};
      for ([[maybe_unused]] const auto once : state) {
        const std::vector<double> seconds = latencies(model, servers);
        state.SetIterationTime(seconds[seconds.size() / 2]);
        state.counters["99th percentile, µs"] = 1e6 * seconds[seconds.size() * 99 / 100];
      }
    });
  }
}

}  // namespace rankops::bench
