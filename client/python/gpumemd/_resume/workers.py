"""Runs inside a loader's worker processes, to record their state and to put it back."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from gpumemd._resume import collators, generators, stored_state
from gpumemd._resume.carry import Attributes

_CPU = torch.device("cpu")
# Those of this worker's dataset, if each batch is to record them.
_followed: list[Attributes] = []
# The generators of this worker's collate_fn.
_collating: dict[str, Any] = {}


class Stamped(NamedTuple):
    """A batch, and the state of the worker process just after it made it."""

    batch: Any
    worker: int | None = None
    states: bytes = b""
    # For a loader with a state_dict: the `state` and `ended` of the position after this batch.
    own: tuple[bytes | None, bool] = (None, False)
    # Whether that state_dict has not changed in this epoch. See parts.StillState.
    is_still: bool = False


def this_worker() -> Any:
    worker = get_worker_info()
    assert worker is not None
    return worker


def _generators_of(dataset: object) -> dict[str, Any]:
    members = getattr(dataset, "__dict__", {}).items()
    return {name: value for name, value in members if generators.is_generator(value)} | _collating


def stamp(batch: Any, **more: Any) -> Stamped:
    worker = this_worker()
    own = {name: generators.get_state(g) for name, g in _generators_of(worker.dataset).items()}
    for attributes in _followed:
        attributes.end_epoch()
        more["attributes"] = attributes.capture()
    states = generators.capture(_CPU) | {"seed": worker.seed, "own": own, **more}
    return Stamped(batch, worker.id, stored_state.dumps_data(states))


class Stamp:
    """Stands in for the loader's collate_fn."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Stamped:
        return stamp(self._collate(samples))


class StartWorker:
    """Stands in for the loader's worker_init_fn. Format 1 has only the global generators.

    `dataset` is the user's, for a worker that may have been given a stand-in. With
    `follows_attributes`, the states also cover what reading it changes in it.
    """

    def __init__(
        self,
        users: Callable[[int], None] | None,
        collate: object,
        states: dict[int, bytes],
        dataset: object = None,
        follows_attributes: bool = False,
    ) -> None:
        self._users, self._collate = users, collate
        self._states = dict(states)
        self._dataset, self._follows_attributes = dataset, follows_attributes

    def __call__(self, number: int) -> None:
        worker = this_worker()
        if self._dataset is not None:
            object.__setattr__(worker, "dataset", self._dataset)  # It is frozen.
        states = pickle.loads(self._states[number]) if number in self._states else {}
        if "seed" in states:  # A persistent worker keeps the seed of its first epoch.
            object.__setattr__(worker, "seed", states["seed"])
            torch.default_generator.manual_seed(states["seed"])
        if self._users is not None:
            self._users(number)
        if states:
            generators.restore(states, _CPU)
        if self._follows_attributes:
            _followed.append(Attributes(worker.dataset))
            _followed[0].restore(states.get("attributes", {}))
        _collating.update(collators.generators_of(self._collate, "collate_fn."))
        own = _generators_of(worker.dataset)
        for name in own.keys() & states.get("own", {}).keys():
            generators.set_state(own[name], states["own"][name])
