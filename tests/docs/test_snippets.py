"""Runs the manual's fenced blocks, as they stand in the pages, against a real daemon."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import traceback

import pytest
import settings
from pages import BLOCKS, ROOT
from processes import Process

ON_A_GPU = "run on a GPU"
RUN_HERE = ("python", "sh", "c", "cpp", "toml")
OPTIONAL_TOOLS = ("grpcurl", "jq")


def cases(*languages):
    def marks(block):
        yield from [pytest.mark.gpu] * (block.marker == ON_A_GPU)
        yield from [pytest.mark.slow] * (block.name in settings.SLOW)

    chosen = (b for b in BLOCKS if b.language in languages and b.marker in ("", ON_A_GPU))
    return pytest.mark.parametrize(
        "block", [pytest.param(block, id=block.name, marks=list(marks(block))) for block in chosen]
    )


def shell(script):
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _execute(pipe, folder, sources):
    os.chdir(folder)
    names = {"__name__": "__main__", "shell": shell}
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for source in sources:
                exec(source, names)
        pipe.send((printed.getvalue(), None))
    except BaseException:
        pipe.send(("", traceback.format_exc()))


def run_python(folder, *sources):
    """What they print, in a process of their own."""
    with Process(_execute, folder, sources) as process:
        printed, error = process.receive()
    assert error is None, error
    return printed


def assert_prints(block, printed):
    assert set(block.prints) <= set(printed.splitlines())


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.name)
def test_a_block_is_run_or_says_why_not(block):
    if test := re.fullmatch(r"run by (\S+)", block.marker):
        assert block.page.name in (ROOT / test[1]).read_text()
    elif block.marker in ("", ON_A_GPU):
        assert block.language in (*RUN_HERE, "text")
    else:
        assert re.fullmatch(r"not run: \S+ .+", block.marker)


def test_every_setting_is_for_a_block():
    keys = {*settings.AROUND, *settings.AROUND_FRAGMENT, *settings.SLOW}
    assert keys <= {block.name for block in BLOCKS}


@cases("python", "sh")
def test_a_script_runs(block, daemon, tmp_path, monkeypatch):
    for tool in OPTIONAL_TOOLS:
        if re.search(rf"\b{tool} ", block.code) and not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    if block.marker != ON_A_GPU:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before, after = settings.AROUND.get(block.name, ("", ""))
    code = block.code if block.language == "python" else f"print(shell({block.code!r}))"
    assert_prints(block, run_python(tmp_path, settings.PYTHON, before, code, after))


def test_a_script_that_fails_is_noticed(tmp_path):
    with pytest.raises(AssertionError, match="no_such_command"):
        run_python(tmp_path, "shell('no_such_command; true')")


@cases("c", "cpp")
def test_a_program_builds_and_runs(block, daemon, bin_dir, tmp_path):
    if not (ROOT / "client/include").exists():
        pytest.skip("needs the source tree")
    source = block.code
    if "int main(" not in source:
        before, after = settings.AROUND_FRAGMENT[block.name]
        source = (
            settings.FRAGMENT_HEADER + before + "\n" + source + after + settings.FRAGMENT_FOOTER
        )
    (tmp_path / f"main.{block.language}").write_text(source)
    compiler = ["cc", "-std=c99"] if block.language == "c" else ["c++", "-std=c++20"]
    library = bin_dir.parent / "lib"
    command = [*compiler, "-Wall", "-Werror", f"main.{block.language}", "-o", "main"]
    command += [f"-I{ROOT}", f"-I{ROOT}/client/include", f"-L{library}", f"-Wl,-rpath,{library}"]
    command += ["-lgpumemd", *shell("pkg-config --cflags --libs absl_statusor absl_time").split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_prints(block, subprocess.check_output(tmp_path / "main", text=True))


def test_every_config_is_valid(tmp_path):
    for block in BLOCKS:
        if (block.language, block.marker) == ("toml", ""):
            (tmp_path / "gpumemd.toml").write_text(block.code)
            shell(f"gpumemd --check-config --config {tmp_path}/gpumemd.toml")
