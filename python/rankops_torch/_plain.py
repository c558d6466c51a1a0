"""PyTorch's two modules, on our kernels."""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from ._library import DEVICES, ops
from ._pooling import (
    MEAN,
    READS_PADDING,
    SPARSE,
    Bags,
    Lookup,
    bags_of,
    pool,
    require_choice,
    single_ids,
)

Rounding: TypeAlias = Literal["stochastic", "nearest"]
Device: TypeAlias = torch.device | str | None


def new_table(shape: list[int], device: Device, dtype: torch.dtype | None) -> Tensor:
    table = torch.empty(shape, device=device, dtype=dtype)
    if type(table) is Tensor and table.is_cpu:
        ops._prefer_huge_pages(table)
    return table


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_traced() -> bool:
    """Whether PyTorch is recording or transforming the calls, and so has to know each of them."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_capturing()
    )


class PlainTable(nn.Module):
    """What the two modules add to PyTorch's."""

    weight: Tensor
    max_norm: float | None
    scale_grad_by_freq: bool
    sparse: bool
    padding_idx: int | None
    rounding: Rounding
    mode = "sum"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_rounding(self.rounding)  # a copied parameter has lost it

    def _set_rounding(self, rounding: Rounding) -> None:
        require_choice("rounding", rounding, "stochastic", "nearest")
        self.rounding = rounding
        for parameter in self.parameters():
            vars(parameter)["rounding"] = rounding  # for an optimiser, which sees no module

    def _weight_for_kernels(self, input: Tensor) -> Tensor | None:
        """None if only PyTorch's own `forward` can serve this call."""
        weight = self._parameters.get("weight")
        if (
            type(weight) is not nn.Parameter
            or type(input) is not Tensor
            or self.max_norm is not None
            or self.scale_grad_by_freq
            or self.mode == "max"
            or not (weight.is_cpu or weight.device.type in DEVICES)
            or not weight.is_floating_point()
        ):
            return None
        weight.__dict__["rounding"] = self.rounding  # the parameter may have been replaced
        return weight


class Embedding(PlainTable, nn.Embedding):
    """torch.nn.Embedding, with faster passes and with `sparse=True` by default.

    `rounding` is that of a step of `rankops_torch.optim` on 16-bit weights, where "nearest" loses
    steps that are small.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        rounding: Rounding = "stochastic",
    ) -> None:
        shape = [num_embeddings, embedding_dim]
        table = new_table(shape, device, dtype) if _weight is None else _weight
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, *settings, table, _freeze)
        self._set_rounding(rounding)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
    ) -> "Embedding":
        """Makes a module whose `weight` is `embeddings` itself, and which is frozen by default."""
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return super().from_pretrained(embeddings, freeze, *settings)

    def forward(self, input: Tensor) -> Tensor:
        """Returns [*input.shape, embedding_dim]. An id outside the table is an error."""
        weight = None if is_traced() else self._weight_for_kernels(input)
        if weight is None:
            return nn.Embedding.forward(self, input)
        flags = READS_PADDING | SPARSE * self.sparse
        rows = pool([(weight, single_ids(input), 1, flags, self.padding_idx)])
        return rows if input.ndim == 1 else rows.view(*input.shape, rows.shape[1])


class EmbeddingBag(PlainTable, nn.EmbeddingBag):
    """torch.nn.EmbeddingBag, with faster passes and with `sparse=True` by default.

    `rounding` is as for `Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        rounding: Rounding = "stochastic",
    ) -> None:
        require_choice("mode", mode, "sum", "mean", "max")
        shape = [num_embeddings, embedding_dim]
        table = new_table(shape, device, dtype) if _weight is None else _weight
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        nn.EmbeddingBag.__init__(
            self, num_embeddings, embedding_dim, *settings, table, include_last_offset, padding_idx
        )
        self._set_rounding(rounding)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> "EmbeddingBag":
        """Makes a module whose `weight` is `embeddings` itself, and which is frozen by default."""
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        made: Any = super().from_pretrained(
            embeddings, freeze, *settings, include_last_offset, padding_idx
        )
        return made

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns [bags, embedding_dim]. An id outside the table or a bad offset is an error."""
        weight = None if is_traced() else self._weight_for_kernels(input)
        if weight is None:
            return nn.EmbeddingBag.forward(self, input, offsets, per_sample_weights)
        return pool([self._lookup(weight, bags_of(self, input, offsets, per_sample_weights), 1)])

    def _lookup(self, weight: Tensor, bags: Bags, features: int) -> Lookup:
        flags = MEAN * (self.mode == "mean") | SPARSE * self.sparse
        return weight, bags, features, flags, self.padding_idx
