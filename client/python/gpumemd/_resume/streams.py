"""A stock DataLoader whose workers read an IterableDataset."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gpumemd._resume import parts, workers
from gpumemd._resume.carry import Attributes
from gpumemd._resume.loader import Source, again_if_empty, twin_of
from gpumemd._resume.position import Position
from gpumemd._resume.workers import Stamped, StartWorker


class _Reader(IterableDataset[Any]):
    """Stands in for the dataset in each worker, and makes the batches as the DataLoader would.

    It yields a Stamped for each batch, whose `batch` is a list of one. The list is empty where
    the worker only lets its turn pass, or reports its state at the end of the epoch.
    """

    def __init__(self, loader: DataLoader[Any], has_state: bool) -> None:
        self._dataset: Any = loader.dataset
        self._size, self._drop_last = loader.batch_size, loader.drop_last
        self._collate, self._init_worker = loader.collate_fn, loader.worker_init_fn
        self._has_state = has_state
        # Where new workers start, and whether they first go through an epoch without reading.
        self.position = Position()
        self.starts_idle = False

    def start_worker(self, number: int) -> None:
        states = self.position.worker_states | self.position.streams
        StartWorker(self._init_worker, self._collate, states, self._dataset)(number)
        self._attributes = Attributes(self._dataset)
        self._inherited = pickle.loads(states[number]) if number in states else {}
        self._attributes.restore(self._inherited.get("attributes", {}))

    def __iter__(self) -> Iterator[Stamped]:
        is_idle, self.starts_idle = self.starts_idle, False
        return iter(()) if is_idle else self._read()

    def _read(self) -> Iterator[Stamped]:
        number = workers.this_worker().id
        position, self.position = self.position, Position()
        inherited, self._inherited = self._inherited, {}
        # A DataLoader asks its workers in turn, and always starts with the first.
        if number <= position.last_worker:
            yield Stamped([])
        self._attributes.begin_epoch()
        if "dataset" in inherited:
            self._dataset.load_state_dict(inherited["dataset"])
        is_under_way = number in position.streams
        if is_under_way and inherited["ended"]:
            self._inherited = inherited  # The next epoch is the first to start from that state.
            yield Stamped([], number, position.streams[number])
            return
        samples = iter(self._dataset)
        still = parts.StillState(self._dataset) if self._has_state and not is_under_way else None
        if "dataset" in inherited and not is_under_way:
            samples = again_if_empty(samples, lambda: self._dataset)
        size, ended = self._size or 1, False
        while not ended:
            taken = list(itertools.islice(samples, size))
            ended = len(taken) < size
            if taken and not (ended and self._drop_last):
                stamped = self._stamp([self._collate(taken if self._size else taken[0])], ended)
                yield stamped._replace(is_still=still is not None and still.holds())
        self._attributes.end_epoch()
        yield self._stamp([], ended)

    def _stamp(self, batch: list[Any], ended: bool) -> Stamped:
        if self._has_state:
            return workers.stamp(batch, dataset=self._dataset.state_dict(), ended=ended)
        if batch:  # A successor reads the epoch again, from the states at the end of the last.
            return Stamped(batch, workers.this_worker().id)
        return workers.stamp(batch, attributes=self._attributes.capture())


def _as_it_is(item: Any) -> Any:
    return item


class StreamSource(Source):
    """With `has_state`, each worker goes on from its dataset's state_dict. Else it reads again."""

    may_read_ahead = False

    def __init__(self, loader: Iterable[Any], inner: DataLoader[Any], has_state: bool) -> None:
        super().__init__(loader)
        self.workers = inner.num_workers
        self.persistent = inner.persistent_workers
        self._has_state = has_state
        # The workers' states in this epoch. The position gets them once one gives a place.
        self._streams: dict[int, bytes] = {}
        self._reader = _Reader(inner, has_state)
        self._twin = twin_of(
            inner,
            dataset=self._reader,
            batch_size=None,
            batch_sampler=None,
            drop_last=False,
            collate_fn=_as_it_is,
            worker_init_fn=self._reader.start_worker,
            _IterableDataset_len_called=None,
        )

    def take_over(self, position: Position, is_in_extra: Callable[[object], bool]) -> None:
        self._reader.position = position
        super().take_over(position, is_in_extra)

    def has_live_workers(self) -> bool:
        return self._twin._iterator is not None

    def start_workers(self, states: dict[int, bytes]) -> None:
        self._reader.starts_idle = True
        for _ in self._twin:
            pass
        self._reader.starts_idle = False

    def start_at(self, position: Position) -> tuple[int, Iterator[Stamped]]:
        self._reader.position, self._streams = position, {}
        return position.consumed if position.streams else 0, self._batches(iter(self._twin))

    def _batches(self, items: Iterator[Stamped]) -> Iterator[Stamped]:
        for item in items:
            if item.batch:
                yield item._replace(batch=item.batch[0])
            elif item.worker is not None:
                self._round[item.worker] = item.states

    def note(self, position: Position, stamped: Stamped, count: int) -> None:
        if self._has_state and stamped.worker is not None:
            self._streams[stamped.worker] = stamped.states
            if position.streams or not stamped.is_still:
                position.streams.update(self._streams)
                position.last_worker = stamped.worker

    def end_epoch(self, position: Position) -> None:
        super().end_epoch(position)
        position.streams, position.last_worker = {}, -1
