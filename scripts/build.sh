#!/usr/bin/env bash
# Usage: scripts/build.sh TARGET [CMake options]
# Configures $TANDEM_BUILD (default: build/) and builds TARGET there.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
build=${TANDEM_BUILD:-$root/build}
target=${1:?name a target, such as tandem or all}
shift

# CMake cannot recover by itself when the checkout has moved or the toolkit has gone.
is_stale() {
  local cache=$build/CMakeCache.txt source nvcc
  [[ -f $cache ]] || return 1
  source=$(sed -n 's/^CMAKE_HOME_DIRECTORY:[A-Z]*=//p' "$cache")
  nvcc=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=\//\//p' "$cache")
  [[ ! $source -ef $root || (-n $nvcc && ! -x $nvcc) ]]
}

# A job for each core, as far as 1.5 GB for each allows.
job_count() {
  local by_memory cores
  by_memory=$(($(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' /proc/meminfo) / 1500000))
  cores=$(env -u OMP_NUM_THREADS nproc)
  echo $((by_memory < 1 ? 1 : by_memory < cores ? by_memory : cores))
}

options=(-S "$root" -B "$build" "-DTANDEM_CUDA=${TANDEM_CUDA:-AUTO}" "$@")
if is_stale; then options+=(--fresh); fi
# Configuring every time is what notices a new toolkit or GPU. Its warnings and errors go to standard error.
CMAKE_GENERATOR=Ninja cmake "${options[@]}" >/dev/null
cmake --build "$build" --target "$target" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(job_count)}" >&2
