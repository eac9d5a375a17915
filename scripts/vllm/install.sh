#!/usr/bin/env bash
# Installs vLLM into a virtual environment, without the libraries that only its GPU kernels use. That is enough for its
# scheduler; build-cpu.sh makes it generate too.
# Usage: install.sh [VENV]
set -euo pipefail
version=0.35.0
venv=$(realpath -m "${1:-${CARGO_TARGET_DIR:-$(dirname "$0")/../../target}/vllm}")
stamp=$venv/vllm-installed
cmp -s "$0" "$stamp" && exit

[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts "$@"; }

install --no-deps "vllm==$version"
requirements() { sed -n '/extra ==/d; s/^Requires-Dist: //p' "$venv"/lib/python3*/site-packages/vllm-$version.dist-info/METADATA; }
# These would bring the GPU's libraries with them.
alone='^(xgrammar|compressed-tensors|apache-tvm-ffi)'
install -r <(requirements | sed '/^torchaudio/,$d' | grep -Ev "$alone") loguru pytest
install --no-deps -r <(requirements | grep -E "$alone")
# PyTorch brings Triton, which vLLM would try to run without a GPU.
"$venv/bin/pip" uninstall --quiet --yes triton
cp "$0" "$stamp"
