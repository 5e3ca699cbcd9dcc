"""Writes the man pages and the shells' completions from the programs' own descriptions.

Usage: generate.py BIN_DIRECTORY SHARE_DIRECTORY
"""

import pathlib
import subprocess
import sys

import completions
from commands import Command, Parameter, describe


def _roff(text: str) -> str:
    return r"\&" + text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")


def _entries(parameters: list[Parameter]) -> list[str]:
    lines = []
    for parameter in parameters:
        heading = ", ".join(rf"\fB{_roff(name)}\fR" for name in parameter.names)
        if parameter.placeholder and parameter.names[0].startswith("-"):
            heading += rf" \fI{_roff(parameter.placeholder)}\fR"
        text = parameter.help + "."
        if parameter.choices:
            text += f" One of {', '.join(parameter.choices)}."
        if parameter.default and "default" not in parameter.help:
            text += f" Default: {parameter.default}."
        lines += [".TP", heading, _roff(text)]
    return lines


def _man_page(template: str, program: Command, version: str) -> str:
    commands = []
    for command in program.commands:
        own = [option for option in command.options if "--help" not in option.names]
        commands += [f'.SS "{_roff(command.usage)}"']
        commands += [_roff(command.help + "."), *_entries(command.positionals + own)]
    return (
        template.replace("@VERSION@", version)
        .replace("@OPTIONS@", "\n".join(_entries(program.options)))
        .replace("@COMMANDS@", "\n".join(commands))
    )


def main(bin_dir: pathlib.Path, share: pathlib.Path) -> None:
    for name, section in (("gpumemd", 8), ("gpumemctl", 1)):
        program = describe(bin_dir / name)
        version = subprocess.check_output([bin_dir / name, "--version"], text=True).strip()
        template = pathlib.Path(__file__).with_name(f"{name}.{section}.in").read_text()
        files = {
            f"man/man{section}/{name}.{section}": _man_page(template, program, version),
            f"bash-completion/completions/{name}": completions.bash(program),
            f"zsh/vendor-completions/_{name}": completions.zsh(program),
            f"fish/vendor_completions.d/{name}.fish": completions.fish(program),
        }
        for path, text in files.items():
            (share / path).parent.mkdir(parents=True, exist_ok=True)
            (share / path).write_text(text)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(pathlib.Path(sys.argv[1]).absolute(), pathlib.Path(sys.argv[2]))
