"""Fails unless a GPU run's last words hold its figures, and fit on a screen's scrollback."""

import runpy
import sys

figures = runpy.run_path(f"{sys.argv[1]}/scripts/gpu_run.py")["figures"]

RACES = """| Work | Arithmetic | Shape | µs | Of a copy | Error | Ratio | Kernels |
|---|---|---|---|---|---|---|---|
"""
RACE = "| bags | float | (1, 2) | 12.5 | 80% | 1e-07 | 1.50 PyTorch, 2e-07; 2.00 graph | a |\n"
SWEEP = """| Work | Arithmetic | Shape | µs | Values that gain over 3% |
| bags | float | (1, 2) | 12.5 | chunk 8: 1.20 |

| Constant | Today | Best | Mean speed-up of each value |
|---|---|---|---|
| chunk | 4 | 8 | 2: 0.90, 8: 1.20 |
"""

short = figures(RACES + RACE, SWEEP)
assert "float|(1, 2)|12.5|80%|1.50 PyTorch; 2.00 graph" in short, short
assert "chunk|4|8" in short, short
long = figures(RACES + RACE * 1000, SWEEP)
assert len(long) < 10_000 and "chunk|4|8" in long and "more rows" in long, long
