"""Each habit of PyTorch's users gives PyTorch's result, or an error that says what to do.

These run on one process, and on two under DistributedDataParallel. There both have the same batch,
so their mean gradient is that of one. Rows start at 1, and SGD has the rate 0.1.
"""

import copy
from contextlib import nullcontext

import pytest
import rankops_torch as ro
import torch
from support import SIZE, parallel
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH = 4, 2
EVERY_ID = torch.arange(ROWS)[:, None]
PLAIN = ["Embedding", "EmbeddingBag", "collection"]
KEYED = ["KeyedEmbedding", "KeyedEmbeddingBag", "keyed collection"]


class Net(nn.Module):
    """A table of ones, and a factor of 1. `kind` is a name above, or "PyTorch"."""

    def __init__(self, kind, sparse=True):
        super().__init__()
        if kind in KEYED:
            table = ro.KeyedEmbedding(WIDTH) if kind == KEYED[0] else ro.KeyedEmbeddingBag(WIDTH)
            table.assign_rows(torch.arange(ROWS), torch.ones(ROWS, WIDTH))
        else:
            make = {"PyTorch": nn.Embedding, "Embedding": ro.Embedding}.get(kind, ro.EmbeddingBag)
            table = make(ROWS, WIDTH, sparse=sparse, _weight=torch.ones(ROWS, WIDTH))
        self.inner = ro.EmbeddingBagCollection({"id": table}) if "collection" in kind else table
        self.factor = nn.Parameter(torch.ones(()))

    @property
    def table(self):
        return (
            self.inner.embedding_bags["id"] if hasattr(self.inner, "embedding_bags") else self.inner
        )

    def look_up(self, ids):
        rows = self.inner(ids) if self.inner is self.table else self.inner({"id": ids})["id"]
        return rows.view(-1, WIDTH)

    def forward(self, *ids, extra=None):
        """A loss, whose gradient is 1 for the rows of the ids."""
        loss = (self.look_up(torch.tensor(ids)[:, None]) * self.factor).sum()
        return loss if extra is None else loss + extra(self)

    def values(self):
        with torch.no_grad():
            return [self.look_up(EVERY_ID), self.factor.clone()]


def beside_pytorch(habit, kind, sparse=True):
    """Runs habit(net) on ours and on PyTorch's, compares the two, and returns the rows."""
    results = []
    for net in Net(kind, sparse), Net("PyTorch", sparse):
        results.append([habit(net), *net.values()])
    assert_close(*results)
    return results[0][1]


def sgd(net):
    """Ours for a keyed table. Otherwise PyTorch's, so that only the module differs."""
    make = ro.optim.SGD if hasattr(net.table, "assign_rows") else torch.optim.SGD
    return make(net.parameters(), lr=0.1)


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimiser"])
def test_zero_grad(kind, set_to_none, through):
    def habit(net):
        model, optimizer = parallel(net), ro.optim.SGD(net.parameters(), lr=0.1, weight_decay=1)
        (100 * model(0, 1)).backward()
        (model if through == "model" else optimizer).zero_grad(set_to_none)
        model(0).backward()
        optimizer.step()
        (model if through == "model" else optimizer).zero_grad(set_to_none)
        optimizer.step()

    assert_close(beside_pytorch(habit, kind)[:, 0], torch.tensor([0.8, 1, 1, 1]))


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("how", ["attribute", "parent", "loop"])
def test_freezing_and_thawing(kind, how):
    def habit(net):
        optimizer = sgd(net)
        for trains, row in (False, 0), (True, 1):
            if how == "attribute":
                net.table.weight.requires_grad = trains
            elif how == "parent":
                net.requires_grad_(trains)
            else:
                for parameter in net.parameters():
                    parameter.requires_grad_(trains)
            net.factor.requires_grad_()
            parallel(net)(row).backward()
            optimizer.step()
            net.zero_grad()

    assert_close(beside_pytorch(habit, kind)[:, 0], torch.tensor([1, 0.92, 1, 1]))


@pytest.mark.parametrize("kind", PLAIN + KEYED)
def test_a_backward_pass_for_some_inputs(kind):
    def habit(net):
        net(0).backward(inputs=[net.factor])
        torch.autograd.grad(net(1), net.factor)
        net(2).backward(inputs=[net.table.weight])
        torch.autograd.backward(net(3), inputs=list(net.parameters()))
        sgd(net).step()

    assert_close(beside_pytorch(habit, kind)[:, 0], torch.tensor([1, 1, 0.9, 0.9]))


@pytest.mark.parametrize("kind", PLAIN + KEYED)
def test_accumulating_without_synchronising(kind):
    def habit(net):
        model = parallel(net)
        with model.no_sync() if SIZE > 1 else nullcontext():
            model(0, 1).backward()
        model(1, 2).backward()
        sgd(net).step()

    assert_close(beside_pytorch(habit, kind)[:, 0], torch.tensor([0.9, 0.8, 0.9, 1]))


@pytest.mark.parametrize("kind", PLAIN + KEYED)
def test_a_copy_and_another_type(kind):
    def habit(net):
        other, optimizer = copy.deepcopy(net), sgd(net)
        net.to(torch.double).cpu()
        assert net.table.weight.dtype == torch.double
        for each, its_optimizer, row in (net, optimizer, 0), (other, sgd(other), 1):
            parallel(each)(row).backward()
            its_optimizer.step()
        return other.values()

    assert beside_pytorch(habit, kind)[:, 0].tolist() == [0.9, 1, 1, 1]


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize(
    "name, sparse", [("SGD", True), ("Adagrad", True), ("AdamW", False), ("RMSprop", False)]
)
def test_pytorchs_optimisers(kind, name, sparse):
    def habit(net):
        model, optimizer = parallel(net), getattr(torch.optim, name)(net.parameters(), lr=0.1)
        for ids in (0, 1), (1, 1, 2):
            optimizer.zero_grad()
            model(*ids).square().backward()
            optimizer.step()

    with torch.sparse.check_sparse_tensor_invariants():
        assert beside_pytorch(habit, kind, sparse)[:2].lt(1).all()


def tied_output(net):
    return (net.look_up(EVERY_ID[:2]) @ net.table.weight.T).sin().sum()


def l2_term(net):
    return sum(parameter.square().sum() for parameter in net.parameters())


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize("extra", [tied_output, l2_term])
@pytest.mark.parametrize("sparse", [False, True] if SIZE == 1 else [False])
def test_a_loss_on_the_weight(kind, extra, sparse):
    def habit(net):
        make = torch.optim.SGD if type(net.table) is nn.Embedding else ro.optim.SGD
        parallel(net)(0, extra=extra).backward()
        make(net.parameters(), lr=0.1).step()

    assert beside_pytorch(habit, kind, sparse).ne(1).all()


@pytest.mark.parametrize("kind", PLAIN)
def test_averaging_initialising_and_asking_for_a_gradient(kind):
    def habit(net):
        average, optimizer = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9)), sgd(net)
        net.factor.requires_grad_(False)
        model = parallel(net)
        for _ in range(10):
            optimizer.zero_grad()
            model(0).backward()
            optimizer.step()
            average.update_parameters(net)
        assert average.module.values()[0][0, 0].item() == pytest.approx(0.551, abs=1e-3)
        nn.init.constant_(net.table.weight, 3)
        return torch.autograd.grad(net(1).square(), net.table.weight)[0].to_dense()

    assert beside_pytorch(habit, kind).eq(3).all()


def step_by(make):
    def habit(net):
        optimizer = make(net.parameters(), lr=0.1)
        net(0).backward()
        optimizer.step()

    return habit


@pytest.mark.parametrize("kind", KEYED)
@pytest.mark.parametrize(
    "habit",
    [
        *map(
            step_by, [torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad, torch.optim.RMSprop]
        ),
        step_by(lambda *args, **lr: torch.optim.SGD(*args, **lr, foreach=True, momentum=0.9)),
        step_by(lambda *args, **lr: torch.optim.AdamW(*args, **lr, fused=True)),
        lambda net: net(0, extra=tied_output),
        lambda net: net(0, extra=l2_term),
        lambda net: nn.functional.linear(torch.ones(3, WIDTH), net.table.weight),
        lambda net: AveragedModel(net).update_parameters(net),
        lambda net: nn.init.normal_(net.table.weight),
        lambda net: nn.init.zeros_(net.table.weight),
        lambda net: nn.init.xavier_uniform_(net.table.weight),
        lambda net: nn.init.orthogonal_(net.table.weight),
        lambda net: net.table.weight.data.normal_(),
        lambda net: net.table.weight.detach().mul_(2),
        lambda net: net.table.weight.detach().numpy(),
        lambda net: setattr(net.table.weight, "data", torch.ones(ROWS, WIDTH)),
        lambda net: net.table.weight.register_hook(print),
        lambda net: torch.autograd.grad(net(0), net.table.weight),
        lambda net: torch.autograd.grad(net(0), list(net.parameters()), allow_unused=True),
    ],
)
def test_what_needs_a_keyed_tables_elements_is_refused(kind, habit):
    net = Net(kind)
    with pytest.raises(RuntimeError, match="dense_parameters"):
        habit(net)
    assert net.values()[0].eq(1).all()
    assert ro.dense_parameters(net) == [net.factor]


@pytest.mark.parametrize("kind", KEYED)
@pytest.mark.parametrize("how", ["mul_", "copy_", "foreach", "data"])
def test_a_running_average_cannot_write_to_a_keyed_state_dict(kind, how):
    [rows] = [each for name, each in Net(kind).state_dict().items() if name.endswith("rows")]
    with pytest.raises(RuntimeError), torch.no_grad():
        {
            "mul_": lambda: rows.mul_(0.9),
            "copy_": lambda: rows.detach().copy_(rows * 0.9),
            "foreach": lambda: torch._foreach_lerp_([rows], [rows * 2], 0.1),
            "data": lambda: rows.data.mul_(0.9),
        }[how]()


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("norm_type", [2, 1, torch.inf])
def test_our_clipping(kind, sparse, norm_type):
    results = []
    for net, clip in (
        (Net(kind, sparse), ro.clip_grad_norm_),
        (Net("PyTorch", False), nn.utils.clip_grad_norm_),
    ):
        model = parallel(net)
        for ids in (0, 1, 1), (1, 3):
            (1000 * model(*ids)).backward()
        norm = clip(net.parameters(), 1, norm_type)
        sgd(net).step()
        results.append([norm, *net.values()])
    assert_close(*results)


def clip_by_norm(net):
    (1000 * parallel(net)(0, 1, 1)).backward()
    norm = nn.utils.clip_grad_norm_(net.parameters(), 1)
    sgd(net).step()
    return norm


def clip_by_value(net):
    (1000 * parallel(net)(0, 1, 1)).backward()
    nn.utils.clip_grad_value_(net.parameters(), 1)
    sgd(net).step()


def scale_the_loss(net):
    model, optimizer, scaler = parallel(net), sgd(net), torch.amp.GradScaler("cpu")
    for factor in 1, torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(factor * model(0)).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize(
    "habit, sparse, advice",
    [
        (clip_by_norm, False, "ro.clip_grad_norm_"),
        (clip_by_value, False, "ro.clip_grad_norm_"),
        (scale_the_loss, False, "bfloat16"),
        (scale_the_loss, True, "bfloat16"),
    ],
)
def test_pytorchs_clipping_and_scaling(kind, habit, sparse, advice):
    if kind in KEYED and SIZE > 1:
        with pytest.raises(RuntimeError, match=advice):
            habit(Net(kind))
    else:
        assert 0.8 < beside_pytorch(habit, kind, sparse)[0, 0] < 1


@pytest.mark.parametrize("kind", PLAIN)
def test_pytorchs_clipping_of_a_sparse_gradient(kind):
    """Early versions of PyTorch refuse it."""
    try:
        clip_by_norm(Net("PyTorch"))
    except NotImplementedError:
        with pytest.raises(NotImplementedError):
            clip_by_norm(Net(kind))
    else:
        assert 0.8 < beside_pytorch(clip_by_norm, kind)[0, 0] < 1


@pytest.mark.parametrize("kind", PLAIN + KEYED)
def test_scaling_a_gradient_by_hand(kind):
    def habit(net):
        parallel(net)(0).backward()
        for parameter in net.parameters():
            parameter.grad /= 4
            parameter.grad.mul_(torch.tensor(2.0))
        sgd(net).step()

    assert beside_pytorch(habit, kind)[0, 0].item() == pytest.approx(0.95)


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    def habit(net):
        def inner(factor):
            return (net.look_up(EVERY_ID[:2]) * factor).sin().sum()

        checkpoint(inner, net.factor, use_reentrant=reentrant).backward()
        sgd(net).step()

    if kind in KEYED:
        with pytest.raises(RuntimeError, match="outside"):
            habit(Net(kind))
    else:
        assert beside_pytorch(habit, kind)[:2].lt(1).all()


class LookUp(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids):
        return self.net.look_up(ids) * ids


@pytest.mark.skipif(SIZE > 1, reason="these are slow, and involve no other process")
@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("how", ["export", "fullgraph", "share_memory"])
def test_whole_graphs_and_shared_memory(kind, how):
    def habit(net):
        torch.compiler.reset()
        model = {
            "export": lambda it: torch.export.export(it, (EVERY_ID,)).module(),
            "fullgraph": lambda it: torch.compile(it, backend="aot_eager", fullgraph=True),
            "share_memory": nn.Module.share_memory,
        }[how](LookUp(net))
        model(EVERY_ID).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model(EVERY_ID), net.table.weight.is_shared()

    if kind in KEYED:
        with pytest.raises(RuntimeError, match="keyed table|compiler.disable"):
            habit(Net(kind))
    else:
        beside_pytorch(habit, kind, sparse=False)


@pytest.mark.parametrize("kind", PLAIN)
def test_function_transforms(kind):
    def habit(net):
        def loss(parameters):
            return torch.func.functional_call(net, parameters, (0, 1, 1)).square()

        return list(torch.func.grad(loss)(dict(net.named_parameters())).values())

    beside_pytorch(habit, kind, sparse=False)


@pytest.mark.parametrize("kind", PLAIN + KEYED)
@pytest.mark.parametrize("tables_first", [False, True])
def test_a_second_optimiser_over_all_parameters(kind, tables_first):
    """Released programs have one. It must not step a table again."""
    net = Net(kind).requires_grad_(False)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1), ro.optim.SGD(net, lr=0.1)]
    net.requires_grad_()(0).backward()
    with nullcontext() if tables_first else pytest.raises(RuntimeError, match="dense_parameters"):
        for optimizer in optimizers[:: -1 if tables_first else 1]:
            optimizer.step()
    if tables_first:
        assert net.values()[0][0, 0].item() == pytest.approx(0.9)
