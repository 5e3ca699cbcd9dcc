"""The programs' command lines, as their own --help gives them."""

import dataclasses
import pathlib
import re
import subprocess

# What the shells offer for a value, by the name of its option or positional.
_KINDS = {
    "config": "file",
    "device": "devices",
    "dir": "directory",
    "path": "file",
    "pool": "pools",
    "share": "tenants",
    "tenant": "tenants",
}
_PLACEHOLDERS = {"dir": "DIRECTORY", "share": "TENANT"} | dict.fromkeys(
    ["interval", "timeout", "ttl"], "DURATION"
)
# CLI11 starts a description in this column, or on the next line.
_COLUMN = 30
_NAMES = r"(?P<names>-[\w-]+(?:, *-[\w-]+)*|\w[\w-]*)"
_VALUE = r"(?P<type>KEY=VALUE|[A-Z]+)(?::\{(?P<choices>[^}]*)\})?(?:(?:=| (?=\[))(?P<default>\S+))?"
_ENTRY = re.compile(rf"{_NAMES}(?: {_VALUE})?(?P<marks>(?: +(?:\.\.\.|REQUIRED))*)")


@dataclasses.dataclass
class Parameter:
    names: list[str]
    help: str
    # Empty for a flag.
    placeholder: str
    # A value of _KINDS, or empty.
    kind: str
    choices: list[str]
    default: str
    repeats: bool


@dataclasses.dataclass
class Command:
    name: str
    help: str
    usage: str
    options: list[Parameter]
    positionals: list[Parameter]
    commands: list["Command"]


def _parameter(entry: str, description: str) -> Parameter:
    found = _ENTRY.fullmatch(entry)
    if not found:
        raise ValueError(f"cannot read {entry!r} in --help; has CLI11 changed its format?")
    names = re.split(", *", found["names"])
    key = names[-1].lstrip("-").lower()
    placeholder = found["type"] or ""
    if placeholder == "TEXT":
        placeholder = _PLACEHOLDERS.get(key, key.upper())
    return Parameter(
        names,
        description,
        placeholder,
        _KINDS.get(key, "") if placeholder else "",
        found["choices"].split(",") if found["choices"] else [],
        (found["default"] or "").strip("[]"),
        "..." in found["marks"],
    )


def _sections(text: str) -> dict[str, list[list[str]]]:
    """Under each heading in lower case, its entries and their descriptions."""
    sections: dict[str, list[list[str]]] = {}
    entries = None
    for line in text.splitlines():
        if re.fullmatch(r"\w+:", line):
            entries = sections.setdefault(line[:-1].lower(), [])
        elif entries is None or not line.startswith("  "):
            entries = None
        elif line[:_COLUMN].isspace():
            entries[-1][1] = f"{entries[-1][1]} {line.strip()}".strip()
        elif line[_COLUMN - 1 : _COLUMN] == " " and not _ENTRY.fullmatch(line.strip()):
            entries.append([line[:_COLUMN].strip(), line[_COLUMN:].strip()])
        else:
            entries.append([line.strip(), ""])
    return sections


def describe(program: pathlib.Path, *words: str) -> Command:
    text = subprocess.check_output([program, *words, "--help"], text=True)
    sections = _sections(text)
    usage = re.search(r"\[OPTIONS\](.*)", text)
    if not usage or not sections.get("options"):
        raise ValueError(f"cannot read {program.name}'s --help; has CLI11 changed its format?")
    return Command(
        words[-1] if words else program.name,
        "",
        usage[1].strip(),
        [_parameter(*entry) for entry in sections["options"]],
        [_parameter(*entry) for entry in sections.get("positionals", [])],
        [
            dataclasses.replace(describe(program, name), help=description)
            for name, description in sections.get("subcommands", [])
        ],
    )


def options_of(program: Command, command: Command) -> list[Parameter]:
    """Its own, and those of the program that every command takes."""
    own = {name for option in command.options for name in option.names} | {"--version"}
    return command.options + [o for o in program.options if not own.intersection(o.names)]
