"""Optimisers for the tables of `EmbeddingBag` and `KeyedEmbeddingBag`.

Each takes modules where PyTorch's take parameters: a list of them, or of groups such as
`{"params": [module], "lr": 0.1}`. Any other module stands for the tables inside it. A step changes
only the rows that have a gradient, and their state, which starts at zero. `weight_decay` is
decoupled, as in AdamW: it first multiplies those rows by 1 − lr · weight_decay.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from ._bags import BagModule, Trainer, ops
from ._embedding_bag import EmbeddingBag, PlainTrainer
from ._keyed_embedding_bag import KeyedEmbeddingBag
from ._keyed_trainer import KeyedTrainer, step_together
from ._ranks import Ranks

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "RowwiseAdagrad"]

_Modules: TypeAlias = nn.Module | Iterable[nn.Module] | Iterable[dict[str, Any]]


def _tables_in(modules: nn.Module | Iterable[nn.Module]) -> Iterator[BagModule]:
    for module in [modules] if isinstance(modules, nn.Module | Tensor) else modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"this optimiser takes modules (got a {type(module).__name__})")
        tables = [inner for inner in module.modules() if isinstance(inner, BagModule)]
        if not tables:
            raise TypeError(f"there is no table of rankops_torch in {type(module).__qualname__}")
        yield from tables


def _require_one_process(module: BagModule) -> None:
    if isinstance(module, EmbeddingBag) and module._anchor.requires_grad and Ranks().size > 1:
        raise RuntimeError(
            f"each process would train its own copy of {module}, and they would drift apart; "
            "use KeyedEmbeddingBag, which spreads one table over them"
        )


def _require_steppable_together(modules: list[BagModule]) -> None:
    if len({id(m._ranks.group) for m in modules if isinstance(m, KeyedEmbeddingBag)}) > 1:
        raise ValueError("keyed modules of different process groups need an optimiser each")
    tables = [m.weight.data_ptr() for m in modules if isinstance(m, EmbeddingBag)]
    if any(tables.count(address) > 1 for address in set(tables) - {0}):
        raise ValueError("two modules share one weight; call one module twice instead")


class _Optimizer(torch.optim.Optimizer):
    _name: ClassVar[str]  # in C++
    _fields: ClassVar[tuple[str, ...]]  # the keys of a group, in the order of that struct's fields

    def __init__(self, modules: _Modules, **defaults: object) -> None:
        self._trainers: dict[Tensor, Trainer] = {}  # by the tensor that stands in param_groups
        groups: Any = [modules] if isinstance(modules, nn.Module) else modules
        super().__init__(groups, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainers": self._trainers}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes over the tables in `param_group["params"]`, from any optimiser that has them."""
        modules = list(dict.fromkeys(_tables_in(param_group["params"])))
        self._settings(self.defaults | param_group)
        for module in modules:
            _require_one_process(module)
        held = [trainer.module for trainer in self._trainers.values()]
        _require_steppable_together(list(dict.fromkeys(held + modules)))
        super().add_param_group(param_group | {"params": [module._anchor for module in modules]})
        for module in modules:
            self._trainers[module._anchor] = module._new_trainer(self._name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets all that backward passes have kept."""
        for trainer in self._trainers.values():
            trainer.kept.clear()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step with the sum of all that backward passes have kept, and forgets that.

        A gradient that is NaN or huge raises an error, changes no table, and is forgotten too. On
        CUDA the tables that come before it have then been stepped. With keyed modules, every
        process of their group must call this, and an error on one is raised on all.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step_tables()
        finally:
            self.zero_grad()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch. For a keyed module it holds a copy of this process's share."""
        states = [trainer.state_dict() for trainer in self._trainers.values()]
        return super().state_dict() | {"state": dict(enumerate(states))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in PyTorch, before or after the modules' own. If it raises, nothing has changed."""
        states = state_dict["state"]
        if list(states) != list(range(len(self._trainers))) or not all(
            "optimizer" in saved for saved in states.values()
        ):
            raise ValueError(f"this is not the state of {len(self._trainers)} rankops_torch tables")
        pairs = list(zip(self._trainers.values(), states.values(), strict=True))
        for trainer, saved in pairs:
            trainer.check(saved)
        super().load_state_dict(state_dict | {"state": {}})
        for trainer, saved in pairs:
            trainer.load(saved)

    def _settings(self, group: dict[str, Any]) -> list[float]:
        """The fields of the C++ struct. It raises if one of them is out of range."""
        settings: list[float] = []
        for key in self._fields:
            values = group[key]
            settings += map(float, (values[0], values[1]) if key == "betas" else [values])
        ops._state_shape(self._name, settings, [0, 0])
        return settings

    def _step_tables(self) -> None:
        spread = [t for t in self._trainers.values() if isinstance(t, KeyedTrainer)]
        ranks = spread[0].ranks if spread else None
        plain: dict[PlainTrainer, list[float]] = {}
        keyed: dict[KeyedTrainer, list[float]] = {}
        with ranks.preparing() if ranks else nullcontext():
            for group in self.param_groups:
                settings = self._settings(group)
                for trainer in map(self._trainers.__getitem__, group["params"]):
                    trainer.require_current()
                    _require_one_process(trainer.module)
                    if isinstance(trainer, KeyedTrainer):
                        keyed[trainer] = settings
                    elif isinstance(trainer, PlainTrainer) and trainer.kept:
                        plain[trainer] = settings
            # The first step checks its own gradient. The others must not fail after it.
            for later in list(plain)[0 if keyed else 1 :]:
                later.check_gradient()
        if ranks:
            step_together(ranks, keyed)
        for each, settings in plain.items():
            each.step(settings)


class SGD(_Optimizer):
    """w −= lr · g"""

    _name, _fields = "Sgd", ("lr", "weight_decay")

    def __init__(self, modules: _Modules, lr: float = 1e-3, *, weight_decay: float = 0) -> None:
        super().__init__(modules, lr=lr, weight_decay=weight_decay)


class Adagrad(_Optimizer):
    """a += g²; w −= lr · g / (√a + eps)"""

    _name, _fields = "Adagrad", ("lr", "eps", "weight_decay")

    def __init__(
        self, modules: _Modules, lr: float = 1e-2, *, eps: float = 1e-10, weight_decay: float = 0
    ) -> None:
        super().__init__(modules, lr=lr, eps=eps, weight_decay=weight_decay)


class RowwiseAdagrad(_Optimizer):
    """Adagrad with one number of state for each row, which sums the row's mean of g²."""

    _name, _fields = "RowwiseAdagrad", ("lr", "eps", "weight_decay")

    def __init__(
        self, modules: _Modules, lr: float = 1e-2, *, eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__(modules, lr=lr, eps=eps, weight_decay=weight_decay)


class Adam(_Optimizer):
    """AdamW on the rows that have a gradient. It corrects its bias by the table's step."""

    _name, _fields = "Adam", ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        modules: _Modules,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(modules, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class Ftrl(_Optimizer):
    """FTRL-Proximal, whose `l1` sets weights to exactly zero."""

    _name, _fields = "Ftrl", ("lr", "l1", "l2", "beta")

    def __init__(
        self, modules: _Modules, lr: float, *, l1: float = 0, l2: float = 0, beta: float = 1
    ) -> None:
        super().__init__(modules, lr=lr, l1=l1, l2=l2, beta=beta)
