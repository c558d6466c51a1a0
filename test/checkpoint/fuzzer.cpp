// The entry points for libFuzzer, which `./run fuzz` builds and starts beside the folder `corpus`.
#include "checkpoint/fuzz_target.hpp"

namespace {

rankops::test::FuzzTarget target;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (int number = 0; const std::string& seed : target.seeds()) {
    rankops::test::write_file("corpus/seed-" + std::to_string(number++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
