"""What `cmake --install` gives, used from outside the tree."""

import shutil
from pathlib import Path

import pytest
from install_harness import (
    BUILD,
    CACHE,
    PROGRAMS,
    ROOT,
    block_of,
    cached,
    check_helper_programs,
    daemon_from,
    environment,
    has_cuda,
    like_build,
    needs_checkout,
    run,
)

pytestmark = needs_checkout
CONSUMER = Path(__file__).with_name("consumer")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the install, so that no absolute path in it can work."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "the prefix")


def check_consumer(prefix, folder, *options):
    source = shutil.copytree(CONSUMER, folder / "source")
    out = folder / "out"
    env = environment(**like_build())
    run("cmake", "-S", source, "-B", out, "-GNinja", f"-Dgpumemd_ROOT={prefix}", *options, env=env)
    run("ninja", "-C", out)
    with daemon_from(prefix / "bin") as env:
        counts = [run(out / name, env=env) for name in ("count_cc", "count_c", "count_cc")]
        assert counts == ["1\n", "2\n", "3\n"]
        check_helper_programs(env, "runs", folder)
    printed = run(out / "kernels")
    assert printed.startswith("42\n")
    assert ("GPU: " in printed) == has_cuda()


def test_cpp_and_c_programs_build_with_the_cmake_package(prefix, tmp_path):
    check_consumer(prefix, tmp_path)


def test_cpp_and_c_programs_build_with_pkg_config(prefix, tmp_path):
    (link := tmp_path / ".local").symlink_to(prefix)
    env = environment(HOME=tmp_path, PKG_CONFIG_PATH=link / "lib/pkgconfig")
    version = run("pkg-config", "--modversion", "gpumemd", env=env)
    assert version == run(prefix / "bin/gpumemctl", "--version")
    source = shutil.copytree(CONSUMER, tmp_path / "source")
    run("sh", "-ec", block_of("install.md", "c++ "), env=env, cwd=source)
    with daemon_from(prefix / "bin") as env:
        assert [run(source / name, env=env) for name in ("count_c", "count_cc")] == ["1\n", "2\n"]


def test_the_installed_headers_need_nothing_from_the_tree(prefix, tmp_path):
    folders = [prefix / "include", prefix / "include/gpumemd-kernels"]
    headers = [*folders[0].glob("gpumemd/**/*.h"), *folders[1].glob("kernels/**/*.h")]
    assert len(headers) > len(list(ROOT.glob("client/include/**/*.h")))
    (tmp_path / "all.cc").write_text("".join(f'#include "{path}"\n' for path in headers))
    run("c++", "-std=c++20", "-fsyntax-only", *(f"-I{f}" for f in folders), tmp_path / "all.cc")


def c_project(prefix, folder, wanted="0.1 REQUIRED", status=0):
    lines = block_of("install.md", "find_package").replace("0.1 REQUIRED", wanted)
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(only_c C)
        add_executable(trainer "{CONSUMER}/count.c")
        {lines}
    """)
    options = ["-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    return run("cmake", "-S", folder, "-B", folder / "out", *options, status=status)


def test_a_project_with_no_cpp_compiler_can_link(prefix, tmp_path):
    c_project(prefix, tmp_path)
    run("ninja", "-C", tmp_path / "out")
    refusal = run(tmp_path / "out/trainer", env=environment(GPUMEMD_DIR="/nonexistent"), status=1)
    assert "gpumemctl up" in refusal


@pytest.mark.parametrize("wanted", ["99 REQUIRED", "REQUIRED COMPONENTS unknown"])
def test_the_package_refuses_what_it_is_not(prefix, tmp_path, wanted):
    assert "gpumemd-config.cmake" in c_project(prefix, tmp_path, wanted, status=1)


def test_the_components_split_the_install(prefix, tmp_path):
    def files(folder):
        return {str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir()}

    parts = {}
    for name in ("daemon", "runtime", "development"):
        run("cmake", "--install", BUILD, "--prefix", tmp_path / name, "--component", name)
        parts[name] = files(tmp_path / name)
    assert {f"bin/{name}" for name in PROGRAMS[:2]} <= parts["daemon"]
    runtime = {"lib/libgpumemd.so.0", *(f"bin/{name}" for name in PROGRAMS[2:])}
    if b"SymmetricProductKernel" in (BUILD / "lib/libgpumemd.so.0").read_bytes():
        runtime.add(notice := "share/doc/gpumemd/cutlass.txt")
        assert "Redistribution and use" in (prefix / notice).read_text()
    assert parts["runtime"] == runtime
    assert sorted(name for part in parts.values() for name in part) == sorted(files(prefix))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_it_builds_and_runs_with_grpc_protobuf_and_abseil_from_conda_forge(tmp_path):
    conda = CACHE / "conda"
    if not (conda / "bin/grpc_cpp_plugin").exists():
        packages = ["cmake", "libabseil", "libgrpc", "libprotobuf", "openssl", "zlib"]
        run("micromamba", "create", "-q", "-y", "-p", conda, "-c", "conda-forge", *packages)
    linking = f"-L{conda}/lib -Wl,-rpath,{conda}/lib"
    env = environment(LDFLAGS=linking, **like_build())
    cmake, build = conda / "bin/cmake", ROOT / "build-conda"
    # Unoptimised, which compiles in half the time.
    options = ["-GNinja", f"-DCMAKE_PREFIX_PATH={conda}", "-DCMAKE_BUILD_TYPE=None"]
    run(cmake, "-S", ROOT, "-B", build, *options, env=env)
    run(cmake, "--build", build, "--target", *PROGRAMS, env=env)
    prefix = tmp_path / "prefix"
    run(cmake, "--install", build, "--prefix", prefix)

    for name in ("bin/gpumemd", "lib/libgpumemd.so.0"):
        loaded = [line.split() for line in run("ldd", prefix / name).splitlines()]
        paths = [w[2] for w in loaded if w[0].startswith(("libgrpc", "libprotobuf", "libabsl"))]
        assert {Path(path).resolve().parent for path in paths} == {(conda / "lib").resolve()}
    check_consumer(prefix, tmp_path, options[1], f"-DCMAKE_EXE_LINKER_FLAGS={linking}")
    if cached("absl_DIR").startswith("/usr"):
        (other := tmp_path / "with-the-systems-abseil").mkdir()
        assert "was built with abseil" in c_project(prefix, other, status=1)
