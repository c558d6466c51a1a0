"""Tests that each of two processes runs, under torchrun."""

import copy
import pickle
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import rankops_torch as ro
import torch
import torch.distributed as dist
from support import (
    KEYS,
    OPTIMIZERS,
    RANK,
    RELEASED,
    ROWS,
    Model,
    assert_same,
    draw_bags,
    last_parts,
    rows_of,
    train,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

ALONE = [dist.new_group([rank]) for rank in range(2)][RANK]


def joined_bags(seed):
    (ids, offsets), (more_ids, more_offsets) = draw_bags(2 * seed), draw_bags(2 * seed + 1)
    return torch.cat([ids, more_ids]), torch.cat([offsets, more_offsets + len(ids)])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("passes", [1, 2])
def test_two_processes_equal_one_on_the_joined_batch(name, passes):
    spread, whole = (Model(admit_after=2, group=g) for g in (dist.group.WORLD, ALONE))
    norms = []
    for model, batch in [
        (DistributedDataParallel(spread), lambda seed: draw_bags(2 * seed + RANK)),
        (whole, joined_bags),
    ]:
        optimizer = OPTIMIZERS[name](model.parameters())
        for seed in range(4 * passes):
            model(*batch(seed)).backward()
            if (seed + 1) % passes == 0:
                norms.append(
                    ro.clip_grad_norm_(model.parameters(), 0.9, [2, 1, torch.inf][seed % 3])
                )
                optimizer.step()
                model.zero_grad(set_to_none=seed % 4 < 2)
    assert 0 < spread.items.size() < whole.items.size()
    assert_close(norms[:4], norms[4:])
    assert_same(spread, whole, exactly=False)


def test_a_collection_takes_as_many_exchanges_as_one_table(monkeypatch):
    exchange, counts = dist.all_to_all_single, []

    def counted(*args, **options):
        counts[-1] += 1
        return exchange(*args, **options)

    monkeypatch.setattr(dist, "all_to_all_single", counted)
    for count in 1, 26:
        tables = {str(at): ro.KeyedEmbeddingBag(4, init_scale=0) for at in range(count)}
        collection = ro.EmbeddingBagCollection(tables)
        optimizer = ro.optim.SGD(collection.parameters(), lr=1)
        features = {name: KEYS[RANK::2, None] for name in tables}
        counts.append(0)
        collection(features).values().sum().backward()
        optimizer.step()
        counts.append(0)
        assert collection(features).values().eq(-0.5).all()
    assert counts == [10, 6, 10, 6]


@pytest.mark.parametrize(
    "words, features",
    [
        ("'plain' is missing", {"keyed": KEYS[:2, None]}),
        ("table 'plain'.*id 9", {"keyed": KEYS[:2, None], "plain": torch.tensor([[0], [9]])}),
    ],
)
def test_a_bad_feature_on_one_rank_raises_on_both(words, features):
    keyed = ro.KeyedEmbeddingBag(2)
    collection = ro.EmbeddingBagCollection({"keyed": keyed, "plain": ro.EmbeddingBag(3, 2)})
    good = {"keyed": KEYS[:, None], "plain": KEYS[:, None] % 3}
    with pytest.raises((KeyError, RuntimeError), match=words):
        collection(features if RANK == 1 else good)
    assert keyed.size() == 0
    assert collection(good).values().shape == (ROWS, 4)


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
    assert len(rows_of(module)) == ROWS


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


def test_gloo_is_never_the_last_to_hold_a_tensor(monkeypatch):
    """Its thread would need the GIL to free it, and would abort a process that is exiting."""
    exchange, given = dist.all_to_all_single, []

    def watched(*args):
        given.extend(map(weakref.ref, args[:2]))
        exchange(*args)

    monkeypatch.setattr(dist, "all_to_all_single", watched)
    with torch.inference_mode():
        ro.KeyedEmbedding(2)(KEYS)
    time.sleep(0.05)
    assert given and all(each() is not None and each()._use_count() > 1 for each in given)


def test_a_frozen_table_is_not_broadcast_in_each_step():
    table = ro.Embedding.from_pretrained(torch.zeros(3, 1))
    model = DistributedDataParallel(nn.Sequential(table, nn.Linear(1, 1)))
    table.weight.fill_(RANK)
    model(torch.tensor([0])).backward()
    assert table.weight.eq(RANK).all()


@pytest.mark.parametrize(
    "option", ["find_unused_parameters", "gradient_as_bucket_view", "static_graph"]
)
def test_the_options_of_ddp(option):
    model, alone = Model(False), Model(False, group=ALONE)
    for each in DistributedDataParallel(model, **{option: True}), alone:
        train(each, [ro.optim.Adam(each.parameters(), lr=0.1)], range(3))
    assert_same(model, alone, exactly=False)


def test_ddp_finds_the_tables_of_a_collection_that_it_wraps():
    tables = {
        "plain": ro.EmbeddingBag(2, 1, _weight=torch.zeros(2, 1), sparse=False),
        "keyed": ro.KeyedEmbeddingBag(1, init_scale=0),
    }
    model = DistributedDataParallel(ro.EmbeddingBagCollection(tables), find_unused_parameters=True)
    optimizer, features = ro.optim.SGD(model, lr=1), dict.fromkeys(tables, torch.tensor([[RANK]]))
    for _ in range(2):
        model(features).values().sum().backward()
        optimizer.step()
    assert model(features).values().tolist() == [[-1, -1]]


def test_join():
    batches = [draw_bags(seed) for seed in range(1 + RANK)]
    models = []
    for make in ro.EmbeddingBag, nn.EmbeddingBag:
        torch.manual_seed(0)
        models.append(DistributedDataParallel(make(ROWS, 2, sparse=False)))  # join() needs it
        optimizer = torch.optim.SGD(models[-1].parameters(), lr=0.1)
        with models[-1].join():
            for batch in batches:
                optimizer.zero_grad()
                models[-1](*batch).sin().sum().backward()
                optimizer.step()
    assert_same(*models, exactly=False)

    keyed = DistributedDataParallel(Model(False))
    with pytest.raises(RuntimeError, match="empty"), keyed.join():
        keyed(*batches[0])
    keyed = DistributedDataParallel(Model(False))
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        keyed.join(throw_on_early_termination=True),
    ):
        for batch in batches:
            keyed(*batch).backward()


@pytest.mark.parametrize("call", ["state_dict", "load_state_dict", "optimiser", "pickle"])
def test_a_process_that_saves_alone_is_told_and_disturbs_nothing(call, monkeypatch):
    group = dist.new_group()
    model = Model(False, group=group)
    optimizer, state = ro.optim.Adam(model.parameters()), model.state_dict()
    calls = {
        "state_dict": model.state_dict,
        "load_state_dict": lambda: model.load_state_dict(state),
        "optimiser": optimizer.state_dict,
        "pickle": model.items.weight.table.__reduce__,
    }
    if RANK == 0:
        monkeypatch.setattr("rankops_torch._ranks.PATIENCE", 0.01)
        options = group._get_backend(torch.device("cpu")).options
        timeout, options._timeout = options._timeout, timedelta(seconds=0.1)
        with (
            pytest.warns(match="every process"),
            pytest.raises(RuntimeError, match="every process"),
        ):
            calls[call]()
        options._timeout = timeout
    train(model, [optimizer], [RANK])  # for which the other process has been waiting
    time.sleep(0.01 * RANK)
    calls[call]()


def test_a_load_that_one_rank_refuses_changes_neither():
    module, whole = ro.KeyedEmbedding(1, max_rows=[100, 1][RANK]), ro.KeyedEmbedding(1, group=ALONE)
    whole(KEYS)
    with pytest.raises(RuntimeError, match="the table is full"):
        module.load_state_dict(whole.state_dict())
    assert module.size() == 0


def test_a_table_that_was_filled_before_its_group_existed():
    module = ro.KeyedEmbedding(1, group=ALONE)
    rows = module(KEYS)
    module.weight.table.ranks.group = None  # as if the default group had just been made
    with pytest.raises(RuntimeError, match="holds the keys of rank 0 of 1"):
        module(KEYS)
    module.load_state_dict(module.state_dict())
    assert module.size() < ROWS
    assert_close(module(KEYS), rows)


def test_released_shares_resume_as_they_did_then():
    saved, other = (torch.load(RELEASED / f"share-{rank}-of-2.pt") for rank in (RANK, 1 - RANK))
    model = Model(False, admit_after=2)
    optimizers = OPTIMIZERS["Adam"](model), torch.optim.Adagrad(ro.dense_parameters(model))
    for target, key in zip((model, *optimizers), ("model", "tables", "dense"), strict=True):
        if key != "dense":
            with pytest.raises(RuntimeError, match="on the rank that saved it"):
                target.load_state_dict(other[key])
        target.load_state_dict(saved[key])
    train(model, optimizers, range(4 + RANK, 8, 2))
    later = Model(False, admit_after=2)
    later.load_state_dict(saved["later"])
    assert_same(model, later, exactly=False)


def test_the_state_of_two_processes_resumes_on_one():
    spread, whole = Model(False, admit_after=2), Model(False, admit_after=2, group=ALONE)
    optimizer, whole_optimizer = ro.optim.Adam(spread), ro.optim.Adam(whole)
    train(spread, [optimizer], range(RANK, 6, 2))
    whole.load_state_dict(spread.state_dict())
    whole_optimizer.load_state_dict(optimizer.state_dict())
    for model, its_optimizer in (spread, optimizer), (whole, whole_optimizer):
        train(model, [its_optimizer], [7])
    assert_close(rows_of(spread.tags), rows_of(whole.tags))


def test_a_checkpoint_for_other_numbers_of_processes():
    """test_processes.py loads it."""
    model = Model(admit_after=2)
    optimizer = ro.optim.Adam(model.parameters(), lr=0.1)
    train(DistributedDataParallel(model), [optimizer], range(RANK, 4, 2))
    checkpoint = ro.Checkpoint()
    checkpoint.add("model", model)
    checkpoint.add("optimizer", optimizer)
    checkpoint.save("saved")
    states = [copy.deepcopy(model.state_dict())]
    train(model, [optimizer], [9])
    states.append(model.state_dict())
    if RANK == 0:
        torch.save(states, "expected.pt")


def test_the_state_of_one_process_is_spread_over_two():
    whole, spread = Model(False, admit_after=2, group=ALONE), Model(False, admit_after=2)
    optimizer, spread_optimizer = ro.optim.Adam(whole), ro.optim.Adam(spread)
    train(whole, [optimizer], range(3))
    spread.load_state_dict(whole.state_dict())
    spread_optimizer.load_state_dict(optimizer.state_dict())
    train(whole, [optimizer], range(3, 6))
    train(spread, [spread_optimizer], range(3, 6))
    assert_close(rows_of(spread.items), rows_of(copy.deepcopy(whole).items))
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
    with pytest.raises(RuntimeError, match="finite"):
        items.assign_rows(KEYS[:1], torch.full([1, 2], [1, torch.nan][RANK]))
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
