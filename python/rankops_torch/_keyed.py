"""Tables whose rows are named by 64-bit keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self, Unpack

from ._keyed_weight import KeyedWeight
from ._library import ops
from ._plain import Rounding
from ._pooling import CREATES_ROWS, MEAN, Bags, Lookup, bags_of, pool, require_choice, single_ids
from ._ranks import Group, Ranks, require_on_cpu
from ._table import Contents, Options, Table, signed


class KeyedOptions(TypedDict, total=False):
    """The keyword arguments of `KeyedTable`."""

    seed: int
    init_scale: float
    max_rows: int | None
    rounding: Rounding
    admit_after: int
    when_full: Literal["error", "evict"]
    padding_key: int | None
    dtype: torch.dtype | None
    group: Group


def require_eager_call() -> None:
    """Refuses the places in which a call would be recorded, repeated or left out."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise RuntimeError(
            "a keyed table cannot be exported or traced: pass its output to what is exported, or "
            "serve it with rankops_torch.Publisher"
        )
    if torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "a backward pass is recomputing a keyed table's output, which may have changed since: "
            "call the module outside checkpoint(), and pass its output in"
        )
    parallel = DistributedDataParallel._active_ddp_module
    join = None if parallel is None else parallel._join_config
    if join is not None and join.enable and not join.throw_on_early_termination:
        raise RuntimeError(
            "under join(), a process that has run out of batches would stop serving its rows: "
            "pass it empty batches instead, or use throw_on_early_termination=True"
        )


class KeyedTable(nn.Module):
    """What the two keyed modules share. `KeyedEmbedding` describes the arguments."""

    weight: KeyedWeight
    mode = "sum"

    def __init__(
        self,
        width: int,
        *,
        seed: int = 0,
        init_scale: float = 0.01,
        max_rows: int | None = None,
        rounding: Rounding = "stochastic",
        admit_after: int = 1,
        when_full: Literal["error", "evict"] = "error",
        padding_key: int | None = None,
        dtype: torch.dtype | None = None,
        group: Group = None,
    ) -> None:
        super().__init__()
        self.embedding_dim = width
        self.padding_key = None if padding_key is None else signed(padding_key, "padding_key")
        most = -1 if max_rows is None else max_rows
        options = Options(init_scale, most, rounding, admit_after, when_full)
        like = torch.empty(0, dtype=dtype)
        table = Table(width, like.dtype, signed(seed, "seed"), options, Ranks(group))
        self.weight = KeyedWeight(table, like, requires_grad=True)

    def size(self) -> int:
        """How many rows this process holds."""
        return ops._count_keys(self.weight.table.handle)[0]

    def waiting(self) -> int:
        """How many keys of this process have been named too seldom to have a row."""
        return ops._count_keys(self.weight.table.handle)[1]

    def evict(self, idle_steps: int) -> int:
        """Drops this process's keys that the last `idle_steps` steps did not use.

        It returns how many rows it dropped, reads the whole table, and exchanges nothing.
        """
        if idle_steps < 0:
            raise ValueError(f"idle_steps must be at least 0 (got {idle_steps})")
        return ops._evict_rows(self.weight.table.handle, idle_steps)

    def assign_rows(self, keys: Tensor, rows: Tensor) -> None:
        """Gives these keys finite rows, of shape [*keys.shape, width], and zero optimiser state."""
        table = self.weight.table
        with table.ranks.preparing():
            require_on_cpu("assign_rows", keys, rows)
            rows = rows.detach()
        table.ranks.call(ops._assign_rows, table.handle, keys, rows)

    def erase_rows(self, keys: Tensor) -> int:
        """Drops these keys wherever they are held, and returns how many rows this process lost."""
        table = self.weight.table
        with table.ranks.preparing():
            require_on_cpu("erase_rows", keys)
        return table.ranks.call(ops._erase_rows, table.handle, keys)

    def extra_repr(self) -> str:
        return str(self.embedding_dim)

    def _weight_for_kernels(self, input: Tensor) -> Tensor | None:
        return self._parameters["weight"]

    def _lookup(self, weight: Tensor, bags: Bags, features: int) -> Lookup:
        """Call it with the `__torch_function__` of subclasses off."""
        require_on_cpu("a keyed table", *bags)
        creates = self.training and weight.requires_grad and torch.is_grad_enabled()
        flags = CREATES_ROWS * creates | MEAN * (self.mode == "mean")
        return weight, bags, features, flags, self.padding_key

    def _pool(self, bags: Callable[[], Bags]) -> Tensor:
        require_eager_call()
        weight = self.weight
        with weight.table.ranks.preparing():
            own = bags()
            with torch._C.DisableTorchFunctionSubclass():
                lookup = self._lookup(weight, own, 1)
        return pool([lookup], weight.table.ranks)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and its like change the table's type. Only the empty `weight` leaves the host."""
        weight = self.weight
        moved = fn(weight.like().new_empty(1))
        if moved.is_cpu and moved.is_shared():
            raise RuntimeError("a keyed table cannot be in shared memory: spread it over a group")
        if moved.dtype != weight.table.dtype:
            weight.table.convert(moved.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            if torch._has_compatible_shallow_copy_type(weight, moved):
                weight.data = moved.new_empty(weight.shape)
            else:
                self.weight = KeyedWeight(weight.table, moved, weight.requires_grad)
        with self._without_weight():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        contents = self.weight.table.whole_contents()
        destination.update({prefix + name: part for name, part in contents._asdict().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "weight"]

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
        unknown: list[str] = []
        with self._without_weight():  # this runs the hooks first
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
            )
        names = {prefix + name: name for name in Contents._fields}
        unexpected_keys += [key for key in unknown if key not in names]
        entries = {name: state_dict[key] for key, name in names.items() if key in state_dict}
        if not entries:
            missing_keys += names
            return
        table = self.weight.table
        table.ranks.meet("load_state_dict")
        try:
            with table.ranks.preparing():
                contents = Contents.of(entries, table.width)
                contents = contents._replace(rows=contents.rows.to(table.dtype))
            table.load(contents, table.ranks.share, together=table.ranks)
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"the keyed table {prefix[:-1]!r} was not loaded: {error}")

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Lets `nn.Module` do its work on all else, such as what a subclass has added."""
        weight, self._parameters["weight"] = self.weight, None
        try:
            yield
        finally:
            self._parameters["weight"] = weight


class KeyedEmbedding(KeyedTable):
    """An `Embedding` on int64 keys, such as hashes, that makes a row when it first meets a key.

    The table lies in host memory, and is spread over the processes of `group`, by default over all
    that torch.distributed has. Each of those must then make every call, in the same order, with
    any number of keys. An error on one is raised on all, and changes nothing. `weight` is an empty
    parameter that stands for the table, and only `rankops_torch.optim` can step it.

    Args:
        width: The length of a row.
        seed: Seeds new rows, and stochastic rounding.
        init_scale: A new row is uniform in ±init_scale.
        max_rows: The most rows that this process may hold.
        rounding: That of a step on 16-bit weights.
        admit_after: A key gets its row in the training call that names it this often. Until then
            it reads as zeros, and its gradient is dropped.
        when_full: Whether a call that would pass `max_rows` fails, or drops the idlest rows.
        padding_key: A key that gets no row, and reads as zeros.
    """

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        """Returns [*input.shape, width]. Only training makes rows, as for `KeyedEmbeddingBag`."""
        rows = self._pool(lambda: single_ids(input))
        return rows if input.ndim == 1 else rows.view(*input.shape, self.embedding_dim)


class KeyedEmbeddingBag(KeyedTable):
    """An `EmbeddingBag` on int64 keys. It has the arguments of `KeyedEmbedding`, and two more.

    Args:
        mode: "sum" or "mean". A key without a row counts towards a mean; `padding_key` does not.
        include_last_offset: As in torch.nn.EmbeddingBag.
    """

    def __init__(
        self,
        width: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Unpack[KeyedOptions],
    ) -> None:
        require_choice("mode", mode, "sum", "mean")
        super().__init__(width, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @torch.compiler.disable
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns [bags, width]. In `eval()`, under `no_grad` or when frozen, it makes no rows."""
        return self._pool(lambda: bags_of(self, input, offsets, per_sample_weights))

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, mode={self.mode!r}"
