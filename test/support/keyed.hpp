// Keyed tables of any types behind one interface.
#pragma once

#include <map>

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

/// A table and its `Pulled`. Its calls allocate only what the library does.
class AnyKeyed {
 public:
  virtual ~AnyKeyed() = default;

  virtual void pull(Cpu& cpu, const PullRowsArgs& args) = 0;
  virtual void push(Cpu& cpu, double learning_rate) = 0;
  virtual void stage(const Values& rows, Order order) = 0;
  virtual void assign(Cpu& cpu, const IndexView<>& keys) = 0;  ///< the staged rows
  virtual Index erase(Cpu& cpu, const IndexView<>& keys) = 0;
  virtual Index evict(Index idle_steps) = 0;

  virtual const KeyedTableOptions& options() const = 0;
  virtual Index waiting() const = 0;
  virtual Index steps() const = 0;
  virtual Contents contents() const = 0;
  virtual View<const Index> ids() const = 0;
  virtual View<const bool> found() const = 0;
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

  Index erase(Cpu& cpu, const IndexView<>& keys) override {
    return erase_rows(cpu, std::get<Comm&>(comm_)..., table_, {keys});
  }

  KeyedTable<Optimizer, T>& table() { return table_; }
  const KeyedTableOptions& options() const override { return table_.options(); }
  Index waiting() const override { return table_.waiting(); }
  View<const bool> found() const override { return pulled_.found(); }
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
    options.admit_after = 1;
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

}  // namespace rankops::test
