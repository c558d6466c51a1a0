"""The arguments of one device's step. src/steps.hpp and src/step.cpp are the other end."""

from typing import Any

import torch
from torch import Tensor

from ._keyed_weight import KeyedWeight
from ._library import ops
from ._ranks import Ranks


class Step:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.is_spread = ranks, ranks.size > 1
        self.weights: list[Tensor] = []
        self.grads: list[Tensor] = []
        self.states: list[dict[str, Any]] = []
        self.numbers: list[int] = []
        self.tables: list[Tensor] = []
        self.keyed_grads: list[Tensor] = []
        self.keyed_numbers: list[int] = []

    def add(
        self, weight: Tensor, grad: Tensor, state: dict[str, Any], place: int, group: int
    ) -> None:
        self.weights.append(weight)
        self.grads.append(grad)
        self.states.append(state)
        self.numbers += place, group, state["step"] + 1, vars(weight).get("rounding") == "nearest"

    def add_table(self, weight: KeyedWeight, group: int) -> None:
        """A spread table takes part also without a gradient, since another process may have one."""
        gradient = weight.gradient_to_step()
        if gradient is not None or self.is_spread:
            self.tables.append(weight.table.handle)
            self.keyed_grads += gradient or weight.no_gradient()
            self.keyed_numbers += group, gradient is not None

    def take(self, optimizer: str, settings: list[float]) -> None:
        if not self.weights and not self.tables:
            return
        plain = self.weights, [state["state"] for state in self.states], self.grads, self.numbers
        keyed = self.tables, self.keyed_grads, self.keyed_numbers
        self.ranks.call(ops._step.default, optimizer, settings, *plain, *keyed)
        torch.autograd.graph.increment_version(self.weights)
        for state in self.states:
            state["step"] += 1
