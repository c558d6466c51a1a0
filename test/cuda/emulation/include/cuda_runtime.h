// Stands in for the CUDA runtime, so that a host compiler can build and run our .cuh files.
//
// Work waits in its stream until something waits for it, as it may on a GPU. Arguments for which
// NVIDIA leaves the result undefined, such as buffers that overlap, get an error from all
// stand-ins.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#define CUDART_VERSION 13000

// There is no `__shared__` and no managed memory, on purpose.
#define __global__
#define __host__
#define __device__
#define __launch_bounds__(...)

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorNoDevice = 100,
  cudaErrorInvalidDevice = 101,
  cudaErrorInvalidResourceHandle = 400,
  cudaErrorIllegalState = 401,
  cudaErrorNotReady = 600,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900,
  cudaErrorStreamCaptureInvalidated = 901,
};
enum cudaMemcpyKind {
  cudaMemcpyHostToDevice = 1,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 16,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
inline constexpr unsigned cudaStreamNonBlocking = 1;

using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

extern const cudaStream_t cudaStreamPerThread;

struct cudaDeviceProp {
  char name[256];
};

struct cudaFuncAttributes {
  int ptxVersion;
};

struct dim3 {
  constexpr dim3(unsigned vx = 1, unsigned vy = 1, unsigned vz = 1) : x(vx), y(vy), z(vz) {}
  unsigned x, y, z;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);

/// What the stand-ins share, and what tests may ask of them.
namespace emulation {

using Work = std::function<void()>;
using Count = std::int64_t;

/// Of the calling thread.
struct State {
  int devices = 8;
  int ptx_version = 90;
  Count allocations_left = -1;  // the allocation that finds 0 here fails
  bool nccl_fails = false;      // collectives return a fatal status
  bool has_trapped = false;     // every wait for a stream fails from then on
  Count allocations = 0;
  Count waits = 0;
  Count blas_products = 0;
  Count mma_instructions = 0;
  Count native_sums = 0;
};
State& state();

/// Fails if the stream's capture has been spoiled. The stream stands still until `is_ready`.
cudaError_t enqueue(cudaStream_t stream, Work work, std::function<bool()> is_ready = {});
cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::uintptr_t kernel, Work thread);
cudaError_t allow_shared_memory(std::uintptr_t kernel, int bytes);

/// If the stream is being captured, `object` lives as long as that graph and its executables.
void keep_with_graph(cudaStream_t stream, std::shared_ptr<void> object);

/// Blocks the host until `is_ready`, and dies with `why` if that takes minutes.
void wait_until(const std::function<bool()>& is_ready, const char* why);

void* allocate(std::size_t bytes);
void release(void* memory);
bool is_on_device(const void* address);

/// Device memory may be touched while one of these lives.
struct DeviceAccess {
  DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
  ~DeviceAccess();
};

bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes);

/// Runs `thread` once for each thread of the grid. One grid runs at a time in the whole process.
void run_grid(dim3 grid, dim3 block, std::size_t shared_bytes, const Work& thread);

/// For what is undefined on a GPU, or would hang it.
[[noreturn]] void die(const char* why);

void barrier(int line);
void* shared_memory();

inline constexpr unsigned warp_size = 32;
using Lanes = std::array<void*, warp_size>;  // null for a lane outside the mask

/// Waits for the lanes of `mask`. The last to come runs `instruction` on what they all brought.
void meet(unsigned mask, void* operands, void (*instruction)(const Lanes&));

enum class MmaType : std::uint8_t { tf32, fp16, bf16 };

std::uint64_t shuffle(unsigned mask, std::uint64_t value, unsigned source_lane);
void mma(MmaType type, float* c, const std::uint32_t* a, const std::uint32_t* b);

}  // namespace emulation

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "the portable limit on kernel parameters");
  return [&](Parameters... copies) {
    return emulation::enqueue_kernel(*config, reinterpret_cast<std::uintptr_t>(kernel),
                                     [=] { kernel(copies...); });
  }(arguments...);
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute /*attribute*/, int bytes) {
  return emulation::allow_shared_memory(reinterpret_cast<std::uintptr_t>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* /*kernel*/) {
  attributes->ptxVersion = emulation::state().ptx_version;
  return cudaSuccess;
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::barrier(line); }
inline void __threadfence() {}
inline void __trap() { emulation::state().has_trapped = true; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::shuffle(mask, bits, static_cast<unsigned>(source_lane));
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % emulation::warp_size) ^ distance);
}

/// Each hexadecimal digit of `selector` picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32U | low;
  unsigned result = 0;
  for (unsigned at = 0; at < 4; ++at) {
    result |= static_cast<unsigned>(bytes >> 8 * (selector >> 4 * at & 7U) & 0xFFU) << 8 * at;
  }
  return result;
}

// Threads take turns, so plain accesses are atomic. There is no atomic for floats, on purpose.
inline unsigned long long atomicAdd(unsigned long long* at, unsigned long long value) {
  return std::exchange(*at, *at + value);
}
inline unsigned long long atomicMax(unsigned long long* at, unsigned long long value) {
  return std::exchange(*at, *at < value ? value : +*at);
}
inline int atomicExch(int* at, int value) { return std::exchange(*at, value); }
inline int atomicCAS(int* at, int expected, int value) {
  return std::exchange(*at, *at == expected ? value : +*at);
}
