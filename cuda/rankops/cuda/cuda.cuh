// Every CUDA operator. A .cu file includes this, and nccl.cuh if it needs NCCL; never rankops.hpp.
#pragma once

#include "rankops/cuda/activation.cuh"
#include "rankops/cuda/batch_fc.cuh"
#include "rankops/cuda/build_rank_offset.cuh"
#include "rankops/cuda/c_embedding.cuh"
#include "rankops/cuda/collectives.cuh"
#include "rankops/cuda/context.cuh"
#include "rankops/cuda/embedding_bag.cuh"
#include "rankops/cuda/layer_norm.cuh"
#include "rankops/cuda/quantized.cuh"
#include "rankops/cuda/rank_attention.cuh"
#include "rankops/cuda/scores.cuh"
#include "rankops/cuda/unzip.cuh"
#include "rankops/cuda/update.cuh"
