"""Three rankers, from pooled embeddings to scores. library.cpp has the same three in C++.

`forward` is plain PyTorch, from which the peers get each model. `with_rankops` computes the same
from the same parameters, with our operators in the place of PyTorch's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ops = torch.ops.rankops


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, has_bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs) / 10) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight if self.bias is None else torch.addmm(self.bias, x, self.weight)

    def with_rankops(self, x: Tensor, activation: str = "none") -> Tensor:
        """`x` is [1, N, I]."""
        bias = None if self.bias is None else self.bias[None]
        return ops.batch_fc(x, self.weight[None], bias, activation)


class DensePerToken(nn.Module):
    """A layer with weights of its own for each token of [T, N, I]."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(tokens, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(tokens, outputs) / 10)

    def forward(self, x: Tensor, token: int | None = None) -> Tensor:
        if token is None:
            return torch.baddbmm(self.bias[:, None], x, self.weight)
        return torch.addmm(self.bias[token], x, self.weight[token])

    def with_rankops(self, x: Tensor, activation: str = "none") -> Tensor:
        return ops.batch_fc(x, self.weight, self.bias, activation)


class Norm(nn.LayerNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        nn.init.normal_(self.weight, 1, 0.1)
        nn.init.normal_(self.bias, 0, 0.1)

    def with_rankops(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.layer_norm(x, residual, self.weight, self.bias)


class CrossLayer(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = Dense(width, rank, has_bias=False), Dense(rank, width)


class Cross(nn.Module):
    """DCNv2: three cross layers x' = x0 * (W V x + b) + x, and a tower with ReLUs."""

    def __init__(self, width: int, rank: int, first: int, second: int) -> None:
        super().__init__()
        self.layers = [CrossLayer(width, rank) for _ in range(3)]
        self.tower = [Dense(*each) for each in pairwise((width, first, second, 1))]
        self.parts = nn.ModuleList([*self.layers, *self.tower])

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self.layers:
            x = x0 * layer.up(layer.down(x)) + x
        for dense in self.tower[:-1]:
            x = dense(x).relu()
        return self.tower[-1](x).flatten()

    def with_rankops(self, x0: Tensor) -> Tensor:
        x = x0 = x0[None]
        for layer in self.layers:
            x = ops.activation(layer.up.with_rankops(layer.down.with_rankops(x)), x0, x)
        for dense in self.tower[:-1]:
            x = dense.with_rankops(x, "relu")
        return self.tower[-1].with_rankops(x).flatten()


class MixerBlock(nn.Module):
    def __init__(self, tokens: int, width: int, hidden: int) -> None:
        super().__init__()
        self.mixed = Norm(width)
        self.up = DensePerToken(tokens, width, hidden)
        self.down = DensePerToken(tokens, hidden, width)
        self.last = Norm(width)

    def forward(self, x: Tensor, token_by_token: bool) -> Tensor:
        tokens, rows, width = x.shape
        x = self.mixed(x + x.reshape(tokens, rows, tokens, -1).transpose(0, 2).reshape(x.shape))
        if token_by_token:
            y = torch.stack([self.down(F.gelu(self.up(v, t)), t) for t, v in enumerate(x.unbind())])
        else:
            y = self.down(F.gelu(self.up(x)))
        return self.last(x + y)

    def with_rankops(self, x: Tensor) -> Tensor:
        pieces = x.unflatten(2, (len(x), -1))
        weight, bias = (each.view(len(x), -1) for each in (self.mixed.weight, self.mixed.bias))
        x = ops.layer_norm(pieces, pieces.transpose(0, 2), weight, bias, 2).flatten(2)
        return self.last.with_rankops(self.down.with_rankops(self.up.with_rankops(x, "gelu")), x)


class Mixer(nn.Module):
    """RankMixer on [T, N, D]: two blocks, and one output for each token."""

    token_by_token = False  # or with one batched product for all tokens

    def __init__(self, tokens: int, width: int, hidden: int) -> None:
        super().__init__()
        self.blocks = [MixerBlock(tokens, width, hidden) for _ in range(2)]
        self.head = DensePerToken(tokens, width, 1)
        self.parts = nn.ModuleList(self.blocks)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, self.token_by_token)
        return self.head(x).flatten()

    def with_rankops(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block.with_rankops(x)
        return self.head.with_rankops(x).flatten()


HEADS = 2
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on rows of [heads * head width]


def by_head(rows: Tensor) -> Tensor:
    return rows.reshape(1, rows.shape[0], HEADS, -1).transpose(1, 2)


def by_row(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).reshape(heads.shape[2], -1)


@dataclass
class History:
    """One sequence: a causal history, and then candidates that see it and themselves."""

    length: int
    candidates: int

    def __post_init__(self) -> None:
        at = torch.arange(self.length + self.candidates)
        sees = (at[:, None] == at) | ((at[:, None] > at) & (at < self.length))
        self.mask = torch.where(sees, 0.0, -1e9)

    def under_one_mask(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = self.mask[-query.shape[0] :].to(query.dtype)
        return by_row(F.scaled_dot_product_attention(*map(by_head, (query, key, value)), mask))

    def in_two_parts(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """It computes no pair of two candidates."""
        q, k, v = map(by_head, (query, key, value))
        (k, own_k), (v, own_v) = (t.split([self.length, self.candidates], 2) for t in (k, v))
        own_q = q[:, :, -self.candidates :] * k.shape[3] ** -0.5
        scores = own_q @ k.transpose(2, 3), (own_q * own_k).sum(3, keepdim=True)
        weights = torch.cat(scores, 3).softmax(3)
        output = weights[..., :-1] @ v + weights[..., -1:] * own_v
        if query.shape[0] > self.candidates:
            past = F.scaled_dot_product_attention(q[:, :, : self.length], k, v, is_causal=True)
            output = torch.cat([past, output], 2)
        return by_row(output)

    def in_two_calls(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """For training, in which the fused kernel keeps no weights and skips hidden blocks."""
        past, own = query.split([self.length, self.candidates])
        heads = (by_head(rows[: self.length]) for rows in (past, key, value))
        output = by_row(F.scaled_dot_product_attention(*heads, is_causal=True))
        return torch.cat([output, self.under_one_mask(own, key, value)])


class Histories:
    """A batch of sequences, whose tokens follow each other without padding."""

    def __init__(self, lengths: list[int], candidates: int) -> None:
        self.each = [History(length, candidates) for length in lengths]
        self.sizes = [length + candidates for length in lengths]
        self.offsets = torch.tensor([0, *self.sizes]).cumsum(0)
        self.candidates = torch.full((len(lengths),), candidates)
        self.candidate_rows = (self.offsets[1:, None] + torch.arange(-candidates, 0)).flatten()

    @torch.compiler.disable  # the compiler would call the same kernels, after minutes of tracing
    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A call for each sequence, which at these lengths beats any padded buckets."""
        parts = zip(self.each, *(t.split(self.sizes) for t in (query, key, value)), strict=True)
        return torch.cat([history.in_two_calls(*own) for history, *own in parts])


class SequenceBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first = Norm(width)
        self.query, self.key_value = Dense(width, width), Dense(width, 2 * width)
        self.attended = Dense(width, width)
        self.second = Norm(width)
        self.up, self.down = Dense(width, hidden), Dense(hidden, width)

    def forward(self, x: Tensor, attend: Attend, first_query: int = 0) -> Tensor:
        y = self.first(x)
        y = attend(self.query(y[first_query:]), *self.key_value(y).chunk(2, 1))
        x = x[first_query:] + self.attended(y)
        return x + self.down(F.gelu(self.up(self.second(x))))

    def with_rankops(self, x: Tensor, batch: Histories) -> Tensor:
        y = self.first.with_rankops(x)
        query = self.query.with_rankops(y).view(x.shape[1], HEADS, -1)
        key, value = self.key_value.with_rankops(y).view(x.shape[1], 2, HEADS, -1).unbind(1)
        y = ops.sequence_attention(query, key, value, batch.offsets, None, batch.candidates, True)
        x = x + self.attended.with_rankops(y.view(x.shape))
        return x + self.down.with_rankops(self.up.with_rankops(self.second.with_rankops(x), "gelu"))


class Sequence(nn.Module):
    """Two pre-norm blocks of causal attention on [tokens, D], and a score for each candidate."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.blocks = [SequenceBlock(width, hidden) for _ in range(2)]
        self.head = Dense(width, 1)
        self.parts = nn.ModuleList(self.blocks)

    def forward(self, x: Tensor, batch: Histories) -> Tensor:
        for block in self.blocks:
            x = block(x, batch.attend)
        return self.head(x.index_select(0, batch.candidate_rows)).flatten()

    def with_rankops(self, x: Tensor, batch: Histories) -> Tensor:
        x = x[None]
        for block in self.blocks:
            x = block.with_rankops(x, batch)
        return self.head.with_rankops(x.index_select(1, batch.candidate_rows)).flatten()


class SequenceRequest(nn.Module):
    """One sequence, whose last block computes only for the candidates."""

    def __init__(self, model: Sequence, history: History, attend: Attend) -> None:
        super().__init__()
        self.model, self.history, self.attend = model, history, attend

    def forward(self, x: Tensor) -> Tensor:
        first, last = self.model.blocks
        x = last(first(x, self.attend), self.attend, self.history.length)
        return self.model.head(x).flatten()
