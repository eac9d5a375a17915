#!/usr/bin/env bash
# Builds vLLM's CPU kernels, which its wheel lacks, into VENV/kernels.so. It needs g++, an x86 CPU with AVX2, and an
# environment from install.sh. vLLM's own build wants oneDNN's source, which only speeds up the linear layers.
# Usage: build-kernels.sh VENV
set -euo pipefail
script=$(realpath "$0") venv=$(realpath "$1")
python=$venv/bin/python work=$venv/kernels-build
version=$("$python" -c 'from importlib.metadata import version; print(version("vllm"))')
stamp() { echo "$version" && cat "$script"; }
stamp | cmp -s - "$venv/kernels-built" && exit

rm -rf "$work" && mkdir "$work" && cd "$work"
# pip runs a source package's setup.py even to download it.
"$python" -m pip install --quiet --disable-pip-version-check setuptools-scm setuptools-rust wheel
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$python" -m pip download --quiet \
    --disable-pip-version-check --no-deps --no-binary vllm --no-build-isolation "vllm==$version"
tar -xzf "vllm-$version.tar.gz" --strip-components 1 "vllm-$version/csrc"

cd csrc/cpu
"$python" generate_cpu_attn_dispatch.py >/dev/null
# The first "#if" after this comment binds oneDNN. Its condition may go on over several lines.
perl -0pi -e 's{(// Quantization\n)#if(?:.*\\\n)*.*}{$1#if 0} or die "no oneDNN section"' torch_bindings.cpp

torch=$(echo "$venv"/lib/python3*/site-packages/torch)
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
# Each release has only some of these.
sources='cpu_attn|torch_bindings|fla|cpu_fused_moe|utils|spec_decode_utils|cpu_isa|mamba_cpu|sampling_kernels|fp8_quant'
sources+='|activation|layernorm|mla_decode|pos_encoding|dynamic_4bit_int_moe_cpu|block_table|input_batch|.*topk_topp.*'
find . ../moe -name '*.cpp' ! -path '../moe/torch_bindings.cpp' | grep -E "/($sources)\.cpp$" |
    xargs -n 1 -P "${JOBS:-$(nproc)}" g++ -c -w -std=c++20 -O1 -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION \
        -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C \
        -I.. -I. -I"$headers" -I"$torch/include" -I"$torch/include/torch/csrc/api/include"
g++ -shared -fopenmp ./*.o -L"$torch/lib" -ltorch_cpu -lc10 -o "$venv/kernels.so"
cd "$venv" && rm -rf "$work"
stamp >kernels-built
