// The command line and the training loop, for any machine and communicator.
#pragma once

#include <getopt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <string>
#include <string_view>

#include "model.hpp"
#if !defined(CLICKS_ON_CUDA)
#include "quantized_model.hpp"
#endif

namespace clicks {

inline constexpr int batch_pages = 64;
inline constexpr int epochs = 2;
inline constexpr Optimizer optimizer{.learning_rate = 0.05};

struct Job {
  ClickLog train;
  ClickLog test;
  bool bf16 = false;
  rankops::Rounding rounding = rankops::Rounding::nearest;
  int bits = 0;       // of the table that the test pages are scored from, if that is quantised
  bool int8 = false;  // whether they are scored from int8 weights in the two batch_fc layers
};

/// Without a folder, the pages are synthetic.
inline void read_logs(Job& job, const char* folder, bool speaks) {
  if (folder == nullptr && speaks) std::puts("no folder given: training on synthetic pages");
  const std::filesystem::path path = folder != nullptr ? folder : "";
  job.train = folder != nullptr ? load_log(path / "train") : synthetic_log(8000, 1);
  job.test = folder != nullptr ? load_log(path / "test") : synthetic_log(2000, 2);
}

inline Job read_job(int argc, char** argv, bool speaks) {
  using namespace std::string_view_literals;
  constexpr const char* usage =
      "the arguments are [--bf16 [--stochastic] | --bits 8|4 | --int8] [DIR]";
  const option options[] = {{"bf16", no_argument, nullptr, 'b'},
                            {"stochastic", no_argument, nullptr, 's'},
#if !defined(CLICKS_ON_CUDA)
                            {"bits", required_argument, nullptr, 'q'},
                            {"int8", no_argument, nullptr, 'i'},
#endif
                            {}};
  Job job;
  for (int found = 0; (found = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
    if (found == '?') throw std::runtime_error(usage);
    if (found == 'b') job.bf16 = true;
    if (found == 's') job.rounding = rankops::Rounding::stochastic;
    if (found == 'i') job.int8 = true;
    if (found == 'q') {
      if (optarg != "8"sv && optarg != "4"sv) throw std::runtime_error(usage);
      job.bits = std::stoi(optarg);
    }
  }
  if (argc > optind + 1 || job.bf16 + (job.bits != 0) + job.int8 > 1)
    throw std::runtime_error(usage);
  read_logs(job, argv[optind], speaks);
  return job;
}

inline void print_shards(int nranks, Index vocab_size) {
  for (int rank = 0; rank < nranks; ++rank) {
    const rankops::Shard rows = rankops::shard_of(vocab_size, nranks, rank);
    const rankops::Shard columns = rankops::shard_of(width, nranks, rank);
    std::cout << "rank " << rank << " of " << nranks << " holds table rows [" << rows.start << ", "
              << rows.start + rows.size << ") and FC columns [" << columns.start << ", "
              << columns.start + columns.size << ")\n";
  }
}

/// Runs one epoch, in which step(batch) returns the sum of a batch's losses.
template <std::invocable<const Batch&> Step>
void run_epoch(int epoch, const ClickLog& log, bool speaks, const Step& step) {
  const std::vector<Batch> batches = batches_of(log, batch_pages);
  const auto pages = static_cast<double>(batches_of(log, 1).size());
  const auto start = std::chrono::steady_clock::now();
  double loss = 0;
  for (std::size_t done = 0; const Batch& batch : batches) {
    loss += step(batch);
    if (!speaks || (++done % 50 != 0 && done < batches.size())) continue;
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::printf("epoch %d, batch %3zu of %zu: train log loss %.4f, %.0f pages/s\n", epoch, done,
                batches.size(), loss / static_cast<double>(batch.end),
                std::min(pages, static_cast<double>(done) * batch_pages) / seconds.count());
    std::fflush(stdout);
  }
}

/// Prints the AUC and the mean loss. score(batch) runs `dense`, and returns the sum of the losses.
template <rankops::Communicator<Machine::Context> Comm, class DenseComm,
          std::invocable<const Batch&> Score>
void run_test(Machine& machine, Comm& comm, DenseLayers<float, DenseComm>& dense,
              const ClickLog& log, const Score& score) {
  constexpr Shape counts_shape{2, 16'384};
  const Tensor<Index> counts(machine, counts_shape);
  double loss = 0;
  for (const Batch& batch : batches_of(log, batch_pages)) {
    loss += score(batch);
    dense.count_scores(counts.view());
  }
  // Ranks that all scored the same pages only multiply the counts here, which keeps the AUC.
  rankops::all_reduce_sum<Index>(machine.context, comm,
                                 {.input = counts.view(), .output = counts.view()});
  const std::vector<Index> on_host = counts.values();
  if (comm.rank() != 0) return;
  std::printf("test AUC: %.4f\n", rankops::area_under_roc({on_host, counts_shape}));
  std::printf("test log loss: %.6f\n", loss / static_cast<double>(log.page.size()));
}

template <class Stored, rankops::Communicator<Machine::Context> Comm>
void train_table_of(Comm& comm, const Job& job) {
  const bool speaks = comm.rank() == 0;
  const Index vocab_size =
      Index{1} + std::max(std::ranges::max(job.train.ids), std::ranges::max(job.test.ids));
  if (speaks) print_shards(comm.size(), vocab_size);
  Machine machine;
  Model<float, Comm, Stored> model(machine, comm, vocab_size);
  const Log<float> train(machine, job.train);
  const Log<float> test(machine, job.test);
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    run_epoch(epoch, job.train, speaks, [&](const Batch& batch) {
      const double loss = model.forward(train[batch]);
      model.backward();
      model.update(train[batch], optimizer, job.rounding);
      return loss;
    });
  }
#if !defined(CLICKS_ON_CUDA)
  if constexpr (std::same_as<Stored, float>) {
    if (job.bits != 0) {
      QuantizedModel served(machine, comm, model, job.bits);
      run_test(machine, comm, model.dense, job.test,
               [&](const Batch& batch) { return served.forward(test[batch]); });
      return;
    }
    if (job.int8) {
      const Int8Layer slot_fc(machine, model.dense.fc_weight);
      const Int8Layer head_fc(machine, model.dense.head_weight);
      run_test(machine, comm, model.dense, job.test, [&](const Batch& batch) {
        const Items<float> items = test[batch];
        return model.dense.forward(items, model.embed(items), items.count, slot_fc, head_fc);
      });
      return;
    }
  }
#endif
  run_test(machine, comm, model.dense, job.test,
           [&](const Batch& batch) { return model.forward(test[batch]); });
}

template <rankops::Communicator<Machine::Context> Comm>
void train(Comm& comm, const Job& job) {
  job.bf16 ? train_table_of<rankops::BFloat16>(comm, job) : train_table_of<float>(comm, job);
}

}  // namespace clicks
