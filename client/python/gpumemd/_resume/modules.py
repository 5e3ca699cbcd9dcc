"""A model's modules, under names that are the same with and without its wrappers."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

# Where torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class _ScriptMembers(MutableMapping[str, Any]):
    """TorchScript keeps a module's members in something that is only partly like a dict."""

    def __init__(self, held: Any) -> None:
        self._held = held

    def __getitem__(self, key: str) -> Any:
        return self._held[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._held[key] = value

    def __delitem__(self, key: str) -> None:
        del self._held[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._held.items())

    def __len__(self) -> int:
        return len(self._held)


def members(held: Any) -> MutableMapping[str, Any]:
    """Takes a module's `_modules`, `_parameters` or `_buffers`."""
    return held if isinstance(held, dict) else _ScriptMembers(held)


def _wrapped_key(module: torch.nn.Module) -> str | None:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return "module"
    return next((key for key in _WRAPPED if key in module._modules), None)


def without_wrappers(name: str) -> str:
    """The name that `walk` gives a tensor for which named_parameters() gives this one."""
    for key in _WRAPPED:
        name = name.replace(f"{key}.", "")
    return name


def walk(
    module: torch.nn.Module, prefix: str, seen: set[int]
) -> Iterator[tuple[str | None, torch.nn.Module]]:
    """Yields each module that is not in `seen`, with the prefix of its tensors' names.

    A wrapper is yielded with None, and adds nothing to the names.
    """
    if id(module) in seen:
        return
    seen.add(id(module))
    wrapped = _wrapped_key(module)
    yield (None if wrapped else prefix), module
    for key, child in module._modules.items():
        if child is not None:
            yield from walk(child, prefix if key == wrapped else f"{prefix}{key}.", seen)


def of_job(
    model: torch.nn.Module, extra: Mapping[str, torch.nn.Module]
) -> list[tuple[str | None, torch.nn.Module]]:
    """As `walk` gives them, for the model and then for the modules of `extra`."""
    seen: set[int] = set()
    found = list(walk(model, "", seen))
    for name, module in extra.items():
        found += walk(module, f"extra/{name}/", seen)
    return found


def persistent_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters, and then the buffers that its state dict has, by name."""
    named = [(prefix, each) for prefix, each in walk(model, "", set()) if prefix is not None]
    for kind in ("_parameters", "_buffers"):
        for prefix, module in named:
            for key, tensor in getattr(module, kind).items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield prefix + key, tensor


def has_extra_state(module: torch.nn.Module) -> bool:
    return type(module).get_extra_state is not torch.nn.Module.get_extra_state


@contextlib.contextmanager
def swapping_tensors(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """torch.utils.swap_tensors refuses a tensor with weak references, and an RNN keeps some."""
    recurrent = [module for module in modules if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    try:
        yield
    finally:
        for module in recurrent:
            weights = module._flat_weights
            module._flat_weight_refs = [w if w is None else weakref.ref(w) for w in weights]
