"""Copies some kernels with faults planted in them, each of which `planted(name)` turns on.

Usage: plant_faults.py HEADERS OUTPUT
"""

import sys
from pathlib import Path

PRODUCTS = "rankops/cuda/detail/products/"

# The file, what it says, and what its copy says instead.
FAULTS = [
    (
        "gemm_tile.cuh",
        "__syncthreads();  // the panels are whole",
        'if (!planted("missing_barrier")) __syncthreads();',
    ),
    ("gemm_tile.cuh", "row < rows;", 'row < rows + planted("off_by_one");'),
    (
        "stream_rows.cuh",
        "__syncthreads();  // the weights are whole",
        'if (!planted("weights_unfinished")) __syncthreads();',
    ),
    (
        "stream_rows.cuh",
        "set(at % 2 * 2 + r % 2,",
        'set(planted("swapped_fragments") ? r % 2 * 2 + at % 2 : at % 2 * 2 + r % 2,',
    ),
    (
        "stream_rows.cuh",
        "if (first_row >= job.rows.end)",
        'if (first_row + (planted("idle_lanes") ? 8 * Lane().g : 0) >= job.rows.end)',
    ),
    (
        "stream_rows.cuh",
        "= slab_chunks * chunk_bytes}",
        '= slab_chunks * chunk_bytes - 16 * planted("small_shared_memory")}',
    ),
    (
        "fragments.cuh",
        "lines.template has_packs<N>()",
        '(planted("misaligned_load") || lines.template has_packs<N>())',
    ),
]

headers, output = map(Path, sys.argv[1:])
copies: dict[str, str] = {}
for name, right, wrong in FAULTS:
    code = copies.get(name) or (headers / PRODUCTS / name).read_text(encoding="utf-8")
    if code.count(right) != 1:
        sys.exit(f"{name} must say this once, for a fault to be planted there: {right}")
    copies[name] = code.replace(right, wrong)
(output / PRODUCTS).mkdir(parents=True, exist_ok=True)
for name, code in copies.items():
    (output / PRODUCTS / name).write_text(code, encoding="utf-8")
