// The same bits at any thread count and no allocation, on calls large enough to use the threads.
// The test `lists.contracts` fails if an entry point is not called here.
#include <array>
#include <atomic>
#include <bit>
#include <thread>

#include "rankops/feed/detail/live_table.hpp"
#include "rankops/feed/keyed_bag.hpp"
#include "support/allocations.hpp"
#include "support/checks.hpp"

namespace rankops::test::contracts_tests {
namespace {

/// Every operator once, on values whose sums depend on their order.
template <class T>
class Workload {
 public:
  explicit Workload(Index seed) : random_(seed) {
    for (const Shape& size : {Shape{1, 2100, 20, 24}, Shape{5, 70, 290, 33}, Shape{2, 30, 40, 257},
                              Shape{3, 700, 40, 1}, Shape{9, 2, 300, 90}})
      add_batch_fc(size);
    add_rank_attention({2500, 12, 17, 2});
    add_rank_attention({150, 280, 20, 3});
    add_tables();
    add_quantized();
    add_keyed();
    if constexpr (std::same_as<T, float>) add_served();
    add_unzip();
    add_scores();
    add_attention();
    add_layers();
  }

  void run(Cpu& cpu) {
    for (auto& [values, first] : outputs_) std::copy(first.begin(), first.end(), values.begin());
    for (const auto& call : calls_) call(cpu);
  }

  std::vector<std::vector<T>> results() const {
    std::vector<std::vector<T>> all;
    for (const auto& output : outputs_) all.push_back(output.first);
    return all;
  }

 private:
  template <class U>
  View<U> keep(const Shape& shape, const auto& values) {
    const auto owner = std::make_shared<std::vector<U>>();
    for (const auto value : values) owner->push_back(from_double<U>(static_cast<double>(value)));
    owners_.push_back(owner);
    return {owner->data(), shape};
  }

  View<T> input(const Shape& shape) { return keep<T>(shape, random_.reals(size_of(shape))); }

  View<T> output(const Shape& shape) {
    const View<T> first = input(shape);
    const std::vector<T> values(first.data(), first.data() + first.size());
    return {outputs_.emplace_back(values, values).first.data(), shape};
  }

  void add_batch_fc(const Shape& size) {
    const BatchFcForwardArgs<T> args{input({size[0], size[1], size[2]}),
                                     input({size[0], size[2], size[3]}), input({size[0], size[3]}),
                                     output({size[0], size[1], size[3]})};
    const BatchFcBackwardArgs<T> back{args.input,
                                      args.weight,
                                      args.output,
                                      output(args.input.shape()),
                                      add_to(output(args.weight.shape())),
                                      output({size[3], size[0]}).transposed()};
    calls_.emplace_back([=](Cpu& cpu) {
      batch_fc_forward(cpu, args);
      batch_fc_backward(cpu, back);
    });
    if constexpr (std::same_as<T, float>) {
      Cpu packer;
      for (const Precision precision : {Precision::float16, Precision::int8}) {
        calls_.emplace_back([=, weight = PackedWeights(packer, args.weight, precision),
                             result = output(args.output.shape())](Cpu& cpu) {
          packed_fc_forward(cpu,
                            {args.input, weight, args.bias, result, Activation::gelu, args.output});
        });
      }
    }
  }

  void add_rank_attention(const Shape& size) {
    const Index columns = 2 * size[3] + 1;
    Integers offsets = random_.integers(size[0] * columns, 1, size[3]);
    for (Index at = 0; at < offsets.count(); ++at) {
      if (at % columns > 0 && at % columns % 2 == 0) offsets[at] = random_.between(0, size[0] - 1);
    }
    const RankAttentionForwardArgs<T> args{
        input({size[0], size[1]}), keep<int>({size[0], columns}, offsets),
        input({size[3] * size[3] * size[1], size[2]}), output({size[0], size[2]}),
        output({size[0], size[3] * size[1]})};
    const RankAttentionBackwardArgs<T> back{
        args.input,  args.rank_offset,           args.rank_param,
        args.output, output(args.input.shape()), output(args.rank_param.shape())};
    const BuildRankOffsetArgs build{keep<int>({9000}, random_.integers(9000, 0, 1)),
                                    keep<int>({9000}, random_.integers(9000, 0, 5)),
                                    keep<int>({9000, 9}, Integers(81'000))};
    calls_.emplace_back([=](Cpu& cpu) {
      build_rank_offset(cpu, build);
      rank_attention_forward(cpu, args);
      rank_attention_backward(cpu, back);
    });
  }

  void add_tables() {
    constexpr Index count = 40'000;
    constexpr Index vocab = 5000;
    constexpr Index width = 9;
    Integers bounds{0};
    for (Index bag = 1; bag <= 2000; ++bag) bounds.push_back(20 * bag - random_.between(0, 20));
    bounds.back() = count;
    const IndexView<> ids =
        keep<int>({count}, random_.integers(count, 0, random_.coin() ? 50 : vocab - 1));
    const IndexView<> offsets = keep<Index>({bounds.count()}, bounds);
    const IndexView<> features = keep<int>({2, 2}, Integers{0, vocab, 0, vocab});
    const View<Index> rows = keep<Index>({vocab}, Integers(vocab));
    const View<SumType<T>> history = keep<SumType<T>>({vocab, width}, Values(vocab * width));
    calls_.emplace_back([=, table = output({vocab, width}), looked_up = output({count, width}),
                         dense = output({vocab, width}), sparse = output({vocab, width}),
                         weights = input({count}), grad_weights = output({count}),
                         bags = output({2000, width}),
                         bag_sparse = output({vocab, width})](Cpu& cpu) {
      c_embedding_forward<T>(cpu, {table, ids, looked_up, 0, vocab});
      c_embedding_backward<T>(cpu, {ids, looked_up, dense, 0, vocab});
      c_embedding_backward_sparse<T>(cpu, {ids, looked_up, rows, sparse, vocab, 0, vocab});
      std::fill_n(history.data(), history.size(), 0);
      update_rows<T>(cpu, {table, history, rows, sparse}, Adagrad{0.1});
      embedding_bag_forward<T>(cpu, {table, ids, offsets, weights, bags, Pooling::mean});
      embedding_bag_backward<T>(
          cpu, {table, ids, offsets, weights, bags, add_to(dense), grad_weights, Pooling::mean});
      update_rows<T>(cpu, {table, {}, ids, looked_up}, Sgd{0.01});
      update_rows<T>(cpu, {table, history, ids, looked_up}, Adagrad{0.1});
      update_dense<T>(cpu, {table, history, dense}, Adagrad{0.1});
      c_embedding_update<T>(cpu, {table, history, ids, looked_up}, Adagrad{0.1});
      embedding_bag_update<T>(cpu,
                              {.table = table,
                               .state = history,
                               .ids = ids,
                               .offsets = offsets,
                               .grad_output = bags,
                               .pooling = Pooling::mean,
                               .features = features,
                               .padding_id = 7,
                               .step = 1,
                               .rounding = Rounding::stochastic},
                              Adagrad{0.1});
      embedding_bag_backward_sparse<T>(
          cpu, {table, ids, offsets, weights, bags, rows, bag_sparse, grad_weights, vocab});
      std::fill_n(history.data(), vocab, 0);
      update_rows<T>(cpu, {table, {history.data(), {vocab}}, rows, bag_sparse},
                     RowwiseAdagrad{0.1});
    });
  }

  void add_quantized() {
    constexpr Index count = 20'000;
    constexpr Index vocab = 5000;
    constexpr Index width = 18;
    const IndexView<> ids = keep<int>({count}, random_.integers(count, 0, vocab - 1));
    for (const int bits : {8, 4}) {
      const Shape shape{vocab, quantized_row_bytes(width, bits)};
      calls_.emplace_back([=, table = input({vocab, width}), weights = input({count}),
                           bytes = keep<std::uint8_t>(shape, Integers::zeros(size_of(shape))),
                           decoded = output({vocab, width}),
                           bags = output({count, width})](Cpu& cpu) {
        quantize_rows<T>(cpu, {table, bytes, bits});
        dequantize_rows<T>(cpu, {bytes, decoded, bits});
        quantized_bag_forward<T>(cpu, {bytes, ids, {}, weights, bags, bits});
      });
    }
  }

  // The table is made by hand, since a feed would bring in the JSON library.
  void add_served() {
    constexpr Index count = 20'000;
    constexpr Index rows = 5000;
    const View<T> values = input({rows, 9});
    detail::LiveTable live({.width = 9});
    detail::LiveTable::Update update(live);
    update.add_set(0, rows);
    for (Index row = 0; row < rows; ++row) {
      update[row].key = static_cast<std::uint64_t>(row);
      std::memcpy(update[row].row(), values.data() + 9 * row, 9 * sizeof(T));
    }
    const KeyedBagForwardArgs args{detail::FeedAccess::table_of(update.prepare()),
                                   keep<int>({count}, random_.integers(count, 0, 2 * rows)),
                                   keep<int>({5}, Integers{0, 7, 3000, 3100, count}),
                                   input({count}), output({4, 9})};
    update.commit();
    calls_.emplace_back([=](Cpu& cpu) { keyed_bag_forward(cpu, args); });
  }

  void add_keyed() {
    constexpr Index count = 20'000;
    const auto table = std::make_shared<KeyedTable<Adagrad, T>>(
        KeyedTableOptions{.width = 9, .rounding = Rounding::nearest});
    const auto pulled = std::make_shared<Pulled<T>>();
    const IndexView<> keys = keep<Index>({count}, random_.integers(count, 0, 9000));
    calls_.emplace_back([=, rows = input({count, 9}), looked_up = output({count, 9})](Cpu& cpu) {
      table->evict(1);
      erase_rows(cpu, *table, {keys});
      assign_rows(cpu, *table, {keys, rows});
      pull_rows(cpu, *table, *pulled, {keys});
      std::fill_n(pulled->grad_rows().data(), pulled->grad_rows().size(), 1);
      push_rows(cpu, *table, *pulled, Adagrad{0.1});
      pull_bags(cpu, *table, *pulled, {.keys = keys, .output = looked_up});
      push_bags(cpu, *table, *pulled, {.grad_output = rows}, Adagrad{0.1});
      pull_rows(cpu, *table, *pulled, {keys});
      c_embedding_forward<T>(cpu, {pulled->rows(), pulled->ids(), looked_up});
    });
    Cpu cpu;
    calls_.back()(cpu);  // the table grows now, rather than in a call that is counted
  }

  void add_unzip() {
    Integers bounds{0};
    for (Index segment = 0; segment < 30'000; ++segment) {
      bounds.push_back(bounds.back() + 5 * random_.between(0, 1));
    }
    calls_.emplace_back([lod = keep<int>({bounds.count()}, bounds), packed = input({30'000, 5}),
                         spread = output({30'000, 5}), rows = output({30'000, 5}),
                         flat = output({150'000})](Cpu& cpu) {
      unzip_forward<T>(cpu, {packed, lod, spread});
      unzip_backward<T>(cpu, {lod, spread, rows});
      unzip_backward<T>(cpu, {lod, spread, add_to(flat)});
    });
  }

  void add_attention() {
    constexpr Index rows = 700;
    const Index cut = random_.between(0, 100);
    const SequenceAttentionForwardArgs<T> args{input({rows, 2, 9}),
                                               input({rows, 2, 9}),
                                               input({rows, 2, 5}),
                                               keep<int>({4}, Integers{0, cut, 100, rows}),
                                               {},
                                               keep<int>({3}, Integers{0, 0, cut}),
                                               output({rows, 2, 5}),
                                               keep<SumType<T>>({rows, 2}, Values(2 * rows)),
                                               true};
    const SequenceAttentionBackwardArgs<T> back{args.query,
                                                args.key,
                                                args.value,
                                                args.query_offsets,
                                                {},
                                                args.candidates,
                                                args.output,
                                                args.log_sums,
                                                input({rows, 2, 5}),
                                                output({rows, 2, 9}),
                                                add_to(output({rows, 2, 9})),
                                                output({rows, 2, 5}),
                                                true};
    calls_.emplace_back([=](Cpu& cpu) {
      sequence_attention_forward(cpu, args);
      sequence_attention_backward(cpu, back);
    });
  }

  void add_scores() {
    constexpr Index count = 50'001;
    const View<T> loss_bytes = output({8});
    calls_.emplace_back(
        [=, logits = input({count}), weights = keep<T>({count}, random_.integers(count, 0, 3)),
         labels = keep<T>({count}, random_.integers(count, 0, 1)), grad = output({count}),
         counts = keep<Index>({2, 9}, Integers(18))](Cpu& cpu) {
          double loss = 0;
          logistic_loss<T>(cpu, {logits, labels, weights, {&loss, {}}, add_to(grad), 0.1});
          const auto bytes = std::bit_cast<std::array<std::uint8_t, 8>>(loss);
          std::transform(bytes.begin(), bytes.end(), loss_bytes.data(), from_double<T>);
          count_scores<T>(cpu, {logits, labels, counts});
        });
  }

  void add_layers() {
    const Shape shape{6, 310, 6, 11};
    const Shape row{6, 11};
    const View<T> x = input(shape);
    const View<T> mixed = x.transposed(0, 2);
    calls_.emplace_back([=, weight = input(row), norm = output(shape), gated = output(shape),
                         grads = std::array{output(shape), output(shape), output(shape)},
                         grad_weight = output(row), grad_bias = output(row), area = output({1}),
                         labels = keep<T>(shape, random_.integers(x.size(), 0, 1)),
                         offsets = keep<Index>({4}, Integers{0, 900, 5000, x.size()})](Cpu& cpu) {
      layer_norm_forward<T>(cpu, {x, mixed, weight, {}, norm, {}, 2});
      activation_forward<T>(cpu, {norm, x, mixed, gated, Activation::gelu});
      activation_backward<T>(cpu, {norm, x, gated, grads[0], add_to(grads[1]), Activation::silu});
      layer_norm_backward<T>(
          cpu, {x, mixed, weight, grads[0], grads[2], add_to(grad_weight), grad_bias, 2});
      *area.data() = from_double<T>(area_under_roc<T>(cpu, {gated, labels, offsets}));
      cpu.for_each(9, [&](Index at) { grads[2].data()[at] = gated.data()[at]; });
    });
  }

  Random random_;
  std::vector<std::shared_ptr<void>> owners_;
  std::vector<std::pair<std::vector<T>, std::vector<T>>> outputs_;  // now, and at first
  std::vector<std::function<void(Cpu&)>> calls_;
};

TEMPLATE_TEST_CASE("every operator gives the same bits at any thread count", "[contracts][threads]",
                   float, Bf16) {
  Workload<TestType> workload(1);
  Cpu alone;
  workload.run(alone);
  const auto expected = workload.results();
  for (const int threads : {2, 3, 7}) {
    Cpu cpu({.threads = threads});
    workload.run(cpu);
    CHECK(static_cast<bool>(workload.results() == expected));
  }

  int batches = 0;
  const auto backwards_on_new_threads = [&](Index count, const auto& task) {
    ++batches;
    std::vector<std::jthread> threads;
    while (count-- > 0) threads.emplace_back(task, count);
  };
  Cpu borrowing({.threads = 3, .executor = backwards_on_new_threads});
  workload.run(borrowing);
  CHECK(static_cast<bool>(workload.results() == expected));
  CHECK(batches > 20);
}

TEST_CASE("a second call of the same size allocates nothing, whatever its values",
          "[contracts][threads]") {
  Workload<float> first(1);
  Workload<float> second(3);
  const Executor in_order = [](Index count, const auto& task) {
    for (Index at = 0; at < count; ++at) task(at);
  };
  for (const CpuOptions& options :
       {CpuOptions{}, CpuOptions{.threads = 3}, CpuOptions{.executor = in_order}}) {
    Cpu cpu(options);
    const long cold = allocations;
    first.run(cpu);
    const long warm = allocations;
    second.run(cpu);
    CHECK(allocations == warm);
    CHECK(warm > cold);
  }
}

TEST_CASE("a second round of collectives allocates nothing", "[contracts][threads]") {
  std::atomic<long> extra = 0;
  run_ranks(3, [&](ThreadComm& comm) {
    Cpu cpu;
    std::vector<float> memory(300, 1);
    const std::vector<int> ids{1, 5, 1, 0};
    const View<float> part(memory.data(), {4, 2});
    const View<float> whole = View<float>(&memory[100], {6, 4}).transposed();
    const auto round = [&] {
      c_concat_forward(cpu, comm, {part, whole});
      c_concat_backward(cpu, comm, {whole, add_to(part), Upstream::partial});
      c_split_forward(cpu, comm, {whole, part});
      c_split_backward(cpu, comm, {part, add_to(whole)});
      sharded_embedding_forward(cpu, comm, {{&memory[200], {2, 6}}, {ids.data(), {4}}, whole, 6});
      all_reduce_sum(cpu, comm, {whole, whole});
    };
    const auto wait_for_all = [&] { comm.share(cpu, nullptr, [](auto /*pointers*/) {}); };
    round();
    wait_for_all();
    const long warm = allocations;
    round();
    extra += allocations - warm;
    wait_for_all();
  });
  CHECK(extra == 0);
}

TEST_CASE("one id's gradients are added in the order of the ids", "[contracts][threads]") {
  constexpr Index count = 40'000;
  const std::vector<int> ids(count);
  std::vector<float> gradients;
  float expected = 0;
  for (Index at = 0; at < count; ++at) {
    expected +=
        gradients.emplace_back(std::array{1e8F, 1.F, -1e8F, 1.F}[static_cast<std::size_t>(at % 4)]);
  }
  for (const int threads : {1, 2, 3, 7}) {
    Cpu cpu({.threads = threads});
    float dense = NAN;
    float sparse = NAN;
    Index row = 0;
    const View<float> grad_output(gradients.data(), {count, 1});
    c_embedding_backward(cpu, {{ids.data(), {count}}, grad_output, {&dense, {1, 1}}});
    CHECK(c_embedding_backward_sparse(
              cpu, {{ids.data(), {count}}, grad_output, {&row, {1}}, {&sparse, {1, 1}}, 1}) == 1);
    CHECK(dense == expected);
    CHECK(sparse == expected);
  }
}

TEST_CASE("outputs too large for the cache are still exact", "[contracts]") {
  for (const Index width : {4, 9, 12, 32, 132, 144}) {
    const Index count = 2'200'000 / width;
    Random random(width);
    std::vector<float> table(100 * static_cast<std::size_t>(width));
    for (float next = 1; float& value : table) value = next++;
    const Integers ids = random.integers(count, -1, 99);
    List<float> output(static_cast<std::size_t>(count * width), NAN);
    Cpu cpu({.threads = 2});
    c_embedding_forward(cpu, {{table.data(), {100, width}},
                              {ids.data(), {count}},
                              {output.data(), {count, width}},
                              0,
                              dynamic,
                              BadIds::zero});
    Index wrong = 0;
    for (Index at = 0; at < output.count(); ++at) {
      const Index id = ids[at / width];
      wrong += output[at] == static_cast<float>(id < 0 ? 0 : 1 + id * width + at % width) ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace rankops::test::contracts_tests
