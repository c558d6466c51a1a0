"""Loads the C++ side, whose operators are then in `ops`."""

from pathlib import Path

import torch

ops = torch.ops.rankops

torch.ops.load_library(str(Path(__file__).with_name("liboperators.so")))
DEVICES = {"cpu"}  # the types of device that the library has kernels for

_cuda_major = (torch.version.cuda or "").partition(".")[0]
_cuda_half = Path(__file__).with_name(f"liboperators_cuda{_cuda_major}.so")
if _cuda_half.exists():
    torch.ops.load_library(str(_cuda_half))
    DEVICES.add("cuda")
