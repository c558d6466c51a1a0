"""Compares our optimisers with PyTorch's, and races the fused training step against its peers."""

import argparse
import ctypes
import json
import re
import statistics
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle, product

import torch

LEARNING_RATE = 0.01
BATCHES = 8  # each step takes the next, so that few rows are still in cache
ROUNDS = 7

Step = Callable[[torch.Tensor], object]
MakeOptimizer = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Size:
    vocab_size: int
    width: int
    ids: int
    spread: str

    def __str__(self) -> str:
        return f"({self.vocab_size}, {self.width}, {self.ids}) {self.spread}"


class Problem:
    """A table, batches of ids in bags of 1 to 40, and the gradient of the bags."""

    def __init__(self, size: Size) -> None:
        torch.manual_seed(1)
        ranks = torch.arange(1, size.vocab_size + 1, dtype=torch.double)
        popularity = ranks ** (-1.05 if size.spread == "Zipf" else 0)
        draws = torch.multinomial(popularity, BATCHES * size.ids, replacement=True)
        self.batches = torch.randperm(size.vocab_size)[draws].view(BATCHES, size.ids)
        ends = torch.randint(1, 41, (size.ids,)).cumsum(0)
        self.offsets = torch.cat(
            [torch.tensor([0]), ends[ends < size.ids], torch.tensor([size.ids])]
        )
        # Far from zero, where it would matter that SparseAdam places epsilon elsewhere.
        self.grad_output = torch.rand(len(self.offsets) - 1, size.width) + 0.5
        self.table = torch.rand(size.vocab_size, size.width)


def our_step(
    library: ctypes.CDLL, problem: Problem, optimizer: str, weight_decay: float = 0
) -> tuple[Step, torch.Tensor]:
    """Returns the step, and the copy of the table that it trains."""
    table = problem.table.clone()
    rows, width = table.shape
    state = torch.zeros(rows, {"RowwiseAdagrad": 1, "Adam": 2 * width}.get(optimizer, width))
    output = torch.empty_like(problem.grad_output)
    steps = count(1)

    def step(ids: torch.Tensor) -> None:
        numbers = (torch.get_num_threads(), next(steps), rows, width, len(ids), len(output))
        tensors = (table, state, ids, problem.offsets, output, problem.grad_output)
        library.bag_step(
            optimizer.encode(),
            *map(ctypes.c_double, (LEARNING_RATE, weight_decay)),
            *map(ctypes.c_int64, numbers),
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
        )

    return step, table


def pytorch_step(
    problem: Problem, make_optimizer: MakeOptimizer, sparse: bool
) -> tuple[Step, torch.Tensor]:
    bags = torch.nn.EmbeddingBag.from_pretrained(
        problem.table.clone(), freeze=False, mode="sum", sparse=sparse, include_last_offset=True
    )
    optimizer = make_optimizer(bags.parameters(), lr=LEARNING_RATE)

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        bags(ids, problem.offsets).backward(problem.grad_output)
        optimizer.step()

    return step, bags.weight.detach()


def fbgemm_step(problem: Problem) -> tuple[Step, torch.Tensor]:
    """Row-wise Adagrad, the one optimiser for which FBGEMM generates CPU code."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*problem.table.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=1e-8,
    )
    table = bags.split_embedding_weights()[0].copy_(problem.table)
    return lambda ids: bags(ids, problem.offsets).backward(problem.grad_output), table


def compare(batches: torch.Tensor, *contenders: tuple[Step, torch.Tensor]) -> None:
    for ids, (step, _) in product(batches, contenders):
        step(ids)
    torch.testing.assert_close(*(table for _, table in contenders))


def compare_with_pytorch(library: ctypes.CDLL) -> None:
    """Dense optimisers step every row, so every batch touches every row."""
    problem = Problem(Size(50, 21, 3000, "uniform"))
    peers: list[tuple[str, MakeOptimizer, float]] = [
        ("Sgd", torch.optim.SGD, 0.1),
        ("Adagrad", torch.optim.Adagrad, 0),
        ("Adam", torch.optim.AdamW, 0.1),
    ]
    for ours, theirs, decay in peers:
        compare(
            problem.batches,
            our_step(library, problem, ours, decay),
            pytorch_step(problem, partial(theirs, weight_decay=decay), sparse=False),
        )
        print(f"{ours} agrees with PyTorch after {BATCHES} steps")


def race(all_ids: torch.Tensor, ours: Step, theirs: Step, steps: int = 1) -> tuple[float, float]:
    """Our median time in µs, and the median of theirs over ours. A turn times its second half."""
    batches = cycle(all_ids.unbind())

    def turn(step: Step) -> float:
        return timeit.repeat(lambda: step(next(batches)), number=steps, repeat=2)[-1] / steps

    rounds = [(turn(ours), turn(theirs)) for _ in range(ROUNDS)]
    return (
        1e6 * statistics.median(mine for mine, _ in rounds),
        statistics.median(other / mine for mine, other in rounds),
    )


def races(library: ctypes.CDLL, wanted: str) -> Iterator[dict[str, object]]:
    wide = [
        Size(4_000_000, 16, 200_000, "Zipf"),
        Size(2_000_000, 64, 100_000, "Zipf"),
        Size(1_000_000, 128, 100_000, "uniform"),
    ]
    # FBGEMM takes only widths that are a multiple of 4, so 12 stands in for 9.
    peers: list[tuple[str, str, Callable[[Problem], tuple[Step, torch.Tensor]], int]] = [
        ("RowwiseAdagrad", "FBGEMM", fbgemm_step, 12),
        (
            "Adam",
            "SparseAdam",
            partial(pytorch_step, make_optimizer=torch.optim.SparseAdam, sparse=True),
            9,
        ),
    ]
    for optimizer, peer, make_peer, narrow in peers:
        for size in [*wide, Size(1_000_000, narrow, 200_000, "Zipf")]:
            name = f"main/update {optimizer}/{size}"
            if not re.search(wanted, name) or (peer == "FBGEMM" and not find_spec("fbgemm_gpu")):
                continue
            problem = Problem(size)
            ours, theirs = our_step(library, problem, optimizer), make_peer(problem)
            compare(problem.batches[:2], ours, theirs)
            for threads in (1, 2):
                torch.set_num_threads(threads)
                time, ratio = race(problem.batches, ours[0], theirs[0])
                yield {"name": f"{name}/threads:{threads}", "real_time": time, peer: ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=ctypes.CDLL)
    parser.add_argument("results", help="the JSON file to write, if any race matches")
    parser.add_argument("--filter", default=".", help="a regular expression for the races' names")
    args = parser.parse_args()
    if rows := list(races(args.library, args.filter)):
        compare_with_pytorch(args.library)
        with open(args.results, "w", encoding="utf-8") as file:
            json.dump({"benchmarks": rows}, file, indent=1)


if __name__ == "__main__":
    main()
