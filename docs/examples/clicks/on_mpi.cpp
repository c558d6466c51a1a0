// Trains the click model on as many processes as mpirun starts.
#include <rankops/comm/mpi.hpp>

#include "train.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    rankops::MpiComm comm(MPI_COMM_WORLD);
    clicks::train(comm, clicks::read_job(argc, argv, comm.rank() == 0));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
