// Needs the two libraries that only rankops::checkpoint brings.
#include <rankops/checkpoint.hpp>

int main(int /*argc*/, char** argv) {
  rankops::Cpu cpu;
  int value = 7;
  rankops::Checkpoint checkpoint;
  checkpoint.add("value", rankops::View<int>(&value, {}));
  checkpoint.save(cpu, argv[1]);
  value = 0;
  checkpoint.load(cpu, argv[1]);
  return value == 7 ? 0 : 1;
}
