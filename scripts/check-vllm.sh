#!/usr/bin/env bash
# Runs real vLLM servers on the CPU, divided by the connector and undivided. It needs g++, AVX2 and the model hub.
# DISAGG_WHEEL names a ready wheel; otherwise pip builds one. Further arguments go to pytest.
# Usage: check-vllm.sh [VENV [ARGUMENT...]]
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
venv=$(realpath -m "${1:-${CARGO_TARGET_DIR:-$root/target}/vllm}")

"$root/scripts/vllm/install.sh" "$venv"
"$root/scripts/vllm/build-kernels.sh" "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps "${DISAGG_WHEEL:-$root}"

# Without cached bytecode, each of vLLM's processes takes twice as long to start.
unset PYTHONDONTWRITEBYTECODE
DISAGG_REQUIRE_VLLM=1 DISAGG_TEST_VLLM_KERNELS=$venv/kernels.so \
    "$venv/bin/python" -m pytest "$root/crates/python/tests/vllm/test_vllm_servers.py" "${@:2}"
