"""The commands that pip installs. Each becomes the program of its name inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _nccl_from_pypi() -> Path | None:
    """The NCCL that came with PyTorch, which is not on the loader's path."""
    candidates = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    return next((path.absolute() for path in candidates if os.path.isfile(path)), None)


def _become(name: str) -> NoReturn:
    if not os.environ.get("GPUMEMD_NCCL_LIBRARY") and (nccl := _nccl_from_pypi()):
        os.environ["GPUMEMD_NCCL_LIBRARY"] = str(nccl)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).with_name("bin") / name)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{name}: cannot run {program}: {error.strerror}; install gpumemd again")


def gpumemd() -> NoReturn:
    _become("gpumemd")


def gpumemctl() -> NoReturn:
    _become("gpumemctl")
