// The backward pass of attention. It computes each block's weights again, from the scores and the
// logarithm of each query's sum.
#pragma once

#include "rankops/cpu/detail/kernels/attention/pieces.hpp"

namespace rankops::detail::inline RANKOPS_ISA {
namespace attention {

template <class T>
class Backward {
  using L = RuleLanes<T>;

  // More than in the forward pass, since they are the terms of the sums for keys and values.
  static constexpr Index panel = panel_columns<FloatKernel<T>>;
  static constexpr Index block_queries = panel * greater(48 / panel, 1);
  static_assert(band_queries % block_queries == 0 && block_queries <= block_keys);

 public:
  explicit Backward(const DifferentiateAttention<T>& job)
      : job_(job),
        head_(job.head),
        band_(job.head, lesser(job.query_end - job.query_begin, band_queries), job.scratch) {}

  void run() {
    if (head_.has_a_lone_query()) return run_alone();
    const auto zero = [](const AdjacentRows<T>& rows, Index begin, Index end, Index width) {
      if (rows.data != nullptr) zero_rows(rows.from(begin, 0), end - begin, width);
    };
    zero(job_.grad_query, job_.query_begin, job_.query_end, head_.key_width);
    zero(job_.grad_key, job_.key_begin, job_.key_end, head_.key_width);
    zero(job_.grad_value, job_.key_begin, job_.key_end, head_.value_width);
    for (begin_ = job_.query_begin; begin_ < job_.query_end; begin_ += band_queries) {
      run_band(lesser(begin_ + band_queries, job_.query_end));
    }
  }

 private:
  void run_band(Index end) {
    const Index last_key = lesser(head_.history_of(end - 1), job_.key_end);
    const bool meets_own_keys =
        head_.position_of(end - 1) >= greater(head_.history, job_.key_begin) &&
        head_.position_of(begin_) < job_.key_end;
    if (last_key <= job_.key_begin && !meets_own_keys) return;
    load_band(end - begin_);
    for (Index key = job_.key_begin; key < last_key; key += block_keys) {
      const Index keys = lesser(block_keys, last_key - key);
      band_.go_to_keys(key, keys, end - begin_ > block_queries);
      band_.look_ahead(key + keys, last_key, end == job_.query_end ? job_.next : Upcoming<T>(),
                       ceil_div(end - begin_, block_queries) * keys / 2);
      for_pair_blocks(head_, begin_, end, block_queries, key, keys,
                      [&](const PairBlock& block) { add_history(block, key); });
    }
    if (meets_own_keys) {
      for_candidate_blocks(head_, begin_, end, block_queries,
                           [&](const PairBlock& block) { add_own_keys(block); });
    }
    scale_grad_query(end - begin_);
  }

  // The keys lie in the lanes. Each key's gradients have one term, so they are written and never
  // read.
  void run_alone() {
    T* const query = band_.queries.rows.data;
    const T* const grad = job_.grad_output.data;
    scale_rows(head_.query, &head_.scale, 0, band_.queries.rows, 1, head_.key_width);
    if (head_.softmax) {
      L::store(log_sums_, L::splat(*job_.log_sums.data));
      L::store(mean_slopes_, L::splat(dot_of(grad, job_.output.data, head_.value_width)));
    }
    if (job_.grad_query.data != nullptr) zero_rows(job_.grad_query, 1, head_.key_width);
    for (Index key = job_.key_begin; key < job_.key_end; key += block_keys) {
      const Index keys = lesser(block_keys, job_.key_end - key);
      const Index vectors = ceil_div(keys, L::width);
      band_.look_ahead(key + keys, job_.key_end, job_.next, 2 * ceil_div(keys, Squares<T>::side));
      dots_with(query, head_.key.from(key, 0), keys, head_.key_width, band_.scores, band_.ahead[0]);
      dots_with(grad, head_.value.from(key, 0), keys, head_.value_width, band_.slopes,
                band_.ahead[0]);
      L::store(band_.scores + keys, L::splat(0));
      L::store(band_.slopes + keys, L::splat(0));
      differentiate(
          {.first = 0, .queries = 1, .lanes = L::width, .keys = vectors, .seen = vectors});
      if (job_.grad_value.data != nullptr) {
        scale_rows<T>({grad, 0}, band_.scores, 1, job_.grad_value.from(key, 0), keys,
                      head_.value_width);
      }
      if (job_.grad_key.data != nullptr) {
        scale_rows<T>({query, 0}, band_.slopes, 1, job_.grad_key.from(key, 0), keys,
                      head_.key_width);
      }
      if (job_.grad_query.data == nullptr) continue;
      add_weighted(job_.grad_query.data, band_.slopes, head_.key.from(key, 0), keys,
                   head_.key_width);
    }
    scale_grad_query(1);
  }

  void scale_grad_query(Index count) const {
    if (job_.grad_query.data == nullptr) return;
    const AdjacentRows<T> rows = job_.grad_query.from(begin_, 0);
    scale_rows(to_read(rows), &head_.scale, 0, rows, count, head_.key_width);
  }

  void load_band(Index count) const {
    band_.load(band_.queries, head_.query.from(begin_, 0), head_.scale, count, block_queries);
    band_.load(band_.grads, job_.grad_output.from(begin_, 0), 1, count, block_queries);
    if (!head_.softmax) return;
    const Index last = (count - 1) / L::width * L::width;
    L::store(log_sums_ + last, L::splat(0));
    L::store(mean_slopes_ + last, L::splat(0));
    for (Index at = 0; at < count; ++at) {
      log_sums_[at] = *job_.log_sums[begin_ + at];
      mean_slopes_[at] = dot_of(band_.grads.rows[at], job_.output[begin_ + at], head_.value_width);
    }
  }

  void add_history(const PairBlock& block, Index key) const {
    band_.pair_up(band_.keys, block.keys, band_.queries, block.first, block.lanes, band_.scores);
    band_.pair_up(band_.values, block.keys, band_.grads, block.first, block.lanes, band_.slopes);
    differentiate(block);
    const auto add_to_keys = [&](const AdjacentRows<T>& grad, const T* pairs,
                                 const AdjacentRows<T>& rows) {
      if (grad.data == nullptr) return;
      band_.multiply({pairs, block.lanes}, 1, to_read(rows.from(block.first, 0)), grad.from(key, 0),
                     block.keys, block.queries, rows.stride, /*adds=*/true);
    };
    add_to_keys(job_.grad_value, band_.scores, band_.grads.rows);
    add_to_keys(job_.grad_key, band_.slopes, band_.queries.rows);
    if (job_.grad_query.data == nullptr) return;
    band_.multiply({band_.slopes, 1}, block.lanes, band_.keys,
                   job_.grad_query.from(begin_ + block.first, 0), block.queries, block.keys,
                   head_.key_width, /*adds=*/true);
  }

  void add_own_keys(const PairBlock& block) const {
    const Index position = head_.position_of(begin_ + block.first);
    const Index first = greater(1 - block.seen, job_.key_begin - position);
    const Index end = lesser(block.queries, job_.key_end - position);
    const auto query = [&](Index lane) { return band_.queries.rows[block.first + lane]; };
    const auto grad = [&](Index lane) { return band_.grads.rows[block.first + lane]; };
    for (Index lane = 0; lane < block.lanes; lane += L::width) {
      L::store(band_.scores + lane, L::splat(band_.filler()));
      L::store(band_.slopes + lane, L::splat(0));
    }
    for (Index lane = first; lane < end; ++lane) {
      band_.scores[lane] = dot_of(query(lane), head_.key[position + lane], head_.key_width);
      band_.slopes[lane] = dot_of(grad(lane), head_.value[position + lane], head_.value_width);
    }
    differentiate(block);
    const auto add = [](const AdjacentRows<T>& to, Index row, T factor, const T* from,
                        Index width) {
      if (to.data != nullptr) add_scaled(to[row], factor, from, width);
    };
    for (Index lane = first; lane < end; ++lane) {
      const Index key = position + lane;
      add(job_.grad_value, key, band_.scores[lane], grad(lane), head_.value_width);
      add(job_.grad_key, key, band_.slopes[lane], query(lane), head_.key_width);
      add(job_.grad_query, begin_ + block.first + lane, band_.slopes[lane], head_.key[key],
          head_.key_width);
    }
  }

  // Turns the scores into weights, and the gradients of the weights into those of the scores.
  [[gnu::noinline]] void differentiate(const PairBlock block) const {
    T* const scores = band_.scores;
    T* const slopes = band_.slopes;
    const Index end = block.keys * block.lanes;
    band_.hide(scores, block.keys, block.lanes, block.seen, band_.filler());
    if (!head_.softmax) {
      band_.hide(slopes, block.keys, block.lanes, block.seen, 0);
      across_for_rule<SiluRule, T>(
          end, [=]<class W>(W lanes, Index at) __attribute__((always_inline)) {
            const auto score = lanes.load(scores + at);
            const auto slope = SiluRule::gradient<W>(lanes.load(slopes + at), score);
            lanes.store(scores + at, SiluRule::value<W>(score));
            lanes.store(slopes + at, slope);
          });
      return;
    }
    across_lanes<T>(block, [&]<class W>(W /*lanes*/, Index lane) __attribute__((always_inline)) {
      const auto log_sum = W::load(log_sums_ + block.first + lane);
      const auto mean_slope = W::load(mean_slopes_ + block.first + lane);
      for (Index at = lane; at < end; at += block.lanes) {
        // The forward pass may have rounded a huge score lower, and a weight is at most 1.
        const auto weight = W::exp(-W::not_negative(log_sum - W::load(scores + at)));
        W::store(scores + at, weight);
        W::store(slopes + at, weight * (W::load(slopes + at) - mean_slope));
      }
    });
  }

  const DifferentiateAttention<T>& job_;
  const AttendedHead<T>& head_;
  Band<T> band_;
  T* log_sums_ = band_.notes[0];
  T* mean_slopes_ = band_.notes[1];  // grad_output · output, which a softmax takes from each slope
  Index begin_ = 0;                  // the first query of the band
};

}  // namespace attention

template <class T>
void execute(const DifferentiateAttention<T>& job) {
  attention::Backward<T>(job).run();
}

}  // namespace rankops::detail
