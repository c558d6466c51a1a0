// Ordinary mistakes of a trainer, none of which may cost the stored model.
#pragma once

#include "checkpoint/keyed_life.hpp"
#include "checkpoint/system_calls.hpp"
#include "support/process.hpp"

namespace rankops::test {

/// A list of one entry.
template <class Entry>
Checkpoint list_of(std::string_view name, Entry&& entry) {
  Checkpoint checkpoint;
  checkpoint.add(name, entry);
  return checkpoint;
}

TEST_CASE("a save that would lose some of the stored model is refused, unless it is meant",
          "[accidents]") {
  const Folder folder;
  const auto with_items = [](const Build& items) -> Build {
    return [=](Sample& sample) { items(sample.tensor<double>("bias", {3})); };
  };
  const Build stored = with_items([](Sample& s) { s.table<Adam, float>("items", 2, {2, 2}); });
  const auto refuses = [&](Index generation, const Build& build,
                           std::initializer_list<std::string_view> words) {
    fs::remove_all(folder.path);
    save_sample(folder.path, 3, 996, stored);
    const std::vector<fs::path> before = files_in(folder.path);
    on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
      const Sample sample = sample_of(comm, generation, build);
      const auto save = [&] { sample.checkpoint.save(cpu, comm, folder.path); };
      expect_error<FileError>(save, words);
      expect_error<FileError>(save, {"{.replace = true}"});
    });
    CHECK(files_in(folder.path) == before);
    CHECK(expect_loads(folder.path, 1, {996}, stored) == 996);
    on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
      sample_of(comm, generation, build).checkpoint.save(cpu, comm, folder.path, {.replace = true});
    });
    CHECK(expect_loads(folder.path, 1, {generation}, build) == generation);
  };
  refuses(995, stored, {R"("items")", "1000 steps", "back to 999"});
  refuses(996, with_items([](Sample& /*s*/) {}), {R"("items")", "vanish"});
  refuses(996, [](Sample& s) { s.table<Adam, float>("items", 2, {2, 2}); },
          {R"("bias")", "F64 [3]", "vanish"});
  refuses(996, with_items([](Sample& s) { s.tensor<double>("items", {2}); }), {"become a tensor"});
  refuses(996, with_items([](Sample& s) { s.table<Adam, float>("items", 3, {2, 3}); }),
          {"width 2", "width 3"});
  refuses(996, with_items([](Sample& s) { s.table<Sgd, float>("items", 2, {0}); }),
          {R"("Adam")", R"("Sgd")"});
}

TEST_CASE("a save may add entries, resize tensors, and mend a checkpoint that lost a part",
          "[accidents]") {
  const Folder folder;
  Cpu cpu;
  const Build first = [](Sample& s) { s.tensor<double>("bias", {1}); };
  save_sample(folder.path, 1, 5, first);
  Sample().small().fill(5).checkpoint.save(cpu, folder.path);
  Sample().small().fill(5).checkpoint.save(cpu, folder.path);
  on_threads(2, [&](Cpu& own, ThreadComm& comm) {
    const Sample sample = sample_of(comm, 6);
    expect_error<CommError>(
        [&] { sample.checkpoint.save(own, comm, folder.path, {.replace = comm.rank() == 0}); },
        {"replace"});
  });

  // A disk that fails for a moment must not make the checkpoint look lost.
  for (int number = 0, seen = 1; seen > number; ++number) {
    seen = 0;
    const Intercepted calls([&](std::string_view /*call*/) { return seen++ == number ? EIO : 0; });
    CHECK_THROWS_AS(Sample().small().fill(1).checkpoint.save(cpu, folder.path), FileError);
  }
  CHECK(expect_loads(folder.path, 1, {5}) == 5);

  fs::remove(files_in(folder.path).back());
  Sample().small().fill(1).checkpoint.save(cpu, folder.path);
  CHECK(expect_loads(folder.path, 1, {1}) == 1);
}

TEMPLATE_TEST_CASE("a NaN in a tensor is not saved, and an infinity is", "[accidents]", float,
                   double, Float16, BFloat16) {
  using T = TestType;
  const Folder folder;
  Cpu cpu;
  std::vector<T> memory(1400, static_cast<T>(1.F));
  memory[2] = static_cast<T>(-INFINITY);
  for (const View<T>& weight : {View<T>(memory), View<T>(memory.data(), {700}, {2})}) {
    const Checkpoint checkpoint = list_of("w", weight);
    checkpoint.save(cpu, folder.path);
    for (const Index at : {Index{0}, Index{300}, weight.size() - 1}) {
      T& element = weight.data()[at * weight.stride(0)];
      element = static_cast<T>(at % 2 == 0 ? NAN : -NAN);
      expect_error<ValueError>(
          [&] { checkpoint.save(cpu, folder.path, {.replace = true}); },
          {R"("w" holds)", "nan at position " + std::to_string(at) + ',', "strict"});
      checkpoint.load(cpu, folder.path);
      CHECK(static_cast<float>(element) == 1);
    }
  }
  memory[0] = static_cast<T>(NAN);
  Cpu lax({.strict = false});
  CHECK_NOTHROW(list_of("w", memory).save(lax, folder.path));
}

TEST_CASE("a row or a state that is not finite is not saved, on any rank", "[accidents]") {
  const Folder folder;
  std::atomic<int> value_errors = 0;
  on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
    Cpu lax({.strict = false});
    KeyedTable<Adagrad> table({.width = 3});
    Pulled<> pulled;
    const Checkpoint checkpoint = list_of("items", table);
    pull_rows(cpu, comm, table, pulled, {view_of_keys(keys_from(0, 40))});
    checkpoint.save(cpu, comm, folder.path);
    for (const float gradient : {NAN, 1e30F}) {  // whose square is infinite
      pull_rows(cpu, comm, table, pulled, {view_of_keys({17})});
      pulled.grad_rows().data()[2] = gradient;
      push_rows(lax, comm, table, pulled, Adagrad{0.1});
      const auto save = [&] { checkpoint.save(cpu, comm, folder.path); };
      if (comm.rank() == detail::owner_of(17, 2)) {
        expect_error<ValueError>(
            save, {gradient > 0 ? "the optimiser state" : "the row", R"(the key 17 in "items")"});
        ++value_errors;
      } else {
        expect_error<CommError>(save, {"rank"});
      }
      checkpoint.load(cpu, comm, folder.path);
      expect(table.steps() == 0 && table.counters() == KeyedCounters{}, "the old one loads");
    }
  });
  CHECK(value_errors == 2);
}

TEST_CASE("a warm start that finds none of its names is refused", "[accidents]") {
  const Folder folder;
  Cpu cpu;
  save_sample(folder.path, 1, 1);
  std::vector<double> bias{7};
  for (const fs::path& path : {folder.path, files_in(folder.path).back()}) {
    expect_error<FileError>([&] { list_of("module.bias", bias).warm_start(cpu, path); },
                            {"none of the entries", R"("module.bias")", R"("bias")"});
  }
}

TEST_CASE("after a warm start, eviction takes as many rows from each feature", "[accidents]") {
  const Folder folder;
  constexpr Index each = 2000;
  Cpu cpu;
  KeyedTable<Adagrad> table({.width = 1, .max_rows = 10 * each, .when_full = WhenFull::evict});
  Pulled<> pulled;
  for (Key feature = 0; feature < 10; ++feature) {
    pull_rows(cpu, table, pulled, {view_of_keys(keys_from(feature << 56U, each))});
  }
  list_of("items", table).save(cpu, folder.path);
  list_of("items", table).warm_start(cpu, folder.path);
  pull_rows(cpu, table, pulled, {view_of_keys(keys_from(Key{10} << 56U, each))});
  std::map<Key, Index> rows;
  table.for_each([&](Key key, View<const float> /*row*/) { ++rows[key >> 56U]; });
  for (Key feature = 0; feature < 10; ++feature) CHECK(std::abs(rows[feature] - 1800) < 60);
  CHECK(table.counters() == KeyedCounters{.admitted = each, .evicted = each});
}

TEST_CASE("a checkpoint of more parts than may be open loads", "[accidents]") {
  const Folder folder;
  save_sample(folder.path, 40, 1);
  const OpenFileLimit limit(32);
  for (const int nranks : {1, 6}) CHECK(expect_loads(folder.path, nranks, {1}) == 1);
}

}  // namespace rankops::test
