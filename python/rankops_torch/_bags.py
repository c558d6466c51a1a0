"""What both modules share: the forms of a call, and how its gradient reaches an optimiser."""

import weakref
from abc import ABC, abstractmethod
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ._gradients import Context, Gradients

ops = torch.ops.rankops
Self = TypeVar("Self", bound="BagModule")


class Bags(NamedTuple):
    ids: Tensor  # [n]
    offsets: Tensor  # [B + 1]
    weights: Tensor | None  # [n]

    def detached(self) -> "Bags":
        return self if self.weights is None else self._replace(weights=self.weights.detach())


class Gradient(NamedTuple):
    """What a backward pass keeps."""

    bags: Bags
    grad_output: Tensor  # [B, D]
    pull: int | None = None  # for a keyed table, the number of the forward pass's pull


class Rows(NamedTuple):
    """Where a call found its rows."""

    table: Tensor
    ids: Tensor
    padding_id: int | None


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """The type of the optimiser's state and of summed gradients, for a table of this type."""
    return torch.promote_types(dtype, torch.float)


def as_int64(ids: Tensor) -> Tensor:
    return ids.view(torch.int64) if ids.dtype == torch.uint64 else ids.long()


def joined(kept: list[Gradient]) -> Gradient:
    """The gradients of several calls as that of one."""
    if len(kept) == 1:
        return kept[0]
    calls = [gradient.bags for gradient in kept]
    grad_output = torch.cat([gradient.grad_output for gradient in kept])
    starts = accumulate((len(bags.ids) for bags in calls), initial=0)
    ends = [as_int64(bags.offsets[1:]) + start for bags, start in zip(calls, starts, strict=False)]
    weights = None
    if any(bags.weights is not None for bags in calls):
        weights = torch.cat(
            [grad_output.new_ones(len(ids)) if own is None else own for ids, _, own in calls]
        )
    ids = torch.cat([as_int64(bags.ids) for bags in calls])
    return Gradient(Bags(ids, torch.cat([ends[0].new_zeros(1), *ends]), weights), grad_output)


def require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))} (got {value!r})")


class Trainer(ABC):
    """What an optimiser holds for one module. The module keeps gradients only while it exists."""

    def __init__(self, module: "BagModule", optimizer: str) -> None:
        self.module, self.optimizer = module, optimizer
        self.kept: list[Gradient] = []
        module._trainer = weakref.ref(self)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.module, self.optimizer), self.state_dict()

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.load(saved)

    def require_current(self) -> None:
        if self.module._current_trainer() is not self:
            raise RuntimeError(f"a newer optimiser has taken over {self.module}")

    def require_state(self, saved: dict[str, Any], rows: int) -> None:
        if saved["optimizer"] != self.optimizer:
            raise ValueError(f"the state is that of {saved['optimizer']}, not of {self.optimizer}")
        shape, got = self.state_shape(rows), list(saved["state"].shape)
        if got != shape:
            raise ValueError(f"the state of {self.module} must have shape {shape} (got {got})")
        if saved["step"] < 0:
            raise ValueError(f"the step must be at least 0 (got {saved['step']})")

    def state_shape(self, rows: int) -> list[int]:
        return ops._state_shape(self.optimizer, [1.0], [rows, self.module.embedding_dim])

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def check(self, saved: dict[str, Any]) -> None:
        """Raises unless this is a `state_dict` that it can load."""

    @abstractmethod
    def load(self, saved: dict[str, Any]) -> None: ...


class KeepGradient(torch.autograd.Function):
    """Makes an output depend on the module's anchor, and keeps the gradient that comes back."""

    @staticmethod
    def forward(
        ctx: Context, anchor: Tensor, module: "BagModule", call: tuple[Bags, Tensor, int | None]
    ) -> Tensor:
        bags, output, ctx.pull = call  # in a tuple, so that autograd takes the output for new
        ctx.module = module
        ctx.save_for_backward(*bags)
        return output

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        trainer = ctx.module._current_trainer()
        if trainer is not None:
            # Copies, because the caller may fill its buffers with the next batch before the step.
            ids, offsets, weights = ctx.saved_tensors
            bags = Bags(ids.clone(), offsets.clone(), None if weights is None else weights.clone())
            grad = grad.detach().clone(memory_format=torch.contiguous_format)
            trainer.kept.append(Gradient(bags, grad, ctx.pull))
        return None, None, None


class DifferentiateWeights(torch.autograd.Function):
    """Makes an output depend on `per_sample_weights`.

    It is apart from `KeepGradient`, so that asking only for their gradient keeps nothing.
    """

    @staticmethod
    def forward(
        ctx: Context, output: Tensor, weights: Tensor, offsets: Tensor, rows: Rows
    ) -> Tensor:
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(rows.table, rows.ids, offsets)
        ctx.padding_id = rows.padding_id
        ctx.mark_dirty(output)
        return output

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        grad_weights = None
        if ctx.needs_input_grad[1]:
            grad_weights = ops._bag_weights_backward(*ctx.saved_tensors, ctx.padding_id, grad)
        return grad, grad_weights, None, None


class BagModule(nn.Module, ABC):
    """A table that pools bags of its rows, and that an optimiser of `rankops_torch.optim` steps."""

    def __init__(self, embedding_dim: int, mode: str, include_last_offset: bool) -> None:
        super().__init__()
        require_choice("mode", mode, "sum", "mean")
        self.embedding_dim = embedding_dim
        self.mode = mode
        self.include_last_offset = include_last_offset
        # Stands for the table in autograd, and in an optimiser's param_groups.
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._trainer: weakref.ref[Trainer] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None}

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        """Freezes the table, or lets it train again."""
        self._anchor.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    @abstractmethod
    def _new_trainer(self, optimizer: str) -> Trainer: ...

    def _current_trainer(self) -> Trainer | None:
        return None if self._trainer is None else self._trainer()

    def _bags(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, dtype: torch.dtype
    ) -> Bags:
        """Brings the forms of call that torch.nn.EmbeddingBag takes into one."""
        if input.ndim not in (1, 2):
            raise ValueError(f"input must have one or two axes (got {list(input.shape)})")
        if (offsets is None) != (input.ndim == 2):
            raise ValueError("an input of one axis needs offsets, and one of two axes takes none")
        if weights is not None:
            weights = self._checked_weights(weights, input, dtype)
        if input.is_nested:
            jagged: Any = input
            if jagged.lengths() is not None:
                raise ValueError("a nested input must be contiguous")
            weights = None if weights is None else weights.values()
            return Bags(jagged.values(), jagged.offsets(), weights)
        if offsets is None:
            offsets = torch.arange(len(input) + 1, device=input.device) * input.shape[1]
            return Bags(input.flatten(), offsets, None if weights is None else weights.flatten())
        if offsets.ndim != 1:
            raise ValueError(f"offsets must have one axis (got {list(offsets.shape)})")
        if not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full([1], len(input))])
        return Bags(input, offsets, weights)

    def _checked_weights(self, weights: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        if self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights need mode='sum' (got {self.mode!r})")
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights must have the shape of input, {list(input.shape)} "
                f"(got {list(weights.shape)})"
            )
        if weights.dtype != dtype and not torch.is_autocast_enabled(weights.device.type):
            raise RuntimeError(f"per_sample_weights must be {dtype} (got {weights.dtype})")
        return weights.to(dtype)

    def _pool(self, bags: Bags, rows: Rows, pull: int | None = None) -> Tensor:
        """Pools the rows, and ties the result to autograd."""
        values = bags.detached()
        output = ops._pool_bags(
            rows.table, rows.ids, bags.offsets, values.weights, self.mode, rows.padding_id
        )
        if torch.is_grad_enabled() and self._anchor.requires_grad:
            output = KeepGradient.apply(self._anchor, self, (values, output, pull))
        if bags.weights is not None:
            output = DifferentiateWeights.apply(output, bags.weights, bags.offsets, rows)
        return output
