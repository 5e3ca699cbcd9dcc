"""The snapshots that a job may come back from, and whether their state fits it."""

import contextlib
import copy
import ctypes
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gpumemd import _abi, _log
from gpumemd._resume import generators, stored_state
from gpumemd.errors import Error

if TYPE_CHECKING:
    from gpumemd._resume.job import Job


class Fallback:
    def __init__(self) -> None:
        self.paths: list[bytes] = []
        self.first_is_own = False
        self._state: Any = None

    @contextlib.contextmanager
    def offered(self, job: "Job", options: _abi.RunOptions) -> Iterator[None]:
        """Around gpumemd_run_resume, which asks before it discards a pool for a snapshot."""
        job = weakref.proxy(job)  # A ctypes callback is freed only by the garbage collector.
        refusals: list[tuple[BaseException, Any]] = []
        untouched: dict[str, Any] = {}  # The state of `extra` before a snapshot's is tried on it.

        def check(address: int | None, size: int, ranks: int, _context: int | None) -> int | None:
            try:
                if not untouched:
                    untouched.update(copy.deepcopy(_loadable(job.extras.capture())))
                self._state = _fitted(ctypes.string_at(address or 0, size), job, ranks)
            except BaseException as error:  # None can leave a ctypes callback.
                reason = str(error) if isinstance(error, Error) else repr(error)
                text = ctypes.create_string_buffer(reason.encode(errors="backslashreplace"))
                refusals.append((error, text))
                return ctypes.addressof(text)
            return None

        paths = (ctypes.c_char_p * len(self.paths))(*self.paths)
        options.fallbacks, options.fallback_count = ctypes.addressof(paths), len(paths)
        options.flags |= _abi.RUN_FIRST_FALLBACK_IS_OWN * self.first_is_own
        options.check_snapshot = _abi.SnapshotCheck(check)
        try:
            yield
        except Error as error:
            job.extras.restore(untouched)
            if not refusals:
                raise
            cause = refusals.pop()[0]
            raise Error(
                str(error), cause.code if isinstance(cause, Error) else error.code
            ) from cause

    def take_state(self) -> Any:
        """That of the snapshot which the job was filled from."""
        state, self._state = self._state, None
        return state


def _groups(optimizers: list[dict[str, Any]]) -> list[int]:
    return [len(optimizer["groups"]) for optimizer in optimizers]


def _loadable(extra: dict[str, Any]) -> dict[str, Any]:
    """Without modules' own extra state, since their tensors are not in place yet."""
    return {name: part for name, part in extra.items() if not name.endswith("._extra_state")}


def _check(state: Any, job: "Job") -> None:
    optimizers = job.capture_optimizers()
    for what, then, now in (
        ("`extra`", sorted(state["extra"]), sorted(job.extras.capture())),
        ("groups of parameters", _groups(state["optimizers"]), _groups(optimizers)),
    ):
        if then != now:
            raise Error(f"the snapshot has {then} as its {what}, not {now}; pass the same")
    for saved, own in zip(state["optimizers"], optimizers, strict=True):
        if missing := own.keys() - saved.keys():
            raise Error(f"the snapshot's optimizer has no {min(missing)}; use the same kind")
    # Only an object can tell whether a state fits it.
    for name, part in _loadable(state["extra"]).items():
        try:
            job.extras.restore({name: part})
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"extra[{name!r}] refuses its saved state ({error!r}); build it as it was"
            ) from error


def _fitted(stored: bytes, job: "Job", ranks_then: int) -> Any:
    """A commit's state, made to fit this process."""
    device, rank, ranks = job.device, job.group.rank, job.group.size
    _check(stored_state.load(stored, device), job)
    state = stored_state.load(stored, device)  # The objects may have changed the first.
    if device.type != "cuda":
        state["generators"].pop("cuda", None)
    if rank >= ranks_then:
        # Or two ranks would draw the same numbers.
        state["generators"] = generators.capture(device)
    if ranks != ranks_then:
        position = state["batches"]
        state["batches"] = {"epoch": position["epoch"]}
        if position["consumed"]:
            _log.warning(
                f"the snapshot is of {ranks_then} rank(s) and the job has {ranks}, so their "
                f"batches differ: epoch {position['epoch']} starts again"
            )
    return state
