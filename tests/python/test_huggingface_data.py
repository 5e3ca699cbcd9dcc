"""A transformers.Trainer goes on with the random numbers that its data would have drawn."""

import random

import pytest
import torch
from test_huggingface_restarts import attach, make, outcome, pytestmark  # noqa: F401
from torch.utils.data import Dataset, IterableDataset, default_collate

ROWS = torch.randn(14, 3, generator=torch.Generator().manual_seed(1))


def augmented(row):
    return {"x": row + torch.randn(3) + random.random(), "labels": row.sum()}


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return augmented(ROWS[index])


class Stream(IterableDataset):
    def __iter__(self):
        return map(augmented, ROWS)


def hub_stream():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": ROWS.tolist(), "labels": ROWS.sum(1).tolist()})
    return rows.to_iterable_dataset().with_format("torch")


def masking(samples):
    """As the collator of a masked language model does."""
    batch = default_collate(samples)
    return batch | {"x": batch["x"] * torch.bernoulli(torch.full_like(batch["x"], 0.7))}


WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
LOADERS = {
    "map": (Augmented, {}),
    "persistent workers": (Augmented, WORKERS),
    "stream": (Stream, {}),
    "stream with a state": (hub_stream, {}),
}


def build(folder, kind):
    """Seven batches an epoch make four steps, of which the last has one batch."""
    dataset, settings = LOADERS[kind]
    trainer = make(folder, max_steps=10, eval_strategy="steps", eval_steps=3, **settings)
    trainer.train_dataset, trainer.data_collator = dataset(), masking
    return trainer


@pytest.mark.parametrize("kind", LOADERS)
def test_a_successor_draws_what_an_unbroken_run_does(tmp_path, kind):
    unbroken = build(tmp_path, kind)
    unbroken.train()
    snapshot = {"snapshot": tmp_path / "file"}
    deaths = [("step_end", 3), ("step_end", 5), ("step_end", 7), ("epoch_end", 8)]
    for death in deaths:
        trainer = build(tmp_path, kind)
        job, trainer.events.at = attach(trainer, **snapshot), death
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        # The first successor finds the file alone.
        (job.finish if death == deaths[0] else job.run.abort)()
    trainer = build(tmp_path, kind)
    job = attach(trainer, **snapshot)
    trainer.train()
    job.finish()
    assert outcome(trainer) == outcome(unbroken)
