"""Trains the click model in PyTorch with keyed tables, and hands it to score.cpp.

Run it as: torchrun --standalone --nproc-per-node 2 train.py FOLDER [--data DIR]
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rankops_torch as ro
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

POSITIONS, WIDTH = 10, 8
INPUTS = 2 * WIDTH + 2 + 1  # both slots, the history, and a constant
PAGES_IN_A_BATCH, STEPS_IN_A_VERSION, EPOCHS = 64, 20, 2
ops = torch.ops.rankops


class Pages(NamedTuple):
    """Result pages, whose items are in the order of their positions."""

    keys: Tensor  # [pages, POSITIONS, 2]: of the query and of the document
    history: Tensor  # [pages, POSITIONS, 2], with zeros for an item that has none
    clicks: Tensor  # [pages, POSITIONS]

    def pick(self, pages: Tensor) -> "Pages":
        return Pages(*(part[pages] for part in self))


def hashed(ids: Tensor) -> Tensor:
    """Stands for a hash of each query's and document's text."""
    return (ids.long() + 1) * 0x2545_F491_4F6C_DD1D


def load_log(folder: Path) -> Pages:
    ids, history, lod, position, clicks = (
        torch.from_numpy(np.load(folder / f"{name}.npy"))
        for name in ("ids", "history", "history_lod", "position", "click")
    )
    if position.tolist() != list(range(1, POSITIONS + 1)) * (len(position) // POSITIONS):
        raise ValueError(f"{folder}: every page must have the positions 1 to {POSITIONS}, in order")
    parts = hashed(ids), ops.unzip(history, lod), clicks
    return Pages(*(part.unflatten(0, (-1, POSITIONS)) for part in parts))


def synthetic_log(pages: int) -> Pages:
    """Clicks fall off with the position, and rise with a document's appeal."""
    queries = torch.randint(40, (pages, 1)).expand(-1, POSITIONS)
    documents = torch.randint(400, (pages, POSITIONS))
    appeal = documents * 37 % 100 / 100
    clicks = torch.bernoulli(appeal / torch.arange(1, POSITIONS + 1))
    has_history = torch.rand(pages, POSITIONS, 1) < 1 / 3
    history = torch.stack([torch.full_like(appeal, 0.3), appeal], dim=-1) * has_history
    return Pages(hashed(torch.stack([queries, documents], dim=-1)), history, clicks)


def full_pages(pages: int) -> Tensor:
    """A rank_offset: each item's position, then (position, row) of every item on its page."""
    rows = torch.arange(pages * POSITIONS)
    columns = [rows % POSITIONS + 1]
    for slot in range(POSITIONS):
        columns += [torch.full_like(rows, slot + 1), rows - rows % POSITIONS + slot]
    return torch.stack(columns, dim=1)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        scale = 0.1 * math.sqrt(3)  # a uniform draw then has the other weights' deviation
        self.tables = ro.EmbeddingBagCollection(
            {
                "queries": ro.KeyedEmbeddingBag(WIDTH, seed=1, init_scale=scale),
                "documents": ro.KeyedEmbeddingBag(WIDTH, seed=2, init_scale=scale),
            }
        )
        self.slot_weight = nn.Parameter(0.1 * torch.randn(2, WIDTH, WIDTH))
        self.slot_bias = nn.Parameter(torch.zeros(2, WIDTH))
        self.rank_param = nn.Parameter(0.1 * torch.randn(POSITIONS**2 * INPUTS, WIDTH))
        self.top_weight = nn.Parameter(0.1 * torch.randn(1, INPUTS + WIDTH, 1))
        self.top_bias = nn.Parameter(torch.zeros(1, 1))

    def forward(self, keys: Tensor, history: Tensor) -> Tensor:
        """The logits, [pages, POSITIONS]."""
        queries, documents = keys.flatten(0, 1).split(1, dim=1)
        pooled = self.tables({"queries": queries, "documents": documents})
        embedded = pooled.values().view(-1, 2, WIDTH).transpose(0, 1)
        slots = ops.batch_fc(embedded, self.slot_weight, self.slot_bias, "relu")
        x = torch.cat([*slots, history.flatten(0, 1), torch.ones(len(queries), 1)], dim=1)
        mixed = ops.rank_attention(x, full_pages(len(keys)), self.rank_param, "relu")
        logits = ops.batch_fc(torch.cat([x, mixed], dim=1)[None], self.top_weight, self.top_bias)
        return logits.view(-1, POSITIONS)


def train(model: Model, log: Pages, folder: Path) -> int:
    """Publishes a version now and then, saves the run, and returns the last version's number."""
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = ro.optim.Adagrad(model.parameters(), lr=0.05)
    publisher = ro.Publisher(folder / "model")
    publisher.add("tables", model.tables)
    for name, parameter in model.named_parameters(recurse=False):
        publisher.add(name, parameter)

    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step, batch in enumerate(torch.arange(len(log.keys)).split(PAGES_IN_A_BATCH) * EPOCHS, 1):
        own = log.pick(batch.tensor_split(ranks)[rank])
        logits = parallel(own.keys, own.history)
        loss = binary_cross_entropy_with_logits(logits, own.clicks, reduction="sum")
        (loss * ranks / (len(batch) * POSITIONS)).backward()  # the ranks' mean is the batch's
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_IN_A_VERSION == 0:
            publisher.publish()

    checkpoint = ro.Checkpoint()
    checkpoint.add("model", model)
    checkpoint.add("optimizer", optimizer)
    checkpoint.save(folder / "checkpoint")
    return publisher.publish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="gets checkpoint/, and the feeds model/ and test/"
    )
    parser.add_argument("--data", type=Path, help="holds train/ and test/, or pages are made up")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(1)
    model = Model()
    if args.data:
        training, test = load_log(args.data / "train"), load_log(args.data / "test")
    else:
        training, test = synthetic_log(2000), synthetic_log(500)
    version = train(model, training, args.folder)

    with torch.no_grad():
        scores = model(test.keys, test.history)
    loss = binary_cross_entropy_with_logits(scores, test.clicks)
    by_position = binary_cross_entropy(training.clicks.mean(0).expand_as(scores), test.clicks)
    if dist.get_rank() == 0:
        print(f"version {version} has a test log loss of {loss:.4f} in PyTorch")
    if not loss < by_position:
        raise SystemExit(f"the click rates of the positions alone give {by_position:.4f}")
    # A second feed takes the test pages to score.cpp, with the scores that it should get.
    publisher = ro.Publisher(args.folder / "test")
    for name, part in [*test._asdict().items(), ("scores", scores)]:
        publisher.add(name, part.flatten(0, 1))
    publisher.publish()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
