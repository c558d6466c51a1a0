// sequence_attention against PyTorch, which gets its sequences sorted into padded buckets
// beforehand.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <numeric>
#include <random>

#include "rows.hpp"

namespace rankops::bench {
namespace attention {

using at::Tensor;

struct Size {
  Index sequences, mean_length, heads, width;
  bool one_query = false;
  bool even = false;  // all sequences have the mean length
};

/// Causal attention. Lengths are log-normal, and cut at five times their mean.
struct Problem {
  Problem(const Size& its_size, Weighting its_weighting)
      : size(its_size), weighting(its_weighting) {
    constexpr double sigma = 0.9;
    std::mt19937_64 engine(1);
    std::lognormal_distribution length(std::log(size.mean_length) - sigma * sigma / 2, sigma);
    for (Index at = 0; at < size.sequences; ++at) {
      const Index keys =
          size.even ? size.mean_length
                    : std::clamp<Index>(std::lround(length(engine)), 1, 5 * size.mean_length);
      key_offsets.push_back(key_offsets.back() + keys);
      query_offsets.push_back(query_offsets.back() + (size.one_query ? 1 : keys));
      pairs += size.one_query ? keys : keys * (keys + 1) / 2;
    }
    const Index row = size.heads * size.width;
    const auto draw = [&](Index rows, Index seed) {
      Buffer<float> values = random_values<float>(rows * row + seed);
      values.resize(rows * row);
      return values;
    };
    output = grad_query = query = draw(query_offsets.back(), 0);
    grad_output = draw(query_offsets.back(), 1);
    grad_key = key = draw(key_offsets.back(), 2);
    grad_value = value = draw(key_offsets.back(), 3);
    log_sums.resize(query_offsets.back() * size.heads);
  }

  View<float> rows(Buffer<float>& buffer) const {
    return {buffer, {std::ssize(buffer) / size.heads / size.width, size.heads, size.width}};
  }

  void run(Cpu& cpu, bool both) {
    const View<float> kept(both ? View<float>(log_sums, {query_offsets.back(), size.heads})
                                : View<float>());
    sequence_attention_forward(cpu, {rows(query),
                                     rows(key),
                                     rows(value),
                                     query_offsets,
                                     key_offsets,
                                     {},
                                     rows(output),
                                     kept,
                                     true,
                                     weighting});
    if (!both) return;
    sequence_attention_backward(cpu, {rows(query),
                                      rows(key),
                                      rows(value),
                                      query_offsets,
                                      key_offsets,
                                      {},
                                      rows(output),
                                      kept,
                                      rows(grad_output),
                                      rows(grad_query),
                                      rows(grad_key),
                                      rows(grad_value),
                                      true,
                                      weighting});
  }

  Size size;
  Weighting weighting;
  Index pairs = 0;
  Buffer<Index> query_offsets{0}, key_offsets{0};
  Buffer<float> query, key, value, output, log_sums, grad_output, grad_query, grad_key, grad_value;
};

/// Some sequences of similar lengths, as [sequences, H, longest, D] with zeros at the end.
class Bucket {
 public:
  Bucket(Problem& p, std::span<const Index> members)
      : p_(p), members_(members.begin(), members.end()) {
    query_ = padded(p.query, p.query_offsets);
    key_ = padded(p.key, p.key_offsets);
    value_ = padded(p.value, p.key_offsets);
    grad_output_ = padded(p.grad_output, p.query_offsets);
    std::vector<Index> lengths;
    for (const Index at : members) lengths.push_back(p.key_offsets[at + 1] - p.key_offsets[at]);
    const Tensor columns = at::arange(key_.size(2));
    const Tensor hidden = p.size.one_query ? columns.ge(at::tensor(lengths).view({-1, 1, 1, 1}))
                                           : columns.gt(columns.unsqueeze(1));
    seen_ = hidden.logical_not().to(at::kFloat);
    mask_ = at::zeros(hidden.sizes()).masked_fill(hidden, -INFINITY);
  }

  /// The kernels behind `scaled_dot_product_attention`, without its dispatch and autograd.
  void run_fused(bool both) {
    const std::optional<Tensor> mask = p_.size.one_query ? std::optional(mask_) : std::nullopt;
    const auto [output, log_sums] =
        at::_scaled_dot_product_flash_attention_for_cpu(query_, key_, value_, 0, !mask, mask);
    results_[0] = output;
    if (!both) return;
    std::tie(results_[1], results_[2], results_[3]) =
        at::_scaled_dot_product_flash_attention_for_cpu_backward(grad_output_, query_, key_, value_,
                                                                 output, log_sums, 0, !mask, mask);
  }

  void run_products(bool both) {
    const double scale = 1 / std::sqrt(p_.size.width);
    const bool softmax = p_.weighting == Weighting::softmax;
    const Tensor query = query_ * scale;
    Tensor scores = query.matmul(key_.mT());
    Tensor weights = softmax ? scores.add_(mask_).softmax(-1)
                     : both  ? at::silu(scores)
                             : at::silu_(scores);
    // A padded key is zero, and so is the SiLU of its score.
    if (!softmax && !p_.size.one_query) weights.mul_(seen_);
    results_[0] = weights.matmul(value_);
    if (!both) return;
    Tensor slopes = grad_output_.matmul(value_.mT());
    slopes = softmax ? at::_softmax_backward_data(slopes, weights, -1, at::kFloat)
                     : at::silu_backward(slopes.mul_(seen_), scores);
    results_[1] = slopes.matmul(key_).mul_(scale);
    results_[2] = slopes.mT().matmul(query);
    results_[3] = weights.mT().matmul(grad_output_);
  }

  void publish() const {
    Buffer<float>* const targets[] = {&p_.output, &p_.grad_query, &p_.grad_key, &p_.grad_value};
    for (int result = 0; result < 4 && results_[result].defined(); ++result) {
      for (Index place = 0; const Index at : members_) {
        const Tensor own =
            rows_of(*targets[result], result < 2 ? p_.query_offsets : p_.key_offsets, at);
        own.copy_(results_[result][place++].slice(1, 0, own.size(1)));
      }
    }
  }

 private:
  // One sequence, as [H, length, D].
  Tensor rows_of(Buffer<float>& all, const Buffer<Index>& offsets, Index at) const {
    const Size& size = p_.size;
    return at::from_blob(&all[offsets[at] * size.heads * size.width],
                         {offsets[at + 1] - offsets[at], size.heads, size.width})
        .transpose(0, 1);
  }

  Tensor padded(Buffer<float>& all, const Buffer<Index>& offsets) const {
    const Index longest = offsets[members_.back() + 1] - offsets[members_.back()];
    Tensor result = at::zeros({std::ssize(members_), p_.size.heads, longest, p_.size.width});
    for (Index place = 0; const Index at : members_) {
      const Tensor own = rows_of(all, offsets, at);
      result[place++].slice(1, 0, own.size(1)).copy_(own);
    }
    return result;
  }

  Problem& p_;
  std::vector<Index> members_;  // the longest last
  Tensor query_, key_, value_, grad_output_, seen_, mask_;
  Tensor results_[4];
};

/// With the number of buckets, and the form, that is quickest here.
Contender best_of_pytorch(Problem& p, bool both) {
  std::vector<Index> order(p.size.sequences);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Index at) { return p.key_offsets[at + 1] - p.key_offsets[at]; });
  using Buckets = std::shared_ptr<std::vector<Bucket>>;
  const auto last = std::make_shared<Buckets>();
  std::vector<Call> forms;
  for (const Index count : {1, 4, 8, 16, 64}) {
    if (count > p.size.sequences || (count == 1) != p.size.even) continue;
    const auto buckets = std::make_shared<std::vector<Bucket>>();
    for (Index number = 0; number < count; ++number) {
      const Shard own = shard_of(p.size.sequences, count, number);
      buckets->emplace_back(p, std::span(order).subspan(own.start, own.size));
    }
    for (const auto form : {&Bucket::run_fused, &Bucket::run_products}) {
      const bool is_fused = form == &Bucket::run_fused;
      if (is_fused ? p.weighting == Weighting::silu : p.size.mean_length > 5000) continue;
      forms.emplace_back([=] {
        for (Bucket& bucket : *(*last = buckets)) (bucket.*form)(both);
      });
    }
  }
  return {"PyTorch", fastest_of(forms),
          [last] { std::ranges::for_each(**last, &Bucket::publish); }};
}

void add(const std::string& group, const Size& size, bool both,
         Weighting weighting = Weighting::softmax) {
  const std::string name = group + "/sequence_attention " +
                           (weighting == Weighting::silu ? "silu " : "") +
                           (both ? "both passes/" : "forward/") +
                           label({size.sequences, size.mean_length, size.heads, size.width}) +
                           (size.one_query ? " one query" : "");
  add_row(name, [=](benchmark::State& state, int threads) {
    at::set_num_threads(threads);
    const c10::InferenceMode without_autograd;
    Cpu cpu({.threads = threads});
    Problem p(size, weighting);
    const double multiply_adds =
        (both ? 7. : 2.) * static_cast<double>(p.pairs * size.heads * size.width);
    race(state, [&] { p.run(cpu, both); },
         {best_of_pytorch(p, both), fma_limit(multiply_adds, 4, threads)},
         {p.output, p.grad_query, p.grad_key, p.grad_value});
    state.counters["scratch KiB"] = static_cast<double>(cpu.scratch_bytes()) / 1024;
  });
}

}  // namespace attention

void add_attention_rows() {
  using attention::Size;
  for (const bool both : {false, true}) {
    for (const Size& size : {Size{256, 9, 2, 32}, Size{64, 100, 4, 32}, Size{8, 600, 4, 64},
                             Size{1024, 50, 2, 32, true}}) {
      attention::add("main", size, both);
      attention::add("main", size, both, Weighting::silu);
    }
    for (const Size& size : {Size{512, 25, 1, 8}, Size{64, 70, 3, 20}, Size{16, 250, 2, 50}})
      attention::add("sweep", size, both);
    for (const Index length : {1, 20, 2000, 20'000})
      attention::add("scale", {1, length, 1, 32, false, true}, both);
  }
}

}  // namespace rankops::bench
