"""Starts a daemon of one's own, for the tests and the benchmarks."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path


@contextlib.contextmanager
def running_daemon(
    bin_dir: Path | None = None, env: Mapping[str, str] | None = None, check_stop: bool = True
) -> Iterator[Path]:
    """Yields the directory of a new daemon. However the block ends, it frees all its pools.

    Args:
        bin_dir: The folder of gpumemctl. By default it is looked for on the path.
        env: The daemon's environment, if not this process's.
        check_stop: Whether it is an error if the daemon cannot be stopped.
    """
    program = "gpumemctl" if bin_dir is None else bin_dir / "gpumemctl"
    # TMPDIR and pytest's own folders can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="gpumemd-test-", dir="/tmp") as directory:

        def control(*words: str, check: bool) -> None:
            command = [program, *words, "--dir", directory]
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=check)

        control("up", check=True)
        try:
            yield Path(directory)
        finally:
            control("down", "--force", check=check_stop)
