"""The wheel, in virtual environments outside the checkout.

It is built with build/'s choices, which is cheap. GPUMEMD_TEST_WHEEL names one to test instead.
"""

import contextlib
import os
import re
import shutil
import signal
import site
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from install_harness import (
    BUILD,
    CACHE,
    PROGRAMS,
    ROOT,
    check_helper_programs,
    daemon_from,
    environment,
    like_build,
    needs_checkout,
    run,
)

pytestmark = needs_checkout

# What manylinux lets a wheel expect of the system.
SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z))\.so[.\d]*")
# The tests of what install.md says that the oldest PyTorch lacks.
NEWER_PYTORCH = (
    "accumulate_in_float32",
    "(masters_are_the_float32_run and True)",  # With accumulate_in_fp32.
    "look_alike_is_noticed",
    "need_no_new_checks",
    "other_kind_of_decay",
)
COUNT = """
import ctypes, sys, gpumemd
count = gpumemd.open_pool(sys.argv[1], "host", durable=True).tensor("count", (1,), "int64")
value = ctypes.c_int64.from_address(count.data_ptr())
value.value += 1
print(value.value)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if given := os.environ.get("GPUMEMD_TEST_WHEEL"):
        return Path(given).absolute()
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "dev", "wheel", folder, env=environment(**like_build()))
    (path,) = folder.iterdir()
    return path


def make_venv(folder, python=sys.executable):
    run(python, "-m", "venv", "--without-pip", folder)
    return folder


def pip_install(venv, *arguments, env=None):
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    return run(*pip, "install", "--no-compile", *arguments, env=env)


def site_of(venv):
    (folder,) = venv.glob("lib/python3*/site-packages")
    return folder


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    """Holds the wheel and nothing else."""
    folder = make_venv(tmp_path_factory.mktemp("venv") / "ein ördner")
    pip_install(folder, "--no-index", wheel)
    return folder


@contextlib.contextmanager
def lent_pytorch(venv):
    """Puts this Python's packages behind the venv's, which saves a download of gigabytes."""
    link = site_of(venv) / "lent.pth"
    link.write_text("\n".join(site.getsitepackages()))
    yield
    link.unlink()


def check_pools_and_programs(venv, folder):
    with daemon_from(venv / "bin") as env:
        assert [run("python", "-c", COUNT, "runs", env=env) for _ in range(2)] == ["1\n", "2\n"]
        check_helper_programs(env, "runs", folder)
        assert run("python", "-c", COUNT, "copy", env=env) == "3\n"
        script = "import gpumemd, importlib.metadata as m; print(m.version('gpumemd'))"
        version = run("python", "-c", script, env=env)
        assert run("gpumemd", "--version", env=env) == version


def check_resume_example(venv, folder, device="cpu"):
    examples = shutil.copytree(ROOT / "examples", folder / "examples")
    small = ["--size=tiny", "--steps=30", "--batch=4", "--context=32", f"--device={device}"]
    env = environment(venv / "bin")
    where = run("python", "-c", "import gpumemd; print(gpumemd._native.library._name)", env=env)
    assert where.startswith(str(venv))
    printed = run("python", "train_gpt2.py", "--compare", *small, env=env, cwd=examples)
    assert "SIGKILL at a random instant" in printed
    assert "resumed 'gpt2' at step" in printed


def test_it_holds_the_whole_package_for_any_python(wheel):
    assert re.fullmatch(r"gpumemd-[\d.]+-py3-none-manylinux_\w+\.whl", wheel.name)
    source = ROOT / "client/python"
    expected = {str(path.relative_to(source)) for path in source.glob("gpumemd/**/*.py")}
    expected |= {"gpumemd/py.typed", "gpumemd/libgpumemd.so.0"}
    expected |= {f"gpumemd/bin/{name}" for name in PROGRAMS}
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if re.match(r"gpumemd/.*[^/]$", name)} == expected


def test_it_takes_only_the_c_and_cpp_runtimes_from_the_system(venv):
    package = site_of(venv) / "gpumemd"
    for path in [package / "libgpumemd.so.0", *package.glob("bin/*")]:
        needed = dict(re.findall(r"(\S+) => (.*?)(?: \(0x.*)?$", run("ldd", path), re.MULTILINE))
        outside = [name for name, where in needed.items() if not where.startswith(str(venv))]
        assert [name for name in outside if not SYSTEM.fullmatch(name)] == []
        assert any(re.match(r"libgrpc-[0-9a-f]{8}\.so", name) for name in needed)


def test_each_bundled_library_has_its_licence(venv):
    (folder,) = site_of(venv).glob("gpumemd-*.dist-info/licenses")
    assert "Apache License" in (folder / "LICENSE").read_text()
    index = (folder / "third-party/README.txt").read_text()
    covered = set()
    for source, names in re.findall(r"^(\S+)=\S+\n((?:  .*\n)+)", index, re.MULTILINE):
        assert "copyright" in (folder / f"third-party/{source}.txt").read_text().lower()
        covered.update(names.split())
    assert {path.name for path in (site_of(venv) / "gpumemd.libs").iterdir()} <= covered


def test_pools_and_programs_work_with_no_other_package(venv, tmp_path):
    check_pools_and_programs(venv, tmp_path)


def test_the_resume_example_runs(venv, tmp_path, device):
    with lent_pytorch(venv):
        check_resume_example(venv, tmp_path, device)


def test_it_shares_one_openmp_runtime_with_pytorch(venv):
    script = "import gpumemd, torch; print(open('/proc/self/maps').read())"
    with lent_pytorch(venv):
        maps = run(venv / "bin/python", "-c", script)
    assert len(set(re.findall(r" (/.*/libgomp.*)", maps))) == 1


def test_the_commands_pass_on_pytorchs_nccl_and_default_signals(venv, tmp_path):
    package = tmp_path / "site/gpumemd"
    shutil.copytree(site_of(venv) / "gpumemd", package, ignore=shutil.ignore_patterns("bin"))
    package.with_name("gpumemd.libs").symlink_to(site_of(venv) / "gpumemd.libs")
    env = environment(venv / "bin", PYTHONPATH=package.parent)
    assert "install gpumemd again" in run("gpumemd", env=env, status=1)

    (package / "bin").mkdir()
    program = package / "bin/gpumemd"
    program.write_text('#!/bin/sh\necho "$1,$GPUMEMD_NCCL_LIBRARY"\nkill -PIPE $$\n')
    program.chmod(0o755)
    died = -signal.SIGPIPE
    assert run("gpumemd", "a b", env=env, status=died) == "a b,\n"
    nccl = package.parent / "nvidia/nccl/lib/libnccl.so.2"
    nccl.parent.mkdir(parents=True)
    nccl.touch()
    assert run("gpumemd", env=env, status=died) == f",{nccl}\n"
    assert run("gpumemd", env=env | {"GPUMEMD_NCCL_LIBRARY": "mine"}, status=died) == ",mine\n"


def find_python(*minors):
    """The first of these that runs, from the path or pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for minor in minors:
        name = f"python3.{minor}"
        for path in [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]:
            if (
                path
                and not subprocess.run([path, "-V"], capture_output=True, check=False).returncode
            ):
                return path
    pytest.skip(f"needs Python 3.{minors[-1]}")


@pytest.mark.slow
@pytest.mark.parametrize("minors", [[10], range(20, 12, -1)], ids=["oldest", "newest"])
def test_the_same_wheel_serves_other_pythons(wheel, tmp_path, minors):
    venv = make_venv(tmp_path / "venv", find_python(*minors))
    pip_install(venv, "--no-index", wheel)
    run(venv / "bin/python", "-Werror", "-m", "compileall", "-q", site_of(venv) / "gpumemd")
    check_pools_and_programs(venv, tmp_path)


@pytest.fixture(scope="module")
def old_pytorch(wheel):
    """Python 3.10 with the oldest PyTorch that pyproject.toml allows. It is kept: 5 GB."""
    venv = make_venv(CACHE / "old-torch", find_python(10))
    floor = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[0]
    pip_install(venv, f"torch=={floor}.*", "grpcio", "numpy", "pytest", "safetensors")
    pip_install(venv, "--no-index", "--force-reinstall", wheel)
    return venv


@pytest.mark.slow
def test_the_resume_example_runs_on_the_oldest_pytorch(old_pytorch, tmp_path):
    check_resume_example(old_pytorch, tmp_path)


@pytest.mark.slow
def test_the_optimizers_and_resume_pass_their_tests_on_the_oldest_pytorch(old_pytorch, tmp_path):
    package = site_of(old_pytorch) / "gpumemd"
    # The tests look for the programs as they lie in a build folder.
    (tmp_path / "bin").mkdir()
    for program in [*package.glob("bin/*"), BUILD / "bin/attach_bench"]:
        (tmp_path / "bin" / program.name).symlink_to(program)
    (tmp_path / "lib").mkdir()
    link = tmp_path / "lib/libgpumemd.so.0"
    link.symlink_to(package / link.name)
    (tmp_path / "gpumemd.libs").symlink_to(package.with_name("gpumemd.libs"))
    env = environment(old_pytorch / "bin", GPUMEMD_LIBRARY=link)
    topics = ["optimizers", "loss_scaler", "multi_tensor", "pool_api", "resume"]
    files = [f"tests/python/test_{topic}.py" for topic in topics]
    options = [
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        "-k",
        f"not ({' or '.join(NEWER_PYTORCH)})",
    ]
    print(run("python", "-m", "pytest", *options, *files, env=env, cwd=ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["gpumemd, grpc, torch", "torch, grpc, gpumemd"])
@pytest.mark.parametrize("torch_global", ["", "1"])
def test_its_grpc_sits_beside_grpcio_and_pytorch(old_pytorch, imports, torch_global):
    script = f"""import os, {imports}
with grpc.insecure_channel("unix:" + os.environ["GPUMEMD_DIR"] + "/admin.sock") as channel:
    print(channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60).hex())
{COUNT}"""
    with daemon_from(old_pytorch / "bin") as env:
        env["TORCH_USE_RTLD_GLOBAL"] = torch_global
        # 0801 is the status SERVING.
        assert run("python", "-c", script, "runs", env=env) == "0801\n1\n"


@pytest.mark.slow
def test_pip_builds_and_installs_from_a_git_url(tmp_path):
    venv = make_venv(tmp_path / "venv")
    # The compilers' names and the folder are only for ccache's sake.
    env = environment(CC="cc", CXX="c++", **like_build())
    pip_install(venv, "--config-settings=build-dir=build", f"git+{ROOT.as_uri()}", env=env)
    check_pools_and_programs(venv, tmp_path)
    with lent_pytorch(venv):
        check_resume_example(venv, tmp_path)


def gpu_code(library):
    """For each fat binary in the library, the set of its (kind, architecture)."""
    data = library.read_bytes()
    for header in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        at = header.end() + 8
        end = at + struct.unpack_from("<Q", data, header.end())[0]
        entries = set()
        while at < end:
            kind, header_bytes, code_bytes, architecture = struct.unpack_from(
                "<H2xIQ12xI", data, at
            )
            entries.add(({1: "ptx", 2: "sm"}[kind], architecture))
            at += header_bytes + code_bytes
        yield entries


@pytest.mark.slow
def test_the_default_wheel_holds_code_for_sm_80_to_sm_120_and_ptx(tmp_path):
    if not (wheel := os.environ.get("GPUMEMD_TEST_WHEEL")):
        run(ROOT / "dev", "wheel", tmp_path)
        (wheel,) = tmp_path.glob("*.whl")
    library = Path(zipfile.ZipFile(wheel).extract("gpumemd/libgpumemd.so.0", tmp_path))
    expected = {("sm", 80), ("sm", 90), ("sm", 100), ("sm", 120), ("ptx", 120)}
    assert list(gpu_code(library)) == [expected] * len(list(ROOT.glob("kernels/**/*.cu")))
