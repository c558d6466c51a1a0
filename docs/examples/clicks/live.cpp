// Trains the keyed click model in one process, and serves it in another while it learns. The model
// gets from one to the other through a feed of 8-bit rows.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "../temporary_feed.hpp"
#include "live_server.hpp"
#include "train.hpp"

namespace clicks {
namespace {

/// A real stream lasts for hours, and this one for less than a second. So that no version goes by
/// unseen, the trainer waits for a byte on `pipe` after each. A real trainer knows of no server.
void run_trainer(const ClickLog& log, const std::filesystem::path& feed, int pipe) {
  Machine machine;
  OneRank alone;
  KeyedModel model(machine, alone);
  const Log<float> pages(machine, log);

  rankops::Publisher publisher(feed, {.bits = 8});
  publisher.add(table_names[0], model.queries);
  publisher.add(table_names[1], model.documents);
  for (auto name = dense_names.begin(); const Parameter<float>* layer : model.dense.parameters()) {
    publisher.add(*name++, layer->value.view());
  }

  constexpr std::size_t versions = 12;
  const std::vector<Batch> batches = batches_of(log, batch_pages);
  const std::size_t steps = epochs * batches.size();
  for (std::size_t version = 1, step = 0; version <= versions; ++version) {
    for (; step < steps * version / versions; ++step) {
      const Batch& batch = batches[step % batches.size()];
      model.train(pages[batch], batch.rows(), optimizer);
    }
    publisher.publish(machine.context);
    if (char seen = 0; ::read(pipe, &seen, 1) != 1) throw std::runtime_error("the server has gone");
  }
}

/// Refreshes until there is a new version. Returns false if the trainer has finished instead.
bool await_version(rankops::Cpu& cpu, rankops::Subscriber& model, pid_t trainer) {
  for (std::string failure;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    try {
      if (model.refresh(cpu)) return true;
    } catch (const std::exception& error) {
      // The last version keeps serving. Before the first, this says that there is none.
      if (std::exchange(failure, error.what()) != error.what())
        std::printf("waiting: %s\n", error.what());
    }
    if (int status = 0; ::waitpid(trainer, &status, WNOHANG) != 0) {
      if (status != 0) throw std::runtime_error("the trainer has failed");
      return false;
    }
  }
}

void run_server(const ClickLog& log, const std::filesystem::path& feed, pid_t trainer, int pipe) {
  Machine machine;
  rankops::Subscriber model(feed);
  const Log<float> pages(machine, log);
  std::optional<Workers> workers;
  while (await_version(machine.context, model, trainer)) {
    if (::write(pipe, "", 1) != 1) throw std::runtime_error("the trainer has gone");
    if (!workers) workers.emplace(model, pages, batches_of(log, 1), 2);
    const rankops::Snapshot now = model.snapshot();
    const Tally tally = workers->await_tally(now.version());
    std::printf(
        "version %2td: %7td bytes read, log loss %.4f, a page takes %.0f µs, and %.0f at the 99th "
        "percentile\n",
        now.version(), now.bytes_read(), tally.loss / static_cast<double>(log.page.size()),
        tally.latency(0.5), tally.latency(0.99));
    std::fflush(stdout);
  }
  const auto [requests, failures] = workers.value().stop();
  std::printf("%td requests, of which %td failed\n", requests, failures);
  if (failures > 0) throw std::runtime_error("requests have failed");

  Scorer scorer;
  OneRank alone;
  run_test(machine, alone, scorer.dense, log,
           [&](const Batch& batch) { return scorer.score(model.snapshot(), pages[batch]); });
}

int status_of(const std::function<void()>& process) try {
  process();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}

void run_both(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-'))
    throw std::runtime_error("the only argument is [DIR]");
  Job logs;
  read_logs(logs, argv[1], /*speaks=*/true);
  const TemporaryFeed feed;
  std::fflush(stdout);
  std::signal(SIGPIPE, SIG_IGN);
  int pipe[2] = {};
  const pid_t trainer = ::pipe(pipe) == 0 ? ::fork() : -1;
  if (trainer < 0) throw std::runtime_error("cannot start the trainer");
  ::close(pipe[trainer == 0 ? 1 : 0]);
  if (trainer == 0) std::_Exit(status_of([&] { run_trainer(logs.train, feed.path, pipe[0]); }));
  run_server(logs.test, feed.path, trainer, pipe[1]);
}

}  // namespace
}  // namespace clicks

int main(int argc, char** argv) {
  return clicks::status_of([=] { clicks::run_both(argc, argv); });
}
