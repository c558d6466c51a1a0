"""A table whose rows are named by 64-bit keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from ._bags import BagModule, Rows, Trainer
from ._keyed_trainer import KeyedTrainer
from ._ranks import Group, Ranks, ops, require_on_cpu
from ._table import Contents, Options, Table, pull, signed


class KeyedEmbeddingBag(BagModule):
    """An `EmbeddingBag` on int64 keys, such as hashes, that makes a row when it first meets a key.

    The table lies in host memory, and is spread over the processes of `group`, by default over all
    that torch.distributed has. Each of those must then make every call, in the same order, with
    any number of keys. An error on one is raised on all, and changes nothing.

    Args:
        width: The length of a row.
        seed: Seeds new rows, and stochastic rounding.
        init_scale: A new row is uniform in ±init_scale.
        max_rows: The most rows that this process may hold.
        rounding: That of a step on 16-bit weights.
        admit_after: A key gets its row in the training call that names it this often. Until then
            it reads as zeros, and its gradient is dropped.
        when_full: Whether a call that would pass `max_rows` fails, or drops the idlest rows.
        mode: "sum" or "mean". A key without a row counts towards a mean.
        include_last_offset: As in torch.nn.EmbeddingBag.
        padding_key: A key that gets no row, and does not count towards a mean.
    """

    def __init__(
        self,
        width: int,
        *,
        seed: int = 0,
        init_scale: float = 0.01,
        max_rows: int | None = None,
        rounding: Literal["stochastic", "nearest"] = "stochastic",
        admit_after: int = 1,
        when_full: Literal["error", "evict"] = "error",
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_key: int | None = None,
        dtype: torch.dtype | None = None,
        group: Group = None,
    ) -> None:
        super().__init__(width, mode, include_last_offset)
        self.padding_key = None if padding_key is None else signed(padding_key, "padding_key")
        self._ranks = Ranks(group)
        most = -1 if max_rows is None else max_rows
        options = Options(init_scale, most, rounding, admit_after, when_full)
        self._table = Table(options, Contents.empty(width, dtype, signed(seed, "seed")))

    @torch.compiler.disable
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns [bags, width]. In `eval()`, under `no_grad` or when frozen, it makes no rows."""
        table = self._table
        create = self.training and torch.is_grad_enabled() and self._anchor.requires_grad
        with table.lock:
            with self._ranks.preparing():
                require_on_cpu("KeyedEmbeddingBag", input, offsets, per_sample_weights)
                bags = self._bags(input, offsets, per_sample_weights, table.dtype)
                ops._check_offsets(bags.offsets, len(bags.ids))
                if create:
                    table.resume()
            [(rows, ids, _)] = pull(self._ranks, [(table, bags.ids, self.padding_key)], create)
            if bags.weights is not None and bags.weights.requires_grad:
                rows, ids = rows.clone(), ids.clone()  # their gradient may come after the next pull
            return self._pool(bags, Rows(rows, ids, self._padding_id), table.pulls)

    def size(self) -> int:
        """How many rows this process holds."""
        with self._table.lock:
            return self._table.counts().rows

    def waiting(self) -> int:
        """How many keys of this process have been named too seldom to have a row."""
        with self._table.lock:
            return self._table.counts().waiting

    def evict(self, idle_steps: int) -> int:
        """Drops this process's keys that the last `idle_steps` steps did not use.

        It returns how many rows it dropped, reads the whole table, and exchanges nothing.
        """
        if idle_steps < 0:
            raise ValueError(f"idle_steps must be at least 0 (got {idle_steps})")
        with self._changed() as table:
            table.resume()
            return ops._evict_rows(table.handle, idle_steps)

    def assign_rows(self, keys: Tensor, rows: Tensor) -> None:
        """Gives these keys their rows, of shape [*keys.shape, width], and zero optimiser state."""
        with self._changed() as table:
            with self._ranks.preparing():
                require_on_cpu("assign_rows", keys, rows)
                shape = [*keys.shape, self.embedding_dim]
                if list(rows.shape) != shape:
                    raise ValueError(f"rows must have shape {shape} (got {list(rows.shape)})")
                rows = rows.detach().to(table.dtype).contiguous()
                table.resume()
            self._ranks.call(ops._assign_rows, table.handle, keys, rows)

    def erase_rows(self, keys: Tensor) -> int:
        """Drops these keys wherever they are held, and returns how many rows this process lost."""
        with self._changed() as table:
            with self._ranks.preparing():
                require_on_cpu("erase_rows", keys)
                table.resume()
            return self._ranks.call(ops._erase_rows, table.handle, keys)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, mode={self.mode!r}"

    @property
    def _padding_id(self) -> int | None:
        """What a pull makes of `padding_key`."""
        return None if self.padding_key is None else -1

    @contextmanager
    def _changed(self) -> Iterator[Table]:
        with self._table.lock:
            self._table.pulled = None
            yield self._table

    def _new_trainer(self, optimizer: str) -> Trainer:
        return KeyedTrainer(self, optimizer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeyedEmbeddingBag":
        """`to` and its like change the table's type. It stays on the host."""
        with self._table.lock:
            dtype = fn(torch.empty(0, dtype=self._table.dtype, device="cpu")).dtype
            if dtype != self._table.dtype:
                contents = self._table.contents()
                self._table.replace(contents._replace(rows=contents.rows.to(dtype)))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        with self._table.lock:
            contents = self._table.contents()
        destination.update({prefix + name: part for name, part in contents._asdict().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = [prefix + name for name in Contents._fields]
        parts = {name: state_dict.pop(name) for name in names if name in state_dict}
        missing_keys += [name for name in names if name not in parts]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not parts:
            return
        try:
            if len(parts) < len(names):
                raise ValueError("some of its tensors are missing")
            contents = Contents(*parts.values()).checked(self.embedding_dim).share_of(self._ranks)
            with self._table.lock:
                self._table.replace(contents._replace(rows=contents.rows.to(self._table.dtype)))
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"the keyed table {prefix[:-1]!r} was not loaded: {error}")
