// A model that starts from another's weights, and the list of what a checkpoint holds.
#pragma once

#include "checkpoint/keyed_life.hpp"

namespace rankops::test {

TEST_CASE("stored_entries lists names, whole shapes and types, and reads no data", "[warm_start]") {
  const Folder folder;
  save_sample(folder.path, 3, 1);
  for (const fs::path& file : files_in(folder.path)) {
    if (file.extension() == ".json") continue;
    std::string damaged = contents_of(file);
    damaged.back() ^= 1;
    write_file(file, damaged);
  }
  CHECK(stored_entries(folder.path) == std::vector<StoredEntry>{{"bias", {3}, "F64"},
                                                                {"items", {11, 2}, "F32", true},
                                                                {"weight", {2, 3, 7}, "F32"}});
  write_file(
      folder / "x",
      with_length(R"({"t": {"dtype": "F8_E5M2", "shape": [2], "data_offsets": [0, 2]}})", "ab"));
  CHECK(stored_entries(folder / "x") == std::vector<StoredEntry>{{"t", {2}, "F8_E5M2"}});
  expect_error<FileError>([&] { stored_entries(folder / "nothing"); },
                          {"stored_entries", "nothing"});
}

TEST_CASE("a warm start converts between all real types, on other ranks and axes", "[warm_start]") {
  const Folder folder;
  const auto in_types = [](int first, int axis) -> Build {
    return [=](Sample& sample) {
      const auto name = [&](int number) { return std::to_string((first + number) % 4); };
      const Shape shape{3, 1500};
      sample.tensor<Float16>(name(0), shape, axis).tensor<BFloat16>(name(1), shape, axis);
      sample.tensor<float>(name(2), shape, axis)
          .tensor<double>(name(3), shape)
          .tensor<bool>("b", {3});
    };
  };
  save_sample(folder.path, 2, 1, in_types(0, 0));
  for (const int first : {0, 1, 2, 3}) {
    CHECK_NOTHROW(on_threads(first % 2 == 0 ? 1 : 3, [&](Cpu& cpu, ThreadComm& comm) {
      const Sample sample = sample_of(comm, stale, in_types(first, 1));
      expect(sample.checkpoint.warm_start(cpu, comm, folder.path).empty() && sample.holds(1),
             "it loads");
    }));
  }
}

TEST_CASE("a warm start rounds once, and refuses what its types cannot hold", "[warm_start]") {
  const Folder folder;
  Cpu cpu;
  const auto list = [](auto& tensor) {
    Checkpoint checkpoint;
    checkpoint.add("t", tensor);
    return checkpoint;
  };
  // As floats, the first two would be ties.
  std::vector<double> stored{1 + 0x1p-11 + 0x1p-40, 1 + 0x3p-11 - 0x1p-40, -INFINITY};
  std::vector<Float16> halves(3);
  list(stored).save(cpu, folder.path);
  list(halves).warm_start(cpu, folder.path);
  const Values rounded{1 + 0x1p-10, 1 + 0x1p-10, -INFINITY};
  CHECK(values_of(View(halves)) == rounded);

  stored = {0, 0, 1e6};
  list(stored).save(cpu, folder.path);
  expect_error<FileError>([&] { list(halves).warm_start(cpu, folder.path); },
                          {"1e+06", "too large for F16"});
  CHECK(values_of(View(halves)) == rounded);
  std::vector<Index> integers(3);
  std::vector<double> longer(4);
  expect_error<FileError>([&] { list(integers).warm_start(cpu, folder.path); },
                          {"F64 [3]", "I64 [3]"});
  expect_error<FileError>([&] { list(longer).warm_start(cpu, folder.path); },
                          {"F64 [3]", "F64 [4]"});
}

TEST_CASE("a warm start takes a table's keys and weights alone, and names what is new",
          "[warm_start]") {
  const Folder folder;
  save_sample(folder / "two", 2, 1, everything);
  save_sample(folder / "one", 1, 1, everything);
  for (const fs::path& path : {folder / "two", files_in(folder / "one")[1]}) {
    CHECK_NOTHROW(on_threads(3, [&](Cpu& cpu, ThreadComm& comm) {
      Random random(1);
      Trainer trainer(comm, {.width = 3, .seed = 5, .admit_after = 2}, random);
      trainer.train(2);
      KeyedTable<Sgd> added({.width = 1});
      std::vector<float> bias{4};
      Checkpoint checkpoint;
      checkpoint.add("Adam", trainer.keyed.table());  // stored in bf16
      checkpoint.add("a table", added);
      checkpoint.add("bias", bias);
      expect(
          checkpoint.warm_start(cpu, comm, path) == std::vector<std::string>{"a table", "bias"} &&
              bias[0] == 4,
          "new entries are named, and stay");

      PlainKeyed due{trainer.keyed.options()};
      for (Index number = 0; number < 11; ++number) {
        PlainKeyed::Entry& row = due.rows[sample_key(1, number)] = {.state = Values::zeros(6)};
        for (Index column = 0; column < 3; ++column)
          row.weights.push_back(sample_value<float>(1, 3 * number + column));
      }
      trainer.trial.expect_loaded(due);
      trainer.train(4);
      expect(trainer.keyed.options().seed == 5, "the table keeps its seed");

      checkpoint = {};
      checkpoint.add("Ftrl", trainer.keyed.table());
      expect_error<FileError>([&] { checkpoint.warm_start(cpu, comm, path); },
                              {"Ftrl", "1]", "3]"});
    }));
  }
}

}  // namespace rankops::test
