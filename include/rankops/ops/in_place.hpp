// Lets an output take the place of an input, in operators that read an element before they write
// it.
#pragma once

#include "rankops/ops/operands.hpp"

namespace rankops::detail {

template <class T, class Space>
bool is_same_tensor(const View<const T, Space>& input, const View<T, Space>& output) {
  return output.present() && input.data() == output.data() && input.shape() == output.shape() &&
         same_list(layout_of(input).strides, layout_of(output).strides);
}

/// `input` for a check of overlaps. It is absent if it is exactly one of the outputs, which then
/// stands for it, and so must not overlap any other input.
template <class T, class Space, class... Outputs>
View<const T, Space> unless_replaced(const View<const T, Space>& input, const Outputs&... outputs) {
  return (is_same_tensor(input, outputs) || ...) ? View<const T, Space>() : input;
}

}  // namespace rankops::detail
