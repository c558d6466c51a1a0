"""Reads what the headers declare outside `detail`. It relies on their being formatted."""

import re
from collections.abc import Iterator
from pathlib import Path


def public_lines(header: Path) -> Iterator[str]:
    namespaces: list[str] = []
    for line in header.read_text(encoding="utf-8").splitlines():
        if re.match(r"(inline )?namespace .*{$", line):
            namespaces.append(line)
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif not any("detail" in name for name in namespaces):
            yield line.split("//")[0]


def public_code(root: Path) -> str:
    """Of all headers of both back ends, without comments."""
    headers = sorted([*root.glob("include/**/*.hpp"), *root.glob("cuda/**/*.cuh")])
    return "\n".join(line for header in headers for line in public_lines(header))
