#!/usr/bin/env bash
# Builds the Debian package. Run it as ./dev package.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/install.sh
source "$root/scripts/install.sh"

usage() {
  cat <<'USAGE'
Usage: ./dev package [--build DIRECTORY] [--output DIRECTORY] [--revision TEXT]

  --build     Pack this finished CMake build, instead of building in build-deb
  --output    Where the .deb goes; dist by default
  --revision  Added to the version after a +, so that a rebuild counts as an upgrade

GPUMEMD_CUDA=OFF builds without CUDA, and CUDAARCHS sets the GPU architectures.
DEBFULLNAME and DEBEMAIL name the package's maintainer; by default it is you.
USAGE
}

build='' output=$root/dist revision=''
while (($# > 0)); do
  case $1:${2:+given} in
    --build:given) build=$(realpath -m -- "$2") ;;
    --output:given) output=$2 ;;
    --revision:given) revision=$2 ;;
    -h:* | --help:*) usage && exit ;;
    *) usage >&2 && exit 2 ;;
  esac
  shift 2
done
[[ $revision =~ ^[A-Za-z0-9.~]*$ ]] || die "--revision takes letters, digits, . and ~"
command -v dpkg >/dev/null || die "a .deb is built on Debian or Ubuntu; here, use cmake --install"
programs=(gpumemd gpumemctl gpumemd-bench gpumemd-snapshot)
if [[ -n $build ]]; then
  for program in "${programs[@]}"; do
    [[ -x $build/bin/$program ]] || die "$build has no bin/$program; build it, or leave --build out"
  done
fi

install_packages build-essential debhelper python3
if [[ -z $build ]]; then
  build=$root/build-deb
  install_build_packages OFF
  # The package is for other machines than this.
  GPUMEMD_CUDA=${GPUMEMD_CUDA:-ON} CUDAARCHS=${CUDAARCHS:-portable} find_cuda
  cmake -S "$root" -B "$build" -G Ninja "${cuda_options[@]}" -DGPUMEMD_WORKER=ON \
    -DCMAKE_INSTALL_PREFIX=/usr -DCMAKE_SKIP_INSTALL_RPATH=ON \
    "-DCMAKE_EXE_LINKER_FLAGS=-Wl,-z,relro,-z,now" \
    "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-z,relro,-z,now" >&2
  ninja -C "$build" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${programs[@]}" >&2
fi

version=$("$build/bin/gpumemd" --version)${revision:++$revision}
name=${DEBFULLNAME:-$(git -C "$root" config user.name 2>/dev/null || id -un)}
email=${DEBEMAIL:-$(git -C "$root" config user.email 2>/dev/null || echo "$(id -un)@$(uname -n)")}
[[ $email == *@*.* ]] || email+=.invalid # Debian wants a whole domain.
maintainer="$name <$email>"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/gpumemd"
cp -r "$root/deploy/debian" "$work/gpumemd/"
control=$(<"$root/deploy/debian/control")
printf '%s\n' "${control/@MAINTAINER@/"$maintainer"}" >"$work/gpumemd/debian/control"
cat >"$work/gpumemd/debian/changelog" <<CHANGELOG
gpumemd ($version) unstable; urgency=medium

  * Built from the sources of this version.

 -- $maintainer  $(date -R ${SOURCE_DATE_EPOCH:+-d "@$SOURCE_DATE_EPOCH"})
CHANGELOG
# Links, so that make and the shell never read the user's paths.
ln -s "$root" "$work/source"
ln -s "$build" "$work/build"
(cd "$work/gpumemd" && dpkg-buildpackage --build=binary --no-sign --no-pre-clean >&2)

mkdir -p -- "$output"
package=("$work"/*.deb)
cp -- "${package[0]}" "$output/"
echo "$output/${package[0]##*/}"
