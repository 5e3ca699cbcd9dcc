"""A transformers.Trainer goes on with the random numbers that its data would have drawn."""

import multiprocessing
import random

import pytest
import torch
from test_huggingface_restarts import attach, make, outcome, pytestmark  # noqa: F401
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, default_collate

transformers = pytest.importorskip("transformers")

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


def words():
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefgh")}, "a")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), mask_token="b", pad_token="a"
    )


class Masking:
    """Draws as a masked language model's collator does, with a seed and without."""

    def __init__(self):
        self.seeded = transformers.DataCollatorForLanguageModeling(words(), seed=7)

    def __call__(self, samples):
        batch = default_collate(samples)
        kept = self.seeded([[5, 6, 7]] * len(samples))["labels"] == -100
        return batch | {"x": batch["x"] * kept * torch.bernoulli(torch.full(kept.shape, 0.8))}


WORKERS = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
LOADERS = {
    "map": (Augmented, {}),
    "persistent workers": (Augmented, WORKERS),
    "stream": (Stream, {}),
    "stream with a state": (hub_stream, {}),
}


def train(trainer):
    """Then ends its workers, for each of which the garbage collector would wait 5 s."""
    others = set(multiprocessing.active_children())
    try:
        trainer.train()
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
            worker.join()


def build(folder, kind):
    """Seven batches an epoch make four steps, of which the last has one batch."""
    dataset, settings = LOADERS[kind]
    trainer = make(folder, max_steps=10, eval_strategy="steps", eval_steps=3, **settings)
    trainer.train_dataset, trainer.data_collator = dataset(), Masking()
    return trainer


@pytest.mark.parametrize("kind", LOADERS)
def test_a_successor_draws_what_an_unbroken_run_does(tmp_path, kind):
    unbroken = build(tmp_path, kind)
    train(unbroken)
    snapshot = {"snapshot": tmp_path / "file"}
    deaths = [("step_end", 3), ("step_end", 5), ("step_end", 7), ("epoch_end", 8)]
    for death in deaths:
        trainer = build(tmp_path, kind)
        job, trainer.events.at = attach(trainer, **snapshot), death
        with pytest.raises(KeyboardInterrupt):
            train(trainer)
        # The first successor finds the file alone.
        (job.finish if death == deaths[0] else job.run.abort)()
    trainer = build(tmp_path, kind)
    job = attach(trainer, **snapshot)
    train(trainer)
    job.finish()
    assert outcome(trainer) == outcome(unbroken)


def test_persistent_workers_go_on_after_an_epoch_that_a_callback_has_ended(tmp_path):
    class EndEpochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step % 2 == 0

    def built():
        trainer = make(tmp_path, gradient_accumulation_steps=1, max_steps=30, **WORKERS)
        trainer.train_dataset = ConcatDataset([Augmented()] * 2)
        trainer.add_callback(EndEpochs)
        return trainer

    unbroken = built()
    train(unbroken)
    trainer = built()
    job = attach(trainer)
    for trainer.events.at in ("step_end", 3), ("step_end", 5):
        with pytest.raises(KeyboardInterrupt):
            train(trainer)
    train(trainer)
    job.finish()
    assert outcome(trainer) == outcome(unbroken) and len(outcome(trainer)[0]) == 6
