"""What goes over all of a model's parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ._collectives import c_concat
from ._keyed import KeyedTable
from ._keyed_weight import KeyedWeight
from ._library import ops
from ._plain import PlainTable


def tables_in(module: nn.Module) -> list[Tensor]:
    """The parameters of our modules, each once."""
    ours = (each for each in module.modules() if isinstance(each, PlainTable | KeyedTable))
    weights = (each._parameters.get("weight") for each in ours)
    return list(dict.fromkeys(weight for weight in weights if weight is not None))


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """All of `model.parameters()` but the tables of this package, in the same order."""
    tables = set(tables_in(model))
    return [parameter for parameter in model.parameters() if parameter not in tables]


def _summed_values(parameter: Tensor) -> Tensor | None:
    """The gradient's own elements, in which no row is listed twice."""
    grad = parameter.grad
    if grad is None or not grad.is_sparse:
        return grad
    rows = grad._indices()[0]
    if not (rows[1:] > rows[:-1]).all():  # autograd forgets that a gradient is coalesced
        grad = parameter.grad = grad.coalesce()
    return grad._values()


def _norm(tensors: Iterable[Tensor], norm_type: float) -> Tensor:
    return nn.utils.get_total_norm([each for each in tensors if each.numel() > 0], norm_type)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_ for dense, sparse and keyed gradients.

    It returns the norm that one process would have on the joined batch. If a keyed table is spread,
    every process must call it.
    """
    grads: list[Tensor] = []
    spread: dict[object, list[KeyedWeight]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else dict.fromkeys(parameters):
        if isinstance(parameter, KeyedWeight) and parameter.table.ranks.size > 1:
            spread.setdefault(parameter.table.ranks.group, []).append(parameter)
        elif (values := _summed_values(parameter)) is not None:
            grads.append(values)

    norms = []
    for weights in spread.values():
        ranks = weights[0].table.ranks
        terms = [part for w in weights for part in w.gradient() or w.no_gradient()]
        own = _norm(ranks.call(ops._negated_sums, terms), norm_type)
        norms.append(c_concat(own.cpu().double().view(1), ranks.group).to(terms[1].dtype))
    total = _norm(grads + norms, norm_type)

    grads += [own[1] for weights in spread.values() for w in weights if (own := w.gradient())]
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total
