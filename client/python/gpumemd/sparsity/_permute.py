"""Searches each of a model's spaces for a better order, and moves its tensors into it."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gpumemd.errors import Error
from gpumemd.sparsity import _analysis, _layers, _modules, _optimizers
from gpumemd.sparsity._checks import Check
from gpumemd.sparsity._layers import Layer
from gpumemd.sparsity._report import Report
from gpumemd.sparsity._search import SearchSettings, search_channel_order
from gpumemd.sparsity._spaces import Binding, Space

_SHARED = "another model shares a layer"
_OTHER_INPUTS = "give other example_inputs, or none"
_DECLARE = "on every rank, call ASP.init_model_for_pruning on that model too; or make it afterwards"


class _ProgressBar:
    """On stderr, once a search has taken a second. In a log, a line for each tenth."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._start, self._last = shown, time.monotonic(), ""
        self._terminal = shown and sys.stderr.isatty()

    def update(self, done: float) -> None:
        if not self._shown or time.monotonic() - self._start < 1:
            return
        done = done if self._terminal else int(done * 10) / 10
        line = f"gpumemd: permuting channels [{'#' * int(done * 30):<30}] {done:4.0%}"
        if line != self._last:
            print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)
            self._last = line

    def close(self) -> None:
        if self._terminal and self._last:
            print(file=sys.stderr)


@dataclass
class _Task:
    """A space, and where it lies in each weight that is pruned along it."""

    space: Space
    readers: list[tuple[Binding, int]] = field(default_factory=list)

    def matrix(self) -> torch.Tensor:
        size = self.space.size
        parts = [b.columns(b.tensor.detach())[:, start : start + size] for b, start in self.readers]
        return torch.cat([part.to("cpu", torch.float32) for part in parts])

    def cost(self) -> float:
        return sum(b.tensor.numel() for b, _ in self.readers) * self.space.block


def _why_fixed(space: Space, repeat: int, start: int) -> str:
    if space.pinned:
        return space.pinned
    if repeat > 1:
        return "each channel fills several columns"
    if space.block % 4 or space.block < 8 or start % 4:
        return f"they may move only within runs of {space.block}"
    return ""


class Permutation:
    """One permutation of a dense model, which leaves what it computes unchanged."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        optimizers: Sequence[Any],
        shared: Sequence[torch.Tensor],
        declared: set[torch.Tensor],
        inputs: Any,
    ) -> None:
        """The model's outputs for `inputs` are checked.

        Other models read the `shared` tensors. Those of initialised models are `declared`, and
        every rank has such a model; any other may exist on this rank alone.
        """
        self._check = Check(model, inputs)
        self._model, self._layers = model, layers
        self._optimizers = [(o, _optimizers.trained_by(o)) for o in optimizers]
        analysis = _analysis.Analysis(model)
        self._bindings, self._assumed_flat = analysis.bindings, analysis.rules.assumed_flat
        self._orders: dict[Space, torch.Tensor] = {}
        self._dropped: dict[Space, str] = {}  # Why an order that was found is not used.
        for module in self._assumed_flat & self._check.not_flat:
            self._bindings.pin_all(_analysis.tensors_of(module), "a batch norm reads [N, C, L]")
        own = {layer.weight for layer in layers}
        for module in model.modules():
            for key, weight in module.named_parameters(recurse=False):
                if _layers.mask_key(key) in module._buffers and weight not in own:
                    self._bindings.pin(weight, "a weight has the mask of another pruning")
        self._doubtful = set(shared) - declared if self._has_other_ranks() else set()
        self._bindings.pin_all([t for t in shared if t not in self._doubtful], _SHARED)
        for optimizer, trained in self._optimizers:
            unmovable = [p for p in trained if not _optimizers.can_edit_state(optimizer, p)]
            self._bindings.pin_all(unmovable, f"{type(optimizer).__name__}'s state cannot be moved")

    def _inputs_of(self, layer: Layer) -> Binding | None:
        return self._bindings.of.get(layer.weight, {}).get(layer.dim)

    def _tasks(self) -> list[_Task]:
        tasks: dict[Space, _Task] = {}
        for binding in filter(None, map(self._inputs_of, self._layers)):
            for space, repeat, start in binding.parts():
                if not _why_fixed(space, repeat, start):
                    tasks.setdefault(space, _Task(space)).readers.append((binding, start))
        return list(tasks.values())

    def _search(self, settings: SearchSettings, bar: _ProgressBar) -> None:
        tasks = self._tasks()
        start, total, spent = time.monotonic(), sum(task.cost() for task in tasks), 0.0
        for task in tasks:
            space, device = task.space, task.readers[0][0].tensor.device
            blocks = torch.split(task.matrix(), space.block, dim=1)
            cost, orders = task.cost() / len(blocks), []
            for number, block in enumerate(blocks):
                seconds = settings.seconds
                if seconds is not None:
                    left = max(0.0, seconds - (time.monotonic() - start))
                    seconds = left * cost / max(cost, total - spent)
                order = torch.arange(space.block, device="cpu")
                if seconds != 0:
                    order = search_channel_order(
                        block,
                        seed=settings.seed,
                        effort=settings.effort,
                        seconds=seconds,
                        device=device,
                        progress=lambda x, a=spent, b=cost: bar.update((a + x * b) / total),  # type: ignore[misc]
                    ).order
                orders.append(order + number * space.block)
                spent += cost
                bar.update(spent / total)
            self._orders[space] = torch.cat(orders)

    def _agree(self, group: Any) -> None:
        """A clock gives each rank its own orders, so all take the first rank's."""
        orders = [list(self._orders.values())]
        source = 0 if group is None else torch.distributed.get_global_rank(group, 0)
        torch.distributed.broadcast_object_list(orders, source, group)
        self._orders = dict(zip(self._orders, orders[0], strict=True))

    def _move(self, orders: dict[Space, torch.Tensor]) -> None:
        for tensor, bindings in self._bindings.of.items():
            moves = [
                (b, index) for b in bindings.values() if (index := b.index(orders)) is not None
            ]
            if not moves:
                continue

            moved: set[torch.Tensor] = set()  # A wrapper may share state with its optimizer.

            def move(
                _key: str, follower: torch.Tensor, moves: Any = moves, moved: Any = moved
            ) -> None:
                for binding, index in () if follower in moved else moves:
                    binding.permute(follower, index)
                moved.add(follower)

            for optimizer, trained in self._optimizers:
                if tensor in trained:
                    _optimizers.edit_state(optimizer, tensor, move)
            move("weight", tensor)
            if tensor.grad is not None:
                gradient = tensor.grad.to_dense()
                move("gradient", gradient)
                tensor.grad = gradient.to_sparse(1) if tensor.grad.is_sparse else tensor.grad

    def _tolerance(self) -> float:
        """What summing in another order explains. TF32 rounds as fp16 does."""
        rounding = max(torch.finfo(layer.weight.dtype).eps for layer in self._layers)
        return max(8 * rounding, 4e-3 if self._layers[0].weight.is_cuda else 1e-4)

    def _has_other_ranks(self) -> bool:
        dist = torch.distributed
        launched = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return launched or any(hasattr(optimizer, "no_sync") for optimizer, _ in self._optimizers)

    def _drop(self, spaces: list[Space], reason: str, remedy: str = _OTHER_INPUTS) -> None:
        """For a reason that another rank may not have."""
        if spaces and self._has_other_ranks():
            raise Error(
                f"nothing was pruned, since the ranks might permute differently: {reason}; {remedy}"
            )
        for space in spaces:
            self._orders.pop(space, None)
            self._dropped[space] = reason

    def _drop_doubtful(self) -> None:
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            for binding in self._bindings.of.get(tensor, {}).values():
                spaces = [space for space, _, _ in binding.parts() if space in self._orders]
                if tensor in self._doubtful:
                    self._drop(spaces, f"another model shares {name!r}", _DECLARE)
                elif tensor not in self._check.used:
                    self._drop(spaces, f"example_inputs never reach {name!r}")

    def run(self, settings: SearchSettings, group: Any, show_progress: bool) -> None:
        bar = _ProgressBar(show_progress)
        try:
            self._search(settings, bar)
        finally:
            bar.close()
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if settings.seconds is not None and distributed:
            self._agree(group)
        self._orders = {
            space: order for space, order in self._orders.items() if (order.diff() != 1).any()
        }
        self._drop_doubtful()
        if not self._orders:
            return
        self._move(self._orders)
        holds = False
        try:
            holds = self._check.holds(self._tolerance())
        finally:
            if not holds:
                self._move({space: order.argsort() for space, order in self._orders.items()})
        if not holds:
            self._drop(list(self._orders), "it changed the output for example_inputs")
        for module in self._assumed_flat:
            checked = _modules.check_flat_input in module._forward_pre_hooks.values()
            if not checked and any(map(self.moved, _analysis.tensors_of(module))):
                module.register_forward_pre_hook(_modules.check_flat_input)

    def moved(self, tensor: torch.Tensor) -> bool:
        bindings = self._bindings.of.get(tensor, {}).values()
        return any(binding.index(self._orders) is not None for binding in bindings)

    def describe(self, report: Report) -> None:
        for layer in self._layers:
            row, binding = report.layers[layer.name], self._inputs_of(layer)
            row.permuted = binding is not None and binding.index(self._orders) is not None
            if binding is None:
                row.permutation_note = self._bindings.why_pinned(layer.weight) or "no trace uses it"
            elif not row.permuted:
                reasons = (_why_fixed(*p) or self._dropped.get(p[0]) for p in binding.parts())
                row.permutation_note = next(filter(None, reasons), "no better order was found")
