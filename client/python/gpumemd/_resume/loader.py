"""Starts an epoch of a loader part of the way in, with the batches that it would have given."""

import contextlib
import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from gpumemd._resume import collators, generators, parts
from gpumemd._resume.position import Draws, Position
from gpumemd._resume.workers import Stamp, Stamped, StartWorker
from gpumemd.errors import InvalidArgumentError

_CPU = torch.device("cpu")
_Item = TypeVar("_Item")


def again_if_empty(first: Iterator[_Item], again: Callable[[], Iterable[_Item]]) -> Iterator[_Item]:
    """An object that has loaded the state of an epoch's end may first finish that epoch."""
    for item in first:
        yield item
        yield from first
        return
    yield from again()


def twin_of(loader: DataLoader[Any], **changes: Any) -> Any:
    """A DataLoader refuses assignment to its samplers, and the user's stays as it is."""
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None)
    return twin


class _Indices:
    """A sampler that can leave out its first entries, or all of them."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.window: tuple[int, int | None] = (0, None)
        self.order: int | None = None

    def __iter__(self) -> Iterator[Any]:
        indices = again_if_empty(iter(self._sampler), lambda: self._sampler)
        return itertools.islice(self._noting_order(indices), *self.window)

    def _noting_order(self, indices: Iterator[Any]) -> Iterator[Any]:
        for first in indices:
            self.order = zlib.crc32(repr(first).encode())
            yield first
            yield from indices

    def __len__(self) -> int:
        return len(self._sampler)


def _generators_in(items: Iterable[object]) -> dict[int, Any]:
    values = (value for item in items for value in getattr(item, "__dict__", {}).values())
    return {id(value): value for value in values if generators.is_generator(value)}


class Source:
    """Any iterable. It gets to a position by making all the batches before it.

    A subclass reads the loader that lies inside `loader`'s wrappers, if it has any.
    """

    # Worker processes whose generators are recorded with each batch.
    workers = 0
    # Whether it may have made the next batch already, in this process, when it gives one.
    may_read_ahead = True

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.parts = parts.walk(loader)
        # Whether another number of workers would put other samples in its batches.
        self.depends_on_workers = any(isinstance(p.item, IterableDataset) for p in self.parts)
        loaders = [item for item, _ in self.parts if isinstance(item, DataLoader)]
        self._persistent_loaders = [each for each in loaders if each.persistent_workers]
        self.persistent = bool(self._persistent_loaders)
        # Progress bars keep what they wrap as `iterable`.
        inner = getattr(loader, "iterable", loader)
        batch_sampler = getattr(inner, "batch_sampler", None)
        samplers = [getattr(inner, "sampler", None), batch_sampler]
        samplers.append(getattr(batch_sampler, "sampler", None))
        self._samplers: list[Any] = [
            part for part in (inner, *samplers) if hasattr(part, "set_epoch")
        ]
        # The dataset, and whatever else release 0.1.0 did not tell the epoch.
        self._datasets = [
            item
            for item, in_dataset in reversed(self.parts)
            if not in_dataset and hasattr(item, "set_epoch")
            if all(item is not sampler for sampler in self._samplers)
        ]
        # Format 1 has the states of these alone, so they come first.
        nearest = _generators_in([inner, *samplers, getattr(inner, "dataset", None)])
        self._nearest_generators = len(nearest)
        collating = {
            id(generator): generator
            for each in loaders
            if not each.num_workers
            for _, generator in collators.generators_of(each.collate_fn)
        }
        others = _generators_in(p.item for p in self.parts) | collating
        self._generators = list((nearest | others).values())
        # The workers' states that are newer than those in the position.
        self._round: dict[int, bytes] = {}

    def _length(self) -> int | None:
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except TypeError:
            return None

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a position to mean the same."""
        return {
            "length": self._length(),
            "batch_size": getattr(self.loader, "batch_size", None),
            "sampler": type(getattr(self.loader, "sampler", None)).__name__,
            "number of generators": self._nearest_generators,
        }

    def capture_generators(self) -> list[Any]:
        return list(map(generators.get_state, self._generators))

    def restore_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generators.set_state(generator, state)

    def draws(self) -> Draws:
        return generators.capture(_CPU), self.capture_generators()

    def rewind(self, draws: Draws) -> None:
        generators.restore(draws[0], _CPU)
        self.restore_generators(draws[1])

    @contextlib.contextmanager
    def drawing_from(self, draws: Draws | None = None) -> Iterator[None]:
        """The block starts from these states of the generators, and leaves no trace in them."""
        now = self.draws()
        if draws is not None:
            self.rewind(draws)
        try:
            yield
        finally:
            self.rewind(now)

    def order(self) -> int | None:
        """A checksum of the epoch's first indices, where they can be seen."""
        return None

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._samplers:
            sampler.set_epoch(epoch)

    def set_dataset_epoch(self, epoch: int | None) -> None:
        for dataset in self._datasets if epoch is not None else ():
            dataset.set_epoch(epoch)

    def rewound_parts(self) -> list[Any]:
        """Those that `start` expects to find as they were when the epoch began."""
        iterables = (item for item, _ in self.parts if hasattr(type(item), "__iter__"))
        return [item for item in iterables if not parts.is_bar(item)]

    def skippable(self, consumed: int) -> int:
        """How many of the consumed batches need not be made again."""
        return 0

    def has_live_workers(self) -> bool:
        """Whether the next epoch will use persistent workers that are running now."""
        return any(each._iterator is not None for each in self._persistent_loaders)

    def start_workers(self, states: dict[int, bytes]) -> None:
        """Brings persistent workers to where an earlier epoch left them, as far as it can.

        Starting them draws a seed, which an epoch with live ones does not.
        """
        for each in self._persistent_loaders:
            iter(each)

    def start(self, skip: int, states: dict[int, bytes]) -> Iterator[Stamped]:
        return map(Stamped, self.loader)

    def take_over(self, position: Position, is_in_extra: Callable[[object], bool]) -> None:
        """A successor calls it once, before its first `start_at`. It may draw random numbers."""
        if position.warm and self.persistent:
            # Workers keep the dataset that they were started with.
            if position.workers_epoch is not None:
                self.set_epoch(position.workers_epoch)
                self.set_dataset_epoch(position.workers_epoch)
            self.start_workers(position.worker_states)

    def start_at(self, position: Position) -> tuple[int, Iterator[Stamped]]:
        """Returns how many of the epoch's batches it has left out, and the others."""
        skip = self.skippable(position.consumed)
        return skip, self.start(skip, position.worker_states)

    def note(self, position: Position, stamped: Stamped, count: int) -> None:
        """The epoch's first `count` batches have been consumed, and this was the last."""
        if stamped.worker is not None:
            self._round[stamped.worker] = stamped.states
            if self._can_start_after(count):
                position.worker_states.update(self._round)

    def _can_start_after(self, count: int) -> bool:
        """Whether a successor's workers can go on from there, with no batch made again."""
        return False

    def end_epoch(self, position: Position) -> None:
        position.worker_states = position.worker_states | self._round if self.persistent else {}
        self._round = {}

    def capture(self, position: Position) -> None:
        """Brings the position up to date for a commit."""


class IndexedSource(Source):
    """A stock DataLoader over a map-style dataset. It skips indices without loading them."""

    may_read_ahead = False

    def __init__(self, loader: Iterable[Any], inner: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.workers = inner.num_workers
        self.persistent = inner.persistent_workers
        self.depends_on_workers = False
        self._init_worker, self._collate = inner.worker_init_fn, inner.collate_fn
        sampler = "sampler" if inner.batch_sampler is None else "batch_sampler"
        self._indices = _Indices(getattr(inner, sampler))
        self._twin = twin_of(inner, **{sampler: self._indices})
        if self.workers:
            self._twin.collate_fn = Stamp(inner.collate_fn)

    def order(self) -> int | None:
        return self._indices.order

    def rewound_parts(self) -> list[Any]:
        return [item for item in super().rewound_parts() if item is not self._twin.dataset]

    def skippable(self, consumed: int) -> int:
        if self.workers:
            # Whole rounds, so that every batch is still made by the same worker.
            return consumed - consumed % self.workers
        # Making one batch has the sampler shuffle now, under the epoch's generators.
        return max(consumed - 1, 0)

    def _can_start_after(self, count: int) -> bool:
        return count % self.workers == 0

    def has_live_workers(self) -> bool:
        return self._twin._iterator is not None

    def start_workers(self, states: dict[int, bytes]) -> None:
        self._iterate((0, 0), states)

    def start(self, skip: int, states: dict[int, bytes]) -> Iterator[Stamped]:
        batches = self._iterate((skip, None), states)
        return batches if self.workers else map(Stamped, batches)

    def _iterate(self, window: tuple[int, int | None], states: dict[int, bytes]) -> Iterator[Any]:
        self._indices.window = window
        self._twin.worker_init_fn = StartWorker(self._init_worker, self._collate, states)
        return cast(Iterator[Any], iter(self._twin))


def require_order(loader: object) -> None:
    has_workers = isinstance(loader, DataLoader) and loader.num_workers
    if has_workers and not getattr(loader, "in_order", True):
        raise InvalidArgumentError(
            "a DataLoader with in_order=False has no position to resume at; set in_order=True"
        )


def is_stock(loader: object) -> bool:
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__
