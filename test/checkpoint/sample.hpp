// One rank's share of a model whose every value follows from its place and from a *generation*, so
// that any mix of two saves shows. version-1/ and exchange.py depend on these formulas.
#pragma once

#include <functional>
#include <memory>
#include <rankops/checkpoint/checkpoint.hpp>

namespace rankops::test {

/// A whole number that every type holds exactly.
template <class T>
T sample_value(Index generation, Index element) {
  const Index value = (7 * element + 3 * generation) % 101;
  if constexpr (std::same_as<T, bool>) {
    return value % 2 == 1;
  } else if constexpr (std::unsigned_integral<T>) {
    return static_cast<T>(value);
  } else {
    return static_cast<T>(static_cast<float>(value - 50));
  }
}

inline std::uint64_t sample_key(Index generation, Index number) {
  if (number < 2) return number == 0 ? 0 : ~std::uint64_t{0};
  return 0x9E3779B97F4A7C15U * static_cast<std::uint64_t>(number + generation);
}

class Sample {
 public:
  explicit Sample(int its_rank = 0, int its_nranks = 1) : rank(its_rank), nranks(its_nranks) {}

  /// A replicated tensor, a sharded one, and a table.
  Sample& small() {
    return tensor<double>("bias", {3})
        .tensor<float>("weight", {2, 3, 7}, 2)
        .table<RowwiseAdagrad, float>("items", 2, {});
  }

  /// Every stored type. NumPy has no bf16.
  Sample& all_tensors(bool with_bf16 = true) {
    tensor<bool>("BOOL", {2, 3}).tensor<std::uint8_t>("U8", {5}, 0);
    tensor<std::uint16_t>("U16", {2, 3}, 1).tensor<std::uint32_t>("U32", {1, 2}, 0);
    tensor<std::uint64_t>("U64", {}).tensor<std::int8_t>("I8", {3, 0}, 0);
    tensor<std::int16_t>("I16", {3}).tensor<std::int32_t>("I32", {2, 4, 3}, 1);
    tensor<std::int64_t>("I64", {4}).tensor<Float16>("F16", {4, 2}, 0);
    if (with_bf16) tensor<BFloat16>("BF16", {2, 5}, 1);
    tensor<float>("F32", {2, 3, 7}, 2);
    return tensor<double>("F64", {3, 2}).tensor<std::int8_t>("größe/\"1\"\n", {2});
  }

  /// Every optimiser.
  Sample& all_tables() {
    table<Sgd, float>("Sgd", 3, {0}).table<Adagrad, double>("Adagrad", 2, {2});
    table<RowwiseAdagrad, Float16>("RowwiseAdagrad", 3, {});
    return table<Adam, BFloat16>("Adam", 3, {2, 3}).table<Ftrl, float>("Ftrl", 1, {2, 1});
  }

  template <class T>
  Sample& tensor(const std::string& name, const Shape& whole, std::optional<int> axis = {}) {
    const std::vector<Index> places = own_places(whole, axis);
    const std::shared_ptr<T[]> data(new T[places.size() + 1]());
    Shape shape = whole;
    if (axis) shape[*axis] = shard_of(whole[*axis], nranks, rank).size;
    checkpoint.add(name, View<T>(data.get(), shape), {.sharded_axis = axis});
    const auto due = [places](Index generation) { return values<T>(generation, places); };
    const std::size_t bytes = places.size() * sizeof(T);
    entries_.push_back(
        {[=](Index generation) {
           due(generation).copy(reinterpret_cast<char*>(data.get()), bytes);
         },
         [=](Index generation) { return due(generation) == bytes_of(data.get(), bytes); }});
    return *this;
  }

  /// `state` is the shape of one row's.
  template <class Optimizer, class T>
  Sample& table(const std::string& name, Index width, const Shape& state, Index keys = 11) {
    const auto own = std::make_shared<KeyedTable<Optimizer, T>>(KeyedTableOptions{.width = width});
    checkpoint.add(name, *own);
    const TableRule rule{width,     View<char>(nullptr, state).size(),
                         keys,      {rank, nranks},
                         values<T>, values<SumType<T>>};
    entries_.push_back({[=](Index generation) {
                          rule.fill(*detail::KeyedAccess::borrow(*own).writable(), generation);
                        },
                        [=](Index generation) {
                          return rule.holds(*detail::KeyedAccess::borrow(*own), generation);
                        }});
    return *this;
  }

  Sample& fill(Index generation) {
    for (const Entry& entry : entries_) entry.fill(generation);
    return *this;
  }

  /// Bit for bit.
  bool holds(Index generation) const {
    return std::ranges::all_of(entries_,
                               [&](const Entry& entry) { return entry.holds(generation); });
  }

  int rank;
  int nranks;
  Checkpoint checkpoint;

 private:
  struct Entry {
    std::function<void(Index generation)> fill;
    std::function<bool(Index generation)> holds;
  };

  static std::string bytes_of(const void* data, std::size_t count) {
    return {static_cast<const char*>(data), count};
  }

  template <class T>
  static std::string values(Index generation, const std::vector<Index>& places) {
    std::string bytes;
    for (const Index place : places) {
      const T value = sample_value<T>(generation, place);
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
    return bytes;
  }

  // The row-major numbers, in the whole tensor, of this rank's elements.
  std::vector<Index> own_places(const Shape& whole, std::optional<int> axis) const {
    const View<char> all(nullptr, whole);
    const Shard shard = axis ? shard_of(whole[*axis], nranks, rank) : Shard{0, 1};
    std::vector<Index> places;
    for (Index place = 0; place < all.size(); ++place) {
      const Index along = axis ? place / all.stride(*axis) % whole[*axis] : 0;
      if (along >= shard.start && along < shard.start + shard.size) places.push_back(place);
    }
    return places;
  }

  // Key number n has row n of a tensor of the generation, the state in row n of one of the next
  // generation, and has been idle for n % 5 steps.
  struct TableRule {
    using Values = std::string (*)(Index, const std::vector<Index>&);

    struct Row {
      std::uint64_t key = 0;
      std::string weights;
      std::string state;
      Index idle = 0;

      detail::KeyedPiece piece() { return {&key, weights.data(), state.data(), &idle}; }
      bool operator==(const Row&) const = default;
    };

    std::map<std::uint64_t, Row> own_rows(Index generation) const {
      const auto run = [](Index number, Index count) {
        std::vector<Index> places;
        for (Index at = 0; at < count; ++at) places.push_back(number * count + at);
        return places;
      };
      std::map<std::uint64_t, Row> rows;
      for (Index number = 0; number < keys; ++number) {
        const std::uint64_t key = sample_key(generation, number);
        if (detail::owner_of(key, placement.nranks) != placement.rank) continue;
        rows[key] = {key, weights(generation, run(number, width)),
                     states(generation + 1, run(number, state_size)), number % 5};
      }
      return rows;
    }

    static std::uint64_t seed(Index generation) { return ~static_cast<std::uint64_t>(generation); }

    void fill(detail::KeyedStore& rows, Index generation) const {
      rows.reserve_import("Sample", keys);
      rows.restart(seed(generation), generation + 4, placement);
      for (auto& [key, row] : own_rows(generation)) rows.import_rows(1, row.piece());
    }

    bool holds(const detail::KeyedStore& rows, Index generation) const {
      Cpu cpu;
      detail::Workspace work(cpu);
      std::map<std::uint64_t, Row> found;
      for (Index record = 0; record < rows.size(); ++record) {
        Row row{0, std::string(static_cast<std::size_t>(rows.format().weights), '?'),
                std::string(static_cast<std::size_t>(rows.format().state), '?')};
        rows.export_rows(record, 1, row.piece());
        Index indexed = -1;
        rows.find(work, &row.key, 1, &indexed);
        if (indexed != record) return false;
        found[row.key] = row;
      }
      return found == own_rows(generation) && rows.options().seed == seed(generation) &&
             rows.steps() == generation + 4;
    }

    Index width;
    Index state_size;
    Index keys;
    detail::Placement placement;
    Values weights;
    Values states;
  };

  std::vector<Entry> entries_;
};

}  // namespace rankops::test
