#!/usr/bin/env bash
# Installs SGLang and its router into a virtual environment, without the libraries that only its GPU kernels use. It
# then serves on the CPU, with PyTorch's own operators.
# Usage: install.sh VENV
set -euo pipefail
venv=$(realpath -m "$1")
cmp -s "$0" "$venv/sglang-installed" && exit

[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
# pip would take minutes over these 6 GB.
"$venv/bin/pip" install --quiet --disable-pip-version-check uv==0.13.8
install() { VIRTUAL_ENV=$venv "$venv/bin/uv" pip install --quiet --no-cache "$@"; }

# SGLang's own pin of PyTorch is for its compiled kernels.
install torch==2.14.0 transformers==5.19.0 tokenizers==0.23.2 openai==2.8.0 openai-harmony==0.0.4 pytest==9.2.0 \
    aiohttp anthropic blake3 cffi dill distro easydict einops fastapi gguf IPython jsonschema loguru meteorjson mistral_common \
    msgspec numba nvidia-ml-py orjson partial_json_parser pillow prometheus-client protobuf psutil pybase64 \
    python-dateutil python-multipart pyzmq requests scipy sentencepiece setproctitle tiktoken uvicorn uvloop xxhash \
    zstandard
install --no-deps sglang==1.0.1 sglang-router==0.3.2 apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 \
    soundfile==0.13.1 torchvision==0.29.2 xgrammar==0.2.9

# SGLang imports its kernels by name even where it will not call them.
cat >"$(echo "$venv"/lib/python3*/site-packages)/sgl_kernel.py" <<'PYTHON'
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*arguments, **named):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
PYTHON
cp "$0" "$venv/sglang-installed"
