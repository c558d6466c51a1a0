"""Importing this adds batch_fc, rank_attention, unzip and c_embedding to torch.ops.rankops."""

from pathlib import Path

import torch

from . import _gradients, _shapes

torch.ops.load_library(str(Path(__file__).with_name("liboperators.so")))
_shapes.register()
_gradients.register()
