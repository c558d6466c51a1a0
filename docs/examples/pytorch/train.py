"""Trains a small click model in PyTorch, and saves it for score.cpp: train.py FOLDER

An item's score comes from its own embedding and from those of the items on its page.
"""

import sys
from pathlib import Path

import rankops_torch  # noqa: F401 (adds torch.ops.rankops)
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

ITEMS, WIDTH, PAGES, POSITIONS = 50, 8, 64, 3  # as in score.cpp
ops = torch.ops.rankops


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(ITEMS, WIDTH) / 4)
        self.rank_param = nn.Parameter(torch.randn(POSITIONS * POSITIONS * WIDTH, WIDTH) / 4)
        self.weight = nn.Parameter(torch.randn(1, WIDTH, 1) / 4)
        self.bias = nn.Parameter(torch.zeros(1, 1))

    def forward(self, ids: Tensor, rank_offset: Tensor) -> Tensor:
        items = ops.c_embedding(self.table, ids, 0, ITEMS)
        hidden = ops.rank_attention(items, rank_offset, self.rank_param).relu()
        return ops.batch_fc(hidden.unsqueeze(0), self.weight, self.bias).flatten()


def full_pages() -> Tensor:
    """A rank_offset: each item's position, then (position, row) of every item on its page."""
    rows = torch.arange(PAGES * POSITIONS)
    columns = [rows % POSITIONS + 1]
    for slot in range(POSITIONS):
        columns += [torch.full_like(rows, slot + 1), rows - rows % POSITIONS + slot]
    return torch.stack(columns, dim=1)


def draw_batch() -> tuple[Tensor, Tensor]:
    """Ids and clicks of made-up pages, on which the item with the highest id is clicked."""
    ids = torch.randint(ITEMS, (PAGES, POSITIONS))
    clicks = ids == ids.amax(dim=1, keepdim=True)
    return ids.flatten(), clicks.flatten().float()


def main(folder: Path) -> None:
    torch.manual_seed(1)
    model, rank_offset = Model(), full_pages()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(301):
        ids, clicks = draw_batch()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids, rank_offset), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    ids, _ = draw_batch()
    batch = {"ids": ids, "rank_offset": rank_offset, "scores": model(ids, rank_offset).detach()}
    save_file(batch, folder / "batch.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
