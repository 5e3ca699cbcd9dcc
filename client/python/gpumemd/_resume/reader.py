"""One training loader, read as a trainer reads it, with the place that `run.batches` would keep.

A *pass* is one iteration over the loader. A trainer may start a pass some time before it takes the
first batch, often stops before the end, and calls the samplers' `set_epoch` itself.
"""

import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from gpumemd import _log
from gpumemd._resume import stored_state
from gpumemd._resume.batches import Batches
from gpumemd._resume.carry import Attributes
from gpumemd._resume.loader import Source
from gpumemd._resume.overrides import Override
from gpumemd._resume.position import Draws, Position
from gpumemd._resume.workers import Stamped
from gpumemd.errors import InvalidArgumentError


class _Nested(bytes):
    """A pickle that is unpickled with the commit's record, and so with a snapshot's checks."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self),)


def _with_pickles(position: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of a captured position, with `change` applied to each field's pickles."""
    changed = dict(position)
    for name in ("state", "carried"):
        changed[name] = None if position[name] is None else change(position[name])
    for name in ("worker_states", "streams"):
        changed[name] = {worker: change(each) for worker, each in position[name].items()}
    return changed


def _ignore(_epoch: object) -> None:
    pass


class Reader(Batches):
    """Stands in for the loader while a trainer iterates."""

    def __init__(self, loader: Any) -> None:
        if isinstance(loader, Iterator) and not inspect.isfunction(type(loader).__iter__):
            raise InvalidArgumentError(
                f"a successor cannot start this {type(loader).__name__} again; give the Trainer a "
                "DataLoader, or another object whose __iter__ starts the data"
            )
        super().__init__()
        self._loader = loader
        self._open()
        self._as_built = list(map(Attributes, self.source.rewound_parts()))
        self._before_first_pass = self.source.draws()  # They seed persistent workers.
        self._at_first_batch: Draws | None = None
        self._lacks_states = False  # Those of persistent workers, at the end of the last pass.
        self._has_sought = False

    def _open(self) -> None:
        self.source = self.select(self._loader, None)
        vars(self.source).update(set_epoch=_ignore, set_dataset_epoch=_ignore)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "Reader":
        if self._has_sought:
            self._has_sought = False
        else:
            self._end_pass()
            self._start_pass()
        return self

    def __next__(self) -> Any:
        if self._iterator is not None and not self.consumed:
            self._at_first_batch = self.source.draws()
        if self._iterator is None or (stamped := self.next(self.source)) is None:
            raise StopIteration
        return stamped.batch

    def _start_pass(self) -> None:
        source = self.source

        def start() -> Iterator[Stamped]:
            if not self.consumed:
                self._at_first_batch = None
            return self._start(source)

        wrappers = self._wrappers
        self._iterator = wrappers.deliver(source, self._position, start) if wrappers else start()

    def _end_pass(self) -> None:
        if self._iterator is not None:
            if self.source.persistent and self.source.workers:
                self._collect_read_ahead(self.source, self._iterator)
            self._end_epoch(self.source)

    @staticmethod
    def _collect_read_ahead(source: Any, batches: Iterator[Stamped]) -> None:
        """Persistent workers go on from where they are after the batches that no one takes."""
        loader = source._twin if hasattr(source, "_twin") else source._inner
        if loader._iterator is not None:
            loader._iterator._sampler_iter = iter(())  # So it asks them for no more.
            source._round.update((each.worker, each.states) for each in batches if each.states)

    def _end_epoch(self, source: Source) -> None:
        if source.persistent and (source.depends_on_workers or not source.workers):
            self._lacks_states = len(source._round) < max(source.workers, 1)
        super()._end_epoch(source)
        self._position.workers_epoch = None  # The dataset was told no epoch.

    def end_epoch(self) -> None:
        """The trainer will take no more batches of this pass, so a successor need not read it.

        A loader with a state of its own keeps its place, as that is its way to the next pass.
        """
        position = self._position
        if not position.consumed or not (position.state or position.streams):
            self._end_pass()

    def note_set_up(self) -> None:
        """The trainer has started the first pass, and no hook has run since the loader was made."""
        for attributes in self._as_built:
            attributes.end_epoch()

    def save(self) -> tuple[Any, ...]:
        position = _with_pickles(self.capture(), _Nested)
        return position, self._before_first_pass, self._at_first_batch, self._lacks_states

    def difference(self, saved: tuple[Any, ...]) -> str | None:
        """What makes the saved place mean other samples in this loader, if anything does."""
        position, source = saved[0], self.source
        then, now = dict(position["loader"]), source.describe()
        if source.depends_on_workers or position["streams"]:
            then["number of workers"] = position["workers"]
            now["number of workers"] = source.workers
        key = next((key for key in now if then[key] != now[key]), None)
        return key and f"{key} was {then[key]} and is now {now[key]}"

    def go_to(self, saved: tuple[Any, ...]) -> None:
        """Takes what `save` gave, from a commit's record. The next `iter` goes on there."""
        position, self._before_first_pass, self._at_first_batch, self._lacks_states = saved
        self.stop_workers()
        for each in self._as_built:  # Undoes the pass that this process has started.
            each.undo()
        self.restore(_with_pickles(position, stored_state.dumps_data))
        self._open()
        # Now, since the hooks that precede the next pass may change the loader's parts again.
        self._is_inherited = False
        with self.source.drawing_from(self._before_first_pass):
            self._carry.restore(self._position.carried)
            self.source.take_over(self._position, lambda _: False)
        if self._lacks_states and self.source.persistent:
            _log.warning(
                "the loader's persistent workers cannot go on from where the last epoch left them, "
                "so a stream that shuffles may repeat samples; set persistent_workers=False"
            )
        if self.consumed:
            self._start_pass()
        self._has_sought = True

    def _catch_up(self, source: Source) -> Iterator[Stamped]:
        def start_at(start: Callable[[Position], Any], position: Position) -> Any:
            started = start(position)
            if self._at_first_batch is not None:
                source.rewind(self._at_first_batch)
            return started

        override = Override(source, "start_at", start_at)
        try:
            return super()._catch_up(source)
        finally:
            override.remove()
