"""Times contenders in turns, and writes the rows for report.py."""

import argparse
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._inductor.config

Call = Callable[[], object]
Row = dict[str, Any]

TURN_SECONDS = 0.02


def give_pytorch_its_best_form() -> None:
    # conda-forge's PyTorch does not link its compiled kernels to SLEEF. The compiler's probe for
    # vector instructions then fails, and it silently writes scalar code.
    ctypes.CDLL(f"{sys.base_prefix}/lib/libsleef.so.3", ctypes.RTLD_GLOBAL)
    torch._inductor.config.cpp.vec_isa_ok = True

    # glibc returns freed tensors to the system or not by their places in its heap, and the page
    # faults of the unlucky contender would decide a race. So it keeps all of up to 32 MiB.
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def seconds_of(call: Call) -> float:
    """The median over one turn."""
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def wait_for_idle_threads() -> None:
    """A contender's threads go on spinning after its turn, and would take a core from the next."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.002)
        if time.process_time() - before < 0.0005:
            return


def turn(call: Call) -> float:
    """A first turn warms the caches. A long call needs none."""
    wait_for_idle_threads()
    first = seconds_of(call)
    return first if first > 2 * TURN_SECONDS else seconds_of(call)


def fastest(forms: Mapping[str, Call]) -> str:
    """Only forms that come near the best get more turns."""
    times = {name: turn(call) for name, call in forms.items()}
    near = [name for name in forms if times[name] < 1.3 * min(times.values())]
    for name in near * 2 if len(near) > 1 else ():
        times[name] = min(times[name], turn(forms[name]))
    return min(times, key=times.__getitem__)


def race(ours: Call, rivals: Mapping[str, Call], rounds: int) -> Row:
    """Our median time in µs, and for each rival the median of its time over ours."""
    own, theirs = [], []
    for _ in range(rounds):
        own.append(turn(ours))
        theirs.append({name: turn(call) / own[-1] for name, call in rivals.items()})
    ratios = {name: statistics.median(each[name] for each in theirs) for name in rivals}
    return {"real_time": 1e6 * statistics.median(own), **ratios}


def require_close(name: str, values: torch.Tensor, truth: torch.Tensor, tolerance: float) -> None:
    error = float((values.float() - truth).norm() / truth.norm())
    if not error <= tolerance:
        raise AssertionError(f"{name} is off by {error:.2g} of the true values")


def main(description: str | None, races: Callable[[str], Iterator[Row]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", help="the JSON file to write, if any race matches")
    parser.add_argument("--filter", default=".", help="a regular expression for the races' names")
    args = parser.parse_args()
    give_pytorch_its_best_form()
    rows = []
    for row in races(args.filter):
        rows.append(row)
        shown = {key: round(x, 2) if isinstance(x, float) else x for key, x in row.items()}
        print(shown, flush=True)
    if rows:
        with open(args.results, "w", encoding="utf-8") as file:
            json.dump({"benchmarks": rows}, file, indent=1)
