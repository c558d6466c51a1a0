// Training steps on bags with row-wise Adagrad, on a keyed table and on a plain one.
#pragma once

#include "problems.hpp"
#include "rankops/rankops.hpp"

namespace rankops::bench {

inline constexpr RowwiseAdagrad keyed_optimizer{.learning_rate = learning_rate};
using Keyed = KeyedTable<RowwiseAdagrad>;

inline std::uint64_t key_of(Index id) { return detail::mixed_bits(id + 1); }

/// Makes the rows of key_at(0) to key_at(count − 1), in that order.
template <class... Comm>
void fill(Cpu& cpu, Keyed& table, Index count, std::uint64_t (*key_at)(Index), Comm&... comm) {
  Pulled<> pulled;
  Buffer<std::uint64_t> keys;
  for (Index next = 0; next < count; keys.clear()) {
    while (next < count && keys.size() < 100'000) keys.push_back(key_at(next++));
    pull_rows(cpu, comm..., table, pulled, {.keys = {keys.data(), {keys.size()}}});
  }
}

/// Several batches, taken in turn so that each call has fresh ids. Each consists of `parts` batches
/// of the table's size, of which this holds those from `first_part` on, `own_parts` in all.
struct Batches {
  static constexpr Index in_turn = 16;

  explicit Batches(const TableSize& size, Index parts = 1, Index first_part = 0,
                   Index own_parts = 1)
      : count(own_parts * size.count),
        stride(parts * size.count),
        start(first_part * size.count),
        ids(random_ids(in_turn * stride, size.vocab_size, size.spread)),
        keys(ids) {
    std::ranges::transform(ids, keys.begin(), key_of);
    for (Index part = 0; part < own_parts; ++part) {
      for (const Index offset : random_bags(size.count)) {
        if (offset > 0) offsets.push_back(part * size.count + offset);
      }
    }
    const Buffer<float> of_part = random_values<float>(bags() / own_parts * size.width);
    for (Index part = 0; part < own_parts; ++part) {
      grad_output.insert(grad_output.end(), of_part.begin(), of_part.end());
    }
    output = grad_output;
  }

  Index bags() const { return std::ssize(offsets) - 1; }
  IndexView<> offsets_view() const { return {offsets.data(), {bags() + 1}}; }
  View<float> bags_view(Buffer<float>& values) const {
    return {values.data(), {bags(), std::ssize(values) / bags()}};
  }
  IndexView<> batch(const Buffer<Index>& all, Index turn) const {
    return {&all[turn % in_turn * stride + start], {count}};
  }

  Index count;
  Index stride;
  Index start;
  Buffer<Index> ids;
  Buffer<Index> keys;
  Buffer<Index> offsets{0};
  Buffer<float> grad_output;
  Buffer<float> output;
};

/// What a step pulls and pushes.
enum class Form : std::uint8_t { bags, rows };

/// Every id of the vocabulary has a row, so no step meets a new key.
class KeyedStep {
 public:
  template <class... Comm>
  KeyedStep(Cpu& cpu, const TableSize& size, Batches& batches, Comm&... comm)
      : table({.width = size.width}), batches_(batches) {
    fill(cpu, table, size.vocab_size, key_of, comm...);
  }

  /// With `pull_bags` and `push_bags`, or with a pull of rows, both passes of bags, and a push.
  template <class... Comm>
  void run(Form form, Cpu& cpu, Comm&... comm) {
    pull_rows(cpu, comm..., std::array{next_pull(form)});
    pool(form, cpu);
    push_rows(cpu, comm..., std::array{push(form)});
  }

  // The three parts of a step.

  Pull next_pull(Form form) {
    Batches& b = batches_;
    const IndexView<> keys = b.batch(b.keys, turn_++);
    if (form == Form::rows) return {table, pulled_, {.keys = keys}};
    return {
        table, pulled_,
        PullBagsArgs<>{.keys = keys, .offsets = b.offsets_view(), .output = b.bags_view(b.output)}};
  }

  void pool(Form form, Cpu& cpu) {
    if (form == Form::bags) return;
    Batches& b = batches_;
    embedding_bag_forward(cpu, {.table = pulled_.rows(),
                                .ids = pulled_.ids(),
                                .offsets = b.offsets_view(),
                                .output = b.bags_view(b.output)});
    embedding_bag_backward(cpu, {.ids = pulled_.ids(),
                                 .offsets = b.offsets_view(),
                                 .grad_output = b.bags_view(b.grad_output),
                                 .grad_table = add_to(pulled_.grad_rows())});
  }

  Push push(Form form) {
    if (form == Form::rows) return {table, pulled_, keyed_optimizer};
    Batches& b = batches_;
    return {table,
            pulled_,
            {.offsets = b.offsets_view(), .grad_output = b.bags_view(b.grad_output)},
            keyed_optimizer};
  }

  Keyed table;

 private:
  Batches& batches_;
  Pulled<> pulled_;
  Index turn_ = 0;
};

}  // namespace rankops::bench
