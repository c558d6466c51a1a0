// The life of a key in one process: admission, eviction, and the memory that a table holds.
#include "support/keyed_trial.hpp"
#include "support/process.hpp"

namespace rankops::test::keyed_life_tests {
namespace {

/// A table whose rows start at 0, and count the pushes that they get.
struct Counter {
  explicit Counter(KeyedTableOptions options) : table((options.init_scale = 0, options)) {}

  void pull(const Keys& keys) { pull_rows(cpu, table, pulled, {.keys = view_of_keys(keys)}); }

  void push() {
    std::fill_n(pulled.grad_rows().data(), pulled.grad_rows().size(), -1.F);
    push_rows(cpu, table, pulled, Sgd{1});
  }

  void step(const Keys& keys) {
    pull(keys);
    push();
  }

  Cpu cpu;
  KeyedTable<Sgd> table;
  Pulled<> pulled;
};

TEST_CASE("counters tell what has become of the rows", "[keyed]") {
  Counter counter({.width = 1, .max_rows = 4, .admit_after = 2, .when_full = WhenFull::evict});
  for (const Keys& keys : {Keys{1, 2, 3, 9}, Keys{1, 2, 3}, Keys{4, 5}, Keys{4, 5}})
    counter.step(keys);
  CHECK(counter.table.counters() == KeyedCounters{.admitted = 5, .evicted = 1});
  const float zero = 0;
  assign_rows(counter.cpu, counter.table, {view_of_keys({5, 6}), {&zero, {2, 1}, {0, 0}}});
  erase_rows(counter.cpu, counter.table, {view_of_keys({4, 4, 9, 77})});
  expect_error<Error>([&] { counter.pull({1, 2, 3, 4, 5, 6}), counter.pull({1, 2, 3, 4, 5, 6}); },
                      {"full"});
  const KeyedCounters before = counter.table.counters();
  CHECK(before == KeyedCounters{.admitted = 6, .evicted = 2, .erased = 1});
  CHECK(counter.table.evict(0) == 3);
  CHECK(counter.table.counters().evicted == before.evicted + 3);
}

TEST_CASE("new rows of fp16 must be finite", "[keyed]") {
  expect_error<ShapeError>([] { KeyedTable<Sgd, Float16>({.width = 1, .init_scale = 7e4}); },
                           {"init_scale", "65504"});
}

TEST_CASE("a key that is admitted after a pull gets no gradient from that pull", "[keyed]") {
  Counter counter({.width = 1, .admit_after = 2});
  counter.pull({7});
  Pulled<> later;
  pull_rows(counter.cpu, counter.table, later, {.keys = view_of_keys({7})});
  CHECK((!counter.pulled.found().data()[0] && later.found().data()[0]));
  counter.push();
  CHECK(contents_of(counter.table) == Contents{{7, {0}}});
}

TEST_CASE("counts are exact beyond one byte, and a waiting key counts in a mean", "[keyed]") {
  Counter counter({.width = 1, .admit_after = 300});
  const float four = 4;
  assign_rows(counter.cpu, counter.table, {view_of_keys({1}), {&four, {1, 1}}});
  for (int pulls = 0; pulls < 299; ++pulls) counter.pull({1, 7});
  CHECK(counter.table.size() == 1);
  const int offsets[] = {0, 2};
  float mean = 0;
  embedding_bag_forward(counter.cpu, {.table = counter.pulled.rows(),
                                      .ids = counter.pulled.ids(),
                                      .offsets = offsets,
                                      .output = {&mean, {1, 1}},
                                      .pooling = Pooling::mean});
  CHECK(mean == 2);
  counter.pull({7});
  CHECK((counter.table.size() == 2 && counter.table.waiting() == 0));
}

TEST_CASE("a full table drops its oldest rows, but never those of the call", "[keyed]") {
  Counter counter({.width = 1, .max_rows = 2, .when_full = WhenFull::evict});
  for (const Key key : {1U, 2U, 3U}) counter.step({key});
  CHECK(contents_of(counter.table) == Contents{{2, {1}}, {3, {1}}});
  expect_error<Error>([&] { counter.pull({4, 5, 6}); }, {"full", "3 rows", "max_rows is 2"});
  CHECK(contents_of(counter.table) == Contents{{2, {1}}, {3, {1}}});
  counter.step({2, 3});
  counter.step({2, 1});  // as old as 3
  CHECK(contents_of(counter.table) == Contents{{1, {1}}, {2, {3}}});
}

/// Brings a copy of a table up to date from its record of changes.
void follow(const detail::KeyedStore& store, detail::Changes& changes, Contents& copy) {
  for (const Key key : changes.dropped_keys()) copy.erase(key);
  changes.for_each_changed_row([&](Index record) {
    Key key = 0;
    float weight = 0;
    store.export_rows({&record, 1}, {.keys = &key, .weights = &weight});
    copy[key] = {weight};
  });
  changes.clear();
}

// Enough keys for an index that grows in several moves, and for a tree of ages with three levels.
TEST_CASE("a large table and its record of changes follow a plain map", "[keyed]") {
  for_seeds(3, [](Random& random) {
    Counter counter({.width = 1,
                     .max_rows = random.between(1100, 2500),
                     .admit_after = random.between(1, 2),
                     .when_full = WhenFull::evict});
    PlainKeyed plain{counter.table.options()};
    const detail::KeyedStore& store = *detail::KeyedAccess::borrow(counter.table);
    const auto changes = store.watch();
    Contents copy;
    for (Index step = 0; step < 60; ++step) {
      const Integers drawn =
          random.integers(random.pick<Index>({30, 1100}), 300 * step, 300 * step + 3000);
      const std::set<Key> keys(drawn.begin(), drawn.end());
      if (step % 10 == 9) {
        erase_rows(counter.cpu, counter.table, {drawn});
        for (const Key key : keys) plain.rows.erase(key), plain.waiting.erase(key);
      } else if (step == 40) {
        counter.table.evict(2);
        plain.evict(2);
      } else {
        counter.step(Keys(drawn.begin(), drawn.end()));
        plain.name(keys, plain.options.admit_after);
        ++plain.steps;
        for (auto& [key, row] : plain.rows) {
          if (keys.contains(key)) row = {plain.steps, row.count + 1};
        }
      }
      if (step % 3 > 0) continue;
      Contents expected;
      for (const auto& [key, row] : plain.rows) expected[key] = {static_cast<double>(row.count)};
      follow(store, *changes, copy);
      expect(contents_of(counter.table) == expected, "the table holds the right rows");
      expect(counter.table.waiting() == std::ssize(plain.waiting), "the right number of keys wait");
      expect(store.is_watched_by(changes) && copy == expected, "the changes are complete");
    }
  });
}

TEST_CASE("a row and a waiting key take at most 32 bytes each, at every size", "[keyed]") {
  constexpr Index batch = 20'000;
  for (const Index admit_after : {1, 2}) {
    Counter counter({.width = 1, .admit_after = admit_after});
    for (Index count = batch; count <= 1'300'000; count += batch) {
      counter.step(keys_from(static_cast<Key>(count / batch), batch, Key{1} << 40U));
      REQUIRE(counter.table.size() + counter.table.waiting() == count);
      if (count < 1'000'000) continue;  // until then, the last chunk of 2 MiB weighs too much
      CHECK(counter.table.bytes() <= 32 * count + 4 * counter.table.size());
    }
    counter.pull(keys_from(1, batch, Key{1} << 40U));
    CHECK(static_cast<bool>(values_of(counter.pulled.rows()) ==
                            Values(batch, admit_after == 1 ? 1 : 0)));
    CHECK(counter.table.size() == (admit_after == 1 ? 1'300'000 : batch));
  }
}

TEST_CASE("a small table is small, and evict gives memory back", "[keyed]") {
  Counter small({.width = 11});
  small.step(keys_from(0, 100));
  CHECK(small.table.bytes() < 10'000);

  Counter large({.width = 250});
  for (Key first = 0; first < 100'000; first += 1000) large.step(keys_from(first, 1000));
  const auto held = static_cast<double>(large.table.bytes());
  const Index before = resident_bytes();
  CHECK(large.table.evict(5) == 95'000);
  CHECK(static_cast<double>(large.table.bytes()) < 0.1 * held);
#if !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)  // which take memory of their own
  CHECK(static_cast<double>(before - resident_bytes()) > 0.85 * held);
#endif
  CAPTURE(before);
  large.pull(keys_from(94'999, 2));
  CHECK((large.pulled.rows().data()[0] == 0 && large.pulled.rows().data()[250] == 1));
}

TEST_CASE("a million steps on drifting keys hold the same memory", "[.][million]") {
  Counter counter(
      {.width = 16, .max_rows = 200'000, .admit_after = 2, .when_full = WhenFull::evict});
  Random random(1);
  Keys keys = Keys::zeros(128);
  Values resident;
  for (Index step = 1; step <= 1'000'000; ++step) {
    // Zipf's law over 2²⁶ ranks. Each rank gets a new key every 50,000 steps, at a time of its own.
    for (Key& key : keys) {
      const auto rank =
          static_cast<Index>(std::exp2(static_cast<double>(random.between(0, 26 << 24)) * 0x1p-24));
      key = static_cast<Key>(rank << 8U | (step + rank * 7919 % 50'000) / 50'000);
    }
    counter.step(keys);
    if (step % 100'000 == 0) resident.push_back(static_cast<double>(resident_bytes()));
  }
  const auto [least, most] = std::ranges::minmax(resident);
  WARN("resident: " << least << " to " << most << " bytes");
  CHECK((counter.table.size() == 200'000 && counter.table.waiting() > 799'000));
  CHECK(most < 1.01 * least);
}

}  // namespace
}  // namespace rankops::test::keyed_life_tests
