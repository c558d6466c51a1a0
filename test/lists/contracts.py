"""Fails if test/cpu/contracts*.cpp do not call every entry point that takes a `Cpu`."""

import re
import sys
from pathlib import Path

from headers import public_code

ENTRY_POINT = re.compile(r"^\w[\w:<> ]* (\w+)\(\s*Cpu& ", re.MULTILINE)
NO_OPERATORS = {"test_communicator"}

root = Path(sys.argv[1])
entry_points = set(ENTRY_POINT.findall(public_code(root))) - NO_OPERATORS
assert {"build_rank_offset", "c_split_forward"} <= entry_points, "the headers were not understood"
tests = "\n".join(path.read_text(encoding="utf-8") for path in root.glob("test/cpu/contracts*.cpp"))
called = set(re.findall(r"(\w+)(?:<[^;()]*>)?\(\s*cpu,", re.sub(r"//.*", "", tests)))
if missing := sorted(entry_points - called):
    sys.exit("not called in test/cpu/contracts.cpp: " + ", ".join(missing))
