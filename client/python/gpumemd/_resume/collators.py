"""Finds the random generators that a loader's collate_fn keeps."""

import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

from gpumemd._resume import generators

# How far to look into collators that wrap others, as transformers' Trainer's does.
_DEPTH = 3


def _members(collate: Any) -> dict[str, Any]:
    if isinstance(collate, functools.partial):
        given = enumerate((collate.func, *collate.args))
        return {str(index): value for index, value in given} | collate.keywords
    if inspect.ismethod(collate):
        return _members(collate.__self__)
    # A transformers collator with a seed makes its generator at its first call in each process.
    members = getattr(collate, "__dict__", {})
    if members.get("_generator_pid", os.getpid()) != os.getpid() and collate.seed is not None:
        collate.create_rng()
    return {} if inspect.isclass(collate) else dict(members)


def generators_of(collate: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each with a name of its own. Call it in the process that collates."""
    for name, value in _members(collate).items():
        if generators.is_generator(value):
            yield prefix + name, value
        elif callable(value) and prefix.count("/") < _DEPTH:
            yield from generators_of(value, f"{prefix}{name}/")
