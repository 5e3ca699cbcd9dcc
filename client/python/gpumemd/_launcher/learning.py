"""Watches a rank that has started cold until its first commit, and writes its plan."""

import os
import random
import sys
import time
import types
from typing import Any

from . import plan
from .plan import Plan, Step


class Learner:
    """An import finder that finds nothing, and notes what it is asked for."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._started = time.time()
        self._steps: list[Step] = []
        self._step_of: dict[str, int] = {}
        self._changes: plan.Changes = {}
        self._writes: list[tuple[str, str | None]] = []
        self._has_resumed = False
        self._awaits_cuda = True
        self._stop_writes = plan.watch_writes(self._note_write)
        self._is_seeded = False
        self._seed, random.seed = random.seed, self._note_seed
        os.register_at_fork(before=self._note_fork)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> None:
        # importlib.util.find_spec asks too, and imports nothing.
        caller = sys._getframe(1).f_back
        if caller is None or caller.f_code.co_name != "_find_and_load_unlocked":
            return
        if not plan.is_importing_library():
            self._note_cuda()
            self._add_step(name)
        self._step_of[name] = len(self._steps) - 1

    def _add_step(self, name: str) -> None:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        cpus = sorted(os.sched_getaffinity(0))
        streams = plan.replaced_streams()
        self._steps.append(Step(name, dict(self._changes), path, cpus, self._is_seeded, streams))

    def _note_cuda(self) -> None:
        if self._awaits_cuda and plan.started_cuda():
            self._awaits_cuda = False
            self._add_step(plan.START_CUDA)

    def _note_fork(self) -> None:
        """A child that is forked before the driver has started may use CUDA, and a later not."""
        self._note_cuda()
        self._awaits_cuda = False

    def _note_seed(self, *arguments: Any, **options: Any) -> None:
        self._is_seeded = self._is_seeded or not plan.is_importing_library()
        self._seed(*arguments, **options)

    def _note_write(self, name: str, value: str | None) -> None:
        self._note_cuda()
        self._changes[name] = value
        if not self._has_resumed:
            self._writes.append((name, value))

    def note_resume(self) -> None:
        self._has_resumed = True

    def note_commit(self) -> None:
        if self in sys.meta_path:
            self._note_fork()
            sys.meta_path.remove(self)
            self._stop_writes()
            if random.seed == self._note_seed:
                random.seed = self._seed
            for name in filter(_has_hashed, plan.HASHES):
                self._add_step(name)
            self._make_plan().save(self._path)

    def _make_plan(self) -> Plan:
        modules = dict(sys.modules)
        origins = {name: plan.origin(module) for name, module in modules.items()}
        own = {name for name, path in origins.items() if not plan.is_library(name, path)}
        own_packages = {name for name in own if "." not in name}
        kept = {
            index: step
            for index, step in enumerate(self._steps)
            if step.module in (plan.START_CUDA, *plan.HASHES)
            or (
                origins.get(step.module)
                and step.module not in own
                and step.module.partition(".")[0] not in own_packages
            )
        }
        made = Plan(
            list(kept.values()),
            self._writes,
            {name: path for name, path in origins.items() if "." not in name},
            {
                path: self._outline(path)
                for name in own
                if (path := origins[name]).endswith(".py") or name == "__main__"
                if not self._is_generated(name, path, kept)
            },
        )
        libraries = {name: module for name, module in modules.items() if name not in own}
        if (patched := self._first_to_take_a_patch(libraries, own)) is not None:
            index = sum(each < patched[0] for each in kept)
            if index < len(kept):
                return made.before(index, f"it takes up the script's own {patched[1]}")
        return made

    def _is_generated(self, name: str, path: str, kept: dict[int, Step]) -> bool:
        """Whether a library has written that module in this process, as torch.compile does."""
        is_imported_by_script = name in self._step_of and self._step_of[name] not in kept
        return name != "__main__" and not is_imported_by_script and not self._is_older(path)

    def _is_older(self, path: str) -> bool:
        try:
            return not self._started <= os.stat(path).st_mtime <= time.time()
        except OSError:
            return False

    def _outline(self, path: str) -> str | None:
        """A file that has been edited since the start may not be what this process has run."""
        return plan.outline(path) if self._is_older(path) else None

    def _first_to_take_a_patch(
        self, libraries: dict[str, Any], own: set[str]
    ) -> tuple[int, str] | None:
        """Finds a function or class of the script's that one library has imported from another.

        Returns the step of that import, and the name. A spare's import would come before the
        script's patch, and keep the original.
        """
        holders: dict[tuple[int, str], set[int]] = {}
        for name, module in libraries.items():
            if type(module) is types.ModuleType and vars(module).get("__name__") == name:
                for value in list(vars(module).values()):
                    if type(value) is types.FunctionType:
                        home = value.__globals__.get("__name__")
                    elif type(value) is type:
                        home = vars(value).get("__module__")
                    else:
                        continue
                    if isinstance(home, str) and home in own:
                        key = id(value), value.__name__
                        holders.setdefault(key, set()).add(self._step_of.get(name, -1))
        shared = ((sorted(steps)[1], key[1]) for key, steps in holders.items() if len(steps) > 1)
        return min(shared, default=None)


def _has_hashed(step: str) -> bool:
    module, name = plan.HASHES[step]
    function = getattr(sys.modules.get(module), name, None)
    if (cache_info := getattr(function, "cache_info", None)) is not None:
        return bool(cache_info().currsize)
    return function is not None and "torch._inductor.compile_fx" in sys.modules
