// The one strided copy. Lookups, unzip, fills and the collectives' packing differ only in a route.
#pragma once

#include <concepts>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu {

/// A negative row in `from` gives zeros, and one in `to` moves nothing.
struct Move {
  Cell from;
  Cell to;
};

/// Says what to move for each cell of a matrix. A route that `keeps_columns` only chooses rows, so
/// its cells may be whole vectors.
template <class R>
concept Route = std::is_trivially_copyable_v<R> && requires(const R& route) {
  { R::keeps_columns } -> std::convertible_to<bool>;
  { route.fits(Plain<1>()) } -> std::same_as<bool>;
};

struct Straight {
  static constexpr bool keeps_columns = true;
  bool fits(Form auto /*form*/) const { return true; }
  __device__ Move operator()(Cell cell, Form auto /*form*/) const { return {cell, cell}; }
};

struct Zeros {
  static constexpr bool keeps_columns = true;
  bool fits(Form auto /*form*/) const { return true; }
  __device__ Move operator()(Cell cell, Form auto /*form*/) const { return {{-1, 0}, cell}; }
};

/// The two ways to write. Only the second needs an element type that can be added.
struct Overwrite {
  static constexpr bool adds = false;
};
struct AddIf {
  bool adds;
};

template <class From, class To, Form F, Route R, bool Adds>
__global__ void __launch_bounds__(block_threads)
    move_cells(From from, To to, R route, Extents extents) {
  using Unit = std::remove_cvref_t<decltype(*from.data)>;
  using Target = std::remove_cvref_t<decltype(*to.data)>;
  ThreadCells cells(extents.rows, extents.width);
  while (cells != LoopEnd()) {
    Move moves[loads_in_flight];
    Unit values[loads_in_flight] = {};
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k, ++cells) {
      moves[k] = cells != LoopEnd() ? route(*cells, F()) : Move{{-1, 0}, {-1, 0}};
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      if (moves[k].to.row >= 0 && moves[k].from.row >= 0) values[k] = from[moves[k].from];
    }
#pragma unroll
    for (int k = 0; k < loads_in_flight; ++k) {
      if (moves[k].to.row < 0) continue;
      if constexpr (Adds || !std::same_as<Unit, Target>) {
        deliver(to[moves[k].to], widen(values[k]), Adds);
      } else {
        to[moves[k].to] = values[k];
      }
    }
  }
}

/// A unit of `from` and `to` holds `lanes` elements.
template <bool Adds, Form F, class From, class To, Route R>
void launch_move(Call& call, const From& from, const To& to, const R& route, Extents extents,
                 Index lanes) {
  extents.width /= lanes;
  call.launch(move_cells<From, To, F, R, Adds>,
              threads_for(ceil_div(extents.rows * extents.width, loads_in_flight)), from, to, route,
              extents);
}

/// Moves in the first of the Units that fits. The last is as large as T, so it always does.
template <class Unit, class... Smaller, class T, Route R>
void move_in_units(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
                   Extents extents) {
  constexpr int lanes = static_cast<int>(sizeof(Unit) / sizeof(T));
  constexpr bool is_last = sizeof...(Smaller) == 0;
  if constexpr (is_last || (R::keeps_columns && lanes > 1 && sizeof(Unit) % sizeof(T) == 0)) {
    if constexpr (R::keeps_columns) {
      if (from.template is_plain_in<Unit>() && to.template is_plain_in<Unit>() &&
          route.fits(Plain<1>())) {
        launch_move<false, Plain<1>>(call, from.template plainly_as<Unit>(),
                                     to.template plainly_as<Unit>(), route, extents, lanes);
        return;
      }
    }
    if constexpr (is_last || sizeof(Unit) == vector_bytes) {
      if (is_last || (from.template is_made_of<Unit>() && to.template is_made_of<Unit>())) {
        launch_move<false, AnyLayout>(call, from.template as<Unit>(), to.template as<Unit>(), route,
                                      extents, lanes);
        return;
      }
    }
  }
  if constexpr (!is_last) move_in_units<Smaller...>(call, from, to, route, extents);
}

/// Moves by arithmetic: it adds, or widens T to U. N elements go at once if all is plain.
template <bool Adds, int N, class T, class U, Route R>
void move_values(Call& call, const Rows<const T>& from, const Rows<U>& to, const R& route,
                 Extents extents) {
  const auto move = [&]<Form F>(F form) {
    launch_move<Adds, F>(call, from.in(form), to.in(form), route, extents, F::lanes);
  };
  if constexpr (R::keeps_columns) {
    with_best_form<N>(move, from, to, route);
  } else {
    move(AnyLayout());
  }
}

template <class T, Route R>
void move_rows(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
               Extents extents, Overwrite /*how*/ = {}) {
  move_in_units<Word<16>, Word<8>, Word<4>, Word<sizeof(T), alignof(T)>>(call, from, to, route,
                                                                         extents);
}

template <HalfElement T, Route R>
void move_rows(Call& call, const Rows<const T>& from, const Rows<float>& to, const R& route,
               Extents extents) {
  move_values<false, vector_lanes<float>>(call, from, to, route, extents);
}

template <SummableElement T, Route R>
void move_rows(Call& call, const Rows<const T>& from, const Rows<T>& to, const R& route,
               Extents extents, AddIf how) {
  if (how.adds) {
    move_values<true, vector_lanes<T>>(call, from, to, route, extents);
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

}  // namespace rankops::detail::on_gpu
