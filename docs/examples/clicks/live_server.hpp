// The threads of a server, which score pages of the keyed click model with whatever version is
// newest.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <iostream>
#include <map>
#include <rankops/feed.hpp>
#include <thread>

#include "keyed_model.hpp"

namespace clicks {

inline constexpr std::array table_names{"queries", "documents"};
inline constexpr std::array dense_names{"fc.weight", "fc.bias", "attention", "head.weight",
                                        "head.bias"};

/// What one thread needs to answer requests.
class Scorer {
 private:
  Machine machine_;
  OneRank one_rank_;

 public:
  /// Returns the sum of the items' losses.
  double score(const rankops::Snapshot& now, const Items<float>& items) {
    if (now.published() != published_) copy_dense_layers(now);  // numbers repeat after a restore
    const View<float> embedded = embedded_.resized({slots, items.count, width});
    for (Index slot = 0; const char* name : table_names) {
      const std::vector<std::uint64_t> keys = keys_of(items, slot);
      rankops::keyed_bag_forward(
          machine_.context,
          {.table = now.table(name), .keys = keys, .output = slot_of(embedded, slot++)});
    }
    return dense.forward(items, embedded, items.count);
  }

  DenseLayers<float, OneRank> dense{machine_, one_rank_};

 private:
  // These layers own their weights, since they can also be trained. A snapshot's can be used in
  // place.
  void copy_dense_layers(const rankops::Snapshot& now) {
    for (auto name = dense_names.begin(); const Parameter<float>* layer : dense.parameters()) {
      const View<float> own = layer->value.view();
      std::copy_n(now.tensor<float>(*name++).reshaped(own.shape()).data(), own.size(), own.data());
    }
    published_ = now.published();
  }

  std::chrono::system_clock::time_point published_;
  Tensor<float> embedded_{machine_};
};

/// How one version did on some pages.
struct Tally {
  double latency(double share) const {
    std::vector<double> sorted = microseconds;
    std::ranges::sort(sorted);
    return sorted[static_cast<std::size_t>(share * static_cast<double>(sorted.size()))];
  }

  double loss = 0;
  std::vector<double> microseconds;
};

/// Each goes round and round its share of the pages, also during a refresh, and takes a snapshot
/// for each page. It reports on the first round that it makes with each version.
class Workers {
 public:
  Workers(const rankops::Subscriber& model, const Log<float>& log, std::vector<Batch> pages,
          int count)
      : model_(model), log_(log), pages_(std::move(pages)) {
    for (int worker = 0; worker < count; ++worker) {
      const rankops::Shard own = rankops::shard_of(std::ssize(pages_), count, worker);
      if (own.size > 0)
        threads_.emplace_back([this, own](const std::stop_token& stop) { serve(stop, own); });
    }
  }

  /// Returns once this version has scored every page.
  Tally await_tally(Index version) {
    std::unique_lock lock(mutex_);
    reported_.wait(lock, [&] { return tallies_[version].microseconds.size() == pages_.size(); });
    return tallies_.extract(version).mapped();
  }

  /// Returns how many requests there were, and how many failed.
  std::pair<Index, Index> stop() {
    threads_.clear();
    return {requests_, failures_};
  }

 private:
  void serve(const std::stop_token& stop, rankops::Shard own) {
    Scorer scorer;
    Tally tally;
    for (Index version = 0, turn = 0; !stop.stop_requested(); ++turn, ++requests_) {
      const Items<float> page = log_[pages_[static_cast<std::size_t>(own.start + turn % own.size)]];
      const auto start = std::chrono::steady_clock::now();
      const rankops::Snapshot now = model_.snapshot();
      const double loss = answer(scorer, now, page);
      const std::chrono::duration<double, std::micro> time =
          std::chrono::steady_clock::now() - start;

      if (std::exchange(version, now.version()) != now.version()) tally = {};
      if (std::ssize(tally.microseconds) == own.size) continue;
      tally.loss += loss;
      tally.microseconds.push_back(time.count());
      if (std::ssize(tally.microseconds) == own.size) report(version, tally);
    }
  }

  double answer(Scorer& scorer, const rankops::Snapshot& now, const Items<float>& page) try {
    return scorer.score(now, page);
  } catch (const rankops::Error& error) {
    if (failures_++ == 0) std::cerr << "a request failed: " << error.what() << '\n';
    return 0;
  }

  void report(Index version, const Tally& own) {
    const std::lock_guard lock(mutex_);
    Tally& all = tallies_[version];
    all.loss += own.loss;
    all.microseconds.insert(all.microseconds.end(), own.microseconds.begin(),
                            own.microseconds.end());
    reported_.notify_one();
  }

  const rankops::Subscriber& model_;
  const Log<float>& log_;
  std::vector<Batch> pages_;
  std::atomic<Index> requests_ = 0, failures_ = 0;
  std::mutex mutex_;
  std::condition_variable reported_;
  std::map<Index, Tally> tallies_;
  std::vector<std::jthread> threads_;
};

}  // namespace clicks
