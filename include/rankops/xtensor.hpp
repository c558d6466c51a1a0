// One-line forms of the forward operators: any xtensor expressions in, a new array out.
//
// Each call makes its own single-threaded context. In a loop, prefer the `_forward` functions.
#pragma once

#if __has_include(<xtensor/containers/xarray.hpp>)  // moved in xtensor 0.26
#include <xtensor/containers/xarray.hpp>
#include <xtensor/containers/xtensor.hpp>
#else
#include <xtensor/xarray.hpp>
#include <xtensor/xtensor.hpp>
#endif

#include <concepts>
#include <vector>

#include "rankops/rankops.hpp"

namespace rankops {

namespace detail {

template <class E>
concept Expression = xt::is_xexpression<E>::value;

template <Expression E>
using ValueOf = std::remove_cv_t<typename E::value_type>;

template <class E>
concept IndexExpression = Expression<E> && IndexElement<ValueOf<E>>;

/// The expression itself if it is strided memory of T, and else its value.
template <class T, Expression E>
decltype(auto) in_memory(const E& expression) {
  if constexpr (std::is_convertible_v<const E&, View<const T>>) {
    return (expression);
  } else {
    return xt::xarray<T>(expression);
  }
}

template <Expression E>
decltype(auto) in_memory(const E& expression) {
  return in_memory<ValueOf<E>, E>(expression);
}

template <class T>
xt::xarray<T> new_array(const Shape& shape) {
  row_major(shape);  // refuses a size that overflows
  return xt::xarray<T>::from_shape(std::vector<std::size_t>(shape.begin(), shape.end()));
}

template <class T>
xt::xarray<T> batch_fc_array(View<const T> input, View<const T> weight, View<const T> bias) {
  Cpu cpu;
  xt::xarray<T> output = new_array<T>(batch_fc_shape(input.shape(), weight.shape()));
  batch_fc_forward<T>(cpu, {input, weight, bias, output});
  return output;
}

template <class T>
xt::xarray<T> embedding_bag_array(EmbeddingBagForwardArgs<T> args) {
  Cpu cpu;
  xt::xarray<T> output =
      new_array<T>(embedding_bag_shape(args.table.shape(), args.ids.shape(), args.offsets.shape()));
  args.output = output;
  embedding_bag_forward(cpu, args);
  return output;
}

template <Expression E>
Shape shape_of(const E& expression) {
  return Shape(expression.shape());
}

}  // namespace detail

/// The output of `batch_fc_forward`, with its rules and errors.
template <detail::Expression X, detail::Expression W, class T = detail::ValueOf<X>>
xt::xarray<T> batch_fc(const X& input, const W& weight) {
  return detail::batch_fc_array<T>(detail::in_memory(input), detail::in_memory<T>(weight), {});
}

/// The same with a bias.
template <detail::Expression X, detail::Expression W, detail::Expression B,
          class T = detail::ValueOf<X>>
xt::xarray<T> batch_fc(const X& input, const W& weight, const B& bias) {
  return detail::batch_fc_array<T>(detail::in_memory(input), detail::in_memory<T>(weight),
                                   detail::in_memory<T>(bias));
}

/// The output of `rank_attention_forward`, with its rules and errors.
template <detail::Expression X, detail::IndexExpression R, detail::Expression W,
          class T = detail::ValueOf<X>>
xt::xarray<T> rank_attention(const X& input, const R& rank_offset, const W& rank_param,
                             Index max_rank = dynamic) {
  Cpu cpu;
  xt::xarray<T> output = detail::new_array<T>(
      rank_attention_shape(detail::shape_of(input), detail::shape_of(rank_offset),
                           detail::shape_of(rank_param), max_rank)
          .output);
  rank_attention_forward<T>(cpu, {.input = detail::in_memory(input),
                                  .rank_offset = detail::in_memory(rank_offset),
                                  .rank_param = detail::in_memory<T>(rank_param),
                                  .output = output});
  return output;
}

/// The output of `unzip_forward`, with its rules and errors. A flat input without `len` is a
/// `ShapeError`.
template <detail::Expression X, detail::IndexExpression L, class T = detail::ValueOf<X>>
xt::xarray<T> unzip(const X& input, const L& lod, Index len = dynamic, bool truncate = false) {
  const Shape shape = unzip_shape(detail::shape_of(input), detail::shape_of(lod), len);
  detail::require(shape[1] != dynamic, "unzip", "len is required for a flat input", "input",
                  detail::shape_of(input));
  Cpu cpu;
  xt::xarray<T> output = detail::new_array<T>(shape);
  unzip_forward<T>(cpu, {detail::in_memory(input), detail::in_memory(lod), output, truncate});
  return output;
}

/// The output of `c_embedding_forward`, with its rules and errors.
template <detail::Expression X, detail::IndexExpression I, class T = detail::ValueOf<X>>
xt::xarray<T> c_embedding(const X& table, const I& ids, Index start_index = 0,
                          Index vocab_size = dynamic, BadIds bad_ids = BadIds::error) {
  Cpu cpu;
  xt::xarray<T> output =
      detail::new_array<T>(c_embedding_shape(detail::shape_of(table), detail::shape_of(ids)));
  c_embedding_forward<T>(cpu, {detail::in_memory(table), detail::in_memory(ids), output,
                               start_index, vocab_size, bad_ids});
  return output;
}

/// The output of `embedding_bag_forward`, with its rules and errors.
template <detail::Expression X, detail::IndexExpression I, detail::IndexExpression O,
          class T = detail::ValueOf<X>>
xt::xarray<T> embedding_bag(const X& table, const I& ids, const O& offsets,
                            Pooling pooling = Pooling::sum, Index start_index = 0,
                            Index vocab_size = dynamic, BadIds bad_ids = BadIds::error,
                            const IndexView<Host>& features = {},
                            std::optional<Index> padding_id = {}) {
  using detail::in_memory;
  return detail::embedding_bag_array<T>({in_memory(table),
                                         in_memory(ids),
                                         in_memory(offsets),
                                         {},
                                         {},
                                         pooling,
                                         start_index,
                                         vocab_size,
                                         bad_ids,
                                         features,
                                         padding_id});
}

/// The same with a weight for each id.
template <detail::Expression X, detail::IndexExpression I, detail::IndexExpression O,
          detail::Expression W, class T = detail::ValueOf<X>>
xt::xarray<T> embedding_bag(const X& table, const I& ids, const O& offsets, const W& weights,
                            Pooling pooling = Pooling::sum, Index start_index = 0,
                            Index vocab_size = dynamic, BadIds bad_ids = BadIds::error,
                            const IndexView<Host>& features = {},
                            std::optional<Index> padding_id = {}) {
  using detail::in_memory;
  return detail::embedding_bag_array<T>({in_memory(table),
                                         in_memory(ids),
                                         in_memory(offsets),
                                         in_memory<T>(weights),
                                         {},
                                         pooling,
                                         start_index,
                                         vocab_size,
                                         bad_ids,
                                         features,
                                         padding_id});
}

/// The output of `c_concat_forward`, with its rules and errors. Ranks first tell each other their
/// widths, so these may be uneven, as `c_split` leaves them.
template <Communicator C, detail::Expression X, class T = detail::ValueOf<X>>
xt::xarray<T> c_concat(C& comm, const X& input) {
  using namespace detail;
  return in_step(comm, "c_concat", [&](Ranks<C>& ranks) {
    const auto& operand = in_memory(input);
    const View<const T> own = to_send<T>(ranks, operand);
    xt::xarray<T> output = new_array<T>(concatenated_shape<T>(ranks, own.shape()));
    concatenate<T>(ranks, {own, output});  // which receives into scratch
    return output;
  });
}

/// The output of `c_split_forward`, with its rules and errors.
template <Communicator C, detail::Expression X, class T = detail::ValueOf<X>>
xt::xarray<T> c_split(C& comm, const X& input) {
  Cpu cpu;
  xt::xarray<T> output =
      detail::new_array<T>(c_split_shape(detail::shape_of(input), comm.size(), comm.rank()));
  c_split_forward<T>(cpu, comm, {detail::in_memory(input), output});
  return output;
}

/// The sum over the ranks, with the rules and errors of the form that takes a context.
template <Communicator C, detail::Expression X, class T = detail::ValueOf<X>>
xt::xarray<T> all_reduce_sum(C& comm, const X& input) {
  using namespace detail;
  return in_step(comm, "all_reduce_sum", [&](Ranks<C>& ranks) {
    xt::xarray<T> output(input);
    const KeptIfInFlight kept(ranks, output.storage());
    sum_everywhere<T>(ranks, {output, output});
    return output;
  });
}

/// The output of `sharded_embedding_forward`, with its rules and errors.
template <Communicator C, detail::Expression X, detail::IndexExpression I,
          class T = detail::ValueOf<X>>
xt::xarray<T> sharded_embedding(C& comm, const X& table, const I& ids, Index vocab_size,
                                BadIds bad_ids = BadIds::error) {
  using namespace detail;
  return in_step(comm, "sharded_embedding_forward", [&](Ranks<C>& ranks) {
    xt::xarray<T> output = new_array<T>(c_embedding_shape(shape_of(table), shape_of(ids)));
    look_up_sharded<T>(ranks, {in_memory(table), in_memory(ids), output, vocab_size, bad_ids});
    return output;
  });
}

}  // namespace rankops
