"""Lets operators follow torch.autocast, as PyTorch's own do."""

from functools import partial, reduce
from typing import TypeGuard

import torch
from torch import Tensor

library = torch.library.Library("rankops", "IMPL")  # its kernels last as long as it does


def is_cast(arg: object) -> TypeGuard[Tensor]:
    return isinstance(arg, Tensor) and arg.is_floating_point() and arg.dtype != torch.double


def call_in_one_type(op: str, policy: str, device: str, *args: object) -> Tensor:
    types = {arg.dtype for arg in args if is_cast(arg)}
    if policy == "widest" and types:
        dtype = reduce(torch.promote_types, types)
    else:
        dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return getattr(torch.ops.rankops, op)(*[a.to(dtype) if is_cast(a) else a for a in args])


def follow(op: str, policy: str) -> None:
    """With "lower", values are cast to autocast's type, and with "widest" to the widest of them."""
    library.impl(op, partial(call_in_one_type, op, policy, "cpu"), "AutocastCPU")
    library.impl(op, partial(call_in_one_type, op, policy, "cuda"), "AutocastCUDA")


def register() -> None:
    for op in "batch_fc", "rank_attention":
        follow(op, "lower")
