// All tests of checkpoints and feeds, in one translation unit, so that their templates are compiled
// once. With a command, the program is instead the other side of a test that needs two processes.
#include "rankops/feed.hpp"
// It comes first, to show that it compiles alone.

#include <catch2/catch_session.hpp>

#include "checkpoint/accidents.hpp"
#include "checkpoint/damage.hpp"
#include "checkpoint/failures.hpp"
#include "checkpoint/hostile.hpp"
#include "checkpoint/keyed_life.hpp"
#include "checkpoint/kills.hpp"
#include "checkpoint/refusals.hpp"
#include "checkpoint/round_trips.hpp"
#include "checkpoint/warm_start.hpp"
#include "feed/bags.hpp"
#include "feed/memory.hpp"
#include "feed/readers.hpp"

int main(int argc, char** argv) try {
  using namespace rankops::test;
  const std::string_view command = argc >= 3 ? argv[1] : "";
#if defined(RANKOPS_TEST_MPIEXEC)
  if (command == "save-on-mpi") work_on_mpi(argv[2], save_for_ever);
  if (command == "publish-on-mpi") work_on_mpi(argv[2], publish_for_ever);
  if (command == "trials-on-mpi") {
    MPI_Init(nullptr, nullptr);
    {
      rankops::MpiComm comm(MPI_COMM_WORLD);
      if (comm.rank() == 0) fs::remove_all(fs::path(argv[2]) / "feed");
      save_and_load_at_random(comm, fs::path(argv[2]) / "checkpoint");
      feed_at_random(comm, argv[2]);
    }
    return MPI_Finalize();
  }
#endif
  if (command == "save-sample") {
    save_sample(argv[2], 3, 1, everything);
  } else if (command == "publish-sample") {
    publish_sample(argv[2]);
  } else if (command == "load-sample") {
    expect_loads(argv[2], 2, {1}, [&](Sample& sample) {
      sample.all_tensors(/*with_bf16=*/argc == 3).table<rankops::Sgd, float>("Sgd", 3, {0});
    });
  } else {
    return Catch::Session().run(argc, argv);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
