"""What torch.compile needs to know of each result without computing it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import SymInt, Tensor

from ._library import ops

Extent: TypeAlias = int | SymInt
Shape: TypeAlias = Sequence[Extent]

DYNAMIC = -1  # as in C++: an extent that is not known, and matches any other


def output_shape(helper: Callable[..., list[int]], *shapes: Shape) -> list[Extent]:
    """Calls a C++ shape helper on shapes whose extents may be symbols.

    The helper checks its rules on the extents that are numbers, and leaves an output extent
    dynamic if that depends on a symbol. Every such extent is one input extent plus a constant. To
    learn which, the helper is asked again for each symbol, with a number there and nowhere else.
    """
    numbers = [[n if isinstance(n, int) else DYNAMIC for n in shape] for shape in shapes]
    known = helper(*numbers)
    followed: dict[int, Extent] = {}
    for argument, shape in enumerate(shapes):
        for axis, extent in enumerate(shape):
            if isinstance(extent, int):
                continue
            probe = [[DYNAMIC] * len(other) for other in shapes]
            probe[argument][axis] = 1
            for output_axis, answer in enumerate(helper(*probe)):
                if answer != DYNAMIC:
                    followed.setdefault(output_axis, extent + (answer - 1))
    return [followed[axis] if n == DYNAMIC else n for axis, n in enumerate(known)]


def result(shape: Shape, first: Tensor, *others: Tensor | None) -> Tensor:
    """One meta tensor among real ones leads here too, and must not give uninitialised memory."""
    if any(other is not None and other.device != first.device for other in others):
        raise RuntimeError("rankops: every tensor must be on the device of the first argument")
    return first.new_empty(shape)


def batch_fc(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    bias_shape = [DYNAMIC, DYNAMIC] if bias is None else bias.shape
    shape = output_shape(ops._batch_fc_shape, input.shape, weight.shape, bias_shape)
    return result(shape, input, weight, bias)


def rank_attention(
    input: Tensor, rank_offset: Tensor, rank_param: Tensor, activation: str = "none"
) -> Tensor:
    shapes = input.shape, rank_offset.shape, rank_param.shape
    return result(output_shape(ops._rank_attention_shape, *shapes), input, rank_offset, rank_param)


def with_sums(op: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda *args: (op(*args), op(*args))


def unzip(input: Tensor, lod: Tensor, len: Extent | None = None, truncate: bool = False) -> Tensor:
    if len is None and input.ndim == 1:
        raise RuntimeError("unzip: a flat input needs len")
    width = [DYNAMIC if len is None else len]
    return result(output_shape(ops._unzip_shape, input.shape, lod.shape, width), input, lod)


def c_embedding(
    table: Tensor,
    ids: Tensor,
    start_index: Extent = 0,
    vocab_size: Extent = DYNAMIC,
    bad_ids: str = "error",
) -> Tensor:
    return result(output_shape(ops._c_embedding_shape, table.shape, ids.shape), table, ids)


def gradient(grad: Tensor, shape: Shape, wanted: bool = True) -> Tensor:
    """A gradient has the shape of its tensor, or is empty if it is not wanted."""
    return grad.new_empty(shape if wanted else [0])


def batch_fc_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    kept: Tensor | None,
    activation: str,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    slots, _, width = grad.shape
    return (
        gradient(grad, input.shape, for_input),
        gradient(grad, weight.shape, for_weight),
        gradient(grad, [slots, width], for_bias),
    )


def rank_attention_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    param: Tensor,
    kept: Tensor | None,
    activation: str,
    for_input: bool,
    for_param: bool,
) -> tuple[Tensor, Tensor]:
    return gradient(grad, input.shape, for_input), gradient(grad, param.shape, for_param)


def backward_to_shape(grad: Tensor, shape: Shape, *others: object) -> Tensor:
    return gradient(grad, shape)


def register() -> None:
    torch.library.register_fake("rankops::batch_fc", batch_fc)
    torch.library.register_fake("rankops::rank_attention", rank_attention)
    torch.library.register_fake("rankops::_batch_fc_with_sums", with_sums(batch_fc))
    torch.library.register_fake("rankops::_rank_attention_with_sums", with_sums(rank_attention))
    torch.library.register_fake("rankops::unzip", unzip)
    torch.library.register_fake("rankops::c_embedding", c_embedding)
    torch.library.register_fake("rankops::_batch_fc_backward", batch_fc_backward)
    torch.library.register_fake("rankops::_rank_attention_backward", rank_attention_backward)
    torch.library.register_fake("rankops::_unzip_backward", backward_to_shape)
    torch.library.register_fake("rankops::_c_embedding_backward", backward_to_shape)
