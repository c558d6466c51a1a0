#include "rows.hpp"

namespace rankops::bench {
namespace {

std::string row_name(const std::string& group, const std::string& job, int bits) {
  return group + "/quantized " + std::to_string(bits) + "-bit " + job + "/";
}

void add_bags(const std::string& group, TableSize size, int bits) {
  if (bits == 4) size.width += size.width % 2;
  add_row(row_name(group, "bags", bits) + label(size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    TableProblem p{size};
    const Buffer<std::uint8_t> table = quantized_table(p, bits);
    const auto ours = [&] {
      quantized_bag_forward(cpu,
                            {.table = {table, {p.vocab_size, quantized_row_bytes(p.width, bits)}},
                             .ids = {p.next_ids(), {p.count}},
                             .offsets = p.offsets,
                             .output = view(p.pooled, {p.bags, p.width}),
                             .bits = bits,
                             .vocab_size = p.vocab_size});
    };
    race(state, ours, {pytorch::quantized_bag(p, table, bits)}, {p.turn, p.pooled});
  });
}

/// The comparison shows that the bytes are PyTorch's.
void add_packing(Index rows, Index width, int bits) {
  const std::string name = row_name("sweep", "packing", bits) + label({rows, width});
  add_row(name, [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    const Buffer<float> table = random_values<float>(rows * width);
    const Index row_bytes = quantized_row_bytes(width, bits);
    Buffer<std::uint8_t> bytes(rows * row_bytes);
    const auto ours = [&] {
      quantize_rows(cpu, {{table, {rows, width}}, view(bytes, {rows, row_bytes}), bits});
    };
    race(state, ours, {pytorch::packing(table, width, bytes, bits)}, {bytes});
  });
}

}  // namespace

void add_quantized_rows() {
  for (const int bits : {8, 4}) {
    for_tables([&](const std::string& group, const TableSize& size) {
      if (size.width > 1) add_bags(group, size, bits);
    });
    for (const Index width : {10, 64}) add_packing(100'000, width, bits);
  }
}

}  // namespace rankops::bench
