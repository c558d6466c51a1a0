// Gathers and sums across ranks, by the best members that the communicator has.
#pragma once

#include <utility>

#include "rankops/cuda/detail/ranks/agreement.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"

namespace rankops::detail::on_gpu {

template <Communicator<Cuda> C>
Shard own_shard(C& comm, Index total) {
  return shard_of(total, comm.size(), comm.rank());
}

/// On the wire a matrix is in blocks: each rank's columns packed, one rank after another. Calls
/// copy(columns of `whole`, the same elements in `blocks`) for the wider ranks, then the narrower.
template <class Whole, class Block, class Copy>
void pair_with_blocks(const Rows<Whole>& whole, Block* blocks, int nranks, const Copy& copy) {
  const Index wider = whole.width % nranks;
  for (const Shard ranks : {Shard{0, wider}, Shard{wider, nranks - wider}}) {
    const auto [start, width] = shard_of(whole.width, nranks, ranks.start);
    if (ranks.size * width == 0) continue;
    Rows<Block> in_blocks = packed_rows(blocks + whole.count * start, whole.count, width);
    in_blocks.offsets.append(whole.count, ranks.size, whole.count * width);
    in_blocks.count *= ranks.size;
    copy(whole.columns({start, ranks.size * width}).split(ranks.size), in_blocks);
  }
}

template <class T>
bool lies_in_blocks(const Rows<T>& whole) {
  return whole.count == 1 && whole.is_packed();
}

/// `whole` gets every rank's `part`, side by side. A rank without columns takes part too.
template <class T, Communicator<Cuda> C, class How = Overwrite>
void gather_columns(Call& call, C& comm, const Rows<const T>& part, const Rows<T>& whole,
                    How how = {}) {
  if (whole.size() == 0) return;
  if (comm.size() == 1) {
    copy_rows(call, part, whole, how);
    return;
  }
  std::vector<Index>& bytes = call.resources().bytes_by_rank;
  bytes.clear();
  for (int rank = 0; rank < comm.size(); ++rank) {
    bytes.push_back(whole.count * shard_of(whole.width, comm.size(), rank).size * bytes_of<T>);
  }
  const bool direct = lies_in_blocks(whole) && !how.adds;
  T* const blocks = direct ? whole.data : call.scratch<T>(whole.size());
  comm.all_gather(call.gpu(), packed_input(call, part).data, blocks, std::span<const Index>(bytes));
  if (direct) return;
  pair_with_blocks(whole, blocks, comm.size(), [&](const Rows<T>& to, const Rows<T>& from) {
    copy_rows(call, from.read_only(), to, how);
  });
}

/// `parts` holds one matrix of the result's shape for each rank.
template <class T, Form F>
__global__ void add_ranks(RowsIn<const T, F> parts, RowsIn<T, F> result, bool adds) {
  for (const Cell cell : ThreadCells(result.count, result.width)) {
    auto sum = widen(parts[cell]);
    for (Index row = cell.row + result.count; row < parts.count; row += result.count) {
      sum += widen(parts(row, cell.column));
    }
    deliver(result[cell], sum, adds);
  }
}

template <class T>
void add_in_rank_order(Call& call, const Rows<const T>& parts, const Rows<T>& result, bool adds) {
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(add_ranks<T, F>, threads_for(result.size() / F::lanes), parts.in(form),
                    result.in(form), adds);
      },
      parts, result);
}

/// Every rank's `whole`, one below the other.
template <class T, Communicator<Cuda> C>
Rows<const T> gather_wholes(Call& call, C& comm, const Rows<const T>& whole) {
  return packed_rows(gather_evenly(call, comm, packed_input(call, whole).data, whole.size()),
                     comm.size() * whole.count, whole.width);
}

/// This rank's columns of every rank's `whole`, one below the other.
template <class T, Communicator<Cuda> C>
Rows<const T> collect_own_columns(Call& call, C& comm, const Rows<const T>& whole) {
  const Shard own = own_shard(comm, whole.width);
  if constexpr (AllToAllCommunicator<C, Cuda>) {
    const T* blocks = whole.data;
    if (!lies_in_blocks(whole)) {
      T* const packed = call.scratch<T>(whole.size());
      pair_with_blocks(whole, packed, comm.size(),
                       [&](const auto& from, const auto& to) { copy_rows(call, from, to); });
      blocks = packed;
    }
    const Index own_size = whole.count * own.size;
    const Rows<T> collected = scratch_rows<T>(call, comm.size() * whole.count, own.size);
    std::vector<Transfer>& transfers = call.resources().transfers;
    transfers.clear();
    for (int rank = 0; rank < comm.size(); ++rank) {
      const Shard theirs = shard_of(whole.width, comm.size(), rank);
      transfers.push_back({blocks + whole.count * theirs.start,
                           whole.count * theirs.size * bytes_of<T>,
                           collected.data + rank * own_size, own_size * bytes_of<T>});
    }
    const Transfer kept = std::exchange(transfers[to_size(comm.rank())], {});
    call.copy_bytes(kept.receive, kept.send, kept.send_bytes, cudaMemcpyDeviceToDevice);
    comm.all_to_all(call.gpu(), std::span<const Transfer>(transfers));
    return collected.read_only();
  } else {
    return gather_wholes(call, comm, whole).columns(own);
  }
}

/// `part` gets this rank's columns of the sum of all ranks' `whole`, added in rank order.
template <SummableElement T, Communicator<Cuda> C>
void sum_own_columns(Call& call, C& comm, const Rows<const T>& whole, const Rows<T>& part,
                     bool adds) {
  if (whole.size() == 0) return;
  add_in_rank_order(call, comm.size() == 1 ? whole : collect_own_columns(call, comm, whole), part,
                    adds);
}

/// `output` gets the sum of all ranks' `input`, and may be the same tensor. A communicator's own
/// sum would round 16-bit floats at every rank, so they never use it.
template <SummableElement T, Communicator<Cuda> C>
void sum_everywhere(Call& call, C& comm, const Rows<const T>& input, const Rows<T>& output,
                    bool native) {
  if (output.size() == 0) return;
  if (comm.size() == 1) {
    if (input.data != output.data) copy_rows(call, input, output);
    return;
  }
  const Rows<const T> flat = packed_input(call, input).flattened();
  write_packed(call, output, [&](const Rows<T>& sums) {
    if constexpr (NativeSumCommunicator<C, T, Cuda> && !HalfElement<T>) {
      if (native) {
        comm.all_reduce_sum(call.gpu(), flat.data, sums.data, flat.width);
        return;
      }
    }
    if constexpr (AllToAllCommunicator<C, Cuda>) {
      const Rows<T> own = scratch_rows<T>(call, 1, own_shard(comm, flat.width).size);
      sum_own_columns(call, comm, flat, own, false);
      gather_columns(call, comm, own.read_only(), sums.flattened());
    } else {
      add_in_rank_order(call, gather_wholes(call, comm, flat), sums.flattened(), false);
    }
  });
}

}  // namespace rankops::detail::on_gpu
