// Moves a tensor of any layout to and from packed pieces of bounded size.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>

#include "rankops/checkpoint/detail/borrowed.hpp"

namespace rankops::detail {

/// Large enough to hide the cost of a system call, and small enough to be still in the second cache
/// of a Zen 3 when it is hashed or copied.
inline constexpr Index piece_bytes = Index{256} << 10U;

/// The elements of a tensor that lie in a range of each axis.
struct Box {
  Shape start;
  Shape shape;
};

inline Box all_of(const Shape& shape) {
  Box box{shape, shape};
  for (int axis = 0; axis < shape.ndim(); ++axis) box.start[axis] = 0;
  return box;
}

/// What a rank holds of a whole tensor.
inline Box shard_box(const Shape& whole, std::optional<int> axis, Index nranks, Index rank) {
  Box box = all_of(whole);
  if (!axis) return box;
  const Shard shard = shard_of(whole[*axis], nranks, rank);
  box.start[*axis] = shard.start;
  box.shape[*axis] = shard.size;
  return box;
}

/// The elements that are in both, if there are any.
inline std::optional<Box> overlap(const Box& a, const Box& b) {
  Box both = a;
  for (int axis = 0; axis < a.shape.ndim(); ++axis) {
    both.start[axis] = greater(a.start[axis], b.start[axis]);
    both.shape[axis] =
        lesser(a.start[axis] + a.shape[axis], b.start[axis] + b.shape[axis]) - both.start[axis];
    if (both.shape[axis] <= 0) return std::nullopt;
  }
  return both;
}

/// Calls visit(piece) for boxes of at most `most` elements, which follow each other in the
/// row-major order of `box` and together fill it.
template <std::invocable<const Box&> Visit>
void for_pieces(const Box& box, Index most, const Visit& visit) {
  const Layout packed = row_major(box.shape);
  if (packed.size == 0) return;
  if (packed.size <= most) return visit(box);
  int cut = 0;
  while (packed.strides[cut] > most) ++cut;
  const Index step = most / packed.strides[cut];
  Box piece = box;
  for (Index done = 0; done < packed.size; done += piece.shape[cut] * packed.strides[cut]) {
    for (int axis = 0; axis <= cut; ++axis) {
      const Index at = done / packed.strides[axis] % box.shape[axis];
      piece.start[axis] = box.start[axis] + at;
      piece.shape[axis] = axis < cut ? 1 : lesser(step, box.shape[axis] - at);
    }
    visit(piece);
  }
}

/// Elements in memory.
struct Region {
  std::byte* first = nullptr;
  Layout layout;
  Index element_bytes = 0;

  Index bytes() const { return layout.size * element_bytes; }

  /// As many elements, packed at `memory`.
  Region packed_at(std::byte* memory) const {
    return {memory, row_major(layout.shape), element_bytes};
  }

  /// Where `inner` lies, if this region is `outer`.
  Region part(const Box& inner, const Box& outer) const {
    Index offset = 0;
    for (int axis = 0; axis < inner.shape.ndim(); ++axis) {
      offset += (inner.start[axis] - outer.start[axis]) * layout.strides[axis];
    }
    return {first + offset * element_bytes, strided(inner.shape, layout.strides), element_bytes};
  }
};

inline Region region_of(const BorrowedTensor& tensor) {
  return {tensor.data, tensor.layout, tensor.type.bytes()};
}

/// Between regions of one shape on the host. The CPU's own copy is out of reach, as its kernels
/// need xsimd, which nvcc cannot compile.
inline void copy_region(const Region& from, const Region& to) {
  const Index size = from.element_bytes;
  const Index columns = last_extent(from.layout);
  const Index from_step = last_stride(from.layout) * size;
  const Index to_step = last_stride(to.layout) * size;
  for (Index row = 0, rows = row_count(from.layout.shape); row < rows; ++row) {
    const std::byte* const source = from.first + row_offset(from.layout, row) * size;
    std::byte* const target = to.first + row_offset(to.layout, row) * size;
    const auto copy_each = [&](std::size_t bytes) {  // a constant, so that memcpy is one move
      for (Index at = 0; at < columns; ++at) {
        std::memcpy(target + at * to_step, source + at * from_step, bytes);
      }
    };
    if (from_step == size && to_step == size) {
      std::memcpy(target, source, to_size(columns * size));
    } else {
      size == 4 ? copy_each(4) : size == 8 ? copy_each(8) : size == 2 ? copy_each(2) : copy_each(1);
    }
  }
}

/// Calls take(bytes, count) for pieces that make up the tensor in row-major order. `buffer` has
/// room for `piece_bytes`.
template <std::invocable<const std::byte*, Index> Take>
void stream_out(const BorrowedTensor& tensor, std::byte* buffer, const Take& take) {
  const Box all = all_of(tensor.layout.shape);
  for_pieces(all, piece_bytes / tensor.type.bytes(), [&](const Box& piece) {
    const Region region = region_of(tensor).part(piece, all);
    if (tensor.download) {
      tensor.download(region.first, region.layout, buffer);
    } else if (is_row_major(region.layout)) {
      return take(region.first, region.bytes());
    } else {
      copy_region(region, region.packed_at(buffer));
    }
    take(buffer, region.bytes());
  });
}

/// Writes to `tensor`, which holds the box `own` of a whole one, what it shares with the box
/// `stored`. read(offset, to, count) gives that box's packed bytes. `buffers` has room for twice
/// `piece_bytes`.
template <std::invocable<Index, std::byte*, Index> Read>
void stream_in(const BorrowedTensor& tensor, const Box& own, const Box& stored, std::byte* buffers,
               const Read& read) {
  Index offset = 0;
  for_pieces(stored, piece_bytes / tensor.type.bytes(), [&](const Box& piece) {
    const Region staged{buffers, row_major(piece.shape), tensor.type.bytes()};
    const Index at = std::exchange(offset, offset + staged.bytes());
    const std::optional<Box> shared = overlap(piece, own);
    if (!shared) return;
    const Region target = region_of(tensor).part(*shared, own);
    const bool is_bool = tensor.type.kind == ElementKind::boolean;
    if (!tensor.upload && !is_bool && shared->shape == piece.shape && is_row_major(target.layout)) {
      return read(at, target.first, target.bytes());
    }
    read(at, buffers, staged.bytes());
    if (is_bool) {  // a byte above 1 is no bool
      std::replace_if(
          buffers, buffers + staged.bytes(), [](std::byte value) { return value > std::byte{1}; },
          std::byte{1});
    }
    const Region source = staged.part(*shared, piece);
    if (!tensor.upload) return copy_region(source, target);
    const Region packed =
        is_row_major(source.layout) ? source : source.packed_at(buffers + piece_bytes);
    if (packed.first != source.first) copy_region(source, packed);
    tensor.upload(target.first, target.layout, packed.first);
  });
}

}  // namespace rankops::detail
