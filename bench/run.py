"""Runs the benchmarks, each beside its peer. docs/performance.md gives the method."""

import argparse
import importlib
import json
import logging
import sys
import time
import traceback
from pathlib import Path

import torch
from harness import Bench, free_memory

# Each benchmark module beside this one names its sections in a SECTIONS of its own.
SECTIONS = {
    name: measure
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem != "run"
    for name, measure in getattr(importlib.import_module(path.stem), "SECTIONS", {}).items()
}

# These measure the GPU's used memory, which whatever ran before them would add to.
FIRST = ["overhead", "training-large"]


def run_section(bench: Bench, name: str) -> bool:
    """Returns whether it ran to its end."""
    print(name)
    bench.section = name
    start = time.monotonic()
    try:
        free_memory()
        SECTIONS[name](bench)
    except Exception:
        traceback.print_exc()
        return False
    print(f"  The section took {time.monotonic() - start:.0f} s.")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--host", action="store_true", help="use the host even beside a GPU")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the sections")
    parser.add_argument("--json", type=Path, help="write the figures to this file too")
    parser.add_argument("--minutes", type=float, default=5, help="of goodput's killed run")
    parser.add_argument(
        "--kills", type=int, default=5, help="for each figure of the restart sections"
    )
    args = parser.parse_args()
    if args.minutes <= 0 or args.kills < 1:
        parser.error("--minutes and --kills must be positive")
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    logging.getLogger("gpumemd").setLevel(logging.WARNING)
    sys.stdout.reconfigure(line_buffering=True)

    device = "cuda" if torch.cuda.device_count() and not args.host else "cpu"
    bench = Bench(device, args.small, args.minutes, args.kills)
    print(f"Back end: {bench.device}. PyTorch {torch.__version__}. Shapes: GPT-2 {bench.size}.")
    chosen = args.sections or list(SECTIONS)
    failed = []
    for name in dict.fromkeys([*(name for name in FIRST if name in chosen), *chosen]):
        if not run_section(bench, name):
            failed.append(name)
        if args.json:
            args.json.write_text(json.dumps(bench.rows, indent=1))
    if bench.device == "cuda":
        print(f"Measured on {torch.cuda.get_device_name()}.")
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
