#!/usr/bin/env bash
# Installs vLLM into a virtual environment, without the libraries that only its GPU kernels use. That is enough for its
# scheduler; build-kernels.sh makes it generate too.
# Usage: install.sh VENV [RELEASE]
set -euo pipefail
version=${2:-0.35.0} venv=$(realpath -m "$1")
stamp() { echo "$version" && cat "$0"; }
stamp | cmp -s - "$venv/vllm-installed" && exit
transformers=5.25.1
[[ $version != 0.31.* ]] || transformers=5.17.0

[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
# pip would take minutes over these 6 GB.
"$venv/bin/pip" install --quiet --disable-pip-version-check uv==0.13.8
install() { VIRTUAL_ENV=$venv "$venv/bin/uv" pip install --quiet --no-cache "$@"; }

install --no-deps "vllm==$version"
requirements() { sed -n '/extra ==/d; s/^Requires-Dist: //p' "$venv"/lib/python3*/site-packages/"vllm-$version".dist-info/METADATA; }
# These would bring the GPU's libraries with them.
alone='^(xgrammar|compressed-tensors|apache-tvm-ffi)'
# PyTorch would bring Triton, which vLLM would try to run without a GPU.
requirements | sed '/^torchaudio/,$d' | grep -Ev "$alone" |
    install --excludes <(echo triton) -r - loguru pytest==9.2.0 "transformers==$transformers"
requirements | grep -E "$alone" | install --no-deps -r -
stamp >"$venv/vllm-installed"
