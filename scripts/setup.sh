#!/usr/bin/env bash
# Installs what is missing: system packages with apt, and pinned files from PyPI into .deps/.
set -euo pipefail

usage() {
  cat <<'END'
Usage: scripts/setup.sh [--tests] [--browser] [--lint] [--sanitize] [--cuda] [--check]
  (nothing)  what building and serving need
  --tests    also GoogleTest, pytest, torch and transformers (5 GB)
  --browser  also Chromium and its driver, for the web page's tests
  --lint     also clang-format, clang-tidy, ruff and mypy
  --sanitize also clang, with its sanitizers and libFuzzer
  --cuda     also NVIDIA's CUDA 13 compiler, under NVIDIA's licence, for a machine with no toolkit
  --check    install nothing, and fail with the command to run if a system package is missing
END
}

root=$(dirname "$(dirname "$(realpath "$0")")")
deps=$root/.deps
python=$deps/venv/bin/python

say() { echo "setup: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# Debian 12's unversioned package is Boost 1.74.
boost_package() {
  if grep -qs '^12\.' /etc/debian_version; then echo libboost1.81-dev; else echo libboost-dev; fi
}

# Ubuntu's packages of these names only lead to a snap.
add_browser() {
  if grep -qsx 'ID=debian' /etc/os-release; then
    packages+=(chromium chromium-driver)
  else
    say "only Debian packages Chromium; the web page's tests are skipped unless chromedriver is on the PATH"
  fi
}

# "a|b" is satisfied by either, and installs the first.
packages=(g++ cmake ninja-build patch pkg-config python3-venv ca-certificates "$(boost_package)" nlohmann-json3-dev
  libfmt-dev libhwloc-dev libpcre2-dev libutf8proc-dev libssl-dev libxxhash-dev libyaml-cpp-dev
  'libcurl4-openssl-dev|libcurl4-gnutls-dev')
python_sets=()
with_cuda=false
only_check=false
for option in "$@"; do
  case $option in
    --tests) packages+=(libgtest-dev) python_sets+=(test) ;;
    --browser) add_browser ;;
    --lint) packages+=(git clang-format-19 clang-tidy-19) python_sets+=(lint) ;;
    --sanitize) packages+=(clang-19 libclang-rt-19-dev llvm-19) ;;
    --cuda) with_cuda=true ;;
    --check) only_check=true ;;
    -h | --help) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
  esac
done

install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "there is no apt here; the build needs this system's equivalents of: ${packages[*]%|*}"
    return
  fi
  local installed package missing=() as_root=()
  installed=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p')
  for package in "${packages[@]}"; do
    grep -qxF "${package//|/$'\n'}" <<<"$installed" || missing+=("${package%%|*}")
  done
  ((${#missing[@]})) || return 0
  if $only_check; then die "run this as root first: apt-get install ${missing[*]}"; fi

  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; run this as root first: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || say "apt-get update failed; trying with the package lists at hand"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends --no-remove \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" ||
    die "apt failed, or would have had to remove something; install these, then run again: ${missing[*]}"
}

# pip_once SET PRODUCT PIP_ARGUMENTS... gives pip requirements/SET.txt, unless PRODUCT was made from that very list.
pip_once() {
  local list=$root/requirements/$1.txt stamp=$deps/$1.done product=$2
  shift 2
  if [[ -e $product ]] && cmp -s "$list" "$stamp"; then return; fi
  rm -f "$stamp"
  if ! "$python" -m pip --version &>/dev/null; then
    rm -f "$deps"/{test,lint}.done
    "${TANDEM_PYTHON:-/usr/bin/python3}" -m venv --clear "$deps/venv"
  fi
  say "fetching $list"
  "$python" -m pip --disable-pip-version-check "$@" --requirement "$list" ||
    die "pip failed; check the network and pip's index, then run again"
  cp "$list" "$stamp"
}

install_cuda() {
  local toolkit=$deps/cuda/nvidia/cu13
  pip_once cuda "$toolkit/bin/nvcc" install --no-deps --require-hashes --upgrade --target "$deps/cuda"
  # The names by which nvcc and CMake know a toolkit.
  ln -sfn lib "$toolkit/lib64"
  ln -sf libcudart.so.13 "$toolkit/lib/libcudart.so"
}

[[ $(uname -sm) == "Linux x86_64" ]] || die "Tandem needs Linux on x86-64, and this is $(uname -sm)"
install_packages >&2
if $only_check; then exit; fi
mkdir -p "$deps"
exec 9>"$deps/setup.lock"
flock 9

jinja_version=$(sed -n 's/^llama-cpp-python==\([0-9.]*\).*/\1/p' "$root/requirements/sources.txt")
pip_once sources "$deps/llama_cpp_python-$jinja_version.tar.gz" download --no-deps --require-hashes --dest "$deps" >&2
for set in "${python_sets[@]}"; do pip_once "$set" "$python" install >&2; done
if $with_cuda; then install_cuda >&2; fi
