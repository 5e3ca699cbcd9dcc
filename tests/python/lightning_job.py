"""Lightning scripts as users write them, which can die in any hook."""

import hashlib
import importlib
import logging.handlers
import os
import random
import signal
import time
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

import gpumemd.lightning

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
schedulers = torch.optim.lr_scheduler


class Points(Dataset):
    """With random augmentation, and a shift that the model's hook sets for each epoch."""

    def __init__(self, size):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.shift = 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + 0.1 * torch.randn(4) + self.shift, (point.sum() > 0).long()


class Stream(IterableDataset):
    """It has no length, so Lightning reads a batch ahead."""

    def __iter__(self):
        points = Points(20).points
        for index in random.sample(range(20), 20):
            yield points[index], (points[index].sum() > 0).long()


class Rotating(IterableDataset):
    """Each pass shuffles its list in place, and counts itself. Workers share the samples."""

    def __init__(self):
        self.order, self.passes = list(range(20)), 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.order)
        worker, points = get_worker_info(), Points(20)
        for index in self.order[: 20 // worker.num_workers] if worker else self.order:
            yield points[(index + self.passes) % 20]


class SelfSeeding(IterableDataset):
    def __iter__(self):
        if not hasattr(self, "generator"):
            self.generator = random.Random(1)
        return map(Points(20).__getitem__, self.generator.sample(range(20), 20))


class SizedRotating(Rotating):
    def __len__(self):
        return 20


class Cursor(IterableDataset):
    """A stream with a state. It notes each sample that it reads in a file."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        points = Points(20)
        for index in range(self.read % 21, 21):
            self.read += 1
            if index < 20:
                with open("read.txt", "a") as file:
                    print(self.read, file=file)
                yield points[(index + self.read // 21) % 20]

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Turning(Sampler):
    """Its order follows from the epoch that Lightning gives it, and from its own count."""

    def __init__(self):
        self.epoch = self.passes = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 20

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(10 * self.epoch + self.passes).sample(range(20), 20))


PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def stateful_loader(*arguments, **named):
    loaders = importlib.import_module("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(*arguments, **named)


LOADERS = {
    None: lambda points: DataLoader(points, 4, shuffle=True),
    "long": lambda _: DataLoader(Points(520), 2),
    "small": lambda points: DataLoader(points, 2, shuffle=True),
    "workers": lambda points: DataLoader(points, 4, shuffle=True, **PERSISTENT),
    "two": lambda points: [DataLoader(each, 4, shuffle=True) for each in (points, Points(8))],
    "stateful": lambda points: stateful_loader(points, 4, shuffle=True),
    "stateful workers": lambda points: stateful_loader(points, 4, shuffle=True, **PERSISTENT),
    "sampler": lambda points: DataLoader(points, 4, sampler=Turning()),
    "stream": lambda _: DataLoader(Stream(), 4),
    "rotating": lambda _: DataLoader(Rotating(), 4),
    "self-seeding": lambda _: DataLoader(SelfSeeding(), 4),
    "rotating workers": lambda _: DataLoader(Rotating(), 5, **PERSISTENT),
    "sized rotating workers": lambda _: DataLoader(SizedRotating(), 5, **PERSISTENT),
    "cursor": lambda _: DataLoader(Cursor(), 4),
    "cursor workers": lambda _: DataLoader(Cursor(), 10, **PERSISTENT),
    "generator": lambda points: (batch for batch in DataLoader(points, 4)),
}


class Data(pl.LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.train, self.batches, self.loaders_made = kind, Points(20), 0, 0

    def train_dataloader(self):
        self.loaders_made += 1
        if self.kind == "growing":
            size = 8 + 4 * self.trainer.current_epoch + self.loaders_made + random.randrange(3)
            return DataLoader(Points(size), 4, shuffle=True, drop_last=True)
        return LOADERS[self.kind](self.train)

    def val_dataloader(self):
        if self.kind == "workers":
            rows = [(point, (point.sum() > 0).long()) for point in Points(8).points]
            return DataLoader(rows, 4, num_workers=1, persistent_workers=True)
        return DataLoader(Points(8), 4)

    def on_after_batch_transfer(self, batch, _index):
        self.batches += self.trainer.training
        return list(map(torch.cat, zip(*batch, strict=True))) if self._is_pair(batch) else batch

    def _is_pair(self, batch):
        return self.kind == "two" and self.trainer.training

    def state_dict(self):
        return {"batches": self.batches, "loaders_made": self.loaders_made}

    def load_state_dict(self, state):
        vars(self).update(state)


class Classifier(pl.LightningModule):
    diverges_at, cooling = None, 1

    def __init__(self, schedule, rate):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.ranking = torchmetrics.AUROC("multiclass", num_classes=2)  # Its states are lists.
        self.smoothed_loss, self.weight = torch.zeros(()), 1
        self.temperature, self.losses = 1.0, []  # No hook saves these.

    def forward(self, x):
        return self.head(self.backbone(x))

    def on_train_start(self):
        nn.init.normal_(self.head.bias)

    def on_train_epoch_start(self):
        self.weight = 1 + random.random()
        if "workers" not in str(self.trainer.datamodule.kind):
            self.trainer.datamodule.train.shift = self.current_epoch / 10
        self.head.weight.data.mul_(0.9)
        self.temperature *= self.cooling
        self.losses.clear()

    def training_step(self, batch):
        logits = self(batch[0]) / self.temperature
        loss = self.weight * nn.functional.cross_entropy(logits, batch[1])
        if self.global_step == self.diverges_at:
            loss = loss * torch.nan
        self.losses.append(loss.detach())
        self.accuracy(logits, batch[1])
        self.ranking.update(logits.detach(), batch[1])
        self.smoothed_loss = 0.9 * self.smoothed_loss + loss.detach()
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("ranking", self.ranking, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)
        self.log("undefined", float("nan"), sync_dist=True)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.hparams.rate)
        made = []
        if "step" in self.hparams.schedule:
            cosine = schedulers.CosineAnnealingLR(
                optimizer, self.trainer.estimated_stepping_batches
            )
            made.append({"scheduler": cosine, "interval": "step"})
        if "epoch" in self.hparams.schedule:
            made.append({"scheduler": schedulers.ExponentialLR(optimizer, 0.9)})
        if "plateau" in self.hparams.schedule:
            plateau = schedulers.ReduceLROnPlateau(optimizer, "max", 0.8, patience=0)
            made.append({"scheduler": plateau, "monitor": "loss_epoch"})
        return [optimizer], made

    def on_save_checkpoint(self, checkpoint):
        assert checkpoint["global_step"] == self.global_step
        checkpoint["state_dict"].pop("no such key", None)
        checkpoint["head"] = self.head.state_dict()
        checkpoint["smoothed_loss"] = self.smoothed_loss

    def on_load_checkpoint(self, checkpoint):
        self.smoothed_loss = checkpoint["smoothed_loss"]


class Gan(pl.LightningModule):
    """The generator accumulates over two batches, and leaves stale gradients in the critic."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
        self.critic = nn.Linear(4, 1)

    def training_step(self, batch, index):
        of_generator, of_critic = self.optimizers()
        fake = self.generator(torch.randn(4, 2))
        of_critic.zero_grad()
        scores = self.critic(torch.cat([fake.detach(), batch[0]]))
        self.manual_backward((scores[:4].mean() - scores[4:].mean()).exp())
        of_critic.step()
        self.manual_backward(loss := -self.critic(fake).mean())
        if index % 2:
            of_generator.step()
            of_generator.zero_grad()
        self.log("loss", loss, on_epoch=True, sync_dist=True)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def validation_step(self, batch):
        self.log("val", self.critic(batch[0]).mean(), sync_dist=True)

    def configure_optimizers(self):
        both = [torch.optim.Adam(m.parameters(), 0.05) for m in (self.generator, self.critic)]
        return both, [schedulers.ExponentialLR(both[0], 0.9)]


class History(pl.Callback):
    """Has as its state what the fit did. It takes a loaded state up only in on_train_start."""

    def __init__(self):
        self.events, self._loaded = [], []

    def on_train_start(self, trainer, model):
        self.events = list(self._loaded)

    def _note(self, what, trainer):
        metrics = {key: repr(value.item()) for key, value in trainer.callback_metrics.items()}
        rate = trainer.optimizers[0].param_groups[-1]["lr"]
        logged_at = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.events.append(
            (what, trainer.current_epoch, trainer.global_step, logged_at, rate, metrics)
        )

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        self._note(f"batch {index}", trainer)

    def on_validation_end(self, trainer, model):
        self._note("validation", trainer)

    def on_train_epoch_end(self, trainer, model):
        self._note("epoch", trainer)

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self._loaded = state["events"]


class Reaper(pl.Callback):
    """Dies at the `count`th call of a hook, and writes down each validation and epoch's end."""

    def __init__(self, folder, hook, count, how=signal.SIGKILL):
        self.log_file, self.hook, self.count = folder / "done.txt", hook, count
        self.signal = how

    def reach(self, hook, trainer):
        if trainer.sanity_checking or trainer.global_rank < trainer.world_size - 1:
            return
        self.count -= hook == self.hook
        if self.count == 0:
            self.count = -1
            os.kill(os.getpid(), self.signal)
        if hook in ("on_validation_end", "on_train_epoch_end"):
            with self.log_file.open("a") as file:
                print(hook, trainer.global_step, file=file)


HOOKS = [
    *("on_train_epoch_start", "on_train_batch_start", "on_after_backward", "on_train_batch_end"),
    *("on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"),
]
for _hook in HOOKS:
    setattr(Reaper, _hook, lambda self, trainer, *_, hook=_hook: self.reach(hook, trainer))


class LateReaper(pl.callbacks.Checkpoint):
    """Runs after ModelCheckpoint has written its files."""

    def __init__(self, reaper):
        self.reaper = reaper

    def on_train_epoch_end(self, trainer, model):
        self.reaper.reach("after saving", trainer)


def more_callbacks(name):
    callbacks = pl.callbacks
    return {
        None: lambda: [],
        "ema": lambda: [callbacks.EMAWeightAveraging(decay=0.8)],
        "swa": lambda: [callbacks.StochasticWeightAveraging(0.02, 2, annealing_epochs=2)],
        "stop": lambda: [callbacks.EarlyStopping("val", min_delta=9, patience=3)],
        "finetune": lambda: [
            callbacks.BackboneFinetuning(1),
            callbacks.GradientAccumulationScheduler({1: 2}),
        ],
    }[name]()


def digest(tensors):
    return hashlib.sha1(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


PLAIN = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
PLAIN |= {"enable_model_summary": False}


def quiet(folder):
    """Makes that the working directory, and keeps Lightning's advice out of the output."""
    warnings.simplefilter("ignore")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    os.chdir(folder)


def fit(folder, case, options=None, death=(None, 1), launch_id="", **given):
    """Trains under a job if there are `options`. Returns all that must not depend on kills."""
    quiet(folder)
    os.environ["GPUMEMD_LAUNCH"] = launch_id
    case = dict(case)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    pl.seed_everything(1 + int(os.environ.get("RANK", "0")), verbose=False)
    is_gan = case.pop("gan", False)
    model = Gan() if is_gan else Classifier(case.pop("schedule", ""), case.pop("rate", 0.05))
    model.diverges_at = case.pop("diverges_at", None)
    model.cooling = case.pop("cooling", 1)
    data, history, reaper = Data(case.pop("data", None)), History(), Reaper(folder, *death)
    saver = pl.callbacks.ModelCheckpoint(**case.pop("save", {"save_top_k": 0}))
    callbacks = [history, *more_callbacks(case.pop("callback", None)), reaper]
    if case.pop("scaler", False):
        scaler = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=2)
        case["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    if ranks > 1:
        case |= {
            "strategy": "ddp_find_unused_parameters_true" if is_gan else "ddp",
            "devices": ranks,
        }
    callbacks += [pl.callbacks.ModelCheckpoint(**each) for each in case.pop("also_save", ())]
    callbacks += saver, LateReaper(reaper)
    trainer = pl.Trainer(callbacks=callbacks, **PLAIN | {"max_epochs": 3} | case)
    job = None if options is None else gpumemd.lightning.attach(trainer, "job", **options)
    trainer.fit(model, data, **given)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    result = {
        "events": history.events,
        "weights": digest(model.state_dict().values()),
        "draws": (torch.rand(1).item(), random.random()),
        "loop": trainer.fit_loop.state_dict() | {"state_dict": None},
        "data": data.state_dict(),
        "smoothed loss": float(getattr(model, "smoothed_loss", 0)),
        "losses": digest(getattr(model, "losses", ())),
        "scale": scaler and scaler.state_dict(),
        "best": saver.best_model_path.removeprefix(str(folder)),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt")),
    }
    nn.init.zeros_(next(model.parameters()))  # This must not reach the job.
    reaper.reach("after fit", trainer)
    if job is not None:
        trainer.strategy.barrier()
        job.finish()
    return result


def warnings_of_fit(*arguments):
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("gpumemd").addHandler(handler)
    fit(*arguments)
    return [record.getMessage() for record in handler.buffer]


def in_a_notebook(folder):
    """Tunes, is interrupted, and fits again with the same objects. A plain fit comes first."""
    quiet(folder)

    class Tunable(Classifier):
        exports = 0

        def on_save_checkpoint(self, checkpoint):
            self.exports += 1
            time.sleep(0.01)

        def on_load_checkpoint(self, checkpoint):
            pass

        def on_after_backward(self):
            if self.global_step == self.fails_at:
                self.fails_at = None
                raise ZeroDivisionError

    found = []
    for attaches in (False, True):
        pl.seed_everything(1, verbose=False)
        model, data = Tunable("epoch", 0.05), Data(None)
        trainer = pl.Trainer(**PLAIN, max_epochs=3, enable_checkpointing=False)
        job = gpumemd.lightning.attach(trainer, "job", fresh=True) if attaches else None
        model.fails_at = None
        tuner = importlib.import_module(f"{pl.__name__}.tuner").Tuner(trainer)
        tuner.lr_find(model, datamodule=data, num_training=3, attr_name="rate", update_attr=False)
        model.exports = 0
        if attaches:
            assert job.run is None
            model.fails_at = 7
            with pytest.raises(ZeroDivisionError):
                trainer.fit(model, data)
        trainer.fit(model, data)
        found.append(digest(model.state_dict().values()))
    assert job.run.resumed
    assert model.exports < 10, "the slow hook was called for each of the 21 commits"
    with pytest.raises(gpumemd.Error, match="call finish"):
        trainer.fit(model, data)
    trainer.save_checkpoint("final.ckpt")
    assert "lineage" in torch.load("final.ckpt")["gpumemd"]
    job.finish()
    trainer.fit_loop.max_epochs += 1
    trainer.fit(model, data)
    return found, trainer.global_step


def refusals(folder):
    quiet(folder)

    class ByIterator(Gan):
        def training_step(self, dataloader_iter):
            pass

    def said(function, *arguments, **named):
        with pytest.raises(gpumemd.InvalidArgumentError) as caught:
            function(*arguments, **named)
        return str(caught.value)

    attach, trainer = gpumemd.lightning.attach, pl.Trainer(**PLAIN, limit_val_batches=0)
    messages = [said(attach, Gan(), "job"), said(attach, trainer, "job", snapshots="a")]
    for strategy in ("ddp_spawn", pl.strategies.ModelParallelStrategy()):
        messages.append(said(attach, pl.Trainer(**PLAIN, strategy=strategy), "job"))
    attach(trainer, "job")
    messages += said(attach, trainer, "job"), said(trainer.fit, ByIterator(), Data(None))
    for data, options in [("generator", {}), (None, {"go_back": True})]:
        messages.append(said(fit, folder, {"data": data}, options))
    return messages
