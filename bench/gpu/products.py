"""batch_fc and rank_attention: the CPU benchmark's shapes, with batches 16 times larger."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from library import Rankops
from race import Call, Peer, Race, segments, size_of, writing

Groups = list[tuple[Tensor, Tensor]]

FC_SHAPES = [(300, 8192, 9, 16), (26, 32768, 64, 64), (8, 16384, 256, 256), (64, 256, 32, 32)]
# Only swept: they lie between the others, where cuBLAS takes over.
FC_THRESHOLD_SHAPES = [(16, 16384, 128, 128), (64, 8192, 16, 16)]
ATTENTION_SHAPES = [
    (65536, 128, 64, 3),
    (32768, 512, 256, 3),
    (65536, 32, 32, 10),
    (512, 128, 64, 3),
]


def baddbmm(x: Tensor, w: Tensor, b: Tensor) -> Call:
    y, bias = x.new_empty(*x.shape[:2], w.shape[2]), b[:, None]
    return lambda: [torch.baddbmm(bias, x, w, out=y)]


def bmm_and_sum(x: Tensor, w: Tensor, dy: Tensor) -> Call:
    dx, dw, db = torch.empty_like(x), torch.empty_like(w), w.new_empty(len(w), w.shape[2])
    return lambda: [
        torch.bmm(dy, w.mT, out=dx),
        torch.bmm(x.mT, dy, out=dw),
        torch.sum(dy, 1, out=db),
    ]


def batch_fc(rankops: Rankops, tiny: bool, sweeps: bool) -> Iterator[Race]:
    for s, n, i, o in FC_SHAPES + (FC_THRESHOLD_SHAPES if sweeps else []):
        s, n, i, o = (2, 5, min(i, 20), min(o, 20)) if tiny else (s, n, i, o)
        x, w, b, dy = (
            torch.randn(size, dtype=rankops.dtype)
            for size in [(s, n, i), (s, i, o), (s, o), (s, n, o)]
        )
        for op, inputs, outputs, peer in [
            ("batch_fc_forward", [x, w, b], [dy], Peer("baddbmm", baddbmm)),
            ("batch_fc_backward", [x, w, dy], [x, w, b], Peer("bmm and sum", bmm_and_sum)),
        ]:
            ours = writing(rankops, op, *outputs)
            yield Race(op, (s, n, i, o), inputs, ours, [peer], size_of(*inputs, *outputs))


def rank_offset(rows: int, max_rank: int) -> Tensor:
    starts = segments(rows, max_rank)
    page = torch.searchsorted(starts, torch.arange(rows), right=True) - 1
    slot = torch.arange(max_rank)
    peer = starts[page, None] + slot
    counts = peer < starts[page + 1, None]
    slots = torch.stack([torch.where(counts, slot + 1, -1), torch.where(counts, peer, -1)], 2)
    return torch.cat([(torch.arange(rows) - starts[page] + 1)[:, None], slots.flatten(1)], 1)


def pairs_by_block(offset: Tensor) -> Groups:
    """Each block's rows and their peers. This waits for the host."""
    max_rank = offset.shape[1] // 2
    row, slot = (offset[:, 1::2] > 0).nonzero(as_tuple=True)
    block = (offset[row, 0] - 1) * max_rank + offset[row, 2 * slot + 1] - 1
    order = block.argsort(stable=True)
    sizes = block.bincount(minlength=max_rank**2).tolist()
    peer = offset[row, 2 * slot + 2]
    return list(zip(row[order].split(sizes), peer[order].split(sizes), strict=True))


def grouped_forward(beforehand: bool, x: Tensor, offset: Tensor, param: Tensor) -> Call:
    blocks, y = param.view(-1, x.shape[1], param.shape[1]), x.new_empty(len(x), param.shape[1])
    groups = pairs_by_block(offset)

    def run() -> Sequence[Tensor]:
        y.zero_()
        for block, (rows, peers) in enumerate(groups if beforehand else pairs_by_block(offset)):
            y.index_add_(0, rows, x.index_select(0, peers) @ blocks[block])
        return [y]

    return run


def grouped_backward(
    beforehand: bool, x: Tensor, offset: Tensor, param: Tensor, dy: Tensor
) -> Call:
    blocks = param.view(-1, x.shape[1], param.shape[1])
    dx, dblocks, groups = torch.empty_like(x), torch.empty_like(blocks), pairs_by_block(offset)

    def run() -> Sequence[Tensor]:
        dx.zero_()
        for block, (rows, peers) in enumerate(groups if beforehand else pairs_by_block(offset)):
            upstream = dy.index_select(0, rows)
            torch.mm(x.index_select(0, peers).T, upstream, out=dblocks[block])
            dx.index_add_(0, peers, upstream @ blocks[block].T)
        return [dx, dblocks.view_as(param)]

    return run


def grouped_peers(grouped: Callable[..., Call]) -> list[Peer]:
    return [
        Peer("grouped beforehand, as a graph", partial(grouped, True), as_graph=True),
        Peer("grouped in each call", partial(grouped, False)),
    ]


def rank_attention(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    for n, d, o, r in ATTENTION_SHAPES:
        n, d, o, r = (12, d // 32, o // 16, min(r, 4)) if tiny else (n, d, o, r)
        x, param, dy = (
            torch.randn(size, dtype=rankops.dtype) for size in [(n, d), (r * r * d, o), (n, o)]
        )
        offset = rank_offset(n, r)
        for op, inputs, outputs, peers in [
            ("rank_attention_forward", [x, offset, param], [dy], grouped_peers(grouped_forward)),
            (
                "rank_attention_backward",
                [x, offset, param, dy],
                [x, param],
                grouped_peers(grouped_backward),
            ),
        ]:
            ours = writing(rankops, op, *outputs)
            yield Race(op, (n, d, o, r), inputs, ours, peers, size_of(*inputs, *outputs))
