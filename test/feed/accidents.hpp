// What an operations team does to a feed on a bad day.
#pragma once

#include <sys/wait.h>

#include "feed/failures.hpp"
#include "support/process.hpp"

namespace rankops::test {

inline void replace_directory(const fs::path& directory, const fs::path& source) {
  fs::remove_all(directory);
  fs::copy(source, directory);
}

/// Without a trace in the file's time, as on a failing disk.
inline void flip_last_byte(const fs::path& file) {
  const fs::file_time_type time = fs::last_write_time(file);
  std::string bytes = contents_of(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  fs::last_write_time(file, time);
}

/// A table of wide rows, each of which repeats one number, and a plain map of those numbers.
struct WideModel {
  static constexpr Index width = 4096;
  static constexpr Index row_bytes = 4 * width;
  using Rows = std::map<Key, float>;

  void assign(const Keys& keys, float value) {
    for (const Key key : keys) {
      assign_rows(cpu, table, {view_of_keys({key}), {&value, {1, width}, {0, 0}}});
      rows[key] = value;
    }
  }

  void erase(const Keys& keys) {
    erase_rows(cpu, table, {view_of_keys(keys)});
    for (const Key key : keys) rows.erase(key);
  }

  Cpu cpu;
  KeyedTable<Adagrad> table{{.width = width}};
  Rows rows;
};

TEST_CASE("a new publisher does not replace another model, and the real one goes on",
          "[feed_accidents]") {
  SmallFeed feed;
  feed.served();
  const auto publish = [&](Index width, Index rows, bool has_bias, bool replace = false) {
    KeyedTable<Adagrad> table({.width = std::max<Index>(width, 1)});
    pull_rows(feed.cpu, table, feed.pulled, {view_of_keys(keys_from(0, rows))});
    Publisher other(feed.folder.path, {.replace = replace});
    if (width > 0) other.add("items", table);
    if (has_bias) other.add("bias", feed.bias);
    other.publish(feed.cpu);
  };
  expect_error<FileError>([&] { publish(2, 24, true); },
                          {R"("items" has 50 rows)", "only 24", "{.replace = true}"});
  expect_error<FileError>([&] { publish(4, 50, true); }, {R"("items")", "width 2", "width 4"});
  expect_error<FileError>([&] { publish(0, 0, true); }, {R"("items")", "vanish"});
  expect_error<FileError>([&] { publish(2, 50, false); }, {R"("bias")", "vanish"});
  const Snapshot next = feed.served();
  CHECK((next.version() == 2 && next.bytes_read() < 500));

  publish(2, 25, true);
  publish(4, 1, false, /*replace=*/true);
  CHECK(feed.subscriber.refresh(feed.cpu));
  CHECK(feed.subscriber.snapshot().entries() ==
        std::vector<StoredEntry>{{"items", {1, 4}, "F32", true}});
}

TEST_CASE("a trainer goes on publishing into the committed feed, which guards it too",
          "[feed_accidents]") {
  const Folder folder;
  fs::copy(stored_feed, folder.path);
  Cpu cpu;
  Subscriber subscriber(folder.path);
  subscriber.refresh(cpu);
  CHECK(subscriber.snapshot().published() == std::chrono::system_clock::time_point());
  const std::string rows = std::to_string(subscriber.snapshot().table("items").size());
  detail::Alone alone;
  expect_error<FileError>(
      [&] { EvolvingModel(alone, folder.path, {.keys = 40}).go_to(4).publish(); },
      {"has " + rows + " rows in version 3"});
  const auto before = std::chrono::system_clock::now();
  CHECK(EvolvingModel(alone, folder.path).go_to(4).publish() == 4);
  CHECK((subscriber.refresh(cpu) && step_served(subscriber) == 4));
  CHECK(subscriber.snapshot().published() >= before);
  CHECK(subscriber.snapshot().published() <= std::chrono::system_clock::now());
  replace_directory(folder.path, stored_feed);
  CHECK(!subscriber.refresh(cpu));
}

TEST_CASE("a server takes the first version after a restore, and never goes back to its past",
          "[feed_accidents]") {
  // The bad trainer's clock may be far ahead.
  for (const Index skew : {Index{0}, Index{1} << 58U}) {
    const Folder folder;
    const Folder backup;
    const Folder bad;
    detail::Alone alone;
    Cpu cpu;
    EvolvingModel(alone, folder.path).go_to(1).publish();
    fs::copy(folder.path, backup.path);
    EvolvingModel spoilt(alone, folder.path);
    for (Index step = 2; step <= 9; ++step) spoilt.go_to(step).publish();
    detail::FeedManifest manifest = manifest_in(folder.path);
    manifest.lineage.published += skew;
    write_manifest(folder.path, manifest);
    fs::copy(folder.path, bad.path);
    Subscriber subscriber(folder.path);  // which never sees version 1
    subscriber.refresh(cpu);

    replace_directory(folder.path, backup.path);
    CHECK((!subscriber.refresh(cpu) && step_served(subscriber) == 9));
    expect_error<FileError>([&] { spoilt.go_to(10).publish(); }, {"version 1", "version 9"});
    EvolvingModel good(alone, folder.path);
    for (const Index version : {2, 3}) {
      CHECK(good.go_to(100 + version).publish() == version);
      CHECK((subscriber.refresh(cpu) && step_served(subscriber) == 100 + version));
      CHECK(subscriber.snapshot().version() == version);
    }
    replace_directory(folder.path, skew == 0 ? bad.path : backup.path);
    CHECK((!subscriber.refresh(cpu) && step_served(subscriber) == 103));
  }
}

TEST_CASE("a backup from before the publishers that a manifest lists is past too",
          "[feed_accidents]") {
  SmallFeed feed;
  const Folder backup;
  feed.publisher.publish(feed.cpu);
  fs::copy(feed.folder.path, backup.path);
  detail::FeedManifest manifest = manifest_in(feed.folder.path);
  manifest.lineage.publishers.resize(256, "0123456789abcdef");
  write_manifest(feed.folder.path, manifest);
  feed.publisher = Publisher(feed.folder.path);
  feed.publisher.add("items", feed.table);
  feed.publisher.add("bias", feed.bias);
  CHECK(feed.served().version() == 2);
  CHECK(manifest_in(feed.folder.path).lineage.publishers.size() == 256);
  replace_directory(feed.folder.path, backup.path);
  CHECK(!feed.subscriber.refresh(feed.cpu));
}

TEST_CASE("a replaced publisher cannot lock out the current one", "[feed_accidents]") {
  for (const bool has_noticed : {true, false}) {
    const Folder folder;
    detail::Alone alone;
    Subscriber subscriber(folder.path);
    EvolvingModel replaced(alone, folder.path);
    EvolvingModel current(alone, folder.path);
    const auto is_refused = [&] {
      expect_error<FileError>([&] { replaced.publish(); }, {"one publisher at a time"});
    };
    replaced.go_to(1).publish();
    for (const Index step : {2, 3}) current.go_to(step).publish();
    subscriber.refresh(current.cpu);
    if (has_noticed) is_refused();
    fs::remove_all(folder.path);
    has_noticed ? is_refused() : void(replaced.publish());
    CHECK(current.go_to(4).publish() == 4);
    is_refused();
    CHECK((subscriber.refresh(current.cpu) && step_served(subscriber) == 4));
  }
}

TEST_CASE("a server gets past damaged changes by the next whole set", "[feed_accidents]") {
  const Folder folder;
  WideModel model;
  model.assign(keys_from(0, 40), 0);
  Publisher publisher(folder.path);
  publisher.add("items", model.table);
  Subscriber subscriber(folder.path);
  float value = 0;
  const auto publish = [&] {
    model.assign(keys_from(0, 10), ++value);
    publisher.publish(model.cpu);
  };
  for (int version = 1; version <= 6; ++version) publish();
  subscriber.refresh(model.cpu);
  publish();
  const fs::path damaged = folder / manifest_in(folder.path).last().parts[0].file;
  flip_last_byte(damaged);
  for (; manifest_in(folder.path).whole.version == 1; publish()) {
    expect_error<FileError>([&] { subscriber.refresh(model.cpu); }, {"damaged"});
  }
  REQUIRE(fs::exists(damaged));
  CHECK(subscriber.refresh(model.cpu));
  CHECK_NOTHROW(DueRows(model.table, 32).expect_in(subscriber.snapshot().table("items")));
}

TEST_CASE("a publisher that sees a part or its manifest overwritten writes all again",
          "[feed_accidents]") {
  const Folder folder;
  detail::Alone alone;
  EvolvingModel model(alone, folder.path);
  Subscriber subscriber(folder.path);
  Index step = 0;
  const auto recovers_from = [&](const std::function<void()>& damage) {
    for (int round = 0; round < 2; ++round) model.go_to(++step).publish();
    damage();
    ++step;
    CHECK(model.go_to(step).publish() == step);
    CHECK((subscriber.refresh(model.cpu) && step_served(subscriber) == step &&
           step_in(folder.path) == step));
  };
  for (const bool whole : {true, false}) {
    recovers_from([&] {
      const detail::FeedManifest manifest = manifest_in(folder.path);
      const fs::path part = folder / (whole ? manifest.whole : manifest.last()).parts[0].file;
      flip_last_byte(part);
      fs::last_write_time(part, fs::last_write_time(part) + std::chrono::seconds(1));
    });
  }
  recovers_from([&] { flip_last_byte(folder / "manifest.json"); });
  recovers_from([&] { write_file(folder / "manifest.json", ""); });
}

TEST_CASE("a model that is mostly tensors is written and read once in each version",
          "[feed_accidents]") {
  SmallFeed feed;
  feed.bias.resize(100'000);
  for (int version = 0; version < 5; ++version) {
    feed.served();
    Subscriber fresh(feed.folder.path);
    fresh.refresh(feed.cpu);
    CHECK(std::max(fresh.snapshot().bytes_read(), bytes_in(feed.folder.path)) < 810'000);
  }
}

TEST_CASE("a feed of more parts than may be open is served", "[feed_accidents]") {
  const Folder folder;
  run_ranks(40, [&](ThreadComm& comm) { EvolvingModel(comm, folder.path).go_to(1).publish(); });
  const OpenFileLimit limit(32);
  CHECK(step_in(folder.path) == 1);
}

/// Returns the exit status of a child that runs `body`, or −1 if that hangs or crashes.
inline int status_of_a_fork(const std::function<int()>& body) {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(20);
    ::_exit(body());
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST_CASE("a fork of a busy server refreshes, or says why not", "[feed_forks]") {
  const Folder folder;
  detail::Alone alone;
  EvolvingModel model(alone, folder.path);
  Subscriber subscriber(folder.path);
  model.go_to(1).publish();
  subscriber.refresh(model.cpu);
  model.go_to(2).publish();
  const auto child = [&] {
    Cpu cpu;
    try {
      return subscriber.refresh(cpu) && step_served(subscriber) == 2 ? 0 : 2;
    } catch (const Error& error) {
      const bool stays =
          std::strstr(error.what(), "forked") != nullptr && step_served(subscriber) == 1;
      subscriber = Subscriber(folder.path);
      return stays && subscriber.refresh(cpu) ? 1 : 2;
    }
  };
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      const ServedTable table = subscriber.snapshot().table("items");
      while (!stop.stop_requested()) subscriber.snapshot(), table.row(1);
    });
    for (int round = 0; round < 30; ++round) REQUIRE(status_of_a_fork(child) == 0);
  }
  int status = -1;
  const Intercepted calls([&](std::string_view /*call*/) {
    if (status < 0) std::jthread([&] { status = std::max(status_of_a_fork(child), 0); }).join();
    return 0;
  });
  subscriber.refresh(model.cpu);
  CHECK(status == 1);
}

}  // namespace rankops::test
