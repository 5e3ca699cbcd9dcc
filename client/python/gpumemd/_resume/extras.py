"""The small objects whose state each commit records."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from gpumemd._native import Handle, library
from gpumemd._resume import generators
from gpumemd._resume.tensors import JobTensors
from gpumemd.errors import Error, InvalidArgumentError
from gpumemd.optimizers import LossScaler

_SCALER_TENSORS = ("_scale", "_growth_tracker")
_SCALER_SETTINGS = ("_growth_factor", "_backoff_factor", "_growth_interval")

# How to read an object's state, and how to put it back.
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


class Extras:
    def __init__(self, extra: Mapping[str, Any], tensors: JobTensors, device: torch.device) -> None:
        self._objects = dict(extra)
        self._access: dict[str, _Access] = {}
        self._scalers: list[Any] = []
        self._loss_scalers: list[LossScaler] = []
        self.schedulers = {
            name: item
            for name, item in extra.items()
            if isinstance(item, torch.optim.lr_scheduler.LRScheduler)
        }
        for name, item in extra.items():
            if isinstance(item, GradScaler) and item.is_enabled():
                self._access[name] = self._adopt_scaler(name, item, tensors, device)
            elif isinstance(item, LossScaler) and item.is_enabled():
                self._access[name] = self._adopt_loss_scaler(name, item, tensors, device)
            else:
                self._access[name] = _access(name, item)
        for path, module in tensors.modules.items():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                self._access[f"{path}._extra_state"] = (
                    module.get_extra_state,
                    module.set_extra_state,
                )

    def _adopt_scaler(
        self, name: str, scaler: Any, tensors: JobTensors, device: torch.device
    ) -> _Access:
        """Keeps the scale as a buffer, since the scaler's state_dict waits for the GPU."""
        if scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(device)
        for key in _SCALER_TENSORS:
            tensors.add_buffer(f"extra/{name}/{key[1:]}", (vars(scaler), key))
        self._scalers.append(scaler)
        return lambda: {key: getattr(scaler, key) for key in _SCALER_SETTINGS}, vars(scaler).update

    def _adopt_loss_scaler(
        self, name: str, scaler: LossScaler, tensors: JobTensors, device: torch.device
    ) -> _Access:
        scaler._place(device)
        tensors.add_buffer(f"extra/{name}/state", (vars(scaler), "_state"))
        self._loss_scalers.append(scaler)
        return lambda: scaler._options, lambda options: scaler._set_options(*options.values())

    def attach(self, run: Handle) -> None:
        """A LossScaler learns of an overflow at the commit, so its update is staged too."""
        for scaler in self._loss_scalers:
            scaler._stage_update = partial(library.gpumemd_run_update_loss_scale, run)

    def release(self) -> None:
        for scaler in self._loss_scalers:
            scaler._stage_update = None
            scaler._found_inf, scaler._stepped = {}, set()

    @property
    def has_scaler(self) -> bool:
        return bool(self._scalers or self._loss_scalers)

    def settings(self) -> list[tuple[str, object]]:
        """Each object's kind, and the numbers that each scheduler was built with."""
        settings: list[tuple[str, object]] = []
        for name, item in self._objects.items():
            settings.append((f"extra[{name!r}]", f"a {type(item).__name__}"))
            if name in self.schedulers:
                for key in inspect.signature(type(item)).parameters:
                    value = vars(item).get(key)
                    if key != "last_epoch" and isinstance(value, int | float):
                        settings.append((f"{key} of extra[{name!r}]", value))
        return settings

    def marks(self) -> dict[str, Any]:
        """Cheap signs of change, for the kinds of object that have one."""
        marks = {name: getattr(item, "last_epoch", None) for name, item in self.schedulers.items()}
        for name, item in self._objects.items():
            if isinstance(item, torch.nn.Module):
                marks[name] = [parameter._version for parameter in item.parameters()]
        return marks

    def check_commit(self) -> None:
        if any(scaler._per_optimizer_states for scaler in self._scalers) or any(
            scaler._in_iteration for scaler in self._loss_scalers
        ):
            raise Error("a successor would miss scaler.update(); call it before run.commit()")

    def capture(self) -> dict[str, Any]:
        return {name: read() for name, (read, _) in self._access.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            self._access[name][1](state)


def _access(name: str, item: Any) -> _Access:
    if generators.is_generator(item):
        return partial(generators.get_state, item), partial(generators.set_state, item)
    if isinstance(item, torch.optim.Optimizer):
        raise InvalidArgumentError(
            f"extra[{name!r}] is an optimizer, whose step no commit would cover; pass one "
            "of gpumemd.optimizers as `optimizer`"
        )
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return item.state_dict, item.load_state_dict
    if isinstance(item, dict):

        def replace(state: dict[Any, Any]) -> None:
            item.clear()
            item.update(state)

        return lambda: item, replace
    raise InvalidArgumentError(
        f"extra[{name!r}] is a {type(item).__name__}; give a dict, a random generator, or an "
        "object with state_dict and load_state_dict"
    )
