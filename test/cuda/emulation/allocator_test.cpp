// A Cuda context with the caller's allocator. Only the host's compiler sees this test: the front
// end of nvcc 13.0 does not finish on it once it asks for a GPU as the other tests do.
#include "../on_device.hpp"
#include "support/checks.hpp"

namespace rankops::test::allocator {

inline int held = 0;

inline void* allocate_and_count(std::size_t bytes) {
  void* memory = nullptr;
  held += cudaMalloc(&memory, bytes) == cudaSuccess ? 1 : 0;
  return memory;
}

inline void release_and_count(void* memory) { held -= cudaFree(memory) == cudaSuccess ? 1 : 0; }

TEST_CASE("a context takes its memory from the caller's allocator, and gives all of it back") {
  CudaOptions options;
  options.allocator = {allocate_and_count, release_and_count};
  {
    Cuda gpu(nullptr, options);
    const int without_scratch = held;
    const OnDevice<float> table({50, 1}, trit), gradient({100, 1}, trit);
    const OnDevice<Index> ids({100}, [](Index at) { return at % 50; });
    c_embedding_update(gpu, {.table = table, .ids = ids, .grad_output = gradient}, Sgd{1});
    gpu.synchronize();
    CHECK((without_scratch > 0 && held > without_scratch));
  }
  CHECK(held == 0);
  options.allocator.release = nullptr;
  CHECK_THROWS_AS(Cuda(nullptr, options), ShapeError);
}

}  // namespace rankops::test::allocator
