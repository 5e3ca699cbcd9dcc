#!/usr/bin/env bash
# stage.sh DIR builds what the image holds: DIR/root goes to /usr/local, and DIR/packages lists
# the Debian packages that it needs.
set -euo pipefail

stage=${1:?give the directory to stage the image in}
root=$(cd "$(dirname "$0")/../.." && pwd)
build=$root/build-image
# shellcheck source=scripts/install.sh
source "$root/scripts/install.sh"

install_build_packages OFF
GPUMEMD_CUDA=ON find_cuda
cmake -S "$root" -B "$build" -G Ninja -DCMAKE_INSTALL_LIBDIR=lib "${cuda_options[@]}"
cmake --build "$build" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
  --target gpumemd gpumemctl gpumemd-bench gpumemd-snapshot
for component in daemon runtime; do
  cmake --install "$build" --prefix "$stage/root" --strip --component "$component"
done
install -D -m 0644 "$root/LICENSE" "$stage/root/share/doc/gpumemd/LICENSE"

# Each library that is linked, by the package that owns it.
objdump -p "$stage"/root/bin/* "$stage"/root/lib/libgpumemd.so.0 |
  awk '$1 == "NEEDED" && $2 !~ /^libgpumemd/ { print "*/lib/*" $2 }' | sort -u |
  xargs dpkg-query --search | cut -d: -f1 | sort -u >"$stage/packages"

# NCCL is loaded at run time.
install_python cuda "$cache/cuda"
wheels=("$cache"/cuda/lib/python3*/site-packages)
install -m 0644 "${wheels[0]}/nvidia/nccl/lib/libnccl.so.2" "$stage/root/lib/"
licence=$(find "${wheels[0]}"/nvidia_nccl*.dist-info -iname 'license*' -type f -print -quit)
install -D -m 0644 "$licence" "$stage/root/share/doc/nccl/LICENSE"
