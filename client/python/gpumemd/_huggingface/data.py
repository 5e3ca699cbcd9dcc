"""A Trainer's place in its loader, with the random numbers that a dataset or a collator draws.

The Trainer's own way back, for a checkpoint, skips batches and so gets only their order right.
"""

from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from gpumemd._resume.reader import Reader
from gpumemd.errors import InvalidArgumentError


class Data:
    """Stands in for the loader during each epoch that `follow` has accepted."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loader: Any = None
        self._reader: Reader | None = None
        # A commit's place, until the reader has gone there.
        self._saved: tuple[Any, ...] | None = None
        # The evaluation sets for which the job had started persistent workers.
        self._evaluated: tuple[str, ...] = ()
        # The count of batches means other samples once either of these changes.
        self._layout = trainer.args.world_size, trainer.args.gradient_accumulation_steps

    def save(self) -> tuple[Any, ...]:
        place = self._saved or (None if self._reader is None else self._reader.save())
        return self._layout, place, tuple(getattr(self._trainer, "_eval_dataloaders", ()))

    def load(self, state: tuple[Any, ...] | None) -> None:
        layout, place, self._evaluated = state or (None, None, ())
        self._saved = place if layout == self._layout else None

    def prepare_evaluation(self, loader: Any) -> None:
        """For a successor, which evaluates before it goes on with the training loader."""
        self._start_evaluation_workers()
        if self.follow(loader, skips=True):
            assert self._reader is not None and self._saved is not None
            # Both loaders have the Trainer's collator.
            self._reader.source.restore_generators(self._saved[0]["generators"])

    def _start_evaluation_workers(self) -> None:
        """Those that the job had, and no others: starting them draws a seed, and reuse does not."""
        trainer = self._trainer
        trainer._eval_dataloaders = {}
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for name in self._evaluated if trainer.args.dataloader_persistent_workers else ():
            if name in names or (name == "eval" and not names and trainer.eval_dataset is not None):
                loader = trainer.get_eval_dataloader(name if names else None)
                iter(getattr(loader, "base_dataloader", loader))

    def follow(self, loader: Any, skips: bool) -> bool:
        """Returns False if the Trainer must get to its place in this epoch by itself."""
        if self._reader is None:
            try:
                self._loader, self._reader = loader, Reader(loader)
            except InvalidArgumentError:  # It has no order that could be repeated.
                return False
        has_own_way = (
            type(self._trainer).get_resumed_dataloader is not Trainer.get_resumed_dataloader
        )
        if not skips:
            self._saved = None
        elif self._saved is None or has_own_way or self._reader.difference(self._saved):
            self.release()
        return self._reader is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        assert self._reader is not None
        if self._saved is not None:
            drawn = {"generators": self._reader.source.capture_generators()}
            self._reader.go_to((self._saved[0] | drawn, *self._saved[1:]))
            self._saved = None
        return iter(self._reader)

    def end_epoch(self) -> None:
        """The Trainer counts batches, and so never lets the loader say that it has no more."""
        assert self._reader is not None
        if self._reader.consumed == self._reader.source.describe()["length"]:
            next(self._reader, None)
        self._reader.end_epoch()

    def release(self) -> None:
        """Ends the loader's workers."""
        self._loader = self._reader = self._saved = None
