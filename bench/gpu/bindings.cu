// The operators behind a C interface, so that one Python process can time them and PyTorch.
#include <string>

#include "rankops/cuda/cuda.cuh"

using namespace rankops;

/// A row-major tensor of the call's real type, of float, of int64 or of bytes.
struct Tensor {
  void* data;
  Index ndim;
  Index extents[3];

  template <class T>
  DeviceView<T> as() const {
    if (data == nullptr) return {};
    return {static_cast<T*>(data), Shape(std::span(extents, static_cast<std::size_t>(ndim)))};
  }
};

/// One of two ranks, for the operators that exchange nothing.
struct FirstOfTwo {
  static int rank() { return 0; }
  static int size() { return 2; }
  static void all_gather(Cuda& /*gpu*/, const void* /*send*/, void* /*receive*/,
                         std::span<const Index> /*bytes*/) {
    throw CommError("the benchmark has no second rank");
  }
};

namespace {

using detail::on_gpu::Tuning;

constexpr double learning_rate = 0.25;  // as in tables.py

constexpr std::pair<std::string_view, Index Tuning::*> constants[] = {
    {"blocks_per_multiprocessor", &Tuning::blocks_per_multiprocessor},
    {"blas_extent_float", &Tuning::blas_extent_float},
    {"blas_extent_double", &Tuning::blas_extent_double},
    {"blas_extent_tensor_cores", &Tuning::blas_extent_tensor_cores},
    {"float_tile", &Tuning::float_tile},
    {"streamed_tile", &Tuning::streamed_tile},
    {"outer_tile", &Tuning::outer_tile},
    {"depth_jobs", &Tuning::depth_jobs},
    {"depth_overhead", &Tuning::depth_overhead},
    {"staging_overhead", &Tuning::staging_overhead},
    {"streamed_kib", &Tuning::streamed_kib},
    {"chunk_entries", &Tuning::chunk_entries},
    {"bag_block_bits", &Tuning::bag_block_bits},
    {"norm_pieces", &Tuning::norm_pieces}};
static_assert(std::size(constants) * sizeof(Index) == sizeof(Tuning), "a constant is not swept");

/// `tensors` are in the order of the operator's fields.
template <class T>
bool run_batch_fc(Cuda& gpu, std::string_view op, const Tensor* tensors) {
  const auto real = [&](int at) { return tensors[at].as<T>(); };
  if (op == "batch_fc_forward") {
    batch_fc_forward<T>(gpu, {real(0), real(1), real(2), real(3)});
  } else if (op == "batch_fc_backward") {
    batch_fc_backward<T>(gpu, {real(0), real(1), real(2), real(3), real(4), real(5)});
  }
  return op.starts_with("batch_fc");
}

template <class T>
void run(Cuda& gpu, std::string_view op, const Tensor* tensors) {
  const auto real = [&](int at) { return tensors[at].as<T>(); };
  const auto state = [&](int at) { return tensors[at].as<float>(); };
  const auto index = [&](int at) { return tensors[at].as<Index>(); };
  const auto update_bags = [&](const auto& optimizer) {
    EmbeddingBagUpdateArgs<T, Device> args{real(0), state(1), index(2), index(3), {}, real(4)};
    args.features = index(5);
    args.step = 1;
    embedding_bag_update(gpu, args, optimizer);
  };
  if (op == "rank_attention_forward") {
    rank_attention_forward<T>(gpu, {real(0), index(1), real(2), real(3)});
  } else if (op == "rank_attention_backward") {
    rank_attention_backward<T>(gpu, {real(0), index(1), real(2), real(3), real(4), real(5)});
  } else if (op == "c_embedding_forward") {
    c_embedding_forward<T>(gpu, {real(0), index(1), real(2)});
  } else if (op == "c_embedding_backward") {
    c_embedding_backward<T>(gpu, {index(0), real(1), real(2)});
  } else if (op == "embedding_bag_forward") {
    EmbeddingBagForwardArgs<T, Device> args{real(0), index(1), index(2), {}, real(4)};
    args.features = index(3);
    embedding_bag_forward(gpu, args);
  } else if (op == "unfused_step") {
    embedding_bag_backward_sparse<T>(gpu,
                                     {real(0), index(2), index(3), {}, real(4), index(5), real(6)});
    update_rows<T>(gpu, {real(0), state(1), index(5), real(6)}, RowwiseAdagrad{learning_rate});
  } else if (op == "rowwise_adagrad_step") {
    update_bags(RowwiseAdagrad{learning_rate});
  } else if (op == "layer_norm_forward") {
    layer_norm_forward<T>(gpu, {real(0), real(1), real(2), real(3), real(4)});
  } else if (op == "layer_norm_backward") {
    layer_norm_backward<T>(gpu, {real(0), real(1), real(2), real(3), real(4), real(5), real(6)});
  } else if (op == "activation_forward") {
    activation_forward<T>(gpu, {real(0), real(1), {}, real(2), Activation::silu});
  } else if (op == "activation_backward") {
    activation_backward<T>(gpu, {real(0), real(1), real(2), real(3), real(4), Activation::silu});
  } else if (op == "unzip_forward") {
    unzip_forward<T>(gpu, {real(0), index(1), real(2)});
  } else if (op == "c_split_forward") {
    FirstOfTwo comm;
    c_split_forward<T>(gpu, comm, {real(0), real(1)});
  } else if (std::same_as<T, float> && (op == "sgd_step" || op == "adam_step")) {
    if constexpr (std::same_as<T, float>) {
      op == "sgd_step" ? update_bags(Sgd{learning_rate})
                       : update_bags(Adam{learning_rate, 0.9, 0.999, 1});
    }
  } else if (op == "quantized_bag_forward") {
    const auto table = tensors[0].as<std::uint8_t>();
    const int bits = table.shape()[1] == quantized_row_bytes(real(3).shape()[1], 8) ? 8 : 4;
    quantized_bag_forward<T>(gpu, {table, index(1), index(2), {}, real(3), bits});
  } else if (!run_batch_fc<T>(gpu, op, tensors)) {
    throw Error("the benchmark has no operator " + std::string(op));
  }
}

/// Null, or the message of what `call` threw.
template <std::invocable Call>
const char* error_of(const Call& call) {
  static std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

/// A context for one arithmetic: double, float, tf32, tf32x3 or bf16.
struct Session {
  std::string arithmetic;
  Cuda gpu;
};

extern "C" {

const char* rankops_open(const char* arithmetic, cudaStream_t stream, Session** session) {
  const std::string name = arithmetic;
  const CudaOptions options{.tf32 = name == "tf32", .tf32x3 = name == "tf32x3"};
  return error_of([&] { *session = new Session{name, Cuda(stream, options)}; });
}

void rankops_close(Session* session) { delete session; }

const char* rankops_run(Session* session, const char* op, const Tensor* tensors) {
  return error_of([&] {
    if (session->arithmetic == "double") {
      run_batch_fc<double>(session->gpu, op, tensors);
    } else {
      (session->arithmetic == "bf16" ? run<__nv_bfloat16> : run<float>)(session->gpu, op, tensors);
    }
  });
}

const char* rankops_synchronize(Session* session) {
  return error_of([&] { session->gpu.synchronize(); });
}

/// The name of a field of `Tuning`, or null after the last.
const char* rankops_constant_name(std::size_t number) {
  return number < std::size(constants) ? constants[number].first.data() : nullptr;
}

Index* rankops_constant(Session* session, std::size_t number) {
  return &(detail::on_gpu::ContextAccess::resources(session->gpu).tuning.*constants[number].second);
}
}
