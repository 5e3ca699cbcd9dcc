"""Runs the benchmarks, each beside its peer. docs/performance.md gives the method."""

import argparse
import gc
import importlib
import json
import logging
from pathlib import Path

import torch
from harness import Bench

# Each benchmark module beside this one names its sections in a SECTIONS of its own.
SECTIONS = {
    name: measure
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem != "run"
    for name, measure in getattr(importlib.import_module(path.stem), "SECTIONS", {}).items()
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--host", action="store_true", help="use the host even beside a GPU")
    parser.add_argument("--json", type=Path, help="write the figures to this file too")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    logging.getLogger("gpumemd").setLevel(logging.WARNING)

    bench = Bench("cuda" if torch.cuda.device_count() and not args.host else "cpu")
    print(f"Back end: {bench.device}. PyTorch {torch.__version__}. Shapes: GPT-2 {bench.size}.")
    # The daemon's overhead shows only while this process has not used the GPU.
    for name in sorted(SECTIONS, key=lambda name: name != "overhead"):
        if name in args.sections or not args.sections:
            print(name, flush=True)
            bench.section = name
            SECTIONS[name](bench)
            gc.collect()
            torch.cuda.empty_cache()
    if bench.device == "cuda":
        print(f"Measured on {torch.cuda.get_device_name()}.")
    if args.json:
        args.json.write_text(json.dumps(bench.rows, indent=1))


if __name__ == "__main__":
    main()
