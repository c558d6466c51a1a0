// Trains the click model on two thread ranks.
#include "train.hpp"

int main(int argc, char** argv) try {
  const clicks::Job job = clicks::read_job(argc, argv, true);
  rankops::run_ranks(2, [&](rankops::ThreadComm& comm) { clicks::train(comm, job); });
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
