// Keyed tables across ranks: on threads, on a communicator of three members, and on MPI.
#include <numeric>

#include "support/keyed_soak.hpp"

namespace rankops::test::keyed_ranks_tests {
namespace {

using Table = KeyedTable<Adagrad>;

TEST_CASE("a keyed table on any number of ranks follows one plain map", "[keyed][threads]") {
  on_ranks({1, 2, 3, 4, 5}, []<class C>(Backend& /*backend*/, C& comm) {
    Cpu cpu({.check_ranks = false});
    for (Index seed = 0; seed < 6; ++seed) {
      Random random(seed);
      const KeyedTableOptions options = any_keyed_options(random);
      Keyed<Adagrad, float, C> single(options, comm);
      Keyed<Sgd, Bf16, C> half(options, comm);
      KeyedTrial trial(seed % 2 == 0 ? static_cast<AnyKeyed&>(single) : half, comm.rank(),
                       comm.size(), random);
      for (int step = 0; step < 10; ++step) trial.step(plainly(cpu));
    }
  });
}

TEST_CASE("one key on every rank takes one step, with the sum in rank order", "[keyed][threads]") {
  on_ranks({3}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    Table table({.width = 1, .init_scale = 0});
    Pulled<> pulled;
    const auto step = [&](Key key, const Values& gradients) {
      pull_rows(cpu, comm, table, pulled, {.keys = {&key, {1}}});
      *pulled.grad_rows().data() = static_cast<float>(gradients[comm.rank()]);
      push_rows(cpu, comm, table, pulled, Adagrad{1});
      pull_rows(cpu, comm, table, pulled, {.keys = {&key, {1}}});
      return values_of(pulled.rows());
    };
    for (Key key = 0; key < 12; ++key) {  // so that each rank owns some
      expect_values(step(key, {1, 2, 3}), {-1});
      expect_values(step(key, {8, 0, 0}), {-1.8}, 1e-6);  // 8 / √(36 + 64)
      expect_values(step(100 + key, {1e8, -1e8, 1}), {-1});
      expect_values(step(200 + key, {1, 1e8, -1e8}), {0});
      expect_values(step(300 + key, {1e8, 1, -1e8}), {0});
    }
  });
}

TEST_CASE("large batches on ranks and threads give the bits of one process", "[keyed][threads]") {
  on_ranks({3}, [](Backend& /*backend*/, auto& comm) {
    // Rank 1 is idle, and the others' transfers are several pieces long.
    const List<Keys> batches{keys_from(0, 30'000), {}, keys_from(50'000, 15'000, Key{0} - 2)};
    Keys all = batches[0];
    all.insert(all.end(), batches[2].begin(), batches[2].end());
    const auto train = [](Cpu& cpu, Table& table, const Keys& keys, auto&... ranks) {
      Pulled<> pulled;
      for (int step = 0; step < 2; ++step) {
        pull_rows(cpu, ranks..., table, pulled, {.keys = view_of_keys(keys)});
        for (Index at = 0; at < keys.count(); ++at) {
          pulled.grad_rows().data()[pulled.ids().data()[at] * 9 + step] +=
              static_cast<float>(keys[at] % 7);
        }
        push_rows(cpu, ranks..., table, pulled, Adagrad{0.5, 1});
      }
      return pulled;
    };
    Cpu one;
    Cpu two({.threads = 2});
    Table whole({.width = 9});
    Table share({.width = 9});
    Pulled<> expected = train(one, whole, all);
    Pulled<> got = train(two, share, batches[comm.rank()], comm);
    pull_rows(one, whole, expected, {.keys = view_of_keys(all)});
    pull_rows(two, comm, share, got, {.keys = view_of_keys(all)});
    expect(sum_over_ranks(comm, share.size()) == whole.size(), "each key has one owner");
    for (Index at = 0; at < all.count(); ++at) {
      const auto row = [&](const Pulled<>& of) {
        return of.rows().data() + 9 * of.ids().data()[at];
      };
      if (!std::equal(row(got), row(got) + 9, row(expected))) expect(false, "the rows are equal");
    }
  });
}

TEST_CASE("ranks that disagree on a keyed call all learn on what", "[keyed][threads]") {
  on_ranks({3}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu({.check_ranks = false});
    const bool odd = comm.rank() == 2;
    const Keys keys = keys_from(0, 20);
    const PullRowsArgs args{view_of_keys(keys)};
    const KeyedTableOptions usual{.width = 2};
    Table table(usual);
    Pulled<> pulled;
    Pulled<> later;
    const auto refused = [&](const std::function<void()>& call,
                             std::initializer_list<std::string_view> words) {
      const Contents before = contents_of(table);
      expect_error<CommError>(call, words);
      expect(contents_of(table) == before && table.steps() == 0, "the table is unchanged");
    };
    const auto pull_from = [&]<class Optimizer, class T>(KeyedTable<Optimizer, T>&& other) {
      Pulled<T> into;
      odd ? pull_rows(cpu, comm, other, into, args) : pull_rows(cpu, comm, table, pulled, args);
    };
    refused([&] { pull_from(Table({.width = 3})); }, {"width", "rank 0 has 2", "rank 2 has 3"});
    refused([&] { pull_from(Table({.width = 2, .seed = 9})); }, {"seed", "rank 2 has 9"});
    refused([&] { pull_from(Table({.width = 2, .init_scale = 1})); }, {"init_scale"});
    refused([&] { pull_from(Table({.width = 2, .rounding = Rounding::nearest})); }, {"rounding"});
    refused([&] { pull_from(Table({.width = 2, .admit_after = 4})); }, {"admit_after", "has 4"});
    refused([&] { pull_from(Table({.width = 2, .max_rows = 99, .when_full = WhenFull::evict})); },
            {"when_full"});
    refused([&] { pull_from(KeyedTable<Sgd>(usual)); }, {"optimiser", "Adagrad", "Sgd"});
    refused([&] { pull_from(KeyedTable<Sgd, Bf16>(usual)); }, {"element type", "bfloat16"});
    refused([&] { pull_rows(cpu, comm, table, pulled, {args.keys, !odd}); }, {"create", "false"});

    pull_rows(cpu, comm, table, pulled, args);
    pull_rows(cpu, comm, table, later, args);
    refused([&] { push_rows(cpu, comm, table, pulled, Adagrad{1, odd ? 0.5 : 0.25}); },
            {"settings", "{1, 0.25, 0}", "{1, 0.5, 0}"});
    refused([&] { push_rows(cpu, comm, table, odd ? later : pulled, Adagrad{1}); }, {"one pull"});

    Table twin(usual);
    pull_rows(cpu, comm, twin, later, args);
    expect_error<Error>([&] { push_rows(cpu, comm, table, odd ? later : pulled, Adagrad{1}); },
                        {odd ? "push_rows" : "rank 2 refused", "another table"});
    expect_error<ShapeError>([&] { push_rows(cpu, table, pulled, Adagrad{1}); },
                             {"as rank 0 of 1"});
    expect_error<ShapeError>([&] { pull_rows(cpu, table, pulled, args); }, {"of 3", "checkpoint"});
    push_rows(cpu, comm, twin, later, Adagrad{1});
    refused([&] { pull_from(std::move(twin)); }, {"steps()", "rank 2 has 1"});

    Table small({.width = 2, .max_rows = odd ? 1 : dynamic});
    expect_error<Error>([&] { pull_rows(cpu, comm, small, later, args); },
                        {odd ? "pull_rows" : "rank 2 refused", "full", "max_rows is 1"});
    expect(small.size() == 0, "no rank takes in keys when one is full");
  });
}

TEST_CASE("a pull counts once for admission, however often and wherever it names a key",
          "[keyed][threads]") {
  on_ranks({2}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    Table table({.width = 1, .admit_after = 3});
    Pulled<> pulled;
    for (const bool admitted : {false, false, true}) {
      pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(Keys(5, 7))});
      expect(pulled.found().data()[0] == admitted, "the third pull finds a row");
      expect(sum_over_ranks(comm, table.size()) == (admitted ? 1 : 0), "only that makes one");
      expect(sum_over_ranks(comm, table.waiting()) == (admitted ? 0 : 1), "until then it waits");
    }
  });
}

/// Three tables that differ in all that they can.
struct ThreeTables {
  explicit ThreeTables(Key rank)
      : keys{keys_from(rank, 50, 3), keys_from(0, 7 * static_cast<Index>(rank)),
             keys_from(9 * rank, 20)} {}

  std::array<Pull, 3> pulls() {
    return {Pull(first, from_first, {view_of_keys(keys[0])}),
            Pull(second, from_second, {view_of_keys(keys[1])}),
            Pull(third, from_third, {.keys = view_of_keys(keys[2]), .padding_key = 11})};
  }

  std::array<Push, 3> pushes() {
    const auto fill = [](const auto& gradients) {
      std::iota(gradients.data(), gradients.data() + gradients.size(), 1);
    };
    fill(from_first.grad_rows());
    fill(from_second.grad_rows());
    fill(from_third.grad_rows());
    return {Push(first, from_first, Adagrad{0.5, 9}), Push(second, from_second, Sgd{0.25}),
            Push(third, from_third, Adagrad{1, 3})};
  }

  auto state() const {
    return std::tuple(contents_of(first), contents_of(second), contents_of(third), second.waiting(),
                      first.steps(), values_of(from_first.rows()), values_of(from_second.rows()),
                      values_of(from_third.ids()));
  }

  List<Keys> keys;
  Table first{{.width = 5, .seed = 1}};
  KeyedTable<Sgd, Bf16> second{{.width = 3, .admit_after = 2}};
  Table third{{.width = 1, .max_rows = 60}};
  Pulled<> from_first;
  Pulled<Bf16> from_second;
  Pulled<> from_third;
};

TEST_CASE("a call on several tables gives what a call on each does, or changes none",
          "[keyed][threads]") {
  on_ranks({1, 3}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    ThreeTables joint(static_cast<Key>(comm.rank()));
    ThreeTables apart(static_cast<Key>(comm.rank()));
    for (int step = 0; step < 3; ++step) {
      pull_rows(cpu, comm, joint.pulls());
      push_rows(cpu, comm, joint.pushes());
      for (const Pull& pull : apart.pulls()) pull_rows(cpu, comm, {&pull, 1});
      for (const Push& push : apart.pushes()) push_rows(cpu, comm, {&push, 1});
      expect(joint.state() == apart.state(), "both ways give the same bits");
    }
    pull_rows(cpu, comm, {});
    push_rows(cpu, comm, {});

    pull_rows(cpu, comm, joint.pulls());
    const std::array pushes = joint.pushes();
    const auto before = joint.state();
    const auto refused = [&](const auto& call, std::string_view words) {
      expect_error<Error>(call, {words});
      expect(joint.state() == before, "no table changes");
    };
    joint.from_third.grad_rows().data()[0] = HUGE_VALF;
    refused([&] { push_rows(cpu, comm, pushes); }, "holds inf");
    refused([&] { push_rows(cpu, comm, std::array{pushes[0], pushes[1], pushes[0]}); },
            "entries 0 and 2 name the same table");
    joint.keys = {keys_from(1000, 9), keys_from(1000, 9), keys_from(1000, 400)};
    const std::array pulls = joint.pulls();
    refused([&] { pull_rows(cpu, comm, pulls); }, "full");
    refused([&] { pull_rows(cpu, comm, std::array{pulls[1], pulls[1]}); }, "the same table");
    refused(
        [&] {
          pull_rows(cpu, comm, std::array{pulls[0], Pull(joint.third, joint.from_first, {})});
        },
        "the same Pulled");
    if (comm.size() == 1) return;
    refused([&] { pull_rows(cpu, comm, std::span(pulls).first(comm.rank() == 1 ? 1 : 2)); },
            "the number of tables");
  });
}

TEST_CASE("when any allocation of a call on several tables fails, none changes",
          "[keyed][threads]") {
  on_ranks({2}, [](Backend& /*backend*/, auto& comm) {
    std::optional<ThreeTables> tables(comm.rank());
    const auto empty = tables->state();
    fail_each_allocation(
        comm, {}, [&](Cpu& cpu) { pull_rows(cpu, comm, tables->pulls()); },
        [&](Index threw) {
          expect(threw == 0 || threw == comm.size(), "all ranks throw, or none");
          expect((tables->state() == empty) == (threw > 0), "a call does all, or nothing");
          tables.emplace(comm.rank());
        });
  });
}

TEST_CASE("one rank's bad gradient stops the push on all", "[keyed][threads]") {
  on_ranks({3}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    Table table({.width = 2});
    Pulled<> pulled;
    pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys_from(0, 20))});
    const Contents before = contents_of(table);
    std::fill_n(pulled.grad_rows().data(), 40, 1.F);
    const auto push = [&] { push_rows(cpu, comm, table, pulled, Adagrad{1}); };
    for (const float bad : {std::nanf(""), -HUGE_VALF, 3e19F, 1e19F}) {
      if (comm.rank() == 1) {
        pulled.grad_rows().data()[7] = bad;
        expect_error<ValueError>(push, {"push_rows", "position 7"});
      } else {
        expect_error<CommError>(push, {"rank 1 refused", "position 7"});
      }
      expect(contents_of(table) == before && table.steps() == 0, "no table changes");
    }
    pulled.grad_rows().data()[7] = 1;
    push();
    expect(table.steps() == 1, "a refused push leaves the pull to be pushed");
  });
}

TEST_CASE("without comm, a share refuses the keys of other ranks", "[keyed][threads]") {
  on_ranks({4}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    Table table({.width = 1});
    Pulled<> pulled;
    const Keys keys = keys_from(0, 1000);
    const PullRowsArgs all{.keys = view_of_keys(keys), .create = false};
    for (const Index known : {1, 1000}) {  // at first, three of the shares are empty
      pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys_from(0, known))});
      expect_error<IndexError>([&] { pull_rows(cpu, table, pulled, all); }, {"of 4", "pass comm"});
      expect_error<ShapeError>(
          [&] { detail::KeyedAccess::borrow(table)->require_placement("save", {}); }, {"of 4"});
    }
    const auto [key, row] = *contents_of(table).begin();
    pull_rows(cpu, table, pulled, {.keys = view_of_keys({key}), .create = false});
    expect_values(values_of(pulled.rows()), row);
    Cpu lenient({.strict = false});
    pull_rows(lenient, table, pulled, all);
  });
}

TEST_CASE("when any allocation of a keyed call fails, no table changes", "[keyed][threads]") {
  on_ranks({2}, []<class C>(Backend& /*backend*/, C& comm) {
    const Keys keys = keys_from(0, 60, Key{1} + static_cast<Key>(comm.rank()));
    const std::function<void(AnyKeyed&, Cpu&)> calls[] = {
        [&](AnyKeyed& table, Cpu& cpu) { table.pull(cpu, {view_of_keys(keys)}); },
        [&](AnyKeyed& table, Cpu& cpu) { table.push(cpu, 1); },
        [&](AnyKeyed& table, Cpu& cpu) { table.assign(cpu, view_of_keys(keys)); },
        [&](AnyKeyed& table, Cpu& cpu) { table.erase(cpu, view_of_keys(keys)); }};
    std::optional<Keyed<Adagrad, float, C>> table;
    const auto start_again = [&] {
      Cpu cpu;
      table.emplace(
          KeyedTableOptions{
              .width = 2, .max_rows = 56, .admit_after = 2, .when_full = WhenFull::evict},
          comm);
      for (const Index count : {90, 30}) table->pull(cpu, {view_of_keys(keys_from(45, count))});
      table->add_gradient(0, 1);
      table->stage(Values(120, 1), Order::column_major);
    };
    const auto state = [&] {
      return std::tuple(table->contents(), table->waiting(), table->steps(), table->rows(),
                        table->gradients());
    };
    for (const auto& call : calls) {
      start_again();
      const auto before = state();
      Cpu plenty;
      call(*table, plenty);
      const auto after = state();
      start_again();
      fail_each_allocation(
          comm, {}, [&](Cpu& cpu) { call(*table, cpu); },
          [&](Index threw) {
            expect(threw == 0 || threw == comm.size(), "all ranks throw, or none");
            expect(state() == (threw == 0 ? after : before), "a call does all, or nothing");
            start_again();
          });
    }
  });
}

TEST_CASE("a step that meets no new key allocates nothing, whatever its keys", "[keyed][threads]") {
  on_ranks({1, 3}, [](Backend& /*backend*/, auto& comm) {
    Cpu cpu;
    Cpu for_filling;
    Table table({.width = 4});
    Pulled<> all;
    Pulled<> pulled;
    pull_rows(for_filling, comm, table, all, {.keys = view_of_keys(keys_from(0, 5000))});
    const auto step = [&](const Keys& keys) {
      const long before = allocated_bytes();
      pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys)});
      push_rows(cpu, comm, table, pulled, Adagrad{0.1});
      return allocated_bytes() - before;
    };
    expect(step(Keys(900, 7)) > 0, "the first step takes memory");
    for (Key first = 0; first < 4000; first += 500) {
      expect(step(keys_from(first, 900)) == 0, "later ones take none");
    }
  });
}

TEST_CASE("keyed steps with faults neither hang nor err", "[keyed][threads]") {
  on_ranks({3}, [](Backend& /*backend*/, auto& comm) { soak_keyed(comm, 100); });
}

}  // namespace
}  // namespace rankops::test::keyed_ranks_tests
