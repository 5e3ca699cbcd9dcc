# shellcheck shell=bash
# Installs what ./dev needs: the system's packages, and other tools into a cache.

scripts=$(dirname "${BASH_SOURCE[0]}")
cache=${GPUMEMD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpumemd}
venv=$cache/venv

say() { echo "dev: $*" >&2; }
die() {
  say "$*"
  exit 1
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this system has no apt-get; going on as if it had the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  local -A installed=()
  while read -r package; do installed[$package]=1; done < <(
    dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p'
  )
  for package; do
    [[ -v installed[$package] ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "run this as root first: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# The argument says whether the tests are built too.
install_build_packages() {
  local packages=(
    ccache cmake g++ ninja-build pkg-config
    libabsl-dev libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
    libcli11-dev libdlpack-dev libgloo-dev libspdlog-dev libsqlite3-dev libsystemd-dev
    libssl-dev libtomlplusplus-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
  )
  if [[ $1 == ON ]]; then
    # Muon's C++ tests load a BLAS at run time.
    packages+=(libbenchmark-dev libblas3 libgmock-dev libgtest-dev openssl procps util-linux)
  fi
  install_packages "${packages[@]}"
}

# install_python SET [VENV [PIP_OPTION...]] installs scripts/requirements-SET.txt.
install_python() {
  local requirements=$scripts/requirements-$1.txt into=${2:-$venv}
  if cmp -s "$requirements" "$into/requirements-$1.txt" && [[ -x $into/bin/python ]]; then
    return
  fi
  install_packages ca-certificates python3-venv
  [[ -x $into/bin/python ]] || python3 -m venv --clear "$into"
  say "installing the Python packages of ${requirements##*/} into $into"
  "$into/bin/python" -m pip install --quiet "${@:3}" -r "$requirements" >&2
  cp "$requirements" "$into/"
}

install_linters() {
  install_packages clang-format-19 clang-tidy-19 git libomp-19-dev shellcheck
  install_python torch
  install_python lint
}

# Only this file of Debian's package, which would start a server.
install_promtool() {
  PATH=$PATH:$cache/promtool
  if command -v promtool >/dev/null || ! command -v apt-get >/dev/null; then return; fi
  say "unpacking promtool into $cache/promtool"
  mkdir -p "$cache/promtool"
  if ! (cd "$cache/promtool" && apt-get download -qq prometheus >&2 &&
    dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components=3 ./usr/bin/promtool &&
    rm prometheus_*.deb); then
    say "found no promtool in the package prometheus, so its tests will be skipped"
  fi
}

# The programs that the tests check gpumemd against. A test whose program is missing skips.
install_test_tools() {
  install_packages bash-completion debhelper dpkg-dev fish iproute2 jq lintian man-db \
    patchelf systemd zsh
  install_promtool
  PATH=$PATH:$cache/tools/bin
  local program missing=()
  for program in etcd grpcurl helm kube-apiserver kubectl; do
    command -v "$program" >/dev/null || missing+=("$program")
  done
  ((${#missing[@]} > 0)) || return 0
  if ! command -v micromamba >/dev/null; then
    say "found no micromamba to install ${missing[*]} with, so their tests will be skipped"
    return
  fi
  say "installing ${missing[*]} into $cache/tools"
  micromamba create -q -y -p "$cache/tools" -c conda-forge \
    etcd grpcurl kubernetes-client kubernetes-helm kubernetes-server >&2
}

# Adds CUTLASS to cuda_options, if one of the given architectures can use it. Only its headers are
# needed, so the Python packages that it depends on are left out.
add_cutlass() {
  [[ ${1:-90} =~ 90|portable|all|native ]] || return 0
  install_python cutlass "$cache/cutlass" --no-deps
  local headers=("$cache"/cutlass/lib/python3*/site-packages/cutlass_library/source/include)
  cuda_options+=("-DGPUMEMD_CUTLASS_INCLUDE_DIR=${headers[0]}")
}

# Sets cuda_options for CMake. A machine that has a GPU and lacks the toolkit or NCCL gets
# NVIDIA's from PyPI, as does any machine under GPUMEMD_CUDA=ON.
find_cuda() {
  local wanted=${GPUMEMD_CUDA:-AUTO} driver architectures nvcc toolkit
  cuda_options=("-DGPUMEMD_CUDA=$wanted")
  [[ $wanted != OFF ]] || return 0
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=
  architectures=${CUDAARCHS:-}
  if [[ -z $architectures && -n $driver ]]; then
    architectures=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader |
      tr -d . | sort -u | paste -sd ';')
  fi
  cuda_options+=("-DCMAKE_CUDA_ARCHITECTURES=${architectures:-90}")

  nvcc=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v nvcc) || nvcc=
  if [[ -n $nvcc ]]; then
    toolkit=$(dirname "$(dirname "$(readlink -f "$nvcc")")")
    if [[ -f $toolkit/include/nccl.h || -f /usr/include/nccl.h ]]; then
      cuda_options=(-DGPUMEMD_CUDA=ON "${cuda_options[@]:1}" "-DCUDAToolkit_ROOT=$toolkit")
      add_cutlass "$architectures"
      return
    fi
  fi
  [[ -n $driver || $wanted == ON ]] || return 0
  if [[ -n $driver ]] && ((${driver%%.*} < 580)); then
    say "driver ${driver%%.*} is too old for CUDA 13; install a CUDA toolkit that suits it, and" \
      "NCCL, to use the GPU"
    return
  fi

  install_python cuda "$cache/cuda"
  local wheels=("$cache"/cuda/lib/python3*/site-packages/nvidia)
  toolkit=${wheels[0]}/cu13
  # CMake and nvcc look for these two names, which the wheels lack.
  ln -sfn lib "$toolkit/lib64"
  ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
  export GPUMEMD_NCCL_LIBRARY=${GPUMEMD_NCCL_LIBRARY:-${wheels[0]}/nccl/lib/libnccl.so.2}
  cuda_options=(-DGPUMEMD_CUDA=ON "${cuda_options[@]:1}" "-DCUDAToolkit_ROOT=$toolkit"
    "-DGPUMEMD_NCCL_INCLUDE_DIR=${wheels[0]}/nccl/include")
  add_cutlass "$architectures"
}
