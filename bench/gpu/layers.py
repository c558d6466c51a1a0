"""Norms and gated activations: the CPU benchmark's shapes, with batches 16 times larger."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from library import Rankops
from race import Call, Peer, Prepare, Race, size_of, writing

SHAPES = [(51200, 64), (3200, 832), (1_600_000, 128), (65536, 250), (4096, 4096)]


def their_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Call:
    return lambda: [F.layer_norm(x + residual, weight.shape, weight, bias)]


def their_norm_backward(x: Tensor, residual: Tensor, weight: Tensor, dy: Tensor) -> Call:
    """It starts from the sum and the statistics that autograd would have kept."""
    kept, aten = x + residual, torch.ops.aten
    _, mean, scale = aten.native_layer_norm(kept, weight.shape, weight, weight, 1e-5)
    arguments = (dy, kept, weight.shape, mean, scale, weight, weight, [True] * 3)
    return lambda: aten.native_layer_norm_backward(*arguments)


def their_gate(x: Tensor, gate: Tensor) -> Call:
    return lambda: [F.silu(x) * gate]


def their_gate_backward(x: Tensor, gate: Tensor, dy: Tensor) -> Call:
    kept = F.silu(x)

    def run() -> Sequence[Tensor]:
        return [torch.ops.aten.silu_backward(dy * gate, x), dy * kept]

    return run


def layers(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    for rows, width in SHAPES:
        shape = (5, min(width, 16)) if tiny else (rows, width)
        x, other, dy = (torch.randn(shape, dtype=rankops.dtype) for _ in range(3))
        weight, bias = (torch.randn(shape[1], dtype=rankops.dtype) for _ in range(2))
        races: list[tuple[str, list[Tensor], list[Tensor], Prepare]] = [
            ("layer_norm_forward", [x, other, weight, bias], [x], their_norm),
            ("layer_norm_backward", [x, other, weight, dy], [x, weight, bias], their_norm_backward),
            ("activation_forward", [x, other], [x], their_gate),
            ("activation_backward", [x, other, dy], [x, x], their_gate_backward),
        ]
        for op, inputs, outputs, peer in races:
            ours = writing(rankops, op, *outputs)
            yield Race(op, shape, inputs, ours, [Peer("eager", peer)], size_of(*inputs, *outputs))
