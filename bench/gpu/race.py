"""What a workload describes: our call and its peers, on the same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from library import Rankops

Call = Callable[[], Sequence[Tensor]]

# Takes the inputs, and prepares a call that returns its results. One that works in place has its
# own copies.
Prepare = Callable[..., Call]


@dataclass
class Peer:
    name: str
    prepare: Prepare
    same_results: bool = True  # false for one that only does a part of the work
    as_graph: bool = False  # then ours is replayed as a graph too


@dataclass
class Race:
    op: str
    shape: tuple[int, ...]
    inputs: Sequence[Tensor]
    ours: Prepare
    peers: Sequence[Peer]  # the first, run in double, gives the right results
    least_bytes: int  # that any method must read and write
    refresh: Callable[[], object] = lambda: None  # gives the next call fresh ids
    published_us: float | None = None  # what NVIDIA's recsys-examples report for FBGEMM on an H100


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def returning(call: Callable[[], object], results: Sequence[Tensor]) -> Call:
    def run() -> Sequence[Tensor]:
        call()
        return results

    return run


def writing(rankops: Rankops, op: str, *like: Tensor) -> Prepare:
    """Our operator, whose outputs have the shapes of `like`."""

    def prepare(*inputs: Tensor) -> Call:
        results = [torch.empty_like(tensor) for tensor in like]
        return returning(rankops.bind(op, *inputs, *results), results)

    return prepare


def segments(total: int, longest: int) -> Tensor:
    """Offsets that cut [0, total) into runs of 1 to `longest`."""
    ends = torch.randint(1, longest + 1, (total,)).cumsum(0)
    return torch.cat([ends.new_zeros(1), ends[ends < total], ends.new_full((1,), total)])
