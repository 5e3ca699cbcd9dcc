"""What on_epoch_begin does to a module's attributes counts once for each epoch."""

import pytest
import torch

import gpumemd

transformers = pytest.importorskip("transformers")


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = torch.nn.Linear(2, 1), 1.0

    def forward(self, x):
        return {"loss": (self.layer(x) / self.temperature).square().mean()}


class Cooling(transformers.TrainerCallback):
    def __init__(self, fails_at):
        self.fails_at = fails_at

    def on_epoch_begin(self, args, state, control, model, **_):
        model.temperature *= 0.5

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == self.fails_at:
            raise InterruptedError


def train(folder, job, fails_at=None):
    torch.manual_seed(0)
    model, rows = Tempered(), [{"x": torch.randn(2)} for _ in range(8)]
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=2, use_cpu=True, report_to=[], save_strategy="no"
    )
    callbacks = [Cooling(fails_at)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
    if job:
        gpumemd.huggingface.attach(trainer, job, copy_every=1)
    trainer.train()
    return model.temperature, model.layer.weight.tolist()


@pytest.mark.parametrize("step", [2, 4, 5])
def test_a_successor_does_not_cool_twice(daemon, tmp_path, step):
    with pytest.raises(InterruptedError):
        train(tmp_path, "job", step)
    assert train(tmp_path, "job") == train(tmp_path, None)
