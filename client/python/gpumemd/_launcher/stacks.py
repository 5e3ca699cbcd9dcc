"""Gets the Python stacks of a rank, even if it is stuck in native code."""

import contextlib
import faulthandler
import glob
import os
import signal
import time

# A real-time signal, since scripts and schedulers use SIGUSR1 and SIGUSR2.
_SIGNAL = signal.SIGRTMIN + 9


def listen(folder: str) -> None:
    """Called in a rank. The file's presence tells the launcher that the signal is safe to send."""
    path = os.path.join(folder, f"stack.{os.environ.get('RANK', '0')}.{os.getpid()}")
    if not os.path.exists(path):
        file = os.open(f"{path}-new", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(_SIGNAL, file, all_threads=True)
        os.rename(f"{path}-new", path)


def forget(folder: str) -> None:
    """Called in a rank before it runs `exec`, which removes the signal's handler."""
    for path in glob.glob(os.path.join(glob.escape(folder), f"stack.*.{os.getpid()}")):
        os.unlink(path)


def collect(folder: str, seconds: float) -> dict[int, str]:
    """Returns what each rank that listens has written within that time."""
    asked = []
    for path in glob.glob(os.path.join(glob.escape(folder), "stack.*[0-9]")):
        rank, process = map(int, path.rsplit(".", 2)[1:])
        if _has_open(process, path):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, _SIGNAL)
                asked.append((rank, path))
    time.sleep(seconds)
    found: dict[int, str] = {}
    for rank, path in asked:
        with open(path, errors="replace") as file:
            found[rank] = found.get(rank, "") + file.read()
    return found


def _has_open(process: int, path: str) -> bool:
    """Otherwise the id may be another process's by now, or that of a container's namespace."""
    for descriptor in glob.glob(f"/proc/{process}/fd/*"):
        with contextlib.suppress(OSError):
            if os.path.samefile(descriptor, path):
                return True
    return False
