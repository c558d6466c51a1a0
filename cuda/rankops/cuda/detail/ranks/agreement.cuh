// Runs a collective call on CUDA, by the protocol of comm/agreement.hpp.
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

/// Adds the ids' hash to `*hash`. Integer sums are exact in any order.
template <std::same_as<Indices> AnyIndices>
__global__ void hash_ids(AnyIndices ids, unsigned long long* hash) {
  unsigned long long share = 0;
  for (const Index position : thread_items(ids.size())) {
    share += id_hash(ids.exact(position).bits, position);
  }
  if (share != 0) atomicAdd(hash, share);
}

template <std::same_as<Indices> AnyIndices>
__global__ void list_ids(AnyIndices ids, Index* listed) {
  for (const Index position : thread_items(ids.size())) listed[position] = ids.exact(position).bits;
}

/// The headers pass through the device, where `ids` join this rank's hash. It waits for the stream.
template <Communicator<Cuda> C>
std::vector<CallHeader> exchange_headers(Call& call, C& comm, const CallHeader& header,
                                         const IndexView<Device>& ids = {}) {
  return check_or_close(comm, [&] {
    auto* const own = call.scratch<CallHeader>(1);
    call.copy_bytes(own, &header, sizeof header, cudaMemcpyHostToDevice);
    call.launch(hash_ids<Indices>, threads_for(ids.size()), Indices(ids),
                reinterpret_cast<unsigned long long*>(&own->hash));
    return call.download(gather_evenly(call, comm, own, 1), comm.size());
  });
}

/// Throws on every rank if one refused the call, or if their values or `ids` differ. Only then do
/// the ids come to the host.
template <Communicator<Cuda> C>
void agree(Call& call, C& comm, const ValueList& list, const IndexView<Device>& ids) {
  const bool native_sums = call.gpu().options().native_sums;
  const CallHeader header = CallValues{call.op(), native_sums, list}.header();
  if (differing_rank(call.op(), exchange_headers(call, comm, header, ids)) == 0) return;

  const std::vector<Index> on_host = check_or_close(comm, [&] {
    Index* const listed = call.scratch<Index>(ids.size());
    call.launch(list_ids<Indices>, threads_for(ids.size()), Indices(ids), listed);
    return call.download(listed, ids.size());
  });
  const ValueList with_ids = [&](AgreedValues& values) {
    list(values);
    values.add_ids(on_host);
  };
  refuse_difference({call.op(), native_sums, with_ids},
                    [&](const CallHeader& own) { return exchange_headers(call, comm, own); });
}

/// One collective call: `checks` are its preparation, and body(call) its exchange. Comparing waits
/// for the stream, which a capture forbids, so a captured call skips it. Any error from the device
/// closes the communicator, because even a `CommError` may then be about another one.
template <Communicator<Cuda> C, std::invocable Checks, std::invocable<Call&> Body>
void in_step(Cuda& gpu, C& comm, const char* op, const ValueList& list, const Checks& checks,
             const Body& body, const IndexView<Device>& ids = {}) {
  require_open(op, comm);
  Call call = check_or_close(comm, [&] { return Call(gpu, op); });
  const bool compares = gpu.options().check_ranks && comm.size() > 1 && !call.is_captured();
  const auto send = [&](const CallHeader& refusal) { exchange_headers(call, comm, refusal); };
  keep_in_step(comm, compares, send, [&](Stage& stage) {
    checks();
    stage = Stage::exchanging;
    if (compares) agree(call, comm, list, ids);
    check_or_close(comm, [&] { body(call); });
  });
}

}  // namespace rankops::detail::on_gpu
