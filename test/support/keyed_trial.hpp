// Random calls on a keyed table, beside a plain map that says what they must do.
#pragma once

#include <set>

#include "support/keyed.hpp"

namespace rankops::test {

/// With or without admission, and with a limit that is never, or often, reached.
inline KeyedTableOptions any_keyed_options(Random& random) {
  const auto max_rows = random.pick<Index>({dynamic, dynamic, 1, 4, 7, 12});
  return {.width = 1 + any_width(random),
          .seed = 5,
          .init_scale = 0.5,
          .max_rows = max_rows,
          .admit_after = random.between(1, 3),
          .when_full =
              max_rows == dynamic || random.between(0, 3) == 0 ? WhenFull::error : WhenFull::evict};
}

/// The shares of all ranks, by the words of the manual.
struct PlainKeyed {
  struct Entry {
    Index last_use = 0;
    Index count = 0;  // of a waiting key
    Values weights{};
    Values state{};
  };
  using Entries = std::map<Key, Entry>;

  /// A creating pull or an assignment names these keys. New rows get no weights yet. Returns
  /// whether all ranks had room.
  bool name(const std::set<Key>& keys, Index admit_after) {
    for (const Key key : keys) {
      if (!rows.contains(key) && ++waiting[key].count < admit_after) {
        waiting[key].last_use = steps;
        continue;
      }
      waiting.erase(key);
      rows[key].last_use = steps;
    }
    if (options.max_rows == dynamic) return true;
    for (int rank = 0; rank < nranks; ++rank) {
      if (options.when_full == WhenFull::evict) trim(rows, rank, options.max_rows, keys);
      trim(waiting, rank, 4 * options.max_rows, {});
      if (count(rows, rank) > options.max_rows) return false;
    }
    return true;
  }

  void evict(Index idle_steps) {
    const auto is_idle = [&](const auto& entry) {
      return steps - entry.second.last_use >= idle_steps;
    };
    std::erase_if(rows, is_idle);
    std::erase_if(waiting, is_idle);
  }

  Index count(const Entries& entries, int rank) const {
    return std::ranges::count_if(entries,
                                 [&](const auto& entry) { return owns(rank, entry.first); });
  }

  bool owns(int rank, Key key) const { return detail::owner_of(key, nranks) == rank; }

  void trim(Entries& entries, int rank, Index most, const std::set<Key>& staying) const {
    std::map<std::pair<Index, Key>, Key> by_age;
    for (const auto& [key, entry] : entries) {
      if (owns(rank, key) && !staying.contains(key)) {
        by_age[{entry.last_use, detail::tie_breaker(key)}] = key;
      }
    }
    for (Index excess = count(entries, rank) - most; const auto& oldest : by_age) {
      if (excess-- > 0) entries.erase(oldest.second);
    }
  }

  KeyedTableOptions options;
  int nranks = 1;
  Entries rows{};
  Entries waiting{};
  Index steps = 0;
};

/// Makes random calls on one rank's table, and the calls of all ranks on a plain map.
class KeyedTrial {
 public:
  /// Runs a call, perhaps with a fault of its own making, and returns whether it went through.
  using Attempt = std::function<bool(const std::function<void(Cpu&)>& call)>;

  KeyedTrial(AnyKeyed& table, int rank, int nranks, Random& random)
      : table_(table), rank_(rank), random_(random), plain_{table.options(), nranks} {}

  /// A pull and a push, at times with other calls between them.
  void step(const Attempt& attempt) {
    pull(attempt);
    if (random_.between(0, 4) == 0) assign(attempt);
    if (random_.between(0, 4) == 0) erase(attempt);
    if (random_.between(0, 4) == 0) evict();
    if (may_push_) push(attempt);
    expect_contents();
  }

  /// What a checkpoint that is saved now must bring back.
  const PlainKeyed& plain() const { return plain_; }

  /// After the table was loaded from a checkpoint that was saved with this `plain()`.
  void expect_loaded(const PlainKeyed& saved) {
    const int nranks = plain_.nranks;
    plain_ = saved;
    plain_.nranks = nranks;
    may_push_ = false;
    expect_contents();
  }

 private:
  void pull(const Attempt& attempt) {
    const bool create = random_.between(0, 5) > 0;
    std::optional<Key> padding;
    if (random_.coin()) padding = any_key();
    const List<Keys> batches = draw_batches();
    const PullRowsArgs args{view_of_keys(batches[rank_]), create, padding};
    std::set<Key> named = create ? all_of(batches) : std::set<Key>();
    if (padding) named.erase(*padding);
    if (!name(named, plain_.options.admit_after, attempt,
              [&](Cpu& cpu) { table_.pull(cpu, args); }))
      return;
    for (auto& [key, row] : plain_.rows) {
      if (row.weights.empty()) start(key, table_.first_row(key));
    }

    const Values rows = table_.rows();
    expect_values(table_.gradients(), Values::zeros(rows.count()));
    gradients_.clear();
    may_push_ = true;
    for (int rank = 0; rank < plain_.nranks; ++rank) {
      for (Index at = 0; at < batches[rank].count(); ++at) {
        const Key key = batches[rank][at];
        const Index id = rank == rank_ ? table_.ids().data()[at] : -1;
        if (rank == rank_) expect((id == -1) == (key == padding), "only padding has the id -1");
        if (key == padding) continue;
        if (rank == rank_) expect_row(rows, id, key);
        add_gradient(key, id);
      }
    }
    std::set<Key> distinct = all_of({batches[rank_]});
    if (padding) distinct.erase(*padding);
    expect(rows.count() == std::ssize(distinct) * width_, "each distinct key has one row");
  }

  // Of the last pull that went through.
  void push(const Attempt& attempt) {
    if (!attempt([&](Cpu& cpu) { table_.push(cpu, telling_rate); })) return;
    ++plain_.steps;
    may_push_ = false;
    for (const auto& [key, gradient] : gradients_) {
      if (!plain_.rows.contains(key)) continue;
      PlainKeyed::Entry& row = plain_.rows[key];
      table_.plain_push({width_, row.weights.data(), row.state.data(), gradient.data(),
                         static_cast<double>(plain_.steps)});
      for (double& weight : row.weights) weight = table_.rounded(weight);
      row.last_use = plain_.steps;
    }
  }

  void assign(const Attempt& attempt) {
    const List<Keys> batches = draw_batches();
    List<Values> rows;
    for (const Keys& keys : batches) rows.push_back(random_.whole(keys.count() * width_));
    table_.stage(rows[rank_], output_order(random_));
    if (!name(all_of(batches), 1, attempt,
              [&](Cpu& cpu) { table_.assign(cpu, view_of_keys(batches[rank_])); }))
      return;
    for (int rank = 0; rank < plain_.nranks; ++rank) {
      for (auto next = rows[rank].begin(); const Key key : batches[rank]) {
        start(key, Values(next, next + width_));
        next += width_;
      }
    }
  }

  void erase(const Attempt& attempt) {
    const List<Keys> batches = draw_batches();
    Index dropped = 0;
    if (!attempt([&](Cpu& cpu) { dropped = table_.erase(cpu, view_of_keys(batches[rank_])); }))
      return;
    const Index before = own_rows();
    for (const Key key : all_of(batches)) {
      plain_.rows.erase(key);
      plain_.waiting.erase(key);
    }
    expect(dropped == before - own_rows(), "erase_rows counts the rows that it drops");
  }

  void evict() {
    const Index idle_steps = random_.between(0, 6);
    const Index before = own_rows();
    plain_.evict(idle_steps);
    expect(table_.evict(idle_steps) == before - own_rows(), "evict counts the rows that it drops");
  }

  // Makes a call that may make rows, and returns whether it went through.
  bool name(const std::set<Key>& keys, Index admit_after, const Attempt& attempt,
            const std::function<void(Cpu&)>& call) {
    PlainKeyed after = plain_;
    if (!after.name(keys, admit_after)) {
      Cpu cpu;
      expect_error<Error>([&] { call(cpu); }, {"the table is full"});
      return false;
    }
    if (!attempt(call)) return false;
    plain_ = after;
    return true;
  }

  void expect_contents() const {
    const Contents contents = table_.contents();
    expect(table_.steps() == plain_.steps, "steps() counts the pushes");
    expect(std::ssize(contents) == own_rows(), "the table holds this rank's keys");
    expect(table_.waiting() == plain_.count(plain_.waiting, rank_),
           "the right number of keys wait");
    for (const auto& [key, weights] : contents) {
      expect_values(weights, plain_.rows.at(key).weights, table_.tolerance());
    }
  }

  Key any_key() {
    const auto number = static_cast<Key>(random_.between(0, 39));
    return number % 2 == 0 ? number - 10 : number << 58U;
  }

  List<Keys> draw_batches() {
    List<Keys> batches = List<Keys>::zeros(plain_.nranks);
    for (Keys& keys : batches) {
      for (Index left = random_.between(-3, 12); left > 0; --left) keys.push_back(any_key());
    }
    return batches;
  }

  static std::set<Key> all_of(const List<Keys>& batches) {
    std::set<Key> all;
    for (const Keys& keys : batches) all.insert(keys.begin(), keys.end());
    return all;
  }

  void start(Key key, const Values& weights) {
    plain_.rows.at(key) = {plain_.steps, 0, weights, Values::zeros(2 * width_)};
  }

  void expect_row(const Values& rows, Index id, Key key) const {
    const bool has_row = plain_.rows.contains(key);
    expect(table_.found().data()[id] == has_row, "found() says which keys have a row");
    expect_values(Values(rows.begin() + id * width_, rows.begin() + (id + 1) * width_),
                  has_row ? plain_.rows.at(key).weights : Values::zeros(width_),
                  table_.tolerance());
  }

  // `id` is −1 for the key of another rank's batch. A key without a row may have any gradient.
  void add_gradient(Key key, Index id) {
    const Values terms = random_.whole(width_);
    const bool has_row = plain_.rows.contains(key);
    if (has_row) gradients_.try_emplace(key, Values::zeros(width_));
    for (Index column = 0; column < width_; ++column) {
      if (id >= 0)
        table_.add_gradient(id * width_ + column, has_row ? terms[column] : std::nan(""));
      if (has_row) gradients_[key][column] += terms[column];
    }
  }

  Index own_rows() const { return plain_.count(plain_.rows, rank_); }

  AnyKeyed& table_;
  Index width_ = table_.options().width;
  int rank_;
  Random& random_;
  PlainKeyed plain_;
  Contents gradients_;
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
