#include "rows.hpp"

namespace rankops::bench {
namespace {

enum class Way : std::uint8_t { forward, add_to, sparse };

void run(Cpu& cpu, TableProblem& p, Way way, const Index* id_values, Index vocab_size) {
  const View<float> table = view(p.table, {p.vocab_size, p.width});
  const View<float> output = view(p.output, {p.count, p.width});
  const IndexView<> ids(id_values, {p.count});
  if (way == Way::forward) {
    c_embedding_forward(cpu, {table, ids, output, 0, vocab_size});
  } else if (way == Way::add_to) {
    c_embedding_backward(cpu, {ids, output, add_to(table), 0, vocab_size});
  } else {
    c_embedding_backward_sparse(
        cpu, {ids, output, view(p.rows, {p.count}), view(p.grad_rows, output.shape()), p.vocab_size,
              0, vocab_size});
  }
}

std::string row_name(const std::string& group, Way way, const TableSize& size) {
  const char* const names[] = {"forward", "add_to", "sparse"};
  return group + "/c_embedding " + names[static_cast<int>(way)] + "/" + label(size);
}

void add(const std::string& group, Way way, const TableSize& size) {
  add_row(row_name(group, way, size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    Cpu alone;
    TableProblem p{size};
    const Buffer<Index> equal_ids(p.count, p.ids.front());
    // The sparse gradient reads no table, so it gains nothing from meeting the same ids again.
    const auto ids = [&] { return way == Way::sparse ? p.ids.data() : p.next_ids(); };
    std::vector rivals{memcpy_limit(std::ssize(p.output) * 4, threads)};
    std::vector<Output> outputs;
    if (way == Way::forward) {
      rivals.push_back(pytorch::lookup(p));
      rivals.push_back({"without checks", [&] { run(cpu, p, way, ids(), dynamic); }});
      outputs = {p.turn, p.output};
    } else if (way == Way::add_to) {
      rivals.push_back(pytorch::add_to_table(p));
      rivals.push_back({"one thread", [&] { run(alone, p, way, ids(), p.vocab_size); }});
      outputs = {p.turn, p.table};
    } else {
      rivals.push_back(pytorch::sparse_gradient(p));
      outputs = {p.rows, p.grad_rows};
    }
    if (p.spread == Spread::uniform) {
      rivals.push_back({.name = "with equal ids",
                        .run = [&] { run(cpu, p, way, equal_ids.data(), p.vocab_size); },
                        .compared = false});
    }
    race(state, [&] { run(cpu, p, way, ids(), p.vocab_size); }, rivals, outputs);
  });
}

void add_scaling(Way way, const TableSize& size) {
  add_row(row_name("scale", way, size), [=](benchmark::State& state, int threads) {
    race_tenfold(state, threads, [&](Cpu& cpu, Index factor) -> Call {
      TableSize scaled = size;
      scaled.count *= factor;
      return [&cpu, way, p = TableProblem{scaled}]() mutable {
        run(cpu, p, way, p.next_ids(), p.vocab_size);
      };
    });
  });
}

}  // namespace

void add_c_embedding_rows() {
  for (const Way way : {Way::forward, Way::add_to, Way::sparse}) {
    for_tables([&](const std::string& group, const TableSize& size) { add(group, way, size); });
    add_scaling(way, main_tables[1]);
    add_scaling(way, {100, 8, 4, Spread::uniform});
  }
}

}  // namespace rankops::bench
