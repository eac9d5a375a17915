#!/usr/bin/env bash
# Runs in the folder that pack-gpu.sh makes, on a GPU host. Name some parts to run only those.
# LD_LIBRARY_PATH should lead to NCCL, and to builds of UCX and libfabric with CUDA; what is absent is skipped aloud.
# python3 should have PyTorch, CuPy, transformers, pytest, matplotlib and NIXL.
set -uo pipefail
cd "$(dirname "$0")" || exit
export DISAGG_REQUIRE_GPU=1 UCX_NET_DEVICES=lo FI_TCP_IFACE=lo NCCL_SOCKET_IFNAME=lo
export CARGO_BIN_EXE_disagg=$PWD/disagg
python3 -m zipfile -e ./*.whl site
export PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH}
page=(--json --memory gpu --ctx tp1 --layout layers --block-tokens 16)
status=0

tests() {
    for program in tests/*; do
        "$program" gpu || status=1
    done
}

soak() {
    # A test fills its caches by thousands of small copies. Beside other tests, each would wait for its turn on the GPU.
    DISAGG_TEST_SOAK=${DISAGG_TEST_SOAK:-2000} tests/end_to_end-* --nocapture --test-threads 1 gpu_memory_keeps promise_for_gpu ||
        status=1
}

sanitizer() {
    # Under the sanitizer an engine is not freed until the whole GPU is idle, which that one test forbids.
    DISAGG_TEST_CASES=20 compute-sanitizer --error-exitcode 1 tests/engines-* gpu --skip without_stopping_its_poller || status=1
}

python() { python3 -m pytest --quiet -k gpu || status=1; }

compare() { python3 benches/python/compare.py ./disagg --memory gpu --requests "${REQUESTS:-10}" --keep rows.json --svg chart.svg || status=1; }

streaming() {
    for graph in "" --cuda-graph; do
        ./disagg bench "${page[@]}" --tokens 8192 --workflow generation-first --layer-us 1000 --requests 5 $graph || status=1
    done
}

scaling() {
    for size in "128 --requests 30" "128 --concurrency 64 --requests 192" "131072 --requests 2"; do
        # shellcheck disable=SC2086
        ./disagg bench "${page[@]}" --tokens $size || status=1
    done
    ./sessions --bench --warm-up-time 0.3 --measurement-time 1 gpu || status=1
}

wire() {
    for encryption in off always; do
        for content in random normal; do
            DISAGG_ENCRYPTION=$encryption ./disagg bench "${page[@]}" --gen tp1 --tokens 8192 --transport tcp \
                --content $content || status=1
        done
    done
    ./stages --bench --warm-up-time 0.3 --measurement-time 1 "gpu compression" || status=1
}

model() {
    python3 benches/python/bindings.py ./disagg --memory gpu || status=1
    python3 benches/python/matmul.py || status=1
    python3 benches/python/matmul.py --target cpu --max-sms auto || status=1
    python3 benches/python/queued.py || status=1
}

all=(tests python soak sanitizer compare streaming scaling wire model)
[ $# -gt 0 ] || set -- "${all[@]}"
for part in "$@"; do
    [[ " ${all[*]} " == *" $part "* ]] || { echo "the parts are: ${all[*]}" >&2 && exit 2; }
    "$part"
done
exit $status
