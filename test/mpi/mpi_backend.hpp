// MPI as a back end of the shared tests. Every process runs every test, and the first few play.
#pragma once

#include "rankops/comm/mpi.hpp"
#include "support/host_backend.hpp"

namespace rankops::test {

class Backend : public HostBackend {
 public:
  using HostBackend::HostBackend;

  static Backend lenient() { return Backend({.strict = false}); }

  static bool has_ranks(int nranks) {
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return nranks <= size;
  }

  template <class Body>
  static void on_ranks(int nranks, const Body& body,
                       const MpiOptions& options = {.timeout = std::chrono::seconds(60)}) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm players = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < nranks ? 0 : MPI_UNDEFINED, rank, &players);
    if (players == MPI_COMM_NULL) return;
    Backend backend;
    MpiComm comm(players, options);
    MPI_Comm_free(&players);
    body(backend, comm);
  }
};

}  // namespace rankops::test
