"""Adds to an unpacked wheel the licence of everything that it bundles, or fails.

Usage: wheel_licences.py UNPACKED_WHEEL BUILD_FOLDER
"""

import functools
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HEADER_ONLY = ("libcli11-dev", "libdlpack-dev", "nlohmann-json3-dev")
PREFACE = """\
This wheel holds unmodified libraries from {system}, in gpumemd.libs,
where they can be replaced. Each is listed under its source package, which
`apt-get source NAME=VERSION` fetches. NAME.txt is that package's licence, and
common-licenses holds the texts that those refer to.
"""


@functools.cache
def dpkg(*arguments: str) -> str:
    result = subprocess.run(["dpkg-query", *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}Its licence is unknown; build with the system's own packages.")
    return result.stdout


def owners(libraries: list[str]) -> list[tuple[str, str]]:
    """Pairs each bundled library with the package that it came from."""
    originals = {re.sub(r"-[0-9a-f]{8}(?=\.so)", "", name): name for name in libraries}
    listing = dpkg("--search", *(f"*/{name}" for name in originals))
    rows = [line.split(": ") for line in listing.splitlines() if not line.startswith("diversion")]
    packages = {Path(path).name: package for package, path in rows}
    return [(packages[original], name) for original, name in originals.items()]


def cuda_licence(build: Path) -> Path | None:
    """That of the statically linked CUDA runtime, if the build has it."""
    cache = (build / "CMakeCache.txt").read_text()
    found = re.search(r"^CUDA_cudart_static_LIBRARY:\w+=(/.*)$", cache, re.MULTILINE)
    if not found:
        return None
    runtime = Path(found[1]).resolve()
    wheel = "nvidia_cuda_runtime-*.dist-info/**/License.txt"
    # Where NVIDIA's installer and its wheels put it.
    for folder in runtime.parents[:4]:
        for pattern in ("EULA.txt", wheel, f"dist-info/{wheel}"):
            if licence := next(folder.glob(pattern), None):
                return licence
    return copyright_file(dpkg("--search", str(runtime)).partition(": ")[0])


def copyright_file(package: str) -> Path:
    path = Path("/usr/share/doc", package.partition(":")[0], "copyright")
    if not path.exists():
        sys.exit(f"{path} is missing; install {package} again, with its documentation")
    return path


def main(tree: Path, build: Path) -> None:
    (info,) = tree.glob("*.dist-info")
    folder = info / "licenses/third-party"
    (folder / "common-licenses").mkdir(parents=True)
    parts = owners(sorted(path.name for path in (tree / "gpumemd.libs").iterdir()))
    parts += [(package, "headers, compiled in") for package in HEADER_ONLY]

    index = defaultdict(list)
    for package, part in parts:
        source = dpkg("--show", "--showformat=${source:Package}=${source:Version}", package)
        index[source].append(part)
        text = copyright_file(package).read_bytes()
        (folder / f"{source.partition('=')[0]}.txt").write_bytes(text)
        for name in re.findall(rb"/usr/share/common-licenses/[\w.-]*\w", text):
            if (common := Path(name.decode())).exists():
                shutil.copyfile(common, folder / "common-licenses" / common.name)

    system = re.findall(r'PRETTY_NAME="(.*)"', Path("/etc/os-release").read_text())[0]
    lines = [PREFACE.format(system=system)]
    for source, names in sorted(index.items()):
        lines += [source, *(f"  {name}" for name in names)]
    if licence := cuda_licence(build):
        shutil.copyfile(licence, folder / "cuda.txt")
        lines += ["", "NVIDIA's CUDA runtime is linked in, under the terms of cuda.txt."]
    if (notice := build / "cutlass.txt").exists():
        shutil.copy(notice, folder)
        lines += ["", "Parts of NVIDIA's CUTLASS are compiled in, under the terms of cutlass.txt."]
    (folder / "README.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
