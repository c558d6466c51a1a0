"""This process's share of a keyed table, which lies in C++."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._bags import sum_type
from ._ranks import Ranks, ops

WHOLE = [0, 1]  # the share of a table that is not spread


def signed(bits: int, name: str) -> int:
    """The int64 that has the same 64 bits."""
    if not -(2**63) <= bits < 2**64:
        raise ValueError(f"{name} must fit in 64 bits (got {bits})")
    return bits - 2**64 if bits >= 2**63 else bits


def integers(values: int | list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def require_share(share: list[int], ranks: Ranks) -> None:
    if share not in (WHOLE, [ranks.rank, ranks.size]):
        raise ValueError(
            f"this is the share of rank {share[0]} of {share[1]}, but the process is rank "
            f"{ranks.rank} of {ranks.size}; each process must save and load its own state_dict"
        )


class Options(NamedTuple):
    """The fields of KeyedTableOptions that `Contents` does not hold."""

    init_scale: float
    max_rows: int
    rounding: str
    admit_after: int
    when_full: str


class Contents(NamedTuple):
    """All that a share holds, but for the optimiser's state. All but `rows` are int64."""

    keys: Tensor  # [N]
    rows: Tensor  # [N, D]
    idle_steps: Tensor  # [N]
    waiting_keys: Tensor  # [W]
    waiting_counts: Tensor  # [W]
    waiting_idle_steps: Tensor  # [W]
    seed: Tensor  # []
    share: Tensor  # [2]: the rank, and the number of ranks

    @staticmethod
    def empty(width: int, dtype: torch.dtype | None, seed: int) -> "Contents":
        none, rows = integers([]), torch.empty(0, width, dtype=dtype, device="cpu")
        return Contents(none, rows, none, none, none, none, integers(seed), integers(WHOLE))

    def checked(self, width: int) -> "Contents":
        """For contents from outside. Returns them on the CPU."""
        rows, waiting = [self.keys.numel()], [self.waiting_keys.numel()]
        shapes = [rows, [*rows, width], rows, waiting, waiting, waiting, [], [2]]
        for name, tensor, shape in zip(self._fields, self, shapes, strict=True):
            if list(tensor.shape) != shape:
                raise ValueError(f"{name} must have shape {shape} (got {list(tensor.shape)})")
            if name != "rows" and tensor.dtype != torch.int64:
                raise ValueError(f"{name} must be torch.int64 (got {tensor.dtype})")
        if (self.idle_steps < 0).any() or (self.waiting_idle_steps < 0).any():
            raise ValueError("idle steps must be at least 0")
        if (self.waiting_counts < 1).any() or torch.isin(self.waiting_keys, self.keys).any():
            raise ValueError("a waiting key must have a count of at least 1, and no row")
        return Contents(*(tensor.detach().cpu().contiguous() for tensor in self))

    def share_of(self, ranks: Ranks) -> "Contents":
        """This process's part of a whole table, or these contents if they are that part."""
        require_share(self.share.tolist(), ranks)
        own = ops._owners_of(self.keys, ranks.size) == ranks.rank
        waits = ops._owners_of(self.waiting_keys, ranks.size) == ranks.rank
        share = integers([ranks.rank, ranks.size])
        if own.all() and waits.all():
            return self._replace(share=share)
        if self.share.tolist() != WHOLE:
            raise ValueError("the share holds keys of another rank")
        parts = [part[own] for part in self[:3]] + [part[waits] for part in self[3:6]]
        return Contents._make([*parts, self.seed, share])


class Pulled(NamedTuple):
    """Views of the table's own memory, which its next pull or change ends."""

    rows: Tensor
    ids: Tensor
    grad_rows: Tensor


class Counts(NamedTuple):
    rows: int
    waiting: int
    steps: int
    rank: int
    nranks: int


class Table:
    """Hold its `lock` for every use, because calls on it release the GIL."""

    def __init__(self, options: Options, contents: Contents) -> None:
        self.options = options
        self.handle = ops._new_table()
        self.lock = threading.RLock()
        self.optimizer = "Sgd"  # which has no state
        self.pulled: Pulled | None = None
        self.pulls = 0
        # Optimiser state that takes effect when training goes on. Its rows may be loaded after it.
        self.resumed: dict[str, Any] | None = None
        self.fill(contents, self.optimizer, 0)

    def __reduce__(self) -> tuple[object, ...]:
        with self.lock:
            return Table, (self.options, self.contents())

    def counts(self) -> Counts:
        return Counts(*ops._table_counts(self.handle))

    def contents(self) -> Contents:
        seed, share = integers(self.seed), integers(list(self.counts()[3:]))
        return Contents._make([*ops._export_table(self.handle), seed, share])

    def fill(self, contents: Contents, optimizer: str, steps: int) -> None:
        """Rebuilds the table with no optimiser state, or raises and changes nothing."""
        tensors = [tensor.cpu().contiguous() for tensor in contents[:6]]
        seed, share = int(contents.seed), contents.share.tolist()
        ops._fill_table(self.handle, tensors, share, optimizer, steps, seed, *self.options)
        self.pulled = None
        self.optimizer, self.seed, self.dtype = optimizer, seed, contents.rows.dtype

    def replace(self, contents: Contents) -> None:
        """Takes other contents. As in PyTorch, the optimiser's state stays as it is."""
        state = self.optimizer_state()
        self.fill(contents, self.optimizer, state["step"])
        self.resumed = state

    def optimizer_state(self) -> dict[str, Any]:
        if self.resumed is not None:
            return self.resumed
        counts = self.counts()
        keys, state = ops._export_state(self.handle)
        return {"step": counts.steps, "share": list(counts[3:]), "keys": keys, "state": state}

    def resume(self) -> None:
        """Must come before anything that makes, steps or drops rows."""
        if self.resumed is None:
            return
        self.fill(self.contents(), self.optimizer, self.resumed["step"])
        state = self.resumed["state"].to(sum_type(self.dtype))
        ops._import_state(self.handle, self.resumed["keys"], state)
        self.resumed = None


def pull(
    ranks: Ranks, requests: list[tuple[Table, Tensor, int | None]], create: bool
) -> list[Pulled]:
    """Each request has a table, its keys, and its padding key. All take one round of exchanges."""
    tables, keys, padding_keys = zip(*requests, strict=True)
    for table in tables:
        table.pulled = None
        table.pulls += 1
    handles = [table.handle for table in tables]
    views = ranks.call(ops._pull_tables, handles, keys, padding_keys, create)
    results = [Pulled(*views[at : at + 3]) for at in range(0, len(views), 3)]
    for table, pulled in zip(tables, results, strict=True):
        table.pulled = pulled
    return results


@contextmanager
def locked(tables: Iterable[Table]) -> Iterator[None]:
    with ExitStack() as held:
        for table in sorted(tables, key=id):
            held.enter_context(table.lock)
        yield
