"""Ties each operator to its backward pass, which computes only the gradients that are needed."""

from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._library import ops

Context = Any  # PyTorch's own, on which a function may set any attribute
Gradients = tuple[Tensor | None, ...]

PRODUCTS = "batch_fc", "rank_attention"

library = torch.library.Library("rankops", "IMPL")  # its kernels last as long as it does


def save_tensors(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors, None if ctx.activation == "none" else output)


def save_sums(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """The sums only serve the backward pass, so no gradient is made up for them."""
    _, sums = output
    ctx.mark_non_differentiable(sums)
    ctx.set_materialize_grads(False)
    save_tensors(ctx, inputs, sums)


def save_indices(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For operators that only move values, whose gradients do not depend on those."""
    values, indices, *ctx.settings = inputs
    ctx.shape = values.shape
    ctx.save_for_backward(indices)


def only_wanted(gradients: tuple[Tensor, ...], wanted: tuple[bool, ...]) -> Gradients:
    return tuple(grad if keep else None for grad, keep in zip(gradients, wanted, strict=True))


def batch_fc(ctx: Context, grad: Tensor | None, *_: object) -> Gradients:
    if grad is None:
        return None, None, None, None
    input, weight, bias, kept = ctx.saved_tensors
    wanted = (*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[2])
    gradients = ops._batch_fc_backward(grad, input, weight, kept, ctx.activation, *wanted)
    return *only_wanted(gradients, wanted), None


def rank_attention(ctx: Context, grad: Tensor | None, *_: object) -> Gradients:
    if grad is None:
        return None, None, None, None
    wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
    gradients = ops._rank_attention_backward(grad, *ctx.saved_tensors, ctx.activation, *wanted)
    grad_input, grad_param = only_wanted(gradients, wanted)
    return grad_input, None, grad_param, None


def unzip(ctx: Context, grad: Tensor) -> Gradients:
    _, truncate = ctx.settings
    return ops._unzip_backward(grad, ctx.shape, *ctx.saved_tensors, truncate), None, None, None


def c_embedding(ctx: Context, grad: Tensor) -> Gradients:
    grad_table = ops._c_embedding_backward(grad, ctx.shape, *ctx.saved_tensors, *ctx.settings)
    return grad_table, None, None, None, None


def no_second_derivative(ctx: Context, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("the operators of rankops have no second derivatives")


@cache
def needs_sums(activation: str) -> bool:
    return bool(ops._needs_sums(activation))


def must_keep_sums(args: tuple[object, ...]) -> bool:
    """Whether a backward pass may follow this call of a product, and then needs its sums."""
    *tensors, activation = args
    return (
        isinstance(activation, str)
        and torch.is_grad_enabled()
        and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)
        and needs_sums(activation)
    )


def guard_autograd(op: str, dispatch_key: str) -> None:
    """PyTorch would drop a tangent at a custom operator, and so take its derivative for zero.

    A product goes to its twin that also returns the sums, if its backward pass needs those.
    """
    reverse_mode = torch.library.get_kernel(f"rankops::{op}", dispatch_key)

    def checked(keyset: torch.DispatchKeySet, *args: object) -> object:
        if any(isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None for arg in args):
            raise NotImplementedError(f"rankops::{op} has no forward-mode derivative")
        if op in PRODUCTS and must_keep_sums(args):
            return getattr(ops, f"_{op}_with_sums")(*args)[0]
        return reverse_mode.call_boxed(keyset, *args)

    library.impl(op, checked, dispatch_key, with_keyset=True)


def register() -> None:
    for name, product in zip(PRODUCTS, (batch_fc, rank_attention), strict=True):
        torch.library.register_autograd(
            f"rankops::_{name}_with_sums", product, setup_context=save_sums
        )
    for name, backward, save in [
        ("batch_fc", batch_fc, save_tensors),
        ("rank_attention", rank_attention, save_tensors),
        ("unzip", unzip, save_indices),
        ("c_embedding", c_embedding, save_indices),
    ]:
        torch.library.register_autograd(f"rankops::{name}", backward, setup_context=save)
        torch.library.register_autograd(f"rankops::_{name}_backward", no_second_derivative)
        for dispatch_key in "AutogradCPU", "AutogradCUDA":
            guard_autograd(name, dispatch_key)
            guard_autograd(f"_{name}_backward", dispatch_key)
