// A model whose every value follows from its *step*, so that any mix of two versions shows.
// version-1/ and exchange.py depend on these formulas.
#pragma once

#include <array>
#include <rankops/checkpoint/detail/reals.hpp>
#include <rankops/feed.hpp>

namespace rankops::test {

/// Step s > 0 drops or sets each key k with k % 8 == s % 8, and step 0 sets all.
struct Evolution {
  static constexpr Index width = 4;

  static bool touches(Index step, Index key) { return step == 0 || key % 8 == step % 8; }
  static bool drops(Index step, Index key) { return step > 0 && (key / 8 + step / 8) % 3 == 0; }

  static std::array<float, width> row(Index step, Index key) {
    return {static_cast<float>(step % 1000), static_cast<float>(key), -1.5F, 0};
  }

  /// Whether the snapshot is the model at the step that it names.
  bool holds(const Snapshot& snapshot) const {
    Cpu cpu;
    const Index step = step_of(snapshot);
    const ServedTable table = snapshot.table("items");
    Index size = 0;
    for (Index key = 0; key < keys; ++key) {
      Index last = step;
      while (!touches(last, key)) --last;
      const View<const std::uint8_t> served = table.row(static_cast<std::uint64_t>(key));
      if (served.present() == drops(last, key)) return false;
      if (!served.present()) continue;
      const std::array values = row(last, key);
      std::uint8_t bytes[width + 8];
      quantize_rows(cpu, {{values, {1, width}}, {+bytes, {1, width + 8}}});
      if (!std::ranges::equal(bytes, std::span(served.data(), detail::to_size(served.size()))))
        return false;
      ++size;
    }
    const View<const float> weight = snapshot.tensor<float>("weight");
    for (Index at = 0; at < 10; ++at) {
      if (weight.data()[at] != static_cast<float>(step + at)) return false;
    }
    return table.size() == size && weight.shape() == Shape{2, 5};
  }

  static Index step_of(const Snapshot& snapshot) { return *snapshot.tensor<Index>("step").data(); }

  Index keys = 128;
};

/// One rank's share of that model, and its publisher of 8-bit rows.
template <Communicator C = detail::Alone>
class EvolvingModel {
 public:
  EvolvingModel(C& comm, const std::filesystem::path& directory, const Evolution& evolution = {})
      : publisher(directory, {.bits = 8}), comm_(comm), evolution_(evolution) {
    publisher.add("step", View<Index>(&step_, {}));
    publisher.add("weight", View<float>(weight_, {2, columns_.size}, {5, 1}), {.sharded_axis = 1});
    publisher.add("items", table);
  }

  EvolvingModel(const EvolvingModel&) = delete;
  EvolvingModel& operator=(const EvolvingModel&) = delete;

  EvolvingModel& go_to(Index step) {
    // The last eight steps overwrite all before them.
    for (step_ = std::max(step_, step - 8); step_ < step;) take_step(++step_);
    for (Index at = 0; at < 10; ++at) weight_[at] = static_cast<float>(step + columns_.start + at);
    return *this;
  }

  Index publish() { return publisher.publish(cpu, comm_); }

  Cpu cpu;
  KeyedTable<Adagrad> table{{.width = Evolution::width}};
  Publisher publisher;

 private:
  void take_step(Index step) {
    std::vector<Index> dropped;
    std::vector<Index> keys;
    std::vector<float> rows;
    for (Index key = 0; comm_.rank() == 0 && key < evolution_.keys; ++key) {
      if (!Evolution::touches(step, key)) continue;
      (Evolution::drops(step, key) ? dropped : keys).push_back(key);
      for (const float value : Evolution::row(step, key)) {
        if (!Evolution::drops(step, key)) rows.push_back(value);
      }
    }
    erase_rows(cpu, comm_, table, {dropped});
    assign_rows(cpu, comm_, table, {keys, {rows, {std::ssize(keys), Evolution::width}}});
  }

  C& comm_;
  Evolution evolution_;
  Shard columns_ = shard_of(5, comm_.size(), comm_.rank());
  Index step_ = -1;
  float weight_[10] = {};
};

}  // namespace rankops::test
