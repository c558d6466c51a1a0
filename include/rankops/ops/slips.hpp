// A second overload of each operator, which exists only to name the slip in a call that is wrong.
//
// A view cannot refuse a conversion by name: even a deleted constructor would make a user's
// f(View<float>) and f(View<double>) ambiguous. So these overloads take the same struct over
// stand-ins for the views, which accept slips and then refuse them. Their context is a `volatile`
// reference, so that they lose to the operator whenever that can be called.
#pragma once

#include <concepts>
#include <initializer_list>

#include "rankops/core/slips.hpp"
#include "rankops/ops/batch_fc.hpp"
#include "rankops/ops/c_embedding.hpp"
#include "rankops/ops/collectives.hpp"
#include "rankops/ops/embedding_bag.hpp"
#include "rankops/ops/quantized.hpp"
#include "rankops/ops/rank_attention.hpp"
#include "rankops/ops/sparse_update.hpp"
#include "rankops/ops/unzip.hpp"
#include "rankops/ops/update.hpp"

// nvcc finds a call well-formed in a requires-expression unless the function itself is deleted, and
// still prints the slip first. GCC and Clang would print the deleted function first.
#if defined(__NVCC__)
#define RANKOPS_DETAIL_NEVER_CALLED = delete
#else
#define RANKOPS_DETAIL_NEVER_CALLED
#endif

namespace rankops {

class Cpu;
class Cuda;

namespace detail {

template <class Context>
  requires std::same_as<Context, Cpu> || std::same_as<Context, Cuda>
using SpaceOf = std::conditional_t<std::same_as<Context, Cpu>, Host, Device>;

}  // namespace detail

// A stand-in takes whatever the real class does, so that only the slip is reported.
#define RANKOPS_DETAIL_STAND_IN(Name, T, ...)                                        \
 public:                                                                             \
  Name() = default;                                                                  \
  template <std::convertible_to<__VA_ARGS__> X>                                      \
  Name(X&&);                                                                         \
  template <class X>                                                                 \
    requires std::constructible_from<__VA_ARGS__, X, Shape>                          \
  Name(X&&, const Shape&);                                                           \
  template <class X>                                                                 \
    requires std::constructible_from<__VA_ARGS__, X, Shape, detail::AxisList>        \
  Name(X&&, const Shape&, const detail::AxisList&);                                  \
  template <class E>                                                                 \
    requires std::is_arithmetic_v<E>                                                 \
  RANKOPS_DETAIL_REFUSED(                                                            \
      "braced values must be stored in a container first, such as a std::array",     \
      Name(std::initializer_list<E>,                                                 \
           detail::slip::braced_values_must_be_stored_in_a_container = {}));         \
  template <class E>                                                                 \
  RANKOPS_DETAIL_REFUSED("a pointer needs a shape, as in {data, {rows, columns}}",   \
                         Name(E* const&, detail::slip::pointer_needs_a_shape = {})); \
  RANKOPS_DETAIL_REFUSE_SLIPS(true, T, Space, Name)

template <class T, MemorySpace Space>
class View<T, detail::NamingSlips<Space>> {
  RANKOPS_DETAIL_STAND_IN(View, T, View<T, Space>);
};

template <class T, MemorySpace Space>
class Grad<T, detail::NamingSlips<Space>> {
  RANKOPS_DETAIL_STAND_IN(Grad, T, Grad<T, Space>);
};

template <MemorySpace Space>
class IndexView<detail::NamingSlips<Space>> {
  RANKOPS_DETAIL_STAND_IN(IndexView, detail::AnyIndex, IndexView<Space>);
};

// One macro for each form of call. Each asks that the call would be right but for its views.
#define RANKOPS_DETAIL_OPERATOR(op, Args)                                           \
  template <class T = float, class Context, class Space = detail::SpaceOf<Context>> \
    requires requires(Context& context, Args<T, Space> args) { op(context, args); } \
  void op(volatile Context&, const Args<T, detail::NamingSlips<Space>>&)            \
      RANKOPS_DETAIL_NEVER_CALLED

#define RANKOPS_DETAIL_LOOKUP(op, Args)                                                          \
  template <class T = float, class U = T, class Context, class Space = detail::SpaceOf<Context>> \
    requires requires(Context& context, Args<T, Space, U> args) { op(context, args); }           \
  void op(volatile Context&, const Args<T, detail::NamingSlips<Space>, U>&)                      \
      RANKOPS_DETAIL_NEVER_CALLED

#define RANKOPS_DETAIL_UPDATE(op, Args)                                                       \
  template <class T = float, class U = T, class Optimizer, class Context,                     \
            class Space = detail::SpaceOf<Context>>                                           \
    requires requires(Context& context, Args<T, Space, U> args, Optimizer optimizer) {        \
      op(context, args, optimizer);                                                           \
    }                                                                                         \
  void op(volatile Context&, const Args<T, detail::NamingSlips<Space>, U>&, const Optimizer&) \
      RANKOPS_DETAIL_NEVER_CALLED

#define RANKOPS_DETAIL_COLLECTIVE(op, Args)                                                        \
  template <class T = float, class C, class Context, class Space = detail::SpaceOf<Context>>       \
    requires requires(Context& context, C& comm, Args<T, Space> args) { op(context, comm, args); } \
  void op(volatile Context&, C&, const Args<T, detail::NamingSlips<Space>>&)                       \
      RANKOPS_DETAIL_NEVER_CALLED

// Not build_rank_offset: it is no template, so an overload would keep users from taking its
// address.
inline namespace RANKOPS_ISA {

RANKOPS_DETAIL_OPERATOR(batch_fc_forward, BatchFcForwardArgs);
RANKOPS_DETAIL_OPERATOR(batch_fc_backward, BatchFcBackwardArgs);
RANKOPS_DETAIL_OPERATOR(rank_attention_forward, RankAttentionForwardArgs);
RANKOPS_DETAIL_OPERATOR(rank_attention_backward, RankAttentionBackwardArgs);
RANKOPS_DETAIL_OPERATOR(unzip_forward, UnzipForwardArgs);
RANKOPS_DETAIL_OPERATOR(unzip_backward, UnzipBackwardArgs);
RANKOPS_DETAIL_OPERATOR(c_embedding_backward, CEmbeddingBackwardArgs);
RANKOPS_DETAIL_OPERATOR(c_embedding_backward_sparse, CEmbeddingBackwardSparseArgs);
RANKOPS_DETAIL_OPERATOR(embedding_bag_backward, EmbeddingBagBackwardArgs);
RANKOPS_DETAIL_OPERATOR(embedding_bag_backward_sparse, EmbeddingBagBackwardSparseArgs);
RANKOPS_DETAIL_OPERATOR(quantize_rows, QuantizeRowsArgs);
RANKOPS_DETAIL_OPERATOR(dequantize_rows, DequantizeRowsArgs);
RANKOPS_DETAIL_OPERATOR(quantized_bag_forward, QuantizedBagForwardArgs);
RANKOPS_DETAIL_OPERATOR(sgd_update, SgdUpdateArgs);
RANKOPS_DETAIL_OPERATOR(adagrad_update, AdagradUpdateArgs);
RANKOPS_DETAIL_OPERATOR(rowwise_adagrad_update, RowwiseAdagradUpdateArgs);
RANKOPS_DETAIL_LOOKUP(c_embedding_forward, CEmbeddingForwardArgs);
RANKOPS_DETAIL_LOOKUP(embedding_bag_forward, EmbeddingBagForwardArgs);
RANKOPS_DETAIL_UPDATE(update_rows, UpdateRowsArgs);
RANKOPS_DETAIL_UPDATE(update_dense, UpdateDenseArgs);
RANKOPS_DETAIL_UPDATE(c_embedding_update, CEmbeddingUpdateArgs);
RANKOPS_DETAIL_UPDATE(embedding_bag_update, EmbeddingBagUpdateArgs);
RANKOPS_DETAIL_COLLECTIVE(all_reduce_sum, AllReduceSumArgs);
RANKOPS_DETAIL_COLLECTIVE(c_concat_forward, CConcatForwardArgs);
RANKOPS_DETAIL_COLLECTIVE(c_concat_backward, CConcatBackwardArgs);
RANKOPS_DETAIL_COLLECTIVE(c_split_forward, CSplitForwardArgs);
RANKOPS_DETAIL_COLLECTIVE(c_split_backward, CSplitBackwardArgs);
RANKOPS_DETAIL_COLLECTIVE(sharded_embedding_forward, ShardedEmbeddingForwardArgs);

}  // namespace
}  // namespace rankops

#undef RANKOPS_DETAIL_STAND_IN
#undef RANKOPS_DETAIL_OPERATOR
#undef RANKOPS_DETAIL_LOOKUP
#undef RANKOPS_DETAIL_UPDATE
#undef RANKOPS_DETAIL_COLLECTIVE
#undef RANKOPS_DETAIL_NEVER_CALLED
