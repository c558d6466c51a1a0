"""This process's share of a keyed table, which lies in C++. src/table.cpp is the other end."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._library import ops
from ._ranks import ALONE, Ranks

WHOLE = [0, 1]  # the share of a table that is not spread


def signed(bits: int, name: str) -> int:
    """The int64 that has the same 64 bits."""
    if not -(2**63) <= bits < 2**64:
        raise ValueError(f"{name} must fit in 64 bits (got {bits})")
    return bits - 2**64 if bits >= 2**63 else bits


def integers(values: int | list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def packed(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous()


class ReadOnly(Tensor):
    """A copy from a table. Writing to it would change no row, so it is an inference tensor, which
    refuses that. Only `detach` and `data` would get round it. It is saved as an ordinary tensor.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def detach(self) -> Tensor:
        return self

    data: Any = property(detach)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __repr__(self, **_: object) -> str:
        return repr(Tensor.detach(self))


class Options(NamedTuple):
    """The fields of KeyedTableOptions that `Contents` does not hold."""

    init_scale: float
    max_rows: int
    rounding: str
    admit_after: int
    when_full: str


class Contents(NamedTuple):
    """The entries of a keyed module's `state_dict`. All but `rows` are int64."""

    keys: Tensor  # [N]
    rows: Tensor  # [N, D]
    idle_steps: Tensor  # [N]
    waiting_keys: Tensor  # [W]
    waiting_counts: Tensor  # [W]
    waiting_idle_steps: Tensor  # [W]
    seed: Tensor  # []
    share: Tensor  # [2]: the rank, and the number of ranks

    @staticmethod
    def of(entries: dict[str, Tensor], width: int) -> "Contents":
        """Checks entries from outside. Those that would be empty may be missing."""
        rows, waiting = (
            max((entries[name].shape[:1] for name in names if name in entries), default=(0,))
            for names in (Contents._fields[:3], Contents._fields[3:6])
        )
        shapes = [rows, [*rows, width], rows, waiting, waiting, waiting, [], [2]]
        parts = []
        for name, shape in zip(Contents._fields, map(list, shapes), strict=True):
            if name not in entries and 0 not in shape:
                raise ValueError(f"some of its tensors are missing, such as {name}")
            tensor = entries[name] if name in entries else integers([]).view(shape)
            if list(tensor.shape) != shape:
                raise ValueError(f"{name} must have shape {shape} (got {list(tensor.shape)})")
            if name != "rows" and tensor.dtype != torch.int64:
                raise ValueError(f"{name} must be torch.int64 (got {tensor.dtype})")
            parts.append(packed(tensor))
        return Contents(*parts)


class Table:
    def __init__(
        self, width: int, dtype: torch.dtype, seed: int, options: Options, ranks: Ranks
    ) -> None:
        self.width, self.dtype, self.options, self.ranks = width, dtype, options, ranks
        self.handle = ops._new_table(
            torch.empty(0, width, dtype=dtype, device="cpu"), seed, *options
        )
        self.optimizer: weakref.ref[object] | None = None  # whose state lies beside the rows

    @staticmethod
    def holding(
        contents: Contents, options: Options, ranks: Ranks, share: list[int] | None = None
    ) -> "Table":
        """A table with this share of the contents, by default with this process's."""
        table = Table(contents.rows.shape[1], contents.rows.dtype, 0, options, ranks)
        table.load(contents, share or ranks.share)
        return table

    def __reduce__(self) -> tuple[object, ...]:
        return Table.holding, (self.whole_contents(), self.options, self.ranks)

    def __deepcopy__(self, memo: dict[int, object]) -> "Table":
        own = self.own_contents()
        return Table.holding(own, self.options, self.ranks, own.share.tolist())

    def own_contents(self) -> Contents:
        tensors, (seed, *share) = ops._export_table(self.handle)
        return Contents._make([*tensors, integers(seed), integers(share)])

    def whole_contents(self) -> Contents:
        """Collective."""
        self.ranks.meet("state_dict")
        with torch.inference_mode():
            with self.ranks.preparing():
                own = self.own_contents()
            tensors = self._gathered(list(own[:6]), own.share.tolist())
            return Contents._make(
                each.as_subclass(ReadOnly) for each in (*tensors, own.seed, integers(WHOLE))
            )

    def load(self, contents: Contents, share: list[int], together: Ranks = ALONE) -> None:
        """Takes this share of the contents, and their type, on all of `together` or on none."""
        stored = list(contents[:6]), int(contents.seed), contents.share.tolist()
        together.call(ops._load_table, self.handle, *stored, share)
        self.dtype = contents.rows.dtype

    def convert(self, dtype: torch.dtype) -> None:
        own = self.own_contents()
        self.load(own._replace(rows=own.rows.to(dtype)), own.share.tolist())

    def own_state(self) -> dict[str, Any]:
        """A copy of the optimiser's state."""
        keys, state, (step, *share) = ops._export_state(self.handle)
        return {"step": step, "share": share, "keys": keys, "state": state}

    def whole_state(self) -> dict[str, Any]:
        """Collective."""
        self.ranks.meet("the optimiser's state_dict")
        with self.ranks.preparing():
            own = self.own_state()
        keys, state = self._gathered([own["keys"], own["state"]], own["share"])
        return own | {"share": list(WHOLE), "keys": keys, "state": state}

    def load_state(self, saved: dict[str, Any]) -> None:
        """Takes a checked state. Its rows may be loaded before or after it."""
        keys, state = (packed(saved[name]).clone() for name in ("keys", "state"))
        ops._load_state(self.handle, keys, state, int(saved["step"]), list(saved["share"]))

    def _gathered(self, own: list[Tensor], share: list[int]) -> list[Tensor]:
        """Joins the shares' tensors. A table that no call has spread yet is whole already."""
        with self.ranks.preparing():
            if share not in (WHOLE, self.ranks.share):
                raise RuntimeError(
                    f"this process holds only the share of rank {share[0]} of {share[1]} of a "
                    "keyed table: every process must save it while their group still exists"
                )
        described = self.ranks.gather_numbers([share == WHOLE, *map(len, own)])
        wholes = [lengths for is_whole, *lengths in described if is_whole]
        if wholes == [wholes[0] if wholes else None] * self.ranks.size:
            return own
        if any(map(any, wholes)):
            raise RuntimeError(
                "the processes hold different keyed tables: every process must load the same one, "
                "once their group exists"
            )
        return self.ranks.joined(own, [lengths for _, *lengths in described])
