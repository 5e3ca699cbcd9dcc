"""What the benchmarks share: timing, models, a private daemon and the report."""

import contextlib
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

sys.path.extend(
    str(Path(__file__).resolve().parents[1] / folder) for folder in ("examples", "tests/support")
)
from gpt2 import GPT2, SIZES
from private_daemon import running_daemon

# Read: weight, gradient and two moments. Written: all but the gradient.
ADAM_BYTES_PER_PARAMETER = 28


@dataclass
class Bench:
    device: str
    small: bool = False
    minutes: float = 5
    kills: int = 5
    section: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def size(self) -> str:
        """The model whose shapes are used."""
        return "tiny" if self.small else "large" if self.device == "cuda" else "124M"

    @property
    def full_size(self) -> bool:
        """Whether batches and rounds are as long as the documented figures need."""
        return self.device == "cuda" and not self.small

    def report(self, name: str, value: float, unit: str, note: str = "") -> None:
        self.rows.append({"section": self.section, "name": name, "value": value, "unit": unit})
        print(f"  {name:<58} {value:>10.2f} {unit:<9} {note}".rstrip(), flush=True)

    def model(self, size: str | None = None, device: str | None = None) -> GPT2:
        torch.manual_seed(0)
        with torch.device(device or self.device):
            return GPT2(SIZES["tiny" if self.small else size or self.size])

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def once(self, work: Callable[[], object]) -> float:
        """Wall milliseconds, from an idle device to an idle device."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return (time.perf_counter() - start) * 1e3

    def time(self, work: Callable[[], object], in_a_row: int = 1) -> float:
        """The median of 9, in milliseconds per call, after a warm-up."""

        def repeat() -> None:
            for _ in range(in_a_row):
                work()

        work()
        work()
        return statistics.median(self.once(repeat) for _ in range(9)) / in_a_row

    def copy_bandwidth(self) -> float:
        """In GB/s, counting reads and writes."""
        bits = 22 if self.small else 30 if self.device == "cuda" else 27
        source = torch.randn(1 << bits, device=self.device)
        target = torch.empty_like(source)
        bandwidth = 2 * source.nbytes / self.time(lambda: target.copy_(source), in_a_row=5) / 1e6
        self.report("device copy", bandwidth, "GB/s")
        return bandwidth


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def private_daemon() -> Iterator[None]:
    """Starts a daemon, and points this process and its children at it."""
    with running_daemon() as directory:
        os.environ["GPUMEMD_DIR"] = str(directory)
        yield
