// The checks that every operator makes on its tensors, before its own shape rules.
#pragma once

#include <initializer_list>

#include "rankops/core/grad.hpp"
#include "rankops/core/index_view.hpp"
#include "rankops/core/view.hpp"

namespace rankops::detail {

enum class Role : std::uint8_t { input, optional_input, output, optional_output };

/// A named argument, with its element type and memory space erased.
struct Operand {
  template <class AnyView>
  constexpr Operand(Role its_role, const char* its_name, const AnyView& view)
      : name(its_name),
        data(view.data()),
        layout(&layout_of(view)),
        present(view.present()),
        role(its_role) {}

  template <class T, class Space>
  constexpr Operand(Role its_role, const char* its_name, const Grad<T, Space>& grad)
      : Operand(its_role, its_name, grad.view()) {}

  const char* name;
  const void* data;
  const Layout* layout;
  bool present;
  Role role;
};

inline void check_written(const char* op, const Operand& output,
                          std::initializer_list<Operand> operands) {
  if (repeats_elements(*output.layout)) {
    fail<ShapeError>(op, output.name, " is written, so it must not repeat elements (got shape ",
                     output.layout->shape, ", strides ", output.layout->strides, ')');
  }
  for (const Operand& other : operands) {
    if (&other != &output && other.data == output.data && other.layout->size > 0) {
      fail<ShapeError>(op, output.name, " is written, so it must not overlap ", other.name,
                       " (both start at ", output.data, ')');
    }
  }
}

/// Required tensors are present, all have memory, and no output repeats or aliases elements.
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
