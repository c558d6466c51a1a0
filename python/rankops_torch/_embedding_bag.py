"""A table whose rows are numbered, and its step."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._bags import BagModule, Rows, Trainer, joined, ops, require_choice, sum_type


def new_table(
    shape: list[int], device: torch.device | str | None, dtype: torch.dtype | None
) -> Tensor:
    table = torch.empty(shape, device=device, dtype=dtype)
    if table.is_cpu:
        ops._prefer_huge_pages(table)
    return table


class EmbeddingBag(BagModule):
    """torch.nn.EmbeddingBag, for an optimiser of `rankops_torch.optim` to train.

    It has that class's arguments, call and `state_dict`. `weight` is a buffer, so it is not among
    `parameters()` and never has a `grad`. `mode` is "sum" or "mean", `sparse` makes no difference,
    and `max_norm` and `scale_grad_by_freq` raise an error. `rounding` is that of a step on 16-bit
    weights, where "nearest" loses steps that are small.
    """

    weight: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rounding: Literal["stochastic", "nearest"] = "stochastic",
    ) -> None:
        super().__init__(embedding_dim, mode, include_last_offset)
        if max_norm is not None or scale_grad_by_freq:
            raise NotImplementedError("max_norm and scale_grad_by_freq are not supported")
        require_choice("rounding", rounding, "stochastic", "nearest")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is outside the {num_embeddings} rows")
        self.num_embeddings = num_embeddings
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.rounding = rounding
        shape = [num_embeddings, embedding_dim]
        if _weight is None:
            self.register_buffer("weight", new_table(shape, device, dtype))
            self.reset_parameters()
        elif list(_weight.shape) == shape:
            self.register_buffer("weight", _weight.detach())
        else:
            raise ValueError(f"_weight must have shape {shape} (got {list(_weight.shape)})")

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> "EmbeddingBag":
        """Makes a module whose `weight` is `embeddings` itself, and which is frozen by default."""
        if embeddings.ndim != 2:
            raise ValueError(f"embeddings must have two axes (got {list(embeddings.shape)})")
        rows, width = embeddings.shape
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        module = cls(rows, width, *settings, embeddings, include_last_offset, padding_idx)
        return module.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Draws the rows from N(0, 1), and sets the padding row to zero."""
        nn.init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    @torch.compiler.disable
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns [bags, embedding_dim]. An id outside the table or a bad offset is an error."""
        bags = self._bags(input, offsets, per_sample_weights, self.weight.dtype)
        return self._pool(bags, Rows(self.weight.detach(), bags.ids, self.padding_idx))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode!r}{padding}"

    def _new_trainer(self, optimizer: str) -> Trainer:
        return PlainTrainer(self, optimizer)


class PlainTrainer(Trainer):
    module: EmbeddingBag

    def __init__(self, module: EmbeddingBag, optimizer: str) -> None:
        super().__init__(module, optimizer)
        self.steps = 0
        self.state = self.new_state().zero_()

    def new_state(self) -> Tensor:
        weight = self.module.weight
        return new_table(self.state_shape(len(weight)), weight.device, sum_type(weight.dtype))

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "step": self.steps, "state": self.state}

    def check(self, saved: dict[str, Any]) -> None:
        self.require_state(saved, len(self.module.weight))

    def load(self, saved: dict[str, Any]) -> None:
        self.state.copy_(saved["state"])
        self.steps = int(saved["step"])

    def gradient(self) -> tuple[object, ...]:
        """All that was kept, as the operators take it."""
        self.kept[:] = [joined(self.kept)]
        bags, grad_output, _ = self.kept[0]
        return *bags, self.module.mode, self.module.padding_idx, grad_output

    def check_gradient(self) -> None:
        """Raises what `step` would raise for the gradient. On CUDA only the step can tell."""
        if self.module.weight.is_cpu:
            ops._check_bag_gradient(self.module.weight.detach(), *self.gradient())

    def step(self, settings: list[float]) -> None:
        weight = self.module.weight.detach()
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot hold a step: it would freeze its number and lr")
        self.state = self.state.to(weight.device, sum_type(weight.dtype))  # after `module.to`
        rule = self.optimizer, settings, self.steps + 1, self.module.rounding
        ops._step_bags(weight, self.state, *self.gradient(), *rule)
        torch.autograd.graph.increment_version(weight)
        self.steps += 1
