#include "peers/glue.hpp"

#if !defined(RANKOPS_BENCH_ONEDNN)

namespace rankops::bench {

Contender onednn_fc(FcProblem<float>&, Pass) { return {"oneDNN", {}}; }
Contender onednn_fc(FcProblem<BFloat16>&, Pass) { return {"oneDNN", {}}; }
Contender onednn_packed(FcProblem<float>&, Precision) { return {"oneDNN", {}}; }
std::string onednn_kernels() { return "missing"; }

}  // namespace rankops::bench

#else

#include <dnnl.hpp>

namespace rankops::bench {
namespace {

using Tag = dnnl::memory::format_tag;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

template <class T>
dnnl::memory memory(T* data, const dnnl::memory::dims& shape, Tag tag) {
  using Type = dnnl::memory::data_type;
  return {{shape, std::same_as<T, float> ? Type::f32 : Type::bf16, tag}, engine(), data};
}

/// How a bias reaches a product.
enum class Bias : std::uint8_t { none, own, post_op, in_output };

/// A matmul primitive, made once. Weights stay plain, because training changes them.
Call matmul(const dnnl::memory& a, const dnnl::memory& b, const dnnl::memory& c,
            Bias form = Bias::none, const dnnl::memory& bias = {},
            Activation activation = Activation::none) {
  std::unordered_map<int, dnnl::memory> args{
      {DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}};
  dnnl::post_ops after;
  if (form == Bias::own) args[DNNL_ARG_BIAS] = bias;
  if (form == Bias::in_output) after.append_sum();
  if (form == Bias::post_op) {
    after.append_binary(dnnl::algorithm::binary_add, bias.get_desc());
    args[DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1] = bias;
  }
  if (activation == Activation::relu) after.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // so that any thread may run it
  const dnnl::matmul::primitive_desc description(
      engine(), a.get_desc(), b.get_desc(),
      form == Bias::own ? bias.get_desc() : dnnl::memory::desc(), c.get_desc(), attributes);
  args[DNNL_ARG_SCRATCHPAD] = dnnl::memory(description.scratchpad_desc(), engine());
  return [args, primitive = dnnl::matmul(description), stream = dnnl::stream(engine())]() mutable {
    primitive.execute(stream, args);
    stream.wait();
  };
}

/// A primitive for each slot. A batched one whose own bias differs by slot would run the reference
/// kernel.
template <class T>
Call slot_by_slot(FcProblem<T>& p) {
  const int threads = omp_get_max_threads();
  if (p.slots > 1) omp_set_num_threads(1);  // a primitive keeps the threads that it was made for
  std::vector<Call> slots;
  for (Index slot = 0; slot < p.slots; ++slot) {
    const auto matrix = [slot](Buffer<T>& buffer, Index rows, Index columns) {
      return memory(&buffer[slot * rows * columns], {rows, columns}, Tag::ab);
    };
    slots.push_back(matmul(matrix(p.input, p.rows, p.inputs), matrix(p.weight, p.inputs, p.outputs),
                           matrix(p.output, p.rows, p.outputs), Bias::own,
                           matrix(p.bias, 1, p.outputs), p.activation));
  }
  omp_set_num_threads(threads);
  return [slots] { for_tasks(std::ssize(slots), true, [&](Index slot) { slots[slot](); }); };
}

template <class T>
dnnl::memory batch(const FcProblem<T>& p, Buffer<T>& buffer, Index rows, Index columns,
                   Tag tag = Tag::abc) {
  return memory(buffer.data(), {p.slots, rows, columns}, tag);
}

template <class T>
Call forward(FcProblem<T>& p) {
  const dnnl::memory x = batch(p, p.input, p.rows, p.inputs);
  const dnnl::memory w = batch(p, p.weight, p.inputs, p.outputs);
  const dnnl::memory y = batch(p, p.output, p.rows, p.outputs);
  std::vector forms{matmul(x, w, y, Bias::post_op, batch(p, p.bias, 1, p.outputs), p.activation),
                    slot_by_slot(p)};
  if constexpr (std::same_as<T, float>) {
    forms.push_back([&p, add_product = matmul(x, w, y, Bias::in_output, {}, p.activation)] {
      for_tasks(p.slots, true, [&](Index slot) {
        fill_with_bias(&p.bias[slot * p.outputs], p.rows, p.outputs, p.outputs,
                       &p.output[slot * p.rows * p.outputs]);
      });
      add_product();
    });
  }
  return fastest_of(forms);
}

template <class T>
Call backward(FcProblem<T>& p) {
  const auto gated = std::make_shared<Buffer<T>>(p.activated.size());
  Buffer<T>& dy = p.activation == Activation::relu ? *gated : p.output;
  const dnnl::memory y = batch(p, dy, p.rows, p.outputs);
  const Call grad_input = matmul(y, batch(p, p.weight, p.outputs, p.inputs, Tag::acb),
                                 batch(p, p.grad_input, p.rows, p.inputs));
  const Call grad_weight = matmul(batch(p, p.input, p.inputs, p.rows, Tag::acb), y,
                                  batch(p, p.grad_weight, p.inputs, p.outputs));
  return [=, &p, &dy] {
    if constexpr (std::same_as<T, float>) {
      if (!gated->empty()) copy_gated(p, 0, std::ssize(p.output), gated->data());
    }
    grad_input();
    grad_weight();
    for_tasks(p.slots, true, [&](Index slot) {
      thread_local Buffer<float> sums;
      sums.assign(p.outputs, 0);
      add_rows(&dy[slot * p.rows * p.outputs], p.rows, p.outputs, sums.data());
      for (Index at = 0; at < p.outputs; ++at) p.grad_bias[slot * p.outputs + at] = T(sums[at]);
    });
  };
}

/// One slot, from weights in the layout that oneDNN picks. In bf16 each call first rounds its
/// input.
Call packed_slot(FcProblem<float>& p, Index slot, dnnl::memory::data_type type) {
  dnnl::memory input = memory(&p.input[slot * p.rows * p.inputs], {p.rows, p.inputs}, Tag::ab);
  dnnl::memory plain =
      memory(&p.weight[slot * p.inputs * p.outputs], {p.inputs, p.outputs}, Tag::ba);
  const dnnl::memory bias = memory(&p.bias[slot * p.outputs], {1, p.outputs}, Tag::ab);
  const dnnl::memory y = memory(&p.output[slot * p.rows * p.outputs], {p.rows, p.outputs}, Tag::ab);
  const bool rounds = type != dnnl::memory::data_type::f32;
  dnnl::memory x = rounds ? dnnl::memory({{p.rows, p.inputs}, type, Tag::ab}, engine()) : input;
  const dnnl::matmul::primitive_desc any_layout(engine(), x.get_desc(),
                                                {{p.inputs, p.outputs}, type, Tag::any},
                                                bias.get_desc(), y.get_desc());
  dnnl::memory w(any_layout.weights_desc(), engine());
  dnnl::stream stream(engine());
  dnnl::reorder(plain, w).execute(stream, plain, w);
  const Call multiply = matmul(x, w, y, Bias::own, bias, p.activation);
  if (!rounds) return multiply;
  return [=, round = dnnl::reorder(input, x)]() mutable {
    round.execute(stream, input, x);
    multiply();
  };
}

}  // namespace

Contender onednn_packed(FcProblem<float>& p, Precision precision) {
  using Type = dnnl::memory::data_type;
  const int threads = omp_get_max_threads();
  if (p.slots > 1) omp_set_num_threads(1);  // a primitive keeps the threads that it was made for
  std::vector<Call> slots;
  try {
    for (Index slot = 0; slot < p.slots; ++slot) {
      slots.push_back(
          packed_slot(p, slot, precision == Precision::float32 ? Type::f32 : Type::bf16));
    }
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
  }
  omp_set_num_threads(threads);
  if (slots.empty()) return {"oneDNN", {}};  // it has no bf16 products for this processor
  return {"oneDNN",
          [slots] { for_tasks(std::ssize(slots), true, [&](Index slot) { slots[slot](); }); }};
}

Contender onednn_fc(FcProblem<float>& p, Pass pass) {
  return {"oneDNN", pass == Pass::forward ? forward(p) : backward(p)};
}

Contender onednn_fc(FcProblem<BFloat16>& p, Pass pass) {
  try {
    return {"oneDNN", pass == Pass::forward ? forward(p) : backward(p)};
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
    return {"oneDNN", {}};  // it has no bf16 products for this processor
  }
}

std::string onednn_kernels() {
  const dnnl::memory::desc square({256, 256}, dnnl::memory::data_type::f32, Tag::ab);
  return dnnl::matmul::primitive_desc(engine(), square, square, square).impl_info_str();
}

}  // namespace rankops::bench

#endif
