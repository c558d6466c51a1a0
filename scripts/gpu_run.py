#!/usr/bin/env python3
"""Tests, sanitizes and benchmarks the CUDA back end within five minutes, and leaves one report.

It is copied into the folder that `./run gpu build` makes, and runs there by itself.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

KIT = Path(__file__).resolve().parent
MOST_CHARACTERS = 9500  # of the figures that a run ends with


@dataclass
class Step:
    name: str
    title: str
    share: int  # of the time; what a step does not use goes to the later ones
    command: list[str]
    expects: str = ""  # a pattern that its output must match
    environment: dict[str, str] = field(default_factory=dict)


def steps(options: argparse.Namespace) -> list[Step]:
    """The most telling first."""
    tests = str(KIT / "bin/tests")
    # Some tests make CUDA calls fail on purpose.
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        "--report-api-errors",
        "no",
        "--tool",
    ]
    bench = [sys.executable, "-B", str(KIT / "bench/bench.py"), str(KIT / "lib/bench.so")]
    bench += ["--only", options.only, *(["--emulated"] if options.emulated else [])]
    clicks = [str(KIT / "bin/train_clicks"), *([options.data] if options.data else [])]
    # On synthetic pages, knowing the position alone gives 0.358.
    learns = r"test log loss: 0\." + ("" if options.data else "3[0-3]")
    override = {"NVIDIA_TF32_OVERRIDE": "1"}
    on_both = [
        Step("example", "The click model", 20, clicks, learns),
        Step("example", "A step in a graph", 5, [str(KIT / "bin/training_step")]),
        Step("bench", "Benchmark", 65, bench),
        Step("sweep", "Sweeps", 55, [*bench, "--sweep"]),
    ]
    if options.emulated:
        return on_both
    return [
        Step("test", "Tests", 55, [tests, "--min-duration", "2"], r"assertions"),
        Step("test", "Checkpoints", 5, [str(KIT / "bin/checkpoint_on_device")]),
        Step("example", "Keyed rows", 5, [str(KIT / "bin/keyed_gpu")], r"step 3: loss 0\.1875"),
        *on_both[:3],
        Step("sanitize", "memcheck", 50, [*sanitizer, "memcheck", tests, "--min-duration", "2"]),
        on_both[3],
        # Only the matrix products and the norms use shared memory.
        Step("sanitize", "racecheck", 25, [*sanitizer, "racecheck", tests, "[products],[layers]"]),
        Step(
            "sanitize",
            "synccheck",
            20,
            [*sanitizer, "synccheck", tests, "[products],[layers],[update]"],
        ),
        Step("test", "Float with NVIDIA_TF32_OVERRIDE=1", 5, [tests, "[tf32]"], "", override),
    ]


def environment_for(step: Step) -> dict[str, str]:
    """Our programs find cuBLAS and NCCL in PyTorch's packages, or else in the toolkit."""
    environment = {**os.environ, **step.environment, "PYTHONUNBUFFERED": "1"}
    environment["PATH"] += ":/usr/local/cuda/bin"
    packages = importlib.util.find_spec("nvidia")
    places = (packages.submodule_search_locations or []) if packages else []
    folders = [] if step.command[0] == sys.executable else [str(KIT / "lib")]
    folders += [str(folder) for place in places for folder in sorted(Path(place).glob("*/lib"))]
    folders += [os.environ.get("LD_LIBRARY_PATH", ""), "/usr/local/cuda/lib64"]
    environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return environment


def run(step: Step, seconds: float) -> tuple[str, str]:
    """Returns the verdict and the output."""
    environment = environment_for(step)
    if not shutil.which(step.command[0], path=environment["PATH"]):
        return "FAILED", f"{step.command[0]} is missing"
    # The benchmark stops by itself, in time to print its summary.
    limit = ["--seconds", str(seconds - 12)] if step.command[0] == sys.executable else []
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            step.command + limit, stdout=log, stderr=errors, env=environment, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "CUT SHORT"
        log.seek(0)
        errors.seek(0)
        # PyTorch's profiler chatters there.
        output = log.read() + ("" if verdict == "passed" else "".join(errors.readlines()[-40:]))
    if verdict == "passed" and not re.search(step.expects, output):
        verdict = "FAILED"
    return verdict, output


def section(step: Step, output: str) -> str:
    lines = output.splitlines()
    if len(lines) > 400:
        lines = [*lines[:300], f"... {len(lines) - 400} lines are left out ...", *lines[-100:]]
    fence = [] if step.name in ("bench", "sweep") else ["```"]
    return "\n".join([f"\n## {step.title}\n", *fence, *lines, *fence])


def table_rows(output: str, columns: int) -> list[list[str]]:
    """The cells of the tables that have so many columns, without their heads."""
    rows = [line[2:-1].split("|") for line in output.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in row] for row in rows if len(row) == columns][1:]


def figures(races: str, sweeps: str) -> str:
    """The sweeps' best values and the benchmark's table, for whoever cannot fetch the report."""
    lines = ["Constant|Today|Best", *("|".join(row[:3]) for row in table_rows(sweeps, 4))]
    lines.append("\nArithmetic|Shape|Ours, µs|Of a copy's bandwidth|Ratio to each peer")
    rows = table_rows(races, 8)
    last_work = ""
    for number, (work, *cells, _error, ratios, _kernels) in enumerate(rows):
        if len("\n".join(lines)) > MOST_CHARACTERS:
            lines.append(f"... and {len(rows) - number} more rows, in the report")
            break
        lines += [f"{work}:"] if work != last_work else []
        lines.append("|".join([*cells, re.sub(r", \de[-+]\d+", "", ratios)]))
        last_work = work
    return "\n".join(lines)


def gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.strip() if answer.returncode == 0 else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help="of test, example, bench, sanitize and sweep")
    parser.add_argument("--seconds", type=float, default=290, help="for all steps together")
    parser.add_argument("--report", type=Path, default=KIT / "report.md")
    parser.add_argument("--data", help="a click log for the example, in place of synthetic pages")
    parser.add_argument("--only", default="", help="the benchmarks whose name holds this")
    parser.add_argument("--emulated", action="store_true", help="the folder was built for the host")
    options = parser.parse_args()
    if unknown := set(options.steps) - {step.name for step in steps(options)}:
        parser.error(f"there is no step {min(unknown)}")
    machine = "the host emulation, not a GPU" if options.emulated else gpus()
    if not machine:
        sys.exit("no GPU is available")

    deadline = time.monotonic() + options.seconds
    chosen = [step for step in steps(options) if not options.steps or step.name in options.steps]
    built = (KIT / "built.txt").read_text(encoding="utf-8")
    summary = [f"# rankops on {machine}\n\n{built}\n| Step | Result | Seconds |\n|---|---|---|"]
    sections, failed = [], 0
    outputs = {"bench": "", "sweep": ""}
    for at, step in enumerate(chosen):
        start = time.monotonic()
        shares = sum(later.share for later in chosen[at:])
        verdict, output = run(step, (deadline - start) * step.share / shares)
        outputs[step.name] = output
        failed += verdict != "passed"
        summary.append(f"| {step.title} | {verdict} | {time.monotonic() - start:.0f} |")
        sections.append(section(step, output))
        options.report.write_text("\n".join(summary + sections) + "\n", encoding="utf-8")
        print(summary[-1] if verdict == "passed" else sections[-1] + "\n" + summary[-1], flush=True)
    if outputs["bench"] or outputs["sweep"]:
        print(f"\n{figures(outputs['bench'], outputs['sweep'])}\n")
    print(f"The report is {options.report}\n{len(chosen) - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
