#include <map>
#include <span>

#include "support/bags.hpp"
#include "support/plain_optimizers.hpp"

namespace rankops::test::update_tests {

/// A table and its state, with random contents and layouts, beside a copy in double.
template <class T, class Optimizer>
class Trained {
 public:
  /// Draws 2 options: whether there is a schedule, and a state that could be absent.
  Trained(Draw& draw, const Shape& shape)
      : width_(shape.ndim() == 0 ? 1 : shape.back()),
        weights_(draw.random.whole(size_of(shape))),
        history_(draw.random.whole(size_of(state_shape(optimizer_, shape)))),
        table_(shape, weights_, output_order(draw.random)),
        state_(state_shape(optimizer_, shape), squared(history_), output_order(draw.random)),
        step_(draw.random.pick<Index>({1, 2, 7, 100'000})),
        schedule_({2}, {static_cast<double>(step_), optimizer_.learning_rate},
                  output_order(draw.random)),
        scheduled_(draw.option()),
        has_state_(draw.option() || !std::same_as<Optimizer, Sgd>),
        rounding_(draw.random.coin() ? Rounding::nearest : Rounding::stochastic) {}

  /// `args`, with the fields that all updates have.
  template <class Args>
  Args in(Args args) const {
    args.table = table_.view();
    args.state = given(has_state_, state_.view());
    args.step = scheduled_ ? 0 : step_;
    args.rounding = rounding_;
    args.schedule = given(scheduled_, schedule_.view());
    return args;
  }

  Optimizer optimizer() const {
    Optimizer result = optimizer_;
    if (scheduled_) result.learning_rate = Optimizer().learning_rate;
    return result;
  }

  /// Adds factor · gradients[from] to the gradient of `row`.
  void add(Index row, const Values& gradients, Index from, double factor = 1) {
    Values& sum = sums_.try_emplace(row, Values::zeros(width_)).first->second;
    for (Index d = 0; d < width_; ++d) sum[d] += factor * gradients[from * width_ + d];
  }

  void expect_one_step() {
    for (const auto& [row, g] : sums_) {
      const Index states = history_.count() / state_.shape()[0];
      plain_step(optimizer_,
                 {width_, weights_.data() + row * width_, history_.data() + row * states, g.data(),
                  static_cast<double>(step_)});
    }
    expect_values(table_, weights_, tolerance_of<T>());
    expect_values(state_, history_, tolerance_of<SumType<T>>());
  }

 private:
  static const Values& squared(Values& values) {
    for (double& value : values) value *= value;
    return values;
  }

  Optimizer optimizer_ = telling(Optimizer());
  Index width_;
  Values weights_;
  Values history_;
  Tensor<T> table_;
  Tensor<SumType<T>> state_;
  Index step_;
  Tensor<double> schedule_;
  bool scheduled_;
  bool has_state_;
  Rounding rounding_;
  std::map<Index, Values> sums_;
};

/// Rows and −1 in any order, or as a sparse backward pass leaves them.
inline Integers any_rows(Random& random, Index count, Index table_rows) {
  Integers rows = random.integers(count, -1, table_rows - 1);
  if (random.coin()) return rows;
  std::set<Index> distinct(rows.begin(), rows.end());
  distinct.erase(-1);
  rows.assign(distinct.begin(), distinct.end());
  rows.resize(static_cast<std::size_t>(count), -1);
  return rows;
}

template <class T, class U, class Optimizer>
void try_rows(Backend& backend, Draw& draw) {
  Random& random = draw.random;
  const Shape shape{draw.extent(random.between(2, 70)), draw.extent(any_width(random))};
  const Integers listed = any_rows(random, draw.extent(random.between(2, 60)), shape[0]);
  Trained<T, Optimizer> trained(draw, shape);
  const auto rows = Indices::any(random, {listed.count()}, listed);
  const auto grad_rows = Tensor<U>::input(random, {listed.count(), shape[1]});
  const auto args = trained.in(UpdateRowsArgs<T, Space, U>{
      .rows = rows.view(), .grad_rows = grad_rows.view(), .start_index = random.between(0, 9)});
  backend.run([&](auto& context) { update_rows(context, args, trained.optimizer()); });
  const Values gradients = grad_rows.values();
  for (Index at = 0; at < listed.count(); ++at) {
    if (listed[at] >= 0) trained.add(listed[at], gradients, at);
  }
  trained.expect_one_step();
}

template <class T, class U, class Optimizer>
void try_dense(Backend& backend, Draw& draw) {
  Random& random = draw.random;
  const Index extents[] = {draw.extent(3), draw.extent(5), draw.extent(any_width(random))};
  const Shape shape = std::span(extents).last(random.pick<std::size_t>({0, 1, 2, 3, 3, 3}));
  Trained<T, Optimizer> trained(draw, shape);
  const auto grad = Tensor<U>::input(random, shape);
  const auto args = trained.in(UpdateDenseArgs<T, Space, U>{.grad = grad.view()});
  backend.run([&](auto& context) { update_dense(context, args, trained.optimizer()); });
  const Values gradients = grad.values();
  for (Index row = 0; row < state_shape(Sgd(), shape)[0]; ++row) trained.add(row, gradients, row);
  trained.expect_one_step();
}

template <class T, class U, class Optimizer>
void try_lookup(Backends& backends, Draw& draw) {
  Random& random = draw.random;
  const Shape shape = any_ids_shape(draw);
  const ShardedIds shard(draw, size_of(shape));
  const Shape table{shard.rows, draw.extent(any_width(random))};
  Trained<T, Optimizer> trained(draw, table);
  const auto ids = Indices::any(random, shape, shard.ids);
  const auto grad_output = Tensor<U>::input(random, c_embedding_shape(table, shape));
  const auto args = trained.in(CEmbeddingUpdateArgs<T, Space, U>{.ids = ids.view(),
                                                                 .grad_output = grad_output.view(),
                                                                 .start_index = shard.start,
                                                                 .vocab_size = shard.vocab_size,
                                                                 .bad_ids = shard.bad_ids});
  backends(shard.is_loose()).run([&](auto& context) {
    c_embedding_update(context, args, trained.optimizer());
  });
  const Values gradients = grad_output.values();
  for (Index at = 0; at < ids.size(); ++at) {
    if (shard.row(at) >= 0) trained.add(shard.row(at), gradients, at);
  }
  trained.expect_one_step();
}

template <class T, class U, class Optimizer>
void try_bags(Backends& backends, Draw& draw) {
  Random& random = draw.random;
  const RandomBags bags(draw);
  const BagTensors tensors(random, bags);
  const Index width = draw.extent(any_width(random));
  const bool weighted = draw.option();
  Trained<T, Optimizer> trained(draw, {bags.shard.rows, width});
  const auto weights = Tensor<U>::input(random, {tensors.ids.size()});
  const auto grad_output = Tensor<U>::input(random, bags.output_shape(random, width));
  const auto args = trained.in(tensors.in(EmbeddingBagUpdateArgs<T, Space, U>{
      .weights = given(weighted, weights.view()), .grad_output = grad_output.view()}));
  backends(bags.is_loose()).run([&](auto& context) {
    embedding_bag_update(context, args, trained.optimizer());
  });
  const Values gradients = grad_output.values();
  const Values factors = weights.values();
  bags.for_members([&](Index bag, Index at, Index row, double divisor) {
    trained.add(row, gradients, bag, (weighted ? factors[at] : 1) / divisor);
  });
  trained.expect_one_step();
}

template <class T, class U, class Optimizer>
void try_every_update(Index seeds) {
  Backends backends;
  Backend& backend = backends.strict;
  for_draws(seeds, {3, 2}, [&](Draw& draw) { try_rows<T, U, Optimizer>(backend, draw); });
  for_draws(seeds, {3, 2}, [&](Draw& draw) { try_dense<T, U, Optimizer>(backend, draw); });
  for_draws(seeds, {3, 2}, [&](Draw& draw) { try_lookup<T, U, Optimizer>(backends, draw); });
  for_draws(seeds, {4, 4}, [&](Draw& draw) { try_bags<T, U, Optimizer>(backends, draw); });
}

// The calls differ only before the optimiser, so a few combinations take all four.
TEST_CASE("every update equals a plain loop", "[update]") {
  constexpr Index seeds = on_host ? 40 : 8;
  try_every_update<float, float, RowwiseAdagrad>(seeds);
  try_every_update<double, double, Adam>(seeds);
  try_every_update<Fp16, Fp16, Adagrad>(seeds);
  try_every_update<Bf16, float, Sgd>(seeds);
}

template <class T, class... Optimizers>
void try_optimizers() {
  Backend backend;
  (for_draws(on_host ? 20 : 6, {3, 2},
             [&](Draw& draw) { try_rows<T, T, Optimizers>(backend, draw); }),
   ...);
}

// A device has one kernel for all types, which takes long to compile.
template <class... Optimizers>
struct EveryOptimizer {
  static void run() {
    try_optimizers<float, Optimizers...>();
    if constexpr (on_host) {
      try_optimizers<double, Optimizers...>();
      try_optimizers<Fp16, Optimizers...>();
      try_optimizers<Bf16, Optimizers...>();
    }
  }
};

TEST_CASE("every optimiser equals a plain loop", "[update]") {
  detail::Optimizers::Into<EveryOptimizer>::run();
}

static_assert(state_shape(Sgd(), {7, 3}) == Shape{7, 0});
static_assert(state_shape(Adagrad(), {7, 3}) == Shape{7, 3});
static_assert(state_shape(RowwiseAdagrad(), {7, 3}) == Shape{7});
static_assert(state_shape(Adam(), {2, 7, 3}) == Shape{14, 2, 3});
static_assert(state_shape(Ftrl(), {3}) == Shape{1, 2, 3});
static_assert(state_shape(Adam(), {dynamic, 3}) == Shape{dynamic, 2, 3});

/// One float weight and its state, which starts at zero.
template <class Optimizer>
struct OneWeight {
  OneWeight(const Optimizer& its_optimizer, double weight)
      : optimizer(its_optimizer),
        table({1, 1}, {weight}),
        state(state_shape(optimizer, {1, 1}),
              Values::zeros(size_of(state_shape(optimizer, {1, 1})))) {}

  /// Returns the new weight.
  double step(double gradient) {
    const Indices rows(Integers{0});
    const Tensor<float> grad_rows({1, 1}, {gradient});
    const UpdateRowsArgs<float, Space> args{
        table.view(), state.view(), rows.view(), grad_rows.view(), 0, ++steps};
    backend.run([&](auto& context) { update_rows(context, args, optimizer); });
    return table.values()[0];
  }

  Backend backend;
  Optimizer optimizer;
  Tensor<float> table;
  Tensor<float> state;
  Index steps = 0;
};

TEST_CASE("Adam and Ftrl take their known first steps", "[update]") {
  OneWeight adam(Adam{.learning_rate = 0.1}, 1);
  CHECK(std::abs(adam.step(2) - 0.9) < 1e-6);
  CHECK(std::abs(adam.step(-1) - 0.873366) < 1e-6);
  CHECK(OneWeight(Ftrl{.learning_rate = 1, .l1 = 1}, 0).step(3) == -0.5);
  CHECK(OneWeight(Ftrl{.learning_rate = 1, .l1 = 1}, 0).step(1) == 0);
}

TEST_CASE("Ftrl starts from the weight that is there", "[update]") {
  CHECK(OneWeight(Ftrl{.learning_rate = 1}, 0.5).step(1) == 0);
  for (const double beta : {0.0, 1.0, 2.0}) {
    OneWeight assigned(Ftrl{.learning_rate = 0.1, .beta = beta}, 5);
    CHECK(assigned.step(0) == 5);
    CHECK(assigned.step(0) == 5);
  }
}

TEST_CASE("a change of Ftrl's rate moves no weight", "[update]") {
  for (const double penalty : {0.0, 0.25}) {
    OneWeight one(Ftrl{.learning_rate = 0.001, .l1 = penalty, .l2 = penalty}, 1);
    const double first = one.step(0);
    CHECK(std::abs(first - 1) <= penalty / 400);
    one.optimizer.learning_rate = 0.1;
    CHECK(one.step(0) == first);
    const double trained = one.step(3);
    CHECK(std::abs(trained - (first - 3 / (40 + penalty))) < 1e-6);
    for (const double rate : {7.0, 1e-4, 0.3}) {
      one.optimizer.learning_rate = rate;
      CHECK(one.step(0) == trained);
    }
  }
}

TEST_CASE("at a constant rate, Ftrl is the published FTRL-Proximal", "[update]") {
  const Ftrl ftrl{.learning_rate = 0.5, .l1 = 1, .l2 = 0.25};
  OneWeight one(ftrl, 0);
  Random random(1);
  std::map<int, int> signs;
  for (double w = 0, z = 0, n = 0; const double noise : random.reals(300)) {
    const double g =
        noise / 2 + 2 * std::cos(static_cast<double>(one.steps) / 10);  // so w changes sign
    z += g - (std::sqrt(n + g * g) - std::sqrt(n)) / ftrl.learning_rate * w;
    n += g * g;
    w = (std::clamp(z, -ftrl.l1, ftrl.l1) - z) /
        ((1 + std::sqrt(n)) / ftrl.learning_rate + ftrl.l2);
    REQUIRE(std::abs(one.step(g) - w) < 1e-5);
    ++signs[int{w > 0} - int{w < 0}];
  }
  CHECK(signs.size() == 3);
}

TEMPLATE_TEST_CASE("a step past the range of 16 bits stores the largest number", "[update]", Fp16,
                   Bf16) {
  using T = TestType;
  constexpr bool is_fp16 = half_format<T> == HalfFormat::fp16;
  constexpr double largest = is_fp16 ? 65504 : 0x1.FEp127;
  constexpr Index width = 37;
  Backend backend;
  for (const Rounding rounding : {Rounding::nearest, Rounding::stochastic}) {
    Values gradients(width, 1e6);
    gradients.resize(2 * width, -1e6);
    Values due(width, -largest);
    due.resize(2 * width, largest);
    const Tensor<T> table({2, width}, Values::zeros(2 * width));
    const Indices rows(Integers{0, 1});
    const Tensor<float> grad_rows({2, width}, gradients);
    const UpdateRowsArgs<T, Space, float> args{
        table.view(), {}, rows.view(), grad_rows.view(), 0, 1, rounding};
    backend.run([&](auto& context) { update_rows(context, args, Sgd{is_fp16 ? 0.1 : 1e35}); });
    CHECK(table.values() == due);
  }
}

TEST_CASE("no accepted setting turns a gradient of zero into NaN", "[update]") {
  for (const double tiny : {0.0, 1e-50}) {
    for (const double rate : {0.5, 3e38}) {
      CAPTURE(tiny, rate);
      CHECK(OneWeight(Adagrad{rate, tiny}, 2).step(0) == 2);
      CHECK(OneWeight(RowwiseAdagrad{rate, tiny}, 2).step(0) == 2);
      CHECK(OneWeight(Adam{.learning_rate = rate, .epsilon = tiny}, 2).step(0) == 2);
      CHECK(OneWeight(Ftrl{.learning_rate = rate, .beta = tiny}, 0).step(0) == 0);
    }
    // Nor does a gradient whose square underflows take a step longer than the rate.
    CHECK(std::abs(OneWeight(Adagrad{0.5, tiny}, 0).step(1e-30)) <= 0.5);
  }
}

template <class Optimizer>
void expect_refusal(const Optimizer& optimizer, std::string_view words) {
  OneWeight one(optimizer, 2);
  expect_error<ShapeError>([&] { one.step(0); }, {"update_rows", words});
  expect_values(one.table, {2});
}

TEST_CASE("updates refuse settings that are wrong, or do not fit the type", "[update]") {
  expect_refusal(Sgd{}, "learning_rate is required");
  expect_refusal(Sgd{-1}, "must be at least 0 (got learning_rate -1)");
  expect_refusal(Sgd{1e39}, "learning_rate must be at least 0, and finite as a float");
  expect_refusal(Sgd{1, -1}, "got weight_decay -1");
  expect_refusal(Sgd{1e20, 1e20}, "learning_rate * weight_decay");
  expect_refusal(Adagrad{1, 1e39}, "got epsilon 1e+39");
  expect_refusal(RowwiseAdagrad{1, std::nan("")}, "epsilon must be");
  expect_refusal(Adam{1, 1}, "beta1 must lie in [0, 1)");
  expect_refusal(Adam{1, 0.9, -0.1}, "beta2 must lie in [0, 1)");
  expect_refusal(Adam{1, 0.9, 0.9, -1}, "got epsilon -1");
  expect_refusal(Ftrl{0}, "learning_rate must be above 0");
  expect_refusal(Ftrl{1e-50}, "1 / learning_rate");
  expect_refusal(Ftrl{1, -1}, "got l1 -1");
  expect_refusal(Ftrl{1, 0, 1e39}, "got l2 1e+39");
  expect_refusal(Ftrl{1, 0, 0, -1}, "got beta -1");
}

TEST_CASE("a hot 16-bit row's gradient is never rounded", "[update]") {
  Backend backend;
  const Tensor<Fp16> table({1, 1}, {1});
  const Tensor<float> state({1, 1}, {0});
  const Indices ids(Integers{0, 0});
  const Tensor<Fp16> grad_output({2, 1}, {40'000, 40'000});
  backend.run([&](auto& context) {
    c_embedding_update<Fp16>(context, {table.view(), state.view(), ids.view(), grad_output.view()},
                             Adagrad{.learning_rate = 0.5});
  });
  CHECK(table.values() == Values{0.5});
}

TEST_CASE("a refused update changes nothing", "[update]") {
  Backend backend;
  const Tensor<double> table({3, 1}, {1, 2, 3});
  const Tensor<double> state({3, 2, 1}, {1, 1, 1, 1, 1, 1});
  const Tensor<double> three({3, 1}, {1, 1, 1});
  const Tensor<double> two({2, 1}, {1, 1});
  const Indices good(Integers{0, 1, 2});
  const Indices bad(Integers{0, 1, 3});
  const Indices offsets(Integers{0, 1, 3});
  const Adam adam{.learning_rate = 0.5};
  const auto refuses = [&]<class E>(E /*type*/, std::string_view words, const auto& call) {
    CAPTURE(words);
    CHECK_NOTHROW(expect_error<E>([&] { backend.run(call); }, {words}));
    CHECK(table.values() == Values{1, 2, 3});
    CHECK(state.values() == Values(6, 1));
  };
  const IndexError index("");
  const ShapeError shape("");

  refuses(index, "update_rows: rows holds 3 at position 2", [&](auto& context) {
    update_rows<double>(context, {table.view(), state.view(), bad.view(), three.view(), 0, 1},
                        adam);
  });
  const Indices below(Integers{-2, 0, 1});
  refuses(index, "rows holds -2 at position 0", [&](auto& context) {
    update_rows<double>(context, {table.view(), state.view(), below.view(), three.view(), 0, 1},
                        adam);
  });
  refuses(index, "c_embedding_update: ids holds id 3 at position 2", [&](auto& context) {
    c_embedding_update<double>(context,
                               {.table = table.view(),
                                .state = state.view(),
                                .ids = bad.view(),
                                .grad_output = three.view(),
                                .step = 1},
                               adam);
  });
  refuses(shape, "update_dense: grad must have shape [3, 1]", [&](auto& context) {
    update_dense<double>(context, {table.view(), state.view(), two.view(), 1}, adam);
  });

  using BagArgs = EmbeddingBagUpdateArgs<double, Space>;
  const auto bags_with = [&](const std::function<void(BagArgs&)>& change) {
    BagArgs args{table.view(), state.view(), good.view(), offsets.view(), {}, two.view()};
    args.vocab_size = 3;
    args.step = 1;
    change(args);
    return [args, adam](auto& context) { embedding_bag_update(context, args, adam); };
  };
  refuses(index, "id 3 at position 2", bags_with([&](BagArgs& a) { a.ids = bad.view(); }));
  const Indices falling(Integers{0, 3, 2});
  refuses(index, "offsets must not decrease",
          bags_with([&](BagArgs& a) { a.offsets = falling.view(); }));
  refuses(index, "end at the number of ids",
          bags_with([&](BagArgs& a) { a.offsets = good.view(); }));
  const Indices narrow({2, 2}, {0, 1, 0, 2});
  refuses(index, "the ids of feature 1",
          bags_with([&](BagArgs& a) { a.features = narrow.view(); }));
  refuses(shape, "state is required", bags_with([](BagArgs& a) { a.state = {}; }));
  refuses(shape, "state must have shape [3, 2, 1]",
          bags_with([&](BagArgs& a) { a.state = three.view(); }));
  refuses(shape, "step is required by this optimiser", bags_with([](BagArgs& a) { a.step = 0; }));
  refuses(shape, "got step -1", bags_with([](BagArgs& a) { a.step = -1; }));
  refuses(shape, "schedule must have shape [2]",
          bags_with([&](BagArgs& a) { a.schedule = three.view(); }));
  const std::pair<Values, const char*> schedules[] = {
      {{0, 0.5}, "step is required by this optimiser"},
      {{1.5, 0.5}, "step must be a whole number"},
      {{1, -0.5}, "got learning_rate -0.5"}};
  for (const auto& [values, words] : schedules) {
    const Tensor<double> schedule({2}, values);
    refuses(shape, words, bags_with([&](BagArgs& a) { a.schedule = schedule.view(); }));
  }
}

}  // namespace rankops::test::update_tests
