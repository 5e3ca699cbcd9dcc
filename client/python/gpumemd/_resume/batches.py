"""Takes a loader's batches, keeps the position among them, and gets back to it in a successor."""

import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from gpumemd import _log
from gpumemd._resume import parts, sources
from gpumemd._resume.carry import Carry
from gpumemd._resume.loader import Source
from gpumemd._resume.position import Position
from gpumemd._resume.workers import Stamped
from gpumemd._resume.wrappers import Wrappers
from gpumemd.errors import Error, InvalidArgumentError

_PROGRESS_EVERY = 1000
# How many values of each tensor or list in a batch its checksum covers.
_SAMPLED = 64


def _sample_of(value: Any) -> object:
    """Some of a batch's values, in a form whose repr is the same in every process."""
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        flat = value.detach().flatten()
        return flat[:: len(flat) // _SAMPLED + 1].tolist()
    if isinstance(value, Mapping):
        return sorted(repr(_sample_of(each)) for each in value.values())
    if isinstance(value, list | tuple):
        return list(map(_sample_of, itertools.islice(value, _SAMPLED)))
    return value if type(value) in (int, float, str) else None


def _order_of(source: Source, first: Stamped) -> int:
    """A checksum of the epoch's first indices, or where those are hidden, of its first batch."""
    order = source.order()
    return zlib.crc32(ascii(_sample_of(first.batch)).encode()) if order is None else order


class Batches:
    """`in_extra` has the ids of the objects whose state the job restores by itself.

    With `needs_same_order`, it is an error if a successor's sampler gives other indices.
    """

    def __init__(self, in_extra: Collection[int] = (), needs_same_order: bool = False) -> None:
        self._in_extra, self._needs_same_order = in_extra, needs_same_order
        self._position = Position()
        self._source: Source | None = None
        self._wrappers: Wrappers | None = None
        self._carry = Carry((), ())
        self._iterator: Iterator[Stamped] | None = None
        # Whether the position is an earlier process's, and the loader has not been brought to it.
        self._is_inherited = False
        self._sought: dict[str, Any] | None = None
        # Whether a loop was left with a batch in hand.
        self.abandoned = False
        # The code that has been seen to take batches without reading ahead. See look_ahead.py.
        self.plain_taker: str | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def consumed(self) -> int:
        """How many batches of this epoch have been given."""
        return int(self._sought["consumed"]) if self._sought else self._position.consumed

    def capture(self) -> dict[str, Any]:
        if self._source is not None:
            self._position.generators = self._source.capture_generators()
            self._source.capture(self._position)
        return vars(self._position) | {"plain_taker": self.plain_taker}

    def restore(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        self.plain_taker = fields.pop("plain_taker", None)
        self._position = Position(**fields)

    def place(self) -> dict[str, Any]:
        """The position without any states, in plain values."""
        names = ("epoch", "consumed", "loader", "order", "dataset_epoch")
        return self._sought or {name: getattr(self._position, name) for name in names}

    def seek(self, place: dict[str, Any]) -> None:
        """The next loader goes on there if it is like that one, and else starts an epoch."""
        self.stop_workers()
        self._position, self._sought = Position(place["epoch"]), dict(place)

    def stop_workers(self) -> None:
        self._source = self._wrappers = self._iterator = None
        self._carry = Carry((), ())

    @property
    def is_unclaimed(self) -> bool:
        """Whether the position was restored, and no loader has taken it up yet."""
        return self._source is None and self._position.loader is not None

    def awaits(self, steps: int | None) -> bool:
        """Whether such a position belongs to the call with these `steps`."""
        return self.is_unclaimed and self._position.steps == steps

    def has_reached_steps(self, step: int) -> bool:
        """Whether the call to which the position belongs has no batch left to give."""
        return self._position.steps is not None and step >= self._position.steps

    def select(self, loader: Iterable[Any], steps: int | None) -> Source:
        """The same loader goes on where it was; another starts an epoch of its own."""
        if self._source is not None and not self._position.consumed:
            self._change_bar(self._source, loader)
        if self._source is None or self._source.loader is not loader:
            source, wrappers = sources.choose(loader)
            sought, self._sought, self._is_inherited = self._sought, None, False
            if sought is not None:
                self._position = Position(**sought)
                if sought["loader"] != source.describe():
                    self._position = Position(self.epoch + (sought["consumed"] > 0))
            elif self.is_unclaimed:
                self._inherit(source)
            else:
                last = self._position
                self._position = Position(last.epoch + (last.consumed > 0))
                if source.has_live_workers():
                    self._position.warm, self._position.workers_epoch = True, last.workers_epoch
            self._position.loader = source.describe()
            self._position.workers = source.workers
            self._source, self._wrappers, self._iterator = source, wrappers, None
            self._carry = Carry(source.rewound_parts(), self._in_extra)
        self._position.steps = steps
        return self._source

    def _change_bar(self, source: Source, loader: Iterable[Any]) -> None:
        """A new progress bar for each epoch does not make the loader inside it a new one."""
        if parts.without_bars(loader) is parts.without_bars(source.loader):
            source.loader = loader
            self._wrappers = self._wrappers and Wrappers(loader)
            self._position.loader = source.describe()

    def _inherit(self, source: Source) -> None:
        position = self._position
        assert position.loader is not None
        was, now = dict(position.loader), source.describe()
        # Format 1 counts the workers of only those loaders that skip indices.
        knows_workers = position.dataset_epoch is not None or position.workers > 0
        if knows_workers and source.depends_on_workers:
            was["number of workers"], now["number of workers"] = position.workers, source.workers
        if position.consumed == 0 and was != now:
            self._position = Position(position.epoch)
            return
        for key, value in now.items():
            if was[key] != value:
                raise Error(
                    f"the loader's {key} was {was[key]} and is now {value}, so batch "
                    f"{position.consumed} is no longer the same; undo the change, or pass "
                    "fresh=True to start over"
                )
        if knows_workers and position.workers != source.workers:
            position.worker_states = {}
            _log.warning(
                f"the loader had {position.workers} workers and now has {source.workers}: its "
                "batches keep their samples, but random numbers drawn in workers will differ"
            )
        source.restore_generators(position.generators)
        self._is_inherited = True

    def next(self, source: Source) -> Stamped | None:
        """None at the end of an epoch."""
        if source is not self._source:
            raise Error(
                "run.batches() was called with another loader while this one was in use; "
                "combine the two into one iterable"
            )
        position = self._position
        if self._iterator is None and self._wrappers is not None:
            self._iterator = self._wrappers.deliver(source, position, lambda: self._start(source))
        elif self._iterator is None:
            self._iterator = self._start(source)
        before = source.draws() if source.may_read_ahead and position.consumed else None
        stamped = next(self._iterator, None)
        if stamped is None:
            if position.consumed == 0:
                raise InvalidArgumentError(
                    f"the loader gave no batch in epoch {position.epoch}; check that it is not "
                    "empty, and that it can be iterated more than once"
                )
            self._end_epoch(source)
            return None
        if source.may_read_ahead:
            position.ahead = before
        if position.consumed == 0:
            position.carried = self._carry.note_first_batch(position.carried)
            position.order = _order_of(source, stamped)
        position.consumed += 1
        source.note(position, stamped, position.consumed)
        return stamped

    def _end_epoch(self, source: Source) -> None:
        position = self._position
        source.end_epoch(position)
        self._carry.end_epoch()
        position.carried = self._carry.capture()
        if not position.warm:
            position.workers_epoch = position.dataset_epoch
        position.warm = source.persistent
        position.epoch += 1
        position.consumed = 0
        position.start = position.ahead = self._iterator = None

    def _start(self, source: Source) -> Iterator[Stamped]:
        position = self._position
        is_inherited, self._is_inherited = self._is_inherited, False
        if is_inherited:
            with source.drawing_from():
                self._carry.restore(position.carried)
                source.take_over(position, lambda item: id(item) in self._in_extra)
        if position.consumed:
            with source.drawing_from():
                self._set_epoch(source, is_inherited)
                if position.start is None:
                    position.start = source.draws()
                source.rewind(position.start)
                return self._catch_up(source)
        position.dataset_epoch = position.epoch
        self._set_epoch(source, is_inherited)
        position.start, position.carried = source.draws(), self._carry.capture()
        return source.start_at(position)[1]

    def _set_epoch(self, source: Source, is_inherited: bool) -> None:
        source.set_dataset_epoch(self._position.dataset_epoch)
        source.set_epoch(self._position.epoch)
        self._carry.begin_epoch(is_inherited)

    def _catch_up(self, source: Source) -> Iterator[Stamped]:
        position = self._position
        skip, iterator = source.start_at(position)
        if position.consumed - skip >= _PROGRESS_EVERY:
            why = (
                "the stream's own state would drop the samples in its shuffle buffer"
                if parts.loses_samples(source.parts)
                else "no state_dict of the loader gives the place"
            )
            _log.warning(f"making {position.consumed - skip} batches again, since {why}")
        order = None
        for count in range(skip + 1, position.consumed + 1):
            if (count - skip) % _PROGRESS_EVERY == 0:
                _log.info(f"reading past batch {count} of {position.consumed}")
            if count == position.consumed and source.may_read_ahead and position.ahead:
                source.rewind(position.ahead)
            stamped = next(iterator, None)
            if stamped is None:
                raise Error(
                    f"the loader ended after {count - 1} batches, and the job had taken "
                    f"{position.consumed}; restore the data, or pass fresh=True to start over"
                )
            if count == 1:
                order = _order_of(source, stamped)
            source.note(position, stamped, count)
        order = source.order() if order is None else order
        if None not in (order, position.order) and order != position.order:
            text = (
                "the loader has another order, or other values, than before, so this epoch may "
                "repeat or miss samples; have it shuffle from its epoch or from a generator that "
                "is its attribute, or give it state_dict and load_state_dict"
            )
            # A stream's first batch may differ by a random augmentation alone.
            if self._needs_same_order and source.order() is not None:
                raise Error(f'{text}. To go on in the new order, pass changed="apply"')
            _log.warning(text)
        return iterator
