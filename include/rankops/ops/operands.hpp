// The checks that every operator makes on its tensors, before its own shape rules.
#pragma once

#include <initializer_list>

#include "rankops/core/grad.hpp"
#include "rankops/core/index_view.hpp"
#include "rankops/core/view.hpp"
#include "rankops/ops/activation.hpp"

namespace rankops::detail {

enum class Role : std::uint8_t { input, optional_input, output, optional_output };

/// The role of a tensor of the forward pass in a backward pass.
constexpr Role role_of(Kept tensor, Activation activation) {
  return kept_by(activation) == tensor ? Role::input : Role::optional_input;
}

/// The tensor from which a backward pass takes the derivative. It is absent without an activation.
template <class Args>
auto kept_tensor(const Args& args) {
  const Kept kept = kept_by(args.activation);
  if (kept == Kept::nothing) return decltype(args.output){};
  return kept == Kept::output ? args.output : args.pre_activation;
}

inline void check_activation(const char* op, Activation activation) {
  require(name_of(activation) != nullptr, op, "activation must be one of Activation's enumerators",
          "activation", static_cast<int>(activation));
}

/// A named argument, with its element type and memory space erased.
struct Operand {
  template <class T, class Space>
  Operand(Role its_role, const char* its_name, const View<T, Space>& view)
      : Operand(its_role, its_name, view, bytes_of<T>) {}
  template <class Space>
  Operand(Role its_role, const char* its_name, const IndexView<Space>& view)
      : Operand(its_role, its_name, view, index_type(view).bytes()) {}
  template <class T, class Space>
  Operand(Role its_role, const char* its_name, const Grad<T, Space>& grad)
      : Operand(its_role, its_name, grad.view()) {}

  /// Whether the two certainly share memory: they start at one address, or one has no gaps, and
  /// the lowest or the highest byte of the other lies inside it.
  bool overlaps(const Operand& other) const {
    if (high <= other.low || other.high <= low || layout->size == 0 || other.layout->size == 0) {
      return false;
    }
    return data == other.data || holds_an_end_of(other) || other.holds_an_end_of(*this);
  }

  const char* name;
  const void* data;
  const Layout* layout;
  bool present;
  Role role;

 private:
  template <class AnyView>
  Operand(Role its_role, const char* its_name, const AnyView& view, Index its_element_bytes)
      : name(its_name),
        data(view.data()),
        layout(&layout_of(view)),
        present(view.present()),
        role(its_role),
        element(to_size(its_element_bytes)),
        low(reinterpret_cast<std::uintptr_t>(data)),
        high(low + element) {
    for (int axis = 0; axis < view.ndim(); ++axis) {
      const Index stride = layout->strides[axis];
      (stride < 0 ? low : high) += to_size(stride * (layout->shape[axis] - 1)) * element;
    }
  }

  bool holds_an_end_of(const Operand& other) const {
    return (low <= other.low || other.high <= high) && has_no_gaps(*layout);
  }

  std::size_t element;  // in bytes
  std::uintptr_t low;   // the elements lie in [low, high)
  std::uintptr_t high;
};

inline void check_written(const char* op, const Operand& output,
                          std::initializer_list<Operand> operands) {
  if (repeats_elements(*output.layout)) {
    fail<ShapeError>(op, output.name, " is written, so it must not repeat elements (got shape ",
                     output.layout->shape, ", strides ", output.layout->strides, ')');
  }
  for (const Operand& other : operands) {
    if (&other != &output && output.overlaps(other)) {
      fail<ShapeError>(op, output.name, " is written, so it must not overlap ", other.name,
                       " (they start at ", output.data, " and ", other.data, ')');
    }
  }
}

/// Required tensors are present, all have memory, and no output repeats elements or overlaps
/// another tensor.
inline void check_operands(const char* op, std::initializer_list<Operand> operands) {
  for (const Operand& operand : operands) {
    if (!operand.present && (operand.role == Role::input || operand.role == Role::output)) {
      fail<ShapeError>(op, operand.name, " is required, but is absent");
    }
    if (operand.layout->size == 0) continue;
    if (operand.data == nullptr) {
      fail<ShapeError>(op, operand.name, " has elements, so its data must not be null (got shape ",
                       operand.layout->shape, ')');
    }
    if (operand.role == Role::output || operand.role == Role::optional_output) {
      check_written(op, operand, operands);
    }
  }
}

/// An output that is present has exactly this shape.
template <class T, class Space>
void check_shape(const char* op, const char* name, const View<T, Space>& view,
                 const Shape& expected) {
  if (view.present() && view.shape() != expected) {
    fail<ShapeError>(op, name, " must have shape ", expected, " (got ", view.shape(), ')');
  }
}

}  // namespace rankops::detail
