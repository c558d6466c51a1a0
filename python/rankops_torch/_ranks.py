"""A process group as the C++ side takes it. src/process_group.hpp is the other end."""

import ctypes
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._library import ops

Group: TypeAlias = "dist.ProcessGroup | None"

PATIENCE = 10.0  # the seconds after which a process that waits for the others warns


class Buffers(threading.local):
    """The tensors of all of a thread's exchanges.

    Gloo's thread lets go of a tensor some time after its collective. If it is the last in C++ to do
    so, it takes the GIL, which aborts a process that is exiting. So these have another owner.
    """

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        with torch.inference_mode(False):
            self.pair = [torch.empty(0, dtype=torch.uint8, device="cpu") for _ in range(2)]
            self.owners = [each.view(0) for each in self.pair]


_buffers = Buffers()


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
    sent = _buffers.pair[0].resize_(sum(send_bytes))
    received = _buffers.pair[1].resize_(sum(receive_bytes))
    place = sent.data_ptr()
    for transfer in transfers:
        ctypes.memmove(place, transfer.send, transfer.send_bytes)
        place += transfer.send_bytes
    try:
        dist.all_to_all_single(received, sent, receive_bytes, send_bytes, group)
    except BaseException:
        _buffers.renew()  # the transport may go on using them
        raise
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

    @property
    def share(self) -> list[int]:
        return [self.rank, self.size]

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
                with suppress(RuntimeError):
                    self.call(ops._refuse_call, reason)
            raise

    def gather_numbers(self, own: list[int]) -> list[list[int]]:
        """Each rank's numbers, of which all give equally many."""
        numbers = self.call(ops._gather_numbers, list(map(int, own)))
        return [numbers[at : at + len(own)] for at in range(0, len(numbers), len(own))]

    def joined(self, own: list[Tensor], lengths: list[list[int]]) -> list[Tensor]:
        """Each tensor of all ranks, joined on its first axis. `lengths` has each rank's list."""
        with self.preparing():
            parts = [[each[at] for each in lengths] for at in range(len(own))]
            wholes = [t.new_empty(sum(p), *t.shape[1:]) for t, p in zip(own, parts, strict=True)]
        self.gather_numbers([0])  # all have the memory
        for tensor, whole, sizes in zip(own, wholes, parts, strict=True):
            places = whole.split(sizes)
            places[self.rank].copy_(tensor)
            for rank, place in enumerate(places):
                if place.numel() > 0:
                    dist.broadcast(place.view(torch.uint8), group=self.group, group_src=rank)
        self.gather_numbers([0])  # so that the last collective is one on `Buffers`
        return wholes

    def meet(self, call: str) -> None:
        """Waits until all processes have come for this call, or raises at the group's timeout.

        It comes before calls that programs often make on one process only. It goes through the
        group's store, so it cannot be mistaken for whatever collective the others are in.
        """
        size = self.size
        if size == 1:
            return
        group: Any = self.group or dist.group.WORLD
        store, key = group.get_group_store(), f"rankops/{call}"
        options = getattr(group._get_backend(torch.device("cpu")), "options", None)
        timeout = getattr(options, "_timeout", store.timeout).total_seconds()  # not all have one
        advice = f"every process must call {call} of a spread keyed table; write the file on one"

        # The key's low bits count arrivals, so a meeting is over when they reach a multiple of
        # `size`. One who leaves also marks the high bits, to tell its own change from another's.
        mark = 2**40
        end = -(-(store.add(key, 1) % mark) // size) * size
        start, has_warned = time.monotonic(), False
        while (seen := store.add(key, 0)) % mark < end:
            waited = time.monotonic() - start
            if waited > timeout:
                without_us = seen - 1 + (self.rank + 1) * mark
                if int(store.compare_set(key, str(seen), str(without_us))) == without_us:
                    raise RuntimeError(f"gave up after {timeout:g} s: {advice}")
            elif waited > PATIENCE and not has_warned:
                warnings.warn(f"still waiting for the others: {advice}", stacklevel=2)
                has_warned = True
            time.sleep(min(waited / 4, 0.05))


class Alone(Ranks):
    """This process, whatever groups there are."""

    rank, size = 0, 1

    def __reduce__(self) -> tuple[type[Ranks], tuple[()]]:
        return Alone, ()


ALONE = Alone()
