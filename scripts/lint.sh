#!/usr/bin/env bash
# Every linter, on a finished build. Run it as ./dev lint [--fix].
set -euo pipefail
cd "$(dirname "$0")/.."

files() { git ls-files --cached --others --exclude-standard -- "$@"; }
mapfile -t native < <(files '*.c' '*.cc' '*.h' '*.cu' '*.cuh')
mapfile -t shell < <(files dev .ci/run '*.sh')

if [[ ${1:-} == --fix ]]; then
  clang-format-19 -i "${native[@]}"
  python scripts/generate_abi.py
  ruff check --fix-only --quiet .
  ruff format --quiet .
fi

set -x
clang-format-19 --dry-run --Werror "${native[@]}"
ruff format --check .
ruff check .
shellcheck --external-sources "${shell[@]}"
buf lint
python scripts/layers.py
python scripts/generate_abi.py --check
mypy
python scripts/tidy.py build
