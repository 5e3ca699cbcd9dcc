"""Gives a successor's DistributedDataParallel the buckets that its predecessor's had.

DDP regroups its buckets after its first backward pass, by the order in which the gradients came.
At three ranks or more, the buckets decide the order of the sums and so their rounding. A
communication hook may also keep state for each bucket. A job therefore notes that order, and a
successor replays it with zeros before it trains.
"""

import functools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpumemd._resume import ddp_hooks

_OTHER_MODES = (
    *("find_unused_parameters", "static_graph", "mixed_precision"),
    *("_use_python_reducer", "_delay_all_reduce_params"),
)


def _regroups(module: Any) -> bool:
    """Whether it is a DDP that regroups in the way described above, and where that matters."""
    if not isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return False
    return (
        (module.process_group.size() > 2 or bool(ddp_hooks.states_of(module)))
        and not any(vars(module).get(name) for name in _OTHER_MODES)
        and not any(vars(each).get("sparse") is True for each in module.modules())
    )


class BucketOrder:
    """`order` has the parameters' indices once all have had a gradient, and is empty before."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._parameters = [each for each in ddp._module_parameters if each.requires_grad]
        self._arrivals: dict[int, None] = {}
        self._hooks: list[Any] = []
        self.order = b""

    def watch(self) -> None:
        for index, parameter in enumerate(self._parameters if not self.order else ()):
            note = functools.partial(self._note, index)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(note))

    def _note(self, index: int, _parameter: torch.Tensor) -> None:
        if not self.order and self._ddp.require_forward_param_sync:  # Which no_sync turns off.
            self._arrivals[index] = None
            if len(self._arrivals) == len(self._parameters):
                self.order = array("I", self._arrivals).tobytes()

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def replay(self, order: bytes) -> None:
        """Collective. Call it before restoring the state, which gradient hooks may change."""
        indices, reducer = array("I", order), self._ddp.reducer
        if sorted(indices) != list(range(len(self._parameters))):
            return
        self.order = order
        # This DDP may have seen a backward pass already.
        if self._ddp._has_rebuilt_buckets or reducer._rebuild_buckets():
            self._ddp._has_rebuilt_buckets = True
            return
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        for index in indices:
            self._parameters[index].backward(torch.zeros_like(self._parameters[index]))
        for parameter in self._parameters:
            parameter.grad = None


def orders_of(modules: Iterable[torch.nn.Module]) -> list[BucketOrder]:
    return [BucketOrder(module) for module in modules if _regroups(module)]


def capture(orders: Sequence[BucketOrder]) -> list[bytes]:
    for each in orders:
        if each.order:
            each.release()
    return [each.order for each in orders]
