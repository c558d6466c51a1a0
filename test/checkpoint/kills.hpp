// Jobs that save for ever, and are killed or frozen at random moments.
#pragma once

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <deque>

#include "checkpoint/system_calls.hpp"
#include "checkpoint/trials.hpp"

#if defined(RANKOPS_TEST_MPIEXEC)
#include "rankops/comm/mpi.hpp"
#endif

namespace rankops::test {

inline constexpr int savers = 2;

/// What a saving job tells the test, through a file that both map.
struct Progress {
  std::atomic<Index> saved;  // the last generation whose save has returned on rank 0
  std::atomic<pid_t> processes[savers];

  static Progress& in(const fs::path& folder) {
    const int file = ::open((folder / "progress").c_str(), O_RDWR | O_CREAT, 0600);
    expect(::ftruncate(file, sizeof(Progress)) == 0, "the file grows");
    void* const memory =
        ::mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    ::close(file);
    return *static_cast<Progress*>(memory);
  }
};

/// Goes on from the generation after `progress.saved`.
template <Communicator C>
[[noreturn]] void save_for_ever(C& comm, const fs::path& folder, Progress& progress) {
  Cpu cpu;
  Sample sample(comm.rank(), comm.size());
  sample.small();
  for (Index generation = progress.saved + 1;; ++generation) {
    sample.fill(generation).checkpoint.save(cpu, comm, folder / "model");
    if (comm.rank() == 0) progress.saved = generation;
  }
}

inline void wait_until(const std::function<bool()>& holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(3);
  while (!holds()) {
    expect(std::chrono::steady_clock::now() < end, "the saving job makes progress");
    ::usleep(200);
  }
}

/// A process of the test's own, which does not outlive it.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : id_(::fork()) {
    expect(id_ >= 0, "a process starts");
    if (id_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "the saving job failed: %s\n", error.what());
    }
    ::_exit(1);
  }

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  ~Child() {
    if (id_ > 0) kill();
  }

  /// Returns whether it was still running.
  bool kill() {
    ::kill(id_, SIGKILL);
    return wait();
  }

  /// Returns whether it ended by a kill.
  bool wait() {
    int status = 0;
    ::waitpid(std::exchange(id_, 0), &status, 0);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
  }

 private:
  pid_t id_;
};

/// Checks what a stopped job left, given the last generation whose call returned, and returns the
/// one that it finds.
using Recovered = std::function<Index(Index saved)>;

/// The directory holds the last save that returned or the one after it, and beside the lock at most
/// two in all.
inline Recovered recovered_checkpoint(const fs::path& folder) {
  return [folder](Index saved) {
    expect(std::ssize(files_in(folder / "model")) <= 2 * (savers + 1) + 1,
           "room for two is enough");
    return expect_loads(folder / "model", 1, {saved, saved + 1});
  };
}

/// Kills `trials` jobs, each within this many microseconds or at one of its first system calls.
inline void kill_thread_jobs(const Folder& folder, int trials, Index longest,
                             void (*work_for_ever)(ThreadComm&, const fs::path&, Progress&),
                             const Recovered& recovered) {
  Progress& progress = Progress::in(folder.path);
  Random random(1);
  std::set<Index> ahead;
  for (int trial = 0; trial < trials; ++trial) {
    // Either a timer ends it, or it ends itself at a system call, which is sure to reach each step.
    const bool timed = trial % 2 == 0;
    const Index delay = random.between(0, longest);
    Child job([&] {
      run_ranks(savers, [&](ThreadComm& comm) {
        const Intercepted calls([&, left = trial * 75 / trials](std::string_view /*call*/) mutable {
          if (!timed && comm.rank() == trial / 2 % 2 && left-- == 0) ::raise(SIGKILL);
          return 0;
        });
        work_for_ever(comm, folder.path, progress);
      });
    });
    if (timed) ::usleep(static_cast<useconds_t>(delay));
    REQUIRE((timed ? job.kill() : job.wait()));
    const Index found = recovered(progress.saved);
    ahead.insert(found - progress.saved.exchange(found));
  }
  CHECK(ahead == std::set<Index>{0, 1});
}

TEST_CASE("a process that is killed at a random moment leaves a whole checkpoint", "[kills]") {
  const Folder folder;
  save_sample(folder / "model", savers, 0);
  kill_thread_jobs(folder, 300, 8000, save_for_ever<ThreadComm>, recovered_checkpoint(folder.path));
  save_sample(folder / "model", savers, 0);
  CHECK(files_in(folder / "model").size() == savers + 1);
}

/// Saves one generation for ever, and counts the saves that returned. It pauses at random system
/// calls, so that jobs interleave in every way even on one core.
inline void compete(const fs::path& path, Index generation, bool locks_work, int seed,
                    Progress& progress) {
  on_threads(savers, [&](Cpu& cpu, ThreadComm& comm) {
    const Sample sample = sample_of(comm, generation);
    Random random(savers * seed + comm.rank());
    const auto pause = [&](Index most) {
      ::usleep(static_cast<useconds_t>(random.between(0, most)));
    };
    const Intercepted calls([&](std::string_view call) {
      if (random.between(0, 15) == 0) pause(500);
      return call == "flock" && !locks_work ? Intercepted::in_part : 0;
    });
    for (;; pause(15'000)) {
      try {
        sample.checkpoint.save(cpu, comm, path, {.replace = true});
        ++progress.saved;
      } catch (const FileError& error) {
        const std::string message = error.what();
        expect(message.ends_with("another job is saving to it") ||
                   (!locks_work && message.ends_with("overtook this save")),
               message + " names the other job");
      }
    }
  });
}

TEST_CASE("jobs that save at once and are killed leave a whole checkpoint", "[kills]") {
  for (const bool locks_work : {true, false}) {
    const Folder folder;
    Progress& progress = Progress::in(folder.path);
    save_sample(folder / "model", savers, 0);
    Random random(2);
    std::set<Index> winners;
    for (int trial = 0; trial < 30 || winners.size() < 3; ++trial) {
      REQUIRE(trial < 2000);
      std::deque<Child> jobs;
      for (int job = 0; job < 3; ++job) {
        jobs.emplace_back(
            [&] { compete(folder / "model", 1 + job, locks_work, 3 * trial + job, progress); });
      }
      for (int job = 0; job < 3; ++job) {
        ::usleep(static_cast<useconds_t>(random.between(0, 20'000)));
        REQUIRE(jobs[static_cast<std::size_t>((trial + job) % 3)].kill());
      }
      winners.insert(expect_loads(folder / "model", 1, {0, 1, 2, 3}));
    }
    CHECK(progress.saved > 0);
    save_sample(folder / "model", savers, 0);
    CHECK(files_in(folder / "model").size() == savers + 1);
  }
}

#if defined(RANKOPS_TEST_MPIEXEC)

/// What each process that mpirun starts does.
inline void work_on_mpi(const fs::path& folder,
                        void (*work_for_ever)(MpiComm&, const fs::path&, Progress&)) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  MPI_Init(nullptr, nullptr);
  MpiComm comm(MPI_COMM_WORLD);
  Progress& progress = Progress::in(folder);
  progress.processes[comm.rank()] = ::getpid();
  work_for_ever(comm, folder, progress);
}

/// The state's letter in /proc, or 'X' for a process that is gone.
inline char state_of(pid_t process) {
  const std::string status = contents_of("/proc/" + std::to_string(process) + "/stat");
  return status.empty() ? 'X' : status[status.rfind(')') + 2];
}

/// Starts `jobs` jobs, and kills one rank of each at a random moment. Before that it freezes the
/// ranks `freezes` times: the directory is then as their death would leave it, at far less cost.
inline void interrupt_mpi_jobs(const Folder& folder, const char* command, int jobs, int freezes,
                               const Recovered& recovered) {
  Progress& progress = Progress::in(folder.path);
  const std::string self = fs::read_symlink("/proc/self/exe");
  Random random(jobs);
  for (int job = 0; job < jobs; ++job) {
    const Index before = progress.saved;
    Child launcher([&] {
      // Open MPI's own files then go with the folder, and idle ranks leave the cores to others.
      ::setenv("TMPDIR", folder.path.c_str(), 1);
      ::setenv("OMPI_MCA_btl_vader_backing_directory", folder.path.c_str(), 1);
      ::setenv("OMPI_MCA_mpi_yield_when_idle", "1", 1);
      ::execl(RANKOPS_TEST_MPIEXEC, RANKOPS_TEST_MPIEXEC, "-n", std::to_string(savers).c_str(),
              self.c_str(), command, folder.path.c_str(), nullptr);
    });
    wait_until([&] { return progress.saved > before; });
    const auto pause = [&] { ::usleep(static_cast<useconds_t>(random.between(0, 4000))); };
    for (int freeze = 0; freeze < freezes; ++freeze) {
      for (int step = 0; step < savers; ++step) {
        pause();
        const pid_t process = progress.processes[(freeze + step) % savers];
        REQUIRE(::kill(process, SIGSTOP) == 0);
        wait_until([&] { return state_of(process) == 'T'; });
      }
      REQUIRE_NOTHROW(recovered(progress.saved));
      for (const pid_t process : progress.processes) ::kill(process, SIGCONT);
    }
    pause();
    REQUIRE(::kill(progress.processes[job % savers], SIGKILL) == 0);
    pause();
    launcher.kill();  // which ends the other rank
    for (const pid_t process : progress.processes) {
      wait_until([&] { return state_of(process) == 'X' || state_of(process) == 'Z'; });
    }
    progress.saved = recovered(progress.saved);
  }
  CHECK(progress.saved >= jobs);
}

TEST_CASE("MPI jobs that are frozen or killed leave a whole checkpoint", "[mpi]") {
  const Folder folder;
  interrupt_mpi_jobs(folder, "save-on-mpi", 4, 50, recovered_checkpoint(folder.path));
}

TEST_CASE("hundreds of MPI jobs that are killed leave a whole checkpoint", "[.mpi_kills]") {
  const Folder folder;
  interrupt_mpi_jobs(folder, "save-on-mpi", 200, 0, recovered_checkpoint(folder.path));
}

#endif

}  // namespace rankops::test
