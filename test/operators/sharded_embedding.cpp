#include "support/edges.hpp"
#include "support/ranks.hpp"

namespace rankops::test::sharded_embedding_tests {

/// This rank's rows of a whole table.
template <class T>
Tensor<T> own_rows(const Values& table, Index vocab_size, Index width, const auto& comm,
                   Order order = Order::row_major) {
  const Shard shard = dealt(vocab_size, comm.size(), comm.rank());
  const auto first = table.begin() + shard.start * width;
  return {{shard.size, width}, Values(first, first + shard.size * width), order};
}

Values plain_lookup(const Values& table, Index vocab_size, Index width, const Integers& ids) {
  Values rows;
  for (const Index id : ids) {
    const bool known = id >= 0 && id < vocab_size;
    for (Index d = 0; d < width; ++d) rows.push_back(known ? table[id * width + d] : 0);
  }
  return rows;
}

template <class T>
void forward(Backend& backend, auto& comm, const ShardedEmbeddingForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { sharded_embedding_forward(context, comm, args); });
}

/// With `spill`, some ids lie outside the vocabulary.
template <class T>
void compare_with_plain_lookup(Backend& backend, auto& comm, Index seed, Index vocab_size,
                               Index width, const Shape& shape, Index spill) {
  Random shared(seed);
  Random own(100 * seed + comm.rank());
  const Integers id_values = shared.integers(size_of(shape), -spill, vocab_size - 1 + spill);
  const Values whole = shared.whole(vocab_size * width);
  const auto table = own_rows<T>(whole, vocab_size, width, comm, output_order(own));
  const auto ids = Indices::any(own, shape, id_values);
  const auto output = Tensor<T>::output(own, c_embedding_shape(table.shape(), shape));
  forward<T>(backend, comm,
             {table.view(), ids.view(), output.view(), vocab_size,
              spill > 0 ? BadIds::zero : BadIds::error});
  expect_values(output, plain_lookup(whole, vocab_size, width, id_values));
}

TEMPLATE_TEST_CASE("sharded_embedding equals the unsharded lookup", "[sharded_embedding]", float,
                   std::int64_t, bool, Fp16) {
  on_ranks({1, 2, 3, 4}, [](Backend& backend, auto& comm) {
    for (Index seed = 0; seed < 16; ++seed) {
      Random shared(seed);
      const auto vocab_size = shared.pick<Index>({1, 2, 7, 500});
      const Index width = any_width(shared);
      const auto shape = shared.pick<Shape>({{}, {0, 3}, {9}, {6, 15}});
      compare_with_plain_lookup<TestType>(backend, comm, seed, vocab_size, width, shape,
                                          shared.between(0, 1));
    }
  });
}

TEST_CASE("sharded_embedding equals the unsharded lookup with any extent at 0 or 1",
          "[sharded_embedding]") {
  on_ranks({1, 2, 3}, [](Backend& backend, auto& comm) {
    for (Index seed = 0; const Shape& size : edge_extents({7, 5, 2, 3})) {
      const bool some_id_is_valid = size[0] > 0 || size[2] * size[3] == 0;
      for (Index spill = some_id_is_valid ? 0 : 1; spill <= 1; ++spill) {
        compare_with_plain_lookup<float>(backend, comm, ++seed, size[0], size[1],
                                         {size[2], size[3]}, spill);
      }
    }
  });
}

TEST_CASE("a shard may be padded past the vocabulary's end, and nowhere else",
          "[sharded_embedding]") {
  on_ranks({1, 2, 3, 4}, [](Backend& backend, auto& comm) {
    // Equal shards of a vocabulary of 7, each with its ids as its values.
    const Index rows = 8 / comm.size() + (comm.size() == 3 ? 1 : 0);
    Values values;
    for (Index row = 0; row < rows; ++row) {
      values.push_back(static_cast<double>(comm.rank() * rows + row));
    }
    const Tensor<float> table({rows, 1}, values);
    const Indices ids(Integers{6, 0, 3, 4, 5, 7});
    const Tensor<float> output({6, 1});
    const auto call = [&](Index vocab_size) {
      forward<float>(backend, comm,
                     {table.view(), ids.view(), output.view(), vocab_size, BadIds::zero});
    };
    if (comm.size() == 3) {  // 3 + 3 + 1 is not shard_of's 3 + 2 + 2
      expect_error<Error>([&] { call(7); }, {"pass the padded size as vocab_size"});
      call(9);
      expect_values(output, {6, 0, 3, 4, 5, 7});
    } else {
      call(7);
      expect_values(output, {6, 0, 3, 4, 5, 0});
      expect_error<ShapeError>([&] { call(12); }, {"table must have shard_of"});
    }
  });
}

TEST_CASE("sharded_embedding takes long batches of rare, repeated and unknown ids",
          "[sharded_embedding]") {
  on_ranks({2, 3, 4}, [](Backend& backend, auto& comm) {
    constexpr Index count = 2500;
    for (const Order order : {Order::row_major, Order::column_major}) {
      for (const auto& [vocab_size, width] : {std::pair<Index, Index>{40'000, 2}, {11, 130}}) {
        Random shared(vocab_size);
        const Integers id_values = shared.integers(count, -1, vocab_size);
        const Values whole = shared.whole(vocab_size * width);
        const auto table = own_rows<float>(whole, vocab_size, width, comm,
                                           comm.rank() == 1 ? order : Order::row_major);
        const Tensor<float> output({count, width});
        forward<float>(
            backend, comm,
            {table.view(), Indices(id_values).view(), output.view(), vocab_size, BadIds::zero});
        expect_values(output, plain_lookup(whole, vocab_size, width, id_values));
      }
    }
  });
}

TEST_CASE("every way to shard a lookup finds all of an uneven vocabulary", "[sharded_embedding]") {
  on_ranks({2, 3, 8}, [](Backend& backend, auto& comm) {
    const Values rows{0, 1, 2, 3, 4};
    const auto table = own_rows<float>(rows, 5, 1, comm);
    const Indices ids(Integers{0, 1, 2, 3, 4});
    const Tensor<float> gathered({5, 1});
    const Tensor<float> summed({5, 1});
    forward<float>(backend, comm, {table.view(), ids.view(), gathered.view(), 5});
    backend.run([&](auto& context) {
      const Index start = shard_of(5, comm.size(), comm.rank()).start;
      c_embedding_forward<float>(context, {table.view(), ids.view(), summed.view(), start, 5});
      all_reduce_sum<float>(context, comm, {summed.view(), summed.view()});
    });
    expect_values(gathered, rows);
    expect_values(summed, rows);
  });
}

TEST_CASE("sharded_embedding keeps negative zero and a NaN's payload", "[sharded_embedding]") {
  on_ranks({1, 2, 3, 4}, [](Backend& backend, auto& comm) {
    const std::uint32_t bits[] = {0x80000000U, 0x7FA12345U, 0xFFC00001U};
    const Shard shard = dealt(3, comm.size(), comm.rank());
    const Tensor<float> table({shard.size, 1});
    table.write(bits + shard.start);
    const Tensor<float> output({3, 1});
    forward<float>(backend, comm,
                   {table.view(), Indices(Integers{0, 1, 2}).view(), output.view(), 3});
    std::uint32_t got[3] = {};
    output.read(got);
    expect(std::memcmp(got, bits, sizeof bits) == 0, "the bits are the table's");
  });
}

TEST_CASE("a bad id is the same IndexError on every rank", "[sharded_embedding]") {
  on_ranks({1, 2, 3}, [](Backend& backend, auto& comm) {
    const auto table = own_rows<float>({0, 1, 2, 3}, 4, 1, comm);
    const Indices ids(Integers{1, 4});
    const Tensor<float> output({2, 1});
    const Index start = shard_of(4, comm.size(), comm.rank()).start;
    const auto local = [&](auto& context) {
      c_embedding_forward<float>(context, {table.view(), ids.view(), output.view(), start, 4});
    };
    expect_error<IndexError>(
        [&] { forward<float>(backend, comm, {table.view(), ids.view(), output.view(), 4}); },
        {"id 4 at position 1"});
    expect_error<IndexError>([&] { backend.run(local); }, {"id 4 at position 1"});
    expect_untouched(output);
  });
}

TEST_CASE("ranks with other ids or another vocabulary are told so", "[sharded_embedding]") {
  on_ranks({2, 3}, [](Backend& backend, auto& comm) {
    const bool odd_one = comm.rank() == 1;
    const Tensor<float> output({2, 1});
    const auto call = [&](const Integers& ids, Index vocab_size) {
      const auto table = own_rows<float>({5, 6, 7, 8}, vocab_size, 1, comm);
      forward<float>(backend, comm, {table.view(), Indices(ids).view(), output.view(), vocab_size});
    };
    expect_error<CommError>([&] { call(odd_one ? Integers{1, 0} : Integers{0, 1}, 4); },
                            {"ids", "position 0 rank 0 has 0 and rank 1 has 1"});
    expect_error<CommError>([&] { call(odd_one ? Integers{0, 3} : Integers{0, 1}, 4); },
                            {"ids", "position 1 rank 0 has 1 and rank 1 has 3"});
    expect_error<CommError>([&] { call({0, 1}, odd_one ? 3 : 4); },
                            {"vocab_size", "has 4", "has 3"});
    expect(output.untouched(), "refused calls write nothing");
    call({3, 0}, 4);
    expect_values(output, {8, 5});
  });
}

}  // namespace rankops::test::sharded_embedding_tests
