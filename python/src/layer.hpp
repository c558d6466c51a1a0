// How one file makes an operator, with autograd, autocast and torch.compile.
//
// Every .cpp file in layers/ is compiled for the CPU and for CUDA, and those in layers/cpu_only/
// for the CPU. Each describes its operator in a `Layer`, and _layers.py derives the rest from that.
#pragma once

#include <string>
#include <vector>

#include "names.hpp"

#if defined(USE_CUDA)
#include "on_cuda.cuh"
#else
#include <rankops/rankops.hpp>

#include "on_cpu.hpp"
#endif

namespace rankops_torch {

#if defined(USE_CUDA)
using OwnBackEnd = OnCuda;
#else
using OwnBackEnd = OnCpu;
#endif

template <class T>
using OwnTensors = Tensors<T, OwnBackEnd::Space>;

using OptionalTensor = std::optional<Tensor>;
using Extents = std::vector<Index>;

inline Extents extents_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

struct Function {
  const char* signature;                                        ///< a schema without its name
  void (*kernel)(StableIValue*, std::uint64_t, std::uint64_t);  ///< from TORCH_BOX
};

/// The names in the signatures tie the functions together.
struct Layer {
  /// In torch.ops.rankops.
  const char* name;

  /// Its arguments are the operator's, and its first result, `output`, is the operator's result.
  /// Any other is kept for the backward pass, and has the `sum_type` of the first argument.
  Function forward;

  /// It takes `grad_output`, any of the forward pass's arguments and results by their names, and a
  /// `for_x` for each result `grad_x`, which says whether that is wanted. `x` must be among them.
  Function backward;

  /// For each result of the forward pass, its shape from those of the tensors that it names. An
  /// extent may be `dynamic`, and must be some input's extent plus a constant.
  std::vector<Function> shapes;

  /// Under autocast, "lower" casts all values to its type, and "widest" to the widest among them.
  const char* autocast;

  /// Such as "residual=grad_input", for arguments whose gradient is a tensor of another name.
  const char* shared_gradients = "";
};

/// For _layers.py: a line for each layer, with its name, `autocast` and `shared_gradients`.
inline std::string& layer_list() {
  static std::string lines;
  return lines;
}

/// Registers _name_forward, _name_backward, and _name_shape_0 and so on. PyTorch keeps them until
/// the process ends.
inline bool add_layer(const Layer& layer) {
  constexpr bool on_cpu = std::same_as<OwnBackEnd::Space, rankops::Host>;
  const auto add = [&](const std::string& suffix, const Function& function, const char* key) {
    const std::string name = '_' + (layer.name + suffix);
    TorchLibraryHandle library = nullptr;
    if (on_cpu) {
      TORCH_ERROR_CODE_CHECK(
          aoti_torch_library_init_fragment("rankops", __FILE__, __LINE__, &library));
      TORCH_ERROR_CODE_CHECK(aoti_torch_library_def(library, (name + function.signature).c_str()));
    }
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_library_init_impl("rankops", key, __FILE__, __LINE__, &library));
    TORCH_ERROR_CODE_CHECK(
        torch_library_impl(library, name.c_str(), function.kernel, TORCH_ABI_VERSION));
  };
  add("_forward", layer.forward, on_cpu ? "CPU" : "CUDA");
  add("_backward", layer.backward, on_cpu ? "CPU" : "CUDA");
  if constexpr (on_cpu) {
    for (std::size_t result = 0; result < layer.shapes.size(); ++result) {
      add("_shape_" + std::to_string(result), layer.shapes[result], "CompositeExplicitAutograd");
    }
    layer_list() +=
        std::string(layer.name) + ' ' + layer.autocast + ' ' + layer.shared_gradients + '\n';
  }
  return true;
}

}  // namespace rankops_torch
