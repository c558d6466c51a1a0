// The one strided copy. Lookups, unzip, fills and the collectives' packing differ only in a route.
#pragma once

#include <concepts>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

/// A negative row in `from` gives zeros, and one in `to` moves nothing.
struct Move {
  Cell from;
  Cell to;
};

/// Says what to move for each cell of a matrix. A route that `keeps_columns` only chooses rows, so
/// its cells may be whole vectors.
template <class R>
concept Route = std::is_trivially_copyable_v<R> && requires {
  { R::keeps_columns } -> std::convertible_to<bool>;
  &R::operator();
};

struct Straight {
  static constexpr bool keeps_columns = true;
  __device__ Move operator()(Cell cell) const { return {cell, cell}; }
};

struct Zeros {
  static constexpr bool keeps_columns = true;
  __device__ Move operator()(Cell cell) const { return {{-1, 0}, cell}; }
};

/// The two ways to write. Only the second needs an element type that can be added.
struct Overwrite {
  static constexpr bool adds = false;
};
struct AddIf {
  bool adds;
};

/// How many cells a route is asked about.
struct Extents {
  Index rows;
  Index width;
};

/// Independent loads that a thread starts before it uses the first.
inline constexpr int loads_in_flight = 4;

template <class Unit, Route R, bool Adds>
__global__ void __launch_bounds__(block_threads)
    move_cells(Rows<const Unit> from, Rows<Unit> to, R route, Extents extents) {
  ThreadCells cells(extents.rows, extents.width);
  while (cells != LoopEnd()) {
    Unit values[loads_in_flight] = {};
    Unit* targets[loads_in_flight] = {};
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k, ++cells) {
      if (!(cells != LoopEnd())) continue;
      const Move move = route(*cells);
      if (move.to.row < 0) continue;
      targets[k] = &to[move.to];
      if (move.from.row >= 0) values[k] = from[move.from];
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      if (targets[k] == nullptr) continue;
      if constexpr (Adds) {
        deliver(*targets[k], widen(values[k]), true);
      } else {
        *targets[k] = values[k];
      }
    }
  }
}

/// Moves in the first of the Units that fits. The last is as large as T, so it always does.
template <bool Adds, class Unit, class... Smaller, class T, Route R>
void move_in_units(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
                   Extents extents) {
  const auto launch = [&]<class Chosen>(std::type_identity<Chosen>) {
    extents.width /= bytes_of<Chosen> / bytes_of<T>;
    call.launch(move_cells<Chosen, R, Adds>,
                threads_for(ceil_div(extents.rows * extents.width, loads_in_flight)),
                from.template as<Chosen>(), to.template as<Chosen>(), route, extents);
  };
  if constexpr (sizeof...(Smaller) == 0) {
    launch(std::type_identity<Unit>());
  } else {
    if constexpr (R::keeps_columns && sizeof(Unit) > sizeof(T) && sizeof(Unit) % sizeof(T) == 0) {
      if (from.template is_made_of<Unit>() && to.template is_made_of<Unit>()) {
        launch(std::type_identity<Unit>());
        return;
      }
    }
    move_in_units<Adds, Smaller...>(call, from, to, route, extents);
  }
}

template <class T, Route R>
void move_rows(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
               Extents extents, Overwrite /*how*/ = {}) {
  move_in_units<false, Word<16>, Word<8>, Word<4>, Word<sizeof(T), alignof(T)>>(call, from, to,
                                                                                route, extents);
}

template <SummableElement T, Route R>
void move_rows(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
               Extents extents, AddIf how) {
  if (how.adds) {
    move_in_units<true, Pack<T, vector_lanes<T>>, Pack<T, 1>>(call, from, to, route, extents);
  } else {
    move_rows(call, from, to, route, extents);
  }
}

/// Between two matrices of one shape.
template <class T, class How = Overwrite>
void copy_rows(Call& call, Rows<const T> from, Rows<T> to, How how = {}) {
  if (from.is_packed() && to.is_packed()) {
    from = from.flattened();
    to = to.flattened();
  }
  move_rows(call, from, to, Straight(), {to.count, to.width}, how);
}

template <class T>
void fill_zeros(Call& call, Rows<T> to) {
  if (to.is_packed()) to = to.flattened();
  move_rows(call, to.read_only(), to, Zeros(), {to.count, to.width});
}

template <class T>
Rows<T> scratch_rows(Call& call, Index count, Index width) {
  return packed_rows(call.scratch<T>(count, width), count, width);
}

/// `rows` if they are packed, and else a packed copy.
template <class T>
Rows<const T> packed_input(Call& call, const Rows<const T>& rows) {
  if (rows.is_packed()) return rows;
  const Rows<T> copy = scratch_rows<T>(call, rows.count, rows.width);
  copy_rows(call, rows, copy);
  return copy.read_only();
}

/// Has `write` fill `rows` if they are packed, and else a packed stand-in that is then copied.
template <class T, std::invocable<const Rows<T>&> Write>
void write_packed(Call& call, const Rows<T>& rows, const Write& write) {
  const Rows<T> packed = rows.is_packed() ? rows : scratch_rows<T>(call, rows.count, rows.width);
  write(packed);
  if (!rows.is_packed()) copy_rows(call, packed.read_only(), rows);
}

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
