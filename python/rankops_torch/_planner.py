"""Lets torch.distributed.checkpoint load keyed tables, whose sizes only the checkpoint knows."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, TensorStorageMetadata

from ._table import Contents


def _resize_keyed_entries(entries: object, path: str, metadata: Metadata) -> None:
    if isinstance(entries, list):
        for place, each in enumerate(entries):
            _resize_keyed_entries(each, f"{path}{place}.", metadata)
    if not isinstance(entries, MutableMapping):
        return
    for key, value in list(entries.items()):
        _resize_keyed_entries(value, f"{path}{key}.", metadata)
        prefix, dot, name = str(key).rpartition(".")
        is_keyed = all(prefix + dot + sibling in entries for sibling in ("keys", "share"))
        stored = metadata.state_dict_metadata.get(f"{path}{key}")
        if (
            is_keyed
            and name in (*Contents._fields, "state")
            and isinstance(stored, TensorStorageMetadata)
        ):
            entries[key] = torch.empty(stored.size, dtype=value.dtype, device="cpu")


class LoadPlanner(DefaultLoadPlanner):
    """The `planner` for torch.distributed.checkpoint.load of a model that has keyed tables.

    It gives the entries of keyed tables, and of their optimisers, the sizes that were saved.
    """

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if metadata is not None:
            _resize_keyed_entries(state_dict, "", metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)
