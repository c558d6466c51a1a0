// What the place of a tensor in memory costs: rankops against itself, on copies of the same data.
#include <memory>

#include "rankops/cpu/detail/runtime/pages.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

enum class Place : std::uint8_t { on_a_line, off_a_line, on_huge_pages };

/// Off a line is 16 bytes past one, which is where glibc puts a large `std::vector`.
std::shared_ptr<float> copy_to(Place place, const Buffer<float>& values) {
  std::shared_ptr<float> copy;
  if (place == Place::on_huge_pages) {
    const auto pages = std::make_shared<detail::Pages>(std::ssize(values) * 4);
    copy = {pages, pages->data<float>()};
  } else {
    const auto buffer = std::make_shared<Buffer<float>>(values.size() + 4);
    copy = {buffer, buffer->data() + (place == Place::off_a_line ? 4 : 0)};
  }
  std::ranges::copy(values, copy.get());
  return copy;
}

void race_places(benchmark::State& state, const std::function<Call(Place)>& job) {
  race(state, job(Place::on_a_line),
       {{.name = "off a cache line", .run = job(Place::off_a_line), .compared = false},
        {.name = "on huge pages", .run = job(Place::on_huge_pages), .compared = false}},
       {});
}

void add_bags(const TableSize& size) {
  add_one_row("sweep/memory bags/" + label(size) + "/threads:1", [=](benchmark::State& state) {
    Cpu cpu;
    TableProblem p{size};
    race_places(state, [&](Place place) -> Call {
      return [&, table = copy_to(place, p.table)] {
        embedding_bag_forward(cpu, {.table = {table.get(), {p.vocab_size, p.width}},
                                    .ids = {p.next_ids(), {p.count}},
                                    .offsets = p.offsets,
                                    .output = view(p.pooled, {p.bags, p.width}),
                                    .vocab_size = p.vocab_size});
      };
    });
  });
}

void add_product(Index slots, Index rows, Index inputs, Index outputs) {
  const std::string name = "sweep/memory batch_fc/" + label({slots, rows, inputs, outputs});
  add_one_row(name + "/threads:1", [=](benchmark::State& state) {
    Cpu cpu;
    const FcProblem<float> p{slots, rows, inputs, outputs};
    race_places(state, [&](Place place) -> Call {
      return [&, input = copy_to(place, p.input), weight = copy_to(place, p.weight),
              output = copy_to(place, p.output)] {
        batch_fc_forward(cpu, {.input = {input.get(), {slots, rows, inputs}},
                               .weight = {weight.get(), {slots, inputs, outputs}},
                               .output = {output.get(), {slots, rows, outputs}}});
      };
    });
  });
}

}  // namespace

void add_memory_rows() {
  for (const TableSize& size : main_tables) add_bags(size);
  add_product(300, 512, 9, 16);
  add_product(26, 2048, 64, 64);
  add_product(64, 16, 32, 32);
  add_product(26, 1, 256, 256);
}

}  // namespace rankops::bench
