// The CPU as a back end of the shared operator tests, with threads as its ranks.
#pragma once

#include "support/host_backend.hpp"
#include "support/minimal_comm.hpp"

namespace rankops::test {

class Backend : public HostBackend {
 public:
  using HostBackend::HostBackend;

  static Backend lenient() { return Backend({.strict = false}); }

  /// Whether `on_ranks` can start this many.
  static bool has_ranks(int /*nranks*/) { return true; }

  /// Calls body(backend, communicator) on each rank, with `check_ranks` on. The body may run on any
  /// thread, so it reports by throwing or through captures, never through Catch2.
  template <class Body>
  static void on_ranks(int nranks, const Body& body) {
    run_ranks(nranks, [&](ThreadComm& comm) {
      Backend backend;
      body(backend, comm);
      MinimalComm minimal(comm);
      body(backend, minimal);
    });
  }
};

}  // namespace rankops::test
