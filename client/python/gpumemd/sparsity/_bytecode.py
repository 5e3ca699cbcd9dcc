"""Reads in a forward's code what a trace cannot show."""

import contextlib
import dis
import enum
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_DESCENTS = ("FOR_ITER", "BINARY_SUBSCR", "BINARY_SLICE", "UNPACK_SEQUENCE", "UNPACK_EX")


def own_methods(kind: type) -> set[str]:
    bases = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    return {
        name
        for base in bases
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not hasattr(nn.Module, name)
    }


@functools.lru_cache(1024)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _function(member: Any) -> types.FunctionType | None:
    """The user's own Python function behind a method, a property or a partial."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.partial):
        member = member.func
    if isinstance(member, (staticmethod, classmethod, types.MethodType)):
        member = member.__func__
    if not inspect.isfunction(member):
        return None
    member = inspect.unwrap(member)
    if not inspect.isfunction(member):
        return None
    home = str(member.__module__)
    standard = home.partition(".")[0] in sys.stdlib_module_names
    return None if standard or home.startswith("torch.") else member


def _named_by(function: types.FunctionType, code: types.CodeType) -> list[Any]:
    """The globals and closure that the code uses, and what it may name inside those."""
    values = [function.__globals__.get(name) for name in code.co_names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    seen = set()
    for value in values:
        if isinstance(value, (types.ModuleType, type)) and id(value) not in seen:
            seen.add(id(value))
            values += filter(lambda x: x is not None, map(vars(value).get, code.co_names))
    return values


def _code_run_by(
    module: nn.Module, methods: set[str]
) -> Iterator[tuple[types.FunctionType, types.CodeType, bool]]:
    """The user's code that these methods may run, and whether its `self` is the module."""

    def members(names: Any) -> list[tuple[Any, bool]]:
        found = [(vars(base).get(name), True) for name in names for base in type(module).__mro__]
        return found + [(vars(module).get(name), False) for name in names]

    pending, seen = members(methods), set()
    for member, own in pending:
        if (function := _function(member)) is None or (function, own) in seen:
            continue
        seen.add((function, own))
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
            pending += members(code.co_names)
            pending += [(value, False) for value in _named_by(function, code)]
            yield function, code, own


def reached_into(module: nn.Module, methods: set[str]) -> tuple[set[str], set[str], bool]:
    """The attributes that the methods read on other objects than self; those of self that they
    do more with than call; and whether they loop or index twice, so could reach an item's items."""
    foreign, handled, depth = set(), set(), 0
    for _, code, own in _code_run_by(module, methods):
        on_self = False
        for step in _steps(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if not on_self:
                    foreign.add(step.argval)
                elif step.opname == "LOAD_ATTR" and "NULL" not in step.argrepr:
                    handled.add(step.argval)
            depth += step.opname in _DESCENTS or step.argrepr == "[]"
            last = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
            on_self = own and last == ("self",)
    return foreign, handled, depth > 1


def identities(module: nn.Module, method: str) -> set[Any]:
    """Which of None, True, False and the members of enums the method may test for with `is`."""
    found: set[Any] = set()
    for function, code, _ in _code_run_by(module, {method}):
        steps = _steps(code)
        if any(step.opname.endswith("_NONE") for step in steps):
            found.add(None)
        for index in (i for i, step in enumerate(steps) if step.opname == "IS_OP"):
            for step in steps[max(0, index - 2) : index]:
                if step.opname == "LOAD_CONST" and isinstance(step.argval, bool | None):
                    found.add(step.argval)
            found.update(x for x in _named_by(function, code) if isinstance(x, enum.Enum))
    return found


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
