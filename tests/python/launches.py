"""Runs gpumemd-run as a user does, and finds every process that it has started."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

PATIENCE = 180
COMMAND = (sys.executable, "-m", "gpumemd.run")


def eventually(find, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return found


def processes_with(text):
    """The names of the live processes that were started with it in their environment, by id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if text.encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "comm").read_text().strip()
    return found


class Launch:
    """A `with` block ends whatever is left of it."""

    def __init__(self, folder, *arguments, command=COMMAND, stderr=None, **variables):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._log = folder / f"{self._mark}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=folder,
                env=os.environ | variables | {"TEST_LAUNCH": self._mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=stderr or log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.process.wait()

    def processes(self):
        return processes_with(self._mark)

    def spares(self):
        return [process for process, name in self.processes().items() if name == "gpumemd-spare"]

    def output(self):
        return self._log.read_text()

    def lines(self, pattern=""):
        """What the launcher itself has said that begins with it."""
        return re.findall(rf"(?m)^gpumemd-run: ({pattern}.*)", self.output())

    def wait_for(self, find):
        def found():
            has_ended = self.process.poll() is not None
            result = find()
            assert result or not has_ended, self.output()
            return result

        return eventually(found, self.output)

    def stopped_at(self, place, ranks):
        """The processes of launched_job.py's ranks, once all have stopped there."""
        markers = [self.folder / f"{place}.{rank}" for rank in ranks]
        self.wait_for(lambda: all(marker.exists() for marker in markers))
        return [int(marker.read_text()) for marker in markers]

    def wait_for_spares(self, count):
        self.wait_for(lambda: len(self.spares()) == count)

    def end(self, status, but=()):
        """Waits for that exit status, and until only processes with the names `but` are left."""
        assert self.process.wait(PATIENCE) == status, self.output()
        eventually(lambda: set(self.processes().values()) <= set(but), self.processes)
