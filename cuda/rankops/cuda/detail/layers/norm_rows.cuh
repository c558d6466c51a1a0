// The kernels of layer_norm. A row that fits in its squad's registers is read once.
#pragma once

#include "rankops/cuda/detail/layers/squad.cuh"
#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/optional.cuh"
#include "rankops/ops/layer_norm.hpp"

namespace rankops::detail::on_gpu {

/// The rows x = input + residual, and their weight.
template <class T>
struct NormedRows {
  Index count;
  NormSettings<SumType<T>> settings;
  InputOr<T> input;
  InputOr<T> residual;
  InputOr<T> weight;

  bool fits(Form auto form) const {
    return input.fits(form) && residual.fits(form) && weight.fits(form);
  }
};

template <class T, class Args>
NormedRows<T> normed_rows(const Args& args) {
  const auto settings = NormSettings<SumType<T>>::of(args);
  const Index width = settings.width;
  return {args.input.size() / greater(width, 1), settings, input_or(args.input, width),
          input_or(args.residual, width, -0.0F), input_or(args.weight, width, 1)};
}

/// The k-th of the packs that a thread holds, and where it lies in x and in the weight.
struct HeldPack {
  int k;
  Cell at;

  __device__ Cell in_weight() const { return {0, at.column}; }
};

/// A thread's share of one row of x, and of grad_output if that is given. It is empty past the
/// last row.
template <class T, Form F>
class HeldRow {
 public:
  using Real = SumType<T>;
  using Norm = RowNorm<OneLane<Real>>;

  __device__ HeldRow(const Squad& squad, const NormedRows<T>& rows, Index row,
                     const InputOr<T>* grad_output = nullptr)
      : squad_(squad), rows_(rows), grad_output_(grad_output), row_(row) {}

  /// Calls use(pack) for each pack of each strip, and then end(strip). It loads what is not held.
  template <class Use, class End>
  __device__ void for_each(const Use& use, const End& end) {
#pragma unroll 1
    for (Index strip = 0; strip < squad_.packs(); strip += squad_.strip_packs()) {
      if (!is_held_) load(strip);
      is_held_ = !squad_.has_strips();
      in_strip(strip, use);
      end(strip);
    }
  }

  template <class Use>
  __device__ void for_each(const Use& use) {
    for_each(use, [](Index /*strip*/) {});
  }

  /// A hint that the row comes soon. The backward pass runs too few warps to hide the wait for it.
  __device__ void expect() const {
    in_strip(0, [&](HeldPack pack) {
      rows_.input.expect(pack.at, F());
      rows_.residual.expect(pack.at, F());
      grad_output_->expect(pack.at, F());
    });
  }

  /// All threads of the block must call it.
  __device__ Norm measure() {
    Pack<Real, 1> sum{};
    for_each([&](HeldPack pack) {
      for (int lane = 0; lane < F::lanes; ++lane) sum[0] += x[pack.k][lane];
    });
    const Real centre = squad_.sum(sum)[0] * rows_.settings.share_of_mean;
    Pack<Real, 2> moments{};
    for_each([&](HeldPack pack) {
      for (int lane = 0; lane < F::lanes; ++lane) {
        const Real distance = x[pack.k][lane] - centre;
        moments += {{distance, distance * distance}};
      }
    });
    moments = squad_.sum(moments);
    return Norm::of(rows_.settings, centre, moments[0], moments[1]);
  }

  Pack<Real, F::lanes> x[held_packs] = {};
  Loaded<T, F::lanes> grads[held_packs] = {};

 private:
  template <class Use>
  __device__ void in_strip(Index strip, const Use& use) const {
    const auto packs = static_cast<int>(
        row_ < rows_.count ? lesser(squad_.packs() - strip, squad_.strip_packs()) : 0);
#pragma unroll
    for (int k = 0; k < held_packs; ++k) {
      if (squad_.place(k) < packs) use(HeldPack{k, {row_, strip + squad_.place(k)}});
    }
  }

  __device__ void load(Index strip) {
    Loaded<T, F::lanes> inputs[held_packs] = {};
    Loaded<T, F::lanes> residuals[held_packs] = {};
    in_strip(strip, [&](HeldPack pack) {
      inputs[pack.k] = rows_.input.load(pack.at, F());
      residuals[pack.k] = rows_.residual.load(pack.at, F());
      if (grad_output_ != nullptr) grads[pack.k] = grad_output_->load(pack.at, F());
    });
#pragma unroll
    for (int k = 0; k < held_packs; ++k) {
      x[k] = widen(inputs[k]);
      x[k] += widen(residuals[k]);
    }
  }

  const Squad& squad_;
  const NormedRows<T>& rows_;
  const InputOr<T>* grad_output_;
  Index row_;
  bool is_held_ = false;
};

template <class T, Form F>
__global__ void __launch_bounds__(block_threads)
    normalise_rows(Squad squad, NormedRows<T> rows, InputOr<T> bias, OptionalOutput<T> output,
                   OptionalOutput<T> sum) {
  for (const Index pass : block_items(squad.passes(rows.count))) {
    HeldRow<T, F> row(squad, rows, squad.row_in(pass));
    const auto norm = row.measure();
    row.for_each([&](HeldPack pack) {
      const auto weights = widen(rows.weight.load(pack.in_weight(), F()));
      auto results = widen(bias.load(pack.in_weight(), F()));
      for (int lane = 0; lane < F::lanes; ++lane) {
        results[lane] += norm(row.x[pack.k][lane]) * weights[lane];
      }
      sum.write(pack.at, row.x[pack.k], F());
      output.write(pack.at, results, F());
    });
  }
}

/// The gradients of one column's weight and bias.
template <class Real>
using ColumnSums = Pack<Real, 2>;

/// The rows in `count` pieces, each of which leaves a row of `sums`, unless that is null.
template <class Real>
struct NormPieces {
  Index width = 0;
  Index count = 0;
  Index passes = 1;  // in a piece
  ColumnSums<Real>* sums = nullptr;
};

/// The sums of the columns that a thread holds.
template <class Real, Form F>
struct HeldColumnSums {
  static constexpr Index shared_bytes =
      Index{block_threads} * held_packs * F::lanes * bytes_of<ColumnSums<Real>>;

  ColumnSums<Real> sums[held_packs][std::size_t{F::lanes}] = {};

  /// Adds up all squads' sums, and moves the first `columns` to `target`. All threads must call it.
  __device__ void move_to(const Squad& squad, ColumnSums<Real>* target, Index columns, bool adds) {
    auto* const shared = shared_memory<ColumnSums<Real>>();
    const int pitch = squad.strip_packs() * F::lanes;
    __syncthreads();  // the old contents have been read
#pragma unroll
    for (int k = 0; k < held_packs; ++k) {
      for (int lane = 0; lane < F::lanes; ++lane) {
        shared[squad.number() * pitch + squad.place(k) * F::lanes + lane] = sums[k][lane];
        sums[k][lane] = {};
      }
    }
    __syncthreads();  // each squad has left its sums
    for (const Index column : Strided{threadIdx.x, block_threads, lesser(columns, pitch)}) {
      ColumnSums<Real> sum{};
      for (int at = 0; at < squad.in_a_block(); ++at) sum += shared[at * pitch + column];
      deliver(target[column], sum, adds);
    }
  }
};

template <class T, Form F, class Real = SumType<T>>
__global__ void __launch_bounds__(block_threads)
    differentiate_rows(Squad squad, NormedRows<T> rows, InputOr<T> grad_output,
                       OptionalOutput<T> grad_input, NormPieces<Real> pieces) {
  for (const Index piece : block_items(pieces.count)) {
    const Index first = piece * pieces.passes;
    const Index end = lesser(first + pieces.passes, squad.passes(rows.count));
    HeldColumnSums<Real, F> columns;
    for (Index pass = first; pass < end; ++pass) {
      HeldRow<T, F> row(squad, rows, squad.row_in(pass), &grad_output);
      const auto norm = row.measure();
      if (F::is_plain && pass + 1 < end)
        HeldRow<T, F>(squad, rows, squad.row_in(pass + 1), &grad_output).expect();
      Pack<Real, 2> sums{};
      row.for_each([&](HeldPack pack) {
        const auto weights = widen(rows.weight.load(pack.in_weight(), F()));
        const auto grads = widen(row.grads[pack.k]);
        for (int lane = 0; lane < F::lanes; ++lane) {
          const Real g = grads[lane] * weights[lane];
          sums += {{g, g * norm(row.x[pack.k][lane])}};
        }
      });
      sums = squad.sum(sums);
      const auto gradient =
          RowNormGradient<OneLane<Real>>::of(rows.settings, norm.scale, sums[0], sums[1]);
      const auto differentiate = [&](HeldPack pack) {
        const auto weights = widen(rows.weight.load(pack.in_weight(), F()));
        auto grads = widen(row.grads[pack.k]);
        for (int lane = 0; lane < F::lanes; ++lane) {
          const Real normed = norm(row.x[pack.k][lane]);
          columns.sums[pack.k][lane] += {{grads[lane] * normed, grads[lane]}};
          grads[lane] = gradient(grads[lane], weights[lane], normed);
        }
        grad_input.write(pack.at, grads, F());
      };
      // The sums stay in registers until the piece ends, or the next strip needs their place.
      row.for_each(differentiate, [&](Index strip) {
        if (pieces.sums == nullptr || !(squad.has_strips() || pass + 1 == end)) return;
        const Index column = strip * F::lanes;
        columns.move_to(squad, pieces.sums + piece * pieces.width + column, pieces.width - column,
                        squad.has_strips() && pass > first);
      });
    }
  }
}

template <class T>
__global__ void add_norm_pieces(Team team, NormPieces<SumType<T>> pieces,
                                OptionalOutput<T> grad_weight, OptionalOutput<T> grad_bias) {
  for (const Index column : team.rows(pieces.width)) {
    ColumnSums<SumType<T>> sums{};
#pragma unroll 8
    for (const Index piece : team.columns(pieces.count)) {
      sums += ColumnSums<SumType<T>>(pieces.sums[piece * pieces.width + column]);
    }
    sums = {{team.sum(sums[0]), team.sum(sums[1])}};
    if (!team.leads()) continue;
    grad_weight.write({0, column}, {{sums[0]}}, AnyLayout());
    grad_bias.write({0, column}, {{sums[1]}}, AnyLayout());
  }
}

}  // namespace rankops::detail::on_gpu
