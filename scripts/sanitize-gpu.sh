#!/usr/bin/env bash
# Runs the CUDA kernels' tests, and small served checkpoints, under compute-sanitizer. Run ./test.sh first.
# TANDEM_BUILD names another build folder, and PYTHON another interpreter with the tests' packages.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${TANDEM_BUILD:-build}
python=${PYTHON:-.deps/venv/bin/python}
sanitizer="compute-sanitizer --error-exitcode 9"

# Fails where the tests would only skip.
nvidia-smi -L

jobs=()
for tool in memcheck racecheck synccheck; do
  $sanitizer --tool $tool "$build/backend_test" --gtest_brief=1 --gtest_filter='*/cuda:HandOff.AReplayed*' &
  jobs+=($!)
done
$sanitizer "$build/experts_test" --gtest_brief=1 --gtest_filter='Dispatch.EverySplit*:Dispatch.LargeBatches*:Dispatch.Guesses*:Dispatch.Rows*:Dispatch.Trades*' &
jobs+=($!)
for tests in 'crowd and gpu120' 'all-heads and gpu' 'return_from_ram and gpu40' \
  'test_variant and gpu5 and (v32-gguf or v32-fp8 or v3-amxint8)' 'two_slices and gpu5 and minimax-gguf' 'one_rank and host and minimax'; do
  TANDEM_WRAPPER=$sanitizer "$python" -m pytest -q tests/models -k "$tests" &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
echo "compute-sanitizer found nothing"
