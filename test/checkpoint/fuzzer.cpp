// The entry points for libFuzzer, which `./run fuzz` builds and starts beside the folder `corpus`.
#include "checkpoint/fuzz_target.hpp"
#include "feed/fuzz_target.hpp"

namespace {

rankops::test::FuzzTarget checkpoints;
rankops::test::FeedFuzzTarget feeds;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (int number = 0; const auto& seeds : {checkpoints.seeds(), feeds.seeds()}) {
    for (const std::string& seed : seeds)
      rankops::test::write_file("corpus/seed-" + std::to_string(number++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  size > 0 && (data[0] & 4U) != 0 ? feeds.run(input) : checkpoints.run(input);
  return 0;
}
