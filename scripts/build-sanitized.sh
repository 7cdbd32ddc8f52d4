#!/usr/bin/env bash
# Usage: scripts/build-sanitized.sh address|thread TARGET
# Builds for the CPU alone, with clang 19, in build/address or build/thread. The first has UBSan and libFuzzer too.
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "$0")")")

case ${1:-} in
  address)
    flags="-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    flags+=" -fsanitize-coverage-ignorelist=$root/tests/fuzz/uncovered.txt" fuzz=ON
    ;;
  thread) flags=-fsanitize=thread fuzz=OFF ;;
  *) sed -n 's/^# Usage/Usage/p' "$0" >&2 && exit 2 ;;
esac
"$root/scripts/setup.sh" --tests --sanitize
CXX=clang++-19 TANDEM_CUDA=OFF TANDEM_BUILD=$root/build/$1 "$root/scripts/build.sh" "${2:?name a target}" \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only $flags" -DTANDEM_TESTS=ON -DTANDEM_FUZZ=$fuzz \
  -DTANDEM_UNITY=OFF # the coverage ignore list names source files
