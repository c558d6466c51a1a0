// Mistakes in the calls, and checkpoints that do not hold what is asked of them.
#pragma once

#include "checkpoint/trials.hpp"

namespace rankops::test {

TEST_CASE("add refuses names that clash or are no text, and bad tensors", "[refusals]") {
  float data[2] = {};
  const View<float> view(data, {2});
  KeyedTable<Sgd> table({.width = 1});
  Checkpoint checkpoint;
  checkpoint.add("items", table);
  checkpoint.add("users.state", view);
  const auto refuses = [](const std::function<void()>& add, std::string_view words) {
    CHECK_NOTHROW(expect_error<ShapeError>(add, {"Checkpoint::add", words}));
  };
  for (const char* name : {"__metadata__", "items", "items.keys", "items.seed", "users.state"}) {
    refuses([&] { checkpoint.add(name, view); }, "clashes");
    refuses([&] { checkpoint.add(name, table); }, name);
  }
  refuses([&] { checkpoint.add("users", table); }, R"(clashes with the entry "users.state")");
  for (const char* name : {"\xFF", "\xC3", "\xC0\x80", "\xED\xA0\x80"}) {
    refuses([&] { checkpoint.add(name, view); }, "not valid UTF-8");
  }
  refuses([&] { checkpoint.add(std::string(65537, 'a'), view); }, "longer than 65536");
  refuses([&] { checkpoint.add("t", View<float>()); }, "absent");
  refuses([&] { checkpoint.add("t", View<float>(nullptr, {1})); }, "null");
  refuses([&] { checkpoint.add("t", view, {.sharded_axis = 1}); }, "sharded_axis 1");
  refuses([&] { checkpoint.add("t", view, {.sharded_axis = -1}); }, "sharded_axis -1");
  CHECK_NOTHROW(checkpoint.add("t", view));
}

TEST_CASE("a missing name, or another shape, type or optimiser, names both sides", "[refusals]") {
  const Folder folder;
  save_sample(folder.path, 3, 1);
  const auto refuses = [&](std::initializer_list<std::string_view> words, const Build& add) {
    CHECK_NOTHROW(expect_refused(folder.path, 2, words,
                                 [&](Sample& sample) { add(sample.tensor<double>("bias", {3})); }));
  };
  refuses({"manifest.json", R"(no tensor "wait")", R"("weight")"},
          [](Sample& s) { s.tensor<float>("wait", {1}); });
  refuses({"weight", "F32 [2, 3, 7]", "F64 [2, 3, 7]"},
          [](Sample& s) { s.tensor<double>("weight", {2, 3, 7}); });
  refuses({"weight", "F32 [2, 3, 7]", "F32 [42]"},
          [](Sample& s) { s.tensor<float>("weight", {42}); });
  refuses({"weight", "rank 1 of 2 gets F32 [2, 3, 3]", "added as F32 [2, 3, 4]"},
          [](Sample& s) { s.tensor<float>("weight", {2, 3, 8}, 2); });
  refuses({"items", "but a keyed table"}, [](Sample& s) { s.tensor<float>("items", {1}); });
  refuses({"weight", "but a tensor"}, [](Sample& s) { s.table<Sgd, float>("weight", 2, {0}); });
  refuses({"items", "F32 [2]", "F32 [3]"}, [](Sample& s) { s.table<Sgd, float>("items", 3, {0}); });
  refuses({"items", R"("RowwiseAdagrad")", R"("Ftrl")"},
          [](Sample& s) { s.table<Ftrl, float>("items", 2, {2, 2}); });
}

TEST_CASE("a load refuses what it cannot write to, and a table that is too small", "[refusals]") {
  const Folder folder;
  save_sample(folder.path, 1, 1);
  Cpu cpu;
  double bias[3] = {};
  const auto load = [&](const char* name, auto&& entry) {
    Checkpoint checkpoint;
    checkpoint.add(name, entry);
    return [&, checkpoint] { checkpoint.load(cpu, folder.path); };
  };
  KeyedTable<Sgd> table({.width = 2, .max_rows = 10});
  expect_error<ShapeError>(load("bias", View<const double>(bias, {3})), {"bias", "const"});
  expect_error<ShapeError>(load("bias", View<double>(bias, {3}, {0})), {"bias", "repeats"});
  expect_error<ShapeError>(load("items", std::as_const(table)), {"items", "const"});
  expect_error<Error>(load("items", table), {"items", "11 rows", "max_rows is 10"});
  CHECK(table.steps() == 0);
  CHECK(bias[0] == 0);
}

TEST_CASE("a load refuses entries that share memory", "[refusals]") {
  const Folder folder;
  Cpu cpu;
  float data[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  const View<float> all(data, {8});
  const auto load = [&](auto&& a, auto&& b) {
    Checkpoint checkpoint;
    checkpoint.add("a", a);
    checkpoint.add("b", b);
    checkpoint.save(cpu, folder.path, {.replace = true});
    checkpoint.load(cpu, folder.path);
  };
  const auto refuses = [&](auto&& a, auto&& b) {
    CHECK_NOTHROW(expect_error<ShapeError>([&] { load(a, b); }, {"overlap", R"("a")", R"("b")"}));
  };
  const auto part = [&](Index start, Index stop, Index step = 1) {
    return all.sliced(0, start, stop, step);
  };
  refuses(part(0, 8), part(0, 8));
  refuses(part(3, 8), part(0, 4));
  refuses(part(7, 2, -1), part(0, 4).reshaped({2, 2}).transposed());
  refuses(part(0, 8, 2), part(0, 8, 3));
  KeyedTable<Sgd> table({.width = 1});
  refuses(table, table);
  CHECK_NOTHROW(load(part(7, 3, -1), part(0, 4)));
  CHECK_NOTHROW(load(part(0, 8, 2), part(1, 8, 2)));
  CHECK_NOTHROW(load(part(0, 8), part(2, 2)));
}

TEST_CASE("a list with no entries replaces nothing", "[refusals]") {
  const Folder folder;
  save_sample(folder.path, 1, 1);
  CHECK_NOTHROW(on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
    expect_error<ShapeError>([&] { Checkpoint().save(cpu, comm, folder.path); }, {"no entry"});
  }));
  CHECK(expect_loads(folder.path, 1, {1}) == 1);
}

TEST_CASE("ranks that see different files load nothing", "[refusals]") {
  const Folder folder;
  const auto tensor = [](Sample& sample) { sample.tensor<float>("t", {4}); };
  const auto load = [&](const fs::path& first, const fs::path& second, const char* words) {
    on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
      const Sample sample = sample_of(comm, stale, tensor);
      const auto call = [&] {
        sample.checkpoint.load(cpu, comm, comm.rank() == 0 ? first : second);
      };
      words == nullptr ? call() : expect_error<FileError>(call, {words});
      expect(sample.holds(words == nullptr ? 1 : stale), "all of it loads, or nothing");
    });
  };
  save_sample(folder / "a", 1, 1, tensor);
  save_sample(folder / "b", 1, 2, tensor);
  fs::copy(folder / "a", folder / "copy");
  const auto part_of = [&](const char* name) { return files_in(folder / name)[1]; };
  CHECK_NOTHROW(load(part_of("a"), part_of("copy"), nullptr));
  CHECK_NOTHROW(load(folder / "a", folder / "copy", nullptr));
  CHECK_NOTHROW(load(part_of("a"), part_of("b"), "different files"));
  CHECK_NOTHROW(load(folder / "a", folder / "b", "No such file"));
  write_file(part_of("copy"), contents_of(part_of("b")));
  CHECK_NOTHROW(load(folder / "a", folder / "copy", "damaged"));
}

TEST_CASE("ranks that disagree save nothing, and stay in step", "[refusals]") {
  const Folder folder;
  const auto refuses = [&](std::initializer_list<std::string_view> words, const Build& build) {
    CHECK_NOTHROW(run_ranks(3, [&](ThreadComm& comm) {
      Cpu cpu({.check_ranks = false});
      Sample sample(comm.rank(), comm.size());
      build(sample);
      expect_error<Error>([&] { sample.checkpoint.save(cpu, comm, folder / "model"); }, words);
      sample_of(comm, 1).checkpoint.save(cpu, comm, folder / "next");
    }));
    CHECK(!fs::exists(folder / "model"));
  };
  refuses({"the entries", "no more", R"("t" as F32 [1])"}, [](Sample& s) {
    if (s.rank == 2) s.tensor<float>("t", {1});
  });
  refuses({"F32 [1]", "F32 [2]"}, [](Sample& s) { s.tensor<float>("t", {1 + s.rank / 2}); });
  refuses({"shard_of axis 0"}, [](Sample& s) { s.tensor<float>("t", {3 * s.rank}, 0); });
  refuses({"no sharded_axis", R"("t")"}, [](Sample& s) { s.tensor<float>("t", {2}).fill(s.rank); });
  refuses({"after 4 steps", "after 5 steps"},
          [](Sample& s) { s.table<Sgd, float>("t", 1, {0}).fill(s.rank / 2); });
  refuses({"holds the keys of rank 0 of 1"},
          [](Sample& s) { s = Sample(), s.table<Sgd, float>("t", 1, {0}).fill(1); });
}

TEST_CASE("a forgotten sharded_axis is refused with no option set", "[refusals]") {
  const Folder folder;
  CHECK_NOTHROW(run_ranks(2, [&](ThreadComm& comm) {
    Cpu cpu;
    float own = static_cast<float>(comm.rank() + 1);
    Checkpoint checkpoint;
    checkpoint.add("t", View<float>(&own, {1}));
    expect_error<CommError>([&] { checkpoint.save(cpu, comm, folder.path); }, {"sharded_axis"});
  }));
  CHECK(files_in(folder.path).empty());
}

TEST_CASE("ranks with directories of their own do not replace the checkpoint", "[refusals]") {
  const Folder folder;
  const Folder other;
  save_sample(folder.path, 2, 1);
  on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
    const fs::path& path = comm.rank() == 0 ? folder.path : other.path;
    expect_error<FileError>([&] { sample_of(comm, 2).checkpoint.save(cpu, comm, path); },
                            {"-1.safetensors", "shared file system"});
  });
  CHECK(expect_loads(folder.path, 2, {1}) == 1);
}

inline void expect_unsaved(const fs::path& path, std::initializer_list<std::string_view> words) {
  on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
    expect_error<FileError>([&] { sample_of(comm, 2).checkpoint.save(cpu, comm, path); }, words);
  });
}

TEST_CASE("a save leaves alone all that is not its own", "[refusals]") {
  const Folder folder;
  const std::vector<fs::path> others{folder / "model.safetensors", folder / "rankops-notes.txt"};
  for (const fs::path& file : others) write_file(file, "mine");
  write_file(folder / "rankops-save-interrupted", "left over");
  for (const char* manifest : {R"({"name": "a web app", "version": "1.0"})", "[1]", "text", "",
                               R"({"format": "rankops-checkpoint", "version": 2})"}) {
    write_file(folder / "manifest.json", manifest);
    expect_unsaved(folder.path, {"manifest.json", "does not replace it"});
    expect_refused(folder.path, 2, {"manifest.json"});
    CHECK(contents_of(folder / "manifest.json") == manifest);
    CHECK(files_in(folder.path).size() == 4);
  }
  fs::remove(folder / "manifest.json");
  save_sample(folder.path, 3, 1);
  save_sample(folder.path, 2, 2);
  CHECK(files_in(folder.path).size() == 5);
  for (const fs::path& file : others) CHECK(contents_of(file) == "mine");
}

TEST_CASE("paths that hold no checkpoint, or can hold none", "[refusals]") {
  const Folder folder;
  write_file(folder / "file", "some text of a few bytes");
  REQUIRE(::mkfifo((folder / "pipe").c_str(), 0600) == 0);
  expect_refused(folder / "nothing", 2, {"nothing", "No such file"});
  expect_refused(folder.path, 2, {"manifest.json", "No such file"});
  expect_refused(folder / "file", 2, {"file", "no safetensors file"});
  expect_refused(folder / "pipe", 2, {"pipe", "not a regular file"});
  expect_refused("", 2, {"empty"});
  expect_unsaved(folder / "file", {"file", "it is a file"});
  expect_unsaved(folder / "file" / "below", {"below", "Not a directory"});
  expect_unsaved(folder / std::string("a\0b", 3), {"null character"});
  CHECK(files_in(folder.path).size() == 2);
}

TEST_CASE("a path that is nearly right is told what to pass", "[refusals]") {
  const Folder folder;
  const auto refuses = [](const fs::path& path, std::initializer_list<std::string_view> words) {
    CHECK_NOTHROW(expect_refused(path, 2, words));
  };
  const auto file = [&](const char* name, std::string_view contents) {
    write_file(folder / name, contents);
    return folder / name;
  };
  save_sample(folder / "run", 1, 1);
  refuses(folder / "run" / "manifest.json", {"is the manifest", "pass the directory"});
  refuses(folder.path, {R"("run")", "pass the path of that directory"});
  fs::remove(folder / "run" / "manifest.json");
  refuses(folder / "run", {"no manifest.json", "never finished"});
  refuses(file("model.safetensors", "version https://git-lfs"), {"git lfs pull"});
  refuses(folder.path, {R"("model.safetensors")", "pass the path of that file"});
  refuses(file("model.safetensors.index.json", R"({"metadata": {}, "weight_map": {}})"),
          {"the index of a Hugging Face model", "each .safetensors file"});
  refuses(folder.path, {"the index of a Hugging Face model", "each .safetensors file"});
  refuses(file("config.json", "{}"), {"it is JSON"});
  refuses(file("model.pt", "PK\3\4 and more"), {"torch.save", "save_file"});
  refuses(file("model.npy", "\x93NUMPY\1 and more"), {"NumPy", "save_file"});
}

TEST_CASE("one part alone is not taken for a whole table", "[refusals]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  const fs::path part = files_in(folder.path)[1];
  const auto table = [](Sample& sample) { sample.table<Sgd, float>("items", 2, {0}); };
  expect_refused(part, 1, {"0 of 2", "load its directory"}, table);
  save_sample(folder.path, 1, 1);
  expect_refused(files_in(folder.path)[1], 1, {"names no optimiser"});
  CHECK(expect_loads(files_in(folder.path)[1], 2, {1}, table) == 1);
}

}  // namespace rankops::test
