// Keeps ranks in step on CUDA: whatever fails on one of them in a call, every rank throws and the
// next call works, or the communicator closes.
#pragma once

#include <cstddef>

#include "rankops/comm/agreement.hpp"
#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu {

/// Gathers `count` values from every rank into scratch.
template <class T, Communicator<Cuda> C>
const T* gather_evenly(Call& call, C& comm, const T* values, Index count) {
  std::vector<Index>& bytes = call.resources().bytes_by_rank;
  bytes.assign(to_size(comm.size()), count * bytes_of<T>);
  T* const gathered = call.scratch<T>(comm.size(), count);
  comm.all_gather(call.gpu(), values, gathered, std::span<const Index>(bytes));
  return gathered;
}

/// Lists the ids, and adds their hash to `*hash`. Integer sums are exact in any order.
template <std::same_as<Indices> AnyIndices>
__global__ void list_and_hash(AnyIndices ids, Index* listed, unsigned long long* hash) {
  unsigned long long share = 0;
  for (const Index position : thread_items(ids.size())) {
    listed[position] = ids.exact(position).bits;
    share += id_hash(listed[position], position);
  }
  if (share != 0) atomicAdd(hash, share);
}

/// Runs this rank's `checks`. With `check_ranks`, the ranks' headers then pass through the device,
/// and every rank throws if any rank's checks failed, or if their headers or `ids` differ.
/// That waits for the stream, which a capture forbids, so a captured call skips it. `all_throw` is
/// true while an exception would be one that every rank throws.
template <Communicator<Cuda> C, std::invocable Checks>
void agree(Call& call, C& comm, CallHeader header, const Checks& checks,
           const IndexView<Device>& ids, bool& all_throw) {
  if (!call.gpu().options().check_ranks || comm.size() == 1 || call.is_captured()) {
    checks();
    return;
  }
  header.native_sums = call.gpu().options().native_sums;
  const std::exception_ptr refusal = note_refusal(header, checks);
  const Index id_count = refusal ? 0 : ids.size();
  auto* const own = call.scratch<CallHeader>(1);
  auto* const own_ids = call.scratch<Index>(id_count);
  call.copy_bytes(own, &header, sizeof header, cudaMemcpyHostToDevice);
  call.launch(list_and_hash<Indices>, threads_for(id_count), Indices(ids), own_ids,
              reinterpret_cast<unsigned long long*>(&own->ids_hash));
  const auto headers = call.download(gather_evenly(call, comm, own, 1), comm.size());
  all_throw = true;
  if (refusal) std::rethrow_exception(refusal);
  const int other = judge_headers(call.op(), headers);
  all_throw = false;
  if (other == 0) return;

  const Index* const all_ids = gather_evenly(call, comm, own_ids, id_count);
  all_throw = true;
  refuse_other_ids(call.op(), other, call.download(all_ids, id_count),
                   call.download(all_ids + other * id_count, id_count));
}

/// One collective call: `checks`, and then body(call). A failure that the other ranks cannot know
/// of closes the communicator, or they would take this rank's next call for the present one.
template <Communicator<Cuda> C, std::invocable Checks, std::invocable<Call&> Body>
void in_step(Cuda& gpu, C& comm, const char* op, const CallHeader& header, const Checks& checks,
             const Body& body, const IndexView<Device>& ids = {}) {
  require_open(op, comm);
  bool all_throw = false;
  try {
    Call call(gpu, op);
    agree(call, comm, header, checks, ids, all_throw);
    body(call);
  } catch (...) {
    if (!all_throw) close_if_possible(comm);
    throw;
  }
}

}  // namespace rankops::detail::on_gpu
