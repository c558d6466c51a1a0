"""Every way to save gives whole tables. These run on one process, and on two."""

import copy
import pickle

import pytest
import rankops_torch as ro
import torch
import torch.distributed.checkpoint as dcp
from support import RANK, SIZE, Model, assert_same, parallel, rows_of, train, wait_for_all
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_run(**options):
    model = Model(admit_after=2, **options)
    return model, ro.optim.Adam(model.parameters(), lr=0.1)


def trained_run(**options):
    model, optimizer = new_run(**options)
    train(parallel(model), [optimizer], range(RANK, 3 * SIZE, SIZE))
    optimizer.param_groups[0]["lr"] = 0.2
    return model, optimizer


def assert_both_go_on_alike(run, other):
    assert len(rows_of(run[0].items)) > 0
    for model, optimizer in run, other:
        train(parallel(model), [optimizer], range(10 + RANK, 10 + 2 * SIZE, SIZE))
    assert_same(run[0], other[0])


def checkpoint_of(**sources):
    checkpoint = ro.Checkpoint()
    for name, source in sources.items():
        checkpoint.add(name, source)
    return checkpoint


def test_the_first_process_writes_the_state_dicts(folder):
    run, other = trained_run(), new_run(seed=3)
    states = [each.state_dict() for each in run]
    if RANK == 0:
        torch.save(states, folder / "run.pt")
    wait_for_all()
    for target, state in zip(other, torch.load(folder / "run.pt"), strict=True):
        target.load_state_dict(state)
    assert_both_go_on_alike(run, other)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    run = trained_run()
    assert_both_go_on_alike(run, duplicate(run))


@pytest.mark.parametrize("stateful", [False, True])
def test_torch_distributed_checkpoint(folder, stateful):
    run, other = trained_run(), new_run(seed=3)

    def entries(objects):
        named = zip(("model", "optimizer"), objects, strict=True)
        return {name: each if stateful else each.state_dict() for name, each in named}

    dcp.save(entries(run), checkpoint_id=folder)
    if SIZE == 1:  # some versions of PyTorch cannot send this error to another process
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load(entries(other), checkpoint_id=folder)
    loaded = entries(other)
    dcp.load(loaded, checkpoint_id=folder, planner=ro.LoadPlanner())
    for target, state in zip(other, [] if stateful else loaded.values(), strict=False):
        target.load_state_dict(state)
    assert_both_go_on_alike(run, other)


def test_saving_in_the_background(folder):
    (model, _), (other, _) = trained_run(), new_run()
    dcp.async_save({"model": model}, checkpoint_id=folder).result()
    dcp.load({"model": other}, checkpoint_id=folder, planner=ro.LoadPlanner())
    assert_same(model, other)


def test_a_checkpoint_resumes_a_run(folder):
    run, other = trained_run(), new_run(seed=3)
    epoch, loaded_epoch = torch.tensor(7), torch.tensor(0)
    checkpoint_of(model=parallel(run[0]), optimizer=run[1], epoch=epoch).save(folder / "größe")
    stale = other[0](torch.tensor([1]), torch.tensor([0]))
    checkpoint_of(model=other[0], optimizer=other[1], epoch=loaded_epoch).load(folder / "größe")
    assert loaded_epoch == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    other[0].zero_grad()
    assert_both_go_on_alike(run, other)


def test_a_checkpoint_holds_a_state_that_was_only_just_loaded(folder):
    run, between, other = trained_run(), new_run(), new_run()
    for source, target in zip(run[::-1], between[::-1], strict=True):
        target.load_state_dict(source.state_dict())
    checkpoint_of(model=between[0], optimizer=between[1]).save(folder)
    checkpoint_of(model=other[0], optimizer=other[1]).load(folder)
    assert_both_go_on_alike(run, other)


def test_a_warm_start_takes_the_weights_that_there_are(folder):
    model, optimizer = trained_run()
    checkpoint_of(model=model, optimizer=optimizer).save(folder)
    wider = Model().double()
    wider.extra = nn.Linear(1, 1)
    checkpoint = checkpoint_of(model=wider, optimizer=ro.optim.Adagrad(wider.parameters()))
    assert checkpoint.warm_start(folder) == ["model.extra.bias", "model.extra.weight"]
    assert_close(rows_of(wider.items), rows_of(model.items), check_dtype=False)
    assert_close(wider.words.weight, model.words.weight, check_dtype=False)
    with pytest.raises(RuntimeError, match="none of the entries"):
        checkpoint_of(other=wider).warm_start(folder)


def test_buffers_are_those_of_the_first_process_and_tied_weights_are_stored_once(folder):
    def new_model():
        model = nn.Sequential(nn.BatchNorm1d(1), ro.Embedding(1, 1), nn.Linear(1, 1, bias=False))
        model[2].weight = nn.init.ones_(model[1].weight)
        return model

    model, other = new_model(), new_model()
    model[0](torch.full([2, 1], 10.0 + RANK))
    checkpoint_of(model=model).save(folder)
    checkpoint_of(model=other).load(folder)
    assert (other[0].running_mean.item(), other[0].num_batches_tracked.item()) == (1, 1)


def test_a_checkpoint_refuses_to_lose_a_model(folder):
    (model, optimizer), (fresh, fresh_optimizer) = trained_run(), new_run()
    checkpoint = checkpoint_of(model=model, optimizer=optimizer)
    checkpoint.save(folder)
    forgetful = checkpoint_of(model=fresh, optimizer=fresh_optimizer)
    for words, call in {
        "model.items": lambda: forgetful.save(folder),
        "add their modules too": lambda: checkpoint_of(optimizer=optimizer).save(folder / "other"),
        "clashes": lambda: checkpoint.add("model.top.bias", torch.ones(1)),
        "torch.optim.sgd.SGD": lambda: checkpoint.add(
            "sgd", torch.optim.SGD(model.top.parameters())
        ),
        "(?i)nan": lambda: checkpoint_of(x=torch.tensor(torch.nan)).save(folder / "other"),
        "missing": lambda: checkpoint.load(folder / "missing"),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            call()
    forgetful.save(folder, replace=True)
    checkpoint.load(folder)
    assert model.items.size() == 0
