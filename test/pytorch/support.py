"""Batches, a small model, and the optimisers' rules in plain PyTorch."""

import json
from functools import partial
from pathlib import Path

import rankops_torch as ro
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

RANK, SIZE = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
RELEASED = Path(__file__).with_name("released")
ROWS, WIDTH = 12, 5
KEYS = (torch.arange(ROWS) - 5) * 0x1234_5678_9ABC_DEF  # what a keyed table calls each id

OPTIMIZERS = {
    "SGD": partial(ro.optim.SGD, lr=0.1, weight_decay=0.2),
    "Adagrad": partial(ro.optim.Adagrad, lr=0.1, eps=0.01, weight_decay=0.2),
    "RowwiseAdagrad": partial(ro.optim.RowwiseAdagrad, lr=0.1, eps=0.01, weight_decay=0.2),
    "Adam": partial(ro.optim.Adam, lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2),
    "Ftrl": partial(ro.optim.Ftrl, lr=0.1, l1=0.3, l2=0.2, beta=0.5),
}


def plain_step(name, step, w, g, a, b):
    """The rules of OPTIMIZERS on some rows and their two states."""
    if name == "Ftrl":
        b = torch.where((a == 0) & (b == 0), -w * 0.5 / 0.1, b)
        b = b + g - w * ((a + g * g).sqrt() - a.sqrt()) / 0.1
        a = a + g * g
        return -b.sign() * (b.abs() - 0.3).relu() / ((0.5 + a.sqrt()) / 0.1 + 0.2), a, b
    if name == "Adam":
        a, b = 0.8 * a + 0.2 * g, 0.9 * b + 0.1 * g * g
        g = a / (1 - 0.8**step) / ((b / (1 - 0.9**step)).sqrt() + 0.01)
    elif name != "SGD":
        a = a + (g * g if name == "Adagrad" else (g * g).mean(1, keepdim=True))
        g = g / (a.sqrt() + 0.01)
    return w * (1 - 0.1 * 0.2) - 0.1 * g, a, b


def draw_bags(seed, bags=6):
    """Ids, and where each bag starts. Some bags are empty."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (bags,), generator=random)
    return torch.randint(ROWS, (int(lengths.sum()),), generator=random), lengths.cumsum(0) - lengths


def rows_of(keyed):
    """{key: row} of the whole table."""
    state = keyed.state_dict()
    return dict(zip(state["keys"].tolist(), state["rows"], strict=True))


def in_key_order(state):
    """A `state_dict` whose keyed tables are sorted, since their order depends on the processes."""
    state = dict(state)
    for prefix in [name.removesuffix("share") for name in state if name.endswith("share")]:
        for names in (
            ["keys", "rows", "idle_steps"],
            ["waiting_keys", "waiting_counts", "waiting_idle_steps"],
        ):
            order = state[prefix + names[0]].argsort()
            state |= {prefix + name: state[prefix + name][order] for name in names}
    return state


def assert_same(model, other, exactly=True):
    states = [
        in_key_order(each if isinstance(each, dict) else each.state_dict())
        for each in (model, other)
    ]
    assert_close(*states, **({"atol": 0, "rtol": 0} if exactly else {}))


def parallel(model, **options):
    """Under DistributedDataParallel, if there are several processes."""
    return nn.parallel.DistributedDataParallel(model, **options) if SIZE > 1 else model


def wait_for_all():
    if SIZE > 1:
        dist.barrier()


def last_parts(feed):
    """The tensors in each rank's file of a feed's last version."""
    manifest = json.loads((feed / "manifest.json").read_text("utf-8"))
    parts = manifest["parts"][-manifest["sets"][-1]["parts"] :]
    return [load_file(feed / part["file"]) for part in parts]


class Model(nn.Module):
    def __init__(self, plain=True, group=None, **keyed_options):
        super().__init__()
        torch.manual_seed(0)
        self.words = ro.EmbeddingBag(ROWS, WIDTH) if plain else None
        self.items = ro.KeyedEmbeddingBag(WIDTH, init_scale=1, group=group, **keyed_options)
        self.tags = ro.KeyedEmbeddingBag(WIDTH, init_scale=1, seed=7, mode="sum", group=group)
        self.top = nn.Linear(WIDTH, 1)

    def forward(self, ids, offsets):
        """The loss."""
        x = self.items(KEYS[ids], offsets).float().sin() + self.tags(ids % 3, offsets).float()
        if self.words is not None:
            x = x * self.words(ids, offsets).float()
        return (self.top(x) - 1).square().mean()


def train(model, optimizers, seeds):
    for seed in seeds:
        model(*draw_bags(seed)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
