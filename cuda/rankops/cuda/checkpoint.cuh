// Checkpoints of tensors on a GPU. It needs the targets rankops::cuda and rankops::checkpoint.
#pragma once

#include "rankops/checkpoint/checkpoint.hpp"
#include "rankops/cuda/detail/tensors/move.cuh"

namespace rankops {

/// What `Checkpoint::add` takes for a tensor on a GPU, in any layout. It borrows both arguments. A
/// save or a load then copies the tensor through the host in pieces, after the work that is on the
/// context's stream, and waits for that stream.
template <detail::StoredElement T>
detail::BorrowedTensor through_host(Cuda& gpu, const DeviceView<T>& tensor) {
  using namespace detail::on_gpu;
  using detail::Layout;
  using Value = std::remove_const_t<T>;
  const auto rows_at = [](std::byte* first, const Layout& piece) {
    return rows_of(DeviceView<Value>(reinterpret_cast<Value*>(first), piece.shape, piece.strides));
  };
  detail::BorrowedTensor borrowed = detail::borrowed(tensor);
  borrowed.download = [&gpu, rows_at](std::byte* first, const Layout& piece, std::byte* packed) {
    Call call(gpu, detail::save_op);
    download_bytes(call.op(), call.resources(), packed,
                   packed_input(call, rows_at(first, piece).read_only()).data,
                   piece.size * detail::bytes_of<T>);
  };
  borrowed.upload = [&gpu, rows_at](std::byte* first, const Layout& piece, std::byte* packed) {
    Call call(gpu, detail::load_op);
    write_packed(call, rows_at(first, piece), [&](const auto& rows) {
      call.copy_bytes(rows.data, packed, piece.size * detail::bytes_of<T>, cudaMemcpyHostToDevice);
    });
    wait_for_stream(call.op(), call.resources());
  };
  return borrowed;
}

}  // namespace rankops
