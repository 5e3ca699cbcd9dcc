"""The states of the random generators that training draws on."""

import ctypes
import importlib
import random
import sys
from typing import Any

import torch


def to_bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def capture(device: torch.device) -> dict[str, Any]:
    """PyTorch's on the CPU and on `device`, Python's and NumPy's. Does not wait for the GPU."""
    states: dict[str, Any] = {"cpu": to_bytes(torch.get_rng_state()), "python": random.getstate()}
    if device.type == "cuda":
        states["cuda"] = to_bytes(torch.cuda.get_rng_state(device))
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(from_bytes(states["cpu"]))
    random.setstate(states["python"])
    if "cuda" in states:
        torch.cuda.set_rng_state(from_bytes(states["cuda"]), device)
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(states["numpy"])
