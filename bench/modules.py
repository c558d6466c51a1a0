"""Races a training step of the PyTorch package's modules against its peers, all from Python."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import rankops_torch as ro
import torch

from training_step import LEARNING_RATE, Problem, Size, Step, fbgemm_step, pytorch_step, race

Contender = tuple[Step, Callable[[], torch.Tensor]]  # and a function that gives its whole table
MakeOptimizer = Callable[..., torch.optim.Optimizer]

# Tables, rows, width and batch.
COLLECTIONS = [(26, 100_000, 16, 256), (26, 100_000, 16, 1024), (8, 50_000, 36, 4096)]


def step_of(problem: Problem, bags: torch.nn.Module, make_optimizer: MakeOptimizer) -> Step:
    optimizer = make_optimizer(bags.parameters(), lr=LEARNING_RATE)

    def step(ids: torch.Tensor) -> None:
        bags(ids, problem.offsets).backward(problem.grad_output)
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain(problem: Problem, make_optimizer: MakeOptimizer) -> Contender:
    rows, width = problem.table.shape
    bags = ro.EmbeddingBag(rows, width, mode="sum", include_last_offset=True)
    bags.load_state_dict({"weight": problem.table})
    return step_of(problem, bags, make_optimizer), lambda: bags.weight.detach()


def keyed(problem: Problem, make_optimizer: MakeOptimizer) -> Contender:
    """Every id has a row under a random key. Looking the batches' keys up is not timed."""
    rows, width = problem.table.shape
    keys = torch.randint(2**63 - 1, (rows,))
    batches = {ids.data_ptr(): keys[ids] for ids in problem.batches}
    bags = ro.KeyedEmbeddingBag(width, mode="sum", include_last_offset=True)
    step = step_of(problem, bags, make_optimizer)
    parts = zip(keys.split(100_000), problem.table.split(100_000), strict=True)
    for part in parts:
        bags.assign_rows(*part)

    def table() -> torch.Tensor:
        return torch.cat([bags(part[:, None]).detach() for part in keys.split(100_000)])

    return lambda ids: step(batches[ids.data_ptr()]), table


class Features:
    """Batches with one id in each bag, for many tables of one size."""

    def __init__(self, tables: int, rows: int, width: int, batch: int) -> None:
        torch.manual_seed(1)
        self.names = [f"feature{number}" for number in range(tables)]
        self.tables = torch.rand(tables, rows, width)
        self.batches = torch.randint(rows, (64, tables * batch))
        self.offsets = torch.arange(tables * batch + 1)
        self.grad_output = torch.rand(batch, tables * width) + 0.5


def fbgemm_collection(problem: Features) -> Contender:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*t.shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for t in problem.tables],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=1e-8,
    )
    for weight, table in zip(bags.split_embedding_weights(), problem.tables, strict=True):
        weight.copy_(table)
    return (
        lambda ids: bags(ids, problem.offsets).backward(problem.grad_output),
        lambda: torch.stack(bags.split_embedding_weights()),
    )


def collection(problem: Features, is_keyed: bool) -> Contender:
    """It gets each batch as a dict of 2-D ids, which is made beforehand, as FBGEMM's ids are."""
    _, rows, width = problem.tables.shape
    keys = torch.randint(2**63 - 1, (rows,)) if is_keyed else torch.arange(rows)
    make = (
        partial(ro.KeyedEmbeddingBag, width) if is_keyed else partial(ro.EmbeddingBag, rows, width)
    )
    tables: dict[str, Any] = {name: make(mode="sum") for name in problem.names}
    module = ro.EmbeddingBagCollection(tables)
    optimizer = ro.optim.RowwiseAdagrad(module.parameters(), lr=LEARNING_RATE)
    for bags, table in zip(tables.values(), problem.tables, strict=True):
        if is_keyed:
            bags.assign_rows(keys, table)
        else:
            bags.load_state_dict({"weight": table})
    batches = {
        ids.data_ptr(): dict(zip(tables, keys[ids].view(len(tables), -1, 1), strict=True))
        for ids in problem.batches
    }

    def step(ids: torch.Tensor) -> None:
        module(batches[ids.data_ptr()]).values().backward(problem.grad_output)
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: torch.stack([bags(keys[:, None]).detach() for bags in tables.values()])


def rows_of(
    name: str, batches: torch.Tensor, ours: Contender, peer: str, theirs: Contender, steps: int = 1
) -> Iterator[dict[str, object]]:
    """Compares the two contenders' tables, and then races them."""
    for ids in batches[:2]:
        ours[0](ids)
        theirs[0](ids)
    torch.testing.assert_close(ours[1](), theirs[1]())
    for threads in (1, 2):
        torch.set_num_threads(threads)
        time, ratio = race(batches, ours[0], theirs[0], steps)
        yield {"name": f"{name}/threads:{threads}", "real_time": time, peer: ratio}


def collection_races(wanted: str) -> Iterator[dict[str, object]]:
    for is_keyed, size in product((False, True), COLLECTIONS):
        kind = "keyed " * is_keyed
        name = f"pytorch/EmbeddingBagCollection {kind}RowwiseAdagrad/{size}"
        if re.search(wanted, name) and find_spec("fbgemm_gpu"):
            problem = Features(*size)
            ours, theirs = collection(problem, is_keyed), fbgemm_collection(problem)
            yield from rows_of(name, problem.batches, ours, "FBGEMM", theirs, steps=8)


def races(wanted: str) -> Iterator[dict[str, object]]:
    wide = [
        Size(4_000_000, 16, 200_000, "Zipf"),
        Size(2_000_000, 64, 100_000, "Zipf"),
        Size(1_000_000, 128, 100_000, "uniform"),
    ]
    sparse_adagrad = partial(pytorch_step, make_optimizer=torch.optim.Adagrad, sparse=True)
    # FBGEMM takes only widths that are a multiple of 4, so 12 stands in for 9.
    peers: dict[str, tuple[Callable[[Problem], tuple[Step, torch.Tensor]], int]] = {
        "FBGEMM": (fbgemm_step, 12),
        "PyTorch": (sparse_adagrad, 9),
    }
    for module, make, optimizer, peer in [
        ("EmbeddingBag", plain, ro.optim.RowwiseAdagrad, "FBGEMM"),
        ("EmbeddingBag", plain, ro.optim.Adagrad, "PyTorch"),
        ("KeyedEmbeddingBag", keyed, ro.optim.RowwiseAdagrad, "FBGEMM"),
    ]:
        make_peer, narrow = peers[peer]
        for size in [*wide, Size(1_000_000, narrow, 200_000, "Zipf")]:
            name = f"pytorch/{module} {optimizer.__name__}/{size}"
            if not re.search(wanted, name) or (peer == "FBGEMM" and not find_spec("fbgemm_gpu")):
                continue
            problem = Problem(size)
            theirs, their_table = make_peer(problem)
            ours = make(problem, optimizer)
            yield from rows_of(name, problem.batches, ours, peer, (theirs, their_table.detach))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the JSON file to write, if any race matches")
    parser.add_argument("--filter", default=".", help="a regular expression for the races' names")
    args = parser.parse_args()
    if rows := [*races(args.filter), *collection_races(args.filter)]:
        with open(args.results, "w", encoding="utf-8") as file:
            json.dump({"benchmarks": rows}, file, indent=1)


if __name__ == "__main__":
    main()
