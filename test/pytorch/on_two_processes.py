"""Tests that each of two processes runs, under torchrun."""

import copy
import pickle
from datetime import timedelta
from pathlib import Path

import pytest
import rankops_torch as ro
import torch
import torch.distributed as dist
from support import KEYS, OPTIMIZERS, ROWS, Model, draw_bags, last_parts, rows_of, train
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

dist.init_process_group("gloo", timeout=timedelta(minutes=2))
RANK = dist.get_rank()
ALONE = [dist.new_group([rank]) for rank in range(2)][RANK]


def teardown_module():
    dist.destroy_process_group()


def all_rows(keyed):
    shares = [None, None]
    dist.all_gather_object(shares, {key: row.clone() for key, row in rows_of(keyed).items()})
    assert not shares[0].keys() & shares[1].keys()
    return shares[0] | shares[1]


def joined_bags(seed):
    (ids, offsets), (more_ids, more_offsets) = draw_bags(2 * seed), draw_bags(2 * seed + 1)
    return torch.cat([ids, more_ids]), torch.cat([offsets, more_offsets + len(ids)])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("passes", [1, 2])
def test_two_processes_equal_one_on_the_joined_batch(name, passes):
    spread, whole = (Model(False, admit_after=2, group=g) for g in (dist.group.WORLD, ALONE))
    for model, batch in [
        (DistributedDataParallel(spread), lambda seed: draw_bags(2 * seed + RANK)),
        (whole, joined_bags),
    ]:
        optimizers = OPTIMIZERS[name](model), torch.optim.SGD(model.parameters(), lr=0.1)
        for seed in range(4 * passes):
            model(*batch(seed)).backward()
            for optimizer in optimizers if (seed + 1) % passes == 0 else []:
                optimizer.step()
                optimizer.zero_grad()
    assert 0 < spread.items.size() < whole.items.size()
    assert_close(all_rows(spread.items), rows_of(whole.items))
    assert_close(all_rows(spread.tags), rows_of(whole.tags))
    assert_close(spread.top.state_dict(), whole.top.state_dict())


def test_a_rank_without_keys_or_without_a_gradient():
    module, unused = ro.KeyedEmbeddingBag(1, init_scale=0), ro.KeyedEmbeddingBag(1)
    optimizer = ro.optim.SGD([module, unused], lr=1)
    module(KEYS[: ROWS * RANK, None]).sum().backward()
    optimizer.step()
    loss = module(KEYS[:, None]).sum()
    if RANK == 0:
        loss.backward()
    optimizer.step()
    assert module.eval()(KEYS[:, None]).eq(-1).all()
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [2, 0]


@pytest.mark.parametrize(
    "words, args",
    [
        ("needs offsets", [KEYS]),
        ("offsets must start at 0", [KEYS, torch.tensor([1])]),
        ("keys must be integers", [torch.ones(2, 2)]),
        ("the table is full", [torch.arange(100)[None]]),
    ],
)
def test_a_bad_call_on_one_rank_raises_on_both(words, args):
    module = ro.KeyedEmbeddingBag(2, max_rows=ROWS)
    with pytest.raises((ValueError, RuntimeError), match=words):
        module(*(args if RANK == 1 else [KEYS[None]]))
    assert module.size() == 0
    module(KEYS[None])
    assert len(all_rows(module)) == ROWS


@pytest.mark.parametrize(
    "words, grad, lr",
    [("(?i)nan", torch.nan, 1), ("must be at least 0", 1, -1), ("ranks must agree", 1, 2)],
)
def test_a_bad_step_on_one_rank_raises_on_both(words, grad, lr):
    module = ro.KeyedEmbeddingBag(1, init_scale=0)
    optimizer = ro.optim.SGD(module, lr=1)
    (module(KEYS[:, None]).sum() * (grad if RANK == 1 else 1)).backward()
    optimizer.param_groups[0]["lr"] = lr if RANK == 1 else 1
    with pytest.raises(RuntimeError, match=words):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1
    module(KEYS[:, None]).sum().backward()
    optimizer.step()
    assert module(KEYS[:, None]).eq(-1).all()


def test_a_plain_table_is_refused():
    with pytest.raises(RuntimeError, match="KeyedEmbeddingBag"):
        ro.optim.SGD(Model())


def test_each_rank_resumes_from_its_own_state():
    model, resumed = Model(False, admit_after=2), Model(False, admit_after=2)
    optimizer, resumed_optimizer = ro.optim.Adam(model), ro.optim.Adam(resumed)
    train(model, [optimizer], range(RANK, 6, 2))
    states = [None, None]
    dist.all_gather_object(states, (model.state_dict(), optimizer.state_dict()))
    for target, own, other in zip(
        (resumed, resumed_optimizer), states[RANK], states[1 - RANK], strict=True
    ):
        with pytest.raises((ValueError, RuntimeError), match="must save and load its own"):
            target.load_state_dict(other)
        target.load_state_dict(own)
    runs = [(resumed, resumed_optimizer), pickle.loads(pickle.dumps((model, optimizer)))]
    for each, its_optimizer in [(model, optimizer), *runs]:
        train(each, [its_optimizer], range(6 + RANK, 12, 2))
        assert_close(each.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_the_state_of_one_process_is_spread_over_two():
    whole, spread = Model(False, admit_after=2, group=ALONE), Model(False, admit_after=2)
    optimizer, spread_optimizer = ro.optim.Adam(whole), ro.optim.Adam(spread)
    train(whole, [optimizer], range(3))
    spread.load_state_dict(whole.state_dict())
    spread_optimizer.load_state_dict(optimizer.state_dict())
    train(whole, [optimizer], range(3, 6))
    train(spread, [spread_optimizer], range(3, 6))
    assert_close(all_rows(spread.items), rows_of(copy.deepcopy(whole).items))
    with pytest.raises(TypeError, match="only the default process group"):
        pickle.dumps(whole)
    with pytest.raises(ValueError, match="need an optimiser each"):
        ro.optim.SGD([whole, spread])


def test_a_publish_is_all_or_nothing():
    items, weight = ro.KeyedEmbeddingBag(2), torch.full([1], float(RANK))
    publisher = ro.Publisher("feed")
    publisher.add("items", items)
    publisher.add("weight", weight)
    with pytest.raises(ValueError, match="another group"):
        publisher.add("other", ro.KeyedEmbeddingBag(2, group=ALONE))
    items(KEYS[None])
    with pytest.raises(RuntimeError, match="weight"):
        publisher.publish()
    weight.zero_()
    items.assign_rows(KEYS[:1], torch.full([1, 2], torch.nan))
    with pytest.raises(RuntimeError, match="finite"):
        publisher.publish()
    items.erase_rows(KEYS[:1])
    assert publisher.publish() == 1
    keys = torch.cat([part["items.keys"].view(torch.int64) for part in last_parts(Path("feed"))])
    assert_close(keys.sort().values, KEYS[1:])


@pytest.mark.parametrize("dtype", [torch.double, torch.bfloat16])
@pytest.mark.parametrize("width, cut", [(4, 2), (5, 3), (1, 1)])
def test_c_concat_and_c_split(dtype, width, cut):
    whole = torch.arange(6 * width, dtype=dtype).view(2, 3, width)
    columns = slice(cut, None) if RANK == 1 else slice(cut)
    x = whole.clone().requires_grad_()
    part = ro.c_split(x)
    assert_close(part, whole[..., columns])
    part.backward(2 * part.detach())
    assert_close(x.grad, 2 * whole)
    for upstream, own, total in ("replicated", 1, 1), ("partial", RANK + 1, 3):
        x = whole[..., columns].clone().requires_grad_()
        joined = ro.c_concat(x, dist.group.WORLD, upstream=upstream)
        assert_close(joined, whole)
        joined.backward(own * whole)
        assert_close(x.grad, total * whole[..., columns])
    assert_close(ro.c_concat(ro.c_split(whole, ALONE), ALONE), whole)


@pytest.mark.parametrize(
    "words, x",
    [
        ("ranks must agree", torch.ones(3, 2)),
        ("ranks must agree", torch.ones(2, 2).double()),
        ("must have shape", torch.ones(2, 7)),
        ("must be Float", torch.ones(2, 2).long()),
        ("on the CPU", torch.ones(2, 2, device="meta")),
    ],
)
def test_a_bad_c_concat_on_one_rank_raises_on_both(words, x):
    with pytest.raises((ValueError, RuntimeError), match=words):
        ro.c_concat(x if RANK == 1 else torch.ones(2, 2))
    assert ro.c_concat(torch.full([1], float(RANK))).tolist() == [0, 1]
