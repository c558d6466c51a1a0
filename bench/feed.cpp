// A feed whose versions each change 1% of the keys. The files lie in the working directory, so that
// its file system is the one that is measured.
#include <malloc.h>

#include <rankops/feed.hpp>

#include "keyed_step.hpp"
#include "meters.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

namespace fs = std::filesystem;

constexpr int versions = 200;

/// A trainer whose table has the keys of the ids below `size`, and its server.
class Feed {
 public:
  /// The row of id i is row i % `distinct` of `rows`.
  Feed(Index size, Index width, const float* rows, Index distinct)
      : table_({.width = width}), size_(size), width_(width), rows_(rows), distinct_(distinct) {
    fs::remove_all(directory);
    publisher.add("items", table_);
    std::vector<Index> ids;
    for (Index id = 0; id < size; ++id) {
      ids.push_back(id);
      if (std::ssize(ids) == size / 100 || id + 1 == size) assign(std::exchange(ids, {}));
    }
  }

  ~Feed() { fs::remove_all(directory); }

  /// Assigns 0.9% of the rows. It drops 0.1%, unless this is the `last` time, and makes those again
  /// that it dropped before. Returns the bytes of those keys and rows.
  Index change(bool last = false) {
    std::vector<Index> ids(size_ / 100);
    for (Index& id : ids) id = static_cast<Index>(random_() % size_);
    std::ranges::copy(dropped_, ids.begin());
    std::vector<Index> drawn(ids.end() - std::ssize(ids) / 10, ids.end());
    ids.resize(ids.size() - drawn.size());
    assign(ids);
    dropped_ = last ? std::vector<Index>() : drawn;
    const std::vector<std::uint64_t> keys = keys_of(dropped_);
    const Index drops = erase_rows(cpu, table_, {keys});
    std::ranges::sort(ids);
    return (std::unique(ids.begin(), ids.end()) - ids.begin()) *
               (8 + quantized_row_bytes(width_, 8)) +
           8 * drops;
  }

  static std::vector<std::uint64_t> keys_of(std::span<const Index> ids) {
    std::vector<std::uint64_t> keys;
    for (const Index id : ids) keys.push_back(key_of(id));
    return keys;
  }

  const fs::path directory = "feed-bench";
  Cpu cpu;
  Publisher publisher{directory, {.bits = 8}};
  Subscriber subscriber{directory};

 private:
  void assign(const std::vector<Index>& ids) {
    staged_.clear();
    for (const Index id : ids) {
      const float* const row = rows_ + id % distinct_ * width_;
      staged_.insert(staged_.end(), row, row + width_);
    }
    const std::vector<std::uint64_t> keys = keys_of(ids);
    assign_rows(cpu, table_, {keys, {staged_, {keys.size(), width_}}});
  }

  KeyedTable<Sgd> table_;
  Index size_;
  Index width_;
  const float* rows_;
  Index distinct_;
  std::mt19937_64 random_;
  std::vector<Index> dropped_;
  std::vector<float> staged_;
};

/// The row's time is that of a publish of changes.
void race_versions(benchmark::State& state, Index size, Index width) {
  const Buffer<float> rows = random_values<float>(10'000 * width);
  Feed feed(size, width, rows.data(), 10'000);
  const auto publish = [&] { feed.publisher.publish(feed.cpu); };
  const auto refresh = [&] { feed.subscriber.refresh(feed.cpu); };
  feed.change();
  const double whole_publish = seconds_of(publish);
  // All that the process holds from here on counts as the server's.
  malloc_trim(0);
  const double trainer_kib = status_kib("VmRSS:");
  const double whole_refresh = seconds_of(refresh);
  const double first_kib = status_kib("VmRSS:") - trainer_kib;

  std::vector<double> publishes, refreshes, shares;
  double peak_kib = first_kib;
  for (int version = 0; version < versions; ++version) {
    const Index changed = feed.change();
    publishes.push_back(seconds_of(publish));
    malloc_trim(0);
    const double before = status_kib("VmRSS:") - trainer_kib;
    peak_kib =
        std::max(peak_kib, before + peak_kib_of([&] { refreshes.push_back(seconds_of(refresh)); }));
    const Index bytes =
        feed.subscriber.snapshot().bytes_read() + fs::file_size(feed.directory / "manifest.json");
    shares.push_back(static_cast<double>(bytes) / changed);
  }
  for ([[maybe_unused]] const auto once : state) state.SetIterationTime(quantile(publishes, 0.5));
  state.counters["refresh µs"] = 1e6 * quantile(refreshes, 0.5);
  state.counters["a whole publish"] = whole_publish / quantile(publishes, 0.5);
  state.counters["a whole refresh"] = whole_refresh / quantile(refreshes, 0.5);
  state.counters["of the changed keys and rows"] = quantile(shares, 0.5);
  state.counters["of the first memory"] = peak_kib / first_kib;
  state.counters["bytes a key"] = 1024 * peak_kib / size - quantized_row_bytes(width, 8);
}

/// A page here is only its bags, which is the part that a refresh can disturb. The versions are
/// published beforehand, and their manifests put in place one by one, so that there is always a new
/// one.
void race_pages(benchmark::State& state, Index size, Index width) {
  constexpr int rounds = 5;
  constexpr int versions_in_a_round = 20;
  const Buffer<float> rows = random_values<float>(10'000 * width);
  Feed feed(size, width, rows.data(), 10'000);
  const fs::path manifest = feed.directory / "manifest.json";
  const auto kept = [&](int version) { return feed.directory / std::to_string(version); };
  for (int version = 0; version <= rounds * versions_in_a_round; ++version) {
    feed.change();
    feed.publisher.publish(feed.cpu);
    fs::copy(manifest, kept(version));
  }
  int next = 0;
  const auto refresh = [&] {
    fs::rename(kept(next++), manifest);
    feed.subscriber.refresh(feed.cpu);
  };
  refresh();

  const Buffer<Index> offsets = random_bags(20 * PageProblem::slots * PageProblem::items);
  const std::vector<std::uint64_t> keys =
      Feed::keys_of(draw_ids(1000 * offsets.back(), size, Spread::zipf));
  Buffer<float> output((offsets.size() - 1) * width);
  Cpu cpu;
  Index turn = 0;
  const auto page = [&] {
    keyed_bag_forward(cpu, {.table = feed.subscriber.snapshot().table("items"),
                            .keys = {&keys[turn++ % 1000 * offsets.back()], {offsets.back()}},
                            .offsets = offsets,
                            .output = view(output, {offsets.size() - 1, width})});
  };
  std::vector<double> quiet, ratios;
  for (int round = 0; round < rounds; ++round) {
    std::vector<double> during, without;
    std::atomic<bool> refreshes = true;
    std::jthread refresher([&] {
      for (int version = 0; version < versions_in_a_round; ++version) refresh();
      refreshes = false;
    });
    while (refreshes || during.empty()) during.push_back(seconds_of(page));
    while (without.size() < during.size()) without.push_back(seconds_of(page));
    quiet.push_back(quantile(without, 0.99));
    ratios.push_back(quantile(during, 0.99) / quiet.back());
  }
  for ([[maybe_unused]] const auto once : state) state.SetIterationTime(quantile(quiet, 0.5));
  state.counters["during refreshes"] = quantile(ratios, 0.5);
}

void race_bags(benchmark::State& state, const TableSize& size, int threads) {
  Buffer<Index> found(size.count);  // Boost writes the ids that PyTorch then reads
  TableProblem p{size, found};
  const ServedTable table = [&] {
    Feed feed(size.vocab_size, size.width, p.table.data(), size.vocab_size);
    for (int version = 0; version <= versions; ++version) {
      feed.change(/*last=*/version == versions);
      feed.publisher.publish(feed.cpu);
      feed.subscriber.refresh(feed.cpu);
    }
    return feed.subscriber.snapshot().table("items");
  }();
  const std::vector<std::uint64_t> keys =
      Feed::keys_of(random_ids(TableProblem::batches * size.count, size.vocab_size, size.spread));
  Buffer<Index> turn{0};
  const auto next_keys = [&] { return &keys[turn[0]++ % TableProblem::batches * size.count]; };

  Cpu cpu = context(threads);
  const auto ours = [&] {
    keyed_bag_forward(cpu, {.table = table,
                            .keys = {next_keys(), {size.count}},
                            .offsets = p.offsets,
                            .output = view(p.pooled, {p.bags, p.width})});
  };
  const Buffer<std::uint8_t> bytes = quantized_table(p, 8);
  const Contender pool = pytorch::quantized_bag(p, bytes, 8);
  const auto find = boost_numbering(size.vocab_size, key_of, threads);
  const auto theirs = [&] {
    find(next_keys(), size.count, found.data());
    p.turn[0] = 0;
    pool.run();
  };
  race(state, ours, {{"Boost and PyTorch", theirs, pool.publish}}, {turn, p.pooled});
}

}  // namespace
}  // namespace rankops::bench

int main(int argc, char** argv) {
  using namespace rankops::bench;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  for (const rankops::Index size : {20'000'000, 2'000'000}) {
    const std::string group = size > 2'000'000 ? "main" : "scale";
    const std::string shape = label({size, 16}) + "/threads:1";
    add_one_row(group + "/feed versions/" + shape,
                [=](benchmark::State& state) { race_versions(state, size, 16); });
    add_one_row(group + "/feed page/" + shape,
                [=](benchmark::State& state) { race_pages(state, size, 16); });
  }
  for_tables([](const std::string& group, const TableSize& size) {
    add_row(group + "/feed bags/" + label(size),
            [=](benchmark::State& state, int threads) { race_bags(state, size, threads); });
  });
  benchmark::RunSpecifiedBenchmarks();
}
