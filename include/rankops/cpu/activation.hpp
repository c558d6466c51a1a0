// An activation with a gate and a residual, on the CPU.
#pragma once

#include "rankops/cpu/detail/tensors/bands.hpp"
#include "rankops/ops/gated_activation.hpp"

namespace rankops {

/// output = activation(input) · gate + residual, element by element and rounded once. `output` may
/// be exactly `input` or `residual`, and must not overlap the others.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and has then written nothing.
template <RealElement T = float>
void activation_forward(Cpu& cpu, const ActivationForwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  if (args.input.size() == 0) return;
  Workspace work(cpu);
  const Bands bands =
      Bands::of_elements(args.input.shape(), {&layout_of(args.input), &layout_of(args.gate),
                                              &layout_of(args.residual), &layout_of(args.output)});
  const int workers = work.workers_for(cycles_to_move(1, args.input.size() * bytes_of<Real>));
  const BandReader<Stored<T>> input(work, bands, workers, args.input);
  const BandReader<Stored<T>> gate(work, bands, workers, args.gate, 1);
  const BandReader<Stored<T>> residual(work, bands, workers, args.residual, -Real{0});
  const BandWriter<Stored<T>> output(work, bands, workers, Grad<T>(args.output));
  work.for_each(bands.count(), workers, [&](Index at, int worker) {
    const Band band = bands[at];
    run_kernel(GateRows<Real>{.rows = band.rows.size(),
                              .columns = band.columns.size(),
                              .activation = args.activation,
                              .input = input.read(band, worker),
                              .gate = gate.read(band, worker),
                              .residual = residual.read(band, worker),
                              .output = output.target(band, worker)});
    output.commit(band, worker);
  });
}

/// grad_input = grad_output · gate · activation′(input); grad_gate = grad_output ·
/// activation(input). Gradients must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and has then written nothing.
template <RealElement T = float>
void activation_backward(Cpu& cpu, const ActivationBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  if (args.grad_input.view().size() == 0 && args.grad_gate.view().size() == 0) return;
  Workspace work(cpu);
  const Bands bands = Bands::of_elements(
      args.input.shape(),
      {&layout_of(args.input), &layout_of(args.gate), &layout_of(args.grad_output),
       &layout_of(args.grad_input.view()), &layout_of(args.grad_gate.view())});
  const int workers = work.workers_for(cycles_to_move(2, args.input.size() * bytes_of<Real>));
  const BandReader<Stored<T>> input(work, bands, workers, args.input);
  const BandReader<Stored<T>> gate(work, bands, workers, args.gate, 1);
  const BandReader<Stored<T>> grad_output(work, bands, workers, args.grad_output);
  const BandWriter<Stored<T>> grad_input(work, bands, workers, args.grad_input);
  const BandWriter<Stored<T>> grad_gate(work, bands, workers, args.grad_gate);
  work.for_each(bands.count(), workers, [&](Index at, int worker) {
    const Band band = bands[at];
    run_kernel(GateGradients<Real>{.rows = band.rows.size(),
                                   .columns = band.columns.size(),
                                   .activation = args.activation,
                                   .input = input.read(band, worker),
                                   .gate = gate.read(band, worker),
                                   .grad_output = grad_output.read(band, worker),
                                   .grad_input = grad_input.target(band, worker),
                                   .grad_gate = grad_gate.target(band, worker)});
    grad_input.commit(band, worker);
    grad_gate.commit(band, worker);
  });
}

}  // namespace rankops
