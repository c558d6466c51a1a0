#include <catch2/generators/catch_generators.hpp>

#include "clicks/model.hpp"
#include "support/checks.hpp"

namespace rankops::test::click_model_tests {
namespace {

using Model = clicks::Model<double, ThreadComm>;
constexpr Index vocab_size = 440;

/// The model on one rank, with one batch of two pages.
struct Trial {
  Trial(ThreadComm& its_comm, const clicks::ClickLog& pages)
      : comm(its_comm), log(machine, pages), items(log[clicks::batches_of(pages, 2)[1]]) {}

  Values table_gradient() const {
    Values dense = Values::zeros(model.table.view().size());
    const std::vector<double> upstream = model.grad_embedded.values();
    for (Index at = 0; at < std::ssize(upstream); ++at) {
      const Index slot = at / clicks::width / items.count, item = at / clicks::width % items.count;
      const Index row = items.ids.data()[2 * item + slot] - model.own_rows.start;
      if (row < 0 || row >= model.own_rows.size) continue;
      dense[row * clicks::width + at % clicks::width] += upstream.data()[at];
    }
    return dense;
  }

  /// Moves one element at a time: on its `owner` alone, or on every rank if that is −1.
  void compare_with_differences(const View<double>& parameter, const Values& gradient, int owner,
                                Index every) {
    constexpr double step = 1e-6;
    const bool mine = owner < 0 || owner == comm.rank();
    Index count = comm.rank() == std::max(owner, 0) ? gradient.count() : 0;
    all_reduce_sum<Index>(machine.context, comm, {{&count, {}}, {&count, {}}});
    double largest = 0;
    for (Index at = 0; at < count; at += every) {
      double elsewhere = 0;
      double& element = mine ? parameter.data()[at] : elsewhere;
      const auto loss_at = [&](double value) {
        const double before = std::exchange(element, value);
        const double loss = model.forward(items) / static_cast<double>(items.count);
        element = before;
        return loss;
      };
      const double above = loss_at(element + step);
      const double slope = (above - loss_at(element - step)) / (2 * step);
      if (mine) expect_values({gradient[at]}, {slope}, 1e-8);
      largest = std::max(largest, std::abs(slope));
    }
    expect(largest > 1e-5, "the loss depends on the parameter");
  }

  ThreadComm& comm;
  clicks::Machine machine;
  Model model{machine, comm, vocab_size};
  clicks::Log<double> log;
  clicks::Items<double> items;
};

TEST_CASE("the click model's chained gradient equals finite differences", "[example][threads]") {
  const int nranks = GENERATE(1, 2);
  REQUIRE_NOTHROW(run_ranks(nranks, [&](ThreadComm& comm) {
    Trial trial(comm, clicks::synthetic_log(4, 5));
    Model& model = trial.model;
    model.forward(trial.items);
    model.backward();
    const auto compare = [&](const clicks::Parameter<double>& parameter, int owner, Index every) {
      const std::vector<double> gradient = parameter.grad.values();
      trial.compare_with_differences(parameter.value.view(), {gradient.begin(), gradient.end()},
                                     owner, every);
    };
    for (int owner = 0; owner < nranks; ++owner) {
      trial.compare_with_differences(model.table.view(), trial.table_gradient(), owner, 7);
      compare(model.dense.fc_weight, owner, 1);
      compare(model.dense.fc_bias, owner, 1);
    }
    compare(model.dense.attention, -1, 61);
    compare(model.dense.head_weight, -1, 1);
    compare(model.dense.head_bias, -1, 1);
  }));
}

std::vector<double> logits_on(int nranks, const clicks::ClickLog& log) {
  std::vector<double> logits;
  run_ranks(nranks, [&](ThreadComm& comm) {
    Trial trial(comm, log);
    trial.model.forward(trial.items);
    if (comm.rank() == 0) logits = trial.model.dense.logits.values();
  });
  return logits;
}

TEST_CASE("the click model's logits depend on the history, and not on the ranks",
          "[example][threads]") {
  clicks::ClickLog log = clicks::synthetic_log(4, 5);
  const std::vector<double> logits = logits_on(1, log);
  CHECK(logits_on(3, log) == logits);
  CHECK(logits_on(9, log) == logits);
  std::ranges::fill(log.history, 0);
  CHECK(logits_on(1, log) != logits);
}

}  // namespace
}  // namespace rankops::test::click_model_tests
