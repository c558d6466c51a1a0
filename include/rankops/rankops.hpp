// Every CPU operator and the thread communicator. Needs no xtensor, MPI or CUDA.
#pragma once

#include "rankops/comm/thread.hpp"
#include "rankops/core/aligned_vector.hpp"
#include "rankops/cpu/all_reduce_sum.hpp"
#include "rankops/cpu/batch_fc.hpp"
#include "rankops/cpu/build_rank_offset.hpp"
#include "rankops/cpu/c_concat.hpp"
#include "rankops/cpu/c_embedding.hpp"
#include "rankops/cpu/embedding_bag.hpp"
#include "rankops/cpu/keyed.hpp"
#include "rankops/cpu/packed_fc.hpp"
#include "rankops/cpu/quantized.hpp"
#include "rankops/cpu/rank_attention.hpp"
#include "rankops/cpu/scores.hpp"
#include "rankops/cpu/sharded_embedding.hpp"
#include "rankops/cpu/unzip.hpp"
#include "rankops/cpu/update.hpp"
