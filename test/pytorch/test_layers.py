"""Tests activation and layer_norm against PyTorch's own."""

from functools import partial

import pytest
import rankops_torch  # noqa: F401
import torch
import torch.nn.functional as F
from torch.testing import assert_close

ops = torch.ops.rankops


def plain_activation(input, gate=None, residual=None, activation="none"):
    value = input if activation == "none" else getattr(F, activation)(input)
    return value * (1 if gate is None else gate) + (0 if residual is None else residual)


def plain_norm(input, residual=None, weight=None, bias=None, axes=1, epsilon=1e-5, rms=False):
    x = input if residual is None else input + residual
    if rms:
        return F.rms_norm(x, x.shape[-axes:], weight, epsilon) + (0 if bias is None else bias)
    return F.layer_norm(x, x.shape[-axes:], weight, bias, epsilon)


PLAIN = {"activation": plain_activation, "layer_norm": plain_norm}
X = (3, 2, 5)
CALLS = [
    *[("activation", (X, X, X), {"activation": name}) for name in ("relu", "gelu", "sigmoid")],
    ("activation", (X, None, X), {}),
    ("activation", (X,), {"activation": "silu"}),
    ("activation", ((0, 3), (0, 3)), {}),
    ("layer_norm", (X,), {}),
    ("layer_norm", (X, X, (5,), (5,)), {}),
    ("layer_norm", (X, X, None, (2, 5)), {"axes": 2, "epsilon": 0.5}),
    ("layer_norm", (X, None, (5,)), {"rms": True}),
    ("layer_norm", ((0, 3), None, (3,), (3,)), {}),
]
every_call = pytest.mark.parametrize(("name", "shapes", "settings"), CALLS)


def tensors(shapes, device, dtype=torch.double):
    torch.manual_seed(1)
    return [shape and torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def output_and_gradients(function, args):
    output = function(*args)
    weights = torch.linspace(-1, 1, output.numel()).to(output).view_as(output)
    wanted = [arg for arg in args if arg is not None and arg.requires_grad]
    return output, *torch.autograd.grad(output, wanted, weights)


@every_call
@pytest.mark.parametrize("dtype", [torch.float, torch.double, torch.half, torch.bfloat16])
def test_both_passes_equal_pytorch(name, shapes, settings, dtype, device):
    args = tensors(shapes, device, dtype)
    exact = [arg if arg is None else arg.double() for arg in args]
    got = output_and_gradients(partial(getattr(ops, name), **settings), args)
    expected = output_and_gradients(partial(PLAIN[name], **settings), exact)
    tolerance = 4 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 1e-5
    assert_close(got, [each.to(dtype) for each in expected], atol=tolerance, rtol=tolerance)
    with torch.inference_mode():
        assert torch.equal(getattr(ops, name)(*args, **settings), got[0])


@pytest.mark.parametrize(("name", "shapes", "settings"), [CALLS[1], CALLS[7]])
def test_any_one_gradient_comes_alone_and_opcheck_passes(name, shapes, settings, device):
    args = tensors(shapes, device)
    for wanted in args:
        only = [arg if arg is wanted else arg.detach() for arg in args]
        assert torch.autograd.gradcheck(partial(getattr(ops, name), **settings), only)
    torch.library.opcheck(getattr(ops, name).default, tuple(args), settings)


def block(activation, norm, x, scale, weight):
    """Token mixing, and then a SwiGLU with a scale for each column."""
    mixed = norm(x, x.transpose(0, 2), weight, None, 2)
    left, right = mixed.chunk(2, dim=-1)
    return activation(left, right, scale.expand_as(left), "silu")


def test_a_block_compiles_with_dynamic_shapes(device):
    ours = partial(block, ops.activation, ops.layer_norm)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in 5, 7:
        args = tensors([(3, batch, 3, 4), (2,), (3, 4)], device)
        expected = output_and_gradients(partial(block, plain_activation, plain_norm), args)
        assert_close(output_and_gradients(ours, args), expected)
        assert_close(output_and_gradients(compiled, args), expected)


@pytest.mark.parametrize("name", PLAIN)
def test_a_permuted_residual_gets_a_gradient_in_its_own_layout(name, device):
    x, other = tensors([(3, 4, 2, 5), (4, 2, 3, 5)], device)
    args = [x, other.permute(2, 0, 1, 3)]
    ours, plain = (partial(f, residual=args[1]) for f in (getattr(ops, name), PLAIN[name]))
    got, expected = (output_and_gradients(lambda x, _, f=f: f(x), args) for f in (ours, plain))
    assert_close(got, expected)
    assert got[2].stride() == args[1].stride()


def test_autocast_takes_the_widest_type(device):
    x, weight = tensors([(4, 8), (8,)], device, torch.float)
    low = x.detach().bfloat16().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        assert ops.activation(low, activation="gelu").dtype == torch.bfloat16
        assert_close(ops.activation(low, x), low * x)
        got = output_and_gradients(ops.layer_norm, [low, x, weight])
    assert_close(got, output_and_gradients(plain_norm, [low, x, weight]))


def test_mistakes_are_errors(device):
    x, odd = tensors([(4, 8), (7,)], device)
    with pytest.raises(RuntimeError, match=r"weight must have shape \[8\]"):
        ops.layer_norm(x, weight=odd)
    with pytest.raises(RuntimeError, match="gate must be Double"):
        ops.activation(x, x.float())
    with pytest.raises(RuntimeError, match="one of 'none'"):
        ops.activation(x, activation="tanh")
    (gradient,) = torch.autograd.grad(ops.layer_norm(x)[0, 0], x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        gradient.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ops.layer_norm(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))
    changed = x.clone()
    output = ops.layer_norm(changed)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
