// Checkpoints of tables that admit and evict keys.
#pragma once

#include "checkpoint/fuzz_target.hpp"
#include "checkpoint/trials.hpp"
#include "support/keyed_trial.hpp"

namespace rankops::test {

/// A table under random calls, and a checkpoint that lists it.
template <Communicator C>
struct Trainer {
  Trainer(C& comm, const KeyedTableOptions& options, Random& random)
      : keyed(options, comm), trial(keyed, comm.rank(), comm.size(), random) {
    checkpoint.add("items", keyed.table());
  }

  void train(Index steps) {
    while (steps-- > 0) trial.step(plainly(cpu));
  }

  Cpu cpu;
  Keyed<Adagrad, float, C> keyed;
  KeyedTrial trial;
  Checkpoint checkpoint;
};

/// The calls after a load show whether the counts and idle times came back, and so whether the same
/// rows are admitted and evicted as in a run that never stopped.
template <Communicator C>
void save_and_load_at_random(C& comm, const fs::path& path) {
  for (Index seed = 0; seed < 5; ++seed) {
    Random random(10 * comm.size() + seed);
    Trainer trainer(comm, any_keyed_options(random), random);
    std::optional<PlainKeyed> saved;
    for (int round = 0; round < 8; ++round) {
      trainer.train(random.between(1, 2));
      if (!saved || random.coin()) {
        trainer.checkpoint.save(trainer.cpu, comm, path, {.replace = !saved});
        saved = trainer.trial.plain();
      }
      if (random.coin()) continue;
      trainer.checkpoint.load(trainer.cpu, comm, path);
      trainer.trial.expect_loaded(*saved);
    }
  }
}

TEST_CASE("a table that is saved and loaded at random follows one plain map", "[keyed_life]") {
  const Folder folder;
  for (const int nranks : {1, 2, 3, 4, 5}) {
    REQUIRE_NOTHROW(
        run_ranks(nranks, [&](ThreadComm& comm) { save_and_load_at_random(comm, folder.path); }));
  }
}

TEST_CASE("waiting keys move to other numbers of ranks", "[keyed_life]") {
  const Folder folder;
  std::optional<PlainKeyed> saved;
  for (const int nranks : {3, 1, 5, 2, 4, 3}) {
    const std::optional<PlainKeyed> before = saved;
    REQUIRE_NOTHROW(run_ranks(nranks, [&](ThreadComm& comm) {
      Random random(nranks);
      Trainer trainer(comm, {.width = 2, .seed = 5, .admit_after = 4}, random);
      if (before) {
        trainer.checkpoint.load(trainer.cpu, comm, folder.path);
        trainer.trial.expect_loaded(*before);
      }
      trainer.train(4);
      trainer.checkpoint.save(trainer.cpu, comm, folder.path);
      if (comm.rank() == 0) saved = trainer.trial.plain();
    }));
    CHECK(!saved->waiting.empty());
  }
}

/// One rank, and a table in which the key 7 has been named twice and 8 once, and 9 has a row. Its
/// tensor has the name that the waiting keys would like.
struct Admitting {
  explicit Admitting(ThreadComm& its_comm,
                     const KeyedTableOptions& options = {.width = 1, .admit_after = 3})
      : comm(its_comm), keyed(options, comm) {
    checkpoint.add("t", keyed.table());
    checkpoint.add("t.waiting_keys", own);
  }

  void step(const Keys& keys) {
    keyed.pull(cpu, {view_of_keys(keys)});
    keyed.push(cpu, 1);
  }

  void save(const fs::path& path) {
    for (const Keys& keys : {Keys{9, 7}, Keys{9, 7}, Keys{9, 8}}) step(keys);
    own = {5, 6};
    checkpoint.save(cpu, comm, path);
  }

  void load(const fs::path& path) { checkpoint.load(cpu, comm, path); }

  ThreadComm& comm;
  Cpu cpu;
  Keyed<Adagrad, float, ThreadComm> keyed;
  std::vector<Key> own = {0, 0};
  Checkpoint checkpoint;
};

TEST_CASE("waiting keys leave a program's names alone, also in the committed files",
          "[keyed_life]") {
  const Folder folder;
  run_ranks(1, [&](ThreadComm& comm) {
    Admitting(comm).save(folder.path);
    for (const fs::path& path :
         {folder.path, fs::path(RANKOPS_TEST_DIRECTORY "/checkpoint/version-1-waiting")}) {
      Admitting model(comm);
      model.load(path);
      CHECK(model.own == std::vector<Key>{5, 6});
      CHECK(model.keyed.waiting() == 2);
      model.keyed.evict(2);
      CHECK(model.keyed.waiting() == 1);
      model.load(path);
      model.step({7, 8});
      CHECK((model.keyed.contents().contains(7) && !model.keyed.contents().contains(8)));

      Admitting sooner(comm, {.width = 1, .admit_after = 2});
      sooner.load(path);
      sooner.step({7, 8});
      CHECK(sooner.keyed.contents().size() == 3);
    }
  });
}

TEST_CASE("entries with the names of waiting keys are not taken for them", "[keyed_life]") {
  const Folder folder;
  const Build named = [](Sample& sample) {  // no key waits, so this is what the first release wrote
    sample.table<Sgd, float>("t", 1, {0}).tensor<std::uint64_t>("t.waiting_keys", {2});
    sample.tensor<Index>("t.waiting_counts", {2}).tensor<Index>("t.waiting_idle_steps", {2});
  };
  save_sample(folder.path, 2, 1, named);
  CHECK(expect_loads(folder.path, 3, {1}, named) == 1);
}

TEST_CASE("waiting keys that make no sense are refused with nothing changed", "[keyed_life]") {
  const Folder folder;
  run_ranks(1, [&](ThreadComm& comm) { Admitting(comm).save(folder.path); });
  const std::vector<fs::path> files = files_in(folder.path);
  const std::string manifest = contents_of(files[0]);
  const std::string part = contents_of(files[1]);
  // The part ends in four pairs: counts, idle times, the program's tensor and the waiting keys. The
  // one row and its state follow.
  const std::size_t counts = part.size() - 4 * 16 - 2 * sizeof(float);
  const auto refuses = [&](std::size_t column, std::array<Index, 2> numbers, const char* words) {
    std::string forged = part;
    forged.replace(counts + 16 * column, 16, reinterpret_cast<const char*>(&numbers), 16);
    write_file(files[1], forged);
    write_file(files[0], confirming(manifest, part, forged));
    CHECK_NOTHROW(expect_refused(folder.path, 2, {words},
                                 [](Sample& sample) { sample.table<Sgd, float>("t", 1, {0}); }));
  };
  refuses(0, {2, 0}, R"(waiting_counts" holds 0)");
  refuses(0, {-1, 1}, R"(waiting_counts" holds -1)");
  refuses(1, {4, 0}, R"(waiting_idle_steps" holds 4)");
  refuses(3, {7, 7}, "the key 7 twice");
  refuses(3, {7, 9}, "the key 9 twice");
}

TEST_CASE("a load ends a pull, and never evicts", "[keyed_life]") {
  const Folder folder;
  run_ranks(1, [&](ThreadComm& comm) {
    Admitting model(comm, {.width = 1});
    model.save(folder.path);
    const Contents saved = model.keyed.contents();
    for (const bool warm : {false, true}) {
      model.keyed.pull(model.cpu, {view_of_keys({7})});
      model.keyed.add_gradient(0, 1);
      warm ? void(model.checkpoint.warm_start(model.cpu, comm, folder.path))
           : model.load(folder.path);
      expect_error<ShapeError>([&] { model.keyed.push(model.cpu, 1); }, {"load"});
      CHECK(model.keyed.contents() == saved);
    }
    Admitting bounded(comm, {.width = 1, .max_rows = 2, .when_full = WhenFull::evict});
    bounded.step({1});
    expect_error<Error>([&] { bounded.load(folder.path); }, {"3 rows", "max_rows is 2"});
    CHECK(bounded.keyed.contents().contains(1));
  });
}

}  // namespace rankops::test
