"""Traces a model, or those of its blocks that can be, and follows its channels through."""

import contextlib
import dis
import inspect
import operator
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from gpumemd.sparsity import _modules, _spaces
from gpumemd.sparsity._rules import Channels, Number, Opaque, Rules, Shape, Unknown
from gpumemd.sparsity._spaces import Bindings

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_FACTS = ("shape", "size", "dim", "ndim", "numel", "dtype", "device")


def _is_builtin(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.")


def tensors_of(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Undoes what a forward leaves on its modules, such as a cached activation or a mode."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    contents = [
        (value, value.copy())
        for _, attributes in saved
        for value in attributes.values()
        if isinstance(value, (list, dict, set))
    ]
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for holder, content in [*saved, *contents]:
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(content)


class _Call(nn.Module):
    """Calls one method of a block with some of its arguments."""

    def __init__(self, block: nn.Module, method: str, names: list[str]) -> None:
        super().__init__()
        self.block, self._method, self._names = block, method, names

    def forward(self, inputs: Any) -> Any:
        arguments = {name: inputs[name] for name in self._names}
        if self._method == "forward":
            return self.block(**arguments)
        return getattr(self.block, self._method)(**arguments)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, untraceable: set[type]) -> None:
        super().__init__()
        self._untraceable = untraceable
        self.entered: set[nn.Module] = set()
        self.culprit: nn.Module | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if _modules.rule_for(m) or _modules.is_customized(m) or type(m) in self._untraceable:
            return True
        return _is_builtin(m) and not isinstance(m, nn.Sequential)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        self.entered.add(m)
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            if self.culprit is None and not self.is_leaf_module(m, ""):
                self.culprit = m
            raise


class _UntracedUses(TorchFunctionMode):
    """Collects the tensors that a forward computes with behind the tracer's back."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, (fx.Proxy, torch.Size, torch.dtype, torch.device, int)):
            leaves = _pytree.tree_leaves((args, kwargs))
            self.tensors += [x for x in leaves if isinstance(x, torch.Tensor)]
        return result


def _own_methods(kind: type) -> set[str]:
    bases = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    return {
        name
        for base in bases
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not hasattr(nn.Module, name)
    }


def _code_run_by(kind: type[nn.Module], methods: set[str]) -> Iterator[types.CodeType]:
    """The code of these methods, and of those that they name, in the user's own classes."""
    pending, seen = list(methods), set(methods)
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            member = vars(base).get(name)
            member = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
            if base.__module__.startswith("torch.") or not inspect.isfunction(member):
                continue
            codes = [member.__code__]
            for code in codes:
                codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
                pending += set(code.co_names) - seen
                seen.update(code.co_names)
                yield code


def _reached_into(kind: type[nn.Module], methods: set[str]) -> tuple[set[str], set[str]]:
    """The attributes that the methods read on other objects than self, and those of self that
    they do more with than call."""
    foreign, handled = set(), set()
    for code in _code_run_by(kind, methods):
        on_self = False
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if not on_self:
                    foreign.add(step.argval)
                elif step.opname == "LOAD_ATTR" and "NULL" not in step.argrepr:
                    handled.add(step.argval)
            if step.opname != "EXTENDED_ARG":
                last = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
                on_self = last == ("self",)
    return foreign, handled


class Analysis:
    """Finds a model's spaces. Whatever it does not understand keeps its order."""

    def __init__(self, model: nn.Module) -> None:
        self.bindings = Bindings()
        self.rules = Rules(self.bindings)
        self._names = {module: name for name, module in model.named_modules()}
        self._untraceable: set[type] = set()
        self._visited: set[nn.Module] = set()
        self._understood: set[nn.Module] = set()
        self._visit(model)
        self._pin_strays(model)

    def _label(self, module: nn.Module) -> str:
        return repr(self._names[module]) if self._names.get(module) else "the model"

    def _pin_strays(self, model: nn.Module) -> None:
        first_at: dict[int, torch.Tensor] = {}
        for module in model.modules():
            own = tensors_of(module, recurse=False)
            if module not in self._understood:
                self.bindings.pin_all(own, f"no trace runs {self._label(module)}")
            # A plain attribute may be a view of a weight.
            for tensor in own + [t for t in vars(module).values() if isinstance(t, torch.Tensor)]:
                if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:  # type: ignore[no-untyped-call, unused-ignore]
                    self.bindings.pin(tensor, "a tensor is lazy or sparse")
                elif (twin := first_at.setdefault(tensor.data_ptr(), tensor)) is not tensor:
                    self.bindings.pin_all([tensor, twin], "two tensors share their memory")

    def _visit(self, module: nn.Module) -> None:
        """Analyses a module whose callers are unknown."""
        if module in self._visited:
            return
        self._visited.add(module)
        if not tensors_of(module):
            return
        if isinstance(module, _CONTAINERS) or not self._follow(module, "forward"):
            self._open(module)

    def _open(self, module: nn.Module, methods: set[str] | None = None) -> None:
        """Analyses the parts of a module whose forward, or other `methods`, cannot be traced.

        Its code is read for signs that it reaches inside those parts.
        """
        reason = f"{self._label(module)} cannot be traced"
        self.bindings.pin_all(tensors_of(module, recurse=False), reason)
        foreign, handled = _reached_into(type(module), methods or {"forward"})
        for name, part in module.named_modules():
            if name and (called := foreign & _own_methods(type(part))):
                self._open(part, called)
            if "." in name and name.rpartition(".")[2] in foreign:
                self.bindings.pin_all(tensors_of(part, recurse=False), reason)
                self._visit(part)
                if isinstance(part, nn.Sequential):
                    self._open(part)
        # BERT and its kin keep their MLP in a method, and not in a module.
        covered: set[nn.Module] = set()
        chunked = getattr(type(module), "feed_forward_chunk", None)
        if chunked is not None and chunked.__module__.startswith("transformers."):
            covered = self._follow(module, "feed_forward_chunk")
        for name, child in module.named_children():
            if child in covered:
                continue
            if name in handled:
                self.bindings.pin_all(tensors_of(child, recurse=False), reason)
            if name in handled and isinstance(child, nn.Sequential):
                self._open(child)
            else:
                self._visit(child)

    def _trace(self, block: nn.Module, method: str) -> list[tuple[_Call, fx.Graph, _Tracer]]:
        """In both modes, with its optional arguments and without; nothing if any of that fails."""
        try:
            parameters = inspect.signature(getattr(block, method)).parameters.values()
        except (TypeError, ValueError):
            return []
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p.name for p in named if p.default is p.empty]
        calls = [required] + ([[p.name for p in named]] if len(required) < len(named) else [])
        traces = []
        for training, names in [(mode, names) for mode in (False, True) for names in calls]:
            call, tracer = _Call(block, method, names), _Tracer(self._untraceable)
            try:
                with undisturbed(block), _UntracedUses() as untraced:
                    for module in block.modules():
                        module.training = training
                    traces.append((call, tracer.trace(call), tracer))
                self.bindings.pin_all(untraced.tensors, "a weight is read outside the trace")
            except Exception:
                culprit = tracer.culprit
                if culprit in (None, block) or isinstance(culprit, nn.Sequential):
                    return []
                # Leave that kind of module closed, and trace around it.
                self._untraceable.add(type(culprit))
                return self._trace(block, method)
        return traces

    def _follow(self, block: nn.Module, method: str) -> set[nn.Module]:
        """Returns the modules that it ran; none if the block cannot be traced."""
        if _modules.rule_for(block) and method == "forward":
            outside = Opaque(f"the caller of {self._label(block)} cannot be traced")
            count = 3 if isinstance(block, nn.MultiheadAttention) else 1
            count += isinstance(block, nn.TransformerDecoderLayer)
            self._pin(self._call_module(block, (outside,) * count, {}), outside.reason)
            return {block}
        if method == "forward" and _Tracer(self._untraceable).is_leaf_module(block, ""):
            return set()
        entered: set[nn.Module] = set()
        for call, graph, tracer in self._trace(block, method):
            entered |= tracer.entered
            self._understood |= {m for m in tracer.entered if not tracer.is_leaf_module(m, "")}
            self._interpret(call, graph, self._label(block))
        return entered

    def _pin(self, values: Any, reason: str) -> Opaque:
        def pin(value: Any) -> None:
            if isinstance(value, Channels):
                _spaces.pin(value.layout, reason)
            elif isinstance(value, torch.Tensor):
                self.bindings.pin(value, reason)
            elif isinstance(value, nn.Module):
                self.bindings.pin_all(tensors_of(value), reason)

        fx.node.map_aggregate(values, pin)
        return Opaque(reason)

    def _interpret(self, call: _Call, graph: fx.Graph, label: str) -> None:
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = Opaque(f"they are the input of {label}")
            elif node.op == "output":
                self._pin(args, f"they are the output of {label}")
            elif node.op == "get_attr":
                values[node] = self._attribute(call, str(node.target))
            elif node.op == "call_module":
                values[node] = self._call_module(call.get_submodule(str(node.target)), args, kwargs)
            else:
                values[node] = self._call_function(node.target, args, kwargs)

    @staticmethod
    def _attribute(call: _Call, path: str) -> Any:
        """A tensor that is neither a parameter nor a buffer could not be saved permuted."""
        parent, _, key = path.rpartition(".")
        owner = call.get_submodule(parent)
        saved = key in owner._buffers and key not in owner._non_persistent_buffers_set
        value = getattr(owner, key, None)
        if saved or key in owner._parameters or isinstance(value, nn.Module):
            return value
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return Number()
        return Opaque("they meet a tensor that no checkpoint holds")

    def _call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            result = _modules.apply(self.rules, module, *args, **kwargs)
        except (Unknown, TypeError):
            reason = f"they pass through {self._label(module)}, a {type(module).__name__}"
            if _modules.rule_for(module):
                self._pin(module, reason)
            elif module not in self._visited:
                self._visited.add(module)
                self._open(module)
            return self._pin((args, kwargs), reason)
        # The rule has bound the tensors of the module's own parts, and no others'.
        self._understood |= set(module.modules())
        return result

    def _call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = target if isinstance(target, str) else getattr(target, "__name__", "a function")
        fact = args[1] if target is getattr else name
        if fact in _FACTS and args:
            shape = Shape(of=args[0] if isinstance(args[0], Channels) else None)
            if fact == "size" and (args[1:] or kwargs):
                return self.rules.index(shape, kwargs.get("dim", args[-1]))
            return shape if fact in ("shape", "size") else Number()
        home = getattr(target, "__module__", None) or "torch"
        trusted = isinstance(target, str) or home.startswith(("torch", operator.add.__module__))
        try:
            if trusted and name in self.rules.table and "out" not in kwargs:
                return self.rules.table[name](*args, **kwargs)
        except (Unknown, TypeError):
            pass
        return self._pin((args, kwargs), f"they pass through {name}()")
