"""What the launcher needs of the node's daemon."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from gpumemd import _native
from gpumemd.errors import Error
from gpumemd.pool import open_pool


def answers() -> bool:
    try:
        _native.connect().release()
    except Error as error:
        if error.code != "UNAVAILABLE":
            raise
        return False
    return True


def start(directory: str | None = None) -> str:
    """Returns its directory, which by default is the one that `gpumemctl up` chooses."""
    return str(_control("up", *([f"--dir={directory}"] if directory else []))["directory"])


def own_directory() -> str | None:
    """The running daemon's directory, unless restarting it is for systemd or another user to do."""
    try:
        node = _control("status")["node"]
        is_own = os.stat(node["directory"]).st_uid == os.geteuid()
    except (Error, OSError):
        return None
    return str(node["directory"]) if is_own and node["descriptorStore"] != "systemd" else None


def has_lost(job: str, rank: int) -> bool:
    """Whether the daemon answers, and has no pools of that rank."""
    try:
        open_pool(
            f"{job}.rank{rank}.copies" if rank else f"{job}.copies", "host", read_only=True
        ).close()
    except Error as error:
        return error.code == "NOT_FOUND"
    return False


def write_snapshot(job: str, path: str) -> int:
    """Returns the step that it has written. All of the job's ranks must be on this node."""
    return int(_control("snapshot", "--", job, path).get("step", 0))


def _control(command: str, *arguments: str) -> Any:
    # In a session of its own, so that a signal to the launcher's group leaves it to finish.
    done = subprocess.run(
        [*_gpumemctl(), command, "--json", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        start_new_session=True,
    )
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines()
        raise Error(lines[-1] if lines else f"gpumemctl has ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def _gpumemctl() -> list[str]:
    """The wheel's, or else the one that was built with the library, or else the one on PATH."""
    if (Path(__file__).parents[1] / "bin/gpumemctl").exists():
        # With the launcher's search path, since -c would put the working directory first.
        code = f"import sys; sys.path[:] = {sys.path!a}; from gpumemd._programs import gpumemctl"
        return [sys.executable, "-c", f"{code}; gpumemctl()"]
    library = Path(_native.library._name)
    beside = [str(library.parent.parent / "bin")] if library.is_absolute() else []
    program = shutil.which("gpumemctl", path=os.pathsep.join([*beside, *os.get_exec_path()]))
    if program is None:
        raise Error("gpumemctl is not on PATH; install gpumemd's wheel or its Debian package")
    return [program]
