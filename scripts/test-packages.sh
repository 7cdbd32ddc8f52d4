#!/usr/bin/env bash
# Installs Tandem from a wheel, from a Git URL of the last commit, and with CMake. Each must then serve the default
# model from outside the checkout. It builds three times, so it is not a part of CI.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
cd "$work"

expect_an_answer() {
  local tandem=$work/$1/bin/tandem url=
  "$tandem" serve --port 0 2>"$1.log" &
  local server=$!
  until url=$(grep -m1 -oP 'curl \Khttp://[^/]+' "$1.log"); do
    kill -0 $server || { cat "$1.log" >&2 && exit 1; }
    sleep 1
  done
  "$tandem" chat --port "${url##*:}" --temperature 0 --max-tokens 20 <<<"What is the capital of France?" | grep Paris
  kill $server
  wait $server
  echo "packages: $1 serves"
}

"$root/scripts/setup.sh"
for name in wheel git; do "${TANDEM_PYTHON:-/usr/bin/python3}" -m venv "$name"; done

wheel/bin/pip wheel --quiet "$root"
wheel/bin/pip install --quiet --no-index tandem_moe-*.whl
ldd wheel/bin/tandem | grep -c "$work/wheel/.*lib/tandem/" | grep -qx 2 || { echo "packages: the wheel lacks its libraries" >&2 && exit 1; }
expect_an_answer wheel

git/bin/pip install --quiet "git+file://$root"
expect_an_answer git

"$root/scripts/build.sh" tandem
cmake --install "${TANDEM_BUILD:-$root/build}" --prefix cmake >/dev/null
expect_an_answer cmake
