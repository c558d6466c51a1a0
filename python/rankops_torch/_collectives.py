"""c_concat and c_split, each of which is the other's backward pass."""

from typing import Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._gradients import Context, Gradients
from ._library import ops
from ._ranks import Group, Ranks, require_on_cpu


class Concat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, ranks: Ranks, partial: bool) -> Tensor:
        ctx.ranks, ctx.partial = ranks, partial
        return ranks.call(ops._c_concat, x, None)

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return ctx.ranks.call(ops._c_split, grad, ctx.partial), None, None


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, ranks: Ranks) -> Tensor:
        output = ranks.call(ops._c_split, x, False)
        ctx.ranks, ctx.width = ranks, x.shape[-1]
        return output

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return ctx.ranks.call(ops._c_concat, grad, ctx.width), None


@torch.compiler.disable
def c_concat(
    x: Tensor, group: Group = None, *, upstream: Literal["replicated", "partial"] = "replicated"
) -> Tensor:
    """Gives every process all processes' `x` side by side on the last axis, in rank order.

    Every process of `group` must call it, with a real CPU tensor whose width is its own part of the
    whole, as `c_split` gives it. An error on one process is raised on all.

    `upstream` says what the gradients of the results are. They are "replicated" if all processes
    compute the same loss, and "partial" if each computes a term of it; those are then summed.
    """
    ranks = Ranks(group)
    with ranks.preparing():
        require_on_cpu("c_concat", x)
        if upstream not in ("replicated", "partial"):
            raise ValueError(f"upstream must be 'replicated' or 'partial' (got {upstream!r})")
    return Concat.apply(x, ranks, upstream == "partial")


@torch.compiler.disable
def c_split(x: Tensor, group: Group = None) -> Tensor:
    """Gives this process its own columns of `x`, a real CPU tensor that is the same on all.

    It exchanges nothing, but every process of `group` must run its backward pass, which gives each
    the whole gradient.
    """
    require_on_cpu("c_split", x)
    return Split.apply(x, Ranks(group))
