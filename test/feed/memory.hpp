// A server holds the rows that its snapshots can see, and little more.
#pragma once

#include "feed/accidents.hpp"

namespace rankops::test {

/// Adds up what the server's calls do to the resident memory, so that the trainer's does not count.
struct MeasuredServer {
  explicit MeasuredServer(const fs::path& feed) : subscriber(feed) {}

  bool refresh() {
    const Index before = resident_bytes();
    peak_resident_bytes();
    const bool is_new = subscriber.refresh(cpu);
    peak = std::max(peak, bytes + peak_resident_bytes() - before);
    bytes += resident_bytes() - before;
    return is_new;
  }

  void expect_under(double most) const {
    constexpr double buffers = 3e6;
    expect(!counts_resident_memory || static_cast<double>(bytes) < most + buffers,
           std::to_string(bytes) + " bytes are under " + std::to_string(most));
  }

  Cpu cpu;
  Subscriber subscriber;
  Index bytes = 0;
  Index peak = 0;
};

TEST_CASE("a held snapshot keeps its own copy of a row, and no later one", "[feed_memory]") {
  const Folder folder;
  WideModel model;
  model.assign(keys_from(0, 800), 0);
  Publisher publisher(folder.path);
  publisher.add("items", model.table);
  publisher.publish(model.cpu);
  MeasuredServer server(folder.path);
  server.refresh();
  std::optional held = server.subscriber.snapshot();
  for (int version = 1; version <= 30; ++version) {
    model.assign(keys_from(0, 80), static_cast<float>(version));
    publisher.publish(model.cpu);
    server.refresh();
  }
  CHECK_NOTHROW(server.expect_under(960 * WideModel::row_bytes));
  CHECK(detail::element_at<float>(held->table("items").row(0).data(), 0) == 0);

  model.erase(keys_from(0, 700));
  publisher.publish(model.cpu);
  server.refresh();
  held.reset();
  CHECK(!server.refresh());
  CHECK_NOTHROW(server.expect_under(100 * WideModel::row_bytes));
}

TEST_CASE("whole versions of many tables need room for two, and leave one", "[feed_memory]") {
  const Folder folder;
  Cpu cpu;
  std::deque<WideModel> models(8);
  for (WideModel& model : models) model.assign(keys_from(0, 170), 1);
  constexpr double bytes = 8 * 170 * WideModel::row_bytes;
  MeasuredServer server(folder.path);
  for (int version = 0; version < 4; ++version) {
    Publisher publisher(folder.path);
    for (int number = 0; WideModel & model : models)
      publisher.add(std::to_string(number++), model.table);
    publisher.publish(cpu);
    server.refresh();
    CHECK_NOTHROW(server.expect_under(bytes));
  }
  CHECK((!counts_resident_memory || static_cast<double>(server.peak) < 2.3 * bytes));
}

/// A trainer that changes, shrinks and regrows its table, restarts from nothing, and has its feed
/// restored from backups; and a server with snapshots of any age.
class RandomHistory {
 public:
  explicit RandomHistory(Random& random) : random_(random) { restart({}, /*replace=*/false); }

  void take_a_turn() {
    const Index event = random_.between(0, 15);
    if (event == 0 && backed_up_) restore();
    if (event == 1 && model_->rows.size() > 20) restart_from_nothing();
    if (event == 2) model_->erase(any_keys(600));
    model_->erase(any_keys(10));
    model_->assign(any_keys(event == 3 || model_->rows.empty() ? 500 : 40),
                   static_cast<float>(++turns_));
    const Index version = publisher_->publish(model_->cpu);
    if (event == 4 || !backed_up_) back_up();
    if (random_.between(0, 3) == 0) return;

    expect(server_.refresh() && server_.subscriber.snapshot().version() == version,
           "the server takes each new version");
    held_.push_back({server_.subscriber.snapshot(), model_->rows,
                     turns_ + random_.pick<Index>({0, 0, 0, 1, 3, 25})});
    check_snapshots();
    held_.remove_if([this](const Held& held) { return held.until <= turns_; });
  }

 private:
  struct Held {
    Snapshot snapshot;
    WideModel::Rows rows;
    Index until;
  };

  static constexpr Key most_keys = 400;

  Keys any_keys(Index count) {
    const Integers drawn = random_.integers(count, 0, most_keys - 1);
    return {drawn.begin(), drawn.end()};
  }

  void restart(const WideModel::Rows& rows, bool replace) {
    model_.emplace();
    for (const auto& [key, value] : rows) model_->assign({key}, value);
    publisher_.emplace(folder_.path, PublisherOptions{.replace = replace})
        .add("items", model_->table);
  }

  void back_up() {
    replace_directory(backup_.path, folder_.path);
    backed_up_ = model_->rows;
  }

  void restore() {
    server_.refresh();
    replace_directory(folder_.path, backup_.path);
    expect(!server_.refresh(), "a backup is not new");
    restart(*backed_up_, /*replace=*/true);
  }

  void restart_from_nothing() {
    restart({{1, 1.F}}, /*replace=*/false);
    expect_error<FileError>([&] { publisher_->publish(model_->cpu); }, {"would have only 1"});
    restart({}, /*replace=*/true);
  }

  void check_snapshots() {
    expect(!server_.refresh(), "a version is new once");
    held_.push_back({server_.subscriber.snapshot(), model_->rows, 0});
    std::set<const void*> copies;
    for (const Held& held : held_) {
      const ServedTable table = held.snapshot.table("items");
      expect(table.size() == std::ssize(held.rows),
             "a snapshot has as many keys as the trainer had");
      for (Key key = 0; key < most_keys; ++key) {
        const View<const std::uint8_t> row = table.row(key);
        expect(row.present() == held.rows.contains(key), "it has the trainer's keys");
        if (!row.present()) continue;
        for (const Index column : {Index{0}, WideModel::width / 2, WideModel::width - 1}) {
          expect(detail::element_at<float>(row.data(), column) == held.rows.at(key),
                 "it has their rows");
        }
        copies.insert(row.data());
      }
    }
    // A row between gaps has a part of two more pages.
    server_.expect_under(1.4 * static_cast<double>(std::ssize(copies) * WideModel::row_bytes));
  }

  Random& random_;
  Folder folder_;
  Folder backup_;
  std::optional<WideModel> model_;
  std::optional<Publisher> publisher_;
  std::optional<WideModel::Rows> backed_up_;
  MeasuredServer server_{folder_.path};
  std::list<Held> held_;
  Index turns_ = 0;
};

TEST_CASE("a server follows any history of restores and restarts, in the memory that it can see",
          "[feed_memory]") {
  for_seeds(3, [](Random& random) {
    RandomHistory history(random);
    for (int turn = 0; turn < 50; ++turn) history.take_a_turn();
  });
}

}  // namespace rankops::test
