"""Tests Publisher in one process."""

import pytest
import rankops_torch as ro
import torch
from support import KEYS, Model, last_parts, train
from torch import nn
from torch.testing import assert_close


def test_each_version_holds_the_values_of_its_time(tmp_path):
    model, counts = Model(), torch.arange(6, dtype=torch.int16).view(2, 3).T
    publisher = ro.Publisher(tmp_path / "größe")
    for name, source in [
        ("words", model.words),
        ("items", model.items),
        ("top", model.top.weight),
        ("counts", counts),
    ]:
        publisher.add(name, source)
    optimizers = ro.optim.Adam(model), torch.optim.SGD(model.top.parameters(), lr=0.1)
    for version in 1, 2:
        train(model, optimizers, [version])
        if version == 2:
            model.bfloat16()  # which moves all its memory
        assert publisher.publish() == version
        [part], items = last_parts(tmp_path / "größe"), model.items.state_dict()
        assert_close(part["items.keys"].view(torch.int64), items["keys"])
        assert_close(part["items.rows"], items["rows"].float(), atol=0, rtol=0)
        tensors = [model.words.weight, model.top.weight, counts]
        assert_close([part["words"], part["top"], part["counts"]], tensors, atol=0, rtol=0)


def test_later_versions_hold_what_changed_in_pytorchs_own_8_bits(tmp_path):
    items = ro.KeyedEmbeddingBag(8)
    optimizer, publisher = ro.optim.SGD(items, lr=1), ro.Publisher(tmp_path, bits=8)
    publisher.add("items", items)
    items(torch.arange(1000)[None])
    publisher.publish()
    key = torch.tensor([[7]])
    items(key).sin().sum().backward()
    optimizer.step()
    items.erase_rows(torch.tensor([9]))
    publisher.publish()
    [part] = last_parts(tmp_path)
    assert (part["items.keys"].tolist(), part["items.dropped_keys"].tolist()) == ([7], [9])
    assert_close(part["items.rows"], torch.ops.quantized.embedding_bag_byte_prepack(items(key)))


def test_the_other_modules_and_replacing_a_model(tmp_path):
    tables = {"a": ro.EmbeddingBag(3, 2), "b": ro.KeyedEmbeddingBag(2)}
    first, rows = ro.Publisher(tmp_path), ro.Embedding(4, 2)
    first.add("all", ro.EmbeddingBagCollection(tables))
    first.add("rows", rows)
    first.add("keyed", ro.KeyedEmbedding(2))
    tables["b"](KEYS[None])
    first.publish()
    [part] = last_parts(tmp_path)
    assert_close([part["all.a"], part["rows"]], [tables["a"].weight, rows.weight])
    assert (len(part["all.b.keys"]), len(part["keyed.keys"])) == (len(KEYS), 0)
    careful, replacing = ro.Publisher(tmp_path), ro.Publisher(tmp_path, replace=True)
    for publisher in careful, replacing:
        publisher.add("rows", rows)
    with pytest.raises(RuntimeError, match="replace"):
        careful.publish()
    assert replacing.publish() == 2


def test_errors_name_their_cause(tmp_path):
    publisher, weight = ro.Publisher(tmp_path, bits=4), torch.full([2], torch.inf)
    publisher.add("weight", weight)
    for words, call in {
        "bits must be 8, 4 or 32": lambda: ro.Publisher(tmp_path, bits=16),
        "clashes with an entry": lambda: publisher.add("weight", KEYS),
        "need an even one": lambda: publisher.add("odd", ro.KeyedEmbeddingBag(3)),
        "got a Linear": lambda: publisher.add("layer", nn.Linear(1, 1)),
        "got ComplexFloat": lambda: publisher.add("complex", weight.cfloat()),
        "only dense tensors": lambda: publisher.add("sparse", weight.to_sparse()),
        "must be finite": publisher.publish,
    }.items():
        with pytest.raises((TypeError, RuntimeError), match=words):
            call()
    weight.zero_()
    assert publisher.publish() == 1
    assert list(last_parts(tmp_path)[0]) == ["weight"]
