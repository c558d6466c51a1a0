#include <mpi.h>

#include <catch2/catch_session.hpp>

#include "mpi/interception.hpp"

extern "C" int MPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  if (rankops::test::before_send) rankops::test::before_send(buf, count);
  return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

extern "C" int MPI_Irecv(void* buf, int count, MPI_Datatype datatype, int source, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  if (rankops::test::before_receive) rankops::test::before_receive(count);
  return PMPI_Irecv(buf, count, datatype, source, tag, comm, request);
}

// The tests start with a fixed --order, so that all processes run them in the same one.
int main(int argc, char** argv) {
  int provided = 0;  // a context may start threads, but only this one calls MPI
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const int status = Catch::Session().run(argc, argv);
  MPI_Finalize();
  return status;
}
