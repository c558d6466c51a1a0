// Owns packed weights, and lays them out as their kernel declares.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/runtime/pages.hpp"
#include "rankops/ops/packed_fc.hpp"

namespace rankops::detail {

/// The element of each precision, with the least size that it cannot hold.
template <class W>
struct PackedElement {
  const char* name;
  float limit;
};

template <class Use>
void with_element(const char* op, Precision precision, const Use& use) {
  switch (precision) {
    case Precision::float32:
      return use(PackedElement<float>{"float32", INFINITY});
    case Precision::float16:
      return use(PackedElement<Fp16Bits>{"float16", 0x1.FFEp15F});
    case Precision::bfloat16:
      return use(PackedElement<Bf16Bits>{"bfloat16", 0x1.FFp127F});
    case Precision::int8:
      return use(PackedElement<Code>{"int8", INFINITY});
  }
  fail<ShapeError>(op, "precision must be one of Precision's enumerators (got ",
                   static_cast<int>(precision), ')');
}

class PackedStore {
 public:
  /// Each task packs one panel.
  template <class W>
  PackedStore(Workspace& work, const char* op, const View<const float>& weight,
              PackedElement<W> element)
      : slots_(weight.shape()[0]), terms_(weight.shape()[1]), columns_(weight.shape()[2]) {
    run_kernel(DescribePacked<W>{&layout_});
    allocate<W>(op);
    if (slots_ == 0 || columns_ == 0) return;
    const Matrices<const float> source = matrices_of(weight);
    const Index panels = ceil_div(columns_, layout_.panel_columns);
    std::atomic<bool> refused = false;
    work.for_ranges(slots_ * panels, 4 * static_cast<Cycles>(weight.size()), [&](Range range) {
      for (Index task = range.begin; task < range.end; ++task) {
        const Range own = nth_range(task % panels, layout_.panel_columns, columns_);
        if (!pack_panel<W>(source[task / panels], task / panels, own, element.limit))
          refused = true;
      }
    });
    for (Index at = 0; refused; ++at) {
      const Index row = at / columns_ % terms_;
      const float value = *source[at / columns_ / terms_].at(row, at % columns_);
      if (std::abs(value) < element.limit) continue;
      fail<ValueError>(op, "weight[", at / columns_ / terms_, ", ", row, ", ", at % columns_,
                       "] is ", value, ", but must be finite in ", element.name);
    }
  }

  const PackedLayout& layout() const { return layout_; }
  Index bytes() const { return memory_.bytes(); }

  PackedSlots slots() const { return {columns_, memory_.data(), slot_bytes_, scales_}; }

 private:
  static constexpr Index widest_panel = 64;

  /// The panels, the scales, and room for a vector that is read past their end.
  template <class W>
  void allocate(const char* op) {
    const Index words = times(op, round_up(terms_, layout_.word_terms), columns_);
    slot_bytes_ = times(op, words, bytes_of<W>);
    const Index panel_bytes = round_up(times(op, slots_, slot_bytes_), cache_line);
    const Index scales = std::same_as<W, Code> ? slots_ * columns_ : 0;
    memory_ = Pages(panel_bytes + times(op, scales, 4) + cache_line);
    std::byte* const rest = memory_.data() + slots_ * slot_bytes_;
    std::memset(rest, 0, to_size(memory_.bytes() - slots_ * slot_bytes_));
    scales_ = reinterpret_cast<float*>(memory_.data() + panel_bytes);
  }

  /// Calls use(term, column, weight) for some terms of so many columns, in the order of memory.
  template <std::invocable<Index, Index, float> Use>
  static void for_weights(const Matrix<const float> source, Index terms, Index columns,
                          const Use use) {
    if (magnitude(source.column_stride) <= magnitude(source.row_stride)) {
      for (Index term = 0; term < terms; ++term) {
        for (Index at = 0; at < columns; ++at) use(term, at, *source.at(term, at));
      }
      return;
    }
    for (Index at = 0; at < columns; ++at) {
      for (Index term = 0; term < terms; ++term) use(term, at, *source.at(term, at));
    }
  }

  /// Returns whether the sizes of all its weights are below the limit.
  template <class W>
  bool pack_panel(const Matrix<const float>& source, Index slot, Range columns, float limit) const {
    const Index width = columns.size();
    std::uint32_t largest[widest_panel] = {};  // as bits, which order sizes with NaN last
    for_weights(source.from(0, columns.begin), terms_, width, [&](Index, Index at, float weight) {
      largest[at] = std::max(largest[at], std::bit_cast<std::uint32_t>(std::abs(weight)));
    });
    const Index word = layout_.word_terms;
    const int zero_point = layout_.zero_point;
    double factors[widest_panel] = {};
    for (Index at = 0; at < width; ++at) {
      const auto size = std::bit_cast<float>(largest[at]);
      if (!(size < limit)) return false;
      factors[at] = size > 0 ? largest_code / double{size} : 0;
      if (std::same_as<W, Code>)
        scales_[slot * columns_ + columns.begin + at] = size / largest_code;
    }
    for (Index first = 0; first < terms_; first += layout_.depth) {
      const Index terms = lesser(layout_.depth, terms_ - first);
      const Index padded = round_up(terms, word);
      W* const panel = reinterpret_cast<W*>(memory_.data() + slot * slot_bytes_) +
                       first * columns_ + columns.begin * padded;
      const auto put = [&](Index term, Index at, float weight) {
        const Index in_word = term & (word - 1);
        W* const out = panel + (term - in_word) * width + at * word + in_word;
        if constexpr (std::same_as<W, Code>) {
          // Adding the shift rounds to a whole number, and leaves that in the low bits.
          const auto bits = std::bit_cast<std::int64_t>(weight * factors[at] + 0x1.8p52);
          out->bits = static_cast<std::uint8_t>(bits + zero_point);
        } else {
          Scalar<float>::store(out, weight);
        }
      };
      for_weights(source.from(first, columns.begin), terms, width, put);
      for (Index at = 0; at < (padded - terms) * width; ++at)
        put(terms + at / width, at % width, 0);
    }
    return true;
  }

  Index slots_;
  Index terms_;
  Index columns_;
  PackedLayout layout_;
  Index slot_bytes_ = 0;
  Pages memory_;
  float* scales_ = nullptr;
};

}  // namespace rankops::detail
