// Threads that serve while another refreshes. It also runs under TSan.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <deque>
#include <thread>

#include "checkpoint/folder.hpp"
#include "feed/model.hpp"

namespace rankops::test {

TEST_CASE("readers get whole versions during refreshes, however long they hold them",
          "[feed_readers]") {
  const Folder folder;
  constexpr Index steps = 50;
  const Evolution evolution{.keys = 160};
  detail::Alone alone;
  std::optional<EvolvingModel<>> model(std::in_place, alone, folder.path, evolution);
  std::optional<Subscriber> subscriber(std::in_place, folder.path);
  model->go_to(0).publish();
  subscriber->refresh(model->cpu);

  // Relaxed, so that these do not order what the library must order by itself.
  constexpr auto relaxed = std::memory_order_relaxed;
  std::atomic<Index> requests = 0;
  std::atomic<Index> faults = 0;
  std::atomic<bool> stops = false;
  std::vector<Index> keys(static_cast<std::size_t>(evolution.keys + 200));
  for (Index next = 0; Index & key : keys) key = next++;
  const auto serve = [&](Index patience) {
    Cpu cpu;
    std::vector<float> output(keys.size() * Evolution::width);
    std::deque<Snapshot> held;
    while (!stops.load(relaxed)) {
      const Snapshot now = subscriber->snapshot();
      if (!held.empty() && now.version() < held.back().version()) faults.fetch_add(1, relaxed);
      if (held.empty() || now.version() > held.back().version()) held.push_back(now);
      while (held.front().version() < now.version() - patience) held.pop_front();
      const Snapshot& used = requests.fetch_add(1, relaxed) % 2 == 0 ? held.front() : now;
      const ServedTable table = used.table("items");
      keyed_bag_forward(
          cpu,
          {.table = table, .keys = keys, .output = {output, {std::ssize(keys), Evolution::width}}});
      Index found = 0;
      for (std::size_t key = 0; key < keys.size(); ++key) found += output[4 * key + 2] < -1 ? 1 : 0;
      if (found != table.size() || !evolution.holds(used)) faults.fetch_add(1, relaxed);
    }
  };
  {
    const std::jthread brief(serve, 0);
    const std::jthread patient(serve, 15);
    const struct Stopper {
      std::atomic<bool>& flag;
      ~Stopper() { flag = true; }
    } stopper{stops};
    for (Index step = 1; step <= steps; ++step) {
      if (step % 35 == 0) model.emplace(alone, folder.path, evolution);
      model->go_to(step).publish();
      while (requests.load(relaxed) < step) std::this_thread::yield();
      if (step % 5 != 1) subscriber->refresh(model->cpu);
    }
  }
  const Snapshot last = subscriber->snapshot();
  subscriber.reset();
  CHECK(faults == 0);
  CHECK((Evolution::step_of(last) == steps && evolution.holds(last)));
}

TEST_CASE("readers keep their rows while the index grows, and the table is repacked",
          "[feed_readers]") {
  const Folder folder;
  constexpr Index width = 256;
  constexpr Index most = 3000;
  Cpu cpu;
  KeyedTable<Adagrad> table({.width = width});
  Publisher publisher(folder.path);
  publisher.add("items", table);
  publisher.publish(cpu);
  Subscriber subscriber(folder.path);
  subscriber.refresh(cpu);

  std::atomic<Index> faults = 0;
  std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const ServedTable served = subscriber.snapshot().table("items");
      for (Index key = 0; key < most; key += 7) {
        const View<const std::uint8_t> row = served.row(static_cast<std::uint64_t>(key));
        const bool right = key < served.size() ? row.present() && detail::element_at<float>(
                                                                      row.data(), width - 1) == 3
                                               : !row.present();
        if (!right) faults.fetch_add(1, std::memory_order_relaxed);
      }
    }
  });
  const float three = 3;
  for (const Index size :
       std::array<Index, 12>{10, 30, 100, 300, 1000, most, 1500, 500, 100, 50, 40, 200}) {
    std::vector<Index> keys;
    for (Index key = std::min(size, table.size()); key < std::max(size, table.size()); ++key)
      keys.push_back(key);
    if (size < table.size()) {
      erase_rows(cpu, table, {keys});
    } else {
      assign_rows(cpu, table, {keys, {&three, {std::ssize(keys), width}, {0, 0}}});
    }
    publisher.publish(cpu);
    subscriber.refresh(cpu);
    CHECK(subscriber.snapshot().table("items").size() == size);
  }
  reader = {};
  CHECK(faults == 0);
}

}  // namespace rankops::test
