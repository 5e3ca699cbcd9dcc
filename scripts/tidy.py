"""Runs clang-tidy on every C++ and CUDA source file: tidy.py BUILD_DIR [FILE...].

A file is skipped if it passed before and neither it, its includes nor the settings have changed.
"""

import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = "clang-tidy-19"
# What nvcc has for every type, and clang 19 for few.
CACHE_HINTS = """
template <class T> __device__ T __ldcs(const T*);
template <class T> __device__ T __ldcg(const T*);
template <class T> __device__ void __stcs(T*, T);
template <class T> __device__ void __stcg(T*, T);
"""


def sources() -> list[Path]:
    command = ["git", "ls-files", "-co", "--exclude-standard", "*.c", "*.cc", "*.cu"]
    listed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    return [ROOT / name for name in listed.stdout.splitlines()]


def clang_flags(source: Path, command: str, stubs: Path) -> list[str]:
    """What clang needs of the command that g++ or nvcc was given."""
    words = shlex.split(command.replace("-isystem=", "-isystem "))
    flags = [word for word in words if word.startswith(("-D", "-I", "-std=", "-fopenmp"))]
    flags += [f"-isystem{path}" for flag, path in itertools.pairwise(words) if flag == "-isystem"]
    if source.suffix == ".cu":
        toolkit = Path(next(word for word in words if word.endswith("nvcc"))).resolve().parents[1]
        flags += [f"-include{stubs}/cache_hints.h"]
        flags += ["-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"]
        flags += [
            f"-isystem{toolkit}/include/cccl",
            f"-isystem{stubs}",
            "-Wno-unknown-cuda-version",
        ]
    return flags


def includes(build: Path) -> dict[Path, list[str]]:
    """What each source read when it was last compiled."""
    listed = subprocess.run(["ninja", "-t", "deps"], cwd=build, check=True, capture_output=True)
    blocks = [re.findall(r"^    (.*)$", b, re.M) for b in listed.stdout.decode().split("\n\n")]
    return {(build / block[0]).resolve(): block for block in blocks if block}


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    # For files that this configuration leaves out, such as the stand-ins for CUDA.
    general = " ".join(command for path, command in commands.items() if path.suffix == ".cc")
    read_by = includes(build)
    passed = build / "tidy-passed"
    passed.mkdir(exist_ok=True)
    settings = (ROOT / ".clang-tidy").read_bytes()

    def check(source: Path) -> bool:
        if source.suffix == ".cu" and source not in commands:
            print(f"not checked, since CUDA is off: {source.relative_to(ROOT)}")
            return True
        flags = list(dict.fromkeys(clang_flags(source, commands.get(source, general), stubs)))
        key = hashlib.sha256(settings + commands.get(source, "").encode())
        for name in read_by.get(source, ()):
            key.update(f"{name} {(build / name).stat().st_mtime_ns}".encode())
        stamp = passed / key.hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run(
            [TIDY, "--quiet", source, "--", *flags], cwd=build, capture_output=True, check=False
        )
        if result.returncode != 0:
            print(source, result.stdout.decode(), result.stderr.decode(), sep="\n", flush=True)
        elif source in read_by:
            stamp.touch()
        return result.returncode == 0

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        # clang's CUDA support includes these, which not every toolkit has.
        stubs = Path(folder)
        for name in ("texture_fetch_functions.h", "curand_mtgp32_kernel.h"):
            (stubs / name).touch()
        (stubs / "cache_hints.h").write_text(CACHE_HINTS)
        results = list(pool.map(check, [Path(a).resolve() for a in sys.argv[2:]] or sources()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
