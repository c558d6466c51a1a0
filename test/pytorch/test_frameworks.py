"""Trains, saves and resumes with Lightning and Accelerate. These run on one process, and on two."""

import accelerate
import lightning
import pytest
import rankops_torch as ro
import torch
from support import RANK, SIZE, Model, assert_same, draw_bags, parallel, rows_of, train

pytestmark = pytest.mark.filterwarnings("ignore")


def seeds_of(first, steps):
    return range(first * SIZE + RANK, (first + steps) * SIZE, SIZE)


def new_model():
    model = Model(admit_after=2)
    model.unused = ro.KeyedEmbedding(3).requires_grad_(False)  # all its tensors are empty
    return model


def adam(model):
    return ro.optim.Adam(model.parameters(), lr=0.1)


def trained_by_hand(steps):
    model = new_model()
    train(parallel(model), [adam(model)], seeds_of(0, steps))
    assert len(rows_of(model.items)) > model.items.size() * (SIZE - 1)
    return model


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, _):
        return self.model(*draw_bags(self.global_step * SIZE + RANK))

    def configure_optimizers(self):
        return adam(self)


def test_lightning(folder):
    def fit(epochs, **resuming):
        module = Lit()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=SIZE,
            max_epochs=epochs,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(range(3 * SIZE)), **resuming)
        return module.model, trainer

    model, trainer = fit(1)
    trainer.save_checkpoint(folder / "last.ckpt")
    assert_same(model, trained_by_hand(3))
    assert_same(Lit.load_from_checkpoint(folder / "last.ckpt").model, model)
    assert_same(fit(2, ckpt_path=folder / "last.ckpt")[0], trained_by_hand(6))


def test_accelerate(folder):
    def run(first, steps):
        accelerator, model = accelerate.Accelerator(cpu=True), new_model()
        prepared, optimizer = accelerator.prepare(model, adam(model))
        if first > 0:
            accelerator.load_state(folder)
        for seed in seeds_of(first, steps):
            accelerator.backward(prepared(*draw_bags(seed)))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.wait_for_everyone()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return model

    assert_same(run(0, 3), trained_by_hand(3))
    assert_same(run(3, 3), trained_by_hand(6))
