// Feeds whose files are half copied or damaged, and calls that fail or are killed.
#pragma once

#include "checkpoint/failures.hpp"
#include "checkpoint/hostile.hpp"
#include "checkpoint/kills.hpp"
#include "feed/cases.hpp"

namespace rankops::test {

/// Returns the step that it serves, which must be whole.
inline Index step_served(const Subscriber& subscriber) {
  expect(Evolution().holds(subscriber.snapshot()), "the snapshot is one whole version");
  return Evolution::step_of(subscriber.snapshot());
}

inline Index step_in(const fs::path& directory) {
  Cpu cpu;
  Subscriber subscriber(directory);
  subscriber.refresh(cpu);
  return step_served(subscriber);
}

TEST_CASE("files that arrive in any order, and in halves, give a whole version or an error",
          "[feed_failures]") {
  const Folder source;
  const Folder copy;
  Random random(1);
  Cpu cpu;
  Subscriber subscriber(copy.path);
  Index served = 0;
  Index errors = 0;
  const auto refresh = [&] {
    try {
      const bool is_new = subscriber.refresh(cpu);
      expect(is_new == (step_served(subscriber) > std::exchange(served, step_served(subscriber))),
             "it says what is new");
    } catch (const FileError& error) {
      ++errors;
      expect(std::string_view(error.what()).find(copy.path.native()) != std::string::npos,
             "the file is named");
      expect(served == 0 || step_served(subscriber) == served, "the last version keeps serving");
    }
  };
  for (Index first = 0; first < 18; first += 6) {
    run_ranks(static_cast<int>(random.between(1, 3)), [&](ThreadComm& comm) {
      EvolvingModel model(comm, source.path);
      for (Index step = first + 1; step <= first + 6; ++step) {
        model.go_to(step).publish();
        if (comm.rank() != 0 || (step < first + 6 && random.coin())) continue;
        std::vector<fs::path> files = files_in(source.path);
        std::erase_if(files, [&](const fs::path& file) {
          return file.extension() != ".json" && fs::exists(copy / file.filename());
        });
        while (!files.empty()) {
          const auto file = files.begin() + random.between(0, std::ssize(files) - 1);
          const std::string whole = contents_of(*file);
          const auto some = static_cast<std::size_t>(random.between(0, std::ssize(whole) - 1));
          // Some tools first give a file its size.
          for (const std::string& state :
               {whole.substr(0, some),
                whole.substr(0, some) + std::string(whole.size() - some, '\xFF'), whole}) {
            write_file(copy / file->filename(), state);
            refresh();
          }
          files.erase(file);
        }
        expect(served == step, "a finished copy is served");
      }
    });
  }
  CHECK(errors > 30);
}

TEST_CASE("a file that is damaged, gone or another feed's is named, and the feed recovers",
          "[feed_failures]") {
  const Folder folder;
  const Folder stranger;
  publish_sample(folder.path);
  publish_sample(stranger.path);
  const detail::FeedManifest all = manifest_in(folder.path);
  detail::FeedManifest first = all;
  first.changes.clear();
  std::vector<std::pair<std::string, std::string>> names{{"manifest.json", "manifest.json"}};
  for (std::size_t part = 2; part < 6; ++part)
    names.emplace_back(all.all_parts()[part].file,
                       manifest_in(stranger.path).all_parts()[part].file);
  Cpu cpu;
  Random random(1);
  for (const auto& pair : names) {
    const fs::path file = folder / pair.first;
    Subscriber subscriber(folder.path);
    write_manifest(folder.path, first);
    subscriber.refresh(cpu);
    write_manifest(folder.path, all);
    const std::string whole = contents_of(file);
    const auto refuses = [&] {
      expect_error<FileError>([&] { subscriber.refresh(cpu); }, {pair.first});
    };
    for (std::size_t at = 0; at < whole.size(); at += 23) {
      std::string flipped = whole;
      flipped[at] ^= static_cast<char>(1 << random.between(0, 7));
      write_file(file, flipped);
      REQUIRE_NOTHROW(refuses());
    }
    for (const std::string& other : {whole + 'x', contents_of(stranger / pair.second)}) {
      write_file(file, other);
      REQUIRE_NOTHROW(refuses());
    }
    fs::remove(file);
    REQUIRE_NOTHROW(refuses());
    CHECK(step_served(subscriber) == 1);
    write_file(file, whole);
    CHECK((subscriber.refresh(cpu) && step_served(subscriber) == 3));
    write_manifest(folder.path, first);
    CHECK((!subscriber.refresh(cpu) && step_served(subscriber) == 3));
    write_manifest(folder.path, all);
  }
}

TEST_CASE("manifests of feeds that make no sense are refused", "[feed_failures]") {
  const Folder folder;
  fs::copy(stored_feed, folder.path);
  const std::string good = unsealed(contents_of(folder / "manifest.json"));
  const auto refuses = [&](std::string_view from, const std::string& to, std::string_view words) {
    write_file(folder / "manifest.json", sealed(replaced(good, from, to)));
    const long before = allocated_bytes();
    CHECK_NOTHROW(
        expect_error<FileError>([&] { step_in(folder.path); }, {folder.path.native(), words}));
    CHECK(allocated_bytes() - before < 4 << 20);
  };
  refuses("\n  \"version\": 1", R"("version": 2)", "version 2, which is newer");
  refuses(R"("bits": 8)", R"("bits": 16)", "8, 4 or 32");
  refuses(R"("bits": 8)", R"("bits": 32)", "must be F32");
  refuses(R"("width": 4)", R"("width": 0)", "width 0");
  refuses(R"("width": 4)", R"("width": 2000000000)", "must be U8");
  refuses(R"("shape": [])", R"("shape": [1000000000000])", "must be I64 [1000000000000]");
  refuses(R"("I64")", R"("")", "unknown type");
  refuses(R"("parts": 2)", R"("parts": 7)", "some of those");
  refuses(R"("parts": 2)", R"("parts": 1)", "none of its");
  refuses(R"("version": 3)", R"("version": 4)", "lead from it");
  refuses(R"("follows")", R"("other")", "lead from it");
  refuses(R"("file": ")", R"("file": "../)", "a name inside the directory");
  refuses(R"("bits")", R"("deep": )" + std::string(1000, '['), "nested");
}

TEST_CASE("seeded mutations of a feed are served, or refused with nothing changed",
          "[feed_failures]") {
  FeedFuzzTarget target;
  CHECK(accepted_mutations(target, 120) > 2);
}

TEST_CASE("each system call of a publish fails in turn", "[feed_failures]") {
  const Folder folder;
  Subscriber subscriber(folder.path);
  std::set<std::string> noticed;
  REQUIRE_NOTHROW(run_ranks(2, [&](ThreadComm& comm) {
    std::optional<EvolvingModel<ThreadComm>> model;
    Index step = 0;
    Index version = 0;
    for (const int culprit : {0, 1}) {
      for (int number = 0, struck = 1; struck > 0; ++number) {
        // A restart keeps the directory small, and makes every third attempt a whole version.
        if (number % 3 == 0) model.emplace(comm, folder.path);
        model->go_to(++step);
        std::string failed;
        Index got = 0;
        try {
          const Intercepted calls([&, seen = 0](std::string_view call) mutable {
            if (comm.rank() != culprit || seen++ != number / 2) return 0;
            failed = call;
            return ENOSPC;
          });
          got = model->publish();
        } catch (const FileError&) {
          if (!failed.empty()) noticed.insert(failed);
        }
        struck = failed.empty() ? 0 : 1;
        all_reduce_sum<int>(model->cpu, comm, {{&struck, {}}, {&struck, {}}});
        if (comm.rank() == 0 && version + got > 0) {
          expect(subscriber.refresh(model->cpu) == (got > 0), "a publish is all or nothing");
        }
        version += got > 0 ? 2 : 1;
        expect(model->go_to(++step).publish() == version, "versions rise by 1");
        if (comm.rank() != 0) continue;
        expect(subscriber.refresh(model->cpu) && step_served(subscriber) == step,
               "the next version has all");
      }
    }
  }));
  for (const char* call : {"close", "fsync", "fsync directory", "open", "pread", "rename", "write"})
    CHECK(noticed.contains(call));
}

TEST_CASE("each allocation of a publish fails in turn", "[feed_failures]") {
  const Folder folder;
  Subscriber subscriber(folder.path);
  REQUIRE_NOTHROW(run_ranks(2, [&](ThreadComm& comm) {
    EvolvingModel model(comm, folder.path);
    model.go_to(0).publish();
    if (comm.rank() == 0) subscriber.refresh(model.cpu);
    Index step = 0;
    // Rank 0 allocates on after its commit, where a failure must not show.
    for (const int culprit : {0, 1}) {
      for (int number = 0, struck = 1; struck > 0; number += 1 + number / 24) {
        model.go_to(++step);
        std::optional<Shortage> shortage;
        if (comm.rank() == culprit) shortage.emplace(number, /*lasting=*/number % 2 == 0);
        bool published = true;
        try {
          model.publish();
        } catch (const std::exception&) {
          published = false;
        }
        struck = shortage && shortage->struck() ? 1 : 0;
        shortage.reset();
        all_reduce_sum<int>(model.cpu, comm, {{&struck, {}}, {&struck, {}}});
        if (comm.rank() != 0) continue;
        expect(subscriber.refresh(model.cpu) == published, "a publish is all or nothing");
      }
    }
    expect(step > 50, "a publish allocates");
    if (comm.rank() == 0) expect(step_served(subscriber) == step, "the next version has all");
  }));
}

TEST_CASE("each allocation and each system call of a refresh fails in turn", "[feed_failures]") {
  const Folder folder;
  detail::Alone alone;
  for (const bool of_memory : {true, false}) {
    Subscriber subscriber(folder.path);
    EvolvingModel model(alone, folder.path);
    for (const Index step : {2, 4}) {  // from nothing, and then through two sets of changes
      model.go_to(step - 1).publish();
      model.go_to(step).publish();
      int number = 0;
      for (bool is_new = false; !is_new; ++number) {
        std::optional<Shortage> shortage;
        const Intercepted calls([&, seen = 0](std::string_view call) mutable {
          return !of_memory && call != "close" && seen++ == number ? EIO : 0;
        });
        if (of_memory) shortage.emplace(number, /*lasting=*/true);
        try {
          is_new = subscriber.refresh(model.cpu);
        } catch (const std::exception&) {
          shortage.reset();
          if (step == 4) REQUIRE(subscriber.snapshot().table("items").row(3).present());
          if (step == 4 && number % 16 == 0) REQUIRE(step_served(subscriber) == 2);
        }
      }
      CHECK((number > (of_memory ? 100 : 10) && step_served(subscriber) == step));
    }
  }
}

TEST_CASE("a publish at any moment of a refresh does not make it fail", "[feed_failures]") {
  const Folder folder;
  detail::Alone alone;
  Cpu cpu;
  std::set<Index> results;
  for (int number = 0, seen = 1; seen > number; ++number) {
    EvolvingModel(alone, folder.path).go_to(1).publish();
    seen = 0;
    Subscriber subscriber(folder.path);
    const Intercepted calls([&](std::string_view /*call*/) {
      if (seen++ == number) EvolvingModel(alone, folder.path).go_to(2).publish();
      return 0;
    });
    REQUIRE(subscriber.refresh(cpu));
    results.insert(step_served(subscriber));
    seen += seen > number ? 1 : 0;
  }
  CHECK(results == std::set<Index>{1, 2});
}

/// The step is the version, and goes on from the one after `progress.saved`.
template <Communicator C>
[[noreturn]] void publish_for_ever(C& comm, const fs::path& folder, Progress& progress) {
  const Index first = progress.saved + 1;
  for (Index step = first;;) {
    EvolvingModel model(comm, folder / "model");  // a restart, after which the old parts go
    for (const Index end = step + 6; step < end; ++step) {
      expect(model.go_to(step).publish() == step, "versions rise by 1");
      if (comm.rank() == 0) progress.saved = step;
    }
  }
}

/// Checks with a subscriber that has followed all along, and with a new one.
inline Recovered recovered_feed(const fs::path& folder) {
  return [subscriber = std::make_shared<Subscriber>(folder / "model"), folder](Index published) {
    Cpu cpu;
    subscriber->refresh(cpu);
    const Index step = step_served(*subscriber);
    expect(step == subscriber->snapshot().version() && step == step_in(folder / "model"),
           "all agree");
    expect(step == published || step == published + 1,
           "it is the last version that returned, or the next");
    return step;
  };
}

TEST_CASE("a publisher that is killed at a random moment leaves a whole version", "[feed_kills]") {
  const Folder folder;
  detail::Alone alone;
  Progress::in(folder.path).saved = EvolvingModel(alone, folder / "model").go_to(1).publish();
  kill_thread_jobs(folder, 80, 15'000, publish_for_ever<ThreadComm>, recovered_feed(folder.path));
  EvolvingModel(alone, folder / "model").go_to(1).publish();
  CHECK(files_in(folder / "model").size() == 2);
}

#if defined(RANKOPS_TEST_MPIEXEC)
TEST_CASE("MPI publishers that are frozen or killed leave a whole version", "[feed_mpi]") {
  const Folder folder;
  interrupt_mpi_jobs(folder, "publish-on-mpi", 3, 25, recovered_feed(folder.path));
}
#endif

}  // namespace rankops::test
