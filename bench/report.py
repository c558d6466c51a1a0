"""Prints the benchmarks' JSON files as tables, sums them up, and draws the chart."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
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

# Other libraries that do the same job as we do. The chart shows the fastest of them on each shape.
PEERS = {
    "FBGEMM",
    "LIBXSMM",
    "ONNX Runtime",
    "OpenBLAS",
    "OpenVINO",
    "PyTorch",
    "SparseAdam",
    "linear",
    "oneDNN",
}

CHARTED_MODELS = {
    "request float": "A request in float",
    "request int8": "A request in int8",
    "training float": "A training step",
    "training tables": "A step with 26 tables",
}


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    fields = {key.strip(): value for key, _, value in (line.partition(": ") for line in lines)}
    wanted = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return ", ".join(f"{key} {fields[key]}" for key in wanted if key in fields)


def load(paths: list[str]) -> tuple[Tables, list[str]]:
    """Returns {(group, operator): {shape: {threads: {column: value}}}}, and notes on the runs.

    A row that several runs have measured gets the median of each column.
    """
    samples: dict[tuple[str, str, str, int], dict[str, list[float]]]
    samples = defaultdict(lambda: defaultdict(list))
    notes = set()
    for path in paths:
        with open(path, encoding="utf-8") as file:
            results = json.load(file)
        context = results.get("context", {})
        notes |= {f"{key}: {context[key]}" for key in context if key.startswith("kernels of")}
        for row in results["benchmarks"]:
            group, operator, shape, threads = row["name"].split("/")[:4]
            if row.get("error_occurred"):
                notes.add(f"FAILED {row['name']}: {row['error_message']}")
                continue
            if row.get("label"):
                where = f"{operator}, {shape}, {threads}" if "request" in operator else operator
                notes.add(f"{where}: {row['label']}")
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


def is_ratio(column: str) -> bool:
    return not any(unit in column for unit in ("µs", "KiB", "bytes"))


def cell(column: str, value: float) -> str:
    if not is_ratio(column):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if column.startswith(("of ", "in ")) or column == "checks alone":
        return f"{value:.0%}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(
        "| " + " | ".join(row) + " |\n" for row in (header, ["---"] * len(header), *rows)
    )


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(markdown(header, rows))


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


def main_operators(tables: Tables) -> dict[str, dict[str, Runs]]:
    return {operator: shapes for (group, operator), shapes in tables.items() if group == "main"}


def summary(rival: str, by_threads: list[dict[str, float]]) -> list[str]:
    """How many shapes have a ratio, and the geometric mean, the best and the worst of them all."""
    present = [ratios for ratios in by_threads if ratios]
    return [
        str(len(present[0])),
        *(
            " / ".join(cell(rival, how(ratios.values())) for ratios in present)
            for how in (geometric_mean, max, min)
        ),
        " / ".join(min(ratios, key=ratios.__getitem__) for ratios in present),
    ]


def print_summaries(tables: Tables) -> None:
    header = ["Shapes", "Geometric mean", "Best", "Worst", "Where the worst is"]
    rows = []
    for operator, shapes in main_operators(tables).items():
        columns = (key for runs in shapes.values() for run in runs.values() for key in run)
        for rival in filter(is_ratio, dict.fromkeys(columns)):
            by_threads = [
                {
                    shape: runs[n][rival]
                    for shape, runs in shapes.items()
                    if rival in runs.get(n, {})
                }
                for n in (1, 2)
            ]
            rows.append([operator, rival, *summary(rival, by_threads)])
    print("### Summaries of the main shapes\n")
    print_table(["Operator", "Against", *header], rows)

    gains: dict[str, dict[str, float]] = defaultdict(dict)
    for (group, operator), shapes in tables.items():
        for shape, runs in shapes.items():
            # The threads of a serving row are servers, each with pages of its own.
            if runs.keys() == {1, 2} and not operator.startswith("serving"):
                gains[f"{operator}: {group}"][shape] = runs[1]["µs"] / runs[2]["µs"]
    print("### Our time on one thread over that on two, from separate races\n")
    print_table(
        ["Operator", *header], [[name, *summary("", [gains[name]])] for name in sorted(gains)]
    )


def over_fastest(run: dict[str, float]) -> float:
    return min(ratio for rival, ratio in run.items() if rival in PEERS)


def leads(rows: list[Runs]) -> list[float]:
    """Over the fastest peer, on one thread and on two. Empty unless both have raced one."""
    if not all(
        threads in runs and PEERS & runs[threads].keys() for runs in rows for threads in (1, 2)
    ):
        return []
    return [geometric_mean(over_fastest(runs[threads]) for runs in rows) for threads in (1, 2)]


def draw_chart(tables: Tables, path: str) -> None:
    from matplotlib import pyplot, rcParams  # only the chart needs it

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankops"})
    models = {
        f"{title}: {shape.partition(',')[0]}": leads([runs])
        for operator, title in CHARTED_MODELS.items()
        for shape, runs in tables.get(("model", operator), {}).items()
    }
    operators = {name: leads([*each.values()]) for name, each in main_operators(tables).items()}
    panels = {
        title: raced
        for title, bars in (("Whole models", models), ("Single calls, mean of shapes", operators))
        if (raced := {name: pair for name, pair in bars.items() if pair})
    }
    if not panels:
        return
    heights = [0.36 * len(raced) + 0.7 for raced in panels.values()]
    figure, grid = pyplot.subplots(
        len(panels),
        figsize=(7.5, sum(heights) + 0.4),
        height_ratios=heights,
        layout="constrained",
        squeeze=False,
    )
    for axes, (title, raced) in zip(grid[:, 0], panels.items(), strict=True):
        for at, (label, colour) in enumerate((("one thread", "#1f5fa8"), ("two", "#8fbce6"))):
            places = [row + 0.4 * at - 0.2 for row in range(len(raced))]
            values = [pair[at] for pair in raced.values()]
            bars = axes.barh(places, values, 0.38, color=colour, label=label)
            axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(raced)), list(raced))
        axes.set_ylim(len(raced) - 0.4, -0.6)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1, 0].set_xlabel("times as fast as the fastest rival")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=2
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--chart", help="the image to write")
    args = parser.parse_args()
    tables, notes = load(args.results)
    print(f"Reported on: {processor()}\n")
    print("Each cell is one thread / two threads. A ratio is the rival's time over ours.\n")
    print_tables(tables)
    print_summaries(tables)
    print("\n".join(f"- {note}" for note in notes))
    if args.chart:
        draw_chart(tables, args.chart)
    return any(note.startswith("FAILED") for note in notes)


if __name__ == "__main__":
    raise SystemExit(main())
