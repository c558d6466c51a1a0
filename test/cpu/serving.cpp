// Many threads score pages from one copy of the weights, each with its own context.
#include <future>
#include <latch>

#include "support/checks.hpp"

namespace rankops::test::serving_tests {

constexpr Index vocab_size = 300;
constexpr Index width = 20;
constexpr Index items = 6;
constexpr Index slots = 5;
constexpr Index hidden = 12;
constexpr Index page_count = 12;

inline Tensor<float> reals(Random& random, const Shape& shape, Order order = Order::row_major) {
  return {shape, random.reals(size_of(shape)), order};
}

struct Page {
  explicit Page(Random& random) : history(reals(random, {items / 2, width})) {
    const Index longest = random.pick<Index>({3, 400});  // long bags wake a context's own threads
    while (offsets.count() <= items) offsets.push_back(offsets.back() + random.between(0, longest));
    ids = random.integers(offsets.back() + items, 0, vocab_size - 1);
  }

  Integers offsets{0};
  Integers ids;  // those of the bags, and then one for each item
  Tensor<float> history;
};

/// Every forward pass that reads weights.
class Model {
 public:
  explicit Model(Random& random)
      : table_(reals(random, {vocab_size, width})),
        weight_(reals(random, {slots, width, hidden}, output_order(random))),
        rank_param_(reals(random, {items * items * slots * hidden, 1})) {
    Cpu cpu;
    quantize_rows(cpu, {table_.view(), bytes_.view(), 8});
    quantize_rows(cpu, {table_.view(), nibbles_.view(), 4});
  }

  std::vector<float> score(Cpu& cpu, const Page& page) const {
    std::vector<float> embedded(slots * items * width);
    const View<float> input(embedded, {slots, items, width});
    const auto slot = [&](Index at) {
      return input.sliced(0, at, at + 1).reshaped({items, width});
    };
    const Index in_bags = page.offsets.back();
    const IndexView<> ids(page.ids.data(), {in_bags});
    const IndexView<> offsets(page.offsets.data(), {items + 1});
    embedding_bag_forward(cpu, {table_.view(), ids, offsets, {}, slot(0)});
    quantized_bag_forward(cpu, {bytes_.view(), ids, offsets, {}, slot(1), 8});
    quantized_bag_forward(cpu, {nibbles_.view(), ids, offsets, {}, slot(2), 4});
    c_embedding_forward(cpu, {table_.view(), {&page.ids[in_bags], {items}}, slot(3)});
    const std::vector<Index> lod{0, width, width, width, 2 * width, 3 * width, 3 * width};
    unzip_forward(cpu, {page.history.view(), lod, slot(4)});

    std::vector<float> features(items * slots * hidden);
    batch_fc_forward(cpu,
                     {.input = input,
                      .weight = weight_.view(),
                      .output = View<float>(features, {items, slots, hidden}).transposed(0, 1)});
    const std::vector<int> pages(items, 7);
    const std::vector<int> positions{1, 2, 3, 4, 5, 6};
    std::vector<std::int32_t> peers(items * (2 * items + 1));
    const View<std::int32_t> rank_offset(peers, {items, 2 * items + 1});
    build_rank_offset(cpu, {pages, positions, rank_offset});
    std::vector<float> scores(items);
    rank_attention_forward(cpu, {{features, {items, slots * hidden}},
                                 rank_offset,
                                 rank_param_.view(),
                                 {scores, {items, 1}}});
    return scores;
  }

 private:
  Tensor<float> table_;
  Tensor<float> weight_;
  Tensor<float> rank_param_;
  Tensor<std::uint8_t> bytes_{{vocab_size, quantized_row_bytes(width, 8)}};
  Tensor<std::uint8_t> nibbles_{{vocab_size, quantized_row_bytes(width, 4)}};
};

TEST_CASE("threads that share weights give the scores of one thread", "[serving][threads]") {
  for_seeds(3, [](Random& random) {
    constexpr int servers = 4;
    const Model model(random);
    std::vector<Page> pages;
    while (std::ssize(pages) < page_count) pages.emplace_back(random);
    const auto serve = [&](Cpu& cpu) {
      std::vector<std::vector<float>> scores;
      for (const Page& page : pages) scores.push_back(model.score(cpu, page));
      return scores;
    };
    std::latch start(servers);
    std::vector<std::future<std::vector<std::vector<float>>>> results;
    for (int server = 0; server < servers; ++server) {
      results.push_back(std::async(std::launch::async, [&, server] {
        Cpu cpu({.threads = 1 + server % 2});
        start.arrive_and_wait();
        return serve(cpu);
      }));
    }
    for (const auto& result : results) result.wait();
    Cpu alone;
    const auto expected = serve(alone);
    expect(expected[0] != expected[1], "pages differ in their scores");
    for (auto& result : results) expect(result.get() == expected, "each server agrees to the bit");
  });
}

}  // namespace rankops::test::serving_tests
