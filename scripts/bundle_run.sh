#!/usr/bin/env bash
# Runs the bundle that it lies in. The machine needs a driver, NCCL, OpenSSL 3, and a python3
# with PyTorch, pytest and safetensors.
set -euo pipefail

root=$(dirname "$(readlink -f "$0")")
export PATH=$root/bin:$PATH
export PYTHONPATH=$root/client/python${PYTHONPATH:+:$PYTHONPATH}
export GPUMEMD_LIBRARY=$root/lib/libgpumemd.so.0

command=${1:-}
shift || true
case $command in
  demo) exec gpumemd-demo "$@" ;;
  bench) exec python3 "$root/bench/run.py" "$@" ;;
  python) exec python3 "$@" ;;
  sanitize)
    # By default the tests of kernels, which start no daemon.
    suites=(FusedOptimizer StoredForm Muon DistributedFusedAdam Pack Sparsity SyncBatchNorm)
    filter=$(printf 'On/%sTest.*/Gpu:' "${suites[@]}")
    for tool in memcheck racecheck; do
      compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes application-only \
        --report-api-errors no "$root/bin/worker_test" --gtest_brief=1 \
        "--gtest_filter=$filter" "$@"
    done
    ;;
  test)
    cd "$root"
    failed=0
    if (($# == 0)); then
      for program in bin/*_test; do "$program" --gtest_brief=1 || failed=1; done
    fi
    python3 -m pytest "$@" || failed=1
    exit "$failed"
    ;;
  *)
    echo "Usage: ./run demo [TEXT_FILE] | test [PYTEST_ARG] | sanitize [GTEST_ARG] |" \
      "bench [SECTION] | python ARGUMENTS" >&2
    exit 2
    ;;
esac
