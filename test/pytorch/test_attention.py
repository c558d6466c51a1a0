"""Tests sequence_attention against PyTorch's attention on each sequence alone."""

import pytest
import rankops_torch  # noqa: F401
import torch
import torch.nn.functional as F
from torch.testing import assert_close

attention = torch.ops.rankops.sequence_attention

QUERY_OFFSETS = torch.tensor([0, 70, 71, 71, 76])
KEY_OFFSETS = torch.tensor([0, 70, 80, 83, 92], dtype=torch.int32)
CANDIDATES = torch.tensor([9, 0, 1, 3])
LISTS = (QUERY_OFFSETS, KEY_OFFSETS, CANDIDATES)


def plain(query, key, value, causal=False, weighting="softmax", scale=None):
    outputs = []
    pieces = [
        tensor.transpose(0, 1).split(offsets.diff().tolist(), dim=1)
        for tensor, offsets in ((query, QUERY_OFFSETS), (key, KEY_OFFSETS), (value, KEY_OFFSETS))
    ]
    for q, k, v, candidates in zip(*pieces, CANDIDATES, strict=True):
        keys = torch.arange(k.size(1))
        own = keys[k.size(1) - q.size(1) :, None]
        seen = torch.where(keys < k.size(1) - candidates, (keys <= own) | (not causal), keys == own)
        if weighting == "softmax":
            outputs.append(F.scaled_dot_product_attention(q, k, v, seen, scale=scale))
        else:
            outputs.append((F.silu(q @ k.mT * scale) * seen) @ v)
    return torch.cat(outputs, dim=1).transpose(0, 1)


def tensors(dtype):
    torch.manual_seed(1)
    shapes = ((76, 2, 8), (92, 2, 8), (92, 2, 5))
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(output, args):
    weights = torch.linspace(-1, 1, output.numel()).bfloat16().to(output).view(output.shape)
    return [each.double() for each in (output, *torch.autograd.grad(output, args, weights))]


@pytest.mark.parametrize("dtype", [torch.float, torch.double, torch.half, torch.bfloat16])
@pytest.mark.parametrize(
    "settings", [{}, {"causal": True}, {"causal": True, "weighting": "silu", "scale": -0.25}]
)
def test_both_passes_equal_pytorch(dtype, settings):
    args = tensors(dtype)
    exact = [arg.double() for arg in args]
    got = with_gradients(attention(*args, *LISTS, **settings), args)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-12 if dtype == torch.double else 2e-5)
    expected = with_gradients(plain(*exact, **settings), exact)
    assert_close(got, expected, rtol=tolerance, atol=tolerance)


def test_it_compiles_and_follows_autocast():
    args = tensors(torch.float)

    def model(*args):
        return attention(*args, *LISTS, causal=True)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(with_gradients(compiled(*args), args), with_gradients(model(*args), args))
    with torch.autocast("cpu", torch.bfloat16):
        lowered = model(*args)
    assert torch.equal(lowered, model(*[arg.bfloat16() for arg in args]))
    assert torch.autograd.grad(lowered.sum(), args)[0].dtype == torch.float


def test_mistakes_are_named():
    args = tensors(torch.float)
    with pytest.raises(RuntimeError, match=r"query_offsets\[4\] is 75"):
        attention(*args, torch.tensor([0, 70, 71, 71, 75]), KEY_OFFSETS)
    with pytest.raises(RuntimeError, match="'softmax' or 'silu'"):
        attention(*args, *LISTS, weighting="relu")
