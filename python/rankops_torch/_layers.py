"""Makes an operator of each file in src/layers, by the names in its signatures.

src/layer.hpp has the conventions. An operator is a composite that applies an autograd function,
which costs a small call much less than `torch.library.register_autograd` does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _autocast
from ._gradients import Context, Gradients, no_second_derivative
from ._library import ops
from ._shapes import output_shape, result

library = torch.library.Library("rankops", "FRAGMENT")  # its operators last as long as it does


def names_of(items: list[Any]) -> list[str]:
    return [item.name for item in items]


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def axes_in_memory(arg: object) -> list[int] | None:
    """The axes of a permuted tensor, from the outermost. None for any other argument."""
    if not isinstance(arg, Tensor) or arg.is_contiguous() or 0 in arg.stride():
        return None
    axes = sorted(range(arg.dim()), key=lambda axis: -arg.stride(axis))
    return None if axes == sorted(axes) else axes


def laid_out(gradient: Tensor, axes: list[int]) -> Tensor:
    """A copy with its axes in this order in memory.

    Behind the permutation, autograd adds it to other gradients. With unlike layouts that takes
    several times as long as this copy, such as a tenth of the step of a model with token mixing.
    """
    copy = ops._activation_forward(gradient.permute(axes))
    return copy.permute([axes.index(axis) for axis in range(len(axes))])


class LastDerivative(torch.autograd.Function):
    """A backward pass inside a graph, whose results refuse to be differentiated."""

    @staticmethod
    def forward(ctx: Context, op: Callable[..., Any], *args: object) -> Any:
        return op(*args)

    backward = staticmethod(no_second_derivative)  # type: ignore[assignment]


class Layer:
    def __init__(self, name: str, shared_gradients: list[str]) -> None:
        self.name = name
        self.forward_op = getattr(ops, f"_{name}_forward").default
        self.backward_op = getattr(ops, f"_{name}_backward").default
        forward, backward = self.forward_op._schema, self.backward_op._schema
        self.arguments = names_of(forward.arguments)
        self.defaults = tuple(argument.default_value for argument in forward.arguments)
        self.results = names_of(forward.returns)
        self.backward_arguments = names_of(backward.arguments)
        self.gradients = names_of(backward.returns)
        shared = dict(pair.split("=") for pair in shared_gradients)
        self.gradient_of = [shared.get(each, f"grad_{each}") for each in self.arguments]
        self.sharing = [self.arguments.index(each) for each in shared]
        self.flag_of = ["for" + each.removeprefix("grad") for each in self.gradient_of]
        self.unwanted = {"for" + each.removeprefix("grad"): False for each in self.gradients}
        # What the backward pass takes from the forward pass, by its place among all of that.
        places = {each: at for at, each in enumerate(self.arguments + self.results)}
        taken = [each for each in backward.arguments if each.name in places]
        self.kept = {a.name: places[a.name] for a in taken if "Tensor" in str(a.type)}
        self.settings = {a.name: places[a.name] for a in taken if a.name not in self.kept}

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out the last arguments if they have their default values."""
        return args + self.defaults[len(args) :]

    def forward(self, ctx: Context, *args: object) -> Tensor:
        results = as_tuple(self.forward_op(*args))
        values = args + results
        ctx.save_for_backward(*[values[at] for at in self.kept.values()])
        ctx.settings = {name: values[at] for name, at in self.settings.items()}
        ctx.permuted = {at: axes for at in self.sharing if (axes := axes_in_memory(args[at]))}
        return results[0]

    def backward(self, ctx: Context, grad_output: Tensor) -> Gradients:
        needed = ctx.needs_input_grad
        known = {"grad_output": grad_output, **ctx.settings, **self.unwanted}
        known.update(zip(self.kept, ctx.saved_tensors, strict=True))
        known.update([(flag, True) for flag, on in zip(self.flag_of, needed, strict=True) if on])
        args = [known[name] for name in self.backward_arguments]
        if torch.is_grad_enabled():
            results = LastDerivative.apply(self.backward_op, *args)
        else:
            results = self.backward_op(*args)
        known.update(zip(self.gradients, as_tuple(results), strict=True))
        pairs = zip(self.gradient_of, needed, strict=True)
        gradients = [known[name] if on else None for name, on in pairs]
        for at, axes in ctx.permuted.items():
            if (gradient := gradients[at]) is not None and not torch.is_grad_enabled():
                gradients[at] = laid_out(gradient, axes)
        return tuple(gradients)

    def fake_forward(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        named = dict(zip(self.arguments, self.with_defaults(args), strict=True))
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        results = []
        for at in range(len(self.results)):
            helper = getattr(ops, f"_{self.name}_shape_{at}").default
            shapes = [named[name].shape for name in names_of(helper._schema.arguments)]
            results.append(result(output_shape(helper, *shapes), *tensors))
        output, *kept = results
        sum_type = torch.promote_types(output.dtype, torch.float)
        return (output, *[each.to(sum_type) for each in kept]) if kept else output

    def fake_backward(self, *args: Any) -> Tensor | tuple[Tensor, ...]:
        named = dict(zip(self.backward_arguments, args, strict=True))
        names = [name.removeprefix("grad_") for name in self.gradients]
        shapes = [named[name].shape if named[f"for_{name}"] else [0] for name in names]
        gradients = tuple(named["grad_output"].new_empty(shape) for shape in shapes)
        return gradients if len(gradients) > 1 else gradients[0]

    def register(self) -> None:
        passes = {"forward": staticmethod(self.forward), "backward": staticmethod(self.backward)}
        function: Any = type(self.name, (torch.autograd.Function,), passes)

        def call(*args: Any) -> Tensor:
            return function.apply(*self.with_defaults(args))

        arguments = str(self.forward_op._schema).partition("(")[2].rpartition(" -> ")[0]
        library.define(f"{self.name}({arguments} -> Tensor")
        library.impl(self.name, call, "CompositeImplicitAutograd")
        torch.library.register_fake(self.forward_op, self.fake_forward)
        torch.library.register_fake(self.backward_op, self.fake_backward)


def register() -> None:
    for line in ops._layer_list().splitlines():
        name, autocast, *shared_gradients = line.split()
        Layer(name, shared_gradients).register()
        _autocast.follow(name, autocast)
