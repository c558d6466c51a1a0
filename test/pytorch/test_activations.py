"""Tests the activations of the two products against PyTorch's own."""

import pytest
import rankops_torch  # noqa: F401
import torch
from torch.testing import assert_close

ops = torch.ops.rankops
every_activation = pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "sigmoid"])
both_products = pytest.mark.parametrize("name", ["batch_fc", "rank_attention"])


def arguments(name, device, dtype=torch.double):
    random = torch.Generator().manual_seed(1)

    def real(*shape):
        return torch.randn(shape, generator=random).to(device, dtype).requires_grad_()

    if name == "batch_fc":
        return real(2, 5, 3), real(2, 3, 19), real(2, 19)
    page = torch.tensor([[1, 1, 0, 2, 1], [2, 1, 0, 2, 1]], device=device)
    return real(2, 3), page, real(12, 19)


def output_and_gradients(function, args):
    output = function(*args)
    weights = torch.linspace(-1, 1, output.numel()).to(output).view_as(output)
    return output, torch.autograd.grad(output, [arg for arg in args if arg.requires_grad], weights)


def unfused(name, activation):
    return lambda *args: getattr(torch.nn.functional, activation)(getattr(ops, name)(*args))


def fused(name, activation):
    return lambda *args: getattr(ops, name)(*args, activation=activation)


@every_activation
@both_products
@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_both_passes_equal_pytorch(name, activation, dtype, device):
    args = arguments(name, device, dtype)
    expected = output_and_gradients(unfused(name, activation), args)
    assert_close(output_and_gradients(fused(name, activation), args), expected)
    with torch.no_grad():
        assert_close(fused(name, activation)(*args), expected[0])


@both_products
def test_gelu_passes_gradcheck_and_opcheck(name, device):
    args = arguments(name, device)
    assert torch.autograd.gradcheck(fused(name, "gelu"), args)
    torch.library.opcheck(getattr(ops, name).default, (*args, "gelu"))


@both_products
def test_gelu_compiles(name, device):
    args = arguments(name, device)
    compiled = torch.compile(fused(name, "gelu"), backend="aot_eager", fullgraph=True)
    expected = output_and_gradients(unfused(name, "gelu"), args)
    assert_close(output_and_gradients(compiled, args), expected)


@both_products
def test_silu_follows_autocast(name, device):
    args = arguments(name, device, torch.float)
    with torch.autocast(device, torch.bfloat16):
        got = output_and_gradients(fused(name, "silu"), args)
        expected = output_and_gradients(unfused(name, "silu"), args)
    assert_close(got, expected, atol=0.05, rtol=0.02)
