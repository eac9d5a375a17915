#!/usr/bin/env bash
# Runs real vLLM servers on the CPU, divided by the connector and undivided, for each release that it supports. It needs
# g++, AVX2, the model hub, and 7 GB for each release. DISAGG_WHEEL names a ready wheel; otherwise pip builds one.
# RELEASES names fewer releases. The arguments go to pytest.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
# Without cached bytecode, each of vLLM's processes takes twice as long to start.
unset PYTHONDONTWRITEBYTECODE

for release in ${RELEASES:-0.36.0 0.35.0 0.31.0}; do
    echo "-- vLLM $release (at ${SECONDS}s)"
    venv=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/vllm-$release")
    "$root/scripts/vllm/install.sh" "$venv" "$release"
    "$root/scripts/vllm/build-kernels.sh" "$venv"
    pip=("$venv/bin/pip" install --quiet --disable-pip-version-check)
    "${pip[@]}" vllm-router==0.1.17
    "${pip[@]}" --force-reinstall --no-deps "${DISAGG_WHEEL:-$root}" ai-dynamo==1.6.1
    DISAGG_REQUIRE_VLLM=1 DISAGG_TEST_VLLM_KERNELS=$venv/kernels.so \
        "$venv/bin/python" -m pytest "$root/crates/python/tests/vllm/test_vllm_servers.py" "$@"
done
