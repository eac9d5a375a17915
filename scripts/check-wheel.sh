#!/usr/bin/env bash
# Installs the release wheel, and then the last commit from git, each into a clean environment outside the checkout,
# and tests it there. The wheel stays in wheels/release of the target folder.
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
    venv/bin/pip install numpy pytest
    venv/bin/pytest --quiet -p no:cacheprovider -k "not gpu" "$root"/crates/python/tests/test_{face,sessions,tensors}.py
}

python3 -m venv tools
tools/bin/pip install -c "$root/scripts/requirements.txt" maturin
rm -rf "$wheels"
(cd "$root" && "$work/tools/bin/maturin" build --quiet --release --out "$wheels")
check "$wheels"/*.whl
check "git+file://$root@$(git -C "$root" rev-parse HEAD)"
