// The latency of scoring one page, on servers that share one copy of the weights.
#include <chrono>
#include <latch>
#include <thread>

#include "rows.hpp"

namespace rankops::bench {
namespace {

constexpr TableSize table_size{2'000'000, 64, 100'000, Spread::zipf};
constexpr Index items = 10;  // on a page
constexpr Index slots = 26;  // each item has a bag for each
constexpr Index slot_outputs = 16;
constexpr Index hidden = 64;
constexpr Index attended = 16;
constexpr Index warming_pages = 200;
constexpr Index timed_pages = 5000;

/// Bags, a layer for each slot, a layer over all slots, attention within the page, and the score.
struct Model {
  int bits;  ///< of the table: 32, 8 or 4
  TableProblem requests{table_size};
  Buffer<std::uint8_t> quantized =
      bits < 32 ? quantized_table(requests, bits) : Buffer<std::uint8_t>();
  Buffer<float> slot_weight = random_values<float>(slots * table_size.width * slot_outputs);
  Buffer<float> hidden_weight = random_values<float>(slots * slot_outputs * hidden);
  Buffer<float> rank_param = random_values<float>(items * items * hidden * attended);
  Buffer<float> score_weight = random_values<float>(attended);
};

/// One thread's context and buffers.
class Server {
 public:
  explicit Server(const Model& model) : model_(model) {
    offsets_.resize(slots * items + 1);
    std::iota(positions_.begin(), positions_.end(), 1);
  }

  void score(Index page) {
    const TableProblem& p = model_.requests;
    const Index count = offsets_.back();
    const IndexView<> ids(&p.all_ids[page % (std::ssize(p.all_ids) / count) * count], {count});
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

 private:
  void multiply(const View<const float>& input, const Buffer<float>& weight,
                const View<float>& output) {
    const Shape shape{input.shape()[0], input.shape()[2], output.shape()[2]};
    batch_fc_forward(cpu_, {.input = input, .weight = {weight, shape}, .output = output});
  }

  const Model& model_;
  Cpu cpu_;
  Buffer<Index> offsets_ = model_.requests.offsets;
  std::vector<int> pages_ = std::vector<int>(items);
  std::vector<int> positions_ = std::vector<int>(items);
  Buffer<std::int32_t> peers_ = Buffer<std::int32_t>(items * (2 * items + 1));
  Buffer<float> pooled_ = Buffer<float>(slots * items * table_size.width);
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

/// A row's threads are its servers, and its time is the median.
void add_serving_rows() {
  for (const int bits : {32, 8, 4}) {
    const std::string name = "main/serving one page/" + std::to_string(bits) + " bits";
    add_row(name, [=](benchmark::State& state, int servers) {
      const Model model{bits};
      for ([[maybe_unused]] const auto once : state) {
        const std::vector<double> seconds = latencies(model, servers);
        state.SetIterationTime(seconds[seconds.size() / 2]);
        state.counters["99th percentile, µs"] = 1e6 * seconds[seconds.size() * 99 / 100];
      }
    });
  }
}

}  // namespace rankops::bench
