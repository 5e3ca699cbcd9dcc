"""Completion for bash, zsh and fish. Names of pools come from the daemon, and stay text."""

import re
import shlex
import string

from commands import Command, Parameter, options_of

_BASH = r"""# Generated from @program's description of its commands.

# Sets options, takes (what each option's value is) and positionals for the command $1.
_@{program}_grammar() {
  case $1 in
@grammar
  esac
}

_@program() {
  local cur prev words cword split
  _init_completion -s -n : || return
  local command='' options positionals=() directory=() count=0 i word kind
  local -A takes=()
  _@{program}_grammar ''
  for ((i = 1; i < cword; i++)); do
    word=${words[i]}
    if [[ $word == --dir=* ]]; then
      directory=("$word")
    elif [[ $word == -* ]]; then
      [[ $word != --dir ]] || directory=(--dir "${words[i + 1]}")
      [[ -z ${takes[$word]-} ]] || ((++i))
    elif [[ -z $command ]]; then
      command=$word
      _@{program}_grammar "$command"
    else
      ((++count))
    fi
  done
  if [[ $split == true ]] || ((i > cword)); then
    kind=${takes[$prev]-}
  elif [[ $cur != -* ]] && ((count < ${#positionals[@@]})); then
    kind=${positionals[count]}
  elif [[ $cur != -* && " ${positionals[*]}" == *... ]]; then
    kind=${positionals[-1]}
  else
    kind=words:$options
  fi
  kind=${kind%...}
  case $kind in
    file) _filedir ;;
    directory) _filedir -d ;;
    words:*) mapfile -t COMPREPLY < <(compgen -W "${kind#words:}" -- "$cur") ;;
    devices | pools | tenants)
      while IFS= read -r word; do
        printf -v word %q "$word"
        [[ $word != "$cur"* ]] || COMPREPLY+=("$word")
      done < <(gpumemctl "${directory[@@]}" names "$kind" 2>/dev/null)
      __ltrim_colon_completions "$cur"
      ;;
  esac
}

complete -F _@program @program
"""

_ZSH = r"""#compdef @program
# Generated from @program's description of its commands.

local curcontext=$curcontext state state_descr line
local -A opt_args
local -a directory
@body
"""

_ZSH_COMMANDS = r"""
_gpumemctl_names() {
  local -a names expl
  (( $+opt_args[--dir] )) && directory=(--dir "${(Q)opt_args[--dir]}")
  names=(${(f)"$(gpumemctl $directory names $1 2>/dev/null)"})
  _wanted $1 expl $1 compadd -a names
}

_arguments -C -S @options '(-):command:->command' '(-)*::argument:->argument' && return
(( $+opt_args[--dir] )) && directory=(--dir "${(Q)opt_args[--dir]}")
if [[ $state == command ]]; then
  local -a choices=(@commands)
  _describe command choices
  return
fi
case $words[1] in
@cases
esac"""

_FISH_HELPERS = r"""
# Prints the command and its positionals so far.
function __gpumemctl_words
    set -l skip true
    for word in (commandline -opc)
        if $skip
            set skip false
        else if contains -- $word @valued
            set skip true
        else if not string match -q -- '-*' $word
            printf '%s\n' $word
        end
    end
end

# Whether the command is $name, and between $least and $most positionals have been typed.
function __gpumemctl_at -a name least most
    set -l words (__gpumemctl_words)
    test "$words[1]" = "$name" -a (count $words[2..]) -ge $least -a (count $words[2..]) -le $most
end

function __gpumemctl_names -a kind
    set -l words (commandline -opc)
    set -l directory (string match -- '--dir=*' $words)
    if set -l at (contains -i -- --dir $words)
        set directory --dir $words[(math $at + 1)]
    end
    gpumemctl $directory names $kind 2>/dev/null
end
"""
_ANY_NUMBER = 9999


class _Template(string.Template):
    delimiter = "@"


def _bash_kind(parameter: Parameter) -> str:
    return "words:" + " ".join(parameter.choices) if parameter.choices else parameter.kind or "any"


def bash(program: Command) -> str:
    cases = []
    for command in [program, *program.commands]:
        options = options_of(program, command)
        names = " ".join(name for option in options for name in option.names)
        takes = " ".join(
            f"[{name}]={shlex.quote(_bash_kind(option))}"
            for option in options
            for name in option.names
            if option.placeholder
        )
        positionals = [_bash_kind(p) + "..." * p.repeats for p in command.positionals]
        if command.commands:
            positionals = ["words:" + " ".join(each.name for each in command.commands)]
        cases.append(
            f"    {shlex.quote('' if command is program else command.name)})\n"
            f"      options={shlex.quote(names)}\n"
            f"      takes=({takes})\n"
            f"      positionals=({shlex.join(positionals)})\n"
            "      ;;"
        )
    return _Template(_BASH).substitute(program=program.name, grammar="\n".join(cases))


def _zsh_action(parameter: Parameter) -> str:
    if parameter.choices:
        return f"({' '.join(parameter.choices)})"
    actions = {"": " ", "file": "_files", "directory": "_files -/"}
    return actions.get(parameter.kind, f" _gpumemctl_names {parameter.kind}")


def _zsh_arguments(options: list[Parameter], positionals: list[Parameter]) -> str:
    specs = []
    for option in options:
        description = re.sub(r"([][\\:])", r"\\\1", option.help)
        value = f":{option.placeholder}:{_zsh_action(option)}" if option.placeholder else ""
        for name in option.names:
            joiner = "" if not value else "=" if name.startswith("--") else "+"
            specs.append(f"{'*' * option.repeats}{name}{joiner}[{description}]{value}")
    specs += [f"{'*' * p.repeats}:{p.names[0]}:{_zsh_action(p)}" for p in positionals]
    return "".join(f" \\\n    {shlex.quote(spec)}" for spec in specs).lstrip(" ")


def zsh(program: Command) -> str:
    options = _zsh_arguments(program.options, [])
    body = f"_arguments -S {options}"
    if program.commands:
        body = _Template(_ZSH_COMMANDS).substitute(
            options=options,
            commands="".join(
                "\n    " + shlex.quote(f"{c.name}:{c.help}") for c in program.commands
            ),
            cases="\n".join(
                f"  {c.name}) _arguments -S "
                f"{_zsh_arguments(options_of(program, c), c.positionals)} ;;"
                for c in program.commands
            ),
        )
    return _Template(_ZSH).substitute(program=program.name, body=body)


def _fish_values(parameter: Parameter) -> list[str]:
    if parameter.choices:
        return ["-f", "-a", " ".join(parameter.choices)]
    values = {
        "": ["-f"],
        "file": ["-F"],
        "directory": ["-f", "-a", "(__fish_complete_directories)"],
    }
    return values.get(parameter.kind, ["-f", "-a", f"(__gpumemctl_names {parameter.kind})"])


def fish(program: Command) -> str:
    rules = [["-f"]]
    valued = set()
    for command in [program, *program.commands]:
        at = "__gpumemctl_at " + ("''" if command is program else command.name)
        when = ["-n", f"{at} 0 {_ANY_NUMBER}"] if program.commands else []
        for option in options_of(program, command):
            rule = [*when, "-d", option.help]
            for name in option.names:
                rule += ["-l" if name.startswith("--") else "-s", name.lstrip("-")]
            if option.placeholder:
                rule += ["-r", *_fish_values(option)]
                valued.update(option.names)
            rules.append(rule)
        rules += [[*when, "-a", each.name, "-d", each.help] for each in command.commands]
        for place, positional in enumerate(command.positionals):
            last = _ANY_NUMBER if positional.repeats else place
            rules.append(["-n", f"{at} {place} {last}", *_fish_values(positional)])
    # -f is a flag of one command and takes a value in another, which has no positionals.
    valued = {name for name in valued if name.startswith("--")}
    helpers = _Template(_FISH_HELPERS).substitute(valued=" ".join(sorted(valued)))
    lines = [f"# Generated from {program.name}'s description of its commands."]
    lines.append(helpers if program.commands else "")
    lines += [shlex.join(["complete", "-c", program.name, *rule]) for rule in rules]
    return "\n".join(lines) + "\n"
