"""All that differs between a GPU and the emulation, on which the benchmark is rehearsed."""

import re
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

Work = Callable[[], object]


def kernel_name(signature: str) -> str:
    """`void a::b::kernel<T>(U)` gives `kernel`."""
    return re.split(r"[<(]", signature.replace("(anonymous namespace)", ""))[0].split("::")[-1]


class Emulation:
    """PyTorch runs on the CPU, and our work waits in its stream until `finish` is called."""

    name = "the host emulation, at tiny sizes: these times mean nothing"
    is_tiny = True
    stream = 0
    _activity = ProfilerActivity.CPU
    _device_type = DeviceType.CPU

    def timer(self, work: Work, finish: Work) -> Callable[[], float]:
        """Starts `work`. The result waits for it, and gives its time in microseconds."""
        start = time.perf_counter()
        with record_function("emulated kernels"):
            work()
            finish()
        elapsed = time.perf_counter() - start
        return lambda: elapsed * 1e6

    def graph(self, work: Work) -> Work:
        return work

    def kernel_shares(self, work: Work, finish: Work) -> dict[str, float]:
        """Each kernel's share of the time that all of them take."""
        with profile(activities=[self._activity]) as profiler:
            self.timer(work, finish)()
        times: Counter[str] = Counter()
        for event in profiler.events() or []:
            if event.device_type == self._device_type:
                times[kernel_name(event.name)] += event.time_range.elapsed_us()
        return {name: spent / (times.total() or 1) for name, spent in times.most_common()}


class Gpu(Emulation):
    is_tiny = False
    _activity = ProfilerActivity.CUDA
    _device_type = DeviceType.CUDA

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU")
        torch.set_default_device("cuda")
        self.name = torch.cuda.get_device_name()
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        torch.cuda.set_stream(self._stream)
        self.stream = self._stream.cuda_stream

    def timer(self, work: Work, finish: Work) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.set_default_device(None)  # it would slow each of PyTorch's calls
        try:
            start.record()
            work()
            end.record()
        finally:
            torch.set_default_device("cuda")

        def elapsed() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1000

        return elapsed

    def graph(self, work: Work) -> Work:
        work()  # so that the capture finds its scratch memory and library handles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            results = work()

        def replay() -> object:
            graph.replay()
            return results, work

        return replay
