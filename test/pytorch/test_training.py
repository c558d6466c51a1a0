"""Tests the optimisers on both modules, and what PyTorch does with whole models."""

import copy
import io
import pickle

import pytest
import rankops_torch as ro
import torch
from support import (
    KEYS,
    OPTIMIZERS,
    RELEASED,
    ROWS,
    WIDTH,
    Model,
    assert_same,
    draw_bags,
    plain_step,
    rows_of,
    train,
)
from torch import nn
from torch.testing import assert_close


def optimizers_of(model, name="Adam"):
    return OPTIMIZERS[name](model), torch.optim.SGD(ro.dense_parameters(model), lr=0.01)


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
    w, a, b = (
        plain.weight.detach().clone(),
        torch.zeros_like(plain.weight),
        torch.zeros_like(plain.weight),
    )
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


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (ro.optim.SGD, torch.optim.SGD),
        (ro.optim.Adagrad, torch.optim.Adagrad),
        (ro.optim.Adam, torch.optim.AdamW),
    ],
)
def test_dense_parameters_of_any_shape_are_stepped_as_by_pytorch(device, ours, theirs):
    starts = [torch.randn(shape, device=device) for shape in [(), (0,), (5,), (3, 4), (2, 3, 4, 5)]]
    starts += [starts[3].T, starts[4].to(memory_format=torch.channels_last), starts[2].double()]
    decay, results = 0 if ours is ro.optim.Adagrad else 0.1, []
    for make in ours, theirs:
        parameters = nn.ParameterList(start.clone() for start in starts)
        optimizer = make(parameters.named_parameters(), lr=0.1, weight_decay=decay)
        for step in range(3):
            optimizer.zero_grad()
            sum(each.sin().sum() for each in parameters[step % 2 :]).backward()
            optimizer.step()
        results.append(list(parameters))
    assert_close(*results)


def test_parameters_that_share_memory_are_both_stepped():
    weight = torch.zeros(100, 100)
    parameters = [nn.Parameter(weight) for _ in range(8)]
    sum(each.sum() for each in parameters).backward()
    ro.optim.SGD(parameters, lr=1).step()
    assert weight.eq(-8).all()


def test_the_hooks_of_an_optimiser_see_and_change_its_state():
    model = Model()
    optimizer, seen = ro.optim.Adam(model.parameters()), []
    train(model, [optimizer], range(2))

    def steps_of(state):
        return [each["step"] for each in state["state"].values()]

    def add_steps(_, state):
        seen.append(steps_of(state))
        return state | {
            "state": {at: each | {"step": each["step"] + 10} for at, each in state["state"].items()}
        }

    with optimizer.register_state_dict_post_hook(add_steps, prepend=True):
        state = optimizer.state_dict()
    optimizer.register_load_state_dict_pre_hook(add_steps)
    optimizer.register_load_state_dict_post_hook(
        lambda it: seen.append(steps_of(it.state_dict())), prepend=True
    )
    optimizer.load_state_dict(state)
    assert seen == [[2] * 5, [12] * 5, [22] * 5]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_released_state_resumes_as_it_did_then(name):
    saved, model = torch.load(RELEASED / "one-process.pt")[name], Model(admit_after=2)
    optimizers = OPTIMIZERS[name](model), torch.optim.Adagrad(ro.dense_parameters(model))
    for target, key in zip((model, *optimizers), ("model", "tables", "dense"), strict=True):
        target.load_state_dict(saved[key])
    assert_same(model, saved["model"])
    train(model, optimizers, range(3, 6))
    assert_same(model, saved["later"], exactly=False)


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
    adam, state = ro.optim.Adam(model), ro.optim.Ftrl(Model(), 1).state_dict()
    wide = ro.optim.Adam([ro.EmbeddingBag(ROWS, 9), *list(Model().children())[1:3]]).state_dict()
    for words, call in {
        "no table of rankops_torch in Linear": lambda: ro.optim.SGD([model.top]),
        "learning_rate is required, and must be at least 0": lambda: ro.optim.SGD(model, lr=-1),
        "beta2": lambda: ro.optim.Adam(model, betas=(0.9, 1)),
        "more than one parameter group": lambda: adam.add_param_group({"params": model.tags}),
        "that of Ftrl, not of Adam": lambda: adam.load_state_dict(state),
        r"must have shape \[12, 2, 5\]": lambda: adam.load_state_dict(wide),
        "not the state of 3": lambda: adam.load_state_dict(optimizers_of(Model())[1].state_dict()),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
            call()
    train(model, [adam], [0])
