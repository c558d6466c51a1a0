// Gives kernels the layout and type that they need: the user's memory if it has them, else scratch.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

enum class Need : std::uint8_t {
  unit_stride,  // along the last axis
  even_rows,    // that, and one stride from row to row
  row_major
};

/// Empty tensors are staged too, at no cost, so that kernels never offset a null pointer.
constexpr bool serves(const Layout& layout, Need need) {
  if (layout.size == 0 || last_stride(layout) != 1) return false;
  if (need == Need::unit_stride) return true;
  return need == Need::even_rows ? row_stride(layout).has_value() : is_row_major(layout);
}

template <class T>
View<T> take_view(Workspace& work, const Shape& shape) {
  return {work.take<T>(row_major(shape).size), shape};
}

/// An input as elements of type Work. An absent one stays absent.
template <class Work, class T>
View<const Work> staged_input(Workspace& work, const View<const T>& input, Need need) {
  if (!input.present()) return {};
  if constexpr (std::same_as<Work, T>) {
    if (serves(layout_of(input), need)) return input;
  }
  const View<Work> staged = take_view<Work>(work, input.shape());
  copy_view(work, input, staged);
  return staged;
}

/// Whether the kernel behind a staged output can add to it by itself.
enum class Writer : std::uint8_t { overwrites, can_add };

/// An output as elements of type Work. Write `view()`, then `commit()`.
template <class Work, class T>
class StagedOutput {
 public:
  StagedOutput(Workspace& work, const View<T>& target, Need need)
      : StagedOutput(work, target, false, need) {}

  StagedOutput(Workspace& work, const Grad<T>& grad, Need need, Writer writer)
      : StagedOutput(work, grad.view(), grad.accumulates(), need, writer) {}

  const View<Work>& view() const { return view_; }
  bool present() const { return view_.present(); }

  /// Whether the kernel has to add to `view()`.
  bool accumulates() const { return accumulate_ && !staged_; }

  void commit() const {
    if (staged_) copy_view<Work>(work_, view_, target_, accumulate_);
  }

 private:
  StagedOutput(Workspace& work, const View<T>& target, bool accumulate, Need need,
               Writer writer = Writer::overwrites)
      : work_(work), target_(target), accumulate_(accumulate) {
    if (!target.present()) return;
    if constexpr (std::same_as<Work, T>) {
      if (serves(layout_of(target), need) && (!accumulate || writer == Writer::can_add)) {
        view_ = target;
        return;
      }
    }
    view_ = take_view<Work>(work, target.shape());
    staged_ = true;
  }

  Workspace& work_;
  const View<T>& target_;
  View<Work> view_;
  bool accumulate_;
  bool staged_ = false;
};

}  // namespace rankops::detail
