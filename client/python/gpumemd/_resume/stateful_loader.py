"""torchdata's StatefulDataLoader, whose own state is not quite enough to go on exactly.

That state lacks the workers' generators, and the seed of a sampler that is not torchdata's. A
subclass may wrap it, so it is only looked into once the loader has unwrapped it.
"""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import IterableDataset

from gpumemd._resume import parts, stored_state, workers
from gpumemd._resume.loader import Source, again_if_empty
from gpumemd._resume.position import Position
from gpumemd._resume.stateful import StatefulSource, with_attributes
from gpumemd._resume.workers import Stamp, Stamped, StartWorker


def _readers(state: dict[str, Any]) -> dict[int, Any]:
    """The state of each worker by its number, or else of the loader's own process."""
    if "_snapshot" not in state:
        return {0: state}
    named = state["_snapshot"]["_worker_snapshots"].items()
    return {int(name.removeprefix("worker_")): each for name, each in named if each}


def _iterator_state(reader: dict[str, Any]) -> Any:
    return reader["fetcher_state"]["dataset_iter_state"]


class _LoadedStream(IterableDataset[Any]):
    """Stands in for a stream in workers that torchdata starts from a state.

    torchdata would read on where a worker had ended, and take a state that a worker has from the
    last epoch for one of this epoch. The first `under_way` workers have given a batch in this one.
    """

    def __init__(self, dataset: Any, ended: list[int], under_way: int) -> None:
        self._dataset, self._ended, self._under_way = dataset, ended, under_way
        self._loaded: Any = None

    def load_state_dict(self, state: Any) -> None:
        self._loaded = copy.deepcopy(state)
        self._dataset.load_state_dict(state)

    def state_dict(self) -> Any:
        # A Hugging Face stream gives the state that it has loaded only once it is read.
        return self._dataset.state_dict() if self._loaded is None else self._loaded

    def __iter__(self) -> Iterator[Any]:
        number = workers.this_worker().id
        if number in self._ended:
            self._ended, self._under_way = [], 0
            return iter(())
        samples = iter(self._dataset)
        if self._loaded is not None and number >= self._under_way:
            samples = again_if_empty(samples, lambda: self._dataset)
        return self._read(samples)

    def _read(self, samples: Iterator[Any]) -> Iterator[Any]:
        self._loaded = None
        yield from samples


class StatefulLoaderSource(StatefulSource):
    """It makes the consumed batches again without `uses_state`, and for a stream that has none."""

    def __init__(
        self, loader: Iterable[Any], inner: Any, is_read_ahead: bool, uses_state: bool
    ) -> None:
        super().__init__(loader, inner, is_read_ahead)
        self.workers = inner.num_workers
        self.persistent = inner.persistent_workers
        self.depends_on_workers = True
        self._uses_state = uses_state
        self._is_stream = isinstance(inner.dataset, IterableDataset)
        self._may_read_again = self._is_stream and not (
            uses_state and parts.has_state(inner.dataset)
        )
        # The dataset that the next workers get. See `take_over`.
        self._workers_dataset = inner.dataset

    def rewound_parts(self) -> list[Any]:
        rewound = Source.rewound_parts(self) if self._may_read_again else []
        return [item for item in rewound if item is not self._inner]

    def _gives_place(self, state: dict[str, Any]) -> bool:
        return self._uses_state and (
            not self._is_stream
            or any(
                each["dataset_state"] is not None or _iterator_state(each) is not None
                for each in _readers(state).values()
            )
        )

    def _can_start_after(self, count: int) -> bool:
        period = self._inner.snapshot_every_n_steps
        is_due = bool(period) and count % period == 0
        return is_due and self._gives_place(self._inner._iterator.state_dict())

    def take_over(self, position: Position, is_in_extra: Callable[[object], bool]) -> None:
        loader = self._inner
        if position.warm and self.persistent and position.workers_epoch is not None:
            # Workers keep the dataset that they were started with. What it has in shared memory
            # is shared by this copy too, and follows later calls of set_epoch.
            self._workers_dataset = copy.copy(loader.dataset)
            if hasattr(loader.dataset, "set_epoch"):
                self._workers_dataset.set_epoch(position.workers_epoch)
        if position.state is not None:
            loader.load_state_dict(pickle.loads(position.state))
        elif not is_in_extra(loader):
            return  # Format 1 has no state of its own. One that `extra` has restored will do.
        elif parts.has_unread_iterator(loader):
            parts.start_from(self._inner, loader._iterator.state_dict())
        state = loader.next_iter_state
        if state is None or not self._gives_place(state):
            parts.start_from(
                self._inner, pickle.loads(position.opening) if position.opening else None
            )
            if is_in_extra(loader) and parts.is_hugging_face_stream(loader.dataset):
                loader.dataset.load_state_dict({})
        elif position.consumed:
            self._is_loaded = True
        else:
            # It finishes the last epoch, which leaves it and its workers ready for this one.
            self.set_epoch(position.epoch - 1)
            self.set_dataset_epoch(position.epoch - 1)
            parts.start_from(self._inner, state | {"_iterator_finished": False})
            for _ in self._iterate(position):
                pass

    def start_at(self, position: Position) -> tuple[int, Iterator[Stamped]]:
        if not position.consumed:
            position.ended_workers = []
        return super().start_at(position)

    def _load_place(self, position: Position) -> int:
        state = self._inner.next_iter_state
        # The loader would make these by itself, and their workers' generators would go unnoted.
        again: int = state.get("_steps_since_snapshot", 0)
        parts.start_from(self._inner, state | {"_steps_since_snapshot": 0})
        return position.consumed - again

    def _is_over(self, position: Position) -> bool:
        return False  # It knows that itself.

    def _iterate(self, position: Position) -> Iterator[Any]:
        loader = self._inner
        is_started = parts.has_unread_iterator(loader)
        if is_started:
            self._start_again(position)
        changes = {"dataset": self._dataset_for(position)}
        if self.workers:
            follows_attributes = self.persistent and self._may_read_again
            changes["collate_fn"] = Stamp(loader.collate_fn)
            changes["worker_init_fn"] = StartWorker(
                *(loader.worker_init_fn, loader.collate_fn, position.worker_states),
                *(self._workers_dataset, follows_attributes),
            )
        if position.opening is not None or (position.warm and self.persistent):
            # A new iterator draws a seed, which the unbroken run did not do at this point.
            changes["generator"] = torch.Generator()
        keep_draws = self.drawing_from() if is_started else contextlib.nullcontext()
        with with_attributes(loader, **changes), keep_draws:
            batches = iter(loader)
        indices = batches._sampler_iter
        if position.consumed and isinstance(indices, itertools.islice):
            # The sampler must shuffle now, under the epoch's generators.
            batches._sampler_iter = itertools.chain(list(itertools.islice(indices, 1)), indices)
        return cast(Iterator[Any], batches)

    def _start_again(self, position: Position) -> None:
        """Replaces an iterator that a state_dict has started, since nothing of it was noted."""
        iterator = self._inner._iterator
        state = copy.deepcopy(iterator.state_dict())
        if self.workers and not iterator._num_yielded:
            # Streams that have not been read do not know their worker's share yet.
            snapshot = state["_snapshot"]
            snapshot["_worker_snapshots"] = dict.fromkeys(snapshot["_worker_snapshots"])
        position.opening = stored_state.dumps_data(state)
        parts.start_from(self._inner, state)

    def _dataset_for(self, position: Position) -> Any:
        dataset, state = self._workers_dataset, self._inner.next_iter_state
        if not (state and self.workers and self._is_stream and parts.has_state(dataset)):
            return dataset
        readers = _readers(state)
        if any(_iterator_state(each) is not None for each in readers.values()):
            return dataset
        ended = {n for n, each in readers.items() if each["fetcher_state"]["fetcher_ended"]}
        position.ended_workers = sorted(ended.union(position.ended_workers))
        return _LoadedStream(dataset, position.ended_workers, state["_snapshot"]["_snapshot_step"])

    def end_epoch(self, position: Position) -> None:
        super().end_epoch(position)
        position.opening = None
