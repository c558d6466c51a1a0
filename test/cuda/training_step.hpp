// One call of every operator that runs on a single rank, on tensors that stay in place.
#pragma once

#include "on_device.hpp"

namespace rankops::test {

struct TrainingStep {
  static constexpr Index vocab = 50, rows = 40, width = 32;

  OnDevice<Index> ids{{rows}, [](Index at) { return at * at % vocab; }};
  OnDevice<Index> offsets{{rows + 1}, [](Index at) { return at / 2 * 2; }};
  OnDevice<Index> lod{{rows + 1}, [](Index at) { return at / 2 * width; }};
  OnDevice<Index> rank_offset{{rows, 3}, [](Index at) { return at % 3 == 2 ? at % rows : 1; }};
  OnDevice<double> table{{vocab, width}, trit};
  OnDevice<double> weight{{width, width}, trit};
  OnDevice<double> squares{{vocab, width}}, row_squares{Shape{vocab}}, grad_weight{{width, width}};
  OnDevice<double> x{{rows, width}}, y{{rows, width}}, grad_rows{{rows, width}};
  OnDevice<double> labels{{rows, width}, [](Index at) { return at % 2; }}, loss{Shape{1}};
  OnDevice<Index> touched{Shape{rows}}, counts{{2, 8}, zero};

  void operator()(Cuda& gpu) const {
    const auto slot = [](const DeviceView<double>& matrix) {
      return matrix.reshaped({1, matrix.shape()[0], width});
    };
    c_embedding_forward<double>(gpu, {table, ids, x, 0, vocab});
    embedding_bag_forward<double>(gpu, {table, ids, offsets, {}, y});
    batch_fc_forward<double>(gpu, {slot(x), slot(weight), {}, slot(y)});
    rank_attention_forward<double>(gpu, {y, rank_offset, weight, x});
    unzip_forward<double>(gpu, {x, lod, y});
    count_scores<double>(gpu, {y, labels, counts});
    logistic_loss<double>(gpu, {y, labels, {}, loss, add_to(x)});
    unzip_backward<double>(gpu, {lod, y, add_to(x)});
    rank_attention_backward<double>(gpu, {y, rank_offset, weight, x, grad_rows, grad_weight});
    batch_fc_backward<double>(gpu, {slot(x), slot(weight), slot(grad_rows), slot(y)});
    c_embedding_backward_sparse<double>(gpu, {ids, y, touched, grad_rows, vocab});
    update_rows<double>(gpu, {table, squares, touched, grad_rows}, Adagrad{0.5});
    embedding_bag_backward_sparse<double>(gpu, {table, ids, offsets, {}, y, touched, grad_rows});
    update_rows<double>(gpu, {table, row_squares, touched, grad_rows}, RowwiseAdagrad{0.5});
    embedding_bag_update<double>(gpu, {table, {}, ids, offsets, {}, y}, Sgd{0x1p-20});
    update_rows<double>(gpu, {table, {}, touched, grad_rows}, Sgd{0x1p-20});
    c_embedding_backward<double>(gpu, {ids, x, add_to(table)});
    embedding_bag_backward<double>(gpu, {{}, ids, offsets, {}, x, add_to(table)});
  }
};

}  // namespace rankops::test
