"""Choosing the parts to build, by option and by environment."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from install_harness import (
    PROGRAMS,
    ROOT,
    block_of,
    build_folder,
    cached,
    daemon_from,
    environment,
    has_cuda,
    like_build,
    needs_checkout,
    run,
)

pytestmark = needs_checkout


@pytest.fixture
def build():
    with build_folder() as folder:
        yield folder


@pytest.fixture
def cuda():
    if not has_cuda():
        pytest.skip("needs a build with CUDA")
    return like_build()


def configure(build, *options, env, status=0):
    """Returns what was printed, on one line."""
    printed = run("cmake", "-S", ROOT, "-B", build, "-GNinja", *options, env=env, status=status)
    return " ".join(printed.split())


def commands(build):
    return [entry["command"] for entry in json.loads((build / "compile_commands.json").read_text())]


def test_options_override_the_environment_and_each_says_why(build):
    env = environment(GPUMEMD_CUDA="off", GPUMEMD_WORKER="ON", GPUMEMD_JOBS=3)
    said = configure(build, "-DGPUMEMD_WORKER=OFF", env=env)
    for line in (
        "GPU back end OFF (GPUMEMD_CUDA=off in the environment)",
        "worker OFF (-DGPUMEMD_WORKER=OFF, which overrides the environment)",
        "sparsity OFF (it needs the worker)",
        "Python OFF (the default of GPUMEMD_PYTHON)",
        "tests OFF (the default of GPUMEMD_TESTS)",
        "parallel jobs 3 (GPUMEMD_JOBS=3 in the environment)",
    ):
        assert f"gpumemd: {line}" in said
    assert not re.search(r"/kernels/|/tests/|HAS_CUDA=1", " ".join(commands(build)))
    assert "pool gpumemd\n  depth = 3" in (build / "CMakeFiles/rules.ninja").read_text()
    assert "pool = gpumemd" in (build / "build.ninja").read_text()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"GPUMEMD_CUDA": "maybe"}, 'GPUMEMD_CUDA cannot be "maybe". Build the GPU back end: ON,'),
        ({"GPUMEMD_JOBS": "0"}, 'GPUMEMD_JOBS cannot be "0"'),
        ({"GPUMEMD_PYTHON": "1", "GPUMEMD_WORKER": "0"}, "The Python package needs the worker"),
    ],
)
def test_a_bad_choice_is_refused(build, choices, message):
    assert message in configure(build, env=environment(**choices), status=1)


def test_a_missing_toolkit_is_reported_or_refused(build):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"
    why = "no nvcc 12.2 or later was found; set CUDAToolkit_ROOT"
    assert f"GPU back end OFF ({why})" in configure(build, hidden, env=environment())
    assert why in configure(build, "-DGPUMEMD_CUDA=ON", env=environment(), status=1)


@pytest.mark.parametrize(
    ("nvidia_smi", "reason", "code"),
    [
        ("printf '8.6\\n9.0\\n8.6\\n'", "86, 90 (this machine's GPUs)", "86 90"),
        ("echo 'driver 5.8 failed'; exit 9", "120 (this machine has no GPU", "80 90 100 120"),
    ],
)
def test_architectures_follow_the_machine(build, cuda, tmp_path, nvidia_smi, reason, code):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = environment(tmp_path, **(cuda | {"CUDAARCHS": "", "GPUMEMD_NVCC_THREADS": 4}))
    said = configure(build, env=env)
    if "need CUDA 12.8" in said:
        pytest.skip("needs CUDA 12.8")
    assert reason in said
    assert "nvcc threads 4 (GPUMEMD_NVCC_THREADS=4 in the environment)" in said
    nvcc = next(command for command in commands(build) if "cuda_kernels.cu" in command)
    assert re.findall(r"sm_(\d+)", nvcc) == code.split()
    assert f"code=[compute_{code.split()[-1]}," in nvcc
    assert "--threads=4" in nvcc


def test_the_daemon_builds_for_gpus_from_headers_alone(build, cuda, tmp_path):
    headers = tmp_path / "cuda/include"
    headers.mkdir(parents=True)
    for path in Path(cached("CUDAToolkit_BIN_DIR")).with_name("include").glob("*.h"):
        (headers / path.name).symlink_to(path)
    env = environment(**(cuda | {"CUDAToolkit_ROOT": headers.parent, "GPUMEMD_WORKER": "OFF"}))
    env["PATH"] = ":".join(f for f in env["PATH"].split(":") if not shutil.which("nvcc", path=f))
    if not shutil.which("cmake", path=env["PATH"]):
        pytest.skip("nvcc lies beside cmake, and cannot be hidden")
    said = configure(build, env=env)
    assert "GPU back end ON (found the headers of CUDA" in said
    assert not re.search(r"bin/nvcc|cudart", (build / "build.ninja").read_text())
    assert any(str(headers) in command for command in commands(build))

    run("cmake", "--build", build, "--target", *PROGRAMS[:2], env=env)
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix", env=env)
    programs = tmp_path / "prefix/bin"
    assert sorted(path.name for path in programs.iterdir()) == PROGRAMS[:2]
    with daemon_from(programs) as env:
        assert "host" in run("gpumemctl", "status", env=env)


def test_python_is_installed_and_sparsity_left_out(build, tmp_path):
    env = environment(GPUMEMD_SPARSITY="OFF", **like_build())
    said = configure(build, "-DGPUMEMD_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}", env=env)
    assert "sparsity OFF (GPUMEMD_SPARSITY=OFF in the environment)" in said
    assert "Python ON (-DGPUMEMD_PYTHON=ON)" in said
    assert not [command for command in commands(build) if "sparsity" in command]
    run("cmake", "--build", build, "--target", *PROGRAMS, env=env)
    run("cmake", "--install", build, "--prefix", tmp_path)

    (site,) = tmp_path.glob("lib/python3.*/site-packages")
    script = "import gpumemd.optimizers; print('optimizers work'); import gpumemd.sparsity"
    printed = run(sys.executable, "-uc", script, env=environment(PYTHONPATH=site), status=1)
    assert "optimizers work\n" in printed
    assert f"ImportError: {site}/gpumemd/libgpumemd.so.0 lacks" in printed
    assert "built with GPUMEMD_SPARSITY=OFF" in printed


def test_the_page_lists_the_packages_that_dev_installs():
    script = (
        'source scripts/install.sh; install_packages() { echo "$@"; }; install_build_packages OFF'
    )
    installed = set(run("bash", "-c", script, cwd=ROOT).split())
    listed = set(block_of("install.md", "sudo apt-get").split()[3:])
    assert listed - {"\\"} == installed - {"ccache"}
