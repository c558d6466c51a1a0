"""What all modules share: the forms of a call, and one pass over any number of tables."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._gradients import Context, Gradients
from ._keyed_weight import KeyedWeight
from ._library import ops
from ._ranks import ALONE, Ranks

# These two are plain tuples, since a collection makes them for each table in each step.
# Ids of any shape, the offsets [B + 1] of their bags, and perhaps a weight for each id.
Bags: TypeAlias = tuple[Tensor, Tensor, Tensor | None]
# A table's parameter, its bags, the number of features that those are of, flags, and the padding.
Lookup: TypeAlias = tuple[Tensor, Bags, int, int, int | None]

MEAN, PADDED, READS_PADDING, SPARSE, CREATES_ROWS = (1 << bit for bit in range(5))  # as in bags.hpp


def require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))} (got {value!r})")


@lru_cache(maxsize=16)
def even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save them for its backward pass
        return torch.arange(bags + 1, device=device) * length


def single_ids(input: Tensor) -> Bags:
    """A bag for each id."""
    return input, even_offsets(input.numel(), 1, input.device), None


def bags_of(
    module: Any, input: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
) -> Bags:
    """Brings the forms of call that torch.nn.EmbeddingBag takes into one."""
    if weights is not None:
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of input, {list(input.shape)} "
                f"(got {list(weights.shape)})"
            )
        weights = checked_weights(module, weights.values() if input.is_nested else weights)
    if offsets is None and input.ndim == 2:
        if not input.is_nested:
            bags, length = input.shape
            return input, even_offsets(bags, length, input.device), weights
        jagged: Any = input
        if jagged.lengths() is not None:
            raise ValueError("a nested input must be contiguous")
        return jagged.values(), jagged.offsets(), weights
    if input.ndim not in (1, 2):
        raise ValueError(f"input must have one or two axes (got {list(input.shape)})")
    if offsets is None or input.ndim == 2:
        raise ValueError("an input of one axis needs offsets, and one of two axes takes none")
    if offsets.ndim != 1:
        raise ValueError(f"offsets must have one axis (got {list(offsets.shape)})")
    if not module.include_last_offset:
        offsets = torch.cat([offsets, offsets.new_full([1], len(input))])
    return input, offsets, weights


def checked_weights(module: Any, weights: Tensor) -> Tensor:
    """Returns them flat, and in the type of the module's table."""
    if module.mode != "sum":
        raise NotImplementedError(f"per_sample_weights need mode='sum' (got {module.mode!r})")
    dtype = module.weight.dtype
    if weights.dtype != dtype and not torch.is_autocast_enabled(weights.device.type):
        raise RuntimeError(f"per_sample_weights must be {dtype} (got {weights.dtype})")
    return weights.flatten().to(dtype)


def pool(lookups: Sequence[Lookup], ranks: Ranks = ALONE) -> Tensor:
    """Returns [batch, total width]. `ranks` are those of the keyed tables."""
    tables: list[Tensor] = []
    settings: list[int] = []
    for table, _, features, flags, padding in lookups:
        tables.append(table)
        settings += (features, flags, 0) if padding is None else (features, flags | PADDED, padding)
    ids, offsets, weights = zip(*[lookup[1] for lookup in lookups], strict=True)
    if all(each is None for each in weights):
        weights = ()
    with torch._C.DisableTorchFunctionSubclass():
        return Pool.apply((ranks, ids, offsets, settings), *tables, *weights)


class Pool(torch.autograd.Function):
    """Its inputs are the tables' parameters, and then none or all of their bags' weights."""

    @staticmethod
    def forward(ctx: Context, call: tuple[Any, ...], *inputs: Any) -> Tensor:
        ranks, ids, offsets, settings = call
        tables, weights = inputs[: len(ids)], inputs[len(ids) :]
        handles = [t.table.handle if type(t) is KeyedWeight else t for t in tables]
        output, ctx.call = ranks.call(ops._pool.default, handles, ids, offsets, weights, settings)
        ctx.tables, ctx.ranks = tables, ranks
        # C++ holds all that the backward pass reads. Autograd notices if any of it is changed.
        read = [own for own, t in zip(ids, tables, strict=True) if type(t) is not KeyedWeight]
        for handle, own in zip(handles, weights, strict=False):
            read += [own, handle] if own is not None and own.requires_grad else [own]
        ctx.save_for_backward(*read, *offsets)
        return output

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        _ = ctx.saved_tensors
        tables, count = ctx.tables, len(ctx.tables)
        wanted = [*ctx.needs_input_grad[1:], *[False] * count][: 2 * count]
        for place, (table, (node, _)) in enumerate(zip(tables, ctx.next_functions, strict=False)):
            if wanted[place] and type(table) is KeyedWeight:
                # Autograd never sees this gradient, so it cannot drop one that was not asked for.
                wanted[place] = torch._C._will_engine_execute_node(node)
        listed = iter(ops._pool_backward.default(ctx.call, grad, wanted))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None  # as autograd frees what it has saved

        size = ctx.ranks.size
        gradients: list[Tensor | None] = [None] * (2 * count)
        for place, table in enumerate(tables):
            if wanted[place] and type(table) is KeyedWeight:
                keys, values = next(listed), next(listed)
                table.add_gradient(keys, values if size == 1 else values.div_(size))
            elif wanted[place]:
                gradients[place] = next(listed)
            if wanted[count + place]:
                gradients[count + place] = next(listed)
        return None, *gradients[: len(ctx.needs_input_grad) - 1]
