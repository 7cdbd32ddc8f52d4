#!/usr/bin/env bash
# Usage: ./test.sh [pytest options]
# Installs what is missing, builds everything, and runs the C++ tests and then the Python ones.
set -euo pipefail

root=$(dirname "$(realpath "$0")")
TANDEM_BUILD=$(realpath -m "${TANDEM_BUILD:-$root/build}")
export TANDEM_BUILD
cd "$root"

scripts/setup.sh --tests
scripts/build.sh all -DTANDEM_TESTS=ON
ctest --test-dir "$TANDEM_BUILD" --output-on-failure --no-tests=error
.deps/venv/bin/python -m pytest "$@"
