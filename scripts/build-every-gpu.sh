#!/usr/bin/env bash
# Compiles the program for compute capability 8.0, 9.0, 10.0 and 12.0, into build/every-gpu. It needs no GPU.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."

TANDEM_CUDA=ON TANDEM_BUILD=build/every-gpu scripts/build.sh "${1:-tandem}" \
  '-DCMAKE_CUDA_ARCHITECTURES=80;90-real;100-real;120-real'
