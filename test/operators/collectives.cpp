#include "support/edges.hpp"
#include "support/ranks.hpp"

namespace rankops::test::collectives_tests {

/// A tensor that is whole on every rank, and one rank's columns of it.
struct Columns {
  Columns(const Shape& its_whole, Index seed, int nranks, int rank)
      : shared(seed), own(1000 * seed + rank), whole(its_whole) {
    columns = dealt(whole.back(), nranks, rank);
    part = whole;
    part.back() = columns.size;
  }

  Values part_of(const Values& values) const {
    Values result;
    for (Index at = 0; at < values.count(); ++at) {
      const Index column = at % whole.back() - columns.start;
      if (column >= 0 && column < columns.size) result.push_back(values[at]);
    }
    return result;
  }

  /// Draws a whole tensor for each rank. Returns this rank's, and sets their sum.
  Values draw_addends(int nranks, int rank, Values& sum) {
    Values mine;
    sum = Values::zeros(size_of(whole));
    for (int giver = 0; giver < nranks; ++giver) {
      const Values values = shared.whole(sum.count());
      for (Index at = 0; at < sum.count(); ++at) sum[at] += values[at];
      if (giver == rank) mine = values;
    }
    return mine;
  }

  Random shared;  // the same on all ranks
  Random own;     // for layouts, which need not be
  Shape whole;
  Shape part;
  Shard columns;
};

/// The whole tensors to try. Those of float have every extent at 0 and at 1.
template <class T>
std::vector<Shape> whole_shapes(int nranks) {
  std::vector<Shape> shapes;
  if (std::same_as<T, float>) {
    shapes = edge_extents({2, 3, 5});
    shapes.insert(shapes.end(), {Shape{0}, Shape{1}});
    // The CPU sends this one in pieces. It is slow to check.
    if (nranks == 3) shapes.push_back({std::same_as<Space, Host> ? 21'000 : 300, 13});
  }
  Random random(1);
  for (int drawn = 0; drawn < 13; ++drawn) {
    shapes.push_back(random.pick<Shape>({{1}, {3, 1}, {2, 3, 1}, {0, 1}, {1, 0, 1}, {37, 1}}));
    shapes.back().back() = any_width(random);
  }
  return shapes;
}

TEMPLATE_TEST_CASE("c_concat and c_split equal plain loops", "[collectives]", float, double,
                   std::int32_t, std::int64_t, bool, Fp16) {
  using T = TestType;
  on_ranks({1, 2, 3, 4}, [](Backend& backend, auto& comm) {
    for (Index seed = 0; const Shape& shape : whole_shapes<T>(comm.size())) {
      Columns test(shape, ++seed, comm.size(), comm.rank());
      const Values values = test.shared.whole(size_of(test.whole));
      const Tensor<T> whole(test.whole, values, output_order(test.own));
      const auto part = Tensor<T>::output(test.own, test.part);
      const auto joined = Tensor<T>::output(test.own, test.whole);
      backend.run([&](auto& context) {
        c_split_forward<T>(context, comm, {whole.view(), part.view()});
        c_concat_forward<T>(context, comm, {part.view(), joined.view()});
      });
      expect_values(part, test.part_of(values));
      expect_values(joined, values);
    }
  });
}

TEMPLATE_TEST_CASE("the collectives' sums and gradients equal plain loops", "[collectives]", float,
                   double, std::int64_t, Fp16, Bf16) {
  using T = TestType;
  on_ranks({1, 2, 3, 4}, [](Backend& backend, auto& comm) {
    for (Index seed = 0; const Shape& shape : whole_shapes<T>(comm.size())) {
      Columns test(shape, ++seed, comm.size(), comm.rank());
      Values sum;
      const Values mine = test.draw_addends(comm.size(), comm.rank(), sum);
      const Tensor<T> addend(test.whole, mine, output_order(test.own));
      const Tensor<T> sum_part(test.part, test.part_of(sum), output_order(test.own));
      const Tensor<T> in_place(test.whole, mine, output_order(test.own));
      const auto reduced = Tensor<T>::output(test.own, test.whole);
      const GradTarget<T> replicated(test.own, test.part, false);
      const GradTarget<T> partial(test.own, test.part, false);
      const GradTarget<T> unsplit(test.own, test.whole, false);
      backend.run([&](auto& context) {
        c_concat_backward<T>(context, comm, {addend.view(), replicated.grad()});
        c_concat_backward<T>(context, comm, {addend.view(), partial.grad(), Upstream::partial});
        c_split_backward<T>(context, comm, {sum_part.view(), unsplit.grad()});
        all_reduce_sum<T>(context, comm, {addend.view(), reduced.view()});
        all_reduce_sum<T>(context, comm, {in_place.view(), in_place.view()});
      });
      replicated.expect_gradient(test.part_of(mine));
      partial.expect_gradient(test.part_of(sum));
      unsplit.expect_gradient(sum);
      expect_values(reduced, sum);
      expect_values(in_place, sum);
    }
  });
}

TEST_CASE("the collectives' gradients equal finite differences", "[collectives]") {
  on_ranks({2}, [](Backend& backend, auto& comm) {
    // c_split then c_concat, with one loss on all ranks: every rank must see the whole gradient.
    Random random(1);
    const auto input = real_tensor(random, {2, 3});
    const auto grad_output = real_tensor(random, {2, 3});
    const Tensor<double> part(c_split_shape({2, 3}, 2, comm.rank()));
    const Tensor<double> output({2, 3});
    const Tensor<double> grad_input({2, 3});
    backend.run([&](auto& context) {
      c_concat_backward<double>(context, comm, {grad_output.view(), part.view()});
      c_split_backward<double>(context, comm, {part.view(), grad_input.view()});
    });
    const Values differences = finite_differences(input, output, grad_output, [&] {
      backend.run([&](auto& context) {
        c_split_forward<double>(context, comm, {input.view(), part.view()});
        c_concat_forward<double>(context, comm, {part.view(), output.view()});
      });
    });
    expect_values(grad_input, differences, difference_tolerance);
  });
}

TEST_CASE("two ranks get their own slices, partial sums and uneven parts", "[collectives]") {
  on_ranks({2}, [](Backend& backend, auto& comm) {
    const bool first = comm.rank() == 0;
    const Tensor<float> same({4}, {1, 2, 3, 4});
    const Tensor<float> differing({2}, first ? Values{1, 2} : Values{10, 20});
    const Tensor<float> five({5}, {1, 2, 3, 4, 5});
    const Tensor<float> slice(Shape{2});
    const Tensor<float> summed(Shape{1});
    const Tensor<float> part(Shape{first ? 3 : 2});
    const Tensor<float> buffer({2, 2}, first ? Values{1, 2, 3, 4} : Values{10, 20, 30, 40});
    const View<float, Space> square = first ? buffer.view() : buffer.view().transposed();
    backend.run([&](auto& context) {
      c_concat_backward<float>(context, comm, {same.view(), slice.view()});
      c_concat_backward<float>(context, comm, {differing.view(), summed.view(), Upstream::partial});
      c_split_forward<float>(context, comm, {five.view(), part.view()});
      all_reduce_sum<float>(context, comm, {square, square});
    });
    expect_values(slice, first ? Values{1, 2} : Values{3, 4});
    expect_values(summed, {first ? 11.0 : 22.0});
    expect_values(part, first ? Values{1, 2, 3} : Values{4, 5});
    expect_values(buffer, first ? Values{11, 32, 23, 44} : Values{11, 23, 32, 44});
  });
}

TEST_CASE("sums over ranks keep 16 bits in float", "[collectives]") {
  on_ranks({3}, [](Backend& backend, auto& comm) {
    const double mine = comm.rank() == 0 ? 256 : 1;  // 257 is no bfloat16
    const Tensor<Bf16> values({3}, {mine, mine, mine});
    const Tensor<Bf16> column(Shape{1});
    backend.run([&](auto& context) {
      c_concat_backward<Bf16>(context, comm, {values.view(), column.view(), Upstream::partial});
      all_reduce_sum<Bf16>(context, comm, {values.view(), values.view()});
    });
    expect_values(column, {258});
    expect_values(values, {258, 258, 258});
  });
}

TEST_CASE("an empty gather keeps its shape", "[collectives]") {
  on_ranks({4}, [](Backend& backend, auto& comm) {
    const Tensor<float> input({1, 0, 2});
    const Tensor<float> output(c_concat_shape(input.shape(), comm.size()));
    backend.run([&](auto& context) {
      c_concat_forward<float>(context, comm, {input.view(), output.view()});
    });
    expect(output.shape() == Shape{1, 0, 8}, "the last extent is multiplied");
  });
}

TEST_CASE("a fault on one rank throws on all, and the next call works", "[collectives]") {
  on_ranks({2, 3, 4}, [](Backend& backend, auto& comm) {
    const bool odd_one = comm.rank() == 1;
    const auto run = [&](const auto& call) { return [&backend, call] { backend.run(call); }; };
    const Tensor<float> input(odd_one ? Shape{3, 2} : Shape{2, 3}, {1, 2, 3, 4, 5, 6});
    const Tensor<float> output(c_concat_shape(input.shape(), comm.size()));
    const Tensor<float> floats({2}, {1, 2});
    const Tensor<double> doubles({2}, {1, 2});
    const Tensor<float> joined(Shape{2 * comm.size()});

    expect_error<CommError>(run([&](auto& context) {
                              c_concat_forward<float>(context, comm, {input.view(), output.view()});
                            }),
                            {"shape", "rank 0 has [2, ", "rank 1 has [3, "});
    expect_error<CommError>(run([&](auto& context) {
                              if (odd_one) {
                                return all_reduce_sum<double>(context, comm,
                                                              {doubles.view(), doubles.view()});
                              }
                              all_reduce_sum<float>(context, comm, {floats.view(), floats.view()});
                            }),
                            {"element type", "rank 0 has float32", "rank 1 has float64"});
    expect_error<CommError>(
        run([&](auto& context) {
          if (odd_one) {
            return c_concat_forward<float>(context, comm, {floats.view(), joined.view()});
          }
          all_reduce_sum<float>(context, comm, {floats.view(), floats.view()});
        }),
        {"operator", "rank 0 has all_reduce_sum", "rank 1 has c_concat_forward"});
    const auto absent_on_one = run([&](auto& context) {
      c_concat_forward<float>(context, comm,
                              {odd_one ? View<float, Space>() : floats.view(), joined.view()});
    });
    if (odd_one) {
      expect_error<ShapeError>(absent_on_one, {"c_concat_forward: input is required"});
    } else {
      expect_error<CommError>(absent_on_one, {"rank 1 refused", "input is required"});
    }
    expect(output.untouched() && joined.untouched(), "refused calls write nothing");

    backend.run([&](auto& context) {
      all_reduce_sum<float>(context, comm, {floats.view(), floats.view()});
    });
    expect_values(floats, {1.0 * comm.size(), 2.0 * comm.size()});
  });
}

TEST_CASE("calls that exchange nothing throw locally", "[collectives]") {
  on_ranks({1, 2}, [](Backend& backend, auto& comm) {
    if (comm.rank() != 0) return;
    const Tensor<float> whole({2, 4});
    const Tensor<float> part({2, 3});
    const auto split = [&](auto& context) {
      c_split_forward<float>(context, comm, {whole.view(), part.view()});
    };
    const auto slice = [&](auto& context) {
      c_concat_backward<float>(context, comm, {whole.view(), part.view()});
    };
    expect_error<ShapeError>([&] { backend.run(split); },
                             {"c_split_forward: output", "rank 0", "[2, 3]"});
    expect_error<ShapeError>([&] { backend.run(slice); },
                             {"c_concat_backward: grad_input", "[2, 4]"});
  });
}

}  // namespace rankops::test::collectives_tests
