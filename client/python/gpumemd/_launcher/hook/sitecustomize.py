"""Gets control of a rank after Python has started, and before it reads the script.

gpumemd-run puts this folder first in PYTHONPATH. Python itself then runs the script, so `__main__`,
`sys.argv`, `-m`, tracebacks and exit codes need no imitation.
"""

import importlib.util
import os
import sys


def _load(name: str) -> object:
    folder = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.util.spec_from_file_location(
        "_gpumemd_launcher", os.path.join(folder, "__init__.py")
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.{name}")


def _start() -> None:
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules[__name__]
    entry = _load("spare")
    orders = entry.take_orders()  # type: ignore[attr-defined]
    try:
        # The one that this file hides. If there is none, Python ignores the error.
        importlib.import_module(__name__)
    finally:
        entry.start(orders)  # type: ignore[attr-defined]


_start()
