"""Tests the optimisers on both modules, and what PyTorch does with whole models."""

import copy
import io
import pickle

import pytest
import rankops_torch as ro
import torch
from support import KEYS, OPTIMIZERS, ROWS, WIDTH, Model, draw_bags, plain_step, rows_of, train
from torch import nn
from torch.testing import assert_close


def assert_same(model, other):
    assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def optimizers_of(model, name="Adam"):
    return OPTIMIZERS[name](model), torch.optim.SGD(model.parameters(), lr=0.01)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_steps_the_rows_that_have_a_gradient(name):
    plain = ro.EmbeddingBag(ROWS, WIDTH, dtype=torch.double)
    keyed = ro.KeyedEmbeddingBag(WIDTH, dtype=torch.double)
    keyed.assign_rows(KEYS, plain.weight)
    optimizer = OPTIMIZERS[name]([plain, keyed])
    w, a, b = plain.weight.clone(), torch.zeros_like(plain.weight), torch.zeros_like(plain.weight)
    for step in range(1, 6):
        ids, offsets = draw_bags(step)
        leaf = w.clone().requires_grad_()
        for output in (
            plain(ids, offsets),
            keyed(KEYS[ids], offsets),
            nn.functional.embedding_bag(ids, leaf, offsets),
        ):
            output.sin().sum().backward()
        optimizer.step()
        optimizer.step()  # with nothing kept, this is no step
        w[ids], a[ids], b[ids] = plain_step(name, step, w[ids], leaf.grad[ids], a[ids], b[ids])
    assert_close([plain.weight, keyed(KEYS[:, None])], [w, w])


def test_groups_have_their_own_settings_and_a_closure_is_called():
    modules = [ro.KeyedEmbeddingBag(1, init_scale=0) for _ in range(3)]
    optimizer = ro.optim.SGD([{"params": modules[0]}, {"params": modules[1:2], "lr": 2}], lr=1)
    optimizer.add_param_group({"params": nn.Sequential(modules[2]), "lr": torch.tensor(3.0)})

    def closure():
        sum(module(torch.tensor([[7]])) for module in modules).backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert [rows_of(module)[7].item() for module in modules] == [-1, -2, -3]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("order", ["model first", "optimiser first", "optimiser made later"])
def test_state_dicts_resume_a_run_exactly(name, order):
    options = {"admit_after": 2, "max_rows": 10, "when_full": "evict", "dtype": torch.bfloat16}
    model, resumed = Model(seed=1, **options), Model(seed=2, **options)
    optimizers = optimizers_of(model, name)
    train(model, optimizers, range(5))
    model_state, state = through_a_file([model.state_dict(), optimizers[0].state_dict()])
    assert len(model_state["items.waiting_keys"]) > 0

    if order == "optimiser made later":
        resumed.load_state_dict(model_state)
    resumed_optimizers = optimizers_of(resumed, name)
    resumed_optimizers[0].param_groups[0]["lr"] = 5
    if order == "model first":
        resumed.load_state_dict(model_state)
    resumed_optimizers[0].load_state_dict(state)
    if order == "optimiser first":
        resumed.load_state_dict(model_state)
    train(model, optimizers, range(5, 15))
    train(resumed, resumed_optimizers, range(5, 15))
    assert_same(model, resumed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_apart_and_alike(duplicate):
    model = Model(admit_after=2)
    optimizers = optimizers_of(model)
    train(model, optimizers, range(3))
    (other, other_optimizers), alone = duplicate((model, optimizers)), duplicate(model)
    train(model, optimizers, range(3, 6))
    assert_same(other, alone)
    alone(*draw_bags(0)).backward()  # which no optimiser must get
    train(other, other_optimizers, range(3, 6))
    assert_same(model, other)


def test_loading_weights_keeps_the_state_and_a_new_optimiser_drops_it():
    plain = ro.EmbeddingBag(1, 1, _weight=torch.zeros(1, 1))
    model = nn.ModuleList([plain, ro.KeyedEmbeddingBag(1, init_scale=0)])

    def step(optimizer, grad):
        for module in model:
            (module(torch.tensor([[0]])) * grad).backward()
        optimizer.step()
        return [module(torch.tensor([[0]])).item() for module in model]

    first = ro.optim.Adagrad(model, lr=1)
    step(first, 3)
    model.load_state_dict(model.state_dict())
    assert step(first, 4) == pytest.approx([-1.8] * 2)
    second = ro.optim.Adagrad(model, lr=1)
    assert step(second, 1) == pytest.approx([-2.8] * 2)
    with pytest.raises(RuntimeError, match="a newer optimiser has taken over"):
        first.step()


@pytest.mark.parametrize("what", ["model", "whole step"])
def test_a_compiled_model_trains_to_the_same_weights(what):
    torch.compiler.reset()
    model, compiled = Model(), Model()
    train(model, optimizers_of(model), range(3))
    tables, dense = optimizers_of(compiled)

    def step(ids, offsets):
        compiled(ids, offsets).backward()
        tables.step()

    if what == "model":
        compiled.compile(backend="aot_eager", dynamic=True)
    else:
        step = torch.compile(step, backend="aot_eager", dynamic=True)
    for seed in range(3):
        step(*draw_bags(seed))
        dense.step()
        dense.zero_grad()
    assert_close(compiled.state_dict(), model.state_dict())
    assert not torch.equal(compiled.words.weight, Model().words.weight)


@pytest.mark.parametrize("poisoned", range(4))
@pytest.mark.parametrize("with_keyed", [False, True])
def test_a_refused_gradient_changes_no_table(poisoned, with_keyed):
    model = nn.ModuleList(
        ro.KeyedEmbeddingBag(2) if with_keyed and at % 2 else ro.EmbeddingBag(3, 2)
        for at in range(4)
    )
    optimizer = ro.optim.Adagrad(model)
    for at, module in enumerate(model):
        (module(torch.tensor([[1]])).sum() * (torch.nan if at == poisoned else 1)).backward()
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="(?i)nan"):
        optimizer.step()
    optimizer.step()
    assert_same(model, before)


def test_errors_name_their_cause():
    model = Model()
    tied = ro.EmbeddingBag.from_pretrained(model.words.weight)
    adam, state = ro.optim.Adam(model), ro.optim.Ftrl(Model(), 1).state_dict()
    wide = ro.optim.Adam([ro.EmbeddingBag(ROWS, 9), *list(Model().children())[1:3]]).state_dict()
    for words, call in {
        "takes modules": lambda: ro.optim.SGD(model.parameters()),
        "no table of rankops_torch in Linear": lambda: ro.optim.SGD([model.top]),
        "learning_rate is required, and must be at least 0": lambda: ro.optim.SGD(model, lr=-1),
        "beta2": lambda: ro.optim.Adam(model, betas=(0.9, 1)),
        "share one weight": lambda: ro.optim.SGD([model, tied]),
        "more than one parameter group": lambda: adam.add_param_group({"params": model.tags}),
        "that of Ftrl, not of Adam": lambda: adam.load_state_dict(state),
        r"must have shape \[12, 2, 5\]": lambda: adam.load_state_dict(wide),
        "not the state of 3": lambda: adam.load_state_dict(optimizers_of(Model())[1].state_dict()),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            call()
    train(model, [adam], [0])
