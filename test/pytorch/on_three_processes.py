"""Resumes from the checkpoint of on_two_processes.py, on three processes and on each one alone."""

import rankops_torch as ro
import torch
import torch.distributed as dist
from support import Model, assert_same, train

dist.init_process_group("gloo")
alone = [dist.new_group([rank]) for rank in range(3)][dist.get_rank()]
saved, later = torch.load("expected.pt")
for group in None, alone:
    model = Model(admit_after=2, group=group, seed=5)
    optimizer = ro.optim.Adam(model.parameters())
    checkpoint = ro.Checkpoint(group)
    checkpoint.add("model", model)
    checkpoint.add("optimizer", optimizer)
    checkpoint.load("saved")
    assert_same(model, saved)
    train(model, [optimizer], [9])
    assert_same(model, later, exactly=False)
    print("resumed", flush=True)
dist.destroy_process_group()
