"""Progress bars and Accelerate's prepared loaders, which pass on another loader's batches.

The inner loader catches up by itself, and the wrappers then get the batches that remain.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpumemd._resume import parts
from gpumemd._resume.loader import Source
from gpumemd._resume.position import Draws, Position
from gpumemd._resume.workers import Stamped

_PREPARED = "base_dataloader"


def _attribute_with_inner(item: Any) -> str | None:
    """None unless it is a wrapper that gives exactly one batch for each that it takes."""
    if parts.is_bar(item):
        return "iterable"
    # With several processes, a dispatcher regroups the batches, and pads the last from the first.
    is_alone = parts.is_a(item, "accelerate", "DataLoaderDispatcher")
    is_alone = is_alone and item.state.num_processes == 1
    if (is_alone or parts.is_a(item, "accelerate", "DataLoaderShard")) and not item.skip_batches:
        return _PREPARED
    return None


class _StandIn:
    """Takes the inner loader's place in a wrapper, until the wrapper starts to iterate."""

    def __init__(self, inner: Any, start: Callable[[], Iterator[Any]]) -> None:
        self._inner, self._start = inner, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class Wrappers:
    """
    Attributes:
        inner: The loader inside all the wrappers, or the loader itself if there are none.
        read_ahead: Whether they have taken the next batch when they give one.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        self._all: list[Any] = []
        self._attribute = ""
        self.inner: Any = loader
        self.read_ahead = False
        while attribute := _attribute_with_inner(self.inner):
            self._all.append(self.inner)
            self._attribute, self.inner = attribute, getattr(self.inner, attribute)
            self.read_ahead |= attribute == _PREPARED

    def deliver(
        self, source: Source, position: Position, start: Callable[[], Iterator[Stamped]]
    ) -> Iterator[Stamped]:
        """The batches that `start` gives from the inner loader, as the wrappers pass them on."""
        if not self._all:
            return start()
        if not position.consumed:
            return self._through(source, position, start, deque())
        # At once, since a trainer may end the pass without taking another batch.
        batches = start()
        with source.drawing_from(position.ahead) if position.ahead else contextlib.nullcontext():
            first = next(batches, None)
        if first is None:
            return iter(())
        self._advance_bars(position.consumed)
        return self._through(source, position, lambda: batches, deque([first]))

    def _through(
        self,
        source: Source,
        position: Position,
        start: Callable[[], Iterator[Stamped]],
        taken: deque[Stamped],
    ) -> Iterator[Stamped]:
        before_last: Draws | None = None

        def take() -> Iterator[Any]:
            nonlocal before_last
            put_back()
            # At an epoch's start, Accelerate must first make the ranks' generators agree.
            remaining = start()
            if taken:
                yield taken[0].batch
            while True:
                before_last = source.draws() if self.read_ahead else None
                if (stamped := next(remaining, None)) is None:
                    return
                taken.append(stamped)
                yield stamped.batch

        put_back = self._stand_in(take)
        try:
            for batch in self._all[0]:
                position.ahead = before_last
                yield taken.popleft()._replace(batch=batch)
        finally:
            put_back()

    def _stand_in(self, start: Callable[[], Iterator[Any]]) -> Callable[[], None]:
        """Returns a function that undoes it."""
        members = vars(self._all[-1])
        members[self._attribute] = _StandIn(self.inner, start)
        is_prepared = self._attribute == _PREPARED
        if is_prepared:  # A second call might reset a dataset that has caught up.
            members["set_epoch"] = lambda _: None

        def put_back() -> None:
            members[self._attribute] = self.inner
            if is_prepared:
                members.pop("set_epoch", None)

        return put_back

    def _advance_bars(self, consumed: int) -> None:
        for wrapper in self._all:
            if parts.is_bar(wrapper) and not wrapper.n:
                wrapper.n = wrapper.initial = wrapper.last_print_n = consumed
