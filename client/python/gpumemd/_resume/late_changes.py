"""Notices state that changes after a commit, where a successor would miss it."""

import operator
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from gpumemd import _log, _shards
from gpumemd._resume import generators, held_tensors, trees
from gpumemd._resume.extras import Extras
from gpumemd.errors import Error

_REMEDY = "commit last in the loop's body"
_MOST_SUSPECTS = 8
_version_of = operator.attrgetter("_version")


class LateChanges:
    def __init__(self, extras: Extras, device: torch.device) -> None:
        self._extras = extras
        self._device = device
        self._epochs: dict[str, Any] = {}
        self._parameters: dict[str, torch.Tensor] = {}
        self._versions: list[int] = []
        self._generators: dict[str, Any] | None = None
        self._watch_generators = True
        # Whether an optimizer has stepped since the last commit.
        self.stepped = False
        # run.batches sees where the loop's body ends. In other loops it can only be guessed.
        self.guess = True
        # How many commits in a row a scheduler has stepped after, or None if the loop steps its
        # schedulers before its optimizers.
        self._late_steps: int | None = 0
        self._has_committed, self._warns_of_gaps = False, True
        # Some of the weights that were written after a commit, and their sums at the last one.
        self._suspects: list[str] = []
        self._sums: list[torch.Tensor] = []

    def watch(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Takes them by their names in the table."""
        self._parameters = {name: p for name, p in parameters.items() if not p.is_inference()}
        self._versions = list(map(_version_of, self._parameters.values()))

    def note_commit(self, generator_states: dict[str, Any], in_body: bool) -> None:
        """`in_body` says whether `check_end_of_body` will follow."""
        self._epochs = self._scheduler_epochs()
        if in_body:
            self._versions = list(map(_version_of, self._parameters.values()))
            self._sums = self._sums_of_suspects()
        self._generators = generator_states
        self._has_committed |= self.stepped
        self.stepped = False

    def _scheduler_epochs(self) -> dict[str, Any]:
        schedulers = self._extras.schedulers.items()
        return {name: getattr(each, "last_epoch", None) for name, each in schedulers}

    def _stepped_scheduler(self) -> str | None:
        now = self._scheduler_epochs()
        return next((name for name, epoch in self._epochs.items() if now[name] != epoch), None)

    def _written_parameters(self) -> list[str]:
        now = list(map(_version_of, self._parameters.values()))
        if now == self._versions:
            return []
        return [n for n, a, b in zip(self._parameters, now, self._versions, strict=True) if a != b]

    def _sums_of_suspects(self) -> list[torch.Tensor]:
        tensors = (self._parameters.get(name) for name in self._suspects)
        return [_checksum(each) for each in tensors if each is not None]

    def _check_written(self, written: list[str]) -> None:
        """A write may have been undone, as after an evaluation with averaged weights.

        Only values from before the write can tell, so the first one makes its weights suspects.
        """
        if not self._suspects:
            self._suspects = written[:: len(written) // _MOST_SUSPECTS + 1]
            _log.warning(
                f"{written[0]!r} was written after run.commit(). Unless that has been undone, a "
                f"successor will miss it; {_REMEDY}"
            )
            return
        for name, was, now in zip(
            self._suspects, self._sums, self._sums_of_suspects(), strict=False
        ):
            if not torch.equal(was, now):
                raise Error(
                    f"{name!r} was changed after run.commit() again, and a successor would miss "
                    f"that; {_REMEDY}"
                )

    def check_end_of_body(self) -> None:
        if self.stepped:
            raise Error(f"an optimizer stepped after run.commit(); {_REMEDY}")
        written = self._written_parameters()
        in_extra = (name.split("/")[2] for name in written if name.startswith("weights/extra/"))
        if name := self._stepped_scheduler() or next(in_extra, None):
            raise Error(f"extra[{name!r}] was changed after run.commit(); {_REMEDY}")
        if written:
            self._check_written(written)
        if self._watch_generators and not _same(self._generators, generators.capture(self._device)):
            self._watch_generators = False
            _log.warning(
                "random numbers were drawn after run.commit(), as any DataLoader does, so a "
                f"successor will not draw the same ones; {_REMEDY}"
            )

    def check_way_back(self, epoch: int) -> None:
        """For a successor that is about to go on in the middle of an epoch."""
        if name := self._stepped_scheduler():
            raise Error(
                f"extra[{name!r}] was stepped between gpumemd.resume and run.batches, as it was "
                f"before the job reached the middle of epoch {epoch}, so that step would count "
                "twice; step it at the end of the epoch's body, after the loop over the batches"
            )

    def note_step(self) -> None:
        if self.guess and not self.stepped:
            self._check_gap(self._stepped_scheduler())
        self.stepped = True

    def _check_gap(self, name: str | None) -> None:
        """`name` is that of a scheduler which has stepped since the commit, or since `resume`."""
        if self._late_steps is None or (name and not self._has_committed):
            self._late_steps = None
            return
        self._late_steps = self._late_steps + 1 if name else 0
        if self._late_steps > 1:
            raise Error(
                f"extra[{name!r}] is stepped after each run.commit(), so a successor would miss "
                f"one of its steps; {_REMEDY}"
            )
        if name and self._warns_of_gaps:
            self._warns_of_gaps = False
            _log.warning(
                f"extra[{name!r}] was stepped between a commit and the next optimizer.step(). "
                "If that is after run.commit() in the loop's body, a successor will miss it"
            )


def _checksum(parameter: torch.Tensor) -> torch.Tensor:
    """The sum of its words. It does not wait for the GPU."""
    local = _shards.local(parameter.detach())
    if trees.is_wrapper(local):
        return torch.zeros(())
    return held_tensors.checksum(local)


def _same(a: object, b: object) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)
