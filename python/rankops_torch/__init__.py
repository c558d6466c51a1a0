"""The embedding tables and operators of rankops for PyTorch.

Importing this also adds batch_fc, layer_norm and the other operators to torch.ops.rankops.
"""

from . import _autocast, _gradients, _layers, _shapes, optim
from ._collection import EmbeddingBagCollection, PooledFeatures
from ._collectives import c_concat, c_split
from ._files import Checkpoint, Publisher
from ._keyed import KeyedEmbedding, KeyedEmbeddingBag
from ._parameters import clip_grad_norm_, dense_parameters
from ._plain import Embedding, EmbeddingBag

__all__ = [
    "Checkpoint",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "LoadPlanner",
    "PooledFeatures",
    "Publisher",
    "c_concat",
    "c_split",
    "clip_grad_norm_",
    "dense_parameters",
    "optim",
]

_shapes.register()
_gradients.register()
_autocast.register()
_layers.register()


def __getattr__(name: str) -> type:
    """`LoadPlanner` is imported on first use, as torch.distributed.checkpoint takes a second."""
    if name != "LoadPlanner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._planner import LoadPlanner

    return LoadPlanner
