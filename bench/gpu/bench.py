"""Races rankops against PyTorch on a GPU, or sweeps its tuning constants. Prints Markdown.

Both run in this process, in turns, timed with CUDA events. Results are compared first.
A ratio above 1 means that rankops is faster.
"""

import argparse
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor

import layers
import products
import tables
from library import Rankops
from machines import Emulation, Gpu, Work
from race import Race

Workload = Callable[[Rankops, bool, bool], Iterator[Race]]

# The most telling first.
WORKLOADS: list[tuple[Workload, list[str]]] = [
    (products.batch_fc, ["float", "tf32x3", "tf32", "bf16"]),
    (products.rank_attention, ["float", "tf32x3", "tf32", "bf16"]),
    (tables.embedding_bag, ["float", "bf16"]),
    (tables.quantized_bag, ["float"]),
    (tables.c_embedding, ["float", "bf16"]),
    (layers.layers, ["float", "bf16"]),
    (tables.copies, ["float", "bf16"]),
    (tables.ten_tables, ["float"]),
]

# Of the largest error, against the largest right value.
TOLERANCES = {"float": 1e-4, "tf32x3": 1e-4, "tf32": 5e-3, "bf16": 2e-2}

PRODUCTS, TENSOR_CORES = ("batch_fc", "rank_attention"), ("tf32", "tf32x3", "bf16")

# For each field of `Tuning`: the values to try, and the operators and arithmetics that it moves.
SWEEPS: dict[str, tuple[list[int], tuple[str, ...], tuple[str, ...]]] = {
    "blocks_per_multiprocessor": ([8, 16, 32, 64, 256], ("",), ("float",)),
    "blas_extent_float": ([8, 32, 64, 128, 256, 512], ("batch_fc",), ("float",)),
    "blas_extent_double": ([8, 16, 32, 64, 128, 512], ("batch_fc",), ("double",)),
    "blas_extent_tensor_cores": ([8, 32, 64, 128, 256, 512], ("batch_fc",), ("tf32", "bf16")),
    "float_tile": ([0, 1, 2, 3, 4, 5], PRODUCTS, ("float",)),
    "streamed_tile": ([0, 1, 2], PRODUCTS, TENSOR_CORES),
    "outer_tile": ([0, 1, 2], ("batch_fc_back", "rank_attention_back"), TENSOR_CORES),
    "depth_jobs": ([528, 1584, 2112, 4224], ("batch_fc_back", "rank_attention_back"), ("",)),
    "depth_overhead": ([0, 16, 256], ("batch_fc_back", "rank_attention_back"), ("",)),
    "staging_overhead": ([0, 256, 1024], PRODUCTS, TENSOR_CORES),
    "streamed_kib": ([32, 64, 224], PRODUCTS, TENSOR_CORES),
    "chunk_entries": ([8, 16, 64, 128], ("fused", "c_embedding_back", "ten tables, "), ("",)),
    "bag_block_bits": ([5, 6, 7, 9, 11], ("embedding_bag_forward",), ("",)),
    "norm_pieces": ([132, 396, 528, 1056], ("layer_norm_backward",), ("",)),
}


def error_of(results: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    """NaN if any result has one."""
    pairs = zip(results, right, strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max())


class Bench:
    def __init__(self, library: str, machine: Emulation, seconds: float) -> None:
        self.library, self.machine = library, machine
        self.deadline = time.monotonic() + seconds
        self.failures = 0

    def for_each_race(self, only: str, sweeps: bool, use: Callable[[Rankops, Race], None]) -> None:
        """A workload that fails does not stop the others: time on a GPU is scarce."""
        for workload, arithmetics in WORKLOADS:
            swept_too = ["double"] if sweeps and workload is products.batch_fc else []
            for arithmetic in arithmetics + swept_too if only in workload.__name__ else []:
                try:
                    with closing(Rankops(self.library, arithmetic, self.machine.stream)) as rankops:
                        for race in workload(rankops, self.machine.is_tiny, sweeps):
                            if time.monotonic() > self.deadline:
                                print(f"\nTime ran out at {workload.__name__} in {arithmetic}.")
                                self.failures += 1
                                return
                            use(rankops, race)
                except Exception:  # noqa: BLE001
                    print(f"\n{workload.__name__} failed in {arithmetic}:", flush=True)
                    traceback.print_exc(file=sys.stdout)
                    self.failures += 1

    def times(self, rankops: Rankops, race: Race, calls: list[Work], rounds: int) -> list[float]:
        """Each call's median time in microseconds. They take turns, after one round to warm up."""
        start = time.monotonic()
        timers: list[list[Callable[[], float]]] = []
        while len(timers) < 3 or (len(timers) <= rounds and time.monotonic() < start + 0.1):
            timers.append([])
            for call in calls:
                race.refresh()
                timers[-1].append(self.machine.timer(call, rankops.synchronize))
            if len(timers) % 4 == 1:
                timers[-1][
                    -1
                ]()  # or the host would queue rounds that take far longer than it thinks
        turns = zip(*timers[1:], strict=True)
        return [statistics.median(timer() for timer in turn) for turn in turns]

    def copy_bandwidth(self) -> float:
        """Bytes read and written in a microsecond."""
        source = torch.zeros(2**10 if self.machine.is_tiny else 2**28)
        target = torch.empty_like(source)
        timers = [self.machine.timer(lambda: target.copy_(source), lambda: None) for _ in range(9)]
        return 2 * source.nbytes / statistics.median(timer() for timer in timers)

    def race_all(self, only: str) -> None:
        bandwidth = self.copy_bandwidth()
        print(f"A copy moves {bandwidth / 1000:.0f} GB/s, counting bytes read and written.\n")
        print(
            "| Work | Arithmetic | Shape | Ours, µs | Of a copy's bandwidth | Error "
            "| Ratio to each peer, and its error | Kernels |\n" + "|---" * 8 + "|"
        )
        self.for_each_race(only, False, lambda rankops, race: self.race(rankops, race, bandwidth))

    def race(self, rankops: Rankops, race: Race, bandwidth: float) -> None:
        fits_as_double = all(tensor.numel() < 2**30 for tensor in race.inputs)
        doubles = [
            t.double() if t.is_floating_point() and fits_as_double else t for t in race.inputs
        ]
        right = race.peers[0].prepare(*doubles)()
        ours = race.ours(*race.inputs)
        results = ours()
        rankops.synchronize()
        error = error_of(results, right)
        theirs = [peer.prepare(*race.inputs) for peer in race.peers]
        errors = [
            f", {error_of(call(), right):.0e}" if peer.same_results else ""
            for peer, call in zip(race.peers, theirs, strict=True)
        ]
        if not error <= TOLERANCES[rankops.arithmetic]:
            self.failures += 1
            print(
                f"| **WRONG**: {race.op} | {rankops.arithmetic} | {race.shape} | | | {error:.0e} |"
            )
            return

        ratios, our_us = [], float("inf")
        for peer, call, their_error in zip(race.peers, theirs, errors, strict=True):
            pair: list[Work] = [ours, call]
            pair = [self.machine.graph(work) for work in pair] if peer.as_graph else pair
            mine, other = self.times(rankops, race, pair, 25)
            our_us = min(our_us, mine)
            ratios.append(f"{other / mine:.2f} {peer.name}{their_error}")
        if race.published_us:
            ratios.append(f"{race.published_us / our_us:.2f} FBGEMM as published for an H100")
        shares = self.machine.kernel_shares(ours, rankops.synchronize)
        kernels = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        rankops.synchronize()
        print(
            f"| {race.op} | {rankops.arithmetic} | {race.shape} | {our_us:.1f} "
            f"| {race.least_bytes / our_us / bandwidth:.0%} | {error:.0e} "
            f"| {'; '.join(ratios)} | {kernels} |",
            flush=True,
        )

    def sweep_all(self, only: str) -> None:
        speedups: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        defaults: dict[str, int] = {}
        print("| Work | Arithmetic | Shape | µs | Values that gain over 3% |\n" + "|---" * 5 + "|")

        def sweep(rankops: Rankops, race: Race) -> None:
            defaults.update(rankops.constants())
            ours, gains = race.ours(*race.inputs), []
            (usual,) = self.times(rankops, race, [ours], 9)
            for name in defaults:
                values, ops, arithmetics = SWEEPS[name]
                if not (race.op.startswith(ops) and rankops.arithmetic.startswith(arithmetics)):
                    continue
                for value in values[:: len(values) - 1] if self.machine.is_tiny else values:
                    with rankops.tuned(name, value):
                        speedup = usual / self.times(rankops, race, [ours], 4)[0]
                    speedups[name][value].append(speedup)
                    gains += [f"{name} {value}: {speedup:.2f}"] if speedup > 1.03 else []
            rankops.synchronize()
            row = [race.op, rankops.arithmetic, race.shape, f"{usual:.1f}", ", ".join(gains)]
            print("| " + " | ".join(map(str, row)) + " |", flush=True)

        self.for_each_race(only, True, sweep)
        print("\n| Constant | Today | Best | Mean speed-up of each value |\n" + "|---" * 4 + "|")
        for name, by_value in speedups.items():
            means = {value: statistics.geometric_mean(each) for value, each in by_value.items()}
            best = max(means, key=lambda value: means[value])
            listed = ", ".join(f"{value}: {mean:.2f}" for value, mean in means.items())
            best = best if means[best] > 1.01 else defaults[name]
            print(f"| {name} | {defaults[name]} | {best} | {listed} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the built librankops_gpu_bench.so")
    parser.add_argument("--sweep", action="store_true", help="sweep instead of racing")
    parser.add_argument("--only", default="", help="the workloads whose name holds this")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--emulated", action="store_true", help="the library is the emulation's")
    options = parser.parse_args()
    bench = Bench(options.library, Emulation() if options.emulated else Gpu(), options.seconds)
    torch.manual_seed(0)
    print(f"On {bench.machine.name}. The peer is PyTorch {torch.__version__}.\n")
    (bench.sweep_all if options.sweep else bench.race_all)(options.only)
    sys.exit(1 if bench.failures else 0)


if __name__ == "__main__":
    main()
