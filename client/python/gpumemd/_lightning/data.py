"""A fit's place in its data: in each training loader, and in Lightning's own iterators over them.

Where the data has no length, Lightning reads one batch ahead. A commit then has the place before
that batch, with the generators' states that it was made from.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from gpumemd._lightning.counters import at_epoch
from gpumemd._lightning.package import module_of
from gpumemd._resume import generators
from gpumemd._resume.loader import Source
from gpumemd._resume.overrides import Override
from gpumemd._resume.reader import Reader

_CPU = torch.device("cpu")


def _followed(base: Any) -> Any:
    """A subclass of Lightning's CombinedLoader, whose loaders stay the user's own.

    It iterates over its `readers` in their place, and calls its `before_fetch` for each batch.
    """

    def start(combined: Any) -> Any:
        loaders, combined._flattened = combined._flattened, combined.readers
        try:
            return base.__iter__(combined)
        finally:
            combined._flattened = loaders

    def fetch(combined: Any) -> Any:
        combined.before_fetch()
        return base.__next__(combined)

    return type(base.__name__, (base,), {"__iter__": start, "__next__": fetch})


class Data:
    """Follows each training loader that the Trainer sets up, until `release`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._combined: Any = None
        # The epoch, the generators and the data module's state, when the loaders were last made.
        self._made: dict[str, Any] | None = None
        # For data without a length, the place before the batch that has been read ahead.
        self._before_fetch: dict[str, Any] | None = None
        self._validation: list[Source] = []
        self._overrides = [
            Override(self._loop, "setup_data", self._set_up),
            # Lightning calls this between making the loaders and starting them.
            Override(self._loop, "_load_combined_loader_states", self._follow),
        ]

    def release(self) -> None:
        self.stop_workers()
        for override in self._overrides:
            override.remove()

    def stop_workers(self) -> None:
        if self._combined is not None:
            self._combined.__class__ = self._stock_class
            del self._combined.readers, self._combined.before_fetch
        self._combined = self._before_fetch = None
        self._validation = []

    @property
    def _readers(self) -> list[Reader]:
        return [] if self._combined is None else list(self._combined.readers)

    def _set_up(self, set_up: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._loop._should_reload_train_dl and trainer.current_epoch:
            module = trainer.datamodule
            self._made = {
                "epoch": trainer.current_epoch,
                "generators": generators.capture(_CPU),
                "data module": None if module is None else copy.deepcopy(module.state_dict()),
            }
        before = self._readers
        set_up()
        for reader in self._readers if self._readers != before else ():
            reader.note_set_up()

    def _follow(self, load_states: Callable[[], None]) -> None:
        load_states()
        self.stop_workers()
        combined = self._loop._combined_loader
        self._stock_class: Any = type(combined)
        combined.readers = list(map(Reader, combined.flattened))
        combined.before_fetch = self._note_fetch
        combined.__class__ = _followed(self._stock_class)
        self._combined = combined

    def _note_fetch(self) -> None:
        if self._loop._data_fetcher.length is None:
            self._before_fetch = self._place(generators.capture(_CPU))

    def _place(self, drawn: dict[str, Any] | None) -> dict[str, Any]:
        modes = self._combined._iterator
        return {
            "readers": tuple(reader.save() for reader in self._readers),
            "combined": (modes._idx, list(getattr(modes, "_consumed", ())), drawn),
        }

    def _validation_sources(self) -> list[Source]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        loaders = [] if combined is None else combined.flattened
        if list(map(id, loaders)) != [id(source.loader) for source in self._validation]:
            self._validation = list(map(Source, loaders))
        return self._validation

    def end_epoch(self) -> None:
        self._before_fetch = None
        for reader in self._readers:
            reader.end_epoch()

    def capture(self) -> dict[str, Any]:
        fetcher, validation = self._loop._data_fetcher, self._loop.epoch_loop.val_loop
        sources = self._validation_sources()
        before_fetch = None if fetcher.done else self._before_fetch
        return {
            **(before_fetch or self._place(None)),
            "fetcher": (fetcher.fetched, fetcher.done),
            "made": self._made,
            "made at": (
                self._loop._last_train_dl_reload_epoch,
                validation._last_val_dl_reload_epoch,
            ),
            "validation": [(s.capture_generators(), _has_workers(s.loader)) for s in sources],
        }

    def make_loaders(self, state: dict[str, Any]) -> None:
        """Under reload_dataloaders_every_n_epochs, asks again for the loaders that the job had."""
        trainer, loop, validation = self._trainer, self._loop, self._loop.epoch_loop.val_loop
        if (made := state["made"]) is not None:
            if made["data module"]:
                trainer.datamodule.load_state_dict(copy.deepcopy(made["data module"]))
            generators.restore(made["generators"], _CPU)
            loop._combined_loader = None
            with at_epoch(trainer, made["epoch"]):
                loop.setup_data()
        self._made = made
        loop._last_train_dl_reload_epoch, epoch = state["made at"]
        if state["validation"] and (epoch > 0 or validation._combined_loader is None):
            if trainer.reload_dataloaders_every_n_epochs:
                validation._combined_loader = None
            trainer.validating = True
            with at_epoch(trainer, max(epoch, 0)):
                validation.setup_data()
            trainer.training = True
        validation._last_val_dl_reload_epoch = epoch

    def difference(self, state: dict[str, Any]) -> str | None:
        """How the training data is no longer what the stored place is in, if it is not."""
        readers, stored = self._readers, state["readers"]
        if len(readers) != len(stored):
            return f"number was {len(stored)} and is now {len(readers)}"
        return next(filter(None, map(Reader.difference, readers, stored)), None)

    def set_epoch(self, epoch: int) -> None:
        set_epoch = module_of(self._trainer, "loops.fit_loop")._set_sampler_epoch
        for loader in self._combined.flattened:
            set_epoch(loader, epoch)

    def seek(self, state: dict[str, Any]) -> None:
        """Goes to the stored place. It leaves the global generators in any state."""
        for source, (_, had_workers) in self._with_validation(state):
            if had_workers and not _has_workers(source.loader):
                iter(source.loader)  # Starting them draws a seed, and using them again does not.
        for reader, stored in zip(self._readers, state["readers"], strict=True):
            reader.go_to(stored)
        index, exhausted, drawn = state["combined"]
        fetcher = self._loop._data_fetcher
        modes = iter(self._combined)._iterator
        modes._idx, modes._consumed = index, exhausted
        fetcher.iterator = self._combined
        fetcher.reset()
        self._before_fetch = None
        if drawn is not None:
            generators.restore(drawn, _CPU)
            fetcher.batches.append(next(self._combined))
        fetcher.fetched, fetcher.done = state["fetcher"]
        for source, (states, _) in self._with_validation(state):
            if len(states) == len(source.capture_generators()):
                source.restore_generators(states)

    def _with_validation(self, state: dict[str, Any]) -> Iterator[tuple[Source, Any]]:
        return zip(self._validation_sources(), state["validation"], strict=False)


def _has_workers(loader: object) -> bool:
    """Whether it has persistent workers that have been started."""
    return isinstance(loader, DataLoader) and loader._iterator is not None
