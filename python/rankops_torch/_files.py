"""Checkpoints and feeds, which C++ programs read too."""

import os
import threading
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ._collection import EmbeddingBagCollection
from ._keyed import KeyedTable
from ._keyed_weight import KeyedWeight
from ._library import ops
from ._optimizer import Optimizer
from ._plain import PlainTable
from ._ranks import ALONE, Group, Ranks

Directory: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = tuple[str, Tensor | nn.Module | Optimizer]


def encoded(directory: Directory) -> bytes:
    return os.fsencode(Path(directory).absolute())


def on_host(name: str, tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise TypeError(f"only dense tensors can be stored (got {tensor.layout} for {name!r})")
    return tensor.detach().cpu()


def handle_of(name: str, weight: KeyedWeight, ranks: Ranks) -> Tensor:
    if weight.table.ranks.group is not ranks.group:
        raise ValueError(f"{name!r} is spread over another group than the one that stores it")
    return weight.table.handle


def weight_of(source: Tensor | PlainTable | KeyedTable) -> Tensor:
    return source if isinstance(source, Tensor) else source.weight


class Entries:
    """The tensors and tables that a checkpoint's sources have now."""

    def __init__(self, sources: list[Source], ranks: Ranks) -> None:
        self.tensors: list[tuple[str, Tensor]] = []
        self.tables: list[tuple[str, KeyedWeight]] = []
        self.buffers: list[int] = []  # their places among the tensors
        self.optimizers: list[tuple[str, Optimizer, dict[str, Tensor]]] = []
        self.seen: set[Tensor] = set()
        for name, source in sources:
            if isinstance(source, Optimizer):
                stored = source._as_tensors()
                self.optimizers.append((name, source, stored))
                self.tensors += [(f"{name}.{key}", tensor) for key, tensor in stored.items()]
            elif isinstance(source, nn.Module):
                self.add_module(name, source)
            else:
                self.add_tensor(name, source)
        self.names = [name for name, _ in (*self.tensors, *self.tables)]
        self.handles = [handle_of(name, weight, ranks) for name, weight in self.tables]
        self.on_host = [on_host(name, tensor) for name, tensor in self.tensors]

    def add_tensor(self, name: str, tensor: Tensor) -> None:
        self.seen.add(tensor)
        if isinstance(tensor, KeyedWeight):
            self.tables.append((name, tensor))
        else:
            self.tensors.append((name, tensor))

    def add_module(self, name: str, module: nn.Module) -> None:
        """Wrappers add nothing to a name, and a tied weight is listed under its first."""
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return self.add_module(name, module.module)
        if (compiled := module._modules.get("_orig_mod")) is not None:
            return self.add_module(name, compiled)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(f"{name!r} has extra state, which a Checkpoint cannot store")
        prefix = f"{name}." if name else ""
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is None or tensor in self.seen or key in module._non_persistent_buffers_set:
                continue
            if key in module._buffers:
                self.buffers.append(len(self.tensors))
            self.add_tensor(name if isinstance(tensor, KeyedWeight) else prefix + key, tensor)
        for key, child in module.named_children():
            self.add_module(prefix + key, child)
        return None

    def completed(self) -> "Entries":
        """Raises if an optimiser's state would be left out, because it lies in a table that is."""
        for name, optimizer, _ in self.optimizers:
            if not self.seen.issuperset(optimizer._current_tables()):
                raise ValueError(f"{name!r} keeps its state in keyed tables: add their modules too")
        return self

    def take_buffers_of_first(self, ranks: Ranks) -> None:
        """Running statistics differ between processes. The habit is to save the first one's."""
        if ranks.size == 1:
            return
        own = [self.on_host[place] for place in self.buffers]
        described = ranks.gather_numbers([len(own), sum(each.nbytes for each in own)])
        if not own or described != [described[0]] * ranks.size:
            return  # the save then names the entry that differs
        flat = [each.flatten()[: each.numel() * (ranks.rank == 0)].contiguous() for each in own]
        lengths = [[each.numel() * (rank == 0) for each in own] for rank in range(ranks.size)]
        for place, first in zip(self.buffers, ranks.joined(flat, lengths), strict=True):
            self.on_host[place] = first.view(self.on_host[place].shape)

    def call(self, ranks: Ranks, verb: str, path: bytes) -> list[str]:
        places = ranks.call(ops._use_checkpoint, verb, path, self.names, self.on_host, self.handles)
        return [self.names[place] for place in places]

    def write_back(self) -> None:
        """After a load, which has written to the host's memory behind PyTorch's back."""
        for (_, tensor), loaded in zip(self.tensors, self.on_host, strict=True):
            if not tensor.is_cpu:
                tensor.detach().copy_(loaded)
            torch.autograd.graph.increment_version(tensor)
        for _, optimizer, stored in self.optimizers:
            optimizer._take_numbers(stored)


class Checkpoint:
    """Saves and loads in the library's own format, which any number of processes and C++ can load.

    Each process writes its own share of the keyed tables, so nothing is gathered. Every process of
    `group` must add the same names, and make every other call. All succeed, or all raise an error.
    """

    def __init__(self, group: Group = None) -> None:
        self._ranks = Ranks(group)
        self._sources: list[Source] = []
        self._names: set[str] = set()

    def add(self, name: str, source: Tensor | nn.Module | Optimizer) -> None:
        """Lists a tensor, a module or an optimiser of `rankops_torch.optim`, as it will be then.

        A module's entries are named "name.path". A keyed table holds its optimiser's state, so an
        optimiser needs its keyed modules listed too. Tensors and parameters must be the same on all
        processes; of a module's buffers, those of the first process are saved.
        """
        if not isinstance(source, Tensor | nn.Module | Optimizer):
            raise TypeError(
                f"{name!r} must be a tensor, a module or an optimiser of rankops_torch.optim "
                f"(got a {type(source).__module__}.{type(source).__name__})"
            )
        entries = Entries([(name, source)], self._ranks)
        entries.call(ALONE, "add", b"")
        if taken := self._names.intersection(entries.names):
            raise ValueError(f"{min(taken)!r} clashes with an entry of that name")
        self._names.update(entries.names)
        self._sources.append((name, source))

    def save(self, directory: Directory, replace: bool = False) -> None:
        """Replaces the checkpoint in `directory`, which it makes if need be, all or nothing.

        NaN is an error. So is a save that would lose what is stored, unless `replace` is set: an
        entry that would vanish, or a table that would change its optimiser or go back in steps.
        """
        with self._ranks.preparing():
            entries, path = Entries(self._sources, self._ranks).completed(), encoded(directory)
        entries.take_buffers_of_first(self._ranks)
        entries.call(self._ranks, "replace" if replace else "save", path)

    def load(self, directory: Directory) -> None:
        """Fills the entries. It verifies all first, so an error has changed nothing."""
        self._load("load", directory, self._sources)

    def warm_start(self, directory: Directory) -> list[str]:
        """Loads weights alone, in any real type, and returns the names that are not stored.

        Optimisers are left out, and keyed tables have no optimiser state afterwards.
        """
        weights = [each for each in self._sources if not isinstance(each[1], Optimizer)]
        return self._load("warm_start", directory, weights)

    def _load(self, verb: str, directory: Directory, sources: list[Source]) -> list[str]:
        with self._ranks.preparing():
            entries, path = Entries(sources, self._ranks).completed(), encoded(directory)
        not_stored = entries.call(self._ranks, verb, path)
        entries.write_back()
        return not_stored


class Publisher:
    """Writes versions of a model to a directory, which C++ servers follow with a `Subscriber`.

    Args:
        directory: It is made if need be. All processes must see the same one.
        bits: Of an element of a keyed table's rows: 8, 4, or 32 for floats. Tensors are sent as
            they are.
        group: That of the keyed modules. Each of its processes must add the same names.
        replace: Lets the first version replace another model, or a much larger one.
    """

    def __init__(
        self, directory: Directory, bits: int = 32, group: Group = None, replace: bool = False
    ) -> None:
        self._handle = ops._new_feed(encoded(directory), bits, replace)
        self._ranks = Ranks(group)
        self._lock = threading.Lock()
        self._tensors: list[tuple[str, Tensor | PlainTable | KeyedTable]] = []

    def add(
        self, name: str, source: Tensor | PlainTable | KeyedTable | EmbeddingBagCollection
    ) -> None:
        """Lists a keyed module as a table, and a plain module or a tensor as a tensor.

        The tables of a collection are listed so, as "name.table". Each `publish` reads the values
        that they have then. A tensor must be the same on all processes, as those of
        DistributedDataParallel are. A name that is taken is an error.
        """
        if isinstance(source, EmbeddingBagCollection):
            tables: Any = source.embedding_bags
            for key, table in tables.items():
                self.add(f"{name}.{key}", table)
            return
        if not isinstance(source, Tensor | PlainTable | KeyedTable):
            raise TypeError(
                f"{name!r} must be a tensor or a table of rankops_torch (got a "
                f"{type(source).__name__}); add a layer's named_parameters() one by one"
            )
        weight = weight_of(source)
        with self._lock:
            if isinstance(weight, KeyedWeight):
                ops._add_table(self._handle, name, handle_of(name, weight, self._ranks))
            else:
                ops._add_tensor(self._handle, name, on_host(name, weight))
                self._tensors.append((name, source))

    @torch.compiler.disable
    def publish(self) -> int:
        """Adds a version, and returns its number. Of keyed tables it writes what has changed.

        Every process must call it. It is all or nothing: if it raises on one process, for instance
        because a value is not finite, it raises on all, and the next version holds these changes.
        """
        with self._lock:
            with self._ranks.preparing():
                tensors = [on_host(name, weight_of(source)) for name, source in self._tensors]
            return self._ranks.call(ops._publish, self._handle, tensors)
