// Whatever a trainer does, a subscriber has exactly its keys and rows.
#pragma once

#include <list>

#include "checkpoint/keyed_life.hpp"
#include "feed/fuzz_target.hpp"

namespace rankops::test {

/// Publishes the steps 1 to 3 as the versions 1 to 3, from two ranks.
inline void publish_sample(const fs::path& directory) {
  run_ranks(2, [&](ThreadComm& comm) {
    EvolvingModel model(comm, directory);
    for (const Index step : {1, 2, 3}) model.go_to(step).publish();
  });
}

inline std::string served_bytes(const ServedTable& table, Key key) {
  const View<const std::uint8_t> row = table.row(key);
  return {reinterpret_cast<const char*>(row.data()),
          detail::to_size(row.present() ? row.size() : 0)};
}

template <class T>
std::string bytes_due(const View<const T>& row, int bits) {
  std::string bytes;
  if (bits == 32 && std::same_as<T, float>)
    return {reinterpret_cast<const char*>(row.data()), 4 * detail::to_size(row.size())};
  if (bits == 32) {
    for (const double value : values_of(row)) {
      const auto single = static_cast<float>(value);
      bytes.append(reinterpret_cast<const char*>(&single), sizeof single);
    }
    return bytes;
  }
  Cpu cpu;
  bytes.resize(detail::to_size(quantized_row_bytes(row.size(), bits)));
  quantize_rows<T>(cpu, {row.reshaped({1, row.size()}),
                         {reinterpret_cast<std::uint8_t*>(bytes.data()), {1, std::ssize(bytes)}},
                         bits});
  return bytes;
}

/// Some of the rows that a version must have, and how many it has in all.
struct DueRows {
  template <class Optimizer, class T>
  DueRows(const KeyedTable<Optimizer, T>& table, int bits) : size(table.size()) {
    table.for_each([&](Key key, View<const T> row) { rows[key] = bytes_due(row, bits); });
  }

  void expect_in(const ServedTable& table) const {
    expect(table.size() == size, "the server has as many keys as the trainer");
    for (const auto& [key, bytes] : rows) {
      if (served_bytes(table, key) != bytes)
        expect(false, "the key " + std::to_string(key) + " has its row");
    }
  }

  std::map<Key, std::string> rows;
  Index size;
};

/// A subscriber that refreshes at random, and keeps some snapshots for long.
struct Follower {
  explicit Follower(const fs::path& feed) : subscriber(feed) {}

  void after_publish(Index version, const DueRows& due) {
    expect(version == ++published, "versions rise by 1");
    if (random.between(0, 2) > 0) {
      Cpu cpu;
      expect(subscriber.refresh(cpu) && !subscriber.refresh(cpu), "a version is new once");
      held.emplace_back(subscriber.snapshot(), due);
      expect(held.back().first.version() == version, "it is the last");
    }
    for (const auto& [snapshot, rows] : held) rows.expect_in(snapshot.table("items"));
    held.remove_if([&](const auto& /*each*/) { return random.between(0, 2) == 0; });
  }

  Subscriber subscriber;
  std::list<std::pair<Snapshot, DueRows>> held;
  Index published = 0;
  Random random{1};
};

/// One run of a trainer, which goes on from the checkpoint if `saved` says that there is one. Each
/// rank has a follower, which checks that rank's rows. Returns how many versions held only changes.
template <Communicator C>
Index train_and_publish(C& comm, const fs::path& folder, const KeyedTableOptions& options, int bits,
                        Random& random, std::optional<PlainKeyed>& saved, Follower& follower) {
  Trainer trainer(comm, options, random);
  KeyedTable<Adagrad> steady(
      {.width = 200});  // without it, a whole version would always be smaller
  Pulled<> pulled;
  pull_rows(trainer.cpu, comm, steady, pulled, {view_of_keys(keys_from(0, 200))});
  Publisher publisher(folder / "feed", {.bits = bits, .replace = true});
  publisher.add("items", trainer.keyed.table());
  publisher.add("steady", steady);
  Index partial = 0;
  for (int round = 0; round < 10; ++round) {
    const bool loads = saved && (round == 0 || random.between(0, 7) == 0);
    if (loads) {
      trainer.checkpoint.load(trainer.cpu, comm, folder / "checkpoint");
      trainer.trial.expect_loaded(*saved);
    }
    trainer.train(random.between(0, 2));
    if (random.between(0, 3) == 0) {
      trainer.checkpoint.save(trainer.cpu, comm, folder / "checkpoint", {.replace = !saved});
      saved = trainer.trial.plain();
    }
    const Index version = publisher.publish(trainer.cpu, comm);
    DueRows due(trainer.keyed.table(), bits);
    due.size = std::ssize(trainer.trial.plain().rows);
    follower.after_publish(version, due);
    const bool is_whole = manifest_in(folder / "feed").changes.empty();
    expect(is_whole == (round == 0 || loads), "only a start or a load needs a whole version");
    partial += is_whole ? 0 : 1;
  }
  return partial;
}

template <Communicator C>
void feed_at_random(C& comm, const fs::path& folder) {
  Random random(comm.size());
  Follower follower(folder / "feed");
  for (const int bits : {8, 4, 32}) {
    KeyedTableOptions options = any_keyed_options(random);
    options.width += options.width % 2;
    std::optional<PlainKeyed> saved;
    train_and_publish(comm, folder, options, bits, random, saved, follower);
  }
}

TEST_CASE("subscribers follow any training, with any options and bits", "[feed]") {
  for (const int nranks : {1, 3}) {
    const Folder folder;
    REQUIRE_NOTHROW(
        run_ranks(nranks, [&](ThreadComm& comm) { feed_at_random(comm, folder.path); }));
  }
}

TEST_CASE("subscribers follow a trainer that restarts on other numbers of ranks", "[feed]") {
  const Folder folder;
  std::deque<Follower> followers;
  while (followers.size() < 5) followers.emplace_back(folder / "feed");
  std::optional<PlainKeyed> saved;
  for (const int nranks : {2, 5, 1, 4, 3}) {
    for (Follower& follower : followers) follower.published = followers[0].published;
    const std::optional<PlainKeyed> before = saved;
    REQUIRE_NOTHROW(run_ranks(nranks, [&](ThreadComm& comm) {
      Random random(nranks);
      std::optional<PlainKeyed> own = before;
      const Index partial =
          train_and_publish(comm, folder.path, {.width = 6, .seed = 5, .admit_after = 2}, 4, random,
                            own, followers[static_cast<std::size_t>(comm.rank())]);
      expect(partial > 4, "most versions hold only changes");
      if (comm.rank() == 0) saved = own;
    }));
  }
}

inline Index bytes_in(const fs::path& directory) {
  Index sum = 0;
  for (const fs::path& file : files_in(directory)) sum += static_cast<Index>(fs::file_size(file));
  return sum;
}

TEST_CASE("a table that grows, churns and shrinks is served in a bounded directory", "[feed]") {
  const Folder folder;
  constexpr Index width = 256;
  Cpu cpu;
  Random random(1);
  KeyedTable<Adagrad> table({.width = width});
  Publisher publisher(folder.path);
  publisher.add("items", table);
  Follower follower(folder.path);
  Subscriber punctual(folder.path);
  Subscriber late(folder.path);
  std::set<Index> whole_versions;
  std::vector<float> rows(200 * width);
  for (Index round = 0; round < 60; ++round) {
    const Index range = round < 45 ? 100 + 60 * round : 10;
    const Integers dropped = random.integers(round < 45 ? 30 : 900, 0, round < 45 ? range : 2800);
    const Integers keys = random.integers(round < 45 ? 200 : 3, 0, range);
    for (Index at = 0; at < keys.count(); ++at)
      rows[detail::to_size(at * width + round)] = static_cast<float>(at);
    erase_rows(cpu, table, {dropped});
    assign_rows(cpu, table, {keys, {rows.data(), {keys.count(), width}}});
    const Index version = publisher.publish(cpu);

    DueRows due(table, 32);
    for (const Index key : dropped) due.rows.try_emplace(static_cast<Key>(key));  // with no bytes
    REQUIRE_NOTHROW(follower.after_publish(version, due));
    REQUIRE(bytes_in(folder.path) < 3 * table.size() * (8 + 4 * width) + 1'000'000);
    punctual.refresh(cpu);
    if (round % 4 == 3) REQUIRE_NOTHROW(due.expect_in(punctual.snapshot().table("items")));
    const Index changed = keys.count() * (8 + 4 * width) + 8 * dropped.count() + 500;
    const bool is_much = 2 * changed > table.size() * (8 + 4 * width);
    REQUIRE(punctual.snapshot().bytes_read() < (is_much ? 2 * changed : changed));
    whole_versions.insert(manifest_in(folder.path).whole.version);
    if (round % 29 != 0) continue;
    late.refresh(cpu);
    REQUIRE_NOTHROW(due.expect_in(late.snapshot().table("items")));
  }
  CHECK(whole_versions.size() > 3);
  CHECK(whole_versions.size() < 20);
}

TEST_CASE("a server uses the memory of replaced rows again", "[feed]") {
  const Folder folder;
  detail::Alone alone;
  EvolvingModel model(alone, folder.path);
  Subscriber subscriber(folder.path);
  std::set<const void*> places;
  for (Index step = 1; step <= 24; ++step) {
    model.go_to(step).publish();
    subscriber.refresh(model.cpu);
    for (Key key = 0; key < 128; ++key)
      places.insert(subscriber.snapshot().table("items").row(key).data());
  }
  CHECK(Evolution().holds(subscriber.snapshot()));
  CHECK(places.size() < 128 + 3 * 16);
}

TEST_CASE("the committed feed of format version 1 is served", "[feed]") {
  Cpu cpu;
  Subscriber subscriber(stored_feed);
  REQUIRE(subscriber.refresh(cpu));
  const Snapshot now = subscriber.snapshot();
  CHECK((now.version() == 3 && Evolution::step_of(now) == 3 && Evolution().holds(now)));
  CHECK(now.entries() ==
        std::vector<StoredEntry>{{"items", {now.table("items").size(), 4}, "F32", true},
                                 {"step", {}, "I64"},
                                 {"weight", {2, 5}, "F32"}});
}

TEMPLATE_TEST_CASE("rows of any type are served with the bytes of quantize_rows", "[feed]", double,
                   Float16, BFloat16) {
  const Folder folder;
  Cpu cpu;
  KeyedTable<Sgd, TestType> table({.width = 70'002, .init_scale = 3});  // wider than any buffer
  Pulled<TestType> pulled;
  pull_rows(cpu, table, pulled, {view_of_keys({1, 2})});
  Subscriber subscriber(folder.path);
  for (const int bits : {8, 4, 32}) {
    Publisher publisher(folder.path, {.bits = bits});
    publisher.add("items", std::as_const(table));
    publisher.publish(cpu);
    subscriber.refresh(cpu);
    CHECK_NOTHROW(DueRows(table, bits).expect_in(subscriber.snapshot().table("items")));
  }
}

}  // namespace rankops::test
