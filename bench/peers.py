"""Times an optimizer beside its peers, and says whether it meets its targets."""

import gc
import importlib
import math
import statistics
import subprocess
import traceback
from collections.abc import Callable, Mapping
from types import ModuleType

import torch
from harness import Bench
from shapes import Shapes

Step = Callable[[], object]
# Makes an optimizer with parameters of its own, and returns its step and those.
Build = Callable[[], tuple[Step, list[torch.Tensor]]]
Timer = Callable[[Bench, Build], float]

ROUND_MS = 100
MOST_CALLS = 25


def optional(module: str, package: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except Exception as error:
        print(f"  {package} from PyPI is left out: {error!r}")
        return None


def in_a_row(bench: Bench, build: Build) -> float:
    """Milliseconds a call: the median of 5 rounds of calls in a row."""
    step, _ = build()
    step()
    step()
    fewest = 3 if bench.device == "cuda" else 1
    calls = min(max(int(ROUND_MS / bench.once(step)), fewest), MOST_CALLS)

    def repeat() -> None:
        for _ in range(calls):
            step()

    return statistics.median(bench.once(repeat) for _ in range(5)) / calls


def after_backward(bench: Bench, build: Build, calls: int) -> float:
    """Milliseconds a call, on gradients that autograd has just made: the median of 7 rounds.

    Each of the calls in a row goes to an optimizer of its own, so no backward pass lies between.
    """
    steps, lists = zip(*[build() for _ in range(calls)], strict=True)
    parameters = [parameter for listed in lists for parameter in listed]
    sources = [parameter.grad for parameter in parameters]
    times = []
    for _ in range(2 + 7):
        # While the last gradients live, the new ones must get other addresses.
        last = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        torch.autograd.backward(parameters, sources)
        del last
        times.append(bench.once(lambda: [step() for step in steps]))
    return statistics.median(times[2:]) / calls


class Contest:
    """One section's cases. A case that fails is reported, and the others go on."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self._bandwidth = bench.copy_bandwidth()
        self._model = ""
        self._shapes: Shapes = []
        self._elements = 0
        self._times: dict[str, float] = {}
        self._failed: list[str] = []

    def start(self, model: str, shapes: Shapes) -> None:
        """The cases that follow use these shapes."""
        self._model, self._shapes, self._times = model, shapes, {}
        self._elements = sum(map(math.prod, shapes))
        print(f" {model}: {len(shapes)} tensors, {self._elements / 1e6:.1f}M parameters")

    def peer(
        self,
        name: str,
        make: Callable[[list[torch.Tensor]], Step],
        dtype: torch.dtype = torch.float32,
        timer: Timer = in_a_row,
    ) -> None:
        if ms := self._time(name, make, dtype, timer):
            self._report(name, ms, "ms")

    def ours(
        self,
        name: str,
        make: Callable[[list[torch.Tensor]], Step],
        against: Mapping[str, float | None],
        dtype: torch.dtype = torch.float32,
        timer: Timer = in_a_row,
        bytes_each: float = 0,
        copy_target: float | None = None,
    ) -> None:
        """`against` has the peers' names, each with the speed-up that is the target, if any."""
        ms = self._time(name, make, dtype, timer)
        if not ms:
            self._failed.append(f"{self._model}: {name}")
            return
        self._report(name, ms, "ms")
        if bytes_each:
            share = self._elements * bytes_each / self._bandwidth / ms / 1e4
            self._ratio(name, f"of copy, at {bytes_each:g} B a parameter", share, "%", copy_target)
        for peer, target in against.items():
            if peer in self._times:
                self._ratio(name, f"against {peer}", self._times[peer] / ms, "x", target)

    def from_cpp(self, name: str, rule: str, peer: str) -> None:
        """Times optimizer_bench on these shapes."""
        listing = "".join(f"{shape[0]} {math.prod(shape[1:])}\n" for shape in self._shapes)
        command = ["optimizer_bench", rule, self.bench.device]
        ms = float(subprocess.check_output(command, input=listing, text=True))
        self._report(name, ms, "ms")
        if peer in self._times:
            self._ratio(name, f"against {peer}", self._times[peer] / ms, "x", None)

    def finish(self) -> None:
        if self._failed:
            raise RuntimeError(f"these cases failed: {'; '.join(self._failed)}")

    def _time(
        self,
        name: str,
        make: Callable[[list[torch.Tensor]], Step],
        dtype: torch.dtype,
        timer: Timer,
    ) -> float | None:
        parameters: list[torch.Tensor] = []

        def build() -> tuple[Step, list[torch.Tensor]]:
            own = self._parameters(dtype)
            parameters.extend(own)
            return make(own), own

        # The cache is kept: the driver clears freed memory while the next case is timed.
        gc.collect()
        try:
            ms = timer(self.bench, build)
            with torch.no_grad():
                if not torch.stack(torch._foreach_norm(parameters)).isfinite().all():
                    raise ArithmeticError("the weights are no longer finite")
        except Exception as error:
            traceback.print_exc(limit=-3)
            print(f"  {name} FAILED: {type(error).__name__}")
            return None
        self._times[name] = ms
        return ms

    def _parameters(self, dtype: torch.dtype) -> list[torch.Tensor]:
        torch.manual_seed(0)
        made: list[torch.Tensor] = []
        for shape in self._shapes:
            weight = torch.empty(shape, dtype=dtype, device=self.bench.device)
            made.append(torch.nn.Parameter(weight.normal_(std=0.02)))
            made[-1].grad = torch.empty_like(weight).normal_(std=0.01)
        return made

    def _ratio(self, case: str, name: str, value: float, unit: str, target: float | None) -> None:
        note = f"target {target:g}: {'met' if value >= target else 'MISSED'}" if target else ""
        self._report(f"  {name}", value, unit, note)
        self.bench.rows[-1] |= {"name": f"{case} / {name}", "target": target}

    def _report(self, name: str, value: float, unit: str, note: str = "") -> None:
        self.bench.report(name, value, unit, note)
        self.bench.rows[-1]["model"] = self._model
