"""Lets the two products follow torch.autocast, as PyTorch's own do."""

from functools import partial

import torch
from torch import Tensor

library = torch.library.Library("rankops", "IMPL")  # its kernels last as long as it does


def in_lower_precision(op: str, device: str, *args: object) -> Tensor:
    def lowered(arg: object) -> object:
        if isinstance(arg, Tensor) and arg.is_floating_point() and arg.dtype != torch.double:
            return arg.to(torch.get_autocast_dtype(device))
        return arg

    with torch.autocast(device, enabled=False):
        return getattr(torch.ops.rankops, op)(*map(lowered, args))


def register() -> None:
    for op in "batch_fc", "rank_attention":
        library.impl(op, partial(in_lower_precision, op, "cpu"), "AutocastCPU")
        library.impl(op, partial(in_lower_precision, op, "cuda"), "AutocastCUDA")
