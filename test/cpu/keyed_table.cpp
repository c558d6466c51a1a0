// Keyed tables in one process.
#include <numeric>
#include <thread>

#include "support/allocations.hpp"
#include "support/keyed_trial.hpp"

namespace rankops::test::keyed_table_tests {
namespace {

using Table = KeyedTable<Adagrad>;

void pull(Table& table, Pulled<>& pulled, const Keys& keys, bool create = true) {
  Cpu cpu;
  pull_rows(cpu, table, pulled, {.keys = view_of_keys(keys), .create = create});
}

/// Pushes a gradient of ones.
void push(Table& table, const Pulled<>& pulled, double learning_rate = 1) {
  Cpu cpu;
  std::fill_n(pulled.grad_rows().data(), pulled.grad_rows().size(), 1.F);
  push_rows(cpu, table, pulled, Adagrad{learning_rate});
}

void follow_plain_map(
    const std::function<std::unique_ptr<AnyKeyed>(const KeyedTableOptions&)>& make) {
  for_seeds(4, [&](Random& random) {
    const auto table = make(any_keyed_options(random));
    KeyedTrial trial(*table, 0, 1, random);
    Cpu cpu;
    for (int step = 0; step < 10; ++step) trial.step(plainly(cpu));
  });
}

template <class... Optimizers>
struct EachOptimizer {
  template <class T>
  static void follows_plain_map() {
    (follow_plain_map([](const KeyedTableOptions& options) {
       return std::unique_ptr<AnyKeyed>(new Keyed<Optimizers, T>(options));
     }),
     ...);
  }
};

TEMPLATE_TEST_CASE("a keyed table follows a plain map, with every optimiser", "[keyed]", float,
                   double, Fp16, Bf16) {
  detail::Optimizers::Into<EachOptimizer>::follows_plain_map<TestType>();
}

TEST_CASE("gradients too large for the cache are zero after a pull too", "[keyed]") {
  for (const Index width : {128, 300, 301}) {
    Table table({.width = width, .init_scale = 0});
    Pulled<> pulled;
    const Keys keys = keys_from(0, 4'300'000 / width);
    const auto gradient_bytes = [&] {
      return std::as_writable_bytes(
          std::span(pulled.grad_rows().data(), keys.size() * detail::to_size(width)));
    };
    pull(table, pulled, keys, /*create=*/false);
    std::memset(gradient_bytes().data(), 1, gradient_bytes().size());
    pull(table, pulled, keys, /*create=*/false);
    const std::vector<std::byte> zeros(gradient_bytes().size());
    CHECK(std::memcmp(gradient_bytes().data(), zeros.data(), zeros.size()) == 0);
  }
}

TEST_CASE("all 64 bits of a key count, and signed keys are sign-extended", "[keyed]") {
  Table table({.width = 2});
  Pulled<> pulled;
  const Keys ends{0, Key{1} << 63U, (Key{1} << 63U) + 1, ~Key{0}};
  pull(table, pulled, ends);
  REQUIRE(table.size() == 4);
  CHECK(Keys(pulled.keys().data(), pulled.keys().data() + 4) == ends);
  const Values last = contents_of(table).at(~Key{0});

  Cpu cpu;
  for (const auto type : {Indices::Type::int32, Indices::Type::int64}) {
    pull_rows(cpu, table, pulled, {.keys = Indices({}, {-1}, type).view()});
    CHECK(values_of(pulled.rows()) == last);
    pull_rows(cpu, table, pulled, {.keys = Indices({1}, {-1}, type).view(), .padding_key = -1});
    CHECK(values_of(pulled.ids()) == Values{-1});
  }
  CHECK(table.size() == 4);
  pull_rows(cpu, table, pulled, {.keys = Indices({1}, {-1}, Indices::Type::uint32).view()});
  CHECK(contents_of(table).contains(0xFFFFFFFF));
  const Indices filler({1}, {-1}, Indices::Type::uint32);
  expect_error<ShapeError>(
      [&] { pull_rows(cpu, table, pulled, {.keys = filler.view(), .padding_key = -1}); },
      {"padding_key is -1", "uint32"});
}

TEST_CASE("on any number of threads, keys are numbered as they first appear", "[keyed][threads]") {
  Random random(1);
  Integers keys = random.integers(40'001, 0, 30'000);
  keys[5] = keys[39'000] = -1;
  std::map<Index, Index> numbers{{-1, -1}};
  Integers expected;
  for (const Index key : keys)
    expected.push_back(numbers.emplace(key, std::ssize(numbers) - 1).first->second);
  Table table({.width = 1});
  Pulled<> pulled;
  for (const int threads : {1, 2, 3}) {
    Cpu cpu({.threads = threads});
    pull_rows(cpu, table, pulled, {.keys = keys, .create = false, .padding_key = -1});
    CHECK(std::equal(expected.begin(), expected.end(), pulled.ids().data()));
  }
}

TEST_CASE("ids have the shape of the keys, in any layout and type", "[keyed]") {
  for_seeds(20, [](Random& random) {
    const Shape shape{random.between(0, 3), random.between(1, 4), random.between(1, 5)};
    const Integers keys = random.integers(size_of(shape), 0, 9);
    Cpu cpu;
    Table table({.width = 1, .max_rows = 10});
    Pulled<> pulled;
    pull_rows(cpu, table, pulled, {.keys = Indices::any(random, shape, keys).view()});
    expect(pulled.ids().shape() == shape, "ids have the keys' shape");
    for (Index at = 0; at < keys.count(); ++at) {
      expect(std::cmp_equal(pulled.keys().data()[pulled.ids().data()[at]], keys[at]),
             "an id leads to its key");
    }
  });
}

template <class T>
Values first_rows(const KeyedTableOptions& options, const Keys& keys, int threads = 1) {
  Cpu cpu({.threads = threads});
  KeyedTable<Sgd, T> table(options);
  Pulled<T> pulled;
  pull_rows(cpu, table, pulled, {.keys = view_of_keys(keys)});
  return values_of(pulled.rows());
}

TEST_CASE("new rows are uniform, and depend on seed, key and column alone", "[keyed][threads]") {
  constexpr Index count = 20'000;
  const Keys keys = keys_from(0, count);
  const Values values = first_rows<float>({.width = 2, .seed = 1, .init_scale = 3}, keys);
  const Values reseeded = first_rows<float>({.width = 2, .seed = 2, .init_scale = 3}, keys);
  Values tenths = Values::zeros(10);
  for (const double value : values)
    tenths[static_cast<Index>(std::floor((value + 3) / 0.6))] += 10.0 / (2 * count);
  CHECK_NOTHROW(expect_values(tenths, Values(10, 1), 0.03));
  // The variance is 3, so a mean of products has the deviation 3 / √40,000 = 0.015.
  const auto correlation = [&](const Values& other, Index shift) {
    return std::inner_product(values.begin() + shift, values.end(), other.begin(), 0.0) /
           (2 * count);
  };
  for (const Index shift : {1, 2, 3}) CHECK(std::abs(correlation(values, shift)) < 0.06);
  for (const Index shift : {0, 1, 2}) CHECK(std::abs(correlation(reseeded, shift)) < 0.06);

  const Values backwards = first_rows<float>({.width = 3, .seed = 1, .init_scale = 3},
                                             Keys(keys.rbegin(), keys.rend()), /*threads=*/3);
  Index other = 0;
  for (Index at = 0; at < 2 * count; ++at) {
    other += values[at] == backwards[(count - 1 - at / 2) * 3 + at % 2] ? 0 : 1;
  }
  CHECK(other == 0);

  // To nearest, the largest would round to the bf16 above 0.01.
  const auto [least, most] = std::ranges::minmax(first_rows<Bf16>({.width = 1}, keys));
  CHECK((least >= -0.01 && least < -0.0099 && most <= 0.01 && most > 0.0099));
}

TEST_CASE("stochastic rounding takes its bits from the key, as a plain table's from the id",
          "[keyed]") {
  constexpr Index count = 50;
  constexpr Index width = 9;
  const Keys keys = keys_from(1000 + count - 1, count, ~Key{0});
  const Tensor<Bf16> plain({count, width}, Values(count * width, 1));
  const Tensor<float> gradient({count, width}, Values(count * width, 1));
  KeyedTable<Sgd, Bf16> table({.width = width, .seed = 7});
  Pulled<Bf16> pulled;
  Cpu cpu;
  assign_rows(cpu, table, {view_of_keys(keys), plain.view()});
  for (Index step = 1; step <= 100; ++step) {
    pull_rows(cpu, table, pulled, {.keys = view_of_keys(keys)});
    std::fill_n(pulled.grad_rows().data(), count * width, 1.F);
    push_rows(cpu, table, pulled, Sgd{1e-3});
    update_rows<Bf16, float>(cpu,
                             {.table = plain.view(),
                              .rows = view_of_keys(keys_from(0, count)),
                              .grad_rows = gradient.view(),
                              .start_index = 1000,
                              .step = step,
                              .rounding = Rounding::stochastic,
                              .seed = 7},
                             Sgd{1e-3});
  }
  Values weights;
  for (const auto& [key, row] : contents_of(table))
    weights.insert(weights.end(), row.begin(), row.end());
  CHECK(weights == plain.values());
  CHECK(std::abs(std::accumulate(weights.begin(), weights.end(), 0.0) / (count * width) - 0.9) <
        0.005);
}

TEST_CASE("several pulls may be in use at once, across evictions and moves", "[keyed]") {
  Table table({.width = 1, .init_scale = 0});
  Pulled<> first;
  Pulled<> second;
  Pulled<> unknown;
  pull(table, first, {1, 2, 3});
  pull(table, second, {3, 4});
  pull(table, unknown, {5, 6}, /*create=*/false);
  push(table, second);
  CHECK(table.evict(1) == 2);  // 1 and 2, whose places 3 and 4 take
  pull(table, second, {5, 1});

  Table moved = std::move(table);
  const Pulled<> kept = std::move(first);
  push(moved, kept, std::sqrt(2.0));
  push(moved, unknown, 5);  // 5 had no row at that pull
  const Contents contents = contents_of(moved);
  Values all;
  for (const auto& [key, row] : contents) all.insert(all.end(), {static_cast<double>(key), row[0]});
  CHECK_NOTHROW(expect_values(all, {1, -std::sqrt(2.0), 3, -2, 4, -1, 5, 0}, 1e-6));
}

TEST_CASE("a pull allows one push", "[keyed]") {
  for (const bool create : {true, false}) {
    Table table({.width = 1, .init_scale = 0});
    Pulled<> pulled;
    pull(table, pulled, {7});
    pull(table, pulled, {7}, create);
    push(table, pulled);
    expect_error<ShapeError>([&] { push(table, pulled); }, {"pushed already"});
    CHECK(contents_of(table) == Contents{{7, {-1}}});
  }
}

TEST_CASE("a creating pull and an assignment keep a row from being evicted", "[keyed]") {
  Cpu cpu;
  Table table({.width = 1});
  Pulled<> pulled;
  pull(table, pulled, {6, 7, 8});
  for (int step = 0; step < 3; ++step) {
    pull(table, pulled, {1});
    push(table, pulled);
  }
  const float five = 5;
  pull(table, pulled, {6}, /*create=*/false);
  pull(table, pulled, {7});
  assign_rows(cpu, table, {view_of_keys({8}), {&five, {1, 1}}});
  CHECK(table.evict(3) == 1);
  CHECK_FALSE(contents_of(table).contains(6));
}

TEST_CASE("an assigned row starts anew, and Ftrl keeps it", "[keyed]") {
  Cpu cpu;
  KeyedTable<Ftrl> table({.width = 1});
  Pulled<> pulled;
  const auto step = [&](float gradient) {
    pull_rows(cpu, table, pulled, {.keys = view_of_keys({7})});
    *pulled.grad_rows().data() = gradient;
    push_rows(cpu, table, pulled, Ftrl{0.1});
  };
  step(3);
  const float five = 5;
  assign_rows(cpu, table, {view_of_keys({7}), {&five, {1, 1}}});
  step(0);
  CHECK(contents_of(table) == Contents{{7, {5}}});
}

TEST_CASE("a keyed table refuses bad arguments by name, and stays as it was", "[keyed]") {
  const auto refused = [](const std::function<void()>& call,
                          std::initializer_list<std::string_view> words) {
    CHECK_NOTHROW(expect_error<ShapeError>(call, words));
  };
  refused([] { Table({}); }, {"width is required"});
  refused([] { Table({.width = 1, .init_scale = -1}); }, {"init_scale", "-1"});
  refused([] { Table({.width = 1, .init_scale = 1e39}); }, {"init_scale", "finite as a float"});
  refused([] { Table({.width = 1, .max_rows = -2}); }, {"max_rows", "-2"});
  refused([] { Table({.width = 1, .admit_after = 0}); }, {"admit_after must be at least 1"});
  refused([] { Table({.width = 1, .when_full = WhenFull::evict}); }, {"evict needs a max_rows"});

  Cpu cpu;
  Table table({.width = 2, .max_rows = 3});
  Table twin(table.options());
  Pulled<> pulled;
  const Keys keys{8, 9};
  float rows[6] = {};
  refused([&] { push(table, pulled); }, {"push_rows", "call pull_rows"});
  pull(table, pulled, keys);
  const Contents before = contents_of(table);
  const Values pulled_before = values_of(pulled.rows());
  refused([&] { pull_rows(cpu, table, pulled, {}); }, {"keys", "absent"});
  refused([&] { pull_rows(cpu, std::as_const(table), pulled, {view_of_keys(keys)}); },
          {"const table", "create = false"});
  refused([&] { push(twin, pulled); }, {"another table"});
  refused([&] { push_rows(cpu, table, pulled, {}); }, {"learning_rate", "required"});
  refused([&] { assign_rows(cpu, table, {view_of_keys(keys), {rows, {2, 3}}}); },
          {"rows", "[2, 2]"});
  refused([&] { erase_rows(cpu, table, {}); }, {"erase_rows", "keys", "absent"});
  refused([&] { table.evict(-1); }, {"idle_steps"});
  CHECK_NOTHROW(expect_error<Error>([&] { pull(table, pulled, {1, 8, 2}); },
                                    {"pull_rows", "full", "4 rows", "max_rows is 3"}));
  CHECK_NOTHROW(expect_error<Error>(
      [&] { assign_rows(cpu, table, {view_of_keys({1, 8, 2}), {rows, {3, 2}}}); }, {"full"}));
  CHECK(contents_of(table) == before);
  CHECK(table.steps() == 0);
  CHECK(values_of(pulled.rows()) == pulled_before);
  pull(table, pulled, {1, 1, 8});
  CHECK(table.size() == 3);
}

TEST_CASE("many threads read a const table at once", "[keyed][threads]") {
  Table table({.width = 5});
  Pulled<> all;
  pull(table, all, keys_from(0, 3000));
  Values expected = values_of(all.rows());
  expected.resize(3100 * 5);
  std::atomic<int> right = 0;
  const auto read = [&, &shared = std::as_const(table)] {
    Cpu cpu;
    Pulled<> pulled;
    pull_rows(cpu, shared, pulled, {.keys = view_of_keys(keys_from(0, 3100)), .create = false});
    right += values_of(pulled.rows()) == expected ? 1 : 0;
  };
  for (std::jthread readers[] = {std::jthread(read), std::jthread(read), std::jthread(read)};
       std::jthread & reader : readers) {
    reader.join();
  }
  CHECK(right == 3);
  CHECK(table.size() == 3000);
}

TEST_CASE("a steady state of new and evicted keys allocates nothing", "[keyed]") {
  Cpu cpu;
  Table table({.width = 3});
  Pulled<> pulled;
  Keys keys = keys_from(0, 1000);
  long warm = 0;
  Index evicted = 0;
  for (int step = 0; step < 200; ++step) {
    if (step == 10) warm = allocations;
    for (Key& key : keys) key += 700;
    pull_rows(cpu, table, pulled, {.keys = view_of_keys(keys)});
    push_rows(cpu, table, pulled, Adagrad{0.1});
    evicted += table.evict(5);
  }
  const long extra = allocations - warm;
  CHECK(extra == 0);
  CHECK(table.size() == 4 * 700 + 1000);
  CHECK(evicted == 195 * 700);
}

TEST_CASE("keys that count up, or differ in their high bits, spread evenly over ranks", "[keyed]") {
  constexpr Index each = 500;
  for (const int nranks : {2, 3, 64}) {
    for (const unsigned shift : {0U, 6U, 16U, 32U, 48U}) {
      Values counts = Values::zeros(nranks);
      for (const Key key : keys_from(0, each * nranks, Key{1} << shift)) {
        ++counts[detail::owner_of(key, nranks)];
      }
      CHECK_NOTHROW(expect_values(counts, Values(counts.size(), each), 0.2));  // 4.5 deviations
    }
  }
}

}  // namespace
}  // namespace rankops::test::keyed_table_tests
