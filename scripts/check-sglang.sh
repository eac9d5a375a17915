#!/usr/bin/env bash
# Tests the SGLang back end on SGLang's real pools, and with real servers and its router on the CPU. It needs the model
# hub, 7 GB, and the right to make a network namespace. DISAGG_WHEEL names a ready wheel; otherwise pip builds one. The
# arguments go to pytest.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
venv=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}/sglang")
# Without cached bytecode, each of SGLang's processes takes twice as long to start.
unset PYTHONDONTWRITEBYTECODE

"$root/scripts/sglang/install.sh" "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check --force-reinstall --no-deps "${DISAGG_WHEEL:-$root}"
PYTHONPATH=$root/scripts/serving:$root/crates/python/tests/sglang \
    "$venv/bin/python" -c 'import sglang_servers; sglang_servers.download()'

# SGLang listens on every address for some of its ports, so it gets a network with only loopback.
export DISAGG_REQUIRE_SGLANG=1 SGLANG_USE_CPU_ENGINE=1 HF_HUB_OFFLINE=1
unshare --net --map-root-user bash -c 'ip link set lo up && exec "$@"' - \
    "$venv/bin/python" -m pytest "$root/crates/python/tests/sglang" -k "not gpu" "$@"
