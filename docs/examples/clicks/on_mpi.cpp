// Trains the click model on as many processes as mpirun starts.
#include <rankops/comm/mpi.hpp>

#include "train.hpp"

int main(int argc, char** argv) {
  int provided = 0;  // a context may start threads, but only this one calls MPI
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  try {
    rankops::MpiComm comm(MPI_COMM_WORLD);
    clicks::train(comm, clicks::read_job(argc, argv, comm.rank() == 0));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
