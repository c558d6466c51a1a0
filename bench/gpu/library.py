"""The Python side of bindings.cu."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

DTYPES = {
    "float": torch.float32,
    "tf32": torch.float32,
    "tf32x3": torch.float32,
    "bf16": torch.bfloat16,
    "double": torch.float64,
}


class Described(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int64),
        ("extents", ctypes.c_int64 * 3),
    )


def describe(tensor: Tensor | None) -> Described:
    if tensor is None:
        return Described()
    if not tensor.is_contiguous():
        raise ValueError("the bindings take row-major tensors")
    return Described(tensor.data_ptr(), tensor.dim(), tuple(tensor.shape))


def check(error: bytes | None) -> None:
    if error:
        raise RuntimeError(error.decode())


class Rankops:
    """One context, for one arithmetic. It also sets PyTorch's to match."""

    def __init__(self, path: str, arithmetic: str, stream: int) -> None:
        self.arithmetic = arithmetic
        self.dtype = DTYPES[arithmetic]
        torch.set_float32_matmul_precision("high" if arithmetic == "tf32" else "highest")
        self._library = library = ctypes.CDLL(path)
        for name in ("open", "run", "synchronize", "constant_name"):
            getattr(library, f"rankops_{name}").restype = ctypes.c_char_p
        library.rankops_constant.restype = ctypes.POINTER(ctypes.c_int64)
        self._session = session = ctypes.c_void_p()
        check(
            library.rankops_open(
                arithmetic.encode(), ctypes.c_void_p(stream), ctypes.byref(session)
            )
        )
        self._constants = {}
        for number in map(ctypes.c_size_t, itertools.count()):
            if not (constant := library.rankops_constant_name(number)):
                break
            self._constants[constant.decode()] = library.rankops_constant(session, number)

    def close(self) -> None:
        self._library.rankops_close(self._session)

    def bind(self, op: str, *tensors: Tensor | None) -> Callable[[], object]:
        """A function that queues `op` on `tensors`, and keeps them alive."""
        name = op.encode()
        described = (Described * len(tensors))(*map(describe, tensors))

        def call() -> object:
            check(self._library.rankops_run(self._session, name, described))
            return tensors

        return call

    def synchronize(self) -> None:
        check(self._library.rankops_synchronize(self._session))

    def constants(self) -> dict[str, int]:
        return {name: place[0] for name, place in self._constants.items()}

    @contextmanager
    def tuned(self, name: str, value: int) -> Iterator[None]:
        place = self._constants[name]
        default, place[0] = place[0], value
        try:
            yield
        finally:
            place[0] = default
