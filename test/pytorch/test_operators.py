"""Tests the installed rankops_torch on every device there is, against plain PyTorch."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import rankops_torch  # noqa: F401
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

ops = torch.ops.rankops
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def plain_batch_fc(input, weight, bias=None, activation="none"):
    output = input @ weight if bias is None else input @ weight + bias[:, None]
    return output.relu() if activation == "relu" else output


def plain_rank_attention(input, rank_offset, rank_param, activation="none"):
    ranks = rank_offset.shape[1] // 2
    blocks = rank_param.reshape(ranks, ranks, input.shape[1], -1)
    own, position, peer = rank_offset[:, :1], rank_offset[:, 1::2], rank_offset[:, 2::2]
    counts = (own > 0) & (position > 0)
    output = torch.einsum(
        "ns,nsd,nsdo->no", counts.to(input), input[peer], blocks[own - 1, position - 1]
    )
    return output.relu() if activation == "relu" else output


def plain_unzip(input, lod, len=None, truncate=False):
    width = input.shape[1] if len is None else len
    segments = [input.flatten()[a:b][:width] for a, b in zip(lod[:-1], lod[1:], strict=True)]
    return torch.stack([torch.nn.functional.pad(s, (0, width - s.numel())) for s in segments])


def plain_c_embedding(table, ids, start_index, vocab_size, bad_ids="error"):
    rows = ids.long() - start_index
    inside = (rows >= 0) & (rows < table.shape[0])
    return table[rows * inside] * inside[..., None]


class Call:
    """A case at a batch size of n, with tensors that are not contiguous."""

    def __init__(self, case, device, n=5, dtype=torch.double):
        random = torch.Generator().manual_seed(n)

        def real(*shape):
            values = torch.randn(shape[::-1], generator=random).to(device, dtype)
            return values.permute(*reversed(range(len(shape)))).requires_grad_()

        def integers(limit, *shape):
            return torch.randint(limit, shape, generator=random).to(device)

        def offsets(lengths):
            return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

        rank_offset = integers(3, n, 5)
        rank_offset[:, 2::2] = integers(n, n, 2)
        name, self.args = {
            "batch_fc": ("batch_fc", (real(2, n, 3), real(2, 3, 4), real(2, 4))),
            "no_bias": ("batch_fc", (real(2, n, 3), real(2, 3, 4))),
            "rank_attention": ("rank_attention", (real(n, 3), rank_offset, real(12, 4))),
            "relu": ("batch_fc", (real(2, n, 3), real(2, 3, 4), real(2, 4), "relu")),
            "attention_relu": ("rank_attention", (real(n, 3), rank_offset, real(12, 4), "relu")),
            "unzip": ("unzip", (real(n, 3), offsets(3 * integers(2, n)))),
            "flat": ("unzip", (real(4 * n), offsets(integers(5, n)), 2, True)),
            "c_embedding": ("c_embedding", (real(6, 3), integers(12, n, 2).int(), 4, 12)),
            "zero": ("c_embedding", (real(6, 3), integers(14, n, 2) - 1, 4, -1, "zero")),
        }[case]
        self.op = getattr(ops, name)
        self.plain = globals()[f"plain_{name}"]

    def results(self, function):
        """The output and all gradients."""
        output = function(*self.args)
        leaves = [arg for arg in self.args if torch.is_tensor(arg) and arg.requires_grad]
        grad = torch.arange(output.numel(), device=output.device).reshape(output.shape).cos()
        return output, *torch.autograd.grad(output, leaves, grad.to(output))


@pytest.fixture(
    params=[
        "batch_fc",
        "no_bias",
        "relu",
        "rank_attention",
        "attention_relu",
        "unzip",
        "flat",
        "c_embedding",
        "zero",
    ]
)
def case(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.double, torch.float, torch.half, torch.bfloat16])
def test_values_and_gradients(case, device, dtype):
    call, exact = Call(case, device, 9, dtype), Call(case, device, 9)
    tolerance = 16 * torch.finfo(dtype).eps
    for got, expected in zip(call.results(call.op), exact.results(exact.plain), strict=True):
        assert got.dtype == dtype
        assert_close(got.double(), expected, atol=tolerance, rtol=tolerance)


def test_gradcheck(case, device):
    call = Call(case, device)
    assert torch.autograd.gradcheck(call.op, call.args)


def test_opcheck(case, device):
    call = Call(case, device)
    assert set(torch.library.opcheck(call.op, call.args).values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_batch_size(case, device):
    torch.compiler.reset()
    op = Call(case, device).op
    compiled = torch.compile(
        lambda *args: op(*args), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for n, stance in [(7, "default"), (11, "fail_on_recompile")]:
        call = Call(case, device, n)
        with torch.compiler.set_stance(stance):
            assert_close(call.results(compiled), call.results(call.plain))


@pytest.mark.parametrize(
    "case, at",
    [
        ("batch_fc", 0),
        ("batch_fc", 1),
        ("batch_fc", 2),
        ("rank_attention", 0),
        ("rank_attention", 2),
    ],
)
def test_one_gradient_alone(case, at, device):
    call = Call(case, device)
    call.args = [arg if index == at else arg.detach() for index, arg in enumerate(call.args)]
    assert_close(call.results(call.op), call.results(call.plain))


@pytest.mark.parametrize("case", ["batch_fc", "no_bias", "attention_relu"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_the_products_follow_autocast(case, device, dtype):
    call, exact = Call(case, device, dtype=torch.float), Call(case, device)

    def autocast(*args):
        with torch.autocast(device, dtype):
            return call.op(*args)

    def cast(*args):
        reals = (torch.is_tensor(arg) and arg.is_floating_point() for arg in args)
        return call.op(*(a.to(dtype) if real else a for a, real in zip(args, reals, strict=True)))

    expected = call.results(cast)
    assert_close(call.results(autocast), expected, atol=0, rtol=0)
    assert autocast(*exact.args).dtype == torch.double
    torch.compiler.reset()
    compiled = torch.compile(autocast, backend="aot_eager", fullgraph=True)
    assert_close(call.results(compiled), expected, atol=0, rtol=0)


def test_an_empty_batch(device):
    table = torch.ones(4, 3, device=device, requires_grad=True)
    output = ops.c_embedding(table, torch.zeros(0, dtype=torch.long, device=device), 0, 4)
    output.sum().backward()
    assert output.shape == (0, 3)
    assert_close(table.grad, torch.zeros_like(table))


def test_arguments_are_not_copied(device):
    table = torch.arange(3.0, device=device).expand(2**40, 3)  # 12 TiB, were it packed
    output = ops.c_embedding(table, torch.tensor([2**39], device=device), 0, 2**40)
    assert output.tolist() == [[0, 1, 2]]


def test_errors_name_their_cause(device):
    x, ids = torch.ones(2, 2, device=device), torch.tensor([0, 7], device=device)
    for words, call in {
        "id 7 at position 1": lambda: ops.c_embedding(x, ids, 0, 2),
        r"id 7 at position 1.*\[0, 2\)": lambda: ops.c_embedding(x, ids),
        "a shard needs vocab_size": lambda: ops.c_embedding(x, ids, 6),
        "bad_ids must be 'error' or 'zero'": lambda: ops.c_embedding(x, ids, bad_ids="skip"),
        "activation must be one of 'none', 'relu', 'gelu'": lambda: ops.batch_fc(
            x[None], x[None], None, "elu"
        ),
        r"lod\[1\] is 7": lambda: ops.unzip(x, ids),
        "rank_offset.* 7": lambda: ops.rank_attention(x, ids[:, None].expand(2, 3), x),
        "a flat input needs len": lambda: ops.unzip(x[0], ids),
        "input must have 3 axes": lambda: ops.batch_fc(x, x),
        "weight must have 3 axes": lambda: ops.batch_fc(x[None].to("meta"), x.to("meta")),
        "must be on the device": lambda: ops.batch_fc(x[None], x[None].to("meta")),
        "weight must be Float.*got Double": lambda: ops.batch_fc(x[None], x[None].double()),
        "ids must be integers.*got Float": lambda: ops.c_embedding(x, x, 0, 2),
        "first argument must be Float.*got Long": lambda: ops.c_embedding(x.long(), ids, 0, 8),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            call()
    assert ops.c_embedding(x, ids, 0, 8).tolist() == [[1, 1], [0, 0]]


def test_a_second_derivative_is_refused(device):
    input, weight = Call("no_bias", device).args
    (grad,) = torch.autograd.grad(ops.batch_fc(input, weight).sum(), input, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        grad.sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_forward_mode_derivative_is_refused(case, device, requires_grad):
    call = Call(case, device)
    args = [arg.detach() if torch.is_tensor(arg) else arg for arg in call.args]
    for at, real in enumerate(args):
        if not torch.is_tensor(real) or not real.is_floating_point():
            continue

        def function(x, at=at):
            return call.op(*args[:at], x, *args[at + 1 :]).sum() + x.sum()

        x, tangent = real.clone().requires_grad_(requires_grad), torch.ones_like(real)
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.jvp(function, (x,), (tangent,))
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.jacfwd(function)(x)
        with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
            function(forward_ad.make_dual(x, tangent))


def test_forward_mode_refuses_only_a_tangent_that_reaches_an_operator(device):
    x, three = torch.ones(1, 1, 1, device=device), torch.full((1, 1, 1), 3.0, device=device)
    assert torch.func.jvp(lambda y: ops.batch_fc(x, three) * y, (x,), (x,))[1].item() == 3

    def inner(outer):
        return torch.func.jvp(lambda y: ops.batch_fc(outer, three) * y, (x,), (x,))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(inner, (x,), (x,))


def test_a_tangent_of_the_output_gradient_is_refused(case, device):
    call = Call(case, device)
    output = call.op(*call.args)
    with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
        grad = forward_ad.make_dual(torch.ones_like(output), torch.ones_like(output))
        torch.autograd.grad(output, call.args[0], grad)


def test_several_threads_at_once(case, device):
    call = Call(case, device, 3000)
    expected = call.results(call.op)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(call.results, [call.op] * 16):
            assert_close(results, expected, atol=0, rtol=0)


def test_calls_follow_set_num_threads():
    input = torch.ones(8, 256, 256)

    def threads_started(threads):
        torch.set_num_threads(threads)
        before = set(os.listdir("/proc/self/task"))
        output = ops.batch_fc(input, input)
        started = set(os.listdir("/proc/self/task")) - before
        assert output.eq(256).all()
        return len(started)

    usual = torch.get_num_threads()
    assert threads_started(1) == 0
    assert threads_started(8 * usual) > 0  # more than OpenMP has kept from the other tests
    torch.set_num_threads(usual)


@needs_cuda
def test_calls_follow_the_current_stream(case):
    call = Call(case, "cuda")
    expected = [result.detach() for result in call.results(call.plain)]
    first = call.args[0].detach()
    values = first.clone()
    stream = torch.cuda.Stream()
    for _ in range(2):  # a first call allocates and loads kernels, which may wait for every stream
        first.fill_(torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # a call on another stream would overtake the copy
            first.copy_(values)
            results = call.results(call.op)
        stream.synchronize()
        assert_close(list(results), expected)


@needs_cuda
def test_a_cuda_graph_replays_a_call(case):
    call = Call(case, "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            call.op(*call.args)
        with torch.cuda.graph(graph, stream=stream):
            output = call.op(*call.args)
        call.args[0].mul_(2)
        graph.replay()
        assert_close(output, call.plain(*call.args))


@needs_cuda
def test_a_bad_id_in_a_replayed_graph_is_reported():
    program = """
import rankops_torch, torch
table, ids = torch.ones(2, 2, device="cuda"), torch.tensor([0], device="cuda")
graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    torch.ops.rankops.c_embedding(table, ids)
with torch.cuda.graph(graph, stream=stream):
    torch.ops.rankops.c_embedding(table, ids)
ids.fill_(2)
graph.replay()
torch.cuda.synchronize()
"""
    # In a process of its own, because CUDA cannot be used afterwards.
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert result.returncode != 0
    assert b"met a bad index" in result.stdout


@needs_cuda
def test_devices_must_agree():
    table, ids = torch.ones(2, 2), torch.tensor([0])
    for args in [(table.cuda(), ids), (table, ids.cuda())]:
        with pytest.raises(RuntimeError, match="must be on the device"):
            ops.c_embedding(*args, 0, 2)
