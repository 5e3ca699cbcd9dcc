"""Runs builds and installed programs as a user would: with nothing of ./dev's environment."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from private_daemon import running_daemon

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
PROGRAMS = ["gpumemctl", "gpumemd", "gpumemd-bench", "gpumemd-snapshot"]
CACHE = Path(
    os.environ.get("GPUMEMD_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpumemd")
)

needs_checkout = pytest.mark.skipif(
    not (BUILD / "CMakeCache.txt").exists(), reason="needs a checkout that ./dev has built"
)


def environment(*programs, **extra):
    """`programs` are folders that go first on the path."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not re.match("GPUMEMD_(?!CACHE)|PYTHON|CUDAARCHS|LD_LIBRARY_PATH", name)
    }
    ours = (BUILD / "bin", Path(sys.executable).parent)
    path = [folder for folder in kept["PATH"].split(":") if Path(folder) not in ours]
    path = ":".join(map(str, [*programs, *path]))
    return kept | {"PATH": path} | {name: str(value) for name, value in extra.items()}


def run(*command, env=None, cwd="/", status=0):
    """Returns both streams."""
    result = subprocess.run(
        command,
        env=env or environment(),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=7200,
        check=False,
    )
    assert result.returncode == status, result.stdout[-8000:]
    return result.stdout


def block_of(page, start):
    """The fenced block that starts so."""
    text = (ROOT / "docs" / page).read_text()
    (block,) = re.findall(rf"^```\w+\n({re.escape(start)}.*?)^```", text, re.MULTILINE | re.DOTALL)
    return block


def cached(name):
    """An entry of build/'s CMake cache, or ""."""
    found = re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1] if found else ""


def has_cuda():
    return bool(cached("CUDA_cudart_static_LIBRARY")) and cached("GPUMEMD_CUDA") != "OFF"


def like_build():
    """The variables under which another build compiles as build/ did, and so hits ccache."""
    if not has_cuda():
        return {"GPUMEMD_CUDA": "OFF"}
    return {
        "GPUMEMD_CUDA": "ON",
        "CUDAARCHS": cached("CMAKE_CUDA_ARCHITECTURES"),
        "CUDAToolkit_ROOT": cached("CUDAToolkit_ROOT"),
        "GPUMEMD_NCCL_INCLUDE_DIR": cached("GPUMEMD_NCCL_INCLUDE_DIR"),
        "GPUMEMD_CUTLASS_INCLUDE_DIR": cached("GPUMEMD_CUTLASS_INCLUDE_DIR"),
    }


@contextlib.contextmanager
def build_folder():
    """A new one. ccache hits only at the depth of build/."""
    with tempfile.TemporaryDirectory(prefix="build-test-", dir=ROOT) as folder:
        yield Path(folder)


@contextlib.contextmanager
def daemon_from(programs):
    """Yields the environment of a private daemon that `programs`/gpumemctl has started."""
    env = environment(programs)
    assert shutil.which("gpumemctl", path=env["PATH"]) == str(programs / "gpumemctl")
    with running_daemon(programs, env) as directory:
        yield env | {"GPUMEMD_DIR": str(directory)}


def check_helper_programs(env, pool, folder):
    """gpumemctl finds the two that need the library. Leaves a copy of `pool` named copy."""
    run("gpumemctl", "snapshot", pool, folder / "pool.safetensors", env=env)
    run("gpumemctl", "restore", "copy", folder / "pool.safetensors", "--device=host", env=env)
    bench = ["bench", "--host", "-g2", "-b1K", "-e1K", "-n1", "--buffers=plain", "--json"]
    assert json.loads(run("gpumemctl", *bench, env=env))
