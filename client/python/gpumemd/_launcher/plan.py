"""What a rank has imported, in what order and under which settings, for a spare to repeat."""

import ctypes
import json
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

# Set for every rank: the attempt's folder, in which ranks and launcher leave files for each other.
FOLDER = "GPUMEMD_RUN_FOLDER"
# Set only until the hook has read it: `Orders`, as JSON.
ORDERS = "GPUMEMD_RUN_ORDERS"
# A step that starts the driver. That makes no context, and so takes none of a GPU's memory.
START_CUDA = "CUDA's driver"
# Steps that call a function, by its module and name. Each hashes its library's files and keeps the
# result, which takes most of a compilation that finds its code in the cache on disk.
HASHES = {
    "PyTorch's hash": ("torch._inductor.codecache", "torch_key"),
    "Triton's hash": ("triton.runtime.cache", "triton_key"),
}

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# None stands for a variable that is not set.
Changes = dict[str, str | None]


class Orders(NamedTuple):
    """What the launcher tells a new process."""

    plan: str  # The path of this rank's plan, or "" if there are to be no spares.
    python_path: str | None  # PYTHONPATH, as the script is to see it.
    pipe: int | None = None  # A spare reads its `Takeover` there.


class Takeover(NamedTuple):
    """Makes a spare a rank."""

    environment: Changes
    stdout: str | None
    stderr: str | None


class Step(NamedTuple):
    """An import of a library that was not part of another library's import."""

    module: str
    environment: Changes  # What the script had changed by then.
    path: list[str]
    cpus: list[int]  # Its affinity, by which libraries size their pools of threads.
    is_seeded: bool  # Whether the script had seeded Python's generator.
    streams: list[str]  # What `replaced_streams` gave.


class Plan(NamedTuple):
    steps: list[Step]
    # Each change that the script made to its environment before it called `resume`.
    writes: list[tuple[str, str | None]]
    # Where each top-level module came from.
    origins: dict[str, str]
    # The `outline` of each of the script's own files.
    outlines: dict[str, str | None]
    # Why the steps end early, if they do.
    refusal: str = ""

    @classmethod
    def load(cls, path: str) -> "Plan":
        with open(path) as file:
            steps, writes, *rest = json.load(file)
        return cls([Step(*each) for each in steps], [tuple(each) for each in writes], *rest)

    def save(self, path: str) -> None:
        write_file(path, json.dumps(self))

    def before(self, index: int, reason: str) -> "Plan":
        """Later steps go too, since libraries must be imported in the script's order."""
        refusal = f"{self.steps[index].module} is not preloaded, since {reason}"
        return self._replace(steps=self.steps[:index], refusal=refusal)


def write_file(path: str, text: str) -> None:
    """A reader finds all of the text, or no file."""
    partial = f"{path}.{os.getpid()}"
    with open(partial, "w", errors="backslashreplace") as file:
        file.write(text)
    os.rename(partial, path)


def change_environment(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def difference(old: dict[str, str], new: dict[str, str]) -> Changes:
    return {name: new.get(name) for name in old.keys() | new if old.get(name) != new.get(name)}


def replaced_streams() -> list[str]:
    """Which of `sys.stdout` and `sys.stderr` are no longer Python's own."""
    return [
        name for name in ("stdout", "stderr") if vars(sys)[name] is not vars(sys)[f"__{name}__"]
    ]


def origin(module: Any) -> str:
    """Its file or folder, or "" if it has none. This does not wake a lazy module."""
    try:
        names = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return ""
    found = names.get("__file__")
    if not found and names.get("__spec__") is not None:
        folders = names["__spec__"].submodule_search_locations
        found = next(iter(getattr(folders, "_path", ())), "")
    return found if isinstance(found, str) and os.path.isabs(found) else ""


def is_library(name: str, path: str) -> bool:
    """Whether a module is installed, and not the script's own. One without a file is installed."""
    is_module = sys.orig_argv[2] == "-m"  # The command is `python -u [-m] SCRIPT`.
    if name == "__main__" or (is_module and _top(name) == _top(sys.orig_argv[3])):
        return False
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return not path or installed or path.startswith((_PACKAGE, _STANDARD_LIBRARY))


def _top(name: str) -> str:
    return name.partition(".")[0]


def is_importing_library() -> bool:
    """Whether the caller runs as part of a library's import."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        names = frame.f_globals
        is_body = frame.f_code.co_name == "<module>" and names.get("__spec__") is not None
        if is_body and is_library(names["__name__"], names.get("__file__") or ""):
            return True
        frame = frame.f_back
    return False


def outline(path: str) -> str | None:
    """The part of a source file that can decide how libraries are imported.

    That is all down to its last top-level import, and each later line that imports, or names the
    environment or the search path. It is None for a file that cannot be read.
    """
    try:
        with open(path, errors="replace") as file:
            text = file.read()
    except OSError:
        return None
    end = max((m.end() for m in re.finditer(r"(?m)^(import|from) .*", text)), default=0)
    words = re.compile(r"\bimport\b|\benviron\b|putenv|sys\.(path|modules)")
    return "\n".join([text[:end], *filter(words.search, text[end:].splitlines())])


def watch_writes(on_write: Callable[[str, str | None], None]) -> Callable[[], None]:
    """Reports changes to `os.environ` that no library's import makes. Call the result to stop."""
    put, unset = os.putenv, os.unsetenv
    is_on = True

    def note(name: Any, value: Any) -> None:
        if is_on and not is_importing_library():
            on_write(os.fsdecode(name), None if value is None else os.fsdecode(value))

    def putenv(name: Any, value: Any, /) -> None:
        put(name, value)
        note(name, value)

    def unsetenv(name: Any, /) -> None:
        unset(name)
        note(name, None)

    def stop() -> None:
        nonlocal is_on
        is_on = False
        if (os.putenv, os.unsetenv) == (putenv, unsetenv):
            os.putenv, os.unsetenv = put, unset

    os.putenv, os.unsetenv = putenv, unsetenv
    return stop


def started_cuda() -> tuple[ctypes.CDLL, int] | None:
    """The driver and its number of GPUs, if this process has started it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    count = ctypes.c_int()
    return None if driver.cuDeviceGetCount(ctypes.byref(count)) else (driver, count.value)
