// What is saved comes back.
#pragma once

#include <sys/resource.h>

#include <array>
#include <xtensor/containers/xadapt.hpp>
#include <xtensor/containers/xarray.hpp>
#include <xtensor/views/xview.hpp>

#include "checkpoint/trials.hpp"
#include "support/allocations.hpp"
#include "support/minimal_comm.hpp"

namespace rankops::test {

TEST_CASE("the committed checkpoint of format version 1 loads", "[round_trips]") {
  for (const int nranks : {1, 2, 3}) {
    CHECK(expect_loads(RANKOPS_TEST_DIRECTORY "/checkpoint/version-1", nranks, {1}, everything) ==
          1);
  }
}

TEST_CASE("every type and optimiser loads on any number of ranks", "[round_trips]") {
  const Folder folder;
  for (const int writers : {1, 3, 8}) {
    save_sample(folder.path, writers, writers, everything);
    CHECK(std::ssize(files_in(folder.path)) == writers + 1);
    for (const int loaders : {1, 2, 3, 5}) {
      CHECK(expect_loads(folder.path, loaders, {writers}, everything) == writers);
    }
  }
}

TEST_CASE("a tensor loads sharded on another axis than it was saved, or on none", "[round_trips]") {
  const Folder folder;
  for_seeds(30, [&](Random& random) {
    const Shape whole(random.integers(random.between(1, 4), 0, 6));
    const auto any_axis = [&]() -> Build {
      const auto axis = static_cast<int>(random.between(-1, whole.ndim() - 1));
      return [=](Sample& sample) {
        sample.tensor<std::int16_t>("t", whole, axis < 0 ? std::nullopt : std::optional(axis));
      };
    };
    save_sample(folder.path, static_cast<int>(random.between(1, 4)), 1, any_axis());
    expect_loads(folder.path, static_cast<int>(random.between(1, 4)), {1}, any_axis());
  });
}

TEST_CASE("tensors, tables and single rows that span several pieces", "[round_trips]") {
  const Folder folder;
  const auto large = [](int axis) -> Build {
    return [=](Sample& sample) {
      sample.tensor<double>("long", {2, 70'001}, axis)
          .tensor<double>("deep", {301, 5, 53}, 2 * axis);
      sample.table<Adagrad, double>("many", 64, {64}, 700);
      sample.table<Adagrad, double>("wide", 33'000, {33'000}, 2);
    };
  };
  save_sample(folder.path, 2, 1, large(0));
  CHECK(expect_loads(folder.path, 3, {1}, large(1)) == 1);
}

TEMPLATE_TEST_CASE("any layout saves and loads", "[round_trips]", std::int16_t, double) {
  const Folder folder;
  Cpu cpu;
  for_seeds(20, [&](Random& random) {
    const Shape shape(random.integers(random.between(0, 4), 0, 5));
    const Tensor<TestType> from = Tensor<TestType>::input(random, shape);
    const Tensor<TestType> to = Tensor<TestType>::output(random, shape);
    Checkpoint saved;
    Checkpoint loaded;
    saved.add("t", View<const TestType>(from.view()));
    loaded.add("t", to.view());
    saved.save(cpu, folder.path);
    loaded.load(cpu, folder.path);
    expect_values(to, from.values());
  });
}

TEST_CASE("memory beyond the model is bounded", "[round_trips]") {
  const Folder folder;
  Cpu cpu;
  constexpr Index side = 1024;
  std::vector<double> data(side * side, 1.5);
  data[5] = 2;
  Checkpoint checkpoint;
  checkpoint.add("t", View<double>(data.data(), {side, side}).transposed());
  const long before = allocated_bytes();
  checkpoint.save(cpu, folder.path);
  data[5] = 0;
  checkpoint.load(cpu, folder.path);
  CHECK(allocated_bytes() - before < 1 << 20);
  CHECK(data[5] == 2);
}

TEST_CASE("many ranks load many parts within the usual limit on open files", "[round_trips]") {
  const Folder folder;
  const auto sharded_on = [](int axis) -> Build {
    return [=](Sample& sample) { sample.tensor<float>("t", {24, 24}, axis); };
  };
  save_sample(folder.path, 24, 1, sharded_on(0));
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit low{320, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &low);
  CHECK_NOTHROW(expect_loads(folder.path, 24, {1}, sharded_on(1)));
  setrlimit(RLIMIT_NOFILE, &before);
}

/// Adam in 16 bits with stochastic rounding, and eviction: it needs all that is stored.
struct Training {
  explicit Training(std::uint64_t seed)
      : table({.width = 3, .seed = seed, .rounding = Rounding::stochastic}) {
    checkpoint.add("items", table);
  }

  void run(Cpu& cpu, ThreadComm& comm, Index until) {
    while (table.steps() < until) {
      Random random(100 * table.steps() + comm.rank());
      const Integers keys = random.integers(random.between(0, 12), -40, 40);
      pull_rows(cpu, comm, table, pulled, {.keys = View<const Index>(keys.data(), {keys.count()})});
      for (Index at = 0; at < pulled.rows().size(); ++at) {
        pulled.grad_rows().data()[at] = static_cast<float>(pulled.rows().data()[at]) - 0.3F;
      }
      push_rows(cpu, comm, table, pulled, Adam{.learning_rate = 0.01});
      table.evict(4);
    }
  }

  std::map<std::uint64_t, std::string> bits() const {
    std::map<std::uint64_t, std::string> rows;
    table.for_each([&](std::uint64_t key, View<const BFloat16> row) {
      rows[key].assign(reinterpret_cast<const char*>(row.data()), 6);
    });
    return rows;
  }

  KeyedTable<Adam, BFloat16> table;
  Pulled<BFloat16> pulled;
  Checkpoint checkpoint;
};

TEST_CASE("a run that is saved and resumed has the bits of one that never stopped",
          "[round_trips]") {
  const Folder folder;
  REQUIRE_NOTHROW(on_threads(3, [&](Cpu& cpu, ThreadComm& comm) {
    Training straight(1);
    straight.run(cpu, comm, 7);
    straight.checkpoint.save(cpu, comm, folder.path);
    straight.run(cpu, comm, 10);
    Training resumed(2);
    resumed.run(cpu, comm, 2);
    resumed.checkpoint.load(cpu, comm, folder.path);
    expect(resumed.table.steps() == 7, "the steps are those that were saved");
    resumed.run(cpu, comm, 10);
    expect(straight.table.size() > 0 && resumed.bits() == straight.bits(), "the bits are equal");
  }));
}

TEST_CASE("a table for Sgd loads the rows of any table, and other entries are ignored",
          "[round_trips]") {
  const Folder folder;
  save_sample(folder.path, 3, 1, everything);
  CHECK(expect_loads(folder.path, 2, {1},
                     [](Sample& sample) { sample.table<Sgd, float>("Ftrl", 1, {0}); }) == 1);
}

TEST_CASE("three members are enough, and ranks may add in any order", "[round_trips]") {
  const Folder folder;
  REQUIRE_NOTHROW(run_ranks(3, [&](ThreadComm& threads) {
    Cpu cpu({.check_ranks = false});
    MinimalComm comm(threads);
    Sample sample(comm.rank(), comm.size());
    if (comm.rank() == 1) sample.tensor<float>("a", {7}, 0);
    sample.small();
    if (comm.rank() != 1) sample.tensor<float>("a", {7}, 0);
    sample.fill(1).checkpoint.save(cpu, comm, folder.path);
    sample.fill(2).checkpoint.load(cpu, comm, folder.path);
    expect(sample.holds(1), "it loads");
  }));
}

TEST_CASE("names and paths are text", "[round_trips]") {
  const Folder folder;
  const Build named = [](Sample& sample) {
    using namespace std::string_literals;
    for (const std::string& name :
         {""s, "../up"s, "/root"s, "a\0b"s, "a\0c"s, "名前 \\u0041"s, "t.bias"s}) {
      sample.tensor<float>(name, {name.size()}, 0);
    }
    sample.table<Sgd, float>("t", 1, {0});
  };
  const fs::path path = folder / "new" / "mod èle %s \xFF" / "";
  save_sample(path, 2, 1, named);
  CHECK(expect_loads(path, 3, {1}, named) == 1);
  CHECK(files_in(folder.path).size() == 1);
  CHECK(files_in(path).size() == 3);
}

TEST_CASE("containers and tables may be assigned to after they were added", "[round_trips]") {
  const Folder folder;
  Cpu cpu;
  xt::xarray<float> array = xt::ones<float>({2, 2});
  std::vector<float> vector(1);
  std::vector<float> adapted{1, 2};
  std::vector<float> spanned{3, 4};
  KeyedTable<Sgd> table({.width = 1});
  Checkpoint checkpoint;
  checkpoint.add("array", array);
  checkpoint.add("vector", vector);
  checkpoint.add("table", table);
  {
    auto adaptor = xt::adapt(adapted);
    std::span<float> span(spanned);
    checkpoint.add("adaptor", adaptor);
    checkpoint.add("span", span);
    span = {};
  }
  array -= 0.25F * xt::ones<float>({2, 2});
  vector.assign(100, 5);
  adapted = std::vector<float>{6, 7};
  table = KeyedTable<Sgd>({.width = 2, .seed = 5});
  checkpoint.save(cpu, folder.path);

  array = xt::zeros<float>({2, 2});
  vector = std::vector<float>(100);
  adapted = std::vector<float>(2);
  spanned[1] = 0;
  table = KeyedTable<Sgd>({.width = 2});
  checkpoint.load(cpu, folder.path);
  CHECK(std::ranges::count(array.storage(), 0.75F) == 4);
  CHECK(vector == std::vector<float>(100, 5));
  CHECK(adapted == std::vector<float>{6, 7});
  CHECK(spanned == std::vector<float>{3, 4});
  CHECK(table.options().seed == 5);

  adapted.resize(1);
  expect_error<ShapeError>([&] { checkpoint.save(cpu, folder.path); }, {"adaptor", "resized"});
}

TEST_CASE("a view of an array follows it, and an array must keep its sharded axis",
          "[round_trips]") {
  const Folder folder;
  Cpu cpu;
  xt::xarray<float> array = xt::ones<float>({2, 2});
  Checkpoint checkpoint;
  {
    auto column = xt::view(array, xt::all(), 1);
    checkpoint.add("column", column);
  }
  array = xt::xarray<float>{{1, 2}, {3, 4}};
  checkpoint.save(cpu, folder.path);
  array = xt::zeros<float>({2, 2});
  checkpoint.load(cpu, folder.path);
  CHECK(std::ranges::equal(array.storage(), std::array{0.F, 2.F, 0.F, 4.F}));

  checkpoint.add("array", std::as_const(array), {.sharded_axis = 1});
  array.reshape({4});
  expect_error<ShapeError>([&] { checkpoint.save(cpu, folder.path); }, {"sharded_axis 1"});
}

TEST_CASE("an empty tensor with a huge extent loads if it saves", "[round_trips]") {
  const Folder folder;
  constexpr Index huge = Index{1} << 61U;
  CHECK_NOTHROW(on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
    Checkpoint checkpoint;
    checkpoint.add("a", View<float>(nullptr, {0, huge}));
    checkpoint.add("b", View<double>(nullptr, {huge, 0}), {.sharded_axis = 0});
    checkpoint.save(cpu, comm, folder.path);
    checkpoint.load(cpu, comm, folder.path);
    checkpoint.add("c", View<float>(nullptr, {huge, 0, 2}), {.sharded_axis = 0});
    expect_error<ShapeError>([&] { checkpoint.save(cpu, comm, folder.path); }, {"63 bits"});
  }));
}

TEST_CASE("a save keeps the permissions of the files that it replaces", "[round_trips]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  for (const fs::perms mode : {fs::perms{0600}, fs::perms{0660}, fs::perms{0444}}) {
    for (const fs::path& file : files_in(folder.path)) fs::permissions(file, mode);
    save_sample(folder.path, 3, 2);
    for (const fs::path& file : files_in(folder.path))
      CHECK(fs::status(file).permissions() == mode);
  }
  fs::permissions(files_in(folder.path)[2], fs::perms{0400});
  save_sample(folder.path, 1, 3);
  CHECK(fs::status(files_in(folder.path)[1]).permissions() == fs::perms{0400});
}

TEST_CASE("a manifest that an editor saved again loads", "[round_trips]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  std::string edited = "\xEF\xBB\xBF";
  for (const char letter : contents_of(folder / "manifest.json")) {
    edited += letter == '\n' ? std::string("\r\n\t") : std::string(1, letter);
  }
  write_file(folder / "manifest.json", replaced(edited, "{", R"({"note": {"by": ["me"]},)"));
  CHECK(expect_loads(folder.path, 1, {1}) == 1);
}

}  // namespace rankops::test
