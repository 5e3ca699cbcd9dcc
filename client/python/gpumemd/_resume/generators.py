"""The states of the random generators that training draws on."""

import ctypes
import importlib
import random
import sys
from typing import Any

import torch


def _to_bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def _from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def is_generator(value: object) -> bool:
    """Whether it is a generator of PyTorch, Python or NumPy."""
    kinds: list[type] = [torch.Generator, random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    return isinstance(value, tuple(kinds)) and not isinstance(value, random.SystemRandom)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return _to_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_from_bytes(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def capture(device: torch.device) -> dict[str, Any]:
    """PyTorch's on the CPU and on `device`, Python's and NumPy's. Does not wait for the GPU."""
    states: dict[str, Any] = {"cpu": _to_bytes(torch.get_rng_state()), "python": random.getstate()}
    if device.type == "cuda":
        states["cuda"] = _to_bytes(torch.cuda.get_rng_state(device))
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(_from_bytes(states["cpu"]))
    random.setstate(states["python"])
    if "cuda" in states:
        torch.cuda.set_rng_state(_from_bytes(states["cuda"]), device)
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
