"""Tests the keyed modules in one process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rankops_torch as ro
import torch
from support import KEYS, ROWS, WIDTH, draw_bags, rows_of
from torch import nn
from torch.testing import assert_close


def one_bag(*keys):
    return torch.tensor([keys])


@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("dtype", [torch.double, torch.bfloat16])
def test_it_trains_as_a_plain_table_does(mode, weighted, calls, dtype):
    theirs = nn.EmbeddingBag(ROWS, WIDTH, mode=mode, padding_idx=2, dtype=dtype).double()
    ours = ro.KeyedEmbeddingBag(WIDTH, mode=mode, padding_key=int(KEYS[2]), dtype=dtype)
    ours.assign_rows(KEYS, theirs.weight)
    results = []
    for module, names, optimizer, real in [
        (ours, KEYS, ro.optim.SGD(ours, lr=0.125), dtype),
        (theirs, torch.arange(ROWS), torch.optim.SGD(theirs.parameters(), lr=0.125), torch.double),
    ]:
        outputs, all_weights = [], []
        for ids, offsets in map(draw_bags, range(calls)):
            all_weights.append((ids / 8).to(real).requires_grad_() if weighted else None)
            outputs.append(module(names[ids], offsets, all_weights[-1]))
        torch.cat(outputs).sum().backward()
        optimizer.step()
        grads = [weights.grad for weights in all_weights if weighted]
        results.append([*outputs, *grads, module(names[:, None])])
    tolerance = 4 * torch.finfo(dtype).eps
    assert_close(*results, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_only_training_makes_rows():
    module = ro.KeyedEmbeddingBag(WIDTH, init_scale=0.5)
    with torch.no_grad():
        assert not module(one_bag(1)).any()
    assert not module.eval()(one_bag(2)).any()
    assert not module.train().requires_grad_(False)(one_bag(3)).any()
    assert module.size() == 0
    assert 0.1 < module.requires_grad_()(one_bag(4)).abs().max() <= 0.5
    assert list(rows_of(module)) == [4]
    assert [each.numel() for each in module.parameters()] == [0]


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3, 4)])
def test_a_keyed_embedding_maps_keys_of_any_shape(shape):
    theirs = nn.Embedding(ROWS, WIDTH, padding_idx=2)
    ours = ro.KeyedEmbedding(WIDTH, padding_key=int(KEYS[2]))
    ours.assign_rows(KEYS, theirs.weight)
    ids, results = torch.randint(4, shape), []
    for module, names in (ours, KEYS), (theirs, torch.arange(ROWS)):
        optimizer = ro.optim.SGD(module.parameters(), lr=0.5)
        output = module(names[ids])
        output.sin().sum().backward()
        optimizer.step()
        results.append([output, module(names)])
    assert_close(*results)


def test_the_gradient_has_a_row_for_each_distinct_key():
    module = ro.KeyedEmbedding(1, init_scale=0)
    optimizer = ro.optim.SGD(module.parameters(), lr=1)
    assert module.weight.grad is None
    module(torch.tensor([7, 8, 7])).sum().backward()
    assert type(module.weight.grad) is torch.Tensor
    assert module.weight.grad.tolist() == [[2], [1]]
    module(torch.tensor([9, 8])).sum().backward()
    assert module.weight.grad.tolist() == [[2], [2], [1]]
    module.weight.grad = module.weight.grad * 2
    with pytest.raises(RuntimeError, match="the same shape"):
        module.weight.grad = torch.ones(1, 1)
    for _ in range(2):  # as in PyTorch, a step leaves the gradient
        optimizer.step()
    assert module(torch.tensor([7, 8, 9])).tolist() == [[-8], [-8], [-4]]


def test_many_backward_passes_on_the_keys_of_a_state_dict():
    module = ro.KeyedEmbedding(1)
    module.assign_rows(KEYS, torch.zeros(ROWS, 1))
    for _ in range(100):
        module(module.state_dict()["keys"][1:]).sum().backward()
    assert len(module.weight._parts) < 50
    assert module.weight.grad.tolist() == [[100]] * (ROWS - 1)


def test_a_key_without_a_row_adds_nothing_to_the_norm():
    module = ro.KeyedEmbedding(1, admit_after=2)
    module.assign_rows(torch.tensor([1]), torch.ones(1, 1))
    module(torch.tensor([1, 2, 2])).sum().backward()
    assert ro.clip_grad_norm_(module.weight, 10) == 1


def test_a_key_waits_for_its_row():
    module = ro.KeyedEmbeddingBag(1, admit_after=3, init_scale=0)
    module.assign_rows(torch.tensor([1]), torch.tensor([[4.0]]))
    assert module(one_bag(1, 8)).item() == 2
    optimizer = ro.optim.SGD(module, lr=1)
    for rows, waiting in (1, 2), (1, 2), (2, 1):
        module(one_bag(7, 7, 7, 7)).backward()
        optimizer.step()
        assert (module.size(), module.waiting()) == (rows, waiting)
    assert rows_of(module)[7].item() == -1


def test_a_call_between_the_passes_and_the_step():
    module = ro.KeyedEmbeddingBag(1, init_scale=0, mode="sum")
    optimizer = ro.optim.SGD(module, lr=1)
    output = module(one_bag(1, 2))
    output.backward(retain_graph=True)
    optimizer.step()
    output.backward()
    optimizer.step()
    module(one_bag(2, 3)).backward()
    module(one_bag(4))
    optimizer.step()
    module(one_bag(4, 5)).backward()
    assert module.erase_rows(torch.tensor([4, 6])) == 1
    optimizer.step()
    assert {key: row.item() for key, row in rows_of(module).items()} == {1: -2, 2: -3, 3: -1, 5: -1}
    assert module.evict(idle_steps=2) == 1
    assert sorted(rows_of(module)) == [2, 3, 5]


def test_a_full_table():
    module = ro.KeyedEmbeddingBag(1, max_rows=2, when_full="evict")
    optimizer = ro.optim.Adam(module)
    for key in 1, 2, 3:
        module(one_bag(key)).backward()
        optimizer.step()
    with pytest.raises(RuntimeError, match="the table is full"):
        module(one_bag(4, 5, 6))
    assert sorted(rows_of(module)) == [2, 3]


def test_keys_are_their_64_bits():
    module = ro.KeyedEmbeddingBag(1, mode="sum", init_scale=0, padding_key=2**64 - 2)
    optimizer = ro.optim.SGD(module, lr=1)
    for keys in one_bag(-1, -2), one_bag(-1, -2).int(), one_bag(-1, -2).view(torch.uint64):
        module(keys).backward()
    optimizer.step()
    assert_close(rows_of(module), {-1: torch.tensor([-3.0])})


def test_to_changes_the_type_and_keeps_the_optimisers_state():
    module = ro.KeyedEmbeddingBag(1, init_scale=0)
    optimizer = ro.optim.Adagrad(module, lr=1)
    for grad in 3, 4:
        (module(one_bag(7)) * grad).backward()
        optimizer.step()
        module.double()
    assert_close(rows_of(module), {7: torch.tensor([-1.8], dtype=torch.double)})


def test_several_threads_at_once():
    module = ro.KeyedEmbeddingBag(WIDTH)
    batches = [torch.arange(3000).view(-1, 3) * step for step in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(module, batches))
    assert_close(outputs, list(map(ro.KeyedEmbeddingBag(WIDTH), batches)), atol=0, rtol=0)


def test_a_refused_call_makes_no_row():
    module, keys, start = ro.KeyedEmbeddingBag(2, mode="sum"), KEYS[:2], torch.tensor([0])
    for words, call in {
        "width is required": lambda: ro.KeyedEmbeddingBag(0),
        "admit_after must be at least 1": lambda: ro.KeyedEmbeddingBag(2, admit_after=0),
        "when_full must be 'error' or 'evict'": lambda: ro.KeyedEmbeddingBag(2, when_full="grow"),
        "mode must be 'sum' or 'mean'": lambda: ro.KeyedEmbeddingBag(2, mode="max"),
        "seed must fit in 64 bits": lambda: ro.KeyedEmbeddingBag(2, seed=2**64),
        "offsets must start at 0": lambda: module(keys, start + 1),
        "offsets must be integers": lambda: module(keys, start.float()),
        "keys must be integers": lambda: module(keys.float(), start),
        "must be torch.float32": lambda: module(keys, start, keys.double()),
        "takes tensors on the CPU": lambda: module(keys.to("meta"), start),
        r"rows must have shape \[2, 2\]": lambda: module.assign_rows(keys, torch.ones(2, 3)),
        "key 7 holds NaN": lambda: module.assign_rows(start + 7, torch.full([1, 2], torch.inf)),
    }.items():
        with pytest.raises((ValueError, RuntimeError), match=words):
            call()
    assert module.size() == 0


@pytest.mark.parametrize(
    "words, name, value",
    [
        ("the key 2 is listed twice", "keys", torch.tensor([2, 2])),
        ("keys must be torch.int64", "keys", torch.tensor([1.0, 2.0])),
        (r"rows must have shape \[2, 1\]", "rows", torch.ones(2, 3)),
        ("idle steps must be at least 0", "idle_steps", torch.tensor([0, -1])),
        ("the key 1 is listed twice", "waiting_keys", torch.tensor([1])),
        ("count must be at least 1", "waiting_counts", torch.tensor([0])),
        ("tensors are missing", "rows", None),
        ("the share of rank 1 of 2", "share", torch.tensor([1, 2])),
        ("tensors are missing", "seed", None),
    ],
)
def test_a_refused_load_changes_nothing(words, name, value):
    module, other = (ro.KeyedEmbeddingBag(1, admit_after=2) for _ in range(2))
    other(one_bag(1, 2))
    other(one_bag(1, 2, 3))
    module.assign_rows(torch.tensor(9), torch.ones(1))
    before = module.state_dict()
    state = {
        key: part for key, part in (other.state_dict() | {name: value}).items() if part is not None
    }
    with pytest.raises(RuntimeError, match=words):
        module.load_state_dict(state, strict=False)
    assert_close(module.state_dict(), before)
