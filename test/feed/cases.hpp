// Single cases with known results, and mistakes in the calls.
#pragma once

#include "feed/truth.hpp"

namespace rankops::test {

/// A table of width 2 and a tensor in one process, with both ends of their feed.
struct SmallFeed {
  explicit SmallFeed(int bits = 32, Index admit_after = 1)
      : table({.width = 2, .admit_after = admit_after}), publisher(folder.path, {.bits = bits}) {
    publisher.add("items", table);
    publisher.add("bias", bias);
    for (Key key = 100; key < 150; ++key) assign(key, 1);
  }

  void assign(Key key, float value) {
    Cpu lax({.strict = false});  // which lets a row be NaN
    assign_rows(lax, table, {view_of_keys({key}), {&value, {1, 2}, {0, 0}}});
  }

  Snapshot served() {
    publisher.publish(cpu);
    subscriber.refresh(cpu);
    return subscriber.snapshot();
  }

  /// The first column of the mean of one bag.
  float mean_of(const Snapshot& snapshot, const Keys& keys) {
    float mean[2] = {};
    keyed_bag_forward(cpu, {snapshot.table("items"),
                            view_of_keys(keys),
                            view_of_keys({0, keys.size()}),
                            {},
                            {+mean, {1, 2}},
                            Pooling::mean});
    return mean[0];
  }

  Folder folder;
  Cpu cpu;
  KeyedTable<Adagrad> table;
  Pulled<> pulled;
  std::vector<double> bias{1};
  Publisher publisher;
  Subscriber subscriber{folder.path};
};

TEST_CASE("a waiting key counts in a mean, in training and in serving", "[feed]") {
  SmallFeed feed(8, /*admit_after=*/2);
  feed.assign(1, 4);
  pull_rows(feed.cpu, feed.table, feed.pulled, {view_of_keys({1, 2})});
  float trained[2] = {};
  embedding_bag_forward(feed.cpu, {feed.pulled.rows(),
                                   feed.pulled.ids(),
                                   view_of_keys({0, 2}),
                                   {},
                                   {+trained, {1, 2}},
                                   Pooling::mean});
  CHECK(trained[0] == 2);
  CHECK(feed.mean_of(feed.served(), {1, 2}) == 2);
  CHECK(!feed.served().table("items").row(2).present());
}

TEST_CASE("keys that are dropped and made between two versions", "[feed]") {
  SmallFeed feed;
  feed.assign(7, 4);
  const Snapshot before = feed.served();
  erase_rows(feed.cpu, feed.table, {view_of_keys({7})});
  pull_rows(feed.cpu, feed.table, feed.pulled, {view_of_keys({7, 8})});
  erase_rows(feed.cpu, feed.table, {view_of_keys({8})});
  const Snapshot after = feed.served();
  CHECK(after.bytes_read() < before.bytes_read());
  CHECK(feed.mean_of(after, {7}) == feed.pulled.rows().data()[2 * feed.pulled.ids().data()[0]]);
  CHECK((after.table("items").size() == 51 && !after.table("items").row(8).present()));

  const ServedTable outliving = after.table("items");
  feed.subscriber = Subscriber("elsewhere");
  CHECK((feed.mean_of(before, {7}) == 4 && outliving.row(7).present()));
}

TEST_CASE("entries may come, go and change their shapes", "[feed]") {
  SmallFeed feed;
  const Index whole = feed.served().bytes_read();
  feed.bias = {1, 2, 3};
  const std::array<bool, 2> flags{true, false};
  feed.publisher.add("flags", flags);
  CHECK(feed.served().bytes_read() < whole);
  CHECK(feed.served().tensor<double>("bias").data()[2] == 3);
  CHECK(feed.served().tensor<bool>("flags").data()[0]);

  KeyedTable<Adagrad> added({.width = 3});
  feed.publisher.add("added", added);
  CHECK(feed.served().table("added").width() == 3);
  CHECK(feed.mean_of(feed.served(), {100}) == 1);
  feed.table = KeyedTable<Adagrad>({.width = 2});
  CHECK(feed.served().table("items").size() == 0);
  CHECK(feed.mean_of(feed.served(), {100}) == 0);

  feed.publisher = Publisher(feed.folder.path, {.replace = true});
  feed.publisher.add("bias", feed.bias);
  CHECK(feed.served().entries().size() == 1);
}

TEST_CASE("two publishers of one table each send all its changes", "[feed]") {
  SmallFeed feed;
  const Folder other;
  Publisher second(other.path, {.bits = 4});
  second.add("items", feed.table);
  Subscriber subscriber(other.path);
  for (Key key = 0; key < 6; ++key) {
    feed.assign(key, 2);
    CHECK_NOTHROW(DueRows(feed.table, 32).expect_in(feed.served().table("items")));
    if (key % 2 == 1) continue;
    second.publish(feed.cpu);
    subscriber.refresh(feed.cpu);
    CHECK_NOTHROW(DueRows(feed.table, 4).expect_in(subscriber.snapshot().table("items")));
  }
}

TEST_CASE("values that cannot be served are refused, and the next version has all", "[feed]") {
  for (const int bits : {32, 8, 4}) {
    SmallFeed feed(bits);
    feed.served();
    feed.assign(1, 3);
    const auto refuses = [&](std::initializer_list<std::string_view> words) {
      const std::vector<fs::path> before = files_in(feed.folder.path);
      expect_error<ValueError>([&] { feed.publisher.publish(feed.cpu); }, words);
      CHECK(files_in(feed.folder.path) == before);
    };
    for (const float value : {NAN, INFINITY, 1e6F}) {
      feed.assign(2, value);
      if (value != 1e6F || bits == 4)
        refuses({"the key 2", R"("items")", value == 1e6F ? "quantised" : "finite"});
    }
    feed.assign(2, 5);
    feed.bias = {0, -INFINITY};
    refuses({R"("bias" holds -inf at position 1)"});
    feed.bias = {0};
    const Snapshot next = feed.served();
    CHECK((next.version() == 2 && feed.mean_of(next, {1, 2}) == 4));
  }
}

TEST_CASE("one rank's bad row, or other bits, stop the publish on all", "[feed]") {
  const Folder folder;
  std::atomic<int> value_errors = 0;
  CHECK_NOTHROW(run_ranks(3, [&](ThreadComm& comm) {
    EvolvingModel model(comm, folder.path);
    model.go_to(0).publish();
    const float bad = NAN;
    Cpu lax({.strict = false});
    assign_rows(lax, comm, model.table, {view_of_keys({1}), {&bad, {1, 4}, {0, 0}}});
    try {
      model.publish();
    } catch (const ValueError&) {
      ++value_errors;
    } catch (const CommError&) {
    }
    expect(model.go_to(1).publish() == 2, "the failure took no version");
    Publisher other(folder.path, {.bits = comm.rank() == 1 ? 8 : 32});
    other.add("items", model.table);
    expect_error<CommError>([&] { other.publish(model.cpu, comm); }, {"bits"});
  }));
  CHECK(value_errors == 1);
}

TEST_CASE("mistakes in the calls are named", "[feed]") {
  SmallFeed feed(4);
  expect_error<Error>([&] { feed.subscriber.snapshot(); }, {"no version yet"});
  expect_error<FileError>([&] { feed.subscriber.refresh(feed.cpu); },
                          {"manifest.json", "no version"});
  expect_error<FileError>([&] { Subscriber(feed.folder / "nothing").refresh(feed.cpu); },
                          {"nothing"});
  expect_error<ShapeError>([&] { Publisher(feed.folder / "x", {.bits = 16}); }, {"bits 16"});
  expect_error<ShapeError>([&] { Publisher(feed.folder / "x").publish(feed.cpu); }, {"no entry"});
  KeyedTable<Adagrad> odd({.width = 3});
  expect_error<ShapeError>([&] { feed.publisher.add("odd", odd); }, {"Publisher::add", "even"});
  expect_error<ShapeError>([&] { feed.publisher.add("items.dropped_keys", feed.bias); },
                           {"clashes"});
  CHECK(files_in(feed.folder.path).empty());

  const Snapshot now = feed.served();
  expect_error<Error>([&] { now.table("bias"); }, {R"(no keyed table "bias")", R"("items")"});
  expect_error<Error>([&] { now.tensor<double>("items"); }, {R"(no tensor "items")"});
  expect_error<Error>([&] { now.tensor<float>("bias"); }, {"F64", "F32"});

  Checkpoint checkpoint;
  checkpoint.add("bias", feed.bias);
  expect_error<FileError>([&] { checkpoint.save(feed.cpu, feed.folder.path); },
                          {"does not replace it"});
  checkpoint.save(feed.cpu, feed.folder / "model");
  Publisher misplaced(feed.folder / "model");
  misplaced.add("bias", feed.bias);
  expect_error<FileError>([&] { misplaced.publish(feed.cpu); },
                          {"rankops feed", "does not replace it"});
  expect_error<FileError>([&] { Subscriber(feed.folder / "model").refresh(feed.cpu); },
                          {"rankops feed"});
}

TEST_CASE("a publisher stops at a version that it did not write", "[feed]") {
  SmallFeed feed;
  feed.served();
  Publisher rival(feed.folder.path, {.replace = true});
  rival.add("bias", feed.bias);
  CHECK(rival.publish(feed.cpu) == 2);
  for (int attempt = 0; attempt < 2; ++attempt) {
    expect_error<FileError>([&] { feed.publisher.publish(feed.cpu); },
                            {"version 2", "one publisher"});
  }
  CHECK(rival.publish(feed.cpu) == 3);
}

TEST_CASE("a publisher whose files were removed writes all again", "[feed]") {
  SmallFeed feed;
  feed.served();
  for (const bool manifest : {false, true}) {
    feed.served();
    fs::remove(manifest ? files_in(feed.folder.path).front() : files_in(feed.folder.path).back());
    feed.served();
    Subscriber fresh(feed.folder.path);
    CHECK((fresh.refresh(feed.cpu) && fresh.snapshot().table("items").size() == 50));
  }
  CHECK(feed.served().version() == 6);
}

}  // namespace rankops::test
