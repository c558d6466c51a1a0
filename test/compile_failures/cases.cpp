// Each CASE must fail to compile, and the compiler must print the words after `says`.
#if CASE == 12  // says this job is missing from KernelTable
#include "rankops/cpu/detail/runtime/run_kernel.hpp"
#elif CASE == 13  // says rankops needs xsimd 8.1 or later
#include "rankops/cpu/detail/kernels/instructions/simd.hpp"
#endif
#include "rankops/ops/batch_fc.hpp"
#include "rankops/ops/collectives.hpp"
#include "rankops/ops/embedding_bag.hpp"
#include "rankops/ops/rank_attention.hpp"
#include "rankops/ops/unzip.hpp"

using namespace rankops;

#if CASE == 1  // says weight must have one row for each column of input
constexpr auto shape = batch_fc_shape({2, 3, 4}, {2, 5, 6});
#elif CASE == 2   // says bias must have shape
constexpr auto shape = batch_fc_shape({2, 3, 4}, {2, 4, 6}, {2, 7});
#elif CASE == 3   // says grad_output must have the output
constexpr auto shape = batch_fc_grad_shape({2, 3, 4}, {2, 4, 6}, {2, 3, 5});
#elif CASE == 4   // says rank_param must have R
constexpr auto shape = rank_attention_shape({5, 4}, {5, 7}, {35, 2});
#elif CASE == 5   // says max_rank must equal
constexpr auto shape = rank_attention_shape({5, 4}, {5, 7}, {36, 2}, 2);
#elif CASE == 6   // says lod must have one axis and at least one offset
constexpr auto shape = unzip_shape({3, 4}, {0});
#elif CASE == 7   // says table must have 2 axes
constexpr auto shape = c_embedding_shape({3}, {4});
#elif CASE == 8   // says weights must have one entry for each id
constexpr auto shape = embedding_bag_shape({3, 2}, {4}, {2}, {5});
#elif CASE == 9   // says nranks must be at least 1
constexpr auto shape = c_concat_shape({3}, 0);
#elif CASE == 10  // says rank must lie in
constexpr auto shape = c_split_shape({3}, 2, 2);
#elif CASE == 11  // says an extent must be at least 0, or dynamic
constexpr Shape shape{2, -3};
#elif CASE == 12
template <class T>
struct Unlisted {};
void execute(const Unlisted<float>& job);
void run() { detail::run_kernel(Unlisted<float>{}); }
#endif
