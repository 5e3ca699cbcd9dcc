"""Notices state that changes after a commit, where a successor would miss it."""

import pickle
from typing import Any

import torch

from gpumemd import _log
from gpumemd._resume import generators
from gpumemd._resume.extras import Extras
from gpumemd.errors import Error

_REMEDY = "commit last in the loop's body, and put what needs the new weights at its top"


class LateChanges:
    def __init__(self, extras: Extras, device: torch.device) -> None:
        self._extras = extras
        self._device = device
        self._marks: dict[str, Any] = {}
        self._generators: dict[str, Any] | None = None
        self._watch_generators = True
        # run.batches sees where the loop's body ends. In other loops it can only be guessed.
        self.guess = True

    def note_commit(self, generator_states: dict[str, Any]) -> None:
        self._marks = self._extras.marks()
        self._generators = generator_states

    def _changed_extra(self) -> str | None:
        now = self._extras.marks()
        return next((name for name, mark in self._marks.items() if now[name] != mark), None)

    def check_end_of_body(self) -> None:
        if name := self._changed_extra():
            raise Error(f"extra[{name!r}] was changed after run.commit(); {_REMEDY}")
        if self._watch_generators and not _same(self._generators, generators.capture(self._device)):
            self._watch_generators = False
            _log.warning(
                "random numbers were drawn after run.commit(), as any DataLoader does, so a "
                f"successor will not draw the same ones; {_REMEDY}"
            )

    def check_first_step(self) -> None:
        if self.guess and (name := self._changed_extra()) in self._extras.schedulers:
            self.guess = False
            _log.warning(
                f"extra[{name!r}] was stepped between a commit and the next optimizer.step(). "
                "If that is after run.commit() in the loop's body, a successor will miss it"
            )


def _same(a: object, b: object) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)
