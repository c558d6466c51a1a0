// Follows the feed of train.py without PyTorch, and compares its last scores with PyTorch's.
// It also loads the checkpoint that train.py has saved.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <rankops/checkpoint.hpp>
#include <rankops/feed.hpp>
#include <rankops/rankops.hpp>
#include <thread>
#include <vector>

namespace {

using namespace rankops;
using namespace std::chrono_literals;

constexpr Index positions = 10, width = 8, inputs = 2 * width + 2 + 1;  // as in train.py

/// A vector, and the shape in which it is read.
template <class T = float>
struct Matrix {
  Matrix(Index rows, Index columns, T value = 0)
      : values(static_cast<std::size_t>(rows * columns), value), view(values, {rows, columns}) {}
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  std::vector<T> values;
  View<T> view;
};

/// The logits of whole pages. `keys` and `history` are [items, 2].
std::vector<float> score(Cpu& cpu, const Snapshot& model, const View<const Index>& keys,
                         const View<const float>& history) {
  const Index items = keys.shape()[0];
  const Matrix<> embedded(2 * items, width);
  for (Index slot = 0; const char* const table : {"tables.queries", "tables.documents"}) {
    keyed_bag_forward(cpu, {.table = model.table(table),
                            .keys = keys.sliced(1, slot, slot + 1).reshaped({items}),
                            .output = embedded.view.sliced(0, slot * items, (slot + 1) * items)});
    ++slot;
  }

  // A row holds both slots, the history, a constant 1, and then what rank_attention makes of those.
  const Matrix<> features(items, inputs + width, 1);
  const auto slots = features.view.sliced(1, 0, 2 * width).reshaped({items, 2, width});
  batch_fc_forward(cpu, {.input = embedded.view.reshaped({2, items, width}),
                         .weight = model.tensor<float>("slot_weight"),
                         .bias = model.tensor<float>("slot_bias"),
                         .output = slots.transposed(0, 1),
                         .activation = Activation::relu});
  std::vector<Index> page, position;
  for (Index item = 0; item < items; ++item) {
    std::copy_n(history.data() + 2 * item, 2,
                features.view.data() + item * (inputs + width) + 2 * width);
    page.push_back(item / positions);
    position.push_back(item % positions + 1);
  }
  const Matrix<std::int32_t> rank_offset(items, 2 * positions + 1);
  build_rank_offset(cpu, {.page = page, .position = position, .rank_offset = rank_offset.view});
  rank_attention_forward(cpu, {.input = features.view.sliced(1, 0, inputs),
                               .rank_offset = rank_offset.view,
                               .rank_param = model.tensor<float>("rank_param"),
                               .output = features.view.sliced(1, inputs, inputs + width),
                               .activation = Activation::relu});
  std::vector<float> logits(page.size());
  batch_fc_forward(cpu, {.input = features.view.reshaped({1, items, inputs + width}),
                         .weight = model.tensor<float>("top_weight"),
                         .bias = model.tensor<float>("top_bias"),
                         .output = {logits, {1, items, 1}}});
  return logits;
}

/// A feed that has no version yet is no reason to stop.
bool refreshed(Cpu& cpu, Subscriber& feed, std::string& last_error) {
  try {
    return feed.refresh(cpu);
  } catch (const FileError& error) {
    last_error = error.what();
    return false;
  }
}

/// Follows the model until the trainer, which has then finished, has published the test pages too.
void follow(Cpu& cpu, Subscriber& model, Subscriber& test) {
  auto last_news = std::chrono::steady_clock::now();
  std::string last_error;
  for (bool finished = false; !finished; std::this_thread::sleep_for(50ms)) {
    finished = refreshed(cpu, test, last_error);
    if (refreshed(cpu, model, last_error)) {
      const Snapshot now = model.snapshot();
      std::cout << "version " << now.version() << " knows " << now.table("tables.documents").size()
                << " documents\n";
      last_news = std::chrono::steady_clock::now();
    }
    if (std::chrono::steady_clock::now() > last_news + 5min) {
      throw Error("there was no new version for five minutes: " + last_error);
    }
  }
}

/// Returns whether no score differs from PyTorch's by more than other rounding might make it.
bool has_same_scores(Cpu& cpu, const Snapshot& model, const Snapshot& test) {
  const std::vector<float> scores =
      score(cpu, model, test.tensor<Index>("keys"), test.tensor<float>("history"));
  const float* const expected = test.tensor<float>("scores").data();
  std::size_t same = 0;
  float largest = 0;
  for (std::size_t item = 0; item < scores.size(); ++item) {
    const float difference = std::abs(scores[item] - expected[item]);
    if (difference <= 1e-4F) ++same;
    largest = std::max(largest, difference);
  }
  double loss = 0;
  logistic_loss(cpu, {.logits = scores,
                      .labels = test.tensor<float>("clicks"),
                      .loss = {&loss, {1}},
                      .scale = 1 / static_cast<double>(scores.size())});
  std::cout << "version " << model.version() << " has a test log loss of " << loss << " in C++\n"
            << same << " of " << scores.size()
            << " scores match PyTorch's; the largest difference is " << largest << '\n';
  return same == scores.size();
}

/// Returns whether the checkpoint, which each of the trainer's processes wrote a part of, holds the
/// documents and the last layer of this version.
bool has_same_checkpoint(Cpu& cpu, const Snapshot& model, const std::filesystem::path& directory) {
  KeyedTable<Adagrad> documents({.width = width});
  const Matrix<> top(inputs + width, 1);
  Checkpoint checkpoint;
  checkpoint.add("model.tables.embedding_bags.documents", documents);
  checkpoint.add("model.top_weight", top.view.reshaped({1, inputs + width, 1}));
  checkpoint.load(cpu, directory);

  const auto& served = model.table("tables.documents");
  const Matrix<> served_row(1, width);
  Index same = 0;
  documents.for_each([&](std::uint64_t key, View<const float> row) {
    keyed_bag_forward(cpu, {.table = served, .keys = {&key, {1}}, .output = served_row.view});
    same += std::equal(row.data(), row.data() + width, served_row.values.begin()) ? 1 : 0;
  });
  std::cout << "the checkpoint has " << same << " of those " << served.size()
            << " documents, after " << documents.steps() << " steps\n";
  return same == served.size() &&
         std::equal(top.values.begin(), top.values.end(), model.tensor<float>("top_weight").data());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: score_pytorch_model FOLDER, to which train.py publishes\n";
    return 2;
  }
  try {
    const std::filesystem::path folder = argv[1];
    Cpu cpu;
    Subscriber model(folder / "model"), test(folder / "test");
    follow(cpu, model, test);
    const Snapshot last = model.snapshot();
    const bool agrees = has_same_scores(cpu, last, test.snapshot()) &&
                        has_same_checkpoint(cpu, last, folder / "checkpoint");
    return agrees ? 0 : 1;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
