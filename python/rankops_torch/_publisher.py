"""A trainer's end of a feed."""

import os
import threading
from pathlib import Path

import torch
from torch import Tensor

from ._embedding_bag import EmbeddingBag
from ._keyed_embedding_bag import KeyedEmbeddingBag
from ._ranks import Group, Ranks, ops
from ._table import Table, locked


def on_host(source: Tensor | EmbeddingBag) -> Tensor:
    tensor = source.weight if isinstance(source, EmbeddingBag) else source
    if tensor.layout != torch.strided:
        raise TypeError(f"only dense tensors can be published (got {tensor.layout})")
    return tensor.detach().cpu()


class Publisher:
    """Writes versions of a model to a directory, which C++ servers follow with a `Subscriber`.

    Args:
        directory: It is made if need be. All processes must see the same one.
        bits: Of an element of a keyed table's rows: 8, 4, or 32 for floats. Tensors are sent as
            they are.
        group: That of the keyed modules. Each of its processes must add the same names.
    """

    def __init__(
        self, directory: str | os.PathLike[str], bits: int = 32, group: Group = None
    ) -> None:
        self._handle = ops._new_feed(os.fsencode(Path(directory).absolute()), bits)
        self._ranks = Ranks(group)
        self._lock = threading.Lock()
        self._tensors: list[Tensor | EmbeddingBag] = []
        self._tables: list[Table] = []

    def add(self, name: str, source: Tensor | EmbeddingBag | KeyedEmbeddingBag) -> None:
        """Lists a keyed module as a table, or a plain module or a tensor as a tensor.

        Each `publish` reads the values that they have then. A tensor must be the same on all
        processes, as those of DistributedDataParallel are. A name that is taken is an error.
        """
        with self._lock:
            if isinstance(source, KeyedEmbeddingBag):
                if source._ranks.group is not self._ranks.group:
                    raise ValueError(f"{name!r} is spread over another group than the publisher's")
                with source._table.lock:
                    ops._add_table(self._handle, name, source._table.handle)
                self._tables.append(source._table)
            elif isinstance(source, Tensor | EmbeddingBag):
                ops._add_tensor(self._handle, name, on_host(source))
                self._tensors.append(source)
            else:
                raise TypeError(
                    f"{name!r} must be a tensor or a table of rankops_torch (got a "
                    f"{type(source).__name__}); add a layer's named_parameters() one by one"
                )

    @torch.compiler.disable
    def publish(self) -> int:
        """Adds a version, and returns its number. Of keyed tables it writes what has changed.

        Every process must call it. It is all or nothing: if it raises on one process, for instance
        because a value is not finite, it raises on all, and the next version holds these changes.
        """
        with self._lock, locked(self._tables):
            with self._ranks.preparing():
                tensors = [on_host(source) for source in self._tensors]
            return self._ranks.call(ops._publish, self._handle, tensors)
