"""Shows the states of DDP's communication hooks, such as PowerSGD's, as attributes of a module."""

from collections.abc import Iterable
from typing import Any

import torch

from gpumemd.errors import Error


def states_of(module: Any) -> list[Any]:
    """Those of a DDP's hooks. Most hooks have only a process group there, which is no state."""
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    states = (state for _, state in getattr(module, "_comm_hooks", ())) if is_ddp else ()
    return [each for each in states if _members(each)]


def _members(state: Any) -> dict[str, Any]:
    if isinstance(state, dict):
        return {"state": state}
    slots = (name for kind in type(state).__mro__ for name in vars(kind).get("__slots__", ()))
    names = (*getattr(state, "__dict__", ()), *slots)
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


class HookStates:
    """`stand_ins` has a module for each state, since PyTorch's own have slots and no dict."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        ddp = torch.nn.parallel.DistributedDataParallel
        self._wrappers = [module for module in modules if isinstance(module, ddp)]
        self._states = self._find()
        self.stand_ins = {f"ddp_hook{n}.": torch.nn.Module() for n in range(len(self._states))}
        self.read()

    def _find(self) -> list[Any]:
        return [state for each in self._wrappers for state in states_of(each)]

    def check_commit(self) -> None:
        if self._wrappers and len(self._find()) != len(self._states):
            raise Error(
                "a successor would lose the state of DDP's communication hook; call "
                "register_comm_hook before gpumemd.resume"
            )

    def read(self) -> None:
        """Brings the stand-ins up to date."""
        for state, stand_in in zip(self._states, self.stand_ins.values(), strict=True):
            vars(stand_in).update(_members(state))

    def write(self) -> None:
        """Gives the states what the stand-ins have."""
        for state, stand_in in zip(self._states, self.stand_ins.values(), strict=True):
            for name, value in _members(state).items():
                if (new := vars(stand_in).get(name, value)) is not value:
                    setattr(state, name, new)
