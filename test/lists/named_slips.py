"""Fails if an entry point that takes a struct of views has no overload that names slips."""

import re
import sys
from pathlib import Path

from headers import public_code

ENTRY_POINT = re.compile(r"^\w[\w:<> ]* (\w+)\(\s*Cpu& [^{]*\wArgs\b", re.MULTILINE)
LEFT_OUT = {"build_rank_offset"}  # see ops/slips.hpp

root = Path(sys.argv[1])
entry_points = set(ENTRY_POINT.findall(public_code(root)))
assert {"pull_rows", "c_split_forward"} <= entry_points, "the headers were not understood"
slips = "\n".join(path.read_text(encoding="utf-8") for path in root.glob("include/**/slips.hpp"))
if missing := sorted(entry_points - LEFT_OUT - set(re.findall(r"\w+", slips))):
    sys.exit("missing from include/rankops/ops/slips.hpp: " + ", ".join(missing))
