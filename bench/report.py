"""Prints the benchmarks' JSON files as tables, judges the speed targets, and draws the chart."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean, median

BOOKKEEPING = {
    "family_index",
    "per_family_instance_index",
    "repetitions",
    "repetition_index",
    "threads",
    "iterations",
    "real_time",
    "cpu_time",
}

Runs = dict[int, dict[str, float]]
Tables = dict[tuple[str, str], dict[str, Runs]]

ATTENTION_GOALS: list[tuple[Callable[..., float], float]] = [(geometric_mean, 4.5), (min, 1.2)]

# (operator, rival, how the shapes are summed up, the ratio to reach)
TARGETS: list[tuple[str, str, Callable[..., float], float]] = [
    *[(f"batch_fc {way}", "PyTorch", geometric_mean, 1.8) for way in ("forward", "backward")],
    *[
        (f"batch_fc {way}", peer, min, 1)
        for way in ("forward", "backward")
        for peer in ("PyTorch", "LIBXSMM", "oneDNN", "OpenBLAS")
    ],
    *[(f"batch_fc {way}/(8, 1024", "of FMA peak", min, 0.8) for way in ("forward", "backward")],
    *[
        (f"rank_attention {way}", "PyTorch", how, goal)
        for way in ("forward", "backward")
        for how, goal in ATTENTION_GOALS
    ],
    ("c_embedding forward", "PyTorch", geometric_mean, 2),
    ("c_embedding add_to", "PyTorch", geometric_mean, 2),
    ("c_embedding sparse", "PyTorch", geometric_mean, 3),
    ("embedding_bag forward", "PyTorch", geometric_mean, 1.2),
    ("embedding_bag sparse", "PyTorch", geometric_mean, 1.2),
    ("embedding_bag step", "PyTorch", geometric_mean, 3),
    ("embedding_bag 16-bit", "rankops in float", min, 1.3),
    ("keyed step/", "plain table", min, 0.5),
    ("keyed find", "Boost", min, 1.5),
    ("keyed step on MPI", "one rank", min, 1.5),
    ("update RowwiseAdagrad", "FBGEMM", geometric_mean, 6.5),
    ("update fused", "unfused", geometric_mean, 1.3),
    ("update Adam", "SparseAdam", geometric_mean, 10),
    *[(f"unzip {way}", "of memcpy", min, 0.7) for way in ("forward", "backward")],
    ("checkpoint", "of write and fsync", min, 0.7),
    *[("checkpoint", f"of read, {where}", min, 0.4) for where in ("cached", "from the disk")],
    ("c_concat on threads", "MPI_Allgather", min, 1.5),
    ("c_concat on MPI", "MPI_Allgather", min, 1.1),
    *[(f"sharded_embedding on {comm}", "MPI_Allreduce", min, 2) for comm in ("threads", "MPI")],
]


def load(paths: list[str]) -> tuple[Tables, list[str]]:
    """Returns {(group, operator): {shape: {threads: {column: value}}}}, and what went wrong.

    A row that several runs have measured gets the median of each column.
    """
    samples: dict[tuple[str, str, str, int], dict[str, list[float]]]
    samples = defaultdict(lambda: defaultdict(list))
    notes = set()
    for path in paths:
        with open(path, encoding="utf-8") as file:
            rows = json.load(file)["benchmarks"]
        for row in rows:
            group, operator, shape, threads = row["name"].split("/")[:4]
            if row.get("error_occurred"):
                notes.add(f"FAILED {row['name']}: {row['error_message']}")
                continue
            if row.get("label"):
                notes.add(f"{operator}: {row['label']}")
            ratios = {
                key: value
                for key, value in row.items()
                if isinstance(value, float) and key not in BOOKKEEPING
            }
            time = {"µs": row["real_time"]} if "real_time" in row else {}
            for column, value in (time | ratios).items():
                samples[group, operator, shape, int(threads[-1])][column].append(value)
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    for (group, operator, shape, count), runs in samples.items():
        tables[group, operator][shape][count] = {column: median(runs[column]) for column in runs}
    return tables, sorted(notes)


def cell(column: str, value: float) -> str:
    if column == "µs" or "KiB" in column:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if column.startswith("of ") or column == "checks alone":
        return f"{value:.0%}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def print_tables(tables: Tables) -> None:
    families: dict[tuple[str, str], list[tuple[str, Runs]]] = defaultdict(list)
    for (group, operator), shapes in tables.items():
        family, _, way = operator.partition(" ")
        families[group, family] += [
            (f"{way} {shape}".strip(), runs) for shape, runs in shapes.items()
        ]
    for (group, family), rows in sorted(families.items()):
        columns = list(
            dict.fromkeys(key for _, runs in rows for run in runs.values() for key in run)
        )
        print(f"### {family}: {group}\n")
        print_table(
            [family, *columns],
            [
                [
                    name,
                    *(
                        " / ".join(cell(key, run[key]) for run in runs.values() if key in run)
                        for key in columns
                    ),
                ]
                for name, runs in rows
            ],
        )


def ratios_of(tables: Tables, prefix: str, rival: str, threads: int) -> list[float]:
    return [
        runs[threads][rival]
        for (group, operator), shapes in tables.items()
        if group == "main"
        for shape, runs in shapes.items()
        if f"{operator}/{shape}".startswith(prefix) and rival in runs.get(threads, {})
    ]


def print_targets(tables: Tables) -> None:
    rows = []
    for prefix, rival, how, goal in TARGETS:
        results = [
            how(ratios)
            for threads in (1, 2)
            if (ratios := ratios_of(tables, prefix, rival, threads))
        ]
        if results:
            rows.append(
                [
                    prefix.partition("/")[0],
                    rival,
                    "worst" if how is min else "geometric mean",
                    cell(rival, goal),
                    " / ".join(cell(rival, value) for value in results),
                    "yes" if min(results) >= goal else "**no**",
                ]
            )
    print("### Targets\n")
    print_table(["Operator", "Against", "Over the shapes", "Target", "Measured", "Reached"], rows)


def draw_chart(tables: Tables, path: str) -> None:
    from matplotlib import pyplot, rcParams  # only the chart needs it

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankops"})
    names = [op for group, op in tables if group == "main" and ratios_of(tables, op, "PyTorch", 1)]
    figure, axes = pyplot.subplots(figsize=(7.5, 0.45 * len(names) + 1), layout="constrained")
    for threads, shift, colour in ((1, -0.2, "#1f5fa8"), (2, 0.2, "#8fbce6")):
        means = [
            geometric_mean(ratios_of(tables, name, "PyTorch", threads) or [1]) for name in names
        ]
        bars = axes.barh(
            [at + shift for at in range(len(names))],
            means,
            0.38,
            color=colour,
            label=("one thread", "two threads")[threads - 1],
        )
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as PyTorch (geometric mean of four shapes)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--chart", help="the image to write")
    args = parser.parse_args()
    tables, notes = load(args.results)
    print("Each cell is one thread / two threads. A ratio is the rival's time over ours.\n")
    print_tables(tables)
    print_targets(tables)
    print("\n".join(notes))
    if args.chart:
        draw_chart(tables, args.chart)
    return any(note.startswith("FAILED") for note in notes)


if __name__ == "__main__":
    raise SystemExit(main())
