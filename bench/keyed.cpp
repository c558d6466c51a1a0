#include "keyed_step.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

/// The same step on a plain table, which starts with the keyed table's rows.
class FusedStep {
 public:
  FusedStep(Cpu& cpu, const TableSize& size, Batches& batches)
      : cpu_(cpu), size_(size), batches_(batches) {
    for (Index id = 0; id < size.vocab_size; ++id) {
      const detail::FirstWeights first({}, key_of(id));
      for (Index column = 0; column < size.width; ++column) {
        table_[id * size.width + column] = static_cast<float>(first(column));
      }
    }
  }

  void run() {
    Batches& b = batches_;
    const View<float> table = view(table_, {size_.vocab_size, size_.width});
    const IndexView<> ids = b.batch(b.ids, turn_++);
    embedding_bag_forward(cpu_, {.table = table,
                                 .ids = ids,
                                 .offsets = b.offsets_view(),
                                 .output = b.bags_view(b.output),
                                 .vocab_size = size_.vocab_size});
    embedding_bag_update(cpu_,
                         {.table = table,
                          .state = view(state_, {size_.vocab_size}),
                          .ids = ids,
                          .offsets = b.offsets_view(),
                          .grad_output = b.bags_view(b.grad_output),
                          .vocab_size = size_.vocab_size},
                         keyed_optimizer);
  }

 private:
  Cpu& cpu_;
  TableSize size_;
  Batches& batches_;
  Buffer<float> table_ = Buffer<float>(size_.vocab_size * size_.width);
  Buffer<float> state_ = Buffer<float>(size_.vocab_size);
  Index turn_ = 0;
};

void add_step(const std::string& group, const TableSize& size) {
  add_row(group + "/keyed step/" + label(size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    Batches batches(size);
    KeyedStep keyed(cpu, size, batches);
    FusedStep fused(cpu, size, batches);
    keyed.run(Form::bags, cpu);  // so that the comparison sees rows that were stepped
    fused.run();
    Cpu single;
    std::vector<Contender> rivals{
        {"plain table", [&] { fused.run(); }},
        {.name = "pull_rows", .run = [&] { keyed.run(Form::rows, cpu); }, .compared = false}};
    if (threads > 1) {
      rivals.push_back(
          {.name = "one thread", .run = [&] { keyed.run(Form::bags, single); }, .compared = false});
    }
    race(state, [&] { keyed.run(Form::bags, cpu); }, rivals, {batches.output});
  });
}

/// A row's number is not public, so this reaches into `detail`.
void add_find(const std::string& group, Index known, const std::string& kind,
              std::uint64_t (*key_at)(Index)) {
  constexpr Index width = 16;
  const auto row = [=](benchmark::State& state) {
    Cpu cpu;
    Keyed table({.width = width});
    fill(cpu, table, known, key_at);
    FindProblem p(known, key_at);
    const auto ours = [&, turn = Index{0}]() mutable {
      detail::Workspace work(cpu);
      detail::KeyedAccess::borrow(table)->find(work, p.batch(turn++), FindProblem::sought,
                                               p.rows.data());
    };
    race(state, ours, {boost_find(p)}, {p.rows});
    state.counters["bytes a key"] = static_cast<double>(table.bytes()) / known - (width + 1) * 4;
  };
  add_one_row(
      group + "/keyed find/" + label({known, FindProblem::sought}) + " " + kind + "/threads:1",
      row);
}

}  // namespace

void add_keyed_rows() {
  add_keyed_life_rows();
  for (const TableSize& size : main_tables) add_step("main", size);
  for (const Index rows : {2'000'000, 20'000'000}) {
    add_step("scale", {rows, 16, 200'000, Spread::zipf});
  }
  add_step("scale", {2'000'000, 16, 20'000, Spread::zipf});
  add_step("sweep", {2'000'000, 16, 100'000, Spread::uniform});
  add_find("main", 20'000'000, "random", key_of);
  add_find("scale", 2'000'000, "random", key_of);
  add_find("sweep", 20'000'000, "counting", [](Index id) -> std::uint64_t { return id; });
  add_find("sweep", 20'000'000, "high bits", [](Index id) -> std::uint64_t { return id << 38; });
}

}  // namespace rankops::bench
