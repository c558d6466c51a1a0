// Tables of 8-bit and 4-bit rows on the CPU. Lookups decode them in registers.
#pragma once

#include "rankops/cpu/detail/tables/pool_bags.hpp"
#include "rankops/ops/quantized.hpp"

namespace rankops {

namespace detail {

template <int Bits>
Matrix<const Quantized<Bits>> quantized_matrix(const View<const std::uint8_t>& table) {
  return {reinterpret_cast<const Quantized<Bits>*>(table.data()), table.stride(0), table.stride(1)};
}

}  // namespace detail

/// Writes each row as codes, a scale and a bias, with the bytes that PyTorch gives it. A row that
/// is not finite, or whose scale or bias does not fit, is a `ValueError`, and nothing is written.
template <RealElement T = float>
void quantize_rows(Cpu& cpu, const QuantizeRowsArgs<T, Host>& args) {
  using namespace detail;
  check(args);
  Workspace work(cpu);
  const Index rows = args.table.shape()[0];
  const Index columns = args.table.shape()[1];
  const auto quantize = [&](Range range, Matrix<std::uint8_t> target) {
    UnfitRow unfit;
    run_kernel(QuantizeRows<Stored<T>>{range.begin, range.end, columns, args.bits,
                                       matrix_of(args.table), target, &unfit});
    return unfit;
  };
  const Cycles cost = 4 * cycles_to_move(rows, columns * bytes_of<T>);
  std::atomic<bool> refused = false;
  work.for_ranges(rows, cost, [&](Range range) {
    if (quantize(range, {}).row >= 0) refused.store(true, std::memory_order_relaxed);
  });
  if (refused) {
    const UnfitRow first = quantize({0, rows}, {});
    refuse_row(first.row, first.least, first.most, args.bits);
  }
  work.for_ranges(rows, cost, [&](Range range) { quantize(range, matrix_of(args.output)); });
}

/// The elements that quantised rows stand for.
/// It is a `ShapeError` unless `bits` is 8 or 4, and the table's rows have `quantized_row_bytes`
/// for the output's width.
template <RealElement T = float>
void dequantize_rows(Cpu& cpu, const DequantizeRowsArgs<T, Host>& args) {
  using namespace detail;
  check(args);
  Workspace work(cpu);
  with_bits(args.bits, [&]<int Bits>() {
    convert_rows(work, quantized_matrix<Bits>(args.table), nullptr, args.output.shape()[0],
                 {.rows = index_block}, args.output.shape()[1], matrix_of(args.output));
  });
}

/// The weighted sum or mean of each bag's rows, as `embedding_bag_forward` takes it of the elements
/// that they stand for. Without `offsets`, each id is a bag.
/// It throws what that call and `dequantize_rows` throw.
template <RealElement T = float>
void quantized_bag_forward(Cpu& cpu, const QuantizedBagForwardArgs<T, Host>& args) {
  using namespace detail;
  const BagRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const auto bags = resolve_bags<SumType<T>>(work, "quantized_bag_forward", args, rules);
  const StagedOutput<T, T> output(work, args.output, Need::even_rows);
  with_bits(args.bits, [&]<int Bits>() {
    pool_bags(work, RowsOfIds<Quantized<Bits>>{quantized_matrix<Bits>(args.table), bags.ids}, bags,
              args.output.shape().back(), matrix_of(output.view()));
  });
  output.commit();
}

}  // namespace rankops
