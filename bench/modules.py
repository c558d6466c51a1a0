"""Races a training step of the PyTorch package's modules against its peers, all from Python."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import rankops_torch as ro
import torch

from training_step import LEARNING_RATE, Problem, Size, Step, fbgemm_step, pytorch_step, race

Contender = tuple[Step, Callable[[], torch.Tensor]]  # and a function that gives its whole table
MakeOptimizer = Callable[..., torch.optim.Optimizer]


def step_of(problem: Problem, bags: torch.nn.Module, make_optimizer: MakeOptimizer) -> Step:
    optimizer = make_optimizer([bags], lr=LEARNING_RATE)

    def step(ids: torch.Tensor) -> None:
        bags(ids, problem.offsets).backward(problem.grad_output)
        optimizer.step()

    return step


def plain(problem: Problem, make_optimizer: MakeOptimizer) -> Contender:
    rows, width = problem.table.shape
    bags = ro.EmbeddingBag(rows, width, mode="sum", include_last_offset=True)
    bags.load_state_dict({"weight": problem.table})
    return step_of(problem, bags, make_optimizer), lambda: bags.weight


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
            (ours, our_table), (theirs, their_table) = make(problem, optimizer), make_peer(problem)
            for ids in problem.batches[:2]:
                ours(ids)
                theirs(ids)
            torch.testing.assert_close(our_table(), their_table)
            for threads in (1, 2):
                torch.set_num_threads(threads)
                time, ratio = race(problem, ours, theirs)
                yield {"name": f"{name}/threads:{threads}", "real_time": time, peer: ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the JSON file to write, if any race matches")
    parser.add_argument("--filter", default=".", help="a regular expression for the races' names")
    args = parser.parse_args()
    if rows := list(races(args.filter)):
        with open(args.results, "w", encoding="utf-8") as file:
            json.dump({"benchmarks": rows}, file, indent=1)


if __name__ == "__main__":
    main()
