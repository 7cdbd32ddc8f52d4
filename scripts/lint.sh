#!/usr/bin/env bash
# Runs every formatter and linter, and fails if any does. Needs scripts/setup.sh --lint and a build with tests.
set -uo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
build=$(realpath -m "${TANDEM_BUILD:-$root/build}")
python=$root/.deps/venv/bin/python
cd "$root" || exit
failed=()

# check NAME 'PATHSPECS' COMMAND... runs COMMAND over the files that Git tracks or would add.
check() {
  local name=$1 pathspecs
  read -ra pathspecs <<<"$2"
  shift 2
  echo "lint: $name"
  git ls-files -z --cached --others --exclude-standard -- "${pathspecs[@]}" | xargs -0 --no-run-if-empty "$@" ||
    failed+=("$name")
}

check clang-format '*.h *.cpp *.cuh *.cu' clang-format-19 --dry-run --Werror
check 'ruff format' '*.py' "$python" -m ruff format --check
check 'ruff check' '*.py' "$python" -m ruff check
check mypy '*.py :!tests/' "$python" -m mypy
# clang 19 cannot parse CUDA 13's device headers, so .cu files are left to nvcc.
check clang-tidy '*.cpp' "$python" scripts/tidy.py "$build"

if ((${#failed[@]})); then
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
fi
