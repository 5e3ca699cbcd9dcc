"""Starts an epoch of a loader part of the way in, with the batches that it would have given."""

import copy
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gpumemd._resume import generators
from gpumemd.errors import InvalidArgumentError

_CPU = torch.device("cpu")


class Stamped(NamedTuple):
    """A batch, and the generators of the worker process just after it made it."""

    batch: Any
    worker: int | None = None
    states: bytes = b""


class _Stamp:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Stamped:
        batch = self._collate(samples)
        worker = get_worker_info()
        assert worker is not None
        return Stamped(batch, worker.id, pickle.dumps(generators.capture(_CPU)))


class _StartWorker:
    def __init__(self, users: Callable[[int], None] | None, states: dict[int, bytes]) -> None:
        self._users = users
        self._states = dict(states)

    def __call__(self, worker: int) -> None:
        if self._users is not None:
            self._users(worker)
        if worker in self._states:
            generators.restore(pickle.loads(self._states[worker]), _CPU)


class _Indices:
    """A sampler that can leave out its first entries, or all of them."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.window: tuple[int, int | None] = (0, None)
        self.order: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._noting_order(iter(self._sampler)), *self.window)

    def _noting_order(self, indices: Iterator[Any]) -> Iterator[Any]:
        for first in indices:
            self.order = zlib.crc32(repr(first).encode())
            yield first
            yield from indices

    def __len__(self) -> int:
        return len(self._sampler)


class Source:
    """Any iterable. It gets to a position by making all the batches before it."""

    # Worker processes whose generators are recorded with each batch.
    workers = 0
    persistent = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        # Progress bars keep what they wrap as `iterable`.
        inner = getattr(loader, "iterable", loader)
        batch_sampler = getattr(inner, "batch_sampler", None)
        samplers = [getattr(inner, "sampler", None), batch_sampler]
        samplers.append(getattr(batch_sampler, "sampler", None))
        self._samplers: list[Any] = [
            part for part in (inner, *samplers) if hasattr(part, "set_epoch")
        ]
        parts = [inner, *samplers, getattr(inner, "dataset", None)]
        values = (value for part in parts for value in getattr(part, "__dict__", {}).values())
        self._generators = list({id(v): v for v in values if generators.is_generator(v)}.values())

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a position to mean the same."""
        try:
            length = len(self.loader)  # type: ignore[arg-type]
        except TypeError:
            length = None
        return {
            "length": length,
            "batch_size": getattr(self.loader, "batch_size", None),
            "sampler": type(getattr(self.loader, "sampler", None)).__name__,
            "number of generators": len(self._generators),
        }

    def capture_generators(self) -> list[Any]:
        return list(map(generators.get_state, self._generators))

    def restore_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generators.set_state(generator, state)

    def order(self) -> int | None:
        """A checksum of the epoch's first indices, where they can be seen."""
        return None

    def set_epoch(self, epoch: int) -> None:
        for sampler in self._samplers:
            sampler.set_epoch(epoch)

    def skippable(self, consumed: int) -> int:
        """How many of the consumed batches need not be made again."""
        return 0

    def start_workers(self, states: dict[int, bytes]) -> None:
        """Brings persistent workers to where an earlier epoch left them."""

    def start(self, skip: int, states: dict[int, bytes]) -> Iterator[Stamped]:
        return map(Stamped, self.loader)


class _IndexedSource(Source):
    """A stock DataLoader over a map-style dataset. It skips indices without loading them."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.workers = loader.num_workers
        self.persistent = loader.persistent_workers
        self._init_worker = loader.worker_init_fn
        sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._indices = _Indices(getattr(loader, sampler))
        # A DataLoader refuses assignment to its samplers, and the user's stays as it is.
        self._twin = copy.copy(loader)
        vars(self._twin).update({sampler: self._indices, "_iterator": None})
        if self.workers:
            self._twin.collate_fn = _Stamp(loader.collate_fn)

    def order(self) -> int | None:
        return self._indices.order

    def skippable(self, consumed: int) -> int:
        if self.workers:
            # Whole rounds, so that every batch is still made by the same worker.
            return consumed - consumed % self.workers
        # Making one batch has the sampler shuffle now, under the epoch's generators.
        return max(consumed - 1, 0)

    def start_workers(self, states: dict[int, bytes]) -> None:
        self._iterate((0, 0), states)

    def start(self, skip: int, states: dict[int, bytes]) -> Iterator[Stamped]:
        batches = self._iterate((skip, None), states)
        return batches if self.workers else map(Stamped, batches)

    def _iterate(self, window: tuple[int, int | None], states: dict[int, bytes]) -> Iterator[Any]:
        self._indices.window = window
        self._twin.worker_init_fn = _StartWorker(self._init_worker, states)
        return iter(self._twin)


def open_source(loader: Iterable[Any]) -> Source:
    if not isinstance(loader, DataLoader):
        return Source(loader)
    if loader.num_workers and not getattr(loader, "in_order", True):
        raise InvalidArgumentError(
            "a DataLoader with in_order=False has no position to resume at; set in_order=True"
        )
    stock = type(loader).__iter__ is DataLoader.__iter__
    if stock and not isinstance(loader.dataset, IterableDataset):
        return _IndexedSource(loader)
    return Source(loader)
