// The forward pass of attention. A softmax is kept as each query's largest score and its sum so
// far, so it takes the keys a block at a time, and never holds all their scores.
#pragma once

#include "rankops/cpu/detail/kernels/attention/pieces.hpp"
#include "rankops/cpu/detail/kernels/products/bf16_kernel.hpp"

namespace rankops::detail::inline RANKOPS_ISA {
namespace attention {

template <class T, ProductKernel K = FloatKernel<T>>
class Forward {
  using L = RuleLanes<T>;
  using Vector = typename L::Vector;
  static constexpr Index block_queries = panel_columns<FloatKernel<T>>;
  static_assert(band_queries % block_queries == 0 && block_queries <= block_keys);

 public:
  explicit Forward(const Attend<T>& job)
      : job_(job),
        head_(job.head),
        count_(job.end - job.begin),
        band_(job.head, count_, job.scratch) {}

  void run() {
    zero_rows(output_, count_, head_.value_width);
    for (Index lane = 0; lane < count_; lane += L::width) {
      L::store(largest_ + lane, L::splat(lowest));
      L::store(sums_ + lane, L::splat(0));
    }
    head_.has_a_lone_query() ? attend_alone() : attend_in_blocks();
    if (!head_.softmax) return;
    normalise();
    scale_rows(to_read(output_), band_.slopes, 1, job_.output.from(job_.begin, 0), count_,
               head_.value_width);
  }

 private:
  // Finite, so that a query which has seen no key yet gets no ∞ − ∞.
  static constexpr T lowest = std::numeric_limits<T>::lowest();

  void attend_in_blocks() {
    band_.load(band_.queries, head_.query.from(job_.begin, 0), head_.scale, count_, block_queries);
    for (Index key = 0, end = head_.history_of(job_.end - 1); key < end; key += block_keys) {
      const Index keys = lesser(block_keys, end - key);
      band_.go_to_keys(key, keys, count_ > 3 * block_queries);
      band_.look_ahead(key + keys, end, job_.next, ceil_div(count_, 2 * block_queries) * keys / 6);
      for_pair_blocks(head_, job_.begin, job_.end, block_queries, key, keys,
                      [&](const PairBlock& block) {
                        band_.pair_up(band_.keys, block.keys, band_.queries, block.first,
                                      block.lanes, band_.scores);
                        weigh(block, /*rescales=*/key > 0);
                        add_values(block, key, keys);
                      });
    }
    for_candidate_blocks(head_, job_.begin, job_.end, block_queries,
                         [&](const PairBlock& block) { add_own_keys(block); });
  }

  // Turns the block's scores into weights, and brings the outputs so far to the same reference.
  [[gnu::noinline]] void weigh(const PairBlock block, bool rescales) {
    T* const scores = band_.scores;
    T* const end = scores + block.keys * block.lanes;
    band_.hide(scores, block.keys, block.lanes, block.seen, band_.filler());
    if (!head_.softmax) return apply_silu(scores, end);
    across_lanes<T>(block, [&]<class W>(W /*lanes*/, Index lane) __attribute__((always_inline)) {
      const Index own = block.first + lane;
      const auto before = W::load(largest_ + own);
      auto largest = before;
      for (const T* at = scores; at != end; at += block.lanes)
        largest = W::larger(W::load(at + lane), largest);
      auto sum = W::splat(0);
      for (T* at = scores; at != end; at += block.lanes) {
        const auto weight = W::exp(W::load(at + lane) - largest);
        W::store(at + lane, weight);
        sum = sum + weight;
      }
      const auto factor = W::exp(before - largest);
      W::store(largest_ + own, largest);
      W::store(sums_ + own, W::multiply_add(W::load(sums_ + own), factor, sum));
      W::store(band_.slopes + lane, factor);
    });
    if (rescales) scale_outputs(block.first, block.queries, band_.slopes);
  }

  static void apply_silu(T* scores, const T* end) {
    activate<T>(Activation::silu, {scores}, 1, round_up(end - scores, L::width));
  }

  void scale_outputs(Index first, Index count, const T* factors) const {
    for (Index at = 0; at < count; ++at) {
      if (factors[at] == 1) continue;  // as most are, once a query has seen many keys
      in_vectors<L>(head_.value_width, [row = output_[first + at], factor = L::splat(factors[at])](
                                           auto lanes, Index column) {
        lanes.store(row + column, factor * lanes.load(row + column));
      });
    }
  }

  // A weight of 0 hides any value that is finite. Otherwise each query takes only the keys that it
  // sees. The band is at `keys` keys from `key` on.
  void add_values(const PairBlock& block, Index key, Index keys) {
    const T* const weights =
        band_.pairs_of({band_.scores, block.lanes}, block.keys, block.lanes, band_.slopes).data;
    const auto add = [&](Index lane, Index queries, Index terms) {
      band_.multiply({weights + lane, 1}, block.lanes, band_.values,
                     output_.from(block.first + lane, 0), queries, terms, head_.value_width,
                     /*adds=*/true);
    };
    if (are_finite_from(key + greater(block.seen, 0),
                        key + lesser(round_up(block.keys, K::terms), keys))) {
      return add(0, block.queries, block.keys);
    }
    for (Index lane = greater(1 - block.seen, 0); lane < block.queries; ++lane) {
      const Index seen = lesser(lane + block.seen, block.keys);
      band_.go_to_values(key, seen);
      add(lane, 1, seen);
    }
    band_.go_to_values(key, keys);
  }

  // It looks at bits, since -ffast-math drops what would show a NaN. Doubling finds the values that
  // rounding would make infinite.
  bool are_finite_from(Index first, Index end) const {
    using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    Vector largest = L::splat(0);
    const Vector infinity = L::splat(-hidden_score<T>);
    for (Index key = first; key < end; ++key) {
      in_vectors<L>(head_.value_width, [&, row = head_.value[key]](
                                           auto lanes, Index at) __attribute__((always_inline)) {
        largest = L::larger(L::size_up_to(lanes.load(row + at), infinity), largest);
      });
    }
    return __builtin_bit_cast(Bits, L::total(largest + largest)) <
           __builtin_bit_cast(Bits, -hidden_score<T>);
  }

  // A candidate's own key comes last, so its bits do not depend on where the candidate stands.
  void add_own_keys(const PairBlock& block) {
    const Index position = head_.position_of(job_.begin + block.first);
    for (Index lane = 0; lane < block.lanes; lane += L::width)
      L::store(band_.scores + lane, L::splat(0));
    for (Index lane = 1 - block.seen; lane < block.queries; ++lane) {
      band_.scores[lane] = dot_of(band_.queries.rows[block.first + lane],
                                  head_.key[position + lane], head_.key_width);
    }
    weigh(block, /*rescales=*/true);
    for (Index lane = 1 - block.seen; lane < block.queries; ++lane) {
      add_scaled(output_[block.first + lane], band_.scores[lane], head_.value[position + lane],
                 head_.value_width);
    }
  }

  void attend_alone() {
    T* const scores = band_.scores;
    scale_rows(head_.query, &head_.scale, 0, band_.queries.rows, 1, head_.key_width);
    for (Index key = 0; key < head_.keys; key += block_keys) {
      const Index keys = lesser(block_keys, head_.keys - key);
      band_.look_ahead(key + keys, head_.keys, job_.next, ceil_div(keys, Squares<T>::side));
      dots_with(band_.queries.rows.data, head_.key.from(key, 0), keys, head_.key_width, scores,
                band_.ahead[0]);
      L::store(scores + keys, L::splat(band_.filler()));
      head_.softmax ? weigh_alone(keys) : apply_silu(scores, scores + keys);
      add_weighted(output_.data, scores, head_.value.from(key, 0), keys, head_.value_width);
    }
  }

  void weigh_alone(Index keys) {
    T* const factor = band_.slopes;
    Vector in_lanes = L::splat(*largest_);
    for (Index at = 0; at < keys; at += L::width)
      in_lanes = L::larger(L::load(band_.scores + at), in_lanes);
    L::store(factor, in_lanes);
    T largest = *factor;
    for (Index lane = 1; lane < L::width; ++lane)
      largest = factor[lane] > largest ? factor[lane] : largest;
    Vector sum = L::splat(0);
    for (T* at = band_.scores; at < band_.scores + keys; at += L::width) {
      L::store(at, L::exp(L::load(at) - L::splat(largest)));
      sum += L::load(at);
    }
    L::store(factor, L::exp(L::splat(*largest_ - largest)));
    scale_outputs(0, 1, factor);
    *sums_ = Scalar<T>::multiply_add(*sums_, *factor, L::total(sum));
    *largest_ = largest;
  }

  // Leaves each query's factor in `slopes`. A sum is 0 if the query saw no key, and else at
  // least 1.
  void normalise() const {
    for (Index lane = 0; lane < count_; lane += L::width) {
      const Vector sum = L::larger(L::splat(1), L::load(sums_ + lane));
      L::store(sums_ + lane, sum);
      L::store(band_.slopes + lane, L::divide(L::splat(1), sum));
    }
    for (Index at = 0; job_.log_sums.data != nullptr && at < count_; ++at) {
      const T log = sizeof(T) == 4 ? __builtin_logf(static_cast<float>(sums_[at]))
                                   : static_cast<T>(__builtin_log(sums_[at]));
      *job_.log_sums[job_.begin + at] = largest_[at] + log;
    }
  }

  const Attend<T>& job_;
  const AttendedHead<T>& head_;
  Index count_;
  Band<T, K> band_;
  // The outputs so far. A softmax needs a last pass anyway, so it sums them in scratch, where they
  // do not lie beside those of another thread's head.
  AdjacentRows<T> output_ = head_.softmax ? band_.grads.rows : job_.output.from(job_.begin, 0);
  T* largest_ = band_.notes[0];
  T* sums_ = band_.notes[1];
};

}  // namespace attention

template <class T>
void execute(const Attend<T>& job) {
  attention::Forward<T>(job).run();
}

template <std::same_as<AttendRounded> Job>
void execute(const Job& job) {
  using Real = std::remove_pointer_t<decltype(job.scratch)>;  // so that only its users compile it
  with_kernel<Bf16Bits, Bf16Bits>([&]<class K>(K) { attention::Forward<Real, K>(job).run(); });
}

}  // namespace rankops::detail
