// Saves and loads 2 GiB, against plain system calls on as many bytes. The files lie in the working
// directory, so that its file system is the one that is measured.
#include <fcntl.h>
#include <unistd.h>

#include <rankops/checkpoint.hpp>

#include "meters.hpp"

namespace rankops::bench {
namespace {

namespace fs = std::filesystem;

constexpr Index model_bytes = Index{2} << 30U;
constexpr const char* saved = "checkpoint-bench/saved";
constexpr const char* plain = "checkpoint-bench/plain";

struct Scratch {
  Scratch() { fs::create_directory("checkpoint-bench"); }
  ~Scratch() { fs::remove_all("checkpoint-bench"); }
};

/// It starts on a page, where the plain calls are fastest.
struct alignas(4096) Values {
  Values() {
    for (std::uint32_t at = 0; float& value : all) value = static_cast<float>(++at % 1021);
  }

  float all[model_bytes / 4];
};

/// Moves all of `memory` by as few calls as the system allows.
template <class Transfer>
void transfer_all(int file, std::span<std::byte> memory, const Transfer& transfer) {
  while (!memory.empty()) {
    const ssize_t count = transfer(file, memory.data(), memory.size());
    if (count <= 0) throw std::system_error(errno, std::generic_category());
    memory = memory.subspan(static_cast<std::size_t>(count));
  }
}

/// Like a save, it frees the file that it replaces.
void write_plainly(std::span<std::byte> memory) {
  ::unlink(plain);
  const int file = ::open(plain, O_WRONLY | O_CREAT, 0666);
  transfer_all(file, memory, ::write);
  ::fsync(file);
  ::close(file);
}

void read_plainly(std::span<std::byte> memory) {
  const int file = ::open(plain, O_RDONLY);
  transfer_all(file, memory, ::read);
  ::close(file);
}

/// Drops the files from the page cache, so that they come from the disk.
void forget(const fs::path& path) {
  if (fs::is_directory(path)) {
    for (const fs::path& file : fs::directory_iterator(path)) forget(file);
    return;
  }
  const int file = ::open(path.c_str(), O_RDONLY);
  ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
  ::close(file);
}

/// One turn takes seconds, so there are three rounds, and each has all three races. The row's time
/// is that of a save.
void race_files(benchmark::State& state, const Checkpoint& checkpoint, Values& values) {
  const std::span<std::byte> memory = std::as_writable_bytes(std::span(values.all));
  const Scratch scratch;
  Cpu cpu;
  std::map<std::string, std::vector<double>> samples;
  double extra_kib = 0;
  const auto turns = [&](const std::string& name, const Call& ours, const Call& rival) {
    double seconds = 0;
    extra_kib = std::max(extra_kib, peak_kib_of([&] { seconds = seconds_of(ours); }));
    samples[name].push_back(seconds_of(rival) / seconds);
    return seconds;
  };
  const auto load = [&] { checkpoint.load(cpu, saved); };
  const auto read = [&] { read_plainly(memory); };
  for ([[maybe_unused]] const auto once : state) {
    std::vector<double> saves;
    for (int round = 0; round < 3; ++round) {
      saves.push_back(turns(
          "of write and fsync", [&] { checkpoint.save(cpu, saved); },
          [&] { write_plainly(memory); }));
      turns("of read, cached", load, read);
      forget(saved);
      forget(plain);
      turns("of read, from the disk", load, read);
    }
    state.SetIterationTime(quantile(saves, 0.5));
  }
  for (auto& [name, ratios] : samples) state.counters[name] = quantile(ratios, 0.5);
  state.counters["extra KiB"] = extra_kib;
}

void race_tensor(benchmark::State& state) {
  const auto values = std::make_unique<Values>();
  Checkpoint checkpoint;
  checkpoint.add("weight", View<float>(values->all, {model_bytes / 4 / 64, 64}));
  race_files(state, checkpoint, *values);
}

void race_table(benchmark::State& state, Index width) {
  const Index rows = model_bytes / (8 + 8 + 4 * width + 4);  // key, idle time, weights and state
  const auto values = std::make_unique<Values>();
  KeyedTable<RowwiseAdagrad> table({.width = width});
  Cpu cpu;
  std::vector<Index> keys(1 << 16);
  for (Index next = 0; next < rows;) {
    const Index count = std::min<Index>(std::ssize(keys), rows - next);
    for (Index& key : std::span(keys.data(), static_cast<std::size_t>(count))) key = next++;
    assign_rows(cpu, table,
                {.keys = View<Index>(keys.data(), {count}),
                 .rows = View<float>(values->all, {count, width})});
  }
  Checkpoint checkpoint;
  checkpoint.add("items", table);
  race_files(state, checkpoint, *values);
}

}  // namespace
}  // namespace rankops::bench

int main(int argc, char** argv) {
  using namespace rankops::bench;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  add_one_row("main/checkpoint/a tensor/threads:1", race_tensor);
  for (const int width : {16, 64}) {
    add_one_row("main/checkpoint/a table of width " + std::to_string(width) + "/threads:1",
                [=](benchmark::State& state) { race_table(state, width); });
  }
  benchmark::RunSpecifiedBenchmarks();
}
