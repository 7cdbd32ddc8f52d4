#!/usr/bin/env bash
# Usage: scripts/sanitize-cpu.sh [address] [thread]
# Runs the C++ tests, a served model's and a short soak under ASan with UBSan, and under TSan. By default both.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
(($#)) || set -- address thread

# A finding ends the server with a failing status, which fails its test.
export TSAN_OPTIONS=halt_on_error=1 UBSAN_OPTIONS=print_stacktrace=1
export GTEST_FILTER='-*Quickly'  # its limit is for plain builds
for kind in "$@"; do
  scripts/build-sanitized.sh "$kind" all
  export TANDEM_BUILD=build/$kind
  ctest --test-dir "$TANDEM_BUILD" --output-on-failure --no-tests=error
  # UBSan checks an object's type through a pipe, so it reports sound objects once no descriptor is left.
  left_out=()
  [[ $kind == thread ]] || left_out=(-k 'not (limit_on_open_files and hard)')
  .deps/venv/bin/python -m pytest -q -r f "${left_out[@]}" tests/cli tests/tools/test_gsm8k.py tests/server/test_protocols.py \
    tests/models/test_{bad_checkpoints,preemption,prefix_cache,prefixes_on_disk,ranks}.py
  .deps/venv/bin/python -m pytest -q -r f tests/models/test_disk_tier.py -k 'nearly_every or ram_keeps or rewritten'
  .deps/venv/bin/python -m pytest -q -r f tests/server/test_grammars.py -k 'mask_made or test_schema'
  .deps/venv/bin/python tests/soak.py --minutes 0.5 --ignore-memory
done
echo "The sanitizers found nothing"
