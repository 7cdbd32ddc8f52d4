#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [SECONDS [TARGET...]]
# Fuzzes each target of tests/fuzz for 300 s by default. Corpora, logs and findings go to build/address/fuzz.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
seconds=${1:-300}
targets=("${@:2}")
((${#targets[@]})) || targets=(answer config gguf request safetensors tokenizer)
work=build/address/fuzz

for target in "${targets[@]}"; do scripts/build-sanitized.sh address "fuzz_$target"; done
PYTHONPATH=tests .deps/venv/bin/python tests/fuzz/seeds.py $work

fuzz() {
  local longest=8192
  [[ $1 != gguf ]] || longest=262144 # its seeds are whole models
  if "build/address/fuzz_$1" "$work/$1" -dict="$work/words" -max_total_time="$seconds" -max_len=$longest -timeout=25 \
    -artifact_prefix="$work/$1-" &>"$work/$1.log"; then
    echo "$1: $(tail -n 1 "$work/$1.log")"
  else
    echo "$1: a finding; see $work/$1.log" && return 1
  fi
}
export -f fuzz
export seconds work
printf '%s\n' "${targets[@]}" | xargs --max-procs="$(nproc)" -I{} bash -c 'fuzz {}'
