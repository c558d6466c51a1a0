// Keyed tables of any types behind one interface, and a plain map to compare them with.
#pragma once

#include <map>
#include <set>

#include "support/checks.hpp"
#include "support/plain_optimizers.hpp"

namespace rankops::test {

using Key = std::uint64_t;
using Keys = List<Key>;
using Contents = std::map<Key, Values>;

inline IndexView<> view_of_keys(const Keys& keys) { return {keys.data(), {keys.count()}}; }

/// `count` keys: first, first + step, ...
inline Keys keys_from(Key first, Index count, Key step = 1) {
  Keys keys = Keys::zeros(count);
  for (Key& key : keys) key = std::exchange(first, first + step);
  return keys;
}

template <class T>
Values values_of(const View<T>& packed) {
  Values values = Values::zeros(packed.size());
  for (Index at = 0; at < packed.size(); ++at) values[at] = to_double(packed.data()[at]);
  return values;
}

template <class Optimizer, class T>
Contents contents_of(const KeyedTable<Optimizer, T>& table) {
  Contents contents;
  table.for_each([&](Key key, View<const T> row) { contents[key] = values_of(row); });
  expect(std::ssize(contents) == table.size(), "for_each visits size() different keys");
  return contents;
}

/// A table and its `Pulled`. `pull`, `push` and `assign` allocate only what the library does.
class AnyKeyed {
 public:
  virtual ~AnyKeyed() = default;

  virtual void pull(Cpu& cpu, const PullRowsArgs& args) = 0;
  virtual void push(Cpu& cpu, double learning_rate) = 0;
  virtual void stage(const Values& rows, Order order) = 0;
  virtual void assign(Cpu& cpu, const IndexView<>& keys) = 0;  ///< the staged rows
  virtual Index evict(Index idle_steps) = 0;

  virtual Index steps() const = 0;
  virtual Contents contents() const = 0;
  virtual View<const Index> ids() const = 0;
  virtual Values rows() const = 0;
  virtual Values gradients() const = 0;
  virtual void add_gradient(Index element, double value) = 0;

  virtual Values first_row(Key key) const = 0;  ///< as a new table in one process makes it
  virtual void plain_push(const PlainRow& row) const = 0;
  virtual double rounded(double value) const = 0;
  virtual double tolerance() const = 0;
};

inline constexpr double telling_rate = 0.25;

/// With `telling` settings. Without a communicator it makes the calls that take none.
template <class Optimizer, class T, Communicator... Comm>
class Keyed final : public AnyKeyed {
 public:
  explicit Keyed(const KeyedTableOptions& options, Comm&... comm)
      : table_(options), comm_(comm...) {}

  void pull(Cpu& cpu, const PullRowsArgs& args) override {
    pull_rows(cpu, std::get<Comm&>(comm_)..., table_, pulled_, args);
  }

  void push(Cpu& cpu, double learning_rate) override {
    Optimizer optimizer = telling(Optimizer());
    optimizer.learning_rate = learning_rate;
    push_rows(cpu, std::get<Comm&>(comm_)..., table_, pulled_, optimizer);
  }

  void stage(const Values& rows, Order order) override {
    const Index width = table_.options().width;
    staged_ = Tensor<T>({rows.count() / width, width}, rows, order);
  }

  void assign(Cpu& cpu, const IndexView<>& keys) override {
    assign_rows(cpu, std::get<Comm&>(comm_)..., table_, {keys, staged_.view()});
  }

  Index evict(Index idle_steps) override { return table_.evict(idle_steps); }
  Index steps() const override { return table_.steps(); }
  Contents contents() const override { return contents_of(table_); }
  View<const Index> ids() const override { return pulled_.ids(); }
  Values rows() const override { return values_of(pulled_.rows()); }
  Values gradients() const override { return values_of(pulled_.grad_rows()); }

  void add_gradient(Index element, double value) override {
    pulled_.grad_rows().data()[element] += static_cast<SumType<T>>(value);
  }

  Values first_row(Key key) const override {
    KeyedTableOptions options = table_.options();
    options.max_rows = 1;
    KeyedTable<Sgd, T> table(options);
    Pulled<T> pulled;
    Cpu cpu;
    pull_rows(cpu, table, pulled, {.keys = {&key, {1}}});
    return values_of(pulled.rows());
  }

  void plain_push(const PlainRow& row) const override { plain_step(telling(Optimizer()), row); }
  double rounded(double value) const override { return to_double(from_double<T>(value)); }
  double tolerance() const override { return 4 * tolerance_of<T>(); }

 private:
  KeyedTable<Optimizer, T> table_;
  Pulled<T> pulled_;
  Tensor<T> staged_{{0}};
  std::tuple<Comm&...> comm_;
};

/// Makes random calls on one rank's table, and the calls of all ranks on a plain map.
class KeyedTrial {
 public:
  /// Runs a call, perhaps with a fault of its own making, and returns whether it went through.
  using Attempt = std::function<bool(const std::function<void(Cpu&)>& call)>;

  KeyedTrial(AnyKeyed& table, Index width, int rank, int nranks, Random& random)
      : table_(table), width_(width), rank_(rank), nranks_(nranks), random_(random) {}

  void pull(const Attempt& attempt) {
    const bool create = random_.between(0, 5) > 0;
    std::optional<Key> padding;
    if (random_.coin()) padding = any_key();
    const List<Keys> batches = draw_batches();
    const Keys& own = batches[rank_];
    const PullRowsArgs args{view_of_keys(own), create, padding};
    if (!attempt([&](Cpu& cpu) { table_.pull(cpu, args); })) return;

    const Values rows = table_.rows();
    expect_values(table_.gradients(), Values::zeros(rows.count()));
    gradients_.clear();
    may_push_ = true;
    for (int rank = 0; rank < nranks_; ++rank) {
      for (Index at = 0; at < batches[rank].count(); ++at) {
        const Key key = batches[rank][at];
        const Index id = rank == rank_ ? table_.ids().data()[at] : -1;
        if (rank == rank_) expect((id == -1) == (key == padding), "only padding has the id -1");
        if (key == padding) continue;
        if (create && !plain_.contains(key)) make(key, table_.first_row(key));
        if (create) plain_[key].used_at = 2 * steps_ + 1;
        if (rank == rank_) expect_row(rows, id, key);
        add_gradient(key, id);
      }
    }
    std::set<Key> distinct(own.begin(), own.end());
    if (padding) distinct.erase(*padding);
    expect(rows.count() == std::ssize(distinct) * width_, "each distinct key has one row");
  }

  /// Of the last pull that went through.
  void push(const Attempt& attempt) {
    if (!attempt([&](Cpu& cpu) { table_.push(cpu, telling_rate); })) return;
    ++steps_;
    may_push_ = false;
    for (const auto& [key, gradient] : gradients_) {
      if (!plain_.contains(key)) continue;
      Row& row = plain_[key];
      table_.plain_push({width_, row.weights.data(), row.state.data(), gradient.data(),
                         static_cast<double>(steps_)});
      for (double& weight : row.weights) weight = table_.rounded(weight);
      row.used_at = 2 * steps_;
    }
  }

  void assign(const Attempt& attempt) {
    const List<Keys> batches = draw_batches();
    List<Values> rows;
    for (const Keys& keys : batches) rows.push_back(random_.whole(keys.count() * width_));
    table_.stage(rows[rank_], output_order(random_));
    if (!attempt([&](Cpu& cpu) { table_.assign(cpu, view_of_keys(batches[rank_])); })) return;
    for (int rank = 0; rank < nranks_; ++rank) {
      for (auto next = rows[rank].begin(); const Key key : batches[rank]) {
        make(key, {});
        plain_[key].weights.assign(next, next + width_);
        next += width_;
      }
    }
  }

  void evict() {
    const Index idle_steps = random_.between(0, 6);
    const Index first_recent_push = steps_ - idle_steps + 1;
    const Index before = own_rows();
    std::erase_if(plain_,
                  [&](const auto& row) { return row.second.used_at < 2 * first_recent_push; });
    expect(table_.evict(idle_steps) == before - own_rows(), "evict counts the rows that it drops");
  }

  /// A pull and a push, at times with other calls between them.
  void step(const Attempt& attempt) {
    pull(attempt);
    if (random_.between(0, 4) == 0) assign(attempt);
    if (random_.between(0, 4) == 0) evict();
    if (may_push_) push(attempt);
    expect_contents();
  }

  void expect_contents() const {
    const Contents contents = table_.contents();
    expect(table_.steps() == steps_, "steps() counts the pushes");
    expect(std::ssize(contents) == own_rows(), "the table holds this rank's keys");
    for (const auto& [key, weights] : contents) {
      expect_values(weights, plain_.at(key).weights, table_.tolerance());
    }
  }

  static constexpr Index key_count = 40;

 private:
  struct Row {
    Values weights;
    Values state;
    Index used_at;  // 2t during push t, and 2t + 1 after it
  };

  Key any_key() {
    const auto number = static_cast<Key>(random_.between(0, key_count - 1));
    return number % 2 == 0 ? number - 10 : number << 58U;
  }

  List<Keys> draw_batches() {
    List<Keys> batches = List<Keys>::zeros(nranks_);
    for (Keys& keys : batches) {
      for (Index left = random_.between(-3, 12); left > 0; --left) keys.push_back(any_key());
    }
    return batches;
  }

  void make(Key key, const Values& weights) {
    plain_[key] = {weights, Values::zeros(2 * width_), 2 * steps_ + 1};
  }

  void expect_row(const Values& rows, Index id, Key key) const {
    Values row = Values::zeros(width_);
    for (Index column = 0; column < width_; ++column) row[column] = rows[id * width_ + column];
    expect_values(row, plain_.contains(key) ? plain_.at(key).weights : Values::zeros(width_),
                  table_.tolerance());
  }

  /// `id` is −1 for the key of another rank's batch.
  void add_gradient(Key key, Index id) {
    Values& sum = gradients_.try_emplace(key, Values::zeros(width_)).first->second;
    for (Index column = 0; const double term : random_.whole(width_)) {
      if (id >= 0) table_.add_gradient(id * width_ + column, term);
      sum[column++] += term;
    }
  }

  Index own_rows() const {
    return std::ranges::count_if(
        plain_, [&](const auto& row) { return detail::owner_of(row.first, nranks_) == rank_; });
  }

  AnyKeyed& table_;
  Index width_;
  int rank_;
  int nranks_;
  Random& random_;
  std::map<Key, Row> plain_;
  Contents gradients_;
  Index steps_ = 0;
  bool may_push_ = false;
};

/// The `Attempt` that adds no fault.
inline KeyedTrial::Attempt plainly(Cpu& cpu) {
  return [&cpu](const std::function<void(Cpu&)>& call) {
    call(cpu);
    return true;
  };
}

}  // namespace rankops::test
