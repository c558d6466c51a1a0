"""Races a training step of each model, with our operators, against eager and compiled PyTorch."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import rankops_torch as ro
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import networks
import turns

BATCH, SEQUENCES, MEAN_HISTORY, CANDIDATES = 1024, 32, 300, 20
TABLES, TABLE_ROWS, TABLE_WIDTH = 26, 100_000, 32
LEARNING_RATE = 0.001


@dataclass
class Task:
    model: Any
    input: Tensor
    batch: tuple[networks.Histories, ...]  # the model's other arguments
    labels: Tensor
    examples: int
    adapter: nn.Module  # with `to_input`, it turns the tables' rows into the model's input
    to_input: Callable[[Any, Tensor], Tensor]


def task_for(name: str) -> Task:
    torch.manual_seed(1)
    pooled = TABLES * TABLE_WIDTH
    if name == "Cross":
        model, input = networks.Cross(pooled, 128, 512, 256), torch.randn(BATCH, pooled) / 2
        return Task(model, input, (), torch.rand(BATCH), BATCH, nn.Identity(), lambda _, x: x)
    if name == "Mixer":
        return Task(
            networks.Mixer(16, 64, 256),
            torch.randn(16, BATCH, 64),
            (),
            torch.rand(16 * BATCH),
            BATCH,
            networks.DensePerToken(16, pooled // 16, 64),
            lambda dense, x: dense(x.view(BATCH, 16, -1).transpose(0, 1)).float(),
        )
    lengths = torch.empty(SEQUENCES).log_normal_(0, 0.9)
    lengths = (lengths / lengths.mean()).clamp(max=5) * MEAN_HISTORY
    batch = networks.Histories(lengths.ceil().long().tolist(), CANDIDATES)
    tokens = torch.randn(sum(batch.sizes), 64)
    return Task(
        networks.Sequence(64, 256),
        tokens,
        (batch,),
        torch.rand(SEQUENCES * CANDIDATES),
        SEQUENCES * CANDIDATES,
        networks.Dense(pooled, 64),
        lambda dense, x: tokens.index_copy(0, batch.candidate_rows, dense(x).float()),
    )


class Tables:
    """One id for each example and table, and row-wise Adagrad: in a collection, or in FBGEMM."""

    def __init__(self, examples: int) -> None:
        self.rows = torch.randn(TABLES, TABLE_ROWS, TABLE_WIDTH) / 2
        self.batches = torch.randint(TABLE_ROWS, (64, TABLES, examples, 1))

    def ours(self) -> tuple[Callable[[], Tensor], list[torch.optim.Optimizer]]:
        bags = {str(at): ro.EmbeddingBag(TABLE_ROWS, TABLE_WIDTH) for at in range(TABLES)}
        for bag, rows in zip(bags.values(), self.rows, strict=True):
            bag.load_state_dict({"weight": rows})
        collection = ro.EmbeddingBagCollection(bags)
        batches = cycle([dict(zip(bags, ids, strict=True)) for ids in self.batches])
        optimizer = ro.optim.RowwiseAdagrad(collection.parameters(), lr=LEARNING_RATE)
        return lambda: collection(next(batches)).values(), [optimizer]

    def theirs(self) -> tuple[Callable[[], Tensor], list[torch.optim.Optimizer]]:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(TABLE_ROWS, TABLE_WIDTH, *place)] * TABLES,
            optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LEARNING_RATE,
        )
        for weight, rows in zip(bags.split_embedding_weights(), self.rows, strict=True):
            weight.copy_(rows)
        batches, offsets = cycle(self.batches.flatten(1)), torch.arange(self.batches[0].numel() + 1)
        return lambda: bags(next(batches), offsets), []


class Trainer:
    """A copy of the model in one form: "rankops", "eager" or "compiled"."""

    def __init__(self, task: Task, form: str, bf16: bool, tables: Tables | None) -> None:
        self.task, self.bf16 = task, bf16
        self.model, adapter = copy.deepcopy((task.model, task.adapter))
        self.forward = self.model.with_rankops if form == "rankops" else self.model
        if form == "compiled":
            self.forward = torch.compile(self.model, dynamic=False)
        parameters = [*self.model.parameters(), *adapter.parameters()]
        self.optimizers: list[Any] = [torch.optim.SGD(parameters, LEARNING_RATE, fused=True)]
        self.input = lambda: task.input.detach().requires_grad_()
        if tables is not None:
            pool, optimizers = tables.ours() if form == "rankops" else tables.theirs()
            is_per_token = isinstance(adapter, networks.DensePerToken)
            project = adapter.with_rankops if form == "rankops" and is_per_token else adapter
            self.optimizers += optimizers
            self.input = lambda: task.to_input(project, pool())

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            scores = self.forward(self.input(), *self.task.batch)
            loss = F.binary_cross_entropy_with_logits(scores.float(), self.task.labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def first_gradients(self) -> Tensor:
        self.step()
        return torch.cat([each.grad.flatten() for each in self.model.parameters()])


def race(task: Task, bf16: bool, tables: Tables | None) -> turns.Row:
    """Under autocast, PyTorch in float races too: without BF16 instructions that is faster."""
    ours = Trainer(task, "rankops", bf16, tables)
    rivals = {form: Trainer(task, form, bf16, tables) for form in ("eager", "compiled")}
    plain = Trainer(task, "eager", False, tables) if bf16 else rivals["eager"]
    truth = plain.first_gradients()
    for form, trainer in {"rankops": ours, **rivals}.items():
        if trainer is not plain:
            turns.require_close(form, trainer.first_gradients(), truth, 0.1 if bf16 else 1e-3)
    steps = {form: trainer.step for form, trainer in rivals.items()}
    if bf16:
        steps["eager in float"] = plain.step
    row = turns.race(ours.step, steps, rounds=3 if bf16 else 9)
    return row | {"PyTorch": min(row["eager"], row["compiled"])}


def races(wanted: str) -> Iterator[turns.Row]:
    torch._inductor.config.cpp.dynamic_threads = True  # so one build serves both thread counts
    kinds = ("float", False, False), ("bf16", True, False), ("tables", False, True)
    for model, (kind, bf16, has_tables), threads in product(
        ("Cross", "Mixer", "Sequence"), kinds, (1, 2)
    ):
        name = f"model/training {kind}/{model}/threads:{threads}"
        if re.search(wanted, name):
            torch.set_num_threads(threads)
            torch.compiler.reset()
            task = task_for(model)
            yield {"name": name, **race(task, bf16, Tables(task.examples) if has_tables else None)}


if __name__ == "__main__":
    turns.main(__doc__, races)
