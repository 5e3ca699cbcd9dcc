"""Traces every path through one block with torch.fx."""

import contextlib
import dis
import gc
import inspect
import itertools
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from gpumemd.sparsity import _bytecode, _modules, _state

_MAX_PATHS = 16


def is_leaf(module: nn.Module) -> bool:
    """Whether a trace never looks inside it."""
    if _modules.rule_for(module) or _modules.is_customized(module):
        return True
    builtin = type(module).forward.__module__.startswith("torch.")
    return builtin and not isinstance(module, nn.Sequential)


class _Call(nn.Module):
    """Calls one method of a block with some of its arguments traced, and others `fixed`."""

    def __init__(
        self, block: nn.Module, method: str, names: list[str], fixed: dict[str, Any]
    ) -> None:
        super().__init__()
        self.block, self._method, self._names, self.fixed = block, method, names, fixed

    def forward(self, inputs: Any) -> Any:
        arguments = {name: inputs[name] for name in self._names} | self.fixed
        if self._method == "forward":
            return self.block(**arguments)
        return getattr(self.block, self._method)(**arguments)


class UntracedUses(TorchFunctionMode):
    """Collects the tensors that a forward computes with behind the tracer's back."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, (fx.Proxy, torch.Size, torch.dtype, torch.device, int)):
            leaves = _pytree.tree_leaves((args, kwargs))
            self.tensors += [x for x in leaves if isinstance(x, torch.Tensor)]
        return result


def _operation(frame: types.FrameType, offset: int) -> str:
    return dis.opname[frame.f_code.co_code[offset]]


def _is_refusal(error: Exception) -> bool:
    """Whether the model's own code raised it on purpose, as an `assert` on a shape does."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        return False
    return _operation(last.tb_frame, last.tb_lasti) == "RAISE_VARARGS"


def unpacking(_sequence: Any) -> None:
    """Stands in a graph for one item of `*sequence`."""


def _nodes_in(values: Any) -> list[fx.Node]:
    return [value.node for value in _pytree.tree_leaves(values) if isinstance(value, fx.Proxy)]


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Keeps new objects in the youngest generation, which is quick to collect afterwards."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Proxy(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("a traced value has no length")  # The only error that `*value` ignores.

    def __hash__(self) -> int:
        raise TypeError("a traced value would match no key")

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)


class _Attribute(_Proxy, fx.proxy.Attribute):
    pass


class _Tracer(fx.Tracer):
    """Takes the block's own branches as told, and then the true side of any others."""

    proxy_buffer_attributes = True

    def __init__(
        self, block: nn.Module, closed: set[type], choices: tuple[bool, ...], items: int
    ) -> None:
        super().__init__()
        self._block, self._closed, self._choices, self._items = block, closed, choices, items
        self._stack = [block]
        self.taken: list[bool] = []
        self.unpacked = False
        # Every module that was called, and those whose forward was traced.
        self.called: set[nn.Module] = set()
        self.entered: set[nn.Module] = set()
        # The values that each of the latter's own code has in hand.
        self.visible: dict[nn.Module, list[fx.Node]] = defaultdict(list)
        self.culprit: nn.Module | None = None
        self._proxies: list[weakref.ref[fx.Proxy]] = []

    def stored(self) -> list[fx.Node]:
        """The values that outlive the forward, wherever it put them: anyone may read those."""
        gc.collect(0)
        return [proxy.node for ref in self._proxies if (proxy := ref()) is not None]

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy) and a.tracer is not self:
            raise RuntimeError("a value of an earlier trace")
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.visible[self._stack[-1]].append(node)
        proxy = _Proxy(node, self)
        self._proxies.append(weakref.ref(proxy))
        return proxy

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_leaf(m) or (m is not self._block and type(m) in self._closed)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self.called.add(m)
        if self.is_leaf_module(m, ""):
            return super().call_module(m, forward, args, kwargs)
        self.entered.add(m)
        self._stack.append(m)
        self.visible[m] += _nodes_in((args, kwargs))
        try:
            result = super().call_module(m, forward, args, kwargs)
            self.visible[self._stack[-2]] += _nodes_in(result)
            return result
        except Exception:
            self.culprit = m if self.culprit is None else self.culprit
            raise
        finally:
            self._stack.pop()

    def to_bool(self, obj: fx.Proxy) -> bool:
        # The branches of its parts would multiply, so each of those is traced on its own.
        if self._stack[-1] is not self._block or len(self.taken) == _MAX_PATHS:
            raise RuntimeError("too many paths")
        self.taken.append(self._choices[len(self.taken) : len(self.taken) + 1] != (False,))
        return self.taken[-1]

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        """The number of items in `*value` is a guess, on which no rule relies."""
        caller = sys._getframe(2)
        starred = _operation(caller, caller.f_lasti) in ("CALL_FUNCTION_EX", "LIST_EXTEND")
        if not starred or self._stack[-1] is not self._block:
            raise RuntimeError("a loop of unknown length")
        self.unpacked = True
        return iter([self.create_proxy("call_function", unpacking, (obj,), {})] * self._items)


@dataclass
class Trace:
    """One path. The graph's targets are named from `root`."""

    root: nn.Module
    graph: fx.Graph
    called: set[nn.Module]
    entered: set[nn.Module]
    visible: dict[nn.Module, list[fx.Node]]
    stored: list[fx.Node]
    read_untraced: list[torch.Tensor]


class _Failure(Exception):
    def __init__(self, tracer: _Tracer) -> None:
        self.culprit, self.unpacked = tracer.culprit, tracer.unpacked


def _rejects(call: _Call, error: Exception) -> bool:
    """Whether the error shows that no caller passes these fixed arguments."""
    named = any(type(value).__name__ in str(error) for value in call.fixed.values())
    wrong_type = named and isinstance(error, (TypeError, AttributeError))
    return wrong_type or (bool(call.fixed) and _is_refusal(error))


def _paths(call: _Call, training: bool, closed: set[type], items: int) -> list[Trace]:
    traces = []
    pending: list[tuple[bool, ...]] = [()]
    for number, choices in enumerate(pending):
        tracer = _Tracer(call.block, closed, choices, items)
        if number == _MAX_PATHS:
            raise _Failure(tracer)
        try:
            with _state.undisturbed(call.block), torch.set_grad_enabled(training):
                for module in call.block.modules():
                    module.training = training
                with UntracedUses() as untraced, _without_collection():
                    graph = tracer.trace(call)
                    stored = tracer.stored()
                seen = tracer.called, tracer.entered, tracer.visible
                traces.append(Trace(call, graph, *seen, stored, untraced.tensors))
        except Exception as error:
            own = tracer.culprit is None or tracer.culprit is call.block
            if not (own and tracer.taken and _is_refusal(error)) and not _rejects(call, error):
                raise _Failure(tracer) from None
        pending += [(*tracer.taken[:i], False) for i in range(len(choices), len(tracer.taken))]
    if not traces and not call.fixed:
        raise _Failure(tracer)
    return traces


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """All of them for a few names; for more, those that have or lack at most one."""
    count = len(names)
    for size in range(count + 1) if count <= 4 else (0, count, 1, count - 1):
        yield from itertools.combinations(names, size)


def _fixed_arguments(named: list[inspect.Parameter], tested: set[Any]) -> list[dict[str, Any]]:
    """A traced value is nothing else, so each argument also takes the values that `is` tests."""
    required = [p.name for p in named if p.default is p.empty]
    several = [names for names in _subsets(required) if len(names) > 1 and None in tested]
    values = sorted(tested, key=repr)
    single = [{p.name: value} for p in named for value in values if p.default is not value]
    return single + [dict.fromkeys(names) for names in several]


def trace(block: nn.Module, method: str, closed: set[type]) -> list[Trace]:
    """In both modes, with the optional arguments and without; nothing if any path fails.

    Modules of the types in `closed` are traced around, and the types that need it are added.
    """
    try:
        parameters = inspect.signature(getattr(block, method)).parameters.values()
    except (TypeError, ValueError):
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if len(named) < len(parameters) and _bytecode.reads_variadics(getattr(block, method)):
        return []
    optional = [p.name for p in named if p.default is not p.empty]
    calls = [[*required, *subset] for subset in _subsets(optional)]
    items = 4

    def paths(calls: list[list[str]], fixed: dict[str, Any]) -> list[Trace]:
        return [
            path
            for training in (False, True)
            for names in calls
            for path in _paths(_Call(block, method, names, fixed), training, closed, items)
        ]

    while True:
        try:
            traces = paths(calls, {})
            tested = _bytecode.identities(block, method)
            for module in set().union(*(path.entered for path in traces)):
                tested |= _bytecode.identities(module, "forward")
            for fixed in _fixed_arguments(named, tested):
                traces += paths([required, required + optional] if optional else calls, fixed)
            return traces
        except _Failure as failure:
            culprit = failure.culprit
            if culprit is not None and culprit is not block:
                closed.add(type(culprit))
            elif failure.unpacked and items > 1:
                items -= 1
            else:
                return []
