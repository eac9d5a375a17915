#!/usr/bin/env bash
# Runs real vLLM servers on one GPU: the tests, and then the benchmark beside NixlConnector. python3 needs vLLM, NIXL,
# pytest and this package. The tests take 60 GB of the host's memory and 40 GB of the GPU's.
# Usage: check-vllm-gpu.sh OUT [tests|latency]...      TESTS is a pattern that picks some tests.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
out=$(realpath -m "$1")
shift
mkdir -p "$out"
unset PYTHONDONTWRITEBYTECODE
export DISAGG_TEST_VLLM_MODELS=$out/models HF_HUB_OFFLINE=1
[ -d "$out/models" ] || python3 scripts/serving/tiny_models.py "$out/models" || exit
status=0

# Most of a test is its servers' start, so several run at once.
tests() {
    file=crates/python/tests/vllm/test_vllm_gpu_servers.py
    sed -n 's/^def \(test_\w*\).*/\1/p' $file | grep -E "${TESTS:-}" |
        xargs -I{} -P "${JOBS:-5}" python3 -m pytest -qs --tb=short -p no:cacheprovider --basetemp "$out/{}" "$file::{}" ||
        status=1
}

latency() { python3 scripts/serving/vllm_latency.py "$out/models/8b" "$out" || status=1; }

[ $# -gt 0 ] || set -- tests latency
for part in "$@"; do
    [[ " tests latency " == *" $part "* ]] || { echo "the parts are: tests latency" >&2 && exit 2; }
    "$part"
done
exit $status
