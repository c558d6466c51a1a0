"""Ties each operator to its backward pass, which computes only the gradients that are needed."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._library import ops

Context = Any  # PyTorch's own, on which a function may set any attribute
Gradients = tuple[Tensor | None, ...]

library = torch.library.Library("rankops", "IMPL")  # its kernels last as long as it does


def save_tensors(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, activation = inputs
    ctx.save_for_backward(*tensors, output if activation == "relu" else None)


def save_indices(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For operators that only move values, whose gradients do not depend on those."""
    values, indices, *ctx.settings = inputs
    ctx.shape = values.shape
    ctx.save_for_backward(indices)


def only_wanted(gradients: tuple[Tensor, ...], wanted: tuple[bool, ...]) -> Gradients:
    return tuple(grad if keep else None for grad, keep in zip(gradients, wanted, strict=True))


def batch_fc(ctx: Context, grad: Tensor) -> Gradients:
    input, weight, bias, relu_output = ctx.saved_tensors
    wanted = (*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[2])
    gradients = ops._batch_fc_backward(grad, input, weight, relu_output, *wanted)
    return *only_wanted(gradients, wanted), None


def rank_attention(ctx: Context, grad: Tensor) -> Gradients:
    wanted = ctx.needs_input_grad[0], ctx.needs_input_grad[2]
    gradients = ops._rank_attention_backward(grad, *ctx.saved_tensors, *wanted)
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


def refuse_tangents(op: str, dispatch_key: str) -> None:
    """PyTorch would drop a tangent at a custom operator, and so take its derivative for zero."""
    reverse_mode = torch.library.get_kernel(f"rankops::{op}", dispatch_key)

    def checked(keyset: torch.DispatchKeySet, *args: object) -> object:
        if any(isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None for arg in args):
            raise NotImplementedError(f"rankops::{op} has no forward-mode derivative")
        return reverse_mode.call_boxed(keyset, *args)

    library.impl(op, checked, dispatch_key, with_keyset=True)


def register() -> None:
    for name, backward, save in [
        ("batch_fc", batch_fc, save_tensors),
        ("rank_attention", rank_attention, save_tensors),
        ("unzip", unzip, save_indices),
        ("c_embedding", c_embedding, save_indices),
    ]:
        torch.library.register_autograd(f"rankops::{name}", backward, setup_context=save)
        torch.library.register_autograd(f"rankops::_{name}_backward", no_second_derivative)
        for dispatch_key in "AutogradCPU", "AutogradCUDA":
            refuse_tangents(name, dispatch_key)
            refuse_tangents(f"_{name}_backward", dispatch_key)
