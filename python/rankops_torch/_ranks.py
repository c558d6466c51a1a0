"""A process group as the C++ side takes it. src/process_group.hpp is the other end."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | None"

ops = torch.ops.rankops


class Transfer(ctypes.Structure):
    """rankops::Transfer"""

    _fields_ = [
        ("send", ctypes.c_void_p),
        ("send_bytes", ctypes.c_int64),
        ("receive", ctypes.c_void_p),
        ("receive_bytes", ctypes.c_int64),
    ]


Exchange = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Transfer))


def all_to_all(transfers: Sequence[Transfer], group: Group) -> None:
    send_bytes = [transfer.send_bytes for transfer in transfers]
    receive_bytes = [transfer.receive_bytes for transfer in transfers]
    sent = torch.empty(sum(send_bytes), dtype=torch.uint8, device="cpu")
    received = torch.empty(sum(receive_bytes), dtype=torch.uint8, device="cpu")
    place = sent.data_ptr()
    for transfer in transfers:
        ctypes.memmove(place, transfer.send, transfer.send_bytes)
        place += transfer.send_bytes
    dist.all_to_all_single(received, sent, receive_bytes, send_bytes, group)
    place = received.data_ptr()
    for transfer in transfers:
        ctypes.memmove(transfer.receive, place, transfer.receive_bytes)
        place += transfer.receive_bytes


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def require_on_cpu(what: str, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not tensor.is_cpu:
            raise ValueError(f"{what} takes tensors on the CPU (got one on {tensor.device})")


class Ranks:
    """The processes of a group. None stands for the default group, or without one for this process.

    A copy stands for the same processes, and so does a pickle of the default group.
    """

    def __init__(self, group: Group = None) -> None:
        if group is not None and dist.get_rank(group) < 0:
            raise ValueError("this process is not a member of the group")
        self.group = None if group is None or group is dist.group.WORLD else group

    def __deepcopy__(self, memo: dict[int, object]) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[type["Ranks"], tuple[()]]:
        if self.group is not None:
            raise TypeError("only the default process group can be pickled; save the state_dict")
        return Ranks, ()

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if is_distributed() else 0

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group) if is_distributed() else 1

    def call(self, op: Callable[..., Any], *args: object) -> Any:
        """Calls an operator whose last argument is the group."""
        size = self.size
        if size == 1:
            return op(*args, [0, 1, 0])
        failures: list[BaseException] = []

        @Exchange
        def exchange(transfers: Any) -> bool:
            try:
                all_to_all(transfers[:size], self.group)
            except BaseException as failure:  # noqa: BLE001 (it cannot pass through C++)
                failures.append(failure)
            return not failures

        try:
            return op(*args, [self.rank, size, ctypes.cast(exchange, ctypes.c_void_p).value])
        except RuntimeError:
            if failures:
                raise failures[0] from None
            raise

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For what comes just before a collective call. If it raises, so does the others' call."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                reason = str(error).encode("ascii", "backslashreplace").decode()  # it may be cut
                self.call(ops._refuse_call, reason)
            raise

    def any(self, flags: list[list[bool]]) -> list[list[bool]]:
        """Whether each flag is set on any rank."""
        if self.size == 1:
            return flags
        own = torch.tensor(flags, dtype=torch.float, device="cpu").unsqueeze(-1)
        return self.call(ops._c_concat, own, self.size).any(-1).tolist()
