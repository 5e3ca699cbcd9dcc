"""A process that imports a rank's libraries ahead of time, and waits to become that rank.

It is a new process, and no fork, so its seeds, threads and descriptors are its own. What it must
guard against is that its imports come earlier than the script's would. Whenever that could make a
difference, it replaces itself by a Python that has imported less, or nothing.
"""

import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import json
import os
import random
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from . import plan, stacks
from .learning import Learner
from .plan import Orders, Plan, Step, Takeover

# torchrun gives these new values at every attempt.
_OF_THE_ATTEMPT = {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
# Reads by native code cannot be seen, nor those that go through the whole environment.
_UNSEEN_READS = (
    *("ATEN_", "CUDA_", "FSSPEC_", "GLOG_", "GOMP_", "GPUMEMD_LIBRARY", "KMP_", "MKL_", "OMP_"),
    *("OPENBLAS_", "PYTORCH_", "TORCH_", "TQDM_"),
)

# Told by gpumemd.resume how far the script has come.
observer: "Learner | Spare | None" = None


def environment_with(
    environment: dict[str, str], plan_path: str, pipe: int | None
) -> dict[str, str]:
    """The environment in which Python calls `start` before it runs its script."""
    python_path = environment.get("PYTHONPATH")
    hook = os.path.join(os.path.dirname(__file__), "hook")
    return environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, [hook, python_path])),
        plan.ORDERS: json.dumps(Orders(plan_path, python_path, pipe)),
    }


def take_orders() -> Orders:
    """Also hides the hook from the script and from its children."""
    orders = Orders(*json.loads(os.environ.pop(plan.ORDERS)))
    plan.change_environment({"PYTHONPATH": orders.python_path})
    return orders


def start(orders: Orders) -> None:
    """Returns when the script is to run."""
    global observer  # noqa: PLW0603
    if orders.pipe is None:
        stacks.listen(os.environ[plan.FOLDER])
        observer = Learner(orders.plan) if orders.plan else None
        return
    try:
        observer = Spare(orders)
    except BaseException:
        # Python would go on to run the script, beside the rank that is running it.
        sys.excepthook(*sys.exc_info())
        os._exit(1)


class Spare:
    """The constructor preloads, waits, and returns once this process is a rank."""

    def __init__(self, orders: Orders) -> None:
        assert orders.pipe is not None
        self._orders = orders
        self._process = os.getpid()
        self._started = time.time()
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        self._plan = Plan.load(orders.plan)
        self._reads: set[str] = set()
        self._files: dict[str, Any] = {}
        # For each top-level module, its origin and the search path on which it was found.
        self._found: dict[str, tuple[str, list[str]]] = {}
        os.set_inheritable(orders.pipe, False)
        with _marked_as_spare():
            index, refusal = self._preload()
            if not refusal:
                gc.collect()  # A full collection would otherwise be due while the script starts.
                _exchange_settings({"comm": "gpumemd-spare"})
                with open(orders.pipe) as pipe:
                    message = pipe.readline()
        if refusal:
            self._plan.before(index, refusal).save(orders.plan)
            self._execute(orders.pipe)
        if not message:  # The launcher has ended.
            os._exit(0)
        self._take_over(Takeover(*json.loads(message)))

    def _preload(self) -> tuple[int, str]:
        """Returns the first step that may not be made ahead of time and why, if there is one."""
        path = list(sys.path)
        in_front: list[str] = []
        behind: list[str] = []
        with _silenced(), _noting_reads(self._reads):
            for index, step in enumerate(self._plan.steps):
                sys.path[:] = given = [*in_front, *step.path, *behind]
                if refusal := self._make(step):
                    return index, refusal
                # What the library has added to the search path stays, at the same end.
                first = next((i for i, entry in enumerate(sys.path) if entry in given), 0)
                in_front[:0] = sys.path[:first]
                behind += [entry for entry in sys.path[first:] if entry not in given]
        sys.path[:] = [*in_front, *path, *behind]
        return 0, ""

    def _make(self, step: Step) -> str:
        """Returns why the step must be left to the script, or ""."""
        known, state = set(sys.modules), _shared_state(step)
        streams = sorted(set(step.streams) - set(plan.replaced_streams()))
        holders = _count_holders(streams)
        old = _peek(step.environment)
        plan.change_environment(step.environment)
        cpus = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, step.cpus)
            if step.module in plan.HASHES:
                module, function = plan.HASHES[step.module]
                getattr(importlib.import_module(module), function)()
            elif step.module != plan.START_CUDA:
                importlib.import_module(step.module)
            elif code := ctypes.CDLL("libcuda.so.1").cuInit(0):
                return f"cuInit has failed with code {code}"
        except BaseException as error:
            return f"its import has raised {error!r}"
        finally:
            os.sched_setaffinity(0, cpus)
        if both := sorted(step.environment.items() - _peek(step.environment).items(), key=str):
            return f"it sets {both[0][0]}, as the script does"
        plan.change_environment(old)
        if read := sorted(self._reads & _OF_THE_ATTEMPT):
            return f"it reads {read[0]}, which differs at each attempt"
        if _has_cuda_context():
            return "it takes GPU memory"
        if kept := [name for name, now in _count_holders(streams).items() if now > holders[name]]:
            return f"it keeps sys.{kept[0]}, which the script replaces before that import"
        after = _shared_state(step)
        if changed := [name for name in state if state[name] != after.get(name)]:
            return f"it changes {changed[0]}"
        return self._check_modules(sorted(set(sys.modules) - known), step)

    def _check_modules(self, names: list[str], step: Step) -> str:
        for name in names:
            path = plan.origin(sys.modules.get(name))
            if not path or name == "__mp_main__":
                continue
            version = _version_of(path)
            if not plan.is_library(name, path):
                if version is None or version[0] < self._started - 1:
                    return f"it imports {path}, which is the script's own"
                continue  # The library has just written it.
            self._files[path] = version
            if "." not in name:
                if self._plan.origins.get(name) != path:
                    return f"it imports another {name} than under the script"
                if _find(name, step.path) == path:
                    self._found[name] = path, step.path
        return ""

    def _take_over(self, takeover: Takeover) -> None:
        for descriptor, path in (1, takeover.stdout), (2, takeover.stderr):
            if path is not None:
                file = os.open(path, os.O_WRONLY | os.O_APPEND)
                os.dup2(file, descriptor)
                os.close(file)
        plan.change_environment(takeover.environment)
        self._environment |= {n: v for n, v in takeover.environment.items() if v is not None}
        if reason := self._why_stale(takeover):
            self._start_cold(reason)
        self._report(f"warm, but {self._plan.refusal}" if self._plan.refusal else "warm")
        stacks.listen(self._environment[plan.FOLDER])
        self._expected = [each for each in self._plan.writes if self._matters(each[0])]
        self._is_checking = True
        self._stop_writes = plan.watch_writes(self._note_write)

    def _why_stale(self, takeover: Takeover) -> str:
        if changed := sorted(filter(self._matters, takeover.environment)):
            return f"{changed[0]} has changed, and a library has read it"
        for path, outline in self._plan.outlines.items():
            if outline != plan.outline(path):
                return f"{path} has been edited among its imports"
        for path, version in self._files.items():
            if version != _version_of(path):
                return f"{path} has changed"
        importlib.invalidate_caches()
        for name, (path, search_path) in self._found.items():
            if (now := _find(name, search_path)) != path:
                return f"{name} is now {now or 'missing'}"
        return ""

    def _matters(self, variable: str) -> bool:
        return variable in self._reads or variable.startswith(_UNSEEN_READS)

    def _note_write(self, name: str, value: str | None) -> None:
        if os.getpid() == self._process and self._matters(name):
            if self._expected[:1] != [(name, value)]:
                self._start_cold(f"the script sets {name} otherwise than before")
            del self._expected[0]

    def note_resume(self) -> None:
        if self._is_checking and os.getpid() == self._process:
            self._is_checking = False
            self._stop_writes()
            if self._expected:
                self._start_cold(f"the script no longer sets {self._expected[0][0]}")

    def note_commit(self) -> None:
        """The plan still holds, so there is nothing to learn."""

    def _report(self, how: str) -> None:
        folder, rank = self._environment[plan.FOLDER], self._environment["RANK"]
        plan.write_file(os.path.join(folder, f"start.{rank}"), how)

    def _start_cold(self, reason: str) -> NoReturn:
        """To a script that has already begun, this is one more kill and restart."""
        self._report(f"cold, since {reason}")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._orders.plan)
        stacks.forget(self._environment[plan.FOLDER])
        self._execute(None)

    def _execute(self, pipe: int | None) -> NoReturn:
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                with contextlib.suppress(OSError):
                    os.set_inheritable(int(name), int(name) == pipe)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.chdir(self._folder)
        environment = environment_with(self._environment, self._orders.plan, pipe)
        os.execve(sys.executable, sys.orig_argv, environment)


def _peek(names: Iterable[str]) -> plan.Changes:
    return {name: os.environ.get(name) for name in names}


def _find(name: str, search_path: list[str]) -> str | None:
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    return None if spec is None else spec.origin


def _version_of(path: str) -> tuple[float, int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime, found.st_size, found.st_ino


def _shared_state(step: Step) -> dict[str, Any]:
    """What a script may have set before an import, and expects to find changed or kept after it."""
    state: dict[str, Any] = {"the working directory": os.getcwd()}
    if step.is_seeded:  # Lightning's import draws from it, which otherwise does no harm.
        state["Python's random generator"] = random.getstate()
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *rest = numpy_random.get_state()
        state["NumPy's random generator"] = key.tobytes(), rest
    if torch := sys.modules.get("torch"):
        state["PyTorch's random generator"] = torch.get_rng_state().tolist()
    if logging := sys.modules.get("logging"):
        state["the root logger"] = logging.root.level, list(logging.root.handlers)
    return state


def _count_holders(streams: list[str]) -> dict[str, int]:
    """A log handler is the usual one."""
    return {name: sys.getrefcount(vars(sys)[f"__{name}__"]) for name in streams}


def _has_cuda_context() -> bool:
    if (started := plan.started_cuda()) is None:
        return False
    driver, count = started
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    for device in range(count):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return True
    return False


@contextlib.contextmanager
def _noting_reads(reads: set[str]) -> Iterator[None]:
    """Notes the variables that are asked for by name, and not in a pass over all of them."""
    kind: Any = type(os.environ)
    get, iterate = kind.__getitem__, kind.__iter__
    lister = None

    def caller() -> tuple[int, Any]:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        return id(frame), frame.f_code

    def noting_iterate(environment: Any) -> Any:
        nonlocal lister
        lister = caller(), set(environment._data)
        return iterate(environment)

    def noting_get(environment: Any, name: Any) -> Any:
        who, key = caller(), environment.encodekey(name)
        if lister is not None and lister[0] == who and key in lister[1]:
            lister[1].remove(key)
        elif who[1].co_filename not in (__file__, plan.__file__):
            reads.add(os.fsdecode(name))
        return get(environment, name)

    kind.__getitem__, kind.__iter__ = noting_get, noting_iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, iterate


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """What the imports print was shown at the cold start, and would now break into the job's."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as null:
        for descriptor in saved:
            os.dup2(null.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


@contextlib.contextmanager
def _marked_as_spare() -> Iterator[None]:
    """Shows in `top` as a spare, and is the first to be killed if the node runs out of memory."""
    old = _exchange_settings({"comm": "gpumemd-preload", "oom_score_adj": "1000"})
    try:
        yield
    finally:
        _exchange_settings(old)


def _exchange_settings(values: dict[str, str]) -> dict[str, str]:
    """Writes files of /proc/self, as far as it may, and returns what they held."""
    old = {}
    for name, value in values.items():
        with contextlib.suppress(OSError):
            with open(f"/proc/self/{name}", errors="replace") as file:
                old[name] = file.read().strip()
            with open(f"/proc/self/{name}", "w") as file:
                file.write(value)
    return old
