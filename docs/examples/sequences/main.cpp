// Trains the sequence model on a keyed table, publishes it, and ranks the test items from the feed
// with 8-bit rows and int8 weights.
#include <cmath>
#include <cstdio>
#include <rankops/feed.hpp>

#include "../temporary_feed.hpp"
#include "model.hpp"

namespace sequences {
namespace {

constexpr Index epochs = 3, batch_examples = 512, batch_users = 64;

class Trainer {
 public:
  explicit Trainer(Random& random) : weights_(first_weights(random)) {}

  /// One step at this share of the first rates. Returns the summed loss.
  double train(Cpu& cpu, const Batch& batch, double share) {
    x_.resize(batch.tokens());
    grad_.resize(batch.tokens());
    const Dense<const float> dense(weights_.data());
    pull_rows(cpu, items_, pulled_, {.keys = column(batch.keys)});
    c_embedding_forward(cpu, {.table = pulled_.rows(), .ids = pulled_.ids(), .output = x_.rows});
    forward(cpu, dense, nullptr, batch, x_);
    const double loss = backward(cpu, dense, batch, x_, Dense(grads_.data()), grad_);
    c_embedding_backward(cpu, {.ids = pulled_.ids(),
                               .grad_output = grad_.rows,
                               .grad_table = add_to(pulled_.grad_rows())});

    push_rows(cpu, items_, pulled_, Adagrad{.learning_rate = 0.1 * share, .weight_decay = 0.15});
    step(cpu, 0, dense.projection.size(), 0.002 * share);
    step(cpu, dense.projection.size(), Dense<float>::size, 0.02 * share);
    return loss;
  }

  void publish(Cpu& cpu, const std::filesystem::path& feed) const {
    Publisher publisher(feed, {.bits = 8});
    publisher.add("items", items_);
    publisher.add("dense", weights_);
    publisher.publish(cpu);
  }

 private:
  void step(Cpu& cpu, Index begin, Index end, double rate) {
    const auto part = [=](AlignedVector<float>& flat) {
      return View<float>(flat.data() + begin, {1, end - begin});
    };
    update_dense(cpu, {.table = part(weights_), .state = part(state_), .grad = part(grads_)},
                 Adagrad{.learning_rate = rate});
  }

  KeyedTable<Adagrad> items_{{.width = width, .init_scale = 0.05}};
  Pulled<> pulled_;
  AlignedVector<float> weights_;
  AlignedVector<float> grads_ = AlignedVector<float>(weights_.size()), state_ = grads_;
  Tokens x_, grad_;
};

void train_and_publish(Cpu& cpu, Dataset& data, Random& random, const std::filesystem::path& feed) {
  Trainer trainer(random);
  const Index count = std::ssize(data.examples);
  for (Index epoch = 0; epoch < epochs; ++epoch) {
    std::ranges::shuffle(data.examples, random);
    double loss = 0;
    for (Index first = 0; first < count; first += batch_examples) {
      Batch batch;
      for (Index at = first; at < std::min(first + batch_examples, count); ++at)
        data.add_example(batch, data.examples.begin()[at], random);
      loss += trainer.train(
          cpu, batch,
          1 - static_cast<double>(epoch * count + first) / static_cast<double>(epochs * count));
    }
    std::printf("epoch %td of %td: loss %.3f an example\n", epoch + 1, epochs,
                loss / static_cast<double>(count));
    std::fflush(stdout);
  }
  trainer.publish(cpu, feed);
}

/// How many of a sequence's other candidates score at least as high as the one with the label 1.
Index rank_in(const Batch& batch, std::size_t sequence, const float* logits) {
  const Index end = batch.offsets[sequence + 1];
  const Index begin = end - batch.candidates[sequence];
  const float own =
      logits[std::find(batch.labels.begin() + begin, batch.labels.end(), 1) - batch.labels.begin()];
  return std::count_if(logits + begin, logits + end,
                       [own](float logit) { return !(logit < own); }) -
         1;
}

void test_from_feed(Cpu& cpu, const Dataset& data, Random& random,
                    const std::filesystem::path& feed) {
  Subscriber subscriber(feed);
  subscriber.refresh(cpu);
  const Snapshot model = subscriber.snapshot();
  const Dense dense(model.tensor<float>("dense").data());
  const PackedWeights projection(cpu, dense.projection, Precision::int8);
  std::printf("serving %td rows from %td bytes\n", model.table("items").size(), model.bytes_read());

  Tokens x;
  double hits = 0, gain = 0;
  const Index users = std::ssize(data.users);
  for (Index first = 0; first < users; first += batch_users) {
    Batch batch;
    for (Index at = first; at < std::min(first + batch_users, users); ++at)
      data.add_test(batch, data.users.begin()[at], random);
    x.resize(batch.tokens());
    keyed_bag_forward(
        cpu, {.table = model.table("items"), .keys = column(batch.keys), .output = x.rows});
    forward(cpu, dense, &projection, batch, x);
    for (std::size_t user = 0; user < batch.candidates.size(); ++user) {
      const Index rank = rank_in(batch, user, x.logits.data());
      if (rank >= 10) continue;
      hits += 1;
      gain += 1 / std::log2(rank + 2);
    }
  }
  std::printf("test HR@10: %.4f NDCG@10: %.4f\n", hits / static_cast<double>(users),
              gain / static_cast<double>(users));
}

void run(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-'))
    throw std::runtime_error("the only argument is [FILE]");
  Random random(1);
  Dataset data(argc == 2 ? read_histories(argv[1]) : make_up_histories(random));
  std::printf("%zu users, %zu items, %zu examples\n", data.users.size(), data.items.size(),
              data.examples.size());
  Cpu cpu({.threads = 0});
  const TemporaryFeed feed;
  train_and_publish(cpu, data, random, feed.path);
  test_from_feed(cpu, data, random, feed.path);
}

}  // namespace
}  // namespace sequences

int main(int argc, char** argv) try {
  sequences::run(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
