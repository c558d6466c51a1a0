// sequence_attention, against a plain loop over all pairs, and finite differences.
#include <numeric>

#include "support/checks.hpp"

namespace rankops::test::sequence_attention_tests {

/// One sequence.
struct Lengths {
  Index queries;
  Index keys;
  Index candidates = 0;
};

struct Plain {
  Values output, grad_query, grad_key, grad_value;
};

/// A call's sizes, settings and values, in row-major order.
struct Problem {
  Problem(Random& random, const std::vector<Lengths>& sequences, Index its_heads,
          Index its_key_width, Index its_value_width)
      : heads(its_heads), key_width(its_key_width), value_width(its_value_width) {
    for (const Lengths& own : sequences) {
      query_offsets.push_back(query_offsets.back() + own.queries);
      key_offsets.push_back(key_offsets.back() + own.keys);
      candidates.push_back(own.candidates);
    }
    // Every type holds these exactly.
    const auto draw = [&](const Shape& shape) {
      Values values = Values::zeros(size_of(shape));
      for (double& each : values) each = static_cast<double>(random.between(-32, 32)) / 32;
      return values;
    };
    query = draw(query_shape());
    key = draw(key_shape());
    value = draw(value_shape());
    grad_output = draw(output_shape());
  }

  Shape query_shape() const { return {query_offsets.back(), heads, key_width}; }
  Shape key_shape() const { return {key_offsets.back(), heads, key_width}; }
  Shape value_shape() const { return {key_offsets.back(), heads, value_width}; }
  Shape output_shape() const { return {query_offsets.back(), heads, value_width}; }

  /// The rows of the keys that this row of queries sees.
  Integers seen_by(Index sequence, Index row) const {
    const Index end = key_offsets[sequence + 1];
    const Index own = end - (query_offsets[sequence + 1] - row);
    Integers seen;
    for (Index other = key_offsets[sequence]; other < end; ++other) {
      if (other >= end - candidates[sequence] ? other == own : !causal || other <= own)
        seen.push_back(other);
    }
    return seen;
  }

  void add_query(Plain& plain, Index row, Index head, const Integers& seen) const {
    const double factor =
        scale.value_or(1 / std::sqrt(std::max<double>(static_cast<double>(key_width), 1)));
    const auto dot = [](const double* a, const double* b, Index count) {
      return std::inner_product(a, a + count, b, 0.0);
    };
    const auto add = [](double* to, double times, const double* from, Index count) {
      for (Index at = 0; at < count; ++at) to[at] += times * from[at];
    };
    const Index q = (row * heads + head) * key_width;
    const Index o = (row * heads + head) * value_width;
    Values scores, slopes;
    for (const Index other : seen) {
      scores.push_back(factor * dot(query.data() + q,
                                    key.data() + (other * heads + head) * key_width, key_width));
      slopes.push_back(dot(grad_output.data() + o,
                           value.data() + (other * heads + head) * value_width, value_width));
    }
    const double largest = seen.empty() ? 0 : std::ranges::max(scores);
    double sum = 0;
    double mean_slope = 0;
    for (const double score : scores) sum += std::exp(score - largest);
    for (Index at = 0; at < seen.count(); ++at)
      mean_slope += std::exp(scores[at] - largest) / sum * slopes[at];
    for (Index at = 0; at < seen.count(); ++at) {
      const double sigmoid = 1 / (1 + std::exp(-scores[at]));
      const bool softmax = weighting == Weighting::softmax;
      const double weight = softmax ? std::exp(scores[at] - largest) / sum : scores[at] * sigmoid;
      const double slope = softmax ? weight * (slopes[at] - mean_slope)
                                   : slopes[at] * (sigmoid + weight * (1 - sigmoid));
      const Index k = (seen[at] * heads + head) * key_width;
      const Index v = (seen[at] * heads + head) * value_width;
      add(plain.output.data() + o, weight, value.data() + v, value_width);
      add(plain.grad_value.data() + v, weight, grad_output.data() + o, value_width);
      add(plain.grad_query.data() + q, factor * slope, key.data() + k, key_width);
      add(plain.grad_key.data() + k, factor * slope, query.data() + q, key_width);
    }
  }

  Plain plain() const {
    Plain result{Values::zeros(grad_output.count()), Values::zeros(query.count()),
                 Values::zeros(key.count()), Values::zeros(value.count())};
    for (Index sequence = 0; sequence < candidates.count(); ++sequence) {
      for (Index row = query_offsets[sequence]; row < query_offsets[sequence + 1]; ++row) {
        for (Index head = 0; head < heads; ++head)
          add_query(result, row, head, seen_by(sequence, row));
      }
    }
    return result;
  }

  Index heads, key_width, value_width;
  Integers query_offsets{0}, key_offsets{0}, candidates;
  Values query, key, value, grad_output;
  bool causal = true;
  Weighting weighting = Weighting::softmax;
  std::optional<double> scale;
  Precision precision = Precision::float32;
};

/// A problem's tensors, in any layouts.
template <class T>
struct Call {
  Call(Random& random, const Problem& problem)
      : query(problem.query_shape(), problem.query, output_order(random)),
        key(problem.key_shape(), problem.key, output_order(random)),
        value(problem.value_shape(), problem.value, output_order(random)),
        grad_output(problem.output_shape(), problem.grad_output, output_order(random)),
        output(Tensor<T>::output(random, problem.output_shape())),
        log_sums(Tensor<SumType<T>>::output(random, {problem.query_offsets.back(), problem.heads})),
        args{query.view(),          key.view(),          value.view(),
             problem.query_offsets, problem.key_offsets, {},
             output.view(),         log_sums.view(),     problem.causal,
             problem.weighting,     problem.scale,       problem.precision} {
    if (problem.key_offsets == problem.query_offsets && random.coin()) args.key_offsets = {};
    if (std::ranges::count(problem.candidates, 0) < problem.candidates.count())
      args.candidates = problem.candidates;
  }

  Values forward(Cpu& cpu) const {
    sequence_attention_forward(cpu, args);
    return output.values();
  }

  SequenceAttentionBackwardArgs<T> backward_args(Grad<T> of_query, Grad<T> of_key,
                                                 Grad<T> of_value) const {
    const bool kept = args.weighting == Weighting::softmax;
    return {args.query,
            args.key,
            args.value,
            args.query_offsets,
            args.key_offsets,
            args.candidates,
            kept ? args.output : View<T>(),
            kept ? args.log_sums : View<SumType<T>>(),
            grad_output.view(),
            of_query,
            of_key,
            of_value,
            args.causal,
            args.weighting,
            args.scale};
  }

  /// The output, and then the three gradients.
  std::array<Values, 4> both_passes(Cpu& cpu) const {
    const Tensor<T> grads[] = {Tensor<T>(query.shape()), Tensor<T>(key.shape()),
                               Tensor<T>(value.shape())};
    const Values result = forward(cpu);
    sequence_attention_backward(cpu,
                                backward_args(grads[0].view(), grads[1].view(), grads[2].view()));
    return {result, grads[0].values(), grads[1].values(), grads[2].values()};
  }

  Tensor<T> query, key, value, grad_output, output;
  Tensor<SumType<T>> log_sums;
  SequenceAttentionForwardArgs<T> args;
};

inline Problem any_problem(Random& random, Index longest) {
  std::vector<Lengths> sequences;
  const bool attends_to_itself = random.coin();
  for (Index count = random.between(0, 4); count > 0; --count) {
    const Index keys = random.between(0, count == 1 ? longest : 12);
    const Index queries =
        attends_to_itself ? keys : random.pick<Index>({0, 1, 1, keys + 3, random.between(0, keys)});
    sequences.push_back({queries, keys, random.coin() ? 0 : random.between(0, keys)});
  }
  const auto width = [&] { return random.pick<Index>({0, 1, 3, 8, 13, 16, 20, 32, 41, 70}); };
  const Index key_width = width();
  Problem problem(random, sequences, random.pick<Index>({0, 1, 1, 1, 2, 2, 3}), key_width, width());
  problem.causal = random.between(0, 2) > 0;
  if (random.between(0, 2) == 0) problem.weighting = Weighting::silu;
  if (random.coin()) problem.scale = random.pick({-0.25, 0.0, 0.5});
  return problem;
}

TEMPLATE_TEST_CASE("sequence_attention equals a plain loop", "[sequence_attention]", float, double,
                   Fp16, Bf16) {
  using T = TestType;
  Cpu cpu({.threads = 3});
  for_seeds(HalfElement<T> ? 15 : 70, [&](Random& random) {
    const Problem problem = any_problem(random, random.pick<Index>({9, 70, 70, 230}));
    const Plain plain = problem.plain();
    const Call<T> call(random, problem);
    call.forward(cpu);
    expect_values(call.output, plain.output, tolerance_of<T>());
    const GradTarget<T> query(random, problem.query_shape());
    const GradTarget<T> key(random, problem.key_shape());
    const GradTarget<T> value(random, problem.value_shape());
    sequence_attention_backward(cpu, call.backward_args(query.grad(), key.grad(), value.grad()));
    query.expect_gradient(plain.grad_query, 2 * tolerance_of<T>());
    key.expect_gradient(plain.grad_key, 2 * tolerance_of<T>());
    value.expect_gradient(plain.grad_value, 2 * tolerance_of<T>());
  });
}

TEST_CASE("attention with rounded factors is near a plain loop", "[sequence_attention]") {
  Cpu cpu({.threads = 3});
  for_seeds(30, [&](Random& random) {
    Problem problem = any_problem(random, random.pick<Index>({9, 70, 230}));
    problem.precision = Precision::bfloat16;
    const Call<float> call(random, problem);
    call.forward(cpu);
    expect_values(call.output, problem.plain().output, tolerance_of<Bf16>());
  });
}

TEST_CASE("sequence_attention's gradients equal finite differences", "[sequence_attention]") {
  Cpu cpu;
  for_seeds(4, [&, turn = std::make_shared<int>(0)](Random& random) {
    Problem problem(random, {{5, 5, 2}, {1, 3}, {4, 2, 1}}, 2, 3, 2);
    problem.causal = *turn % 2 == 0;
    problem.weighting = (*turn)++ < 2 ? Weighting::softmax : Weighting::silu;
    const Call<double> call(random, problem);
    const std::array results = call.both_passes(cpu);
    for (std::size_t at = 1; const Tensor<double>* input : {&call.query, &call.key, &call.value}) {
      const Values differences =
          finite_differences(*input, call.output, call.grad_output, [&] { call.forward(cpu); });
      expect_values(results[at++], differences, difference_tolerance);
    }
  });
}

TEST_CASE("sequence_attention gives its known results", "[sequence_attention]") {
  Cpu cpu;
  Random random(1);
  const auto results_of = [&](const Lengths& lengths) {
    Problem problem(random, {lengths}, 1, 1, 1);
    std::ranges::fill(problem.query, 0);
    std::ranges::fill(problem.key, 0);
    if (lengths.keys > 0) problem.value = {1, 3, 10, 20};
    return Call<float>(random, problem).both_passes(cpu);
  };
  CHECK_NOTHROW(expect_values(results_of({4, 4, 2})[0], {1, 2, 14.0 / 3, 8}, 1e-7));
  CHECK(results_of({1, 4})[0] == Values{8.5});
  CHECK(results_of({1, 0}) == std::array<Values, 4>{Values{0}, Values{0}, Values(), Values()});
  static_assert(sequence_attention_shape({dynamic, 2, 8}, {7, 2, 8}, {7, 2, 5}) ==
                Shape{dynamic, 2, 5});
}

TEST_CASE("a softmax takes scores of any size", "[sequence_attention]") {
  Cpu cpu;
  for_seeds(4, [&](Random& random) {
    Problem problem(random, {{150, 150, 20}, {1, 150}}, 1, 4, 9);
    problem.scale = random.pick({-1024.0, 64.0, 0x1p100});
    const std::array results = Call<float>(random, problem).both_passes(cpu);
    expect_values(results[0], problem.plain().output, 1e-5);
    expect(std::ranges::all_of(results[3], [](double each) { return std::isfinite(each); }),
           "gradients are finite");
  });
}

TEMPLATE_TEST_CASE("what a query does not see cannot touch its output", "[sequence_attention]",
                   float, double) {
  Cpu cpu;
  for_seeds(24, [&](Random& random) {
    const Index keys = random.between(2, 150);
    Problem problem(random, {{keys + 2, keys, random.between(0, keys / 2)}}, 1, 5,
                    random.between(1, 40));
    problem.causal = random.between(0, 3) > 0;
    problem.weighting = random.pick({Weighting::softmax, Weighting::silu});
    problem.precision = random.pick({Precision::float32, Precision::bfloat16});
    const Values before = Call<TestType>(random, problem).forward(cpu);
    const Index spoilt = random.between(0, keys - 1);
    const bool in_key = random.coin();
    (in_key ? problem.key[5 * spoilt] : problem.value[problem.value_width * spoilt]) =
        in_key || random.coin() ? NAN : INFINITY;
    const Values after = Call<TestType>(random, problem).forward(cpu);
    for (Index row = 0; row < keys + 2; ++row) {
      const Index at = row * problem.value_width;
      const bool sees = std::ranges::count(problem.seen_by(0, row), spoilt) > 0;
      expect(sees ? !std::isfinite(after[at]) : after[at] == before[at],
             "only those who see it are touched");
    }
  });
}

TEST_CASE("a candidate's bits depend only on its history and itself", "[sequence_attention]") {
  Cpu cpu;
  for_seeds(16, [&](Random& random) {
    const Index history = random.between(0, 140);
    const Index candidates = random.between(1, 220);
    const Index width = random.between(1, 40);
    Problem all(random, {{3, 3}, {history + candidates, history + candidates, candidates}}, 1,
                width, width);
    all.weighting = random.pick({Weighting::softmax, Weighting::silu});
    all.scale = 0.37;
    all.precision = random.pick({Precision::float32, Precision::bfloat16});
    const Values together = Call<float>(random, all).forward(cpu);
    const Index row = 3 + history + random.between(0, candidates - 1);
    const auto row_of = [&](const Values& rows) {
      return Values(rows.begin() + row * width, rows.begin() + (row + 1) * width);
    };
    const auto history_and_own = [&](const Values& rows) {
      Values kept(rows.begin() + 3 * width, rows.begin() + (3 + history) * width);
      std::ranges::copy(row_of(rows), std::back_inserter(kept));
      return kept;
    };
    Problem one(random, {{1, history + 1, 1}}, 1, width, width);
    one.weighting = all.weighting;
    one.scale = all.scale;
    one.precision = all.precision;
    one.query = row_of(all.query);
    one.key = history_and_own(all.key);
    one.value = history_and_own(all.value);
    expect(Call<float>(random, one).forward(cpu) == row_of(together), "it has the same bits alone");
  });
}

TEST_CASE(
    "threads share one long sequence with the same bits, in scratch that does not grow with it",
    "[sequence_attention][threads]") {
  for_seeds(4, [&](Random& random) {
    const Index keys = random.between(450, 700);
    Problem problem(
        random,
        {{4, 4},
         {random.pick({keys, keys - 130, keys + 50}), keys, random.pick<Index>({0, 250})},
         {1, 9}},
        1, 9, 17);
    problem.causal = random.between(0, 3) > 0;
    problem.weighting = random.pick({Weighting::softmax, Weighting::silu});
    const Call<float> call(random, problem);
    Cpu one;
    Cpu several({.threads = 4});
    expect(call.both_passes(one) == call.both_passes(several), "the bits are the same");
  });
  Cpu cpu;
  const std::vector<float> rows(2 * 3000);
  std::vector<float> output(rows.size());
  const View<const float> input(rows, {3000, 1, 2});
  const Integers offsets{0, 3000};
  sequence_attention_forward(cpu, {input, input, input, offsets, {}, {}, {output, {3000, 1, 2}}});
  CHECK(cpu.scratch_bytes() < 200'000);
}

TEST_CASE("sequence_attention names what is wrong, and writes nothing", "[sequence_attention]") {
  using Args = SequenceAttentionForwardArgs<float>;
  Cpu cpu;
  Random random(1);
  const Problem problem(random, {{2, 3, 1}, {2, 2}}, 2, 3, 4);
  const Call<float> call(random, problem);
  const auto with = [&](const std::function<void(Args&)>& change) {
    Args args = call.args;
    change(args);
    return [&cpu, args] { sequence_attention_forward(cpu, args); };
  };
  const Integers lengths{2, 2, 0}, falling{0, 6, 5}, too_many{1, 3}, negative{-1, 0};
  expect_error<IndexError>(with([&](Args& args) { args.query_offsets = lengths; }),
                           {"query_offsets[0] is 2", "queries, 4", "sequences' lengths"});
  expect_error<IndexError>(with([&](Args& args) { args.key_offsets = falling; }),
                           {"key_offsets[1] is 6", "keys"});
  expect_error<IndexError>(with([&](Args& args) { args.candidates = too_many; }),
                           {"candidates[1] is 3", "[0, 2]"});
  expect_error<IndexError>(with([&](Args& args) { args.candidates = negative; }),
                           {"candidates[0] is -1"});
  expect_error<ShapeError>(with([&](Args& args) { args.candidates = lengths; }),
                           {"candidates must have shape [B]"});
  expect_error<ShapeError>(with([&](Args& args) { args.key_offsets = too_many; }),
                           {"key_offsets must have the shape"});
  expect_error<ShapeError>(with([](Args& args) { args.key_offsets = {}; }),
                           {"without key_offsets"});
  expect_error<ShapeError>(with([](Args& args) { args.key = args.value; }), {"the width of query"});
  expect_error<ShapeError>(with([](Args& args) { args.value = args.query; }),
                           {"the rows and the heads of key"});
  expect_error<ShapeError>(with([](Args& args) { args.output = args.output.sliced(2, 0, 3); }),
                           {"output must have shape [4, 2, 4]"});
  expect_error<ShapeError>(with([](Args& args) { args.scale = 1e39; }), {"scale must be finite"});
  expect_error<ShapeError>(with([](Args& args) { args.precision = Precision::int8; }),
                           {"precision"});
  CHECK((call.output.untouched() && call.log_sums.untouched()));

  SequenceAttentionBackwardArgs<float> back = call.backward_args({}, {}, {});
  back.log_sums = {};
  expect_error<ShapeError>([&] { sequence_attention_backward(cpu, back); },
                           {"log_sums is required"});
}

}  // namespace rankops::test::sequence_attention_tests
