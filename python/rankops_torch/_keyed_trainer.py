"""The step of keyed tables."""

from typing import TYPE_CHECKING, Any

import torch

from ._bags import Bags, Gradient, Trainer, joined, sum_type
from ._ranks import Ranks, ops
from ._table import Table, integers, locked, pull, require_share

if TYPE_CHECKING:
    from ._keyed_embedding_bag import KeyedEmbeddingBag


class KeyedTrainer(Trainer):
    """The optimiser's state lies beside each row, so a new optimiser rebuilds the table."""

    module: "KeyedEmbeddingBag"

    def __init__(self, module: "KeyedEmbeddingBag", optimizer: str) -> None:
        self.table: Table = module._table
        self.ranks: Ranks = module._ranks
        with self.table.lock:
            self.table.fill(self.table.contents(), optimizer, 0)
            self.table.resumed = None
        super().__init__(module, optimizer)

    def state_dict(self) -> dict[str, Any]:
        self.require_current()
        with self.table.lock:
            return {"optimizer": self.optimizer, **self.table.optimizer_state()}

    def check(self, saved: dict[str, Any]) -> None:
        self.require_current()
        keys = saved.get("keys")
        if keys is None or keys.dtype != torch.int64 or keys.ndim != 1:
            raise ValueError(f"the state of {self.module} needs a list of int64 keys")
        self.require_state(saved, len(keys))
        require_share(list(saved["share"]), self.ranks)

    def load(self, saved: dict[str, Any]) -> None:
        copies = {name: saved[name].cpu().contiguous().clone() for name in ("keys", "state")}
        with self.table.lock:
            self.table.resumed = {"step": int(saved["step"]), "share": saved["share"], **copies}

    def gradient(self) -> Gradient:
        if self.kept:
            return joined(self.kept)
        no_bags = Bags(integers([]), integers([0]), None)
        return Gradient(no_bags, torch.empty(0, self.module.embedding_dim, device="cpu"))

    def holds_pull_of(self, gradient: Gradient) -> bool:
        """Whether pulling the gradient's keys would give just what the table has pulled already."""
        return self.table.pulled is not None and gradient.pull == self.table.pulls

    def add_to_pull(self, gradient: Gradient) -> None:
        pulled, self.table.pulled = self.table.pulled, None
        assert pulled is not None
        dtype, module = sum_type(self.table.dtype), self.module
        (_, offsets, weights), grad_output, _ = gradient
        weights = None if weights is None else weights.to(dtype)
        grad_output = grad_output.to(dtype)
        if self.ranks.size > 1:
            grad_output = grad_output / self.ranks.size
        bags = pulled.ids, offsets, weights, module.mode, module._padding_id
        ops._add_bag_gradient(pulled.grad_rows, *bags, grad_output)


def step_together(ranks: Ranks, settings: dict[KeyedTrainer, list[float]]) -> None:
    """Steps all tables for which any rank has kept a gradient, or none."""
    with locked(trainer.table for trainer in settings):
        with ranks.preparing():
            gradients = {trainer: trainer.gradient() for trainer in settings}
            for trainer in settings:
                trainer.table.resume()
        flags = ranks.any([[bool(t.kept), not t.holds_pull_of(g)] for t, g in gradients.items()])
        needs_pull = {t: stale for t, (used, stale) in zip(settings, flags, strict=True) if used}
        if not needs_pull:
            return
        requests = [
            (trainer.table, gradients[trainer].bags.ids, trainer.module.padding_key)
            for trainer, stale in needs_pull.items()
            if stale
        ]
        if requests:
            pull(ranks, requests, create=False)
        with ranks.preparing():
            for trainer in needs_pull:
                trainer.add_to_pull(gradients[trainer])
        handles = [trainer.table.handle for trainer in needs_pull]
        ranks.call(ops._push_tables, handles, [value for t in needs_pull for value in settings[t]])
