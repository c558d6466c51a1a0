// What only the emulation can see, and that its stand-ins hold CUDA's limits.
#include <sys/mman.h>

#include <future>

#include "../training_step.hpp"

namespace rankops::test::emulated {

TEST_CASE("a warm context neither allocates nor waits") {
  Backend backend;
  const TrainingStep step;
  backend.run(step);
  const emulation::State before = emulation::state();
  step(backend.gpu());
  CHECK(emulation::state().allocations == before.allocations);
  CHECK(emulation::state().waits == before.waits);
  CHECK(emulation::state().blas_products > before.blas_products);
}

TEST_CASE(
    "unchecked, warm collectives neither allocate nor wait, and only wide types use NCCL's sum") {
  emulation::State before[2];
  emulation::State after[2];
  const auto body = [&](Backend& backend, NcclComm& comm) {
    const OnDevice<float> whole({4, 5}, trit), part(c_split_shape(whole.shape(), 2, comm.rank()));
    const OnDevice<float> table({3, 5}, trit);
    const OnDevice<__half> halves({9}, trit);
    const OnDevice<Index> ids({4}, [](Index at) { return at + 1; });
    const auto step = [&](Cuda& gpu) {
      c_split_forward(gpu, comm, {whole, part});
      c_concat_forward(gpu, comm, {part, whole});
      c_concat_backward(gpu, comm, {whole, part, Upstream::partial});
      c_split_backward(gpu, comm, {part, whole});
      all_reduce_sum(gpu, comm, {whole, whole});
      all_reduce_sum<__half>(gpu, comm, {halves, halves});
      sharded_embedding_forward(gpu, comm, {table, ids, whole, 6});
    };
    backend.run(step);
    before[comm.rank()] = emulation::state();
    step(backend.gpu());
    after[comm.rank()] = emulation::state();
  };
  Backend::on_ranks(2, body, {.check_ranks = false});
  for (const int rank : {0, 1}) {
    CHECK(after[rank].allocations == before[rank].allocations);
    CHECK(after[rank].waits == before[rank].waits);
    CHECK(after[rank].native_sums == before[rank].native_sums + 2);
  }
}

TEST_CASE("a batch that grows slowly allocates a few times only") {
  Backend backend;
  const Index before = emulation::state().allocations;
  for (Index count = 1000; count < 8000; ++count) {
    detail::on_gpu::Call(backend.gpu(), "test").scratch<float>(count);
  }
  CHECK(emulation::state().allocations - before == 4);
  CHECK_THROWS_AS(detail::on_gpu::Call(backend.gpu(), "test").scratch<float>(Index{1} << 40U),
                  CudaError);
}

TEST_CASE("offsets past 32 bits reach the right elements") {
  // Only the two pages that are touched take memory.
  constexpr Index far = (Index{1} << 32U) + 4;
  constexpr std::size_t bytes = (far + 1) * sizeof(float);
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  const DeviceView<float> column(static_cast<float*>(memory), {2, 1}, {far, 1});
  const OnDevice<Index> ids({2}, std::vector<Index>{1, 0});
  const OnDevice<float> values({2, 1}, std::vector{3.F, 5.F}), swapped({2, 1}), dot({1, 1, 1});
  Backend().run([&](Cuda& gpu) {
    c_embedding_backward(gpu, {ids, values, column});
    c_embedding_forward(gpu, {column, ids, swapped});
    batch_fc_forward(gpu, {values.reshaped({1, 1, 2}), column.reshaped({1, 2, 1}), {}, dot});
  });
  CHECK(column.data()[far] == 3);
  CHECK(swapped.values() == values.values());
  CHECK(dot.values()[0] == 30);
  munmap(memory, bytes);
}

TEST_CASE("the runtime's stand-in holds the limits on grids and blocks") {
  const auto launch = [](unsigned blocks, unsigned threads) {
    const cudaLaunchConfig_t config{blocks, threads, 0, nullptr};
    return cudaLaunchKernelEx(&config, +[] {});
  };
  CHECK(launch(1, 1024) == cudaSuccess);
  CHECK(launch(0, 32) == cudaErrorInvalidConfiguration);
  CHECK(launch(1U << 31U, 32) == cudaErrorInvalidConfiguration);
  CHECK(launch(1, 1025) == cudaErrorInvalidConfiguration);
}

TEST_CASE("a block has 48 KiB of shared memory, unless its kernel asks for more") {
  constexpr int kib = 1024;
  void (*const kernel)() = [] { static_cast<void>(emulation::shared_memory()); };
  const auto fits = [&](std::size_t bytes) {
    const cudaLaunchConfig_t config{1, 1, bytes, nullptr};
    return cudaLaunchKernelEx(&config, kernel) == cudaSuccess;
  };
  const auto ask_for = [&](int bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  CHECK(fits(48 * kib));
  CHECK_FALSE(fits(48 * kib + 1));
  CHECK(ask_for(100 * kib) == cudaErrorInvalidValue);
  CHECK(ask_for(64 * kib) == cudaSuccess);
  CHECK(fits(64 * kib));
  CHECK_FALSE(fits(64 * kib + 1));
}

/// Whether each product of both operators runs an `mma`, with the same result as if none did.
template <class T>
void check_use_of_mma(const CudaOptions& options, bool expected) {
  Backend backend(options);
  const OnDevice<T> x({1, 2, 2}, [](Index /*at*/) { return 1.F; }), out({1, 2, 2});
  const OnDevice<Index> offset({2, 3}, std::vector<Index>{1, 1, 0, 1, 1, 1});
  const DeviceView<T> rows = x.reshaped({2, 2}), out_rows = out.reshaped({2, 2});
  const std::function<void(Cuda&)> products[] = {
      [&](Cuda& gpu) { batch_fc_forward<T>(gpu, {x, x, {}, out}); },
      [&](Cuda& gpu) { batch_fc_backward<T>(gpu, {x, x, x, out}); },
      [&](Cuda& gpu) { batch_fc_backward<T>(gpu, {x, x, x, {}, out}); },
      [&](Cuda& gpu) { rank_attention_forward<T>(gpu, {rows, offset, rows, out_rows}); },
      [&](Cuda& gpu) { rank_attention_backward<T>(gpu, {rows, offset, rows, rows, out_rows}); },
      [&](Cuda& gpu) {
        rank_attention_backward<T>(gpu, {rows, offset, rows, rows, {}, out_rows});
      }};
  for (const auto& product : products) {
    out.set(3, T(0.F));
    const Index before = emulation::state().mma_instructions;
    backend.run(product);
    CHECK((emulation::state().mma_instructions > before) == expected);
    CHECK(out.values() == std::vector<float>(4, 2));
  }
}

TEST_CASE("16-bit and TF32 products use tensor cores, if the code is built for them") {
  for (const int version : {75, 90}) {
    emulation::state().ptx_version = version;
    check_use_of_mma<__half>({}, version >= 80);
    check_use_of_mma<__nv_bfloat16>({}, version >= 80);
    check_use_of_mma<float>({.tf32 = true}, version >= 80);
    check_use_of_mma<float>({.tf32x3 = true}, version >= 80);
    check_use_of_mma<float>({}, false);
  }
}

TEST_CASE("a capture reads host memory at each replay, and takes no work once it is spoiled") {
  Backend backend;
  cudaStream_t stream = backend.gpu().stream();
  const OnDevice<int> copy(Shape{1});
  int value = 1;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  succeed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaErrorIllegalState);
  succeed(cudaMemcpyAsync(copy.data(), &value, sizeof value, cudaMemcpyHostToDevice, stream));
  succeed(cudaStreamEndCapture(stream, &graph));
  succeed(cudaGraphInstantiate(&replay, graph));
  value = 2;
  backend.run([&](Cuda& /*gpu*/) { succeed(cudaGraphLaunch(replay, stream)); });
  CHECK(copy.values()[0] == 2);
  succeed(cudaGraphExecDestroy(replay));
  succeed(cudaGraphDestroy(graph));

  succeed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaStreamSynchronize(stream) == cudaErrorStreamCaptureUnsupported);
  CHECK(cudaMemsetAsync(copy.data(), 0, 1, stream) == cudaErrorStreamCaptureInvalidated);
  CHECK(cudaStreamEndCapture(stream, &graph) == cudaErrorStreamCaptureInvalidated);
}

TEST_CASE("cuBLAS's stand-in holds the rules on leading dimensions, strides and workspace") {
  Backend backend;
  const OnDevice<float> in({16}, trit), out(Shape{16}), workspace(Shape{64});
  detail::on_gpu::Call call(backend.gpu(), "test");
  cublasHandle_t handle = detail::on_gpu::blas_handle(call);
  // Two products of 3 × 2 by 2 × 2, column by column.
  const auto multiply = [&](int lda, long long a_stride, int ldc, long long c_stride) {
    const float one = 1;
    return cublasGemmStridedBatchedEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 3, 2, 2, &one, in.data(),
                                      CUDA_R_32F, lda, a_stride, in.data(), CUDA_R_32F, 2, 4, &one,
                                      out.data(), CUDA_R_32F, ldc, c_stride, 2, CUBLAS_COMPUTE_32F,
                                      CUBLAS_GEMM_DEFAULT);
  };
  CHECK(multiply(3, 6, 3, 6) == CUBLAS_STATUS_SUCCESS);
  CHECK(multiply(3, 6, 6, 3) == CUBLAS_STATUS_SUCCESS);
  CHECK(multiply(2, 6, 3, 6) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(multiply(3, 0, 3, 6) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(multiply(3, 6, 3, 5) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(multiply(3, 6, 6, 4) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(cublasSetWorkspace(handle, workspace.data() + 32, 128) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(cublasSetWorkspace(handle, workspace.data(), 256) == CUBLAS_STATUS_SUCCESS);
  CHECK(multiply(3, 6, 3, 6) == CUBLAS_STATUS_ALLOC_FAILED);
  backend.gpu().synchronize();
}

TEST_CASE("copies, CUB and NCCL take no buffers that overlap, and no bad peer") {
  std::uint32_t data[8] = {};
  const OnDevice<float> far(Shape{4});
  CHECK(cudaMemcpy(far.data(), far.data() + 1, 8, cudaMemcpyDefault) == cudaErrorInvalidValue);
  CHECK(cudaMemcpy(far.data(), data, 8, cudaMemcpyDeviceToDevice) == cudaErrorInvalidValue);
  CHECK(cudaGetLastError() == cudaErrorInvalidValue);

  std::size_t bytes = 0;
  cub::DoubleBuffer<std::uint32_t> keys(data, data + 2), values(data + 4, data + 5);
  CHECK(cub::DeviceRadixSort::SortPairs(nullptr, bytes, keys, values, 2U, 0, 8, nullptr) ==
        cudaErrorInvalidValue);
  CHECK(cub::DeviceScan::InclusiveSum(nullptr, bytes, data, data + 1, 2, nullptr) ==
        cudaErrorInvalidValue);

  ncclComm_t comms[2] = {};
  REQUIRE(ncclCommInitAll(comms, 2, nullptr) == ncclSuccess);
  CHECK(ncclAllGather(data, data, 2, ncclUint32, comms[1], nullptr) == ncclInvalidArgument);
  CHECK(ncclAllReduce(data, data + 1, 2, ncclUint32, ncclSum, comms[0], nullptr) ==
        ncclInvalidArgument);
  CHECK(ncclSend(nullptr, 0, ncclUint8, 2, comms[0], nullptr) == ncclInvalidArgument);
  CHECK(ncclSend(nullptr, 0, ncclUint8, 1, comms[0], nullptr) == ncclInvalidUsage);
  for (ncclComm_t comm : comms) ncclCommDestroy(comm);
}

TEST_CASE("a blocking communicator holds the host in its first collective until the others come") {
  ncclComm_t comms[2] = {};
  REQUIRE(ncclCommInitAll(comms, 2, nullptr) == ncclSuccess);
  const auto gather = [&](int rank) {
    return ncclAllGather(nullptr, nullptr, 0, ncclUint8, comms[rank], nullptr);
  };
  auto first = std::async(std::launch::async, gather, 0);
  CHECK(first.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout);
  CHECK(std::async(std::launch::async, gather, 1).get() == ncclSuccess);
  CHECK(first.get() == ncclSuccess);
  for (ncclComm_t comm : comms) ncclCommDestroy(comm);
}

}  // namespace rankops::test::emulated
