"""The parameter that stands for a keyed table, and its gradient."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ._library import ops
from ._table import Table

Function = Callable[..., Any]

_MOST_PARTS = 32  # Each holds the memory of its forward pass. They are summed only when needed.

# These need not return a tensor, but would read or write the elements, or would never be called.
_REFUSED = {"tolist", "numpy", "__array__", "__setitem__", "data", "grad"}
_REFUSED |= {"register_hook", "register_post_accumulate_grad_hook"}


def _name_of(function: Function) -> str:
    """That of the attribute, if it is a getter or a setter."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    return getattr(owner, "__name__", name) if name in ("__get__", "__set__") else name


def _holds_tensor(result: object) -> bool:
    if isinstance(result, tuple | list):
        return any(map(_holds_tensor, result))
    return isinstance(result, Tensor)


class _Guarded(Tensor):
    """A tensor that tells its type, its shape and their like, but keeps its elements to itself."""

    @classmethod
    def _refuse(cls, name: str) -> NoReturn:
        raise NotImplementedError

    @classmethod
    def _allows(cls, name: str, args: Sequence[Any]) -> bool:
        return name == "requires_grad_"

    @classmethod
    def _derived(cls, tensor: Tensor) -> Tensor:
        """What `detach` returns."""
        return tensor.as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name == "detach":
                return cls._derived(function(*args, **kwargs))
            if name == "backward" or cls._allows(name, args):  # it may be among the `inputs`
                return function(*args, **kwargs)
            writes = name.endswith("_") and not name.endswith("__") or name.startswith("__i")
            if writes or name in _REFUSED or "out" in kwargs:
                cls._refuse(name)
            try:
                result = function(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError):  # such as for its shape
                cls._refuse(name)
            if _holds_tensor(result):
                cls._refuse(name)
            return result


class _StandIn(_Guarded):
    """The empty tensor in the place of a table's rows."""

    @classmethod
    def _refuse(cls, name: str) -> NoReturn:
        raise RuntimeError(
            f"the weight of a keyed table only stands for its rows, so `{name}` cannot use it. "
            "Train the table with an optimiser of rankops_torch.optim, and give anything else "
            "rankops_torch.dense_parameters(model)"
        )

    @classmethod
    def _derived(cls, tensor: Tensor) -> Tensor:
        return tensor.as_subclass(_StandIn)


class _SpreadGradient(_Guarded):
    """One process's terms of a gradient, which a step adds to those of the others."""

    @classmethod
    def _refuse(cls, name: str) -> NoReturn:
        raise RuntimeError(
            "each process holds only its own terms of a spread table's gradient, so they can be "
            f"zeroed or scaled, but `{name}` cannot use them. Clip with ro.clip_grad_norm_; "
            "train in bfloat16 or float32, which need no GradScaler; and give anything else "
            "ro.dense_parameters(model)"
        )

    @classmethod
    def _allows(cls, name: str, args: Sequence[Any]) -> bool:
        name = name.removeprefix("_foreach_")
        if name in ("mul_", "div_", "__imul__", "__idiv__", "__itruediv__"):
            return len(args) == 2 and (
                isinstance(args[1], int | float)
                or (type(args[1]) is Tensor and args[1].numel() == 1)
            )
        return name in ("zero_", "requires_grad_")

    def __repr__(self, **_: object) -> str:
        return f"this process's terms of a keyed table's gradient, of shape {list(self.shape)}"


class KeyedWeight(_StandIn, nn.Parameter):
    """An empty parameter that owns a keyed table. Its `grad` has a row for each distinct key."""

    table: Table
    _parts: list[tuple[Tensor, Tensor]]  # the keys and values of each backward pass
    _may_be_zeroed: bool  # the first part has been handed out

    def __new__(cls, table: Table, like: Tensor, requires_grad: bool) -> "KeyedWeight":
        """`like` has the table's type, and lies on the device that the model is on."""
        weight = Tensor._make_subclass(cls, like.new_empty(0, table.width), requires_grad)
        weight.table, weight._parts, weight._may_be_zeroed = table, [], False
        return weight

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return KeyedWeight, (self.table, self.like(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "KeyedWeight":
        return KeyedWeight(deepcopy(self.table, memo), self.like(), self.requires_grad)

    def __repr__(self, **_: object) -> str:
        return f"Parameter standing for a keyed table of width {self.table.width}"

    def ndimension(self) -> NoReturn:
        """`nn.init.orthogonal_` asks this, and would then skip an empty tensor in silence."""
        self._refuse("ndimension")

    def like(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @property
    def grad(self) -> Tensor | None:
        gradient = self.gradient()
        if gradient is None:
            return None
        self._may_be_zeroed = True
        return (
            gradient[1].as_subclass(_SpreadGradient) if self.table.ranks.size > 1 else gradient[1]
        )

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        if values is None:
            self._parts, self._may_be_zeroed = [], False
            return
        gradient = self.gradient()
        if gradient is None or values.shape != gradient[1].shape or not values.is_cpu:
            raise RuntimeError(
                "a keyed table's grad has a row for each key of its backward passes, so only None "
                "or a CPU tensor of the same shape can replace it"
            )
        with torch._C.DisableTorchFunctionSubclass():
            self._parts = [(gradient[0], values.detach().to(gradient[1].dtype))]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def add_gradient(self, keys: Tensor, values: Tensor) -> None:
        if self._may_be_zeroed:
            self._drop_zeroed_keys()
        self._parts.append((keys, values))
        if len(self._parts) > _MOST_PARTS:
            self.gradient()

    def gradient(self) -> tuple[Tensor, Tensor] | None:
        """The distinct keys of all backward passes, and their sums."""
        if len(self._parts) > 1:
            keys, values = zip(*self._parts, strict=True)
            self._parts = [ops._sum_by_key(torch.cat(keys), torch.cat(values))]
        return self._parts[0] if self._parts else None

    def gradient_to_step(self) -> tuple[Tensor, Tensor] | None:
        """The same, but without the keys that `grad.zero_()` has left behind."""
        if self._may_be_zeroed:
            self._drop_zeroed_keys()
        return self.gradient()

    def no_gradient(self) -> tuple[Tensor, Tensor]:
        """A gradient of no keys, with which a process takes part in a collective call."""
        dtype = torch.promote_types(self.table.dtype, torch.float)
        keys = torch.empty(0, dtype=torch.int64, device="cpu")
        return keys, keys.new_empty(0, self.table.width, dtype=dtype)

    def _drop_zeroed_keys(self) -> None:
        """After `grad.zero_()` no key has a gradient, as no row has in a sparse tensor."""
        values = self._parts[0][1]
        if not values[:1].any() and not values.any():
            self._parts[0] = self.no_gradient()
        self._may_be_zeroed = False
