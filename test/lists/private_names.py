"""Fails if the PyTorch package's C++ uses too many of the library's private names."""

import re
import sys
from pathlib import Path

MOST = 15

sources = [path for path in Path(sys.argv[1], "python/src").rglob("*") if path.is_file()]
code = "\n".join(path.read_text(encoding="utf-8") for path in sources)
if re.search(r"namespace (\w+ = )?rankops::detail|using namespace rankops;", code):
    sys.exit("python/src must spell out each private name, so that they can be counted")
names = sorted(set(re.findall(r"rankops::detail::(?:on_gpu::)?(\w+)", code)))
assert "AnyKeyedTable" in names, "the sources were not understood"
if len(names) > MOST:
    sys.exit(f"python/src may use {MOST} private names, but uses {len(names)}: {', '.join(names)}")
