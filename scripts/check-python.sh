#!/usr/bin/env bash
# Builds and installs an unoptimised wheel, checks all Python's types, and runs the tests that need neither a GPU nor vLLM's
# servers. It needs the model hub, and 7 GB for PyTorch and vLLM.
# Usage: check-python.sh [VENV]
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=$(realpath -m "${1:-$target/vllm}")
step() { echo "-- $1 (at ${SECONDS}s)"; }
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }
# Without cached bytecode, each process would compile PyTorch anew.
unset PYTHONDONTWRITEBYTECODE

step "The wheel, and meanwhile the libraries"
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
install -c scripts/requirements.txt maturin mypy
scripts/vllm/install.sh "$venv" &
trap wait EXIT
rm -rf "$target/wheels/debug"
# Unoptimised, it builds from nothing sooner than cargo would adapt the tests' build to its features.
CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0 "$venv/bin/maturin" build --quiet --out "$target/wheels/debug"
wait $!
install --force-reinstall --no-deps "$target"/wheels/debug/*.whl

step "The stubs"
"$venv/bin/python" -m mypy.stubtest disagg._native

step "The tests, and meanwhile the types"
git ls-files '*.py' '*.pyi' ':!crates/python/tests' | xargs nice "$venv/bin/mypy" --strict &
export DISAGG_REQUIRE_{NUMPY,TORCH,TRANSFORMERS,VLLM}=1
"$venv/bin/python" -m pytest --quiet -k "not gpu" --ignore crates/python/tests/vllm/test_vllm_servers.py
wait $!
step "Done"
