#!/usr/bin/env bash
# The NEON kernel tests on an x86 Debian 12 machine, under qemu-user. Needs root, for apt. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
root="${QWEN3_ARM_ROOT:-${TMPDIR:-/tmp}/qwen3-arm64}"

if [[ ! -x "$root/python" ]]; then
  apt-get update -qq
  apt-get install -y -qq qemu-user
  # Debian's arm64 Python and its libraries, unpacked into a folder of their own.
  mkdir -p "$root"/apt/{lists,archives}/partial
  touch "$root/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$root/apt"
    -o Dir::State::Lists="$root/apt/lists" -o Dir::State::status="$root/apt/status")
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
  for package in "$root"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
  pip install --quiet --target "$root/packages" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps \
    torch==2.9.1 numba llvmlite numpy tokenizers safetensors psutil
  pip install --quiet --target "$root/packages" pytest filelock platformdirs typing_extensions sympy
  # With this as argv[0], the process that compiles the kernels is emulated too.
  printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L "%s" -0 "$0" "%s/usr/bin/python3.11" "$@"\n' \
    "$root" "$root" >"$root/python"
  chmod +x "$root/python"
fi

PYTHONHOME="$root/usr" PYTHONPATH="$root/packages" "$root/python" -m pytest tests/test_kernels.py -k neon "$@"
