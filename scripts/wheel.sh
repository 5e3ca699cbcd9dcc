#!/usr/bin/env bash
# Builds a wheel that carries its libraries. Run it as ./dev wheel [FOLDER].
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/install.sh
source "$root/scripts/install.sh"

if (($# > 1)) || [[ ${1:-} == -* ]]; then
  cat <<'END'
Usage: ./dev wheel [FOLDER]

Writes the wheel into FOLDER (dist/) and prints its path. It holds GPU code for sm_80 to sm_120,
unless CUDAARCHS names other architectures or GPUMEMD_CUDA is OFF.
END
  [[ $1 == -h || $1 == --help ]] && exit 0 || exit 2
fi
output=${1:-$root/dist}
mkdir -p "$output"
command -v dpkg-query >/dev/null ||
  die "the bundled libraries' licences are taken from dpkg, which this system lacks; use pip install ."

export GPUMEMD_CUDA=${GPUMEMD_CUDA:-ON} CUDAARCHS=${CUDAARCHS:-portable}
install_build_packages OFF
find_cuda
install_python wheel "$cache/wheel"
PATH=$cache/wheel/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# At the depth of build/ and with its compilers' names, so that the two share ccache. Objects are
# kept from run to run, but no choice is.
build=$root/build-wheel
mkdir -p "$build"
exec {lock}<"$build"
flock "$lock"
rm -f "$build/CMakeCache.txt"
CC=${CC:-cc} CXX=${CXX:-c++} CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
  python -m pip wheel --verbose --disable-pip-version-check --no-build-isolation --no-deps \
  --wheel-dir "$work/plain" "--config-settings=build-dir=$build" \
  "${cuda_options[@]/#-D/--config-settings=cmake.define.}" "$root" >&2

# auditwheel gives each library a private name. OpenMP keeps its own, so that a process has one
# runtime, PyTorch's or this one, with one team of threads that torch.set_num_threads governs.
auditwheel repair --exclude libgomp.so.1 --wheel-dir "$work/repaired" "$work"/plain/*.whl >&2
wheel unpack --dest "$work/tree" "$work"/repaired/*.whl >&2
tree=$(echo "$work"/tree/*)
cp -L "$("${CXX:-c++}" -print-file-name=libgomp.so.1)" "$tree/gpumemd.libs/"
python "$root/scripts/wheel_licences.py" "$tree" "$build"

mkdir "$work/final"
wheel pack --dest-dir "$work/final" "$tree" >&2
name=$(ls "$work/final")
mv "$work/final/$name" "$output/"
echo "$output/$name"
