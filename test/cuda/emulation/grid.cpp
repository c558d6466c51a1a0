// Runs a grid. Blocks take turns, and within one each thread runs until it must wait for others.
//
// A thread therefore gets as far ahead of the rest as barriers allow, which makes a missing one
// show. Successive grids run forwards and backwards, so no result can rest on the order.
#include <cuda_runtime.h>

#include <bit>
#include <deque>
#include <mutex>
#include <vector>

#include "fiber.hpp"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

struct Thread {
  Fiber* fiber = nullptr;
  unsigned mask = 0;
  void* operands = nullptr;
  void (*instruction)(const Lanes&) = nullptr;
};

class Scheduler {
 public:
  void run_block(const Work& body, bool backwards) {
    body_ = &body;
    backwards_ = backwards;
    started_ = finished_ = 0;
    while (finished_ < blockDim.x) {
      if (ready_.empty() && started_ < blockDim.x) {
        idle_fiber().resume();
        continue;
      }
      if (ready_.empty()) open_barrier();
      threadIdx.x = ready_.back();
      ready_.pop_back();
      threads_[threadIdx.x].fiber->resume();
    }
  }

  void barrier(int line) {
    if (!at_barrier_.empty() && line != barrier_line_) die("threads wait at different barriers");
    barrier_line_ = line;
    at_barrier_.push_back(threadIdx.x);
    wait();
  }

  void meet(unsigned mask, void* operands, void (*instruction)(const Lanes&)) {
    const unsigned lane = threadIdx.x % warp_size;
    if ((mask >> lane & 1U) == 0) die("a lane is missing from its own mask");
    threads_[threadIdx.x] = {nullptr, mask, operands, instruction};
    run_if_all_came(threadIdx.x - lane, mask, instruction);
    wait();
  }

 private:
  /// A fiber runs one thread after another, so threads that never wait cost no switch.
  [[noreturn]] static void serve();

  Fiber& idle_fiber() {
    if (idle_.empty()) return fibers_.emplace_back(serve);
    Fiber& fiber = *idle_.back();
    idle_.pop_back();
    return fiber;
  }

  void wait() {
    threads_[threadIdx.x].fiber = Fiber::running;
    Fiber::running->suspend();
  }

  void open_barrier() {
    if (at_barrier_.size() != blockDim.x)
      die("some threads never reach a barrier, a shuffle or an mma");
    ready_.swap(at_barrier_);
  }

  void run_if_all_came(unsigned warp, unsigned mask, void (*instruction)(const Lanes&)) {
    unsigned& came = came_[warp / warp_size];
    came |= 1U << (threadIdx.x - warp);
    if ((came & mask) != mask) return;
    Lanes lanes{};
    for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
      const auto lane = static_cast<unsigned>(std::countr_zero(rest));
      const Thread& thread = threads_[warp + lane];
      if (thread.mask != mask || thread.instruction != instruction) {
        die("lanes wait at different instructions");
      }
      lanes[lane] = thread.operands;
      ready_.push_back(warp + lane);
    }
    came &= ~mask;
    instruction(lanes);
  }

  const Work* body_ = nullptr;
  bool backwards_ = false;
  unsigned started_ = 0;
  unsigned finished_ = 0;
  int barrier_line_ = 0;
  Thread threads_[1024];
  unsigned came_[1024 / warp_size] = {};
  std::vector<unsigned> ready_;
  std::vector<unsigned> at_barrier_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
};

Scheduler scheduler;
void* shared_of_block = nullptr;

void Scheduler::serve() {
  Scheduler& self = scheduler;
  for (;;) {
    for (; self.started_ < blockDim.x; ++self.finished_) {
      const unsigned turn = self.started_++;
      threadIdx.x = self.backwards_ ? blockDim.x - 1 - turn : turn;
      (*self.body_)();
    }
    self.idle_.push_back(Fiber::running);
    Fiber::running->suspend();
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, std::size_t shared_bytes, const Work& thread) {
  static std::mutex one_at_a_time;
  static bool backwards = false;
  const std::scoped_lock lock(one_at_a_time);
  backwards = !backwards;
  gridDim = grid;
  blockDim = block;
  // Exactly as large as the launch says, and full of NaNs at the start of each block.
  std::vector<unsigned char> shared(shared_bytes);
  shared_of_block = shared.data();
  for (unsigned turn = 0; turn < grid.x; ++turn) {
    std::ranges::fill(shared, 0xFF);
    blockIdx.x = backwards ? grid.x - 1 - turn : turn;
    scheduler.run_block(thread, backwards);
  }
}

void barrier(int line) { scheduler.barrier(line); }

void* shared_memory() { return shared_of_block; }

void meet(unsigned mask, void* operands, void (*instruction)(const Lanes&)) {
  scheduler.meet(mask, operands, instruction);
}

}  // namespace emulation
