"""All that the optimisers of optim.py share: their parameters, their state and their step."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from ._keyed_weight import KeyedWeight
from ._library import ops
from ._parameters import tables_in
from ._plain import is_capturing, new_table
from ._ranks import ALONE, Ranks
from ._step import Step
from ._table import Table

Parameters: TypeAlias = (
    nn.Module | Iterable[Tensor | tuple[str, Tensor] | nn.Module] | Iterable[dict[str, Any]]
)
State: TypeAlias = dict[str, Any]


def _sum_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.double else torch.float


def _note_version(versions: dict[int, int], table: Tensor) -> None:
    versions[id(table)] = table._version


class Optimizer(torch.optim.Optimizer):
    state: defaultdict[Tensor, State]
    _name: ClassVar[str]  # in C++
    _fields: ClassVar[tuple[str, ...]]  # the keys of a group, in the order of that struct's fields

    def __init__(self, params: Parameters, **defaults: object) -> None:
        self._of_modules: list[Tensor] = []  # the tables that were given as modules
        self._versions: dict[int, int] = {}  # those of the plain ones at their last backward pass
        self._ranks: Ranks = ALONE  # of the keyed tables
        groups: Any = [params] if isinstance(params, nn.Module) else params
        super().__init__(groups, defaults)

    def __getstate__(self) -> State:
        return self._attributes(Table.whole_state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimizer":
        other = memo[id(self)] = type(self).__new__(type(self))
        other.__setstate__(copy.deepcopy(self._attributes(Table.own_state), memo))
        return other

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_of_modules" not in state:  # `load_state_dict` calls this too
            return
        self._versions, self._ranks = {}, ALONE
        for table in self._of_modules:
            self._watch(table)
        for weight in self._keyed_weights():
            saved = self.state[weight]
            self._take_over(weight)
            weight.table.load_state(saved)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch. It takes keyed tables over from any optimiser that has them."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("the parameters must be in a list, as the order of a set changes")
        params: list[Any] = []
        of_modules: dict[Tensor, None] = {}
        for each in [given] if isinstance(given, nn.Module | Tensor) else given:
            if not isinstance(each, nn.Module):
                params.append(each)
                continue
            tables = tables_in(each)
            if not tables:
                raise TypeError(f"there is no table of rankops_torch in {type(each).__qualname__}")
            params += [table for table in tables if table not in of_modules]
            of_modules |= dict.fromkeys(tables)
        ops._state_shape(self._name, self._settings(self.defaults | param_group), [0, 0])
        bare = [each[1] if isinstance(each, tuple) else each for each in params]
        keyed = [each for each in bare if isinstance(each, KeyedWeight)]
        if len({id(weight.table.ranks.group) for weight in self._keyed_weights() + keyed}) > 1:
            raise ValueError("keyed modules of different process groups need an optimiser each")

        super().add_param_group(param_group | {"params": params})
        self._of_modules += of_modules
        for table in of_modules:
            self._watch(table)
        for parameter in bare:
            if isinstance(parameter, KeyedWeight):
                self._take_over(parameter)
            elif parameter.requires_grad or parameter in of_modules:
                self._state_of(parameter)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none=False)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None  # without looking, for which keyed gradients would be summed
        return None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps all parameters that have a gradient.

        A gradient that is NaN or huge raises an error, and changes no parameter. On CUDA those that
        come before it have then been stepped. With keyed tables, every process of their group must
        call this, and an error on one is raised on all.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                self._step()
        finally:
            for table in self._of_modules:
                table.grad = None
            self._versions.clear()
        return loss

    def state_dict(self) -> State:
        """As in PyTorch. With a spread table every process must call it, and gets all state."""
        own = self.state
        self.state = self._attributes(Table.whole_state)["state"]
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: State) -> None:
        """As in PyTorch, before or after the modules' own. If it raises, nothing has changed."""
        # PyTorch would cast keys and state to their parameter's type. So the states are taken out
        # after the caller's hooks have seen them, and put in place before the later hooks run.
        states: dict[Tensor, State] = {}

        def take_out(_: object, saved: State) -> State:
            states.update(self._checked_states(saved))
            return saved | {"state": {}}

        def put_in_place(_: object) -> None:
            for parameter, saved in states.items():
                self._load_state(parameter, saved)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in_place, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _settings(self, group: dict[str, Any]) -> list[float]:
        """The fields of the C++ struct, filled up to five."""
        settings: list[float] = []
        for key in self._fields:
            values = group[key]
            settings += map(float, (values[0], values[1]) if key == "betas" else [values])
        return settings + [0.0] * (5 - len(settings))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _keyed_weights(self) -> list[KeyedWeight]:
        return [each for each in self._parameters() if isinstance(each, KeyedWeight)]

    def _current_tables(self) -> list[KeyedWeight]:
        """The keyed weights. It raises if one of their tables no longer holds our state."""
        weights = self._keyed_weights()
        for weight in weights:
            self._require_current(weight)
        return weights

    def _require_current(self, weight: KeyedWeight) -> None:
        if weight.table.optimizer is None or weight.table.optimizer() is not self:
            raise RuntimeError("a newer optimiser has taken over a keyed table of this one")

    def _take_over(self, weight: KeyedWeight) -> None:
        """The state lies beside each row, so this rebuilds the table."""
        ops._restart_optimizer(weight.table.handle, self._name)
        weight.table.optimizer = weakref.ref(self)
        self.state[weight] = {"optimizer": self._name}
        self._ranks = weight.table.ranks

    def _watch(self, table: Tensor) -> None:
        """Lets `step` notice a second optimiser that has this table from `model.parameters()`."""
        if isinstance(table, KeyedWeight):
            return  # no other can write to it
        is_trained = table.requires_grad
        note = partial(_note_version, self._versions)
        hook = table.requires_grad_().register_post_accumulate_grad_hook(note)  # even if frozen
        table.requires_grad_(is_trained)
        weakref.finalize(self, hook.remove)

    def _state_shape(self, shape: Iterable[int]) -> list[int]:
        return ops._state_shape(self._name, [1.0], list(shape))

    def _state_of(self, parameter: Tensor) -> State:
        """That of any but a keyed table. It follows the parameter's device and type."""
        state, dtype = self.state[parameter], _sum_type(parameter.dtype)
        if not state:
            zeros = new_table(self._state_shape(parameter.shape), parameter.device, dtype).zero_()
            state.update(optimizer=self._name, step=0, state=zeros)
        own = state["state"]
        if own.dtype is not dtype or not (own.is_cpu and parameter.is_cpu):
            state["state"] = own.to(parameter.device, dtype)
        return state

    def _attributes(self, state_of: Callable[[Table], State]) -> State:
        """All that a copy needs, with the states that lie in keyed tables."""
        states = copy.copy(self.state)
        for weight in self._current_tables():
            states[weight] = {"optimizer": self._name, **state_of(weight.table)}
        return super().__getstate__() | {"state": states, "_of_modules": self._of_modules}

    def _checked_states(self, state_dict: State) -> dict[Tensor, State]:
        groups, parameters = state_dict["param_groups"], self._parameters()
        numbers = [number for group in groups for number in group["params"]]
        refusal = (
            f"this is not the state of {len(parameters)} parameters of a {type(self).__name__}"
        )
        if len(numbers) != len(parameters):
            raise ValueError(refusal)
        states: dict[Tensor, State] = {}
        for number, parameter in zip(numbers, parameters, strict=True):
            # torch.distributed.checkpoint loads what is no tensor under the number's text.
            saved = state_dict["state"].get(number, {}) | state_dict["state"].get(str(number), {})
            if not saved and not isinstance(parameter, KeyedWeight):
                if parameter in self.state:
                    states[parameter] = {}
                continue
            if not saved.keys() >= {"optimizer", "step", "state"}:
                raise ValueError(refusal)
            self._check_state(number, parameter, saved)
            states[parameter] = saved
        if not all(group.keys() >= set(self._fields) for group in groups):
            raise ValueError(refusal)
        return states

    def _check_state(self, number: object, parameter: Tensor, saved: State) -> None:
        if saved["optimizer"] != self._name:
            raise ValueError(f"the state is that of {saved['optimizer']}, not of {self._name}")
        table = list(parameter.shape)
        if isinstance(parameter, KeyedWeight):
            self._require_current(parameter)
            keys = saved.get("keys")
            if keys is None or keys.dtype != torch.int64 or keys.ndim != 1:
                raise ValueError(f"the state of parameter {number} needs a list of int64 keys")
            ops._require_share(list(saved["share"]), parameter.table.ranks.share)
            table = [len(keys), parameter.table.width]
        shape, got = self._state_shape(table), list(saved["state"].shape)
        if got != shape:
            raise ValueError(f"the state of parameter {number} must have shape {shape} (got {got})")
        if saved["step"] < 0:
            raise ValueError(f"the step must be at least 0 (got {saved['step']})")

    def _load_state(self, parameter: Tensor, saved: State) -> None:
        if isinstance(parameter, KeyedWeight):
            parameter.table.load_state(saved)
            self.state[parameter] = {"optimizer": self._name}
            return
        state = self._state_of(parameter)
        if saved:
            state["state"].copy_(saved["state"])
            state["step"] = int(saved["step"])

    def _as_tensors(self) -> dict[str, Tensor]:
        """For a `Checkpoint`: the groups' settings, and the states that lie in no keyed table."""
        stored = {}
        for number, group in enumerate(self.param_groups):
            for key in self._fields:
                values = (
                    [float(each) for each in group[key]] if key == "betas" else float(group[key])
                )
                stored[f"param_groups.{number}.{key}"] = torch.tensor(
                    values, dtype=torch.double, device="cpu"
                )
        for number, parameter in enumerate(self._parameters()):
            is_trained = parameter.requires_grad or parameter in self.state
            if is_trained and not isinstance(parameter, KeyedWeight):
                state = self._state_of(parameter)
                stored[f"{number}.step"] = torch.tensor(state["step"], device="cpu")
                stored[f"{number}.state"] = state["state"]
        return stored

    def _take_numbers(self, stored: dict[str, Tensor]) -> None:
        """Once a `Checkpoint` has loaded into what `_as_tensors` gave it."""
        for number, group in enumerate(self.param_groups):
            for key in self._fields:
                values = stored[f"param_groups.{number}.{key}"].tolist()
                group[key] = tuple(values) if key == "betas" else values
        for number, parameter in enumerate(self._parameters()):
            if f"{number}.step" in stored:
                self.state[parameter]["step"] = int(stored[f"{number}.step"])

    def _step(self) -> None:
        """Makes one call for the CPU, and one for each other device."""
        on_cpu = Step(self._ranks)
        steps: dict[torch.device | None, Step] = {None: on_cpu}
        with self._ranks.preparing():
            settings = [each for group in self.param_groups for each in self._settings(group)]
            places = count()
            for group, members in enumerate(self.param_groups):
                for parameter, place in zip(members["params"], places, strict=False):
                    if type(parameter) is KeyedWeight:
                        self._require_current(parameter)
                        on_cpu.add_table(parameter, group)
                    elif (grad := parameter.grad) is not None:
                        self._require_unchanged(parameter)
                        step = (
                            on_cpu
                            if parameter.is_cpu
                            else steps.setdefault(parameter.device, Step(ALONE))
                        )
                        step.add(parameter, grad, self._state_of(parameter), place, group)
            if len(steps) > 1 and is_capturing():
                raise RuntimeError("a CUDA graph cannot hold a step, whose number and lr change")
        for step in steps.values():
            step.take(self._name, settings)

    def _require_unchanged(self, parameter: Tensor) -> None:
        if self._versions and self._versions.get(id(parameter)) not in (None, parameter._version):
            raise RuntimeError(
                "a table has changed since backward(), most likely because another optimiser has "
                "stepped it too: give that one rankops_torch.dense_parameters(model)"
            )
