"""The Debian package, unpacked. test_systemd_vm.py installs it."""

import gzip
import json
import os
import re
import shutil
import subprocess

import pytest
import tomllib
from debian_package import ROOT, build_package, complaints, need, output
from private_daemon import running_daemon

UNIT = "gpumemd.service"
pytestmark = pytest.mark.skipif(
    not (ROOT / "deploy/debian").exists(), reason="needs the source tree"
)


@pytest.fixture(scope="module")
def package(bin_dir, tmp_path_factory):
    return build_package(bin_dir, tmp_path_factory.mktemp("deb") / "it's $(here)")


@pytest.fixture(scope="module")
def root(package):
    output("dpkg-deb", "--extract", package, root := package.parents[1] / "root")
    return root


def test_lintian_has_no_error_or_warning(package):
    need("lintian")
    output("lintian", "--allow-root", "--fail-on", "error,warning", package)


def test_dependencies_are_the_libraries_and_none_is_nvidias(package):
    depends = output("dpkg-deb", "--field", package, "Depends")
    assert "libgrpc++" in depends
    assert not re.search("cuda|nccl|nvidia", depends)


def test_removal_stops_the_service_before_it_empties_the_store(package):
    script = output("dpkg-deb", "--info", package, "prerm")
    assert script.index("deb-systemd-invoke stop") < script.index("systemctl clean")


def test_programs_find_each_other(root, tmp_path):
    environment = {"LD_LIBRARY_PATH": str(root / "usr/lib")}

    def control(*arguments):
        return output(root / "usr/bin/gpumemctl", *arguments, env=environment)

    with running_daemon(root / "usr/bin", environment) as directory:
        environment["GPUMEMD_DIR"] = str(directory)
        control("create", "p", "--device", "host")
        control("snapshot", "p", tmp_path / "p.safetensors")
        assert (tmp_path / "p.safetensors").exists()
        assert "--minbytes" in control("bench", "--help")


@pytest.mark.parametrize("drop_in", [False, True])
def test_systemd_verifies_the_unit_and_rates_it(root, tmp_path, drop_in):
    need("systemd-analyze")
    (shipped,) = root.rglob(UNIT)
    unit = tmp_path / UNIT
    # verify looks for the programs.
    unit.write_text(re.sub(r"(?m)^(Exec\w+=[-+]*)/usr", rf"\1{root}/usr", shipped.read_text()))
    if drop_in:
        (tmp_path / f"{UNIT}.d").mkdir()
        shutil.copy(root / "usr/share/gpumemd/systemd/snapshot-rpc.conf", tmp_path / f"{UNIT}.d")
    assert not complaints(output("systemd-analyze", "verify", "--man=no", unit))
    # In tenths.
    threshold = 50 if drop_in else 25
    output("systemd-analyze", "security", "--offline=true", f"--threshold={threshold}", unit)


def test_commented_settings_are_the_defaults_and_valid_examples(root, tmp_path):
    def settings(text):
        (tmp_path / "c.toml").write_text(text.replace('"gpumemd"', str(os.getgid())))
        return output(root / "usr/bin/gpumemd", "--check-config", "--config", tmp_path / "c.toml")

    def keys(table):
        return set(table).union(*(keys(value) for value in table.values() if type(value) is dict))

    shipped = (root / "etc/gpumemd/gpumemd.toml").read_text()
    enabled = re.sub(r"(?m)^#(?!#)", "", shipped)
    assert settings(enabled.partition("## The commented values above")[0]) == settings(shipped)

    need("openssl")
    (tmp_path / "tls").mkdir()
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=n -keyout node.key -out node.pem"
    output(*request.split(), cwd=tmp_path / "tls")
    shutil.copy(tmp_path / "tls/node.pem", tmp_path / "tls/operators.pem")
    assert keys(tomllib.loads(settings(enabled))) <= keys(tomllib.loads(enabled))


def help_of(root, program, *command):
    """The long options and the commands that --help names."""
    text = output(root / "usr/bin" / program, *command, "--help")
    options = set(re.findall(r"(?m)^  (?:-\w,)?(--[\w-]+)", text))
    return options, re.findall(r"(?m)^  (\w[\w-]*)", text.partition("Subcommands:")[2])


@pytest.mark.parametrize("page", ["man8/gpumemd.8", "man1/gpumemctl.1"])
def test_man_page_has_every_command_and_option(root, page):
    need("man", "groff")
    program = page[5:-2]
    source = gzip.decompress((root / f"usr/share/man/{page}.gz").read_bytes()).decode()
    text = output("man", "--warnings", "-l", "-", input=source, env=os.environ | {"LC_ALL": "C"})
    assert not re.search("warning|@", text)
    head, *sections = re.split(r"(?m)^   (?=[a-z])", text)
    options, commands = help_of(root, program)
    assert options == set(re.findall(r"(?m)^ {7}(?:-\w, )?(--[\w-]+)", head))
    assert [section.split()[0] for section in sections] == commands
    for command, section in zip(commands, sections, strict=True):
        described = set(re.findall(r"(?m)^ {7}(?:-\w, )?(--[\w-]+)", section))
        assert described == help_of(root, program, command)[0] - {"--help"}


def test_man_page_has_arguments_choices_and_defaults_and_nothing_hidden(root):
    need("man", "groff")
    page = root / "usr/share/man/man1/gpumemctl.1.gz"
    text = " ".join(output("man", "-l", page, env=os.environ | {"LC_ALL": "C"}).split())
    for words in (
        "delete POOL... Delete pools",
        "quota [TENANT] [DEVICE] [SIZE] Show the quotas",
        "snapshot POOL PATH Write a pool",
        "--label KEY=VALUE",
        "One of auto, host. Default: auto.",
        "-o, --op OP The reduction. One of sum, min, max. Default: sum.",
    ):
        assert words in text
    assert not re.search("describe-commands|as-rank|For shell completion", text)


# Each prints, for each line that it is given, the completions and then a line with a dot.
BASH = r"""
source /usr/share/bash-completion/bash_completion
for program in gpumemd gpumemctl; do source "$SHARE/bash-completion/completions/$program"; done
compopt() { :; }
for COMP_LINE; do
  read -ra COMP_WORDS <<<"$COMP_LINE"
  [[ $COMP_LINE != *' ' ]] || COMP_WORDS+=('')
  COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMP_POINT=${#COMP_LINE} COMPREPLY=()
  "_${COMP_WORDS[0]}"
  # As the shell would read what it inserts.
  eval "printf '%s\n' ${COMPREPLY[*]} ."
done
"""
FISH = r"""
set fish_complete_path $SHARE/fish/vendor_completions.d
for line in $argv
    complete --do-complete $line | string replace -r '\t.*' ''
    echo .
end
"""
# zsh completes only on a terminal. compadd -O reports the matches.
ZSH = r"""
zmodload zsh/zpty
cat >setup <<'END'
fpath=($SHARE/zsh/vendor-completions $fpath)
autoload compinit && compinit -u -D
compadd() {
  local -a found
  if (( ! ${@[(I)-[ODA]]} )); then builtin compadd -O found "$@"; print -rl -- $found >>matches; fi
  builtin compadd "$@"
}
finish() { print . >>matches; BUFFER=; print DONE$((6 * 7)) }
zle -N finish && bindkey -e && bindkey '^G' finish
unsetopt auto_list
END
zpty shell zsh -f -i
zpty -w shell 'source ./setup; print READY$((6 * 7))'
zpty -r shell said '*READY42*'
for line; do
  zpty -w -n shell "$line"$'\t\x07'
  zpty -r shell said '*DONE42*'
done
zpty -d shell
cat matches
"""
SHELLS = {
    "bash": ["bash", "-c", BASH, "bash"],
    "fish": ["fish", "--no-config", "-c", FISH],
    "zsh": ["zsh", "-f", "-c", ZSH, "zsh"],
}


@pytest.mark.parametrize("shell", SHELLS)
def test_shell_completes_commands_options_and_names(root, daemon, tmp_path, shell):
    need(shell)
    if shell == "bash" and not os.path.exists("/usr/share/bash-completion/bash_completion"):
        pytest.skip("needs bash-completion")
    pools = {"weights", "$(touch ran) `touch ran` *", "two words"}
    for pool in pools:
        output(root / "usr/bin/gpumemctl", "create", pool, "--device", "host")
    status = json.loads(output(root / "usr/bin/gpumemctl", "status", "--json"))
    devices = {device["name"].partition("/")[2] for device in status["devices"]}
    (tmp_path / "file.toml").touch()
    shared, commands = help_of(root, "gpumemctl")
    control = f"gpumemctl --dir {daemon}"
    expected = {
        "gpumemd --": help_of(root, "gpumemd")[0],
        "gpumemd --config fi": {"file.toml"},
        "gpumemctl ": set(commands),
        "gpumemctl --json sl": {"sleep"},
        "gpumemctl bench --op m": {"min", "max"},
        "gpumemctl snapshot weights fi": {"file.toml"},
        f"{control} sleep ": pools,
        f"{control} sleep --timeout 5s w": {"weights"},
        f"{control} delete a b w": {"weights"},
        f"gpumemctl wake --dir {daemon} w": {"weights"},
        f"{control} quota u": {f"uid-{os.geteuid()}"},
        f"{control} quota someone ": devices,
        f"{control} pools --device h": {"host"},
        "gpumemctl sleep w": set(),
    }
    for command in commands:
        own = help_of(root, "gpumemctl", command)[0]
        expected[f"gpumemctl {command} --"] = own | shared - {"--version"}
    environment = {
        "PATH": f"{root}/usr/bin:/usr/bin:/bin",
        "HOME": str(tmp_path),
        "SHARE": str(root / "usr/share"),
        "GPUMEMD_DIR": str(tmp_path),
        "TERM": "xterm",
    }
    said = output(*SHELLS[shell], *expected, env=environment, cwd=tmp_path, timeout=120)
    offered = [set(part.splitlines()) - {""} for part in re.split(r"(?m)^\.$", said)[:-1]]
    assert dict(zip(expected, offered, strict=True)) == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--build", "nowhere"], "has no bin/gpumemd"),
        (["--revision", "a b"], "--revision takes"),
        (["--output"], "Usage:"),
    ],
)
def test_wrong_arguments_are_refused(arguments, words):
    need("dpkg")
    command = [ROOT / "dev", "package", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert words in done.stderr
