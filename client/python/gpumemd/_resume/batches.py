"""A job's position in its data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gpumemd import _log
from gpumemd._resume import generators
from gpumemd._resume.loader import Source, Stamped, open_source
from gpumemd.errors import Error, InvalidArgumentError

_CPU = torch.device("cpu")
_PROGRESS_EVERY = 1000


@dataclass
class _Position:
    epoch: int = 0
    consumed: int = 0
    # The `steps` of the call that this position belongs to, and its loader's description.
    steps: int | None = None
    loader: dict[str, Any] | None = None
    # The global generators and the loader's own, as the epoch began.
    start: tuple[dict[str, Any], list[Any]] | None = None
    # A checksum of the epoch's first indices, where they can be seen.
    order: int | None = None
    # The loader's own generators at the commit.
    generators: list[Any] = field(default_factory=list)
    # Each worker's generators after the last whole round of batches.
    worker_states: dict[int, bytes] = field(default_factory=dict)
    workers: int = 0
    # Whether persistent workers have lived through an earlier epoch.
    warm: bool = False


class Batches:
    def __init__(self) -> None:
        self._position = _Position()
        self._source: Source | None = None
        self._iterator: Iterator[Stamped] | None = None
        self._round: dict[int, bytes] = {}
        self._workers_lost = False
        self._sought: dict[str, Any] | None = None
        # Whether a loop was left with a batch in hand.
        self.abandoned = False

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def capture(self) -> dict[str, Any]:
        if self._source is not None:
            self._position.generators = self._source.capture_generators()
        return vars(self._position)

    def restore(self, state: dict[str, Any]) -> None:
        self._position = _Position(**state)

    def place(self) -> dict[str, Any]:
        """The position without the generators' states, in plain values."""
        names = ("epoch", "consumed", "loader", "order")
        return self._sought or {name: getattr(self._position, name) for name in names}

    def seek(self, place: dict[str, Any]) -> None:
        """The next loader goes on there if it is like that one, and else starts an epoch."""
        self.stop_workers()
        self._position, self._sought = _Position(place["epoch"]), dict(place)

    def stop_workers(self) -> None:
        self._source = self._iterator = None

    def awaits(self, steps: int | None) -> bool:
        """Whether the position was restored and belongs to the call with these `steps`."""
        position = self._position
        return self._source is None and position.loader is not None and position.steps == steps

    def select(self, loader: Iterable[Any], steps: int | None) -> Source:
        """The same loader goes on where it was; another starts an epoch of its own."""
        if self._source is None or self._source.loader is not loader:
            source = open_source(loader)
            sought, self._sought = self._sought, None
            if sought is not None:
                self._position = _Position(**sought)
                if sought["loader"] != source.describe():
                    self._position = _Position(self.epoch + (sought["consumed"] > 0))
            elif self._source is None and self._position.loader is not None:
                self._take_over(source)
            else:
                self._position = _Position(self.epoch + (self._position.consumed > 0))
            self._position.loader = source.describe()
            self._position.workers = source.workers
            self._source, self._iterator, self._round = source, None, {}
        self._position.steps = steps
        return self._source

    def _take_over(self, source: Source) -> None:
        position = self._position
        assert position.loader is not None
        if position.consumed == 0 and position.loader != source.describe():
            self._position = _Position(position.epoch)
            return
        for key, now in source.describe().items():
            if position.loader[key] != now:
                raise Error(
                    f"the loader's {key} was {position.loader[key]} and is now {now}, so batch "
                    f"{position.consumed} is no longer the same; undo the change, or pass "
                    "fresh=True to start over"
                )
        if position.workers != source.workers:
            position.worker_states = {}
            _log.warning(
                f"the loader had {position.workers} workers and now has {source.workers}: its "
                "batches keep their samples, but random numbers drawn in workers will differ"
            )
        source.restore_generators(position.generators)
        self._workers_lost = position.warm and source.persistent

    def next(self, source: Source) -> Stamped | None:
        """None at the end of an epoch."""
        if source is not self._source:
            raise Error(
                "run.batches() was called with another loader while this one was in use; "
                "combine the two into one iterable"
            )
        if self._iterator is None:
            self._iterator = self._start(source)
        position = self._position
        stamped = next(self._iterator, None)
        if stamped is None:
            if position.consumed == 0:
                raise InvalidArgumentError(
                    f"the loader gave no batch in epoch {position.epoch}; check that it is not "
                    "empty, and that it can be iterated more than once"
                )
            self._end_epoch(source)
            return None
        position.consumed += 1
        position.order = source.order()
        self._note(stamped)
        if source.workers and position.consumed % source.workers == 0:
            position.worker_states.update(self._round)
        return stamped

    def _note(self, stamped: Stamped) -> None:
        if stamped.worker is not None:
            self._round[stamped.worker] = stamped.states

    def _end_epoch(self, source: Source) -> None:
        position = self._position
        position.epoch += 1
        position.consumed = 0
        position.start = None
        position.warm = source.persistent
        position.worker_states = position.worker_states | self._round if position.warm else {}
        self._iterator, self._round = None, {}

    def _start(self, source: Source) -> Iterator[Stamped]:
        position = self._position
        source.set_epoch(position.epoch)
        now = generators.capture(_CPU), source.capture_generators()

        def rewind(states: tuple[dict[str, Any], list[Any]]) -> None:
            generators.restore(states[0], _CPU)
            source.restore_generators(states[1])

        if self._workers_lost:
            # Starting workers draws a seed, which an epoch with live ones does not.
            source.start_workers(position.worker_states)
            self._workers_lost = False
            rewind(now)
        if position.consumed == 0 or position.start is None:
            position.start = now
        if position.consumed == 0:
            return source.start(0, position.worker_states)
        rewind(position.start)
        try:
            return self._catch_up(source)
        finally:
            rewind(now)

    def _catch_up(self, source: Source) -> Iterator[Stamped]:
        position = self._position
        skip = source.skippable(position.consumed)
        iterator = source.start(skip, position.worker_states)
        for made in range(skip, position.consumed):
            if (made - skip + 1) % _PROGRESS_EVERY == 0:
                _log.info(f"reading past batch {made + 1} of {position.consumed}")
            stamped = next(iterator, None)
            if stamped is None:
                raise Error(
                    f"the loader ended after {made} batches, and the job had taken "
                    f"{position.consumed}; restore the data, or pass fresh=True to start over"
                )
            self._note(stamped)
        if source.order() != position.order:
            _log.warning(
                "the sampler has another order than before, so this epoch may repeat or miss "
                "samples; have it shuffle from its epoch or a generator, and keep no other state"
            )
        return iterator
