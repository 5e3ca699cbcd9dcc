"""Reads what a forward that cannot be traced does with its module's parts."""

import dis
import inspect
import itertools
import types
from collections.abc import Callable, Iterator

from torch import nn


def own_methods(kind: type) -> set[str]:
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


def reached_into(kind: type[nn.Module], methods: set[str]) -> tuple[set[str], set[str]]:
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


def goes_deep(kind: type[nn.Module], methods: set[str]) -> bool:
    """Whether the methods loop or index twice, and so could reach the items of an item."""
    steps = (step for code in _code_run_by(kind, methods) for step in dis.get_instructions(code))
    kinds = ("FOR_ITER", "BINARY_SUBSCR", "BINARY_SLICE", "UNPACK_SEQUENCE", "UNPACK_EX")
    return sum(step.opname in kinds or step.argrepr == "[]" for step in steps) > 1


def reads_variadics(function: Callable[..., object]) -> bool:
    """Whether it does more with its `*args` or `**kwargs` than pass them on."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    arguments = inspect.getargs(code)
    names = {arguments.varargs, arguments.varkw} - {None}
    steps = list(dis.get_instructions(code))
    for step, following in itertools.pairwise(steps):
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        passed = following.opname in ("DICT_MERGE", "LIST_EXTEND", "CALL_FUNCTION_EX")
        if "LOAD_FAST" in step.opname and not names.isdisjoint(loaded[:-1] if passed else loaded):
            return True
    return not names.isdisjoint(code.co_cellvars)
