"""Times the compiler, at -O2, on a file that includes rankops.hpp and uses one operator."""

import argparse
import json
import os
import subprocess
import timeit
from pathlib import Path

OPERATORS = [
    "batch_fc_forward",
    "batch_fc_backward",
    "rank_attention_forward",
    "rank_attention_backward",
    "c_embedding_forward",
    "embedding_bag_forward",
    "unzip_forward",
]


def seconds(operator: str, *flags: str) -> float:
    source = (
        f"#include <rankops/rankops.hpp>\nusing namespace rankops;\n"
        f"void use(Cpu& cpu, const {operator.title().replace('_', '')}Args<>& args) "
        f"{{ {operator}(cpu, args); }}"
    )
    command: list[str | Path] = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-O2",
        *flags,
        "-I",
        Path(__file__).parent.parent / "include",
        "-x",
        "c++",
        "-c",
        "-",
        "-o",
        os.devnull,
    ]
    return timeit.timeit(
        lambda: subprocess.run(command, input=source, text=True, check=True), number=1
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("xsimd", help="the folder that holds xsimd's headers")
parser.add_argument("results", type=argparse.FileType("w"))
args = parser.parse_args()
rows = [
    {
        "name": f"scale/compile/{operator}/threads:1",
        "seconds header-only": seconds(operator, "-mavx2", "-mfma", "-isystem", args.xsimd),
        "seconds with dispatch": seconds(operator, "-DRANKOPS_DISPATCH"),
    }
    for operator in OPERATORS
]
json.dump({"benchmarks": rows}, args.results, indent=1)
