// Serves the model that train.py saved, without PyTorch, and compares its scores with PyTorch's.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <rankops/checkpoint.hpp>
#include <rankops/rankops.hpp>
#include <vector>

namespace {

using namespace rankops;

constexpr Index items = 50, width = 8, pages = 64, positions = 3;  // as in train.py
constexpr Index rows = pages * positions;

/// A vector, and the shape in which it is read.
template <class T = float>
struct Tensor {
  explicit Tensor(const Shape& its_shape) : shape(its_shape) {
    Index size = 1;
    for (const Index extent : shape) size *= extent;
    values.resize(static_cast<std::size_t>(size));
  }

  View<T> view() { return {values, shape}; }

  Shape shape;
  AlignedVector<T> values;
};

struct Model {
  void load(Cpu& cpu, const std::filesystem::path& file) {
    Checkpoint checkpoint;
    checkpoint.add("table", table.view());
    checkpoint.add("rank_param", rank_param.view());
    checkpoint.add("weight", weight.view());
    checkpoint.add("bias", bias.view());
    checkpoint.load(cpu, file);
  }

  std::vector<float> score(Cpu& cpu, const IndexView<>& ids, const IndexView<>& rank_offset) {
    Tensor<> embedded({rows, width}), hidden({rows, width});
    std::vector<float> scores(rows);
    c_embedding_forward(cpu, {.table = table.view(), .ids = ids, .output = embedded.view()});
    rank_attention_forward(cpu, {.input = embedded.view(),
                                 .rank_offset = rank_offset,
                                 .rank_param = rank_param.view(),
                                 .output = hidden.view(),
                                 .activation = Activation::relu});
    batch_fc_forward(cpu, {.input = {hidden.values, {1, rows, width}},
                           .weight = weight.view(),
                           .bias = bias.view(),
                           .output = {scores, {1, rows, 1}}});
    return scores;
  }

  Tensor<> table{{items, width}};
  Tensor<> rank_param{{positions * positions * width, width}};
  Tensor<> weight{{1, width, 1}};
  Tensor<> bias{{1, 1}};
};

/// Returns how many scores differ from PyTorch's by more than another processor's rounding might.
int compare_scores(const std::filesystem::path& folder) {
  Cpu cpu;
  Model model;
  model.load(cpu, folder / "model.safetensors");

  std::vector<Index> ids(rows);
  Tensor<Index> rank_offset({rows, 2 * positions + 1});
  std::vector<float> expected(rows);
  Checkpoint batch;
  batch.add("ids", ids);
  batch.add("rank_offset", rank_offset.view());
  batch.add("scores", expected);
  batch.load(cpu, folder / "batch.safetensors");

  const std::vector<float> scores = model.score(cpu, ids, rank_offset.view());
  int wrong = 0;
  float largest = 0;
  for (std::size_t row = 0; row < scores.size(); ++row) {
    const float difference = std::abs(scores[row] - expected[row]);
    if (!(difference <= 1e-4F)) ++wrong;
    largest = std::max(largest, difference);
  }
  std::cout << rows - wrong << " of " << rows
            << " scores match PyTorch's; the largest difference is " << largest << '\n';
  return wrong;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: score_pytorch_model FOLDER, which train.py wrote\n";
    return 2;
  }
  try {
    return compare_scores(argv[1]) == 0 ? 0 : 1;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
