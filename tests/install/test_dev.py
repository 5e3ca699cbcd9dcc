"""./dev with the real CMake and ninja, on a project that builds in a moment."""

import shutil
import subprocess

import pytest
from install_harness import ROOT

pytestmark = pytest.mark.skipif(not (ROOT / "dev").exists(), reason="needs the source tree")

# Like the real project, it finds its sources with a glob.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(small NONE)
file(GLOB sources CONFIGURE_DEPENDS *.source)
add_custom_command(OUTPUT joined COMMAND cat ${sources} > joined DEPENDS ${sources})
foreach(target gpumemd_shared gpumemd gpumemctl gpumemd-bench gpumemd-snapshot)
  add_custom_target(${target} DEPENDS joined)
endforeach()
"""
INSTALLS_NOTHING = """
venv=$root/venv
install_build_packages() { :; }
install_python() { :; }
find_cuda() { cuda_options=(); }
"""


def test_dev_python_builds_what_has_changed_and_is_otherwise_silent(tmp_path):
    shutil.copy(ROOT / "dev", tmp_path)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/install.sh").write_text(INSTALLS_NOTHING)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)

    def dev():
        command = [tmp_path / "dev", "python", "-c", "print(open('build/joined').read())"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    for name, text, joined in [("a", "1", "1\n"), ("b", "2", "12\n"), ("a", "3", "32\n")]:
        (tmp_path / f"{name}.source").write_text(text)
        first, second = dev(), dev()
        assert first.stdout == joined
        assert "Generating joined" in first.stderr
        assert (second.stdout, second.stderr) == (joined, "")

    (tmp_path / "CMakeLists.txt").write_text(PROJECT + "no_such_command()")
    broken = dev()
    assert broken.returncode != 0
    assert not broken.stdout
    assert "no_such_command" in broken.stderr
