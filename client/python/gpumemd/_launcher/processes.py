"""The processes of a launch: ranks, their spares, and a janitor that outlives the launcher."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpumemd._launcher import plan, spare

# Reads lists of process groups until the launcher has gone, however that came about. It then ends
# those of the last list, and removes the launch's folder. The folder's name is not on its command
# line, where `pkill -f gpumemd-run` would find it.
_JANITOR = """
trap '' HUP INT QUIT TERM USR1 USR2
while read -r line; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group" "$group"; done
rm -rf "$FOLDER" || { sleep 1; rm -rf "$FOLDER"; }
"""
_SPARES_FOR_AN_ATTEMPT = 3
_SECONDS_TO_DIE = 30.0


class _Command(NamedTuple):
    arguments: Sequence[str]
    environment: dict[str, str]
    is_redirected: tuple[bool, bool]


class _Spare(NamedTuple):
    process: "subprocess.Popen[bytes]"
    pipe: IO[str]
    command: _Command


class Processes:
    """`why_cold` says why there are no spares, or is empty."""

    def __init__(self, why_cold: str, is_python: bool) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpumemd-run-"))
        self.why_cold, self._is_python = why_cold, is_python
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "gpumemd-janitor"],
            env=os.environ | {"FOLDER": str(self.folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._ranks: set[int] = set()
        self._commands: dict[int, _Command] = {}
        self._spares: dict[int, _Spare] = {}
        self._spares_started: dict[int, int] = {}

    def start_rank(
        self, index: int, arguments: Sequence[str], environment: dict[str, str], *streams: Any
    ) -> tuple["subprocess.Popen[bytes]", str]:
        """`streams` are open files or None, for standard output and error.

        Returns the process, and why it starts cold if it is no spare.
        """
        stdout, stderr = streams
        command = _Command(arguments, environment, (stdout is not None, stderr is not None))
        self._commands[index] = command
        why_cold = self.why_cold or self._hand_over(index, command, streams)
        self._spares_started[index] = 0
        if not why_cold:
            process = self._spares.pop(index).process
        else:
            self._end_spare(index)
            if self._is_python:
                path = "" if self.why_cold else str(self._plan(index))
                environment = spare.environment_with(environment, path, None)
            process = subprocess.Popen(
                arguments, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
            )
        self.add_rank(process.pid)
        return process, why_cold

    def _hand_over(self, index: int, command: _Command, streams: Sequence[Any]) -> str:
        """Returns why no spare can become that rank, or ""."""
        waiting = self._spares.get(index)
        if waiting is None and not self._spares_started.get(index):
            return "no spare is started before an attempt's first commit"
        if waiting is None or waiting.process.poll() is not None:
            return "the spare has died"
        made_for = waiting.command
        if made_for._replace(environment=command.environment) != command:
            return "the rank's command has changed"
        changes = plan.difference(made_for.environment, command.environment)
        paths = (None if each is None else os.path.abspath(each.name) for each in streams)
        try:
            with waiting.pipe:
                waiting.pipe.write(json.dumps(plan.Takeover(changes, *paths)) + "\n")
        except BrokenPipeError:
            return "the spare has died"
        return ""

    def add_rank(self, process: int) -> None:
        self._ranks.add(process)
        self._tell_janitor()

    def forget_ended_ranks(self) -> None:
        """One may end long before the others, and its id could then be given to a stranger."""
        if ended := {each for each in self._ranks if not _exists(each) and not _exists(-each)}:
            self._ranks -= ended
            self._tell_janitor()

    def keep_spares(self) -> None:
        """Starts a spare for each rank that has a plan and no spare."""
        for index, command in self._commands.items():
            if index in self._spares and self._spares[index].process.poll() is not None:
                self._end_spare(index)
            is_wanted = self._spares_started[index] < _SPARES_FOR_AN_ATTEMPT
            if index not in self._spares and is_wanted and self._plan(index).exists():
                self._spares_started[index] += 1
                self._spares[index] = self._start_spare(index, command)
                self._tell_janitor()

    def _start_spare(self, index: int, command: _Command) -> _Spare:
        theirs, ours = os.pipe()
        stdout, stderr = (subprocess.DEVNULL if each else None for each in command.is_redirected)
        try:
            process = subprocess.Popen(
                command.arguments,
                env=spare.environment_with(command.environment, str(self._plan(index)), theirs),
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs],
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        return _Spare(process, open(ours, "w"), command)

    def _plan(self, index: int) -> Path:
        return self.folder / f"plan.{index}"

    def _end_spare(self, index: int) -> None:
        if (waiting := self._spares.pop(index, None)) is not None:
            _kill_group(waiting.process.pid)
            waiting.process.wait()
            waiting.pipe.close()
            self._tell_janitor()

    def end_spares(self) -> None:
        for index in list(self._spares):
            self._end_spare(index)

    def kill_ranks(self) -> None:
        """Also their children, such as a loader's workers, which torchrun leaves if a rank dies."""
        for process in self._ranks:
            _kill_group(process)

    def end_ranks(self) -> None:
        """Waits for their children too: a forked one holds the rank's GPU memory until it ends."""
        self.kill_ranks()
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while _are_dying(self._ranks) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._ranks.clear()
        self._tell_janitor()

    def _tell_janitor(self) -> None:
        groups = [*self._ranks, *(each.process.pid for each in self._spares.values())]
        assert self._janitor.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._janitor.stdin.write(f"{' '.join(map(str, groups))}\n".encode())

    def close(self) -> None:
        self.end_spares()
        self.end_ranks()
        self._janitor.communicate()


def _exists(process: int) -> bool:
    """A negative id is that of a group."""
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _are_dying(groups: set[int]) -> bool:
    """Whether a process of those killed groups has yet to end.

    It reaps the ranks' orphans, which are the launcher's children if it is a container's first
    process.
    """
    groups = {group for group in groups if _exists(-group)}
    is_any_left = False
    for folder in Path("/proc").glob("[0-9]*") if groups else ():
        with contextlib.suppress(OSError):
            if os.getpgid(process := int(folder.name)) in groups:
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                state, threads = fields[0], int(fields[17])
                if state != b"Z" or threads > 1:
                    is_any_left = True
                elif process not in groups:  # torchrun reaps the ranks themselves.
                    os.waitpid(process, os.WNOHANG)
    return is_any_left


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
