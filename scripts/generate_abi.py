"""Writes the Python package's ctypes declarations, _abi.py, from the C headers.

It declares only what the package uses, so run it after a change to either. With --check it
writes nothing, and exits with 1 if the file is stale.
"""

import argparse
import difflib
import keyword
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pycparser import c_ast, parse_file

ROOT = Path(__file__).resolve().parents[1]
INCLUDE = ROOT / "client/include"
PACKAGE = ROOT / "client/python/gpumemd"
OUTPUT = PACKAGE / "_abi.py"

HEADING = '''"""gpumemd.h, in ctypes. scripts/generate_abi.py writes this file; do not edit it.

A struct has no other attributes than its fields, so that a wrong name is an error.
"""
'''
SCALARS = {"char", "double", "float", "int", "int32_t", "int64_t", "uint32_t", "uint64_t"}
# Python's names for the fields whose own are keywords.
RENAMED_FIELDS = {"from": "source"}
# Other pointer fields take an address. These take a ctypes array, and keep it alive.
ARRAY_FIELDS = {("gpumemd_step_input", "groups"), ("gpumemd_step_input", "mesh")}
# The package computes the names of these functions, so a search of its text misses them.
COMPUTED_NAMES = re.compile(r"gpumemd_(sparse_\w+|\w+_release)")


def class_name(c_name: str) -> str:
    return "".join(word.title() for word in c_name.removeprefix("gpumemd_").split("_"))


def base_name(node: c_ast.Node) -> str | None:
    """The name of a type that is neither a pointer, an array nor a function."""
    if isinstance(node, c_ast.TypeDecl) and isinstance(node.type, c_ast.IdentifierType):
        return " ".join(node.type.names)
    return None


def is_callback(node: c_ast.Node) -> bool:
    return isinstance(node, c_ast.PtrDecl) and isinstance(node.type, c_ast.FuncDecl)


def points_to_const(node: c_ast.Node) -> bool:
    return isinstance(node, c_ast.PtrDecl) and "const" in getattr(node.type, "quals", ())


def integer(node: c_ast.Node) -> int:
    if not isinstance(node, c_ast.Constant):
        sys.exit(f"{node.coord}: write this constant as one integer")
    return int(node.value, 0)


class Declarations:
    """Translates C declarations on demand, each after those that it needs."""

    def __init__(self, typedefs: dict[str, c_ast.Node]) -> None:
        self._typedefs = typedefs
        # By Python name, in the order in which they must be defined.
        self.sources: dict[str, str] = {}

    def named(self, c_name: str) -> str:
        """Defines the struct or callback of a typedef, and returns its Python name."""
        node, name = self._typedefs[c_name], class_name(c_name)
        if is_callback(node):
            return self._callback(name, node.type)
        if name not in self.sources:
            members = node.type.decls
            kinds = self._members(c_name, members, in_callback=False)
            fields = "".join(
                f'("{self._field_name(member)}", {kind}),'
                for member, kind in zip(members, kinds, strict=True)
            )
            self.sources[name] = (
                f'class {name}(Structure):\n    """{c_name}"""\n\n'
                f"    __slots__ = ()\n    _fields_ = ({fields})"
            )
        return name

    def signature(
        self, c_name: str, function: c_ast.FuncDecl, in_callback: bool = False
    ) -> tuple[str, list[str]]:
        """The types of the result and of the arguments."""
        parameters = [each for each in function.args.params if base_name(each.type) != "void"]
        # ctypes cannot keep alive a string that a callback returns.
        result = self._type(function.type, is_text=not in_callback)
        return result, self._members(c_name, parameters, in_callback)

    def _callback(self, name: str, function: c_ast.FuncDecl) -> str:
        result, arguments = self.signature(name, function, in_callback=True)
        self.sources[name] = f"{name} = CFUNCTYPE({', '.join([result, *arguments])})"
        return name

    @staticmethod
    def _field_name(member: c_ast.Decl) -> str:
        name = RENAMED_FIELDS.get(member.name, member.name)
        if keyword.iskeyword(name) or member.bitsize is not None:
            sys.exit(f"{member.coord}: a field can be neither a bit field nor a Python keyword")
        return name

    def _members(self, owner: str, members: Sequence[c_ast.Decl], in_callback: bool) -> list[str]:
        """The types of a struct's fields, or of a function's parameters."""
        kinds = []
        for member, following in zip(members, [*members[1:], None], strict=False):
            node = member.type
            # Characters that come with their length may hold NULs, at which c_char_p would stop.
            lengths = ("bytes", f"{member.name}_bytes")
            is_text = following is None or following.name not in lengths
            if is_callback(node):
                name = class_name(f"{owner.removesuffix(f'_{member.name}')}_{member.name}")
                kinds.append(self._callback(name, node.type))
            elif (owner, member.name) in ARRAY_FIELDS or (
                # A callback reads its inputs through typed pointers.
                in_callback and points_to_const(node) and base_name(node.type) != "char"
            ):
                kinds.append(f"POINTER({self._type(node.type)})")
            else:
                kinds.append(self._type(node, is_text))
        return kinds

    def _type(self, node: c_ast.Node, is_text: bool = True) -> str:
        if isinstance(node, c_ast.PtrDecl):
            is_string = is_text and points_to_const(node) and base_name(node.type) == "char"
            return "c_char_p" if is_string else "c_void_p"
        if isinstance(node, c_ast.ArrayDecl):
            return f"{self._type(node.type)} * {integer(node.dim)}"
        name = base_name(node)
        if name == "void":
            return "None"
        if name in SCALARS:
            return f"c_{name.removesuffix('_t')}"
        if name in self._typedefs:
            return self.named(name)
        sys.exit(f"{node.coord}: this type has no translation; add one to {Path(__file__).name}")


def constants_of(enum: c_ast.Enum) -> dict[str, int]:
    constants, value = {}, -1
    for each in enum.values.enumerators:
        value = value + 1 if each.value is None else integer(each.value)
        constants[each.name.removeprefix("GPUMEMD_")] = value
    return constants


def read_headers() -> list[c_ast.Node]:
    """The declarations of gpumemd.h, without those of the system's headers."""
    options = ["-E", "-xc", f"-I{INCLUDE}", "-D__extension__="]
    unit = parse_file(str(INCLUDE / "gpumemd/gpumemd.h"), True, "cc", options)
    return [node for node in unit.ext if Path(node.coord.file).is_relative_to(INCLUDE)]


def used_names() -> set[str]:
    """The C functions that the package names, and the attributes of this file that it reads."""
    text = "\n".join(path.read_text() for path in PACKAGE.rglob("*.py") if path != OUTPUT)
    return {*re.findall(r"\bgpumemd_\w+", text), *re.findall(r"\b_?abi\.(\w+)", text)}


def generate() -> str:
    nodes, used = read_headers(), used_names()
    typedefs = {node.name: node.type for node in nodes if isinstance(node, c_ast.Typedef)}
    types = Declarations(typedefs)
    enums, fallible, infallible = [], [], []
    for node in nodes:
        if isinstance(node, c_ast.Typedef):
            if class_name(node.name) in used:
                types.named(node.name)
        elif isinstance(node.type, c_ast.Enum):
            if used.intersection(constants := constants_of(node.type)):
                enums.append("\n".join(f"{name} = {value}" for name, value in constants.items()))
        elif isinstance(node.type, c_ast.FuncDecl) and (
            node.name in used or COMPUTED_NAMES.fullmatch(node.name)
        ):
            result, arguments = types.signature(node.name, node.type)
            name, listed = node.name.removeprefix("gpumemd_"), f"[{', '.join(arguments)}]"
            # The headers keep plain `int` for status codes.
            if result == "c_int":
                fallible.append(f'"{name}": {listed},')
            else:
                infallible.append(f'"{name}": ({result}, {listed}),')
    body = "\n\n".join(
        [
            *enums,
            *types.sources.values(),
            "# The arguments of the functions that return a status code.\n"
            f"FALLIBLE: dict[str, list[Any]] = {{{''.join(fallible)}}}",
            "# The result and arguments of the others.\n"
            f"INFALLIBLE: dict[str, tuple[Any, list[Any]]] = {{{''.join(infallible)}}}",
        ]
    )
    imported = sorted(set(re.findall(r"\b(?:CFUNCTYPE|POINTER|Structure|c_\w+)", body)))
    imports = f"from ctypes import ({', '.join(imported)})\nfrom typing import Any\n"
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", OUTPUT]
    return subprocess.check_output(formatter, input=f"{HEADING}\n{imports}\n{body}\n", text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say whether the file is stale")
    checks = parser.parse_args().check
    fresh = generate()
    if not checks:
        OUTPUT.write_text(fresh)
    elif (present := OUTPUT.read_text()) != fresh:
        lines = present.splitlines(keepends=True), fresh.splitlines(keepends=True)
        sys.stderr.writelines(difflib.unified_diff(*lines, "present", "fresh"))
        sys.exit(f"{OUTPUT.relative_to(ROOT)} is stale; run ./dev lint --fix")


if __name__ == "__main__":
    main()
