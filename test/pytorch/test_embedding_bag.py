"""Tests Embedding and EmbeddingBag against PyTorch's modules and PyTorch's optimisers."""

import copy
from functools import partial

import pytest
import rankops_torch as ro
import torch
from support import ROWS, WIDTH, draw_bags
from torch import nn
from torch.testing import assert_close


def pair(device="cpu", dtype=torch.double, **options):
    theirs = nn.EmbeddingBag(ROWS, WIDTH, device=device, dtype=dtype, **options)
    ours = ro.EmbeddingBag(ROWS, WIDTH, device=device, dtype=dtype, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("form", ["starts", "last offset", "two axes", "int32"])
@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_every_form_of_call(device, form, mode, weighted, padding_idx):
    options = {"include_last_offset": form == "last offset", "padding_idx": padding_idx}
    ours, theirs = pair(device, mode=mode, **options)
    ids, offsets = (part.to(device) for part in draw_bags(1, 20))
    ids, offsets = {
        "starts": (ids, offsets),
        "last offset": (ids, torch.cat([offsets, offsets.new_tensor([len(ids)])])),
        "two axes": (ids[:18].view(3, 6).T, None),
        "int32": (ids.int(), offsets.int()),
    }[form]
    results = []
    for module, optimizer in [
        (ours, ro.optim.SGD([ours], lr=0.5)),
        (theirs, torch.optim.SGD(theirs.parameters(), lr=0.5)),
    ]:
        weights = ids.double().cos().requires_grad_() if weighted else None
        output = module(ids, offsets, per_sample_weights=weights).mul_(2)
        output.sin().sum().backward()
        optimizer.step()
        results.append([output, weights.grad if weighted else None, module.weight])
    assert_close(*results)


def test_a_jagged_input():
    ours, theirs = pair(mode="sum")
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([3, 1, 4]), torch.tensor([0, 2, 3]))
    assert_close(ours(ids), theirs(ids))


def test_empty_calls(device):
    module = ro.EmbeddingBag(ROWS, WIDTH, device=device)
    optimizer, before = ro.optim.Adam(module), module.weight.clone()
    none = torch.zeros(0, dtype=torch.long, device=device)
    for args, bags in [((none, none), 0), ((none.view(3, 0),), 3), ((none.view(0, 3),), 0)]:
        output = module(*args)
        assert_close(output, torch.zeros(bags, WIDTH, device=device))
        output.sum().backward()
    optimizer.step()
    assert_close(module.weight, before)


@pytest.mark.parametrize(
    "make_ours, make_theirs",
    [
        (partial(ro.optim.SGD, weight_decay=0.1), partial(torch.optim.SGD, weight_decay=0.1)),
        (ro.optim.Adagrad, torch.optim.Adagrad),
        (ro.optim.Adam, torch.optim.Adam),
        (partial(ro.optim.Adam, weight_decay=0.1), partial(torch.optim.AdamW, weight_decay=0.1)),
    ],
)
def test_two_calls_accumulation_and_a_scheduler(device, make_ours, make_theirs):
    ours, theirs = pair(device, mode="sum")
    for module, optimizer in (ours, make_ours([ours])), (theirs, make_theirs(theirs.parameters())):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2)
        every_row = torch.arange(ROWS, device=device).view(-1, 2)  # which a dense optimiser steps
        module(every_row).sum().backward()
        optimizer.zero_grad()
        for step in range(4):
            for part in range(2):
                ids, offsets = (x.to(device) for x in draw_bags(2 * step + part))
                weighted = module(ids.int(), offsets.int(), ids.double().sin())
                (weighted * module(every_row)).sum().backward()
                ids.zero_()  # as a caller does that fills one buffer with each batch
            optimizer.step()
            scheduler.step()
            module.zero_grad()
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_tables_of_16_bits(device, dtype):
    ours, theirs = pair(device, dtype, mode="sum")
    optimizers = ro.optim.Adagrad(ours, 0.5), torch.optim.Adagrad(theirs.double().parameters(), 0.5)
    ids, offsets = (part.to(device) for part in draw_bags(1, 20))
    results = []
    for module, optimizer in zip((ours, theirs), optimizers, strict=True):
        weights = (ids / 8).to(module.weight).requires_grad_()
        output = module(ids, offsets, weights)
        output.sum().backward()
        optimizer.step()
        results.append([output, weights.grad, module.weight])
    eps = torch.finfo(dtype).eps
    assert_close(results[0], [result.to(dtype) for result in results[1]], atol=eps, rtol=eps)


@pytest.mark.parametrize("rounding, expected", [("stochastic", 0.9), ("nearest", 1)])
def test_small_steps_on_16_bits(rounding, expected):
    module = ro.EmbeddingBag(1, 512, _weight=torch.ones(1, 512).bfloat16(), rounding=rounding)
    module = copy.deepcopy(module)
    optimizer = ro.optim.SGD(module.parameters(), lr=0.001)
    for _ in range(100):
        module(torch.tensor([[0]])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert module.weight.float().mean().item() == pytest.approx(expected, abs=0.005)


def test_it_starts_as_pytorchs_does():
    states = []
    for make in ro.EmbeddingBag, nn.EmbeddingBag:
        torch.manual_seed(3)
        states.append(make(ROWS, WIDTH, padding_idx=4).state_dict())
    assert_close(*states)


def test_the_table_is_a_parameter_and_is_never_copied():
    weight = torch.ones(ROWS, WIDTH)
    module = ro.EmbeddingBag.from_pretrained(weight, mode="sum")
    assert isinstance(module, nn.EmbeddingBag) and module.sparse
    assert [each.data_ptr() for each in module.parameters()] == [weight.data_ptr()]
    optimizer, ids = ro.optim.SGD(module, lr=1), torch.tensor([[0, 0]])
    assert not module(ids).requires_grad
    module.requires_grad_()(ids).sum().backward()
    optimizer.step()
    assert weight[:2, 0].tolist() == [-1, 1]
    huge = torch.arange(3.0).expand(2**40, 3)  # 12 TiB, were it packed
    assert ro.EmbeddingBag.from_pretrained(huge)(ids + 2**39).tolist() == [[0, 1, 2]]
    assert ro.Embedding.from_pretrained(huge).sparse


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (4, 3), (2, 0, 3), (2, 3, 4)])
def test_an_embedding_has_pytorchs_output_and_gradient(device, sparse, shape):
    weight = torch.randn(ROWS, WIDTH, device=device)  # whose padding row is not zero
    ids = torch.randint(4, (*shape, 2), device=device)[..., 0]
    results = []
    for make, is_sparse in (ro.Embedding, sparse), (nn.Embedding, False):
        module = make.from_pretrained(weight.clone(), False, padding_idx=2, sparse=is_sparse)
        output = module(ids).mul_(2)
        output.sin().sum().backward()
        assert module.weight.grad.is_sparse == is_sparse
        results.append([output, module.weight.grad.to_dense()])
    assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 0.5},
        {"scale_grad_by_freq": True, "sparse": False},
        {"mode": "max", "sparse": False},
    ],
)
def test_pytorch_serves_the_options_that_our_kernels_lack(options):
    results = []
    for module in pair(**{"sparse": True} | options):
        output = module(*draw_bags(1))
        output.sin().sum().backward()
        results.append([output, module.weight, module.weight.grad.to_dense()])
    assert_close(*results)


def test_the_forward_pass_is_ours_and_holds_nothing_after_the_backward_pass():
    module, ids = ro.Embedding(ROWS, WIDTH), torch.tensor([1, 2])
    output = module(ids)
    assert output.grad_fn.name() == "PoolBackward"
    output.sum().backward(retain_graph=True)
    output.sum().backward()
    assert output.grad_fn.call is None
    with pytest.raises(RuntimeError, match="a second time"):
        output.sum().backward()
    output = module(ids)
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_large_gradients_that_are_kept_have_memory_of_their_own():
    module, ids = ro.Embedding(10_000, 64), torch.arange(10_000)
    kept = [torch.autograd.grad(factor * module(ids).sum(), module.weight)[0] for factor in (1, 2)]
    for _ in range(3):
        module(ids).sum().backward()
    module.weight.grad.mul_(2)
    for gradient, expected in zip([*kept, module.weight.grad], (1, 2, 6), strict=True):
        assert gradient.to_dense().eq(expected).all()


def test_a_step_between_the_passes_is_noticed():
    module, ids = ro.EmbeddingBag(ROWS, WIDTH, mode="sum"), torch.tensor([[1, 2]])
    optimizer = ro.optim.SGD(module)
    output = module(ids, None, torch.ones(1, 2, requires_grad=True))
    module(ids).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_autocast_may_lower_the_weights(device):
    module = ro.EmbeddingBag(ROWS, WIDTH, mode="sum", device=device)
    ids, twos = torch.tensor([[3]], device=device), torch.full((1, 1), 2.0, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(module(ids, None, twos.bfloat16())[0], 2 * module.weight[3])


def test_errors_name_their_cause(device):
    module = ro.EmbeddingBag(3, 2, mode="sum", device=device)
    ids, start = torch.tensor([0, 3], device=device), torch.tensor([0], device=device)
    for words, call in {
        "mode must be 'sum' or 'mean'": lambda: ro.EmbeddingBag(3, 2, mode="min"),
        "rounding must be": lambda: ro.Embedding(3, 2, rounding="up"),
        "id -3 at position 1": lambda: ro.Embedding(3, 2, device=device)(-ids),
        "id 3 at position 1": lambda: module(ids, start),
        "offsets must start at 0": lambda: module(ids % 3, start + 1),
        "needs offsets": lambda: module(ids),
        "takes none": lambda: module(ids[None], start),
        "input must be integers": lambda: module(ids.float(), start),
        "must have the shape of input": lambda: module(ids, start, start.float()),
        "must be torch.float32": lambda: module(ids, start, ids.double()),
        "need mode='sum'": lambda: ro.EmbeddingBag(4, 2)(ids, start, ids.float()),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=words):
            call()
