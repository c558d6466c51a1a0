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
    assert sorted(torch.load(tmp_path / "run.pt")[0]["0.keys"].tolist()) == list(range(1000))
    shares = [part["words.keys"].tolist() for part in last_parts(tmp_path / "feed")]
    assert sorted(shares[0] + shares[1]) == list(range(1000))
