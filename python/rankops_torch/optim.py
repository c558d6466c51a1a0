"""Optimisers for any parameters, and the only ones that can step a keyed table.

A step changes the rows that have a gradient, and their state, which starts at zero. With a dense
gradient those are all rows. `weight_decay` is decoupled, as in AdamW: it first multiplies those
rows by 1 − lr · weight_decay.

In place of parameters an optimiser also takes modules, which stand for the tables of this package
in them. `step()` then clears those tables' gradients.
"""

from ._optimizer import Optimizer, Parameters

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "RowwiseAdagrad"]


class SGD(Optimizer):
    """w −= lr · g"""

    _name, _fields = "Sgd", ("lr", "weight_decay")

    def __init__(self, params: Parameters, lr: float = 1e-3, *, weight_decay: float = 0) -> None:
        super().__init__(params, lr=lr, weight_decay=weight_decay)


class Adagrad(Optimizer):
    """a += g²; w −= lr · g / (√a + eps)"""

    _name, _fields = "Adagrad", ("lr", "eps", "weight_decay")

    def __init__(
        self, params: Parameters, lr: float = 1e-2, *, eps: float = 1e-10, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay)


class RowwiseAdagrad(Optimizer):
    """Adagrad with one number of state for each row, which sums the row's mean of g²."""

    _name, _fields = "RowwiseAdagrad", ("lr", "eps", "weight_decay")

    def __init__(
        self, params: Parameters, lr: float = 1e-2, *, eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay)


class Adam(Optimizer):
    """AdamW on the rows that have a gradient. It corrects its bias by the parameter's step."""

    _name, _fields = "Adam", ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class Ftrl(Optimizer):
    """FTRL-Proximal, whose `l1` sets weights to exactly zero."""

    _name, _fields = "Ftrl", ("lr", "l1", "l2", "beta")

    def __init__(
        self, params: Parameters, lr: float, *, l1: float = 0, l2: float = 0, beta: float = 1
    ) -> None:
        super().__init__(params, lr=lr, l1=l1, l2=l2, beta=beta)
