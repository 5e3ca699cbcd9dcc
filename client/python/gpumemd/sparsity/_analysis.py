"""Follows a model's channels through its trace, or through those of its blocks that have one."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from gpumemd.sparsity import _bytecode, _layers, _modules, _spaces, _trace
from gpumemd.sparsity._rules import Channels, Number, Opaque, Rules, Shape, Unknown
from gpumemd.sparsity._spaces import Bindings

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_FACTS = ("shape", "size", "dim", "ndim", "numel", "dtype", "device")


def tensors_of(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _held_by(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters, and its other tensors that could have channels."""
    others = (module._buffers | vars(module)).items()
    return dict(module.named_parameters(recurse=False)) | {
        key: value
        for key, value in others
        if type(value) is torch.Tensor and value.numel() > 1 and not _layers.is_pruning_buffer(key)
    }


def _idle_parts(
    module: nn.Module, used: set[torch.Tensor], entered: set[nn.Module], named: set[str]
) -> Iterator[str]:
    """The names of its tensors that are not `used`.

    A part that was `entered` answers for its own, except those that this module's code `named`.
    """
    yield from (key for key, tensor in _held_by(module).items() if tensor not in used)
    for name, part in module.named_children():
        for inner in _idle_parts(part, used, entered, named):
            if part not in entered or inner.partition(".")[0] in named:
                yield f"{name}.{inner}"


class Analysis:
    """Finds a model's spaces. Whatever it does not understand keeps its order."""

    def __init__(self, model: nn.Module) -> None:
        self.bindings = Bindings(
            {
                tensor
                for module in model.modules()
                for key, tensor in (module._parameters | module._buffers).items()
                if tensor is not None and key not in module._non_persistent_buffers_set
            }
        )
        self.rules = Rules(self.bindings)
        self._names = {module: name for name, module in model.named_modules()}
        self._closed: set[type] = set()
        self._visited: set[nn.Module] = set()
        self._understood: set[nn.Module] = set()
        self._visit(model)
        self._pin_strays(model)

    def _label(self, module: nn.Module) -> str:
        return repr(self._names[module]) if self._names.get(module) else "the model"

    def _pin_strays(self, model: nn.Module) -> None:
        tensors: set[torch.Tensor] = set()
        for module in model.modules():
            own = tensors_of(module, recurse=False)
            if module not in self._understood:
                self.bindings.pin_all(own, f"no trace runs {self._label(module)}")
            # A plain attribute may be a view of a weight.
            tensors.update(own, (t for t in vars(module).values() if isinstance(t, torch.Tensor)))
        spans = []
        for tensor in tensors:
            if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:  # type: ignore[no-untyped-call, unused-ignore]
                self.bindings.pin(tensor, "a tensor is lazy or sparse")
            elif tensor.numel():
                last = sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
                spans.append((tensor.data_ptr(), (last + 1) * tensor.element_size(), tensor))
        reach = 0
        furthest: list[torch.Tensor] = []
        for start, size, tensor in sorted(spans, key=lambda span: span[0]):
            if start < reach:
                self.bindings.pin_all([tensor, *furthest], "two tensors share their memory")
            if start + size > reach:
                reach, furthest = start + size, [tensor]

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
        methods = methods or {"forward"}
        foreign, handled, deep = _bytecode.reached_into(module, methods)
        for name, part in module.named_modules():
            if name and (called := foreign & _bytecode.own_methods(type(part))):
                self._open(part, called)
            if not _modules.rule_for(part):
                own = (part._parameters | part._buffers).items()
                self.bindings.pin_all([t for k, t in own if k in foreign and t is not None], reason)
            if "." in name and name.rpartition(".")[2] in foreign:
                self._handle(part, deep, reason)
        # BERT and its kin keep their MLP in a method, and not in a module.
        covered: set[nn.Module] = set()
        for method in ("feed_forward_chunk", "ff_chunk"):
            chunked = getattr(type(module), method, None)
            if chunked is not None and chunked.__module__.startswith("transformers."):
                covered |= self._follow(module, method)
        for name, child in module.named_children():
            if child in covered:
                continue
            if name in handled or name in foreign:
                self._handle(child, deep, reason)
            else:
                self._visit(child)

    def _handle(self, part: nn.Module, deep: bool, reason: str) -> None:
        """For a part that untraceable code may index or loop over; if `deep`, its items too."""
        self.bindings.pin_all(tensors_of(part, recurse=False), reason)
        if not isinstance(part, (nn.Sequential, *_CONTAINERS)):
            self._visit(part)
            return
        for item in part.children():
            if deep and isinstance(item, (nn.Sequential, *_CONTAINERS)):
                self._handle(item, deep, reason)
            else:
                self._visit(item)

    def _follow(self, block: nn.Module, method: str) -> set[nn.Module]:
        """Returns the modules that it ran; none if the block cannot be traced."""
        if _modules.rule_for(block) and method == "forward":
            outside = Opaque(f"the caller of {self._label(block)} cannot be traced")
            count = 3 if isinstance(block, nn.MultiheadAttention) else 1
            count += isinstance(block, nn.TransformerDecoderLayer)
            self._pin(self._call_module(block, (outside,) * count, {}), outside.reason)
            return {block}
        if method == "forward" and _trace.is_leaf(block):
            return set()
        called: set[nn.Module] = set()
        used: set[torch.Tensor] = set()
        visible: dict[nn.Module, list[Any]] = {}
        for trace in _trace.trace(block, method, self._closed):
            called |= trace.called
            self._understood |= trace.entered
            self.bindings.pin_all(trace.read_untraced, "a weight is read outside the trace")
            values = self._interpret(trace.root, trace.graph, self._label(block))
            self._pin([values[node] for node in trace.stored], "the forward stores them")
            read = (node.target for node in trace.graph.nodes if node.op == "get_attr")
            found = (self._lookup(trace.root, target) for target in read if "." in target)
            used.update(trace.read_untraced, (x for x in found if isinstance(x, torch.Tensor)))
            for leaf in trace.called - trace.entered:
                used.update(t for module in leaf.modules() for t in _held_by(module).values())
            for module in trace.entered:
                visible.setdefault(module, []).extend(values[n] for n in trace.visible[module])
        # A part that no path used may run later, or from another method, on any of these values.
        for module, held in visible.items():
            named = _bytecode.reached_into(module, {"forward"})[0]
            if (idle := next(_idle_parts(module, used, set(visible), named), None)) is not None:
                self._pin(
                    held, f"{idle!r} of {self._label(module)} is never traced, and may read them"
                )
        return called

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

    def _interpret(self, call: nn.Module, graph: fx.Graph, label: str) -> dict[fx.Node, Any]:
        self._note_chunks(call, graph)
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
        return values

    @staticmethod
    def _lookup(call: nn.Module, path: str) -> Any:
        parent, _, key = path.rpartition(".")
        return getattr(call.get_submodule(parent), key, None)

    def _note_chunks(self, call: nn.Module, graph: fx.Graph) -> None:
        """A gated MLP may compute both halves in one Linear, and each is a space of its own."""
        for node in graph.nodes:
            if node.target in ("chunk", torch.chunk) and len(node.args) > 1:
                source, count = node.args[:2]
                if getattr(source, "op", "") == "call_module" and type(count) is int and count > 0:
                    layer = call.get_submodule(source.target)
                    if isinstance(layer, nn.Linear) and _modules.rule_for(layer):
                        self.rules.chunks.setdefault(layer.weight, count)

    @staticmethod
    def _attribute(call: nn.Module, path: str) -> Any:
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
            else:
                self._visit(module)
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
