"""Takes the compiler's processor time, at -O2, for a file that uses one operator or a feed."""

import argparse
import json
import os
import re
import subprocess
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

SOURCES = {
    name: f"""#include <rankops/rankops.hpp>
using namespace rankops;
void use(Cpu& cpu, const {name.title().replace("_", "")}Args<>& args) {{ {name}(cpu, args); }}
"""
    for name in OPERATORS
}
SOURCES["Subscriber and keyed_bag_forward"] = """#include <rankops/feed.hpp>
using namespace rankops;
void use(Cpu& cpu, KeyedBagForwardArgs args) {
  Subscriber model("feed");
  model.refresh(cpu);
  args.table = model.snapshot().table("words");
  keyed_bag_forward(cpu, args);
}
"""


def seconds(source: str, *flags: str) -> float:
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", *flags]
    files = ["-I", str(Path(__file__).parent.parent / "include"), "-x", "c++", "-c", "-"]
    before = os.times()
    subprocess.run([*compiler, *files, "-o", os.devnull], input=source, text=True, check=True)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "headers", help="the folder with the headers of xsimd, nlohmann/json and xxHash"
)
parser.add_argument("results", type=argparse.FileType("w"))
parser.add_argument("--filter", default=".", help="a regular expression for the rows' names")
args = parser.parse_args()
rows = [
    {
        "name": f"scale/compile/{name}/threads:1",
        "seconds header-only": seconds(source, "-mavx2", "-mfma", "-isystem", args.headers),
        "seconds with dispatch": seconds(source, "-DRANKOPS_DISPATCH", "-isystem", args.headers),
    }
    for name, source in SOURCES.items()
    if re.search(args.filter, f"scale/compile/{name}/threads:1")
]
json.dump({"benchmarks": rows}, args.results, indent=1)
