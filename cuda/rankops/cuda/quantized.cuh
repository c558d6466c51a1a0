// Pooled lookups from quantised tables on CUDA. The tables themselves are made on the CPU.
#pragma once

#include "rankops/cuda/detail/tables/pool.cuh"
#include "rankops/ops/quantized.hpp"

namespace rankops {

/// Queues the sum or mean of each bag's rows. The table must hold what `quantize_rows` wrote with
/// the same `bits`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a bad
/// id, offset or feature.
template <RealElement T = float>
void quantized_bag_forward(Cuda& gpu, const QuantizedBagForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::BagRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "quantized_bag_forward");
  const Bags bags = checked_bags(call, args, rules);
  detail::with_bits(args.bits, [&]<int Bits>() {
    pool_bags(call, bags, QuantizedTable<Bits, SumType<T>>{rows_of(args.table)},
              strand_of(args.weights), rows_of(args.output));
  });
}

}  // namespace rankops
