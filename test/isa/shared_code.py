"""Fails if one of our functions has one name but different code in two object files.

The files come from one source and different instruction-set flags, and the linker would keep just
one copy. Such a function needs to be named after its instruction set: see core/isa.hpp.

Usage: shared_code.py OBJDUMP FIRST SECOND
"""

import re
import subprocess
import sys

HEADING = re.compile(r"^[0-9a-f]+ <(.*)>:$", re.MULTILINE)
OURS = re.compile(r"_ZZ?NK?7rankops")
# Padding, and the numbers of constants and of places, differ without meaning anything.
NOISE = re.compile(
    r"^.*\b(nop\w*|xchg +%ax,%ax)\b.*\n|^\s*[0-9a-f]+:|\.LC\d+|[-+]0x\w+$|\w+ <.*>", re.MULTILINE
)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def weak_functions(objdump: str, path: str) -> dict[str, str]:
    """The code of each of our functions that the linker merges, by its mangled name."""
    weak = set(re.findall(r"^\w+  w +F .*\s(\S+)$", output_of(objdump, "-t", path), re.MULTILINE))
    parts = HEADING.split(output_of(objdump, "-dr", "--no-show-raw-insn", path))
    return {
        name: NOISE.sub("", code.split("\n\n")[0] + "\n")
        for name, code in zip(parts[1::2], parts[2::2], strict=True)
        if name in weak and OURS.match(name)
    }


def main() -> None:
    objdump, *paths = sys.argv[1:]
    first, second = (weak_functions(objdump, path) for path in paths)
    shared = first.keys() & second.keys()
    if shared == first.keys():
        sys.exit("found no function that is named after its instruction set")
    if differing := sorted(name for name in shared if first[name] != second[name]):
        sys.exit("one name, but different code:\n" + "\n".join(differing))


if __name__ == "__main__":
    main()
