// Devices, copies, streams and graphs.
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

struct CUgraph_st {
  struct Node {
    emulation::Work work;
    std::function<bool()> is_ready;
  };

  std::deque<Node> nodes;
  std::vector<std::shared_ptr<void>> kept;
};
struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  std::optional<int> device;  // none for the default streams, which follow the current device
  CUgraph_st queued;
  std::optional<CUgraph_st> capture;
  bool invalidated = false;

  /// Returns whether all work is done.
  bool advance() {
    auto& nodes = queued.nodes;
    const auto can_run = [&] {
      return !nodes.empty() && (!nodes.front().is_ready || nodes.front().is_ready());
    };
    if (!can_run()) return nodes.empty();
    const emulation::DeviceAccess access;
    for (; can_run(); nodes.pop_front()) nodes.front().work();
    return nodes.empty();
  }

  void drain() {
    emulation::wait_until([&] { return advance(); },
                          "the host waits for ever for a message that is never sent");
  }
};

namespace {

constexpr std::size_t shared_bytes_unasked = std::size_t{48} << 10U;
constexpr int most_shared_bytes = 99 << 10;  // of sm_86, the least among GPUs with our `mma`

// Each thread has its own device and streams. The first stream is the default one.
thread_local std::list<CUstream_st> streams(1);
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::mutex mutex;
std::map<std::pair<int, std::uintptr_t>, std::size_t> allowed_shared_bytes;  // by device and kernel
std::list<CUstream_st> per_thread_streams;  // their work outlives their threads
CUstream_st per_thread_handle;

CUstream_st& resolve(cudaStream_t stream) {
  if (stream != cudaStreamPerThread) return stream != nullptr ? *stream : streams.front();
  thread_local CUstream_st& own = (std::scoped_lock(mutex), per_thread_streams.emplace_back());
  return own;
}

cudaError_t failure(cudaError_t status) { return last_error = status; }

template <class Use>
void for_own_streams(const Use& use) {
  for (CUstream_st& stream : streams) use(stream);
  use(resolve(cudaStreamPerThread));
}

/// Allocating and waiting are refused during a capture, and spoil it.
bool breaks_capture() {
  bool capturing = false;
  for_own_streams([&](CUstream_st& stream) {
    if (stream.capture) capturing = stream.invalidated = true;
  });
  return capturing;
}

bool fits_shared_memory(std::uintptr_t kernel, std::size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto allowed = allowed_shared_bytes.find({current_device, kernel});
  return bytes <= (allowed != allowed_shared_bytes.end() ? allowed->second : shared_bytes_unasked);
}

cudaMemcpyKind kind_of(const void* to, const void* from) {
  if (!emulation::is_on_device(from)) {
    return emulation::is_on_device(to) ? cudaMemcpyHostToDevice : cudaMemcpyDefault;
  }
  return emulation::is_on_device(to) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
}

}  // namespace

const cudaStream_t cudaStreamPerThread = &per_thread_handle;

namespace emulation {

State& state() {
  thread_local State own;
  return own;
}

void die(const char* why) {
  static_cast<void>(std::fprintf(stderr, "emulated GPU: %s\n", why));
  std::_Exit(EXIT_FAILURE);
}

bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  const auto a_begin = reinterpret_cast<std::uintptr_t>(a);
  const auto b_begin = reinterpret_cast<std::uintptr_t>(b);
  return std::max(a_begin, b_begin) < std::min(a_begin + a_bytes, b_begin + b_bytes);
}

cudaError_t enqueue(cudaStream_t stream, Work work, std::function<bool()> is_ready) {
  CUstream_st& target = resolve(stream);
  if (target.invalidated) return failure(cudaErrorStreamCaptureInvalidated);
  (target.capture ? *target.capture : target.queued)
      .nodes.push_back({std::move(work), std::move(is_ready)});
  return cudaSuccess;
}

void keep_with_graph(cudaStream_t stream, std::shared_ptr<void> object) {
  if (auto& graph = resolve(stream).capture) graph->kept.push_back(std::move(object));
}

void wait_until(const std::function<bool()>& is_ready, const char* why) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!is_ready()) {
    if (std::chrono::steady_clock::now() > deadline) die(why);
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::uintptr_t kernel, Work thread) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 ||
      !fits_shared_memory(kernel, config.dynamicSmemBytes)) {
    return failure(cudaErrorInvalidConfiguration);
  }
  if (grid.y * grid.z * block.y * block.z != 1) die("only grids of one axis are emulated");
  if (resolve(config.stream).device.value_or(current_device) != current_device) {
    return failure(cudaErrorInvalidResourceHandle);
  }
  return enqueue(config.stream, [=, bytes = config.dynamicSmemBytes, body = std::move(thread)] {
    run_grid(grid, block, bytes, body);
  });
}

cudaError_t allow_shared_memory(std::uintptr_t kernel, int bytes) {
  if (bytes < 0 || bytes > most_shared_bytes) return failure(cudaErrorInvalidValue);
  const std::scoped_lock lock(mutex);
  allowed_shared_bytes[{current_device, kernel}] = static_cast<std::size_t>(bytes);
  return cudaSuccess;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default:
      return "invalid argument or configuration";
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = emulation::state().devices;
  return *count > 0 ? cudaSuccess : failure(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {"the host emulation, not a GPU"};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulation::state().devices) return failure(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

// One multiprocessor makes grids small, so that kernels stride at sizes that tests can afford.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 1 : most_shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  if (breaks_capture()) return failure(cudaErrorStreamCaptureUnsupported);
  *memory = emulation::allocate(bytes);
  return *memory != nullptr ? cudaSuccess : failure(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* memory) {
  if (breaks_capture()) return failure(cudaErrorStreamCaptureUnsupported);
  for_own_streams([](CUstream_st& stream) { stream.drain(); });
  emulation::release(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

// Host memory is pageable: a copy from it is staged at once, and a copy to it waits. A graph
// keeps only the address, and reads it at each replay.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (kind == cudaMemcpyDefault) kind = kind_of(to, from);
  if (kind != kind_of(to, from) || emulation::overlap(to, bytes, from, bytes)) {
    return failure(cudaErrorInvalidValue);
  }
  if (kind == cudaMemcpyHostToDevice && !resolve(stream).capture) {
    const auto* const first = static_cast<const char*>(from);
    return emulation::enqueue(stream, [=, staged = std::vector<char>(first, first + bytes)] {
      std::memcpy(to, staged.data(), bytes);
    });
  }
  const cudaError_t status = emulation::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return kind == cudaMemcpyDeviceToHost ? cudaStreamSynchronize(stream) : status;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return emulation::enqueue(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = &streams.emplace_back();
  (*stream)->device = current_device;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->drain();
  streams.remove_if([&](const CUstream_st& other) { return &other == stream; });
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  *device = resolve(stream).device.value_or(current_device);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (breaks_capture()) return failure(cudaErrorStreamCaptureUnsupported);
  return resolve(stream).advance() ? cudaSuccess : cudaErrorNotReady;
}

// Other threads must be idle. Of their streams, it only knows the per-thread ones.
cudaError_t cudaDeviceSynchronize() {
  if (breaks_capture()) return failure(cudaErrorStreamCaptureUnsupported);
  for (CUstream_st& stream : per_thread_streams) stream.drain();
  for (CUstream_st& stream : streams) stream.drain();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (breaks_capture()) return failure(cudaErrorStreamCaptureUnsupported);
  ++emulation::state().waits;
  resolve(stream).drain();
  return emulation::state().has_trapped ? failure(cudaErrorLaunchFailure) : cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr) return failure(cudaErrorStreamCaptureUnsupported);
  if (resolve(stream).capture) return failure(cudaErrorIllegalState);
  resolve(stream).capture.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = resolve(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::optional<CUgraph_st> captured = std::exchange(resolve(stream).capture, std::nullopt);
  *graph = nullptr;
  if (!captured) return failure(cudaErrorInvalidValue);
  if (std::exchange(resolve(stream).invalidated, false)) {
    return failure(cudaErrorStreamCaptureInvalidated);
  }
  *graph = new CUgraph_st(std::move(*captured));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const auto& [work, is_ready] : executable->nodes) emulation::enqueue(stream, work, is_ready);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
