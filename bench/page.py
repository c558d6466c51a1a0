"""The tables of docs/performance.md: which races they show, and how they are written there."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

import report

PAGE = Path(__file__).parent.parent / "docs/performance.md"
FASTEST = "the ratio over the fastest rival"


@dataclass
class Table:
    """A column is (title, "group/operator", figure). A row is a shape."""

    title: str  # its first cell, by which it is found on the page
    rows: list[str]
    columns: list[tuple[str, str, str]]
    threads: tuple[int, ...] = (1, 2)

    def pattern(self) -> str:
        operators = "|".join(dict.fromkeys(operator for _, operator, _ in self.columns))
        shapes = re.sub(r"[()]", r"[\g<0>]", "|".join(self.rows))
        return f"^({operators})/({shapes})($|/threads:[{''.join(map(str, self.threads))}])"

    def cell(self, results: report.Tables, row: str, operator: str, figure: str) -> str:
        group, name = operator.split("/")
        runs = results[group, name][row]
        values = [
            report.over_fastest(run) if figure == FASTEST else run.get(figure)
            for run in (runs[threads] for threads in self.threads)
        ]
        return " / ".join(report.cell(figure, value) for value in values if value is not None)

    def markdown(self, results: report.Tables) -> str:
        rows = [
            [label(row), *(self.cell(results, row, *column[1:]) for column in self.columns)]
            for row in self.rows
        ]
        return report.markdown([self.title, *(title for title, _, _ in self.columns)], rows)


def label(row: str) -> str:
    shape = row.removesuffix(", 200 candidates")
    return re.sub(r"000\b", "k", re.sub(r"000000\b", "M", shape)) if "(" in shape else shape


def figures(operator: str, *names: str) -> list[tuple[str, str, str]]:
    return [
        (name[0].upper() + name[1:] if name != "µs" else name, operator, name) for name in names
    ]


def time_and_lead(title: str, operator: str, rival: str = "Lead") -> list[tuple[str, str, str]]:
    return [(f"{title}, µs", operator, "µs"), (rival, operator, FASTEST)]


MODELS = ["Cross", "Mixer", "Sequence"]
REQUESTS = [f"{model}, 200 candidates" for model in MODELS]
RIVALS = "ONNX Runtime", "OpenVINO", "PyTorch"
WIDE = [
    "(4000000, 16, 200000) Zipf",
    "(2000000, 64, 100000) Zipf",
    "(1000000, 128, 100000) uniform",
]
NARROW = "(1000000, 9, 200000) Zipf"

TABLES = [
    Table(
        "Processor seconds to compile",
        ["batch_fc_backward", "embedding_bag_forward", "Subscriber and keyed_bag_forward"],
        [
            ("Header-only, with `-mavx2 -mfma`", "scale/compile", "seconds header-only"),
            ("With `dispatch`", "scale/compile", "seconds with dispatch"),
        ],
        threads=(1,),
    ),
    Table("A request in float", REQUESTS, figures("model/request float", "µs", *RIVALS)),
    Table("A request in int8", REQUESTS, figures("model/request int8", "µs", *RIVALS)),
    Table(
        "A step in float",
        MODELS,
        figures("model/training float", "µs", "eager", "compiled")
        + time_and_lead("With 26 tables", "model/training tables"),
    ),
    Table(
        "A step under bf16 autocast",
        MODELS,
        figures("model/training bf16", "µs", "eager", "compiled", "eager in float"),
    ),
    Table(
        "Bags, forward",
        WIDE,
        time_and_lead("Float", "main/embedding_bag forward", "PyTorch")
        + time_and_lead("8 bits", "main/quantized 8-bit bags", "PyTorch")
        + time_and_lead("4 bits", "main/quantized 4-bit bags", "PyTorch"),
    ),
    Table(
        "`packed_fc`",
        ["(1, 1, 1024, 1024)", "(1, 16, 1024, 1024)", "(1, 256, 1024, 1024)", "(16, 200, 64, 256)"],
        time_and_lead("Float", "main/packed_fc float")
        + time_and_lead("fp16", "main/packed_fc fp16")
        + time_and_lead("int8", "main/packed_fc int8"),
    ),
    Table(
        "`batch_fc`",
        ["(300, 512, 9, 16)", "(26, 2048, 64, 64)", "(8, 1024, 256, 256)", "(64, 16, 32, 32)"],
        [
            column
            for way in ("forward", "backward")
            for column in time_and_lead(way.title(), f"main/batch_fc {way}")
            + figures(f"main/batch_fc {way}", "of FMA peak")
        ],
    ),
    Table(
        "`rank_attention`",
        ["(4096, 128, 64, 3)", "(2048, 512, 256, 3)", "(32, 128, 64, 3)"],
        time_and_lead("Forward", "main/rank_attention forward", "PyTorch")
        + time_and_lead("Backward", "main/rank_attention backward", "PyTorch"),
    ),
    Table(
        "`sequence_attention`",
        ["(256, 9, 2, 32)", "(64, 100, 4, 32)", "(8, 600, 4, 64)", "(1024, 50, 2, 32) one query"],
        time_and_lead("Forward", "main/sequence_attention forward", "PyTorch")
        + time_and_lead("Both passes", "main/sequence_attention both passes", "PyTorch"),
    ),
    Table("A fused step", WIDE, figures("main/update RowwiseAdagrad", "µs", "FBGEMM")),
    Table(
        "A keyed step",
        [*WIDE, NARROW],
        [
            ("µs", "main/keyed step", "µs"),
            ("A plain table", "main/keyed step", "plain table"),
            ("With `pull_rows`", "main/keyed step", "pull_rows"),
        ],
    ),
    Table(
        "On two MPI ranks",
        [*WIDE, NARROW],
        figures("main/keyed bags on MPI", "µs", "one rank"),
        threads=(2,),
    ),
    Table(
        "A step of a module",
        WIDE,
        time_and_lead("Plain", "pytorch/EmbeddingBag RowwiseAdagrad", "FBGEMM")
        + time_and_lead("Keyed", "pytorch/KeyedEmbeddingBag RowwiseAdagrad", "FBGEMM"),
    ),
    Table(
        "A step of a collection",
        ["(26, 100000, 16, 256)", "(26, 100000, 16, 1024)"],
        time_and_lead("Plain", "pytorch/EmbeddingBagCollection RowwiseAdagrad", "FBGEMM")
        + time_and_lead("Keyed", "pytorch/EmbeddingBagCollection keyed RowwiseAdagrad", "FBGEMM"),
    ),
    Table(
        "The model is",
        ["a tensor", "a table of width 16"],
        [
            ("Save", "main/checkpoint", "of write and fsync"),
            ("Load from the disk", "main/checkpoint", "of read, from the disk"),
            ("Load from the page cache", "main/checkpoint", "of read, cached"),
        ],
        threads=(1,),
    ),
    Table(
        "A feed of (keys, width)",
        ["(20000000, 16)"],
        [
            ("A publish, µs", "main/feed versions", "µs"),
            ("A whole publish", "main/feed versions", "a whole publish"),
            ("A refresh, µs", "main/feed versions", "refresh µs"),
            ("A whole refresh", "main/feed versions", "a whole refresh"),
            ("A server's bytes for a key, beside its row", "main/feed versions", "bytes a key"),
        ],
        threads=(1,),
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", help="the JSON files of one run")
    parser.add_argument("--filter", action="store_true", help="only print which races it needs")
    args = parser.parse_args()
    if args.filter:
        print("|".join(dict.fromkeys(table.pattern() for table in TABLES)))
        return
    results, _ = report.load(args.results)
    page = PAGE.read_text(encoding="utf-8")
    for table in TABLES:
        [old] = re.findall(rf"(?<=\n\n)\| {re.escape(table.title)} \|.*\n(?:\|.*\n)*", page)
        new = table.markdown(results)
        print(new)
        page = page.replace(old, new)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
