"""The embedding tables and operators of rankops for PyTorch.

Importing this also adds batch_fc, rank_attention, unzip and c_embedding to torch.ops.rankops.
"""

from pathlib import Path

import torch

from . import _autocast, _gradients, _shapes, optim
from ._collectives import c_concat, c_split
from ._embedding_bag import EmbeddingBag
from ._keyed_embedding_bag import KeyedEmbeddingBag
from ._publisher import Publisher

__all__ = ["EmbeddingBag", "KeyedEmbeddingBag", "Publisher", "c_concat", "c_split", "optim"]

torch.ops.load_library(str(Path(__file__).with_name("liboperators.so")))
_shapes.register()
_gradients.register()
_autocast.register()
