"""The states of the random generators that training draws on."""

import ctypes
import functools
import importlib
import random
import sys
from array import array
from collections.abc import Callable
from typing import Any

import torch


def to_bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def is_generator(value: object) -> bool:
    """Whether it is a generator of PyTorch, Python or NumPy."""
    kinds: list[type] = [torch.Generator, random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    return isinstance(value, tuple(kinds)) and not isinstance(value, random.SystemRandom)


def is_plain_generator(value: Any) -> bool:
    """Whether `from_state` can make its like."""
    is_stock = type(value).__module__.partition(".")[0] in ("numpy", "random", "torch")
    is_on_host = not isinstance(value, torch.Generator) or value.device.type == "cpu"
    return is_stock and is_on_host and is_generator(value)


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(from_bytes(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def from_state(state: Any) -> Any:
    """A new generator on the CPU, of the kind for which `get_state` gives such a state."""
    generator: Any = torch.Generator() if isinstance(state, bytes) else random.Random()
    if isinstance(state, dict):
        module = importlib.import_module("numpy.random")
        kinds = {kind.__name__: kind for kind in module.BitGenerator.__subclasses__()}
        kind = module.RandomState if "has_gauss" in state else module.Generator
        generator = kind(kinds[state["bit_generator"]]())
    set_state(generator, state)
    return generator


def _memory_of(value: object) -> bytes:
    """The fields of an object's C structure."""
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


def _python_key(generator: Any) -> object:
    return _memory_of(generator), generator.gauss_next


def _numpy_key(generator: Any) -> object:
    return _memory_of(generator), _memory_of(generator._bit_generator)


@functools.cache
def _follows_draws(key: Callable[[Any], object], kind: Callable[[int], Any], draw: str) -> bool:
    """Whether a key changes with each normal draw, of which every other one is a cached value."""
    generator, keys = kind(0), set()
    for _ in range(4):
        getattr(generator, draw)(0, 1)
        keys.add(key(generator))
    return len(keys) == 4


# Python's and NumPy's states are slow to read and seldom change. Each is kept here with a key,
# which is the generator's own memory.
_cached: dict[str, tuple[object, Any]] = {}


def _unless_cached(name: str, key: object, read: Callable[[], Any]) -> Any:
    known = _cached.get(name)
    if known is None or key is None or known[0] != key:
        known = _cached[name] = key, read()
    return known[1]


def _capture_python() -> Any:
    def read() -> Any:
        version, words, gauss = random.getstate()
        return version, array("I", words).tobytes(), gauss

    has_key = _follows_draws(_python_key, random.Random, "gauss")
    return _unless_cached("python", _python_key(vars(random)["_inst"]) if has_key else None, read)


def _capture_numpy(module: Any) -> Any:
    def read() -> Any:
        kind, words, *rest = generator.get_state()
        return kind, words.tobytes(), *rest

    generator = module.mtrand._rand
    if type(generator._bit_generator) is not module.MT19937:
        return generator.get_state(legacy=False)
    has_key = _follows_draws(_numpy_key, module.RandomState, "normal")
    return _unless_cached("numpy", _numpy_key(generator) if has_key else None, read)


def capture(device: torch.device) -> dict[str, Any]:
    """PyTorch's on the CPU and on `device`, Python's and NumPy's. Does not wait for the GPU."""
    states = {"cpu": to_bytes(torch.default_generator.get_state()), "python": _capture_python()}
    if device.type == "cuda":
        states["cuda"] = to_bytes(torch.cuda.default_generators[device.index].get_state())
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _capture_numpy(numpy_random)
    return states


def _unpacked(state: Any) -> Any:
    """Format 1 has Python's and NumPy's states as those give them, with no words as bytes."""
    if isinstance(state, tuple) and isinstance(state[1], bytes):
        return state[0], tuple(array("I", state[1])), *state[2:]
    return state


def restore(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(from_bytes(states["cpu"]))
    random.setstate(_unpacked(states["python"]))
    if "cuda" in states:
        torch.cuda.set_rng_state(from_bytes(states["cuda"]), device)
    if "numpy" in states:
        importlib.import_module("numpy.random").set_state(_unpacked(states["numpy"]))
