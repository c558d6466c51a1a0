"""Tests EmbeddingBagCollection against TorchRec's, and against its own tables called one by one."""

import copy

import pytest
import rankops_torch as ro
import torch
import torchrec
from support import ROWS, assert_same, draw_bags
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

WIDTHS = {"users": 4, "goods": 7, "tags": 4}
FEATURES = {"users": ["user", "shared"], "goods": ["shared", "clicked", "item"]}
NAMES = ["item", "ignored", "tags", "shared", "user", "clicked"]


def jagged(batch, weighted=False):
    lengths = torch.randint(4, (len(NAMES) * batch,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    weights = torch.rand(len(ids)).requires_grad_() if weighted else None
    return torchrec.KeyedJaggedTensor(NAMES, ids, weights, lengths)


def table_like(weight, is_keyed, **options):
    if not is_keyed:
        return ro.EmbeddingBag(*weight.shape, _weight=weight.detach().clone(), **options)
    table = ro.KeyedEmbeddingBag(weight.shape[1], dtype=weight.dtype, **options)
    table.assign_rows(torch.arange(len(weight)), weight)
    return table


@pytest.mark.parametrize("keyed", [[], ["goods"], list(WIDTHS)])
@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("batch", [1, 5])
def test_it_trains_as_torchrecs_does(keyed, mode, weighted, batch):
    torch.manual_seed(batch)
    configs = [
        torchrec.EmbeddingBagConfig(
            ROWS,
            width,
            name,
            feature_names=FEATURES.get(name, []),
            pooling=torchrec.PoolingType[mode.upper()],
        )
        for name, width in WIDTHS.items()
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, weighted)
    tables = {
        name: table_like(each.weight, name in keyed, mode=mode)
        for name, each in theirs.embedding_bags.items()
    }
    ours = ro.EmbeddingBagCollection(tables, FEATURES, weighted)
    batches, results = [jagged(batch, weighted) for _ in range(3)], []
    for module, make in (ours, ro.optim.SGD), (theirs, torch.optim.SGD):
        optimizer, seen = make(module.parameters(), lr=0.5), []
        for features in copy.deepcopy(batches):
            optimizer.zero_grad()
            pooled = module(features)
            (pooled.values().sin().sum() + pooled["shared@goods"].sum()).backward()
            optimizer.step()
            seen += [pooled.values(), pooled.to_dict(), features.weights().grad if weighted else 0]
        results.append((pooled.keys(), pooled.length_per_key(), seen))
    assert results[0][:2] == results[1][:2]
    assert_close(results[0][2], results[1][2])
    if not keyed:
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
@pytest.mark.parametrize("batch", [0, 3, 2000])  # the last is enough for threads to share tables
def test_a_dict_gives_what_the_tables_give_one_by_one(dtype, batch):
    torch.manual_seed(0)
    tables = nn.ModuleDict(
        {
            "padded": ro.EmbeddingBag(ROWS, 5, padding_idx=1),
            "keyed": ro.KeyedEmbeddingBag(6, mode="sum", padding_key=1),
            "dense": ro.EmbeddingBag(ROWS, 5, mode="sum", sparse=False, include_last_offset=True),
            "largest": ro.EmbeddingBag(ROWS, 3, mode="max", sparse=False),
            "frozen": ro.EmbeddingBag.from_pretrained(torch.randn(ROWS, 5)),
            "waiting": ro.KeyedEmbeddingBag(4, admit_after=2),
            "last": ro.EmbeddingBag(ROWS, 5),
        }
    ).to(dtype)
    ids, offsets = draw_bags(0, batch)
    features = {name: (torch.randint(ROWS, (2, batch)).T,) for name in tables}
    features["keyed"] = ids.int(), offsets.int(), ids.sin().to(dtype)
    features["dense"] = ids, torch.cat([offsets, torch.tensor([len(ids)])]), ids.cos().to(dtype)
    collection = ro.EmbeddingBagCollection(copy.deepcopy(tables))
    optimizers = [ro.optim.Adagrad(each.parameters(), lr=0.1) for each in (tables, collection)]
    for _ in range(3):
        apart = torch.cat([table(*features[name]) for name, table in tables.items()], dim=1)
        together = collection(features | {"last": features["last"][0]}).values()
        assert_close(together, apart, atol=0, rtol=0)
        for output, optimizer in zip((apart, together), optimizers, strict=True):
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
    assert_same(collection.embedding_bags, tables)


def test_features_that_share_a_keyed_table_count_as_one_call():
    table = ro.KeyedEmbeddingBag(1, admit_after=2)
    keys = torch.tensor([[-1]])
    collection = ro.EmbeddingBagCollection({"items": table}, {"items": ["a", "b"]})
    collection({"a": keys.int(), "b": keys.view(torch.uint64)})
    assert (table.size(), table.waiting()) == (0, 1)


def test_a_backward_pass_for_one_of_the_tables():
    tables = {name: ro.KeyedEmbeddingBag(1) for name in "ab"} | {"c": ro.EmbeddingBag(1, 1)}
    pooled = ro.EmbeddingBagCollection(tables)(dict.fromkeys(tables, torch.tensor([[0]])))
    pooled.values().sum().backward(inputs=[tables["b"].weight])
    assert [table.weight.grad is not None for table in tables.values()] == [False, True, False]


def test_each_pass_and_the_step_is_one_call_into_the_library():
    class Calls(TorchDispatchMode):
        ours = []

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ours += [op.name()] if op.namespace == "rankops" else []
            return op(*args, **kwargs or {})

    tables = {
        str(at): ro.EmbeddingBag(3, 2) if at % 2 else ro.KeyedEmbeddingBag(2) for at in range(26)
    }
    collection = ro.EmbeddingBagCollection(tables)
    optimizer = ro.optim.RowwiseAdagrad(collection.parameters())
    with Calls():
        collection(dict.fromkeys(tables, torch.tensor([[1]]))).values().sum().backward()
        optimizer.step()
    assert Calls.ours == ["rankops::_pool", "rankops::_pool_backward", "rankops::_step"]


def test_errors_name_their_cause_and_make_no_row():
    tables = {
        "a": ro.KeyedEmbeddingBag(2),
        "b": ro.EmbeddingBag(3, 2),
        "c": ro.KeyedEmbeddingBag(2, max_rows=1),
    }
    collection, one = ro.EmbeddingBagCollection(tables), torch.tensor([[1]])
    good, flat = dict.fromkeys(tables, one), one[0]
    short = torchrec.KeyedJaggedTensor(list(tables), torch.arange(2), lengths=torch.ones(3).int())
    mixed = ro.EmbeddingBagCollection({"a": tables["a"], "b": ro.EmbeddingBag(3, 2).double()})
    shared = ro.EmbeddingBagCollection({"a": tables["a"]}, {"a": ["a", "b"]})
    for words, call in {
        "'b' is missing": lambda: collection({"a": one, "c": one}),
        "table 'b'.*id 5": lambda: collection(good | {"b": 5 * one}),
        "table 'c'.*is full": lambda: collection(good | {"c": torch.tensor([[1, 2]])}),
        "table 'c'.*offsets must start at 0": lambda: collection(good | {"c": (flat, flat)}),
        "table 'b'.*one batch size": lambda: collection(good | {"b": one.expand(2, 1)}),
        "table 'b'.*one dtype": lambda: mixed(good),
        "offsets must rise from 0": lambda: collection(short),
        "offsets must be integers from 0": lambda: shared(good | {"b": (flat, flat)}),
        r"one batch size \(got \[1, 2\]": lambda: shared(good | {"b": one.expand(2, 1)}),
        "no feature 'x'": lambda: ro.PooledFeatures(["a"], [1], one)["x"],
        "must name tables": lambda: ro.EmbeddingBagCollection(tables, {"x": ["a"]}),
        "a list of different features": lambda: ro.EmbeddingBagCollection(tables, {"a": "ab"}),
        "listed twice": lambda: ro.EmbeddingBagCollection(tables | {"d": tables["a"]}),
        "got a torch.nn": lambda: ro.EmbeddingBagCollection({"a": nn.EmbeddingBag(1, 1)}),
    }.items():
        with pytest.raises((KeyError, TypeError, ValueError, RuntimeError), match=words):
            call()
    assert tables["a"].size() == 0
