#!/usr/bin/env bash
# Usage: ./run.sh [flags of `tandem serve`]
# Installs what is missing, builds, and serves. With no flags it serves a small model, which it downloads.
set -euo pipefail

root=$(dirname "$(realpath "$0")")
"$root/scripts/setup.sh"
"$root/scripts/build.sh" tandem
exec "${TANDEM_BUILD:-$root/build}/tandem" serve "$@"
