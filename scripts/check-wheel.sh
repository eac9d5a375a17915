#!/usr/bin/env bash
# Builds the release wheel, and checks that it is a manylinux wheel under 10 MB. Then installs it, and the last commit
# from git, each into a clean environment outside the checkout, and runs the command and the tests there. The wheel
# stays in wheels/release of the target folder.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
CARGO_TARGET_DIR=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")
wheels=$CARGO_TARGET_DIR/wheels/release
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH
cd "$work"

check() {
    echo "-- $1 (at ${SECONDS}s)"
    python3 -m venv --clear venv
    venv/bin/pip install --no-cache-dir "$1"
    venv/bin/python -c 'import disagg; print(disagg.__version__, disagg.__file__)'
    venv/bin/disagg doctor --memory host
    venv/bin/disagg plan --tokens 128K --dtype fp8_e4m3
    venv/bin/disagg bench --memory host
    venv/bin/pip install numpy pytest
    venv/bin/pytest --quiet -p no:cacheprovider -k "not gpu" \
        "$root"/crates/python/tests/test_{command,face,sessions,tensors}.py
}

echo "-- the release wheel"
python3 -m venv tools
tools/bin/pip install -c "$root/scripts/requirements.txt" maturin ziglang==0.15.2
rm -rf "$wheels"
# Zig links against an older glibc than this host's. maturin fails if the module needs more than its tag promises.
(cd "$root" && PATH=$work/tools/bin:$PATH maturin build --quiet --release --zig --compatibility manylinux_2_28 --out "$wheels")
wheel=$(echo "$wheels"/*.whl)
bytes=$(stat --format %s "$wheel")
echo "$(basename "$wheel") has $bytes bytes"
[[ $wheel == *-abi3-manylinux_2_28_* ]] || { echo "it must be a manylinux_2_28 wheel" && exit 1; }
((bytes < 10000000)) || { echo "it must be under 10 MB" && exit 1; }

check "$wheel"
check "git+file://$root@$(git -C "$root" rev-parse HEAD)"
echo "-- passed (at ${SECONDS}s)"
