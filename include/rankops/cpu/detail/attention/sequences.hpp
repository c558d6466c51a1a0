// The checked sequences of a call of attention, and how their work is shared between threads.
#pragma once

#include "rankops/cpu/detail/tensors/ragged.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/sequence_attention.hpp"

namespace rankops::detail {

/// The rows of one head, from one row on, of a tensor [N, H, …] whose last axis has a stride of 1.
/// Null for a tensor that is absent.
template <class T>
AdjacentRows<T> rows_of_head(const View<T>& tensor, Index first, Index head) {
  if (!tensor.present()) return {};
  return {tensor.data() + first * tensor.stride(0) + head * tensor.stride(1), tensor.stride(0)};
}

/// Some pairs of queries and keys, of one head of one sequence.
struct AttentionTask {
  Index sequence;
  Index head;
  Range queries;
  Range keys;
  bool writes_queries = true;  // their outputs or their gradients
  bool writes_keys = true;
};

template <class Real>
class Sequences {
 public:
  /// Throws an `IndexError` for bad offsets or candidates.
  template <class Args>
  Sequences(Workspace& work, const char* op, const Args& args)
      : work_(work),
        count_(args.query_offsets.size() - 1),
        causal_(args.causal),
        softmax_(args.weighting == Weighting::softmax),
        scale_(static_cast<Real>(scale_of(args))) {
    queries_ = checked_offsets(work, op, args.query_offsets, {args.query.shape()[0], count_},
                               {"query_offsets", "queries", "sequences"});
    keys_ = args.key_offsets.present()
                ? checked_offsets(work, op, args.key_offsets, {args.key.shape()[0], count_},
                                  {"key_offsets", "keys", "sequences"})
                : queries_;
    if (args.candidates.present()) read_candidates(op, args.candidates);
    query_ = staged_input<Real>(work, args.query, Need::unit_stride);
    key_ = staged_input<Real>(work, args.key, Need::unit_stride);
    value_ = staged_input<Real>(work, args.value, Need::unit_stride);
  }

  AttendedHead<Real> head_of(Index sequence, Index head) const {
    const Index keys = keys_[sequence].size();
    return {.queries = queries_[sequence].size(),
            .keys = keys,
            .history = keys - (candidates_ != nullptr ? candidates_[sequence] : 0),
            .key_width = key_.shape()[2],
            .value_width = value_.shape()[2],
            .query = rows_of_head(query_, queries_[sequence].begin, head),
            .key = rows_of_head(key_, keys_[sequence].begin, head),
            .value = rows_of_head(value_, keys_[sequence].begin, head),
            .scale = scale_,
            .causal = causal_,
            .softmax = softmax_};
  }

  /// A task's rows of a tensor that has one for each query, or for each key.
  template <class T>
  AdjacentRows<T> of_queries(const View<T>& tensor, const AttentionTask& task) const {
    return rows_of_head(tensor, queries_[task.sequence].begin, task.head);
  }

  template <class T>
  AdjacentRows<T> of_keys(const View<T>& tensor, const AttentionTask& task) const {
    return rows_of_head(tensor, keys_[task.sequence].begin, task.head);
  }

  Upcoming<Real> upcoming(const AttentionTask* task,
                          const View<const Real>& grad_output = {}) const {
    if (task == nullptr) return {};
    const Index query = queries_[task->sequence].begin + task->queries.begin;
    const Index key = keys_[task->sequence].begin + task->keys.begin;
    return {
        lesser(task->queries.size(), band_queries), task->keys.size(),
        rows_of_head(query_, query, task->head),    rows_of_head(grad_output, query, task->head),
        rows_of_head(key_, key, task->head),        rows_of_head(value_, key, task->head)};
  }

  /// Calls run(task, its thread's next task or null, scratch) in parallel for each band of queries.
  template <std::invocable<const AttentionTask&, const AttentionTask*, Real*> Run>
  void for_each_band(const Run& run) {
    plan([&](const AttentionTask& whole, const AttendedHead<Real>& head) {
      add_query_bands(whole, head);
    });
    run_tasks(run);
  }

  /// The same for whole heads. One that would keep its thread far longer than the others is cut
  /// into bands of queries and bands of keys instead, both of which then compute the weights.
  template <std::invocable<const AttentionTask&, const AttentionTask*, Real*> Run>
  void for_each_head(const Run& run) {
    const auto add_whole = [&](const AttentionTask& whole, const AttendedHead<Real>& head) {
      add(whole, head);
    };
    plan(add_whole);
    const Index most = costs_[planned_] / work_.threads() * 3 / 2;
    if (work_.threads() > 1) {
      plan([&](const AttentionTask& whole, const AttendedHead<Real>& head) {
        if (head.keys <= band_queries || cost_of(whole, head) <= most)
          return add_whole(whole, head);
        add_query_bands(whole, head);
        for (Index band = 0; band * band_queries < head.keys; ++band) {
          add({whole.sequence, whole.head, whole.queries, nth_range(band, band_queries, head.keys),
               false, true},
              head);
        }
      });
    }
    run_tasks(run);
  }

 private:
  void read_candidates(const char* op, const IndexView<Host>& view) {
    candidates_ = read_bits(work_, view);
    for (Index at = 0; at < count_; ++at) {
      const Index keys = keys_[at].size();
      if (is_below(candidates_[at], keys + 1)) continue;
      fail<IndexError>(op, "candidates[", at, "] is ", value_at(view, at),
                       ", but must lie in [0, the keys of its sequence] = [0, ", keys, ']');
    }
  }

  // Makes the list of tasks anew, by add_tasks(all pairs of a head, that head).
  template <class AddTasks>
  void plan(const AddTasks& add_tasks) {
    const Index heads = query_.shape()[1];
    if (tasks_ == nullptr) {
      const Index most = times("sequence_attention", heads,
                               2 * count_ + (query_.shape()[0] + key_.shape()[0]) / band_queries);
      tasks_ = work_.take<AttentionTask>(most);
      costs_ = work_.take<Index>(most + 1);
    }
    costs_[planned_ = 0] = 0;
    for (Index sequence = 0; sequence < count_; ++sequence) {
      const AttendedHead<Real> first = head_of(sequence, 0);
      for (Index head = 0; head < heads; ++head) {
        add_tasks(AttentionTask{sequence, head, {0, first.queries}, {0, first.keys}}, first);
      }
    }
  }

  void add_query_bands(const AttentionTask& whole, const AttendedHead<Real>& head) {
    for (Index band = 0; band * band_queries < head.queries; ++band) {
      add({whole.sequence, whole.head, nth_range(band, band_queries, head.queries), whole.keys,
           true, false},
          head);
    }
  }

  void add(const AttentionTask& task, const AttendedHead<Real>& head) {
    tasks_[planned_] = task;
    costs_[planned_ + 1] = costs_[planned_] + cost_of(task, head);
    ++planned_;
  }

  // In steps of about eight cycles. Each row costs as much as a few
  // pairs.
  static Index cost_of(const AttentionTask& task, const AttendedHead<Real>& head) {
    constexpr Index samples = 4;
    Index seen = 0;
    for (Index sample = 0; sample < samples; ++sample) {
      const Index query =
          task.queries.begin + task.queries.size() * (2 * sample + 1) / (2 * samples);
      seen += greater(lesser(head.history_of(query), task.keys.end) - task.keys.begin, 0);
    }
    return (task.queries.size() + 4) * (seen / samples + 16) *
           (head.key_width + head.value_width + 16) / 128;
  }

  template <class Run>
  void run_tasks(const Run& run) const {
    const Index each = round_up(
        attention_scratch(query_.shape()[0], key_.shape()[2], value_.shape()[2]), cache_line);
    Real* const scratch = work_.take<Real>(each * work_.threads());
    const auto cost_before = [&](Index task) {
      return 8 * static_cast<Cycles>(costs_[task] + task);
    };
    for_ranges_by_cost(work_, planned_, cost_before, [&](Range part, int worker) {
      for (Index at = part.begin; at < part.end; ++at) {
        run(tasks_[at], at + 1 < part.end ? &tasks_[at + 1] : nullptr, scratch + worker * each);
      }
    });
  }

  Workspace& work_;
  Index count_;
  bool causal_;
  bool softmax_;
  Real scale_;
  Ragged queries_, keys_;  // of each sequence
  const Index* candidates_ = nullptr;
  View<const Real> query_, key_, value_;
  AttentionTask* tasks_ = nullptr;
  Index* costs_ = nullptr;  // of all tasks before each
  Index planned_ = 0;
};

}  // namespace rankops::detail
