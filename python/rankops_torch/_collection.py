"""Many tables in one call."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from ._keyed import KeyedEmbeddingBag, require_eager_call
from ._keyed_weight import KeyedWeight
from ._plain import EmbeddingBag, is_traced
from ._pooling import Bags, Lookup, bags_of, checked_weights, pool
from ._ranks import ALONE, Ranks

BagModule: TypeAlias = EmbeddingBag | KeyedEmbeddingBag


class JaggedFeatures(Protocol):
    """What a collection needs of TorchRec's `KeyedJaggedTensor`, beside `weights()`."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def offsets(self) -> Tensor: ...
    def stride(self) -> int: ...


Features: TypeAlias = Mapping[str, Tensor | tuple[Tensor | None, ...]] | JaggedFeatures


@dataclass(eq=False)  # in which DistributedDataParallel looks for tensors
class PooledFeatures:
    """The pooled features side by side, as in TorchRec's `KeyedTensor`."""

    _keys: list[str]
    _lengths: list[int]
    _values: Tensor

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        """[batch, total width]"""
        return self._values

    def length_per_key(self) -> list[int]:
        return list(self._lengths)

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._lengths, dim=1), strict=True))

    def __getitem__(self, feature: str) -> Tensor:
        if feature not in self._keys:
            raise KeyError(f"there is no feature {feature!r} among {self._keys}")
        place = self._keys.index(feature)
        return self._values.narrow(1, sum(self._lengths[:place]), self._lengths[place])


# So that a model may return it under torch.export and its like.
torch.utils._pytree.register_pytree_node(
    PooledFeatures,
    lambda pooled: ([pooled._values], (pooled._keys, pooled._lengths)),
    lambda values, names: PooledFeatures(names[0], names[1], *values),
    serialized_type_name="rankops_torch.PooledFeatures",
)


def _split(jagged: Any, is_weighted: bool) -> dict[str, Bags]:
    """The bags of each feature."""
    keys, ids, offsets, batch = jagged.keys(), jagged.values(), jagged.offsets(), jagged.stride()
    if list(offsets.shape) != [len(keys) * batch + 1]:
        raise ValueError(
            f"{len(keys)} features with a stride of {batch} need {len(keys) * batch + 1} offsets "
            f"(got {list(offsets.shape)})"
        )
    own = offsets.unfold(0, batch + 1, batch) if batch > 0 else offsets.expand(len(keys), 1)
    bounds = [*own[:, 0].tolist(), int(offsets[-1])]
    lengths = [end - start for start, end in pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] != len(ids) or min(lengths, default=0) < 0:
        raise ValueError(f"offsets must rise from 0 to the number of values, {len(ids)}")
    weights = jagged.weights().split(lengths) if is_weighted else [None] * len(keys)
    bags = zip(ids.split(lengths), (own - own[:, :1]).unbind(), weights, strict=True)
    return dict(zip(keys, bags, strict=True))


def _joined(features: list[Bags]) -> Bags:
    """The bags of several features, one feature after another."""
    if len({len(offsets) for _, offsets, _ in features}) > 1:
        sizes = [len(offsets) - 1 for _, offsets, _ in features]
        raise ValueError(f"all features must have one batch size (got {sizes})")
    for ids, offsets, _ in features:  # which C++ could no longer tell, once they are joined
        if offsets.is_floating_point() or (int(offsets[0]), int(offsets[-1])) != (0, ids.numel()):
            raise ValueError(f"offsets must be integers from 0 to the number of ids, {ids.numel()}")
    if any(ids.is_floating_point() for ids, _, _ in features):
        raise ValueError("input must be integers")
    all_ids = [
        (i.view(torch.int64) if i.dtype == torch.uint64 else i.long()).flatten()
        for i, _, _ in features
    ]
    starts = accumulate(map(len, all_ids), initial=0)
    ends = [own[1:].long() + start for (_, own, _), start in zip(features, starts, strict=False)]
    given = [own for _, _, own in features if own is not None]
    weights = None
    if given:
        weights = torch.cat(
            [given[0].new_ones(i.numel()) if w is None else w for i, _, w in features]
        )
    return torch.cat(all_ids), torch.cat([ends[0].new_zeros(1), *ends]), weights


class EmbeddingBagCollection(nn.Module):
    """Pools the features of many tables in one call, and keyed ones in one round of exchanges.

    Args:
        tables: `EmbeddingBag` and `KeyedEmbeddingBag` modules of one dtype, by name. They are kept
            in `embedding_bags`. Their own forward hooks are not called.
        feature_names: The features of each table; by default, one with the table's name.
        is_weighted: Whether to use the `weights()` of a `KeyedJaggedTensor`.
    """

    def __init__(
        self,
        tables: Mapping[str, BagModule],
        feature_names: Mapping[str, Sequence[str]] | None = None,
        is_weighted: bool = False,
    ) -> None:
        super().__init__()
        feature_names = feature_names or {}
        if not tables or feature_names.keys() - tables.keys():
            raise ValueError(
                f"feature_names must name tables, of which there must be some "
                f"(got {list(feature_names)} and the tables {list(tables)})"
            )
        self.embedding_bags = nn.ModuleDict()
        self.is_weighted = is_weighted
        self._features: dict[str, list[str]] = {}
        for name, table in tables.items():
            if not isinstance(table, BagModule):
                raise TypeError(
                    f"{name!r} must be an EmbeddingBag or a KeyedEmbeddingBag of rankops_torch "
                    f"(got a {type(table).__module__}.{type(table).__name__})"
                )
            features = feature_names.get(name, [name])
            if isinstance(features, str) or not 0 < len(set(features)) == len(features):
                raise ValueError(f"{name!r} needs a list of different features (got {features!r})")
            if not name or "." in name:
                raise ValueError(f"a table's name must not be empty or hold a dot (got {name!r})")
            self.embedding_bags._modules[name] = table  # `ModuleDict` would refuse "items"
            self._features[name] = list(features)
        keyed = [t.weight for t in tables.values() if isinstance(t, KeyedEmbeddingBag)]
        if len({id(weight.table.ranks.group) for weight in keyed}) > 1:
            raise ValueError("the keyed tables of a collection must have one process group")
        if len(set(keyed)) < len(keyed):
            raise ValueError("a keyed table is listed twice: list it once, with all its features")
        self._ranks: Ranks = keyed[0].table.ranks if keyed else ALONE

        pairs = [(name, feature) for name, own in self._features.items() for feature in own]
        uses = Counter(feature for _, feature in pairs)
        self._keys = [f if uses[f] == 1 else f"{f}@{name}" for name, f in pairs]
        self._lengths = [tables[name].embedding_dim for name, _ in pairs]
        self._has_keyed = bool(keyed)

    def forward(self, features: Features) -> PooledFeatures:
        """Takes a `KeyedJaggedTensor`, or a dict of each feature's 2-D ids or tuple of arguments.

        The result's order is by table, and then by `feature_names`. A feature that several tables
        have is named "feature@table". Features that no table has are ignored.
        """
        if is_traced() and not self._has_keyed:
            values = self._pool_apart(features)
        else:
            values = self._pool(features)
        return PooledFeatures(self._keys, self._lengths, values)

    def _pool_apart(self, features: Any) -> Tensor:
        """For tracing, in which each table calls PyTorch's own `forward`."""
        outputs = []
        for name, own in self._features.items():
            table: Any = self.embedding_bags[name]
            for feature in own:
                if isinstance(features, Mapping):
                    args = features[feature]
                    outputs.append(table(*args) if isinstance(args, tuple) else table(args))
                else:
                    outputs.append(_by_pytorch(table, _split(features, self.is_weighted)[feature]))
        return torch.cat(outputs, dim=1)

    @torch.compiler.disable
    def _pool(self, features: Features) -> Tensor:
        if self._has_keyed:
            require_eager_call()
        tables: dict[str, Any] = self.embedding_bags._modules
        lookups: dict[str, Lookup] = {}
        outputs: dict[str, Tensor] = {}  # of the tables that our kernels cannot serve
        with self._ranks.preparing():
            all_bags = self._bags(features)
            with torch._C.DisableTorchFunctionSubclass():
                for (name, names), bags in zip(self._features.items(), all_bags, strict=True):
                    table = tables[name]
                    if (weight := table._weight_for_kernels(bags[0])) is not None:
                        lookups[name] = table._lookup(weight, bags, len(names))
                    else:
                        pooled = _by_pytorch(table, bags).tensor_split(len(names))
                        outputs[name] = torch.cat(pooled, dim=1)
        if not outputs:
            return self._pool_together(lookups)
        if lookups:
            widths = [tables[name].embedding_dim * len(self._features[name]) for name in lookups]
            outputs.update(zip(lookups, self._pool_together(lookups).split(widths, 1), strict=True))
        return torch.cat([outputs[name] for name in self._features], dim=1)

    def _pool_together(self, lookups: dict[str, Lookup]) -> Tensor:
        try:
            return pool(list(lookups.values()), self._ranks)
        except RuntimeError as error:
            keyed = [name for name, (weight, *_) in lookups.items() if type(weight) is KeyedWeight]
            error.args = (_with_names(str(error), list(lookups), keyed),)
            raise

    def _bags(self, features: Any) -> list[Bags]:
        """Those of each table."""
        is_jagged = not isinstance(features, Mapping)
        given = _split(features, self.is_weighted) if is_jagged else features
        bags: Any = _weighted if is_jagged else bags_of
        tables, all_bags = self.embedding_bags._modules, []
        for name, names in self._features.items():
            own = []
            for feature in names:
                if (args := given.get(feature)) is None:
                    raise KeyError(f"the feature {feature!r} is missing (got {list(given)})")
                own.append(
                    bags(tables[name], *args)
                    if isinstance(args, tuple)
                    else bags(tables[name], args)
                )
            all_bags.append(own[0] if len(own) == 1 else _joined(own))
        return all_bags


def _weighted(table: Any, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Bags:
    """A jagged tensor's weights are floats, whatever the table's type."""
    if weights is not None:
        weights = checked_weights(table, weights.to(table.weight.dtype))
    return ids, offsets, weights


def _by_pytorch(table: Any, bags: Bags) -> Tensor:
    ids, offsets, weights = bags
    starts = offsets if table.include_last_offset else offsets[:-1]
    return nn.EmbeddingBag.forward(table, ids.flatten(), starts.to(ids.dtype), weights)


def _with_names(message: str, tables: list[str], keyed: list[str]) -> str:
    """C++ knows only a table's place, in the whole call or in the list of its pull."""

    def named(match: re.Match[str]) -> str:
        return f"table {(keyed if match[2] else tables)[int(match[1])]!r}:"

    return re.sub(r"table (\d+)( of the list)?:", named, message)
