// Keyed tables on thread ranks alone: their traffic, ranks that are lost, and the long soak.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <deque>
#include <numeric>

#include "support/keyed_soak.hpp"

namespace rankops::test::keyed_threads_tests {
namespace {

using Table = KeyedTable<Adagrad>;

/// Calls `watch` before each exchange, with the bytes that it sends, and its transfers if any.
struct WatchedComm {
  int rank() const { return inner.rank(); }
  int size() const { return inner.size(); }

  void all_gather(Cpu& cpu, const void* send, void* receive, std::span<const Index> bytes) {
    watch((size() - 1) * bytes[static_cast<std::size_t>(rank())], {});
    inner.all_gather(cpu, send, receive, bytes);
  }

  void all_to_all(Cpu& cpu, std::span<const Transfer> transfers) {
    Index sent = 0;
    for (const Transfer& transfer : transfers) sent += transfer.send_bytes;
    watch(sent, transfers);
    inner.all_to_all(cpu, transfers);
  }

  ThreadComm& inner;
  std::function<void(Index bytes, std::span<const Transfer>)> watch = [](Index, auto) {};
};

TEST_CASE("a keyed step sends the bytes that the manual says", "[keyed][threads]") {
  const int nranks = GENERATE(2, 4, 16, 64);
  constexpr Index distinct = 4000;
  constexpr Index width = 16;
  const Index headers = (nranks - 1) * (4 * 392 + 24);
  Integers sent = Integers::zeros(nranks);
  Integers exchanges = Integers::zeros(nranks);
  run_ranks(nranks, [&](ThreadComm& inner) {
    WatchedComm comm{inner, [&](Index bytes, std::span<const Transfer> /*transfers*/) {
                       sent[inner.rank()] += bytes;
                       ++exchanges[inner.rank()];
                     }};
    // Each key comes twice, and a tenth are on every rank.
    Keys keys = keys_from(static_cast<Key>(inner.rank() + 1) << 40U, distinct);
    for (Index at = 0; at < distinct; ++at) {
      if (at % 10 == 0) keys[at] = static_cast<Key>(at);
      keys.push_back(keys[at]);
    }
    Cpu cpu;
    Table table({.width = width, .init_scale = 0, .max_rows = 2 * distinct});
    Pulled<> pulled;
    pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys)});
    push_rows(cpu, comm, table, pulled, Adagrad{0.1});
  });
  const double payload = distinct * (8 + 8 * width);
  const auto most = static_cast<double>(std::ranges::max(sent) - headers);
  const auto all =
      static_cast<double>(std::accumulate(sent.begin(), sent.end(), -nranks * headers));
  CAPTURE(nranks, most / payload);
  CHECK(most < 1.1 * payload);
  CHECK(std::abs(all / ((nranks - 1) * payload) - 1) < 0.02);
  CHECK(exchanges == Integers(exchanges.size(), 8));
}

TEST_CASE("a step on many tables takes the eight exchanges of a step on one", "[keyed][threads]") {
  CHECK_NOTHROW(run_ranks(2, [](ThreadComm& inner) {
    Index exchanges = 0;
    WatchedComm comm{
        inner, [&](Index /*bytes*/, std::span<const Transfer> /*transfers*/) { ++exchanges; }};
    Cpu cpu;
    const Keys keys = keys_from(0, 30);
    std::deque<Table> tables;
    std::deque<Pulled<>> pulled(26);
    std::vector<Pull> pulls;
    std::vector<Push> pushes;
    for (Pulled<>& its : pulled) {
      Table& table = tables.emplace_back(
          KeyedTableOptions{.width = 2, .admit_after = 1 + std::ssize(tables) % 2});
      pulls.emplace_back(table, its, PullRowsArgs{view_of_keys(keys)});
      pushes.emplace_back(table, its, Adagrad{1});
    }
    pull_rows(cpu, comm, pulls);
    push_rows(cpu, comm, pushes);
    expect(exchanges == 8, "there are eight exchanges");
  }));
}

TEST_CASE("a rank that is lost at any exchange leaves the others' tables unchanged",
          "[keyed][threads]") {
  const int last_exchange = GENERATE(range(0, 8));
  std::atomic<int> unharmed = 0;
  const auto body = [&](ThreadComm& inner) {
    WatchedComm comm{inner};
    Cpu cpu;
    Table table({.width = 2});
    Pulled<> old;
    Pulled<> fresh;
    pull_rows(cpu, comm, table, old, {.keys = view_of_keys(keys_from(0, 30))});
    std::fill_n(old.grad_rows().data(), 60, 1.F);
    Contents before = contents_of(table);
    comm.watch = [&, seen = 0](Index /*bytes*/, std::span<const Transfer> /*transfers*/) mutable {
      if (inner.rank() == 1 && seen++ == last_exchange) throw std::domain_error("the cause");
    };
    expect_error<CommError>(
        [&] {
          pull_rows(cpu, comm, table, fresh, {.keys = view_of_keys(keys_from(0, 90))});
          before = contents_of(table);
          push_rows(cpu, comm, table, old, Adagrad{1});
        },
        {"rank 1"});
    unharmed += contents_of(table) == before && table.steps() == 0 ? 1 : 0;
  };
  CHECK_THROWS_AS(run_ranks(3, body), std::domain_error);
  CHECK(unharmed == 2);
}

TEST_CASE("a Pulled gives up the memory that a transfer in flight may use", "[keyed][threads]") {
  static std::span<const Transfer> in_flight[2];  // kept for ever, as a transport might
  static Transfer kept[2];
  CHECK_NOTHROW(run_ranks(2, [&](ThreadComm& inner) {
    WatchedComm comm{inner};
    Cpu cpu;
    Table table({.width = 2});
    Pulled<> pulled;
    pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys_from(0, 30))});
    push_rows(cpu, comm, table, pulled, Adagrad{1});  // after which the scratch is one block
    pull_rows(cpu, comm, table, pulled, {.keys = view_of_keys(keys_from(0, 30))});
    comm.watch = [&](Index /*bytes*/, std::span<const Transfer> transfers) {
      if (transfers.empty()) return;
      in_flight[inner.rank()] = transfers;
      kept[inner.rank()] = transfers[inner.rank() == 0 ? 1 : 0];
      throw InFlightError("lost");
    };
    expect_error<InFlightError>([&] { push_rows(cpu, comm, table, pulled, Adagrad{1}); }, {"lost"});
    expect(!pulled.rows().present() && table.steps() == 1, "the Pulled is empty");
  }));
  for (const Transfer& transfer : kept)
    std::memset(transfer.receive, 0, detail::to_size(transfer.receive_bytes));
}

TEST_CASE("an all_to_all whose ends disagree closes the communicator", "[comm][threads]") {
  CHECK_NOTHROW(run_ranks(2, [](ThreadComm& comm) {
    Cpu cpu;
    char bytes[4] = {};
    List<Transfer> transfers(2);
    transfers[1 - comm.rank()] = {bytes, 1 + comm.rank(), bytes + 2, 1};
    expect_error<CommError>([&] { comm.all_to_all(cpu, transfers); }, {"sends 2", "expects 1"});
    expect(comm.closed(), "the communicator is closed");
  }));
}

TEST_CASE("2,000 keyed steps with faults neither hang nor err", "[keyed][threads]") {
  CHECK_NOTHROW(run_ranks(3, [](ThreadComm& comm) { soak_keyed(comm, 2000); }));
}

}  // namespace
}  // namespace rankops::test::keyed_threads_tests
