// Saves and loads during which a system call fails, memory runs out, or another job is at work.
#pragma once

#include <set>

#include "checkpoint/system_calls.hpp"
#include "checkpoint/trials.hpp"
#include "support/allocations.hpp"

namespace rankops::test {

/// What each rank threw, or nothing.
struct Outcome {
  std::string failed_call;  // empty if the call made too few to reach it
  std::vector<std::string> errors = std::vector<std::string>(3);

  /// All ranks have a `FileError` that names a file and the cause, or none has.
  bool threw(const fs::path& directory, std::string_view cause) const {
    for (const std::string& error : errors) {
      expect(error.empty() == errors[0].empty(), "all ranks throw, or none");
      expect(error.empty() || (error.find(directory) != std::string::npos &&
                               error.find(cause) != std::string::npos),
             error + " names the file and the cause");
    }
    return !errors[0].empty();
  }
};

/// On 3 ranks, with the system call of this number failing on one of them.
inline Outcome with_failing_call(int culprit, int number, int error,
                                 const std::function<void(Cpu&, ThreadComm&)>& body) {
  Outcome outcome;
  on_threads(3, [&](Cpu& cpu, ThreadComm& comm) {
    const Intercepted calls([&, seen = 0](std::string_view call) mutable {
      if (comm.rank() != culprit || seen++ != number) return 0;
      outcome.failed_call = call;
      return error;
    });
    try {
      body(cpu, comm);
    } catch (const FileError& thrown) {
      outcome.errors[static_cast<std::size_t>(comm.rank())] = thrown.what();
    }
    expect(!comm.closed(), "the communicator stays open");
  });
  return outcome;
}

TEST_CASE("each system call of a save fails in turn", "[failures]") {
  const Folder folder;
  std::set<std::string> noticed;
  for (const int culprit : {0, 2}) {
    for (int number = 0;; ++number) {
      save_sample(folder.path, 2, 1);
      const Outcome outcome =
          with_failing_call(culprit, number, ENOSPC, [&](Cpu& cpu, ThreadComm& comm) {
            sample_of(comm, 2).checkpoint.save(cpu, comm, folder.path);
          });
      if (outcome.failed_call.empty()) break;
      CAPTURE(culprit, number, outcome.failed_call, outcome.errors[0]);
      const bool threw = outcome.threw(folder.path, "No space left");
      const bool is_new = !threw || outcome.errors[0].ends_with("the new checkpoint is in place");
      REQUIRE(expect_loads(folder.path, 1, {1, 2}) == (is_new ? 2 : 1));
      if (!is_new) REQUIRE(files_in(folder.path).size() == 3);
      if (outcome.failed_call == "write" || outcome.failed_call == "rename") REQUIRE(threw);
      if (threw) noticed.insert(outcome.failed_call);
    }
  }
  CHECK(noticed == std::set<std::string>{"close", "fsync", "fsync directory", "open",
                                         "open directory", "pread", "rename", "unlink", "write"});
}

TEST_CASE("a save flushes before it renames, and again before it removes", "[failures]") {
  const Folder folder;
  Cpu cpu;
  Sample sample;
  sample.small().fill(1);
  const auto calls_of_a_save = [&](fs::path old_part) {
    std::string order;
    const Intercepted calls([&](std::string_view call) {
      const bool repeats = call == "write" && order.ends_with("write ");
      const bool matters = call == "write" || call == "rename" || call.starts_with("fsync");
      if (!old_part.empty() && !fs::exists(old_part)) old_part.clear(), order += "removal ";
      if (matters && !repeats)
        order += call == "fsync directory" ? "names " : std::string(call) + ' ';
      return 0;
    });
    sample.checkpoint.save(cpu, folder / "model");
    return order;
  };
  const std::string commit = "write fsync write fsync names rename names ";
  CHECK(calls_of_a_save({}) == "names names " + commit);
  CHECK(calls_of_a_save(files_in(folder / "model")[1]) == "names " + commit + "removal ");
  // What an interrupted save left goes first, so that room for two is enough.
  write_file(folder / "model" / "rankops-save-interrupted", "");
  CHECK(calls_of_a_save(folder / "model" / "rankops-save-interrupted") ==
        "names removal " + commit);
}

TEST_CASE("parts that may be the last copy of a model go only after a commit", "[failures]") {
  const Folder folder;
  const Folder other;
  save_sample(other.path, 1, 3);
  for (const bool has_stale_manifest : {false, true}) {
    save_sample(folder.path, 2, 1);
    fs::rename(folder / "manifest.json", folder / "kept.json");
    if (has_stale_manifest) fs::copy(other / "manifest.json", folder.path);
    const std::vector<fs::path> before = files_in(folder.path);
    // These never were a checkpoint, as their draft is still there.
    write_file(folder / "rankops-save-0123456789abcdef.json", "");
    write_file(folder / "rankops-save-0123456789abcdef-0.safetensors", "");
    on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
      const Intercepted full([](std::string_view call) { return call == "write" ? ENOSPC : 0; });
      expect_error<FileError>([&] { sample_of(comm, 2).checkpoint.save(cpu, comm, folder.path); },
                              {"No space left"});
    });
    CHECK(files_in(folder.path) == before);
    fs::rename(folder / "kept.json", folder / "manifest.json");
    CHECK(expect_loads(folder.path, 1, {1}) == 1);
  }
}

TEST_CASE("a save succeeds where a directory cannot be flushed", "[failures]") {
  const Folder folder;
  Cpu cpu;
  Index generation = 0;
  for (const auto& refused : {std::pair{"fsync directory", EINVAL},
                              {"fsync directory", ENOTSUP},
                              {"open directory", EACCES}}) {
    const Intercepted calls(
        [&](std::string_view call) { return call == refused.first ? refused.second : 0; });
    Sample().small().fill(++generation).checkpoint.save(cpu, folder / "new" / "model");
    CHECK(expect_loads(folder / "new" / "model", 1, {generation}) == generation);
    CHECK(files_in(folder / "new" / "model").size() == 2);
  }
}

TEST_CASE("a first save succeeds on hosts that remember the directory as missing", "[failures]") {
  const Folder folder;
  CHECK_NOTHROW(on_threads(3, [&](Cpu& cpu, ThreadComm& comm) {
    const Intercepted calls([has_asked = false](std::string_view call) mutable {
      has_asked = has_asked || call == "mkdir";
      return call == "open" && !has_asked ? ENOENT : 0;
    });
    sample_of(comm, 1).checkpoint.save(cpu, comm, folder / "model");
  }));
  CHECK(expect_loads(folder / "model", 1, {1}) == 1);
}

TEST_CASE("each system call of a load fails in turn", "[failures]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  std::set<bool> in_second_pass;
  for (const int culprit : {0, 1}) {
    for (int number = 0;; ++number) {
      std::atomic<int> changed = 0;
      const Outcome outcome =
          with_failing_call(culprit, number, EIO, [&](Cpu& cpu, ThreadComm& comm) {
            const Sample sample = sample_of(comm, stale);
            try {
              sample.checkpoint.load(cpu, comm, folder.path);
            } catch (const FileError&) {
              changed += sample.holds(stale) ? 0 : 1;
              throw;
            }
            expect(sample.holds(1), "it loads");
          });
      if (outcome.failed_call.empty()) break;
      CAPTURE(culprit, number, outcome.failed_call, outcome.errors[0]);
      REQUIRE(outcome.threw(folder.path, "Input/output error") == (outcome.failed_call != "close"));
      const bool warns = outcome.errors[2].ends_with("the entries are now unspecified");
      REQUIRE((warns || changed == 0));
      in_second_pass.insert(warns);
    }
  }
  CHECK(in_second_pass.size() == 2);
}

TEST_CASE("interrupted and partial transfers are continued", "[failures]") {
  const Folder folder;
  Cpu cpu;
  Sample sample;
  Random random(1);
  const Intercepted calls([&](std::string_view call) {
    if (call == "fsync") return random.coin() ? EINTR : 0;
    return call == "write" || call == "pread" ? random.pick({EINTR, Intercepted::in_part, 0}) : 0;
  });
  sample.small().fill(1).checkpoint.save(cpu, folder.path);
  sample.fill(2).checkpoint.load(cpu, folder.path);
  CHECK(sample.holds(1));
}

TEST_CASE("a rank that runs out of memory makes all throw, and nothing is lost", "[failures]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  for (const bool saves : {false, true}) {
    for (long number = 0, struck = 1; struck > 0; number += 1 + number / 64) {
      std::atomic<int> threw = 0;
      struck = 0;
      const int culprit = static_cast<int>(number % 2);
      REQUIRE_NOTHROW(on_threads(2, [&](Cpu& cpu, ThreadComm& comm) {
        const Sample sample = sample_of(comm, saves ? 1 : stale);
        std::optional<Shortage> shortage;
        if (comm.rank() == culprit) shortage.emplace(number, /*lasting=*/false);
        try {
          saves ? sample.checkpoint.save(cpu, comm, folder.path)
                : sample.checkpoint.load(cpu, comm, folder.path);
        } catch (const std::exception&) {
          ++threw;
        }
        if (shortage) struck = shortage->struck() ? 1 : 0;
        shortage.reset();
        expect(saves || sample.holds(threw > 0 ? stale : 1), "a refused load changes nothing");
      }));
      REQUIRE(threw != 1);
      if (saves) REQUIRE(expect_loads(folder.path, 1, {1}) == 1);
    }
  }
}

TEST_CASE("a rank that leaves ends the others' call, and the old checkpoint stays", "[failures]") {
  const Folder folder;
  save_sample(folder.path, 2, 1);
  on_threads(3, [&](Cpu& cpu, ThreadComm& comm) {
    if (comm.rank() == 1) return;
    expect_error<CommError>([&] { sample_of(comm, 2).checkpoint.save(cpu, comm, folder.path); },
                            {""});
  });
  CHECK(expect_loads(folder.path, 2, {1}) == 1);
}

TEST_CASE("a save at any moment of a load leaves it whole, or refused", "[failures]") {
  const Folder folder;
  Cpu cpu;
  Sample sample;
  sample.small();
  std::set<Index> results;
  for (int number = 0, seen = 1; seen > number; ++number) {
    save_sample(folder.path, 2, 1);
    seen = 0;
    const Intercepted calls([&](std::string_view /*call*/) {
      if (seen++ == number) save_sample(folder.path, 2, 2);
      return 0;
    });
    Index result = stale;
    try {
      sample.fill(stale).checkpoint.load(cpu, folder.path);
      result = sample.holds(1) ? 1 : 2;
    } catch (const FileError& error) {
      CHECK(std::string_view(error.what()).ends_with("No such file or directory"));
    }
    REQUIRE(sample.holds(result));
    results.insert(result);
    seen += seen > number ? 1 : 0;
  }
  CHECK(results == std::set<Index>{1, 2, stale});
}

TEST_CASE("a second job that saves at the same time is refused", "[failures]") {
  const Folder folder;
  Cpu cpu;
  std::string refusal;
  const Intercepted calls([&](std::string_view call) {
    try {
      if (call == "rename") save_sample(folder.path, 2, 2);
    } catch (const FileError& error) {
      refusal = error.what();
    }
    return 0;
  });
  Sample().small().fill(1).checkpoint.save(cpu, folder.path);
  CHECK(refusal.ends_with("another job is saving to it"));
  CHECK(expect_loads(folder.path, 1, {1}) == 1);
}

TEST_CASE("where locks do not work, a save that is overtaken at any call says so", "[failures]") {
  const Folder folder;
  Cpu cpu;
  const auto save = [&](Cpu& context, Index generation) {
    try {
      Sample().small().fill(generation).checkpoint.save(context, folder.path, {.replace = true});
      return std::string();
    } catch (const FileError& error) {
      return std::string(error.what());
    }
  };
  int overtaken = 0;
  for (int number = 0, seen = 0; seen >= number; ++number) {
    save_sample(folder.path, 2, 1);
    seen = 0;
    std::optional<Intercepted> calls(std::in_place, [&](std::string_view call) {
      if (seen++ == number) {
        Cpu other;
        const Intercepted inner(
            [](std::string_view its) { return its == "flock" ? Intercepted::in_part : 0; });
        expect(save(other, 3).empty(), "the later save succeeds");
      }
      return call == "flock" ? Intercepted::in_part : 0;
    });
    const std::string error = save(cpu, 2);
    calls.reset();
    CAPTURE(number, error);
    const Index found = expect_loads(folder.path, 1, {2, 3});
    REQUIRE((error.empty() || (found == 3 && error.find("another job") != std::string::npos)));
    REQUIRE(files_in(folder.path).size() == 2);
    overtaken += error.ends_with("overtook this save") ? 1 : 0;
  }
  CHECK(overtaken > 5);
}

}  // namespace rankops::test
