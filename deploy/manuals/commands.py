"""The programs' command lines, as CLI11 describes them through proto/command_description.h."""

import dataclasses
import json
import pathlib
import subprocess
from typing import Any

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
    required: bool
    repeats: bool


@dataclasses.dataclass
class Command:
    name: str
    help: str
    options: list[Parameter]
    positionals: list[Parameter]
    commands: list["Command"]

    @property
    def usage(self) -> str:
        """Its name and its positionals, with the optional ones in brackets."""
        words = [self.name]
        for positional in self.positionals:
            word = positional.names[0] + "..." * positional.repeats
            words.append(word if positional.required else f"[{word}]")
        return " ".join(words)


def _parameter(found: dict[str, Any]) -> Parameter:
    key = found["names"][-1].lstrip("-").lower()
    # CLI11 gives a value's choices only as part of its type, as in TEXT:{auto,host}.
    placeholder, _, check = found["type"].partition(":")
    if placeholder == "TEXT":
        placeholder = _PLACEHOLDERS.get(key, key.upper())
    return Parameter(
        found["names"],
        found["help"],
        placeholder,
        _KINDS.get(key, "") if placeholder else "",
        check.strip("{}").split(",") if check.startswith("{") else [],
        found["default"].strip("[]"),
        found["required"],
        found["repeats"],
    )


def _ask(program: pathlib.Path, *words: str) -> Any:
    return json.loads(subprocess.check_output([program, *words, "--describe-commands"]))


def _command(program: pathlib.Path, found: dict[str, Any]) -> Command:
    # A command that passes its arguments on has the parameters of the program that it runs.
    own = _ask(program, found["name"]) if found["forwards"] else found
    return Command(
        found["name"],
        found["help"],
        [_parameter(each) for each in own["options"]],
        [_parameter(each) for each in own["positionals"]],
        [_command(program, each) for each in own["commands"]],
    )


def describe(program: pathlib.Path) -> Command:
    return _command(program, _ask(program))


def options_of(program: Command, command: Command) -> list[Parameter]:
    """Its own, and those of the program that every command takes."""
    own = {name for option in command.options for name in option.names} | {"--version"}
    return command.options + [o for o in program.options if not own.intersection(o.names)]
