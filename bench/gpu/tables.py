"""Lookups, bags, training steps and copies."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from library import Rankops
from race import Call, Peer, Race, returning, segments, size_of, writing

RATE = 0.25  # as in bindings.cu, where Adam's epsilon is 1, so that a step depends on the gradient

# Rows, width, ids, and the exponent of their Zipf distribution.
TABLES = [
    (4_000_000, 16, 3_200_000, 1.05),
    (2_000_000, 64, 1_600_000, 1.05),
    (1_000_000, 128, 1_600_000, 0.0),
    (1_000_000, 9, 3_200_000, 1.05),
]


def fresh_ids(rows: int, count: int, exponent: float) -> tuple[Tensor, Callable[[], object]]:
    """Ids, and a function that replaces them with the next of several draws."""
    shares = (torch.arange(1, rows + 1, dtype=torch.float64) ** -exponent).cumsum(0)
    draws = torch.rand(8, count, dtype=torch.float64) * shares[-1]
    batches = itertools.cycle(torch.randperm(rows)[torch.searchsorted(shares, draws)])
    ids = next(batches).clone()
    return ids, lambda: ids.copy_(next(batches))


def tables(rankops: Rankops, tiny: bool) -> Iterator[tuple[Tensor, Tensor, Callable[[], object]]]:
    for rows, width, count, exponent in TABLES:
        rows, width, count = (20, min(width, 16), 50) if tiny else (rows, width, count)
        yield torch.randn(rows, width, dtype=rankops.dtype), *fresh_ids(rows, count, exponent)


def touched_bytes(table: Tensor, ids: Tensor) -> int:
    return len(ids.unique()) * size_of(table[0])


def index_select(table: Tensor, ids: Tensor) -> Call:
    y = table.new_empty(len(ids), table.shape[1])
    return lambda: [torch.index_select(table, 0, ids, out=y)]


def embedding(table: Tensor, ids: Tensor) -> Call:
    return lambda: [torch.nn.functional.embedding(ids, table)]


def dense_backward(rows: int, ids: Tensor, dy: Tensor) -> Call:
    return lambda: [torch.ops.aten.embedding_dense_backward(dy, ids, rows, -1, False)]


def c_embedding(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    for table, ids, refresh in tables(rankops, tiny):
        shape = (*table.shape, len(ids))
        dy = torch.randn(len(ids), table.shape[1], dtype=rankops.dtype)
        op, least = "c_embedding_forward", size_of(ids, dy) + touched_bytes(table, ids)
        peers = [Peer("index_select", index_select), Peer("embedding", embedding)]
        yield Race(op, shape, [table, ids], writing(rankops, op, dy), peers, least, refresh)
        op, least = "c_embedding_backward", size_of(ids, dy, table)
        peers = [Peer("embedding_dense_backward", partial(dense_backward, len(table)))]
        yield Race(op, shape, [ids, dy], writing(rankops, op, table), peers, least, refresh)


def our_bags(
    rankops: Rankops, features: Tensor | None, table: Tensor, ids: Tensor, offsets: Tensor
) -> Call:
    y = table.new_empty(len(offsets) - 1, table.shape[1])
    return returning(rankops.bind("embedding_bag_forward", table, ids, offsets, features, y), [y])


def their_bags(table: Tensor, ids: Tensor, offsets: Tensor) -> Call:
    pool = torch.nn.functional.embedding_bag
    return lambda: [pool(ids, table, offsets, mode="sum", include_last_offset=True)]


def our_bag_step(
    rankops: Rankops, fused: bool, start: Tensor, ids: Tensor, offsets: Tensor, dy: Tensor
) -> Call:
    table, state = start.clone(), torch.zeros(len(start))
    if fused:
        step = rankops.bind("rowwise_adagrad_step", table, state, ids, offsets, dy, None)
    else:
        rows = ids.new_empty(min(len(ids), len(table)))
        grad_rows = table.new_empty(len(rows), table.shape[1])
        step = rankops.bind("unfused_step", table, state, ids, offsets, dy, rows, grad_rows)
    return returning(step, [table])


def summed_gradient(ids: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    rows, places = ids.unique(return_inverse=True)
    sums = terms.new_zeros(len(rows), terms.shape[1], dtype=terms.dtype)
    return rows, sums.index_add_(0, places, terms)


def their_bag_step(start: Tensor, ids: Tensor, offsets: Tensor, dy: Tensor) -> Call:
    wide = torch.promote_types(start.dtype, torch.float32)
    table, state = start.clone(), torch.zeros(len(start), dtype=wide)
    bags = torch.repeat_interleave(offsets.diff())

    def run() -> Sequence[Tensor]:
        rows, g = summed_gradient(ids, dy.to(wide).index_select(0, bags))
        state.index_add_(0, rows, g.square().mean(1))
        change = g / (state[rows, None].sqrt() + 1e-8)
        return [table.index_add_(0, rows, change.to(table.dtype), alpha=-RATE)]

    return run


def atomics_alone(start: Tensor, ids: Tensor, offsets: Tensor, dy: Tensor) -> Call:
    gradient, bags = torch.zeros_like(start), torch.repeat_interleave(offsets.diff())
    return lambda: [gradient.index_add_(0, ids, dy.index_select(0, bags))]


def embedding_bag(rankops: Rankops, tiny: bool, sweeps: bool) -> Iterator[Race]:
    for table, ids, refresh in tables(rankops, tiny):
        shape, offsets = (*table.shape, len(ids)), segments(len(ids), 40)
        dy = torch.randn(len(offsets) - 1, table.shape[1], dtype=rankops.dtype)
        least, rows = size_of(ids, offsets, dy), touched_bytes(table, ids)
        ours, peers = partial(our_bags, rankops, None), [Peer("embedding_bag", their_bags)]
        inputs = [table, ids, offsets]
        yield Race("embedding_bag_forward", shape, inputs, ours, peers, least + rows, refresh)
        peers = [
            Peer("row-wise Adagrad by unique and index_add_", their_bag_step),
            Peer("the backward pass alone, by atomics", atomics_alone, same_results=False),
        ]
        for op, fused in [("fused step", True), ("unfused step", False)]:
            ours = partial(our_bag_step, rankops, fused)
            yield Race(op, shape, [*inputs, dy], ours, peers, least + 2 * rows, refresh)
    if sweeps:  # all ids in one bag; PyTorch would take seconds
        inputs = [table, ids, offsets[[0, -1]]]
        ours = partial(our_bags, rankops, None)
        yield Race("embedding_bag_forward", (*shape, 1), inputs, ours, [], least, refresh)


def our_quantized_bags(
    rankops: Rankops, width: int, table: Tensor, ids: Tensor, offsets: Tensor
) -> Call:
    y = torch.empty(len(offsets) - 1, width)
    return returning(rankops.bind("quantized_bag_forward", table, ids, offsets, y), [y])


def their_quantized_bags(name: str, table: Tensor, ids: Tensor, offsets: Tensor) -> Call:
    pool = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
    return lambda: [pool(table, ids, offsets, include_last_offset=True)]


def quantized_bag(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    for table, ids, refresh in tables(rankops, tiny):
        width, offsets = table.shape[1], segments(len(ids), 40)
        if width % 8 != 0:  # PyTorch refuses such rows on a GPU
            continue
        for bits, name in [(8, "byte"), (4, "4bit")]:
            with torch.device("cpu"):
                rows = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(table.cpu())
            rows = rows.to(table.device)
            least = size_of(ids, offsets) + touched_bytes(rows, ids) + 4 * width * len(offsets)
            ours = partial(our_quantized_bags, rankops, width)
            peers = [Peer(f"embedding_bag_{name}", partial(their_quantized_bags, name))]
            op, shape = f"quantized_bag_forward, {bits} bits", (*table.shape, len(ids))
            yield Race(op, shape, [rows, ids, offsets], ours, peers, least, refresh)


def our_feature_step(
    rankops: Rankops, op: str, features: Tensor, start: Tensor, ids: Tensor, dy: Tensor
) -> Call:
    """The forward pass, and then the fused update."""
    table, offsets = start.clone(), torch.arange(len(ids) + 1)
    forward = our_bags(rankops, features, table, ids, offsets)
    if op == "forward":
        return forward
    state = torch.zeros(len(table), 2, table.shape[1]) if op == "adam_step" else None
    update = rankops.bind(op, table, state, ids, offsets, dy, features)
    return returning(lambda: (forward(), update()), [table])


def their_feature_step(op: str, features: Tensor, start: Tensor, ids: Tensor, dy: Tensor) -> Call:
    table, firsts = start.clone(), features[:, 0].repeat_interleave(len(ids) // len(features))
    state = table.new_zeros(2, *table.shape) if op == "adam_step" else table

    def run() -> Sequence[Tensor]:
        shifted = ids + firsts
        y = table.index_select(0, shifted)
        if op != "adam_step":
            return [y if op == "forward" else table.index_add_(0, shifted, dy, alpha=-RATE)]
        rows, g = summed_gradient(shifted, dy)
        m = state[0, rows] = 0.9 * state[0, rows] + 0.1 * g
        v = state[1, rows] = 0.999 * state[1, rows] + 0.001 * g * g
        return [table.index_add_(0, rows, (m / 0.1) / ((v / 0.001).sqrt() + 1), alpha=-RATE)]

    return run


def ten_tables(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    rows, width, count = (5, 8, 30) if tiny else (1_000_000, 128, 1_048_570)
    features = torch.tensor([[feature * rows, rows] for feature in range(10)])
    table, dy = torch.randn(10 * rows, width), torch.randn(count, width)
    ids, refresh = fresh_ids(rows, count, 1.05)
    touched = touched_bytes(table, ids + features[:, 0].repeat_interleave(count // 10))
    for op, least, published_us in [
        ("forward", size_of(dy) + touched, 410),
        ("sgd_step", 2 * size_of(dy) + 3 * touched, 960),
        ("adam_step", 2 * size_of(dy) + 7 * touched, 1350),
    ]:
        ours = partial(our_feature_step, rankops, op, features)
        peers = [Peer("index_select and index_add_", partial(their_feature_step, op, features))]
        shape, inputs = (10, rows, width, count), [table, ids, dy]
        yield Race(f"ten tables, {op}", shape, inputs, ours, peers, least, refresh, published_us)


def copy_of(result: Tensor, *_inputs: Tensor) -> Call:
    target = torch.empty_like(result)
    return lambda: [target.copy_(result)]


def against_a_copy(rankops: Rankops, op: str, inputs: list[Tensor], result: Tensor) -> Race:
    peers = [Peer("a copy of the output", partial(copy_of, result))]
    least = size_of(result, *inputs) if op == "unzip_forward" else 2 * size_of(result)
    return Race(op, tuple(result.shape), inputs, writing(rankops, op, result), peers, least)


def copies(rankops: Rankops, tiny: bool, _sweeps: bool) -> Iterator[Race]:
    for width in (8, 64):
        filled = torch.rand(30 if tiny else 16_000_000) < 0.5
        lod = torch.nn.functional.pad(filled.cumsum(0) * width, (1, 0))
        x = torch.randn(int(filled.sum()), width, dtype=rankops.dtype)
        result = x.new_zeros(len(filled), width).index_put_((filled,), x)
        yield against_a_copy(rankops, "unzip_forward", [x, lod], result)
    for rows, width in [(65536, 256), (1_048_576, 8)]:
        x = torch.randn(3 if tiny else rows, 2 * width, dtype=rankops.dtype)
        yield against_a_copy(rankops, "c_split_forward", [x], x[:, :width].contiguous())
