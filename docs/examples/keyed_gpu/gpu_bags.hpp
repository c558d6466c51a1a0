// The GPU's part of a keyed step. nvcc cannot compile the CPU's operators, so the two parts are
// files of their own, and meet in views of host memory.
#pragma once

#include <functional>
#include <rankops/core/view.hpp>

/// Pools bags of `rows` on the GPU, and returns the loss: half the squared distance of the bags
/// from 1. Its gradient goes to `grad_rows`. All four views are packed, and in host memory.
using GpuBags = std::function<float(
    rankops::View<const float> rows, rankops::View<const rankops::Index> ids,
    rankops::View<const rankops::Index> offsets, rankops::View<float> grad_rows)>;

/// For batches of up to `most_keys` keys and bags.
GpuBags make_gpu_bags(rankops::Index most_keys, rankops::Index width);
