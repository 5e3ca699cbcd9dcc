#!/usr/bin/env bash
# Runs the daemon's and the client's tests under ASan with UBSan, the fuzzers, and the concurrent
# tests under TSan. With "address" or "thread", runs only that half. Needs the Python of ./dev test.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
cd "$root"
# shellcheck source=scripts/install.sh
source scripts/install.sh
install_packages clang-19 libclang-rt-19-dev llvm-19
find_cuda

# Every process writes its findings here: a daemon's would be lost with its log.
findings=$(mktemp -d)
chmod 1777 "$findings"
finish() {
  local status=$?
  if compgen -G "$findings/*" >/dev/null; then
    tail -v -n +1 "$findings"/* >&2
    status=1
  fi
  rm -r "$findings"
  exit "$status"
}
trap finish EXIT
# Tests crash clients on purpose, and a crash that they do not expect fails them.
common="log_path=$findings/report:handle_segv=0"
export ASAN_OPTIONS=$common UBSAN_OPTIONS=$common:print_stacktrace=1
export TSAN_OPTIONS=$common:suppressions=$root/tests/node/tsan.supp:atexit_sleep_ms=0
TSAN_OPTIONS+=:ignore_interceptors_accesses=1

# build NAME SANITIZERS TARGET...
build() {
  folder=$root/build/sanitize-$1
  local flags=(-std=c++20 -O0 -fPIC -pthread -gline-tables-only "-fsanitize=$2" -fno-sanitize-recover=all)
  mkdir -p "$folder"
  # A new one rebuilds everything, so it is made only when it may be stale.
  local source stale=
  for source in tests/node/sanitize_prefix.h tests/node/sanitize.sh /var/lib/dpkg/status; do
    if [[ $source -nt $folder/prefix.pch ]]; then stale=yes; fi
  done
  if [[ -n $stale ]]; then
    clang++-19 "${flags[@]}" -fpch-instantiate-templates -x c++-header \
      tests/node/sanitize_prefix.h -o "$folder/prefix.pch"
  fi
  # Unvalidated, since CMake gives programs -fPIE in place of -fPIC.
  flags+=(-include-pch "$folder/prefix.pch" -Xclang -fno-validate-pch -Qunused-arguments)
  cmake -S . -B "$folder" -G Ninja -DGPUMEMD_WORKER=OFF -DGPUMEMD_TESTS=ON "${cuda_options[@]}" \
    -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="${flags[*]}" -DGPUMEMD_CCACHE=OFF >/dev/null
  ninja -C "$folder" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${@:3}"
}

run_pytest() {
  GPUMEMD_NODE_BIN=$folder/bin python -m pytest -q -m "not gpu" "$@"
}

if [[ ${1:-address} == address ]]; then
  build address address,undefined,fuzzer-no-link \
    config_test ledger_test memory_test node_actor node_chaos config_fuzz snapshot_fuzz wire_fuzz
  ctest --test-dir "$folder/tests/node" --output-on-failure --no-tests=error -j "$(nproc)" -E Gpu
  # Without the longest loops, and the host's twin of each test on the fake GPU.
  run_pytest tests/node/test_{devices,leases,programs,restart,sharing,sleep,tenants}.py \
    -k 'not (host or pass_on or only_copy or (failing_each and (sleep or wake)))'
  for fuzzer in "$folder"/bin/*_fuzz; do
    "$fuzzer" -seed=1 -max_total_time="${FUZZ_SECONDS:-10}" -max_len=512 -verbosity=0 \
      -print_final_stats=1 -print_funcs=0 -close_fd_mask=2 -artifact_prefix="$folder/"
  done
fi

if [[ ${1:-thread} == thread ]]; then
  build thread thread memory_test node_actor node_chaos
  "$folder/bin/memory_test" --gtest_brief=1 --gtest_filter='*Concurrent*:-*Gpu*'
  run_pytest tests/node/test_{programs,sleep,sharing}.py \
    -k 'not host and (chaos or consent or drain or takes_over)'
fi
