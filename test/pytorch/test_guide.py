"""Runs the code of the guide. A block that names no file continues those before it."""

import re
from pathlib import Path

import torch
from support import last_parts

GUIDE = (Path(__file__).parents[2] / "docs/guides/pytorch.md").read_text("utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


def test_the_code_for_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("".join(block for block in BLOCKS if not block.startswith("# train.py")), {})
    assert (tmp_path / "run.pt").exists()


def test_the_code_for_two_processes(tmp_path, torchrun):
    program = "".join(block for block in BLOCKS if block.startswith("# train.py"))
    (tmp_path / "train.py").write_text(program, "utf-8")
    torchrun("train.py")
    shares = [torch.load(tmp_path / f"run-{rank}.pt")[0]["0.keys"] for rank in range(2)]
    assert sorted(torch.cat(shares).tolist()) == list(range(1000))
    for part, keys in zip(last_parts(tmp_path / "feed"), shares, strict=True):
        assert part["words.keys"].tolist() == keys.tolist()
