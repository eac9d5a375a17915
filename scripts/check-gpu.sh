#!/usr/bin/env bash
# Runs in the folder that pack-gpu.sh makes, on a GPU host. Name some parts to run only those.
# LD_LIBRARY_PATH should lead to NCCL, and to builds of UCX and libfabric with CUDA; what is absent is skipped aloud.
set -uo pipefail
cd "$(dirname "$0")" || exit
export DISAGG_REQUIRE_GPU=1 UCX_NET_DEVICES=lo FI_TCP_IFACE=lo NCCL_SOCKET_IFNAME=lo
status=0

tests() {
    for program in tests/*; do
        "$program" gpu || status=1
    done
}

soak() {
    DISAGG_TEST_SOAK=${DISAGG_TEST_SOAK:-2000} tests/end_to_end-* --nocapture gpu_memory_keeps promise_for_gpu || status=1
}

sanitizer() {
    DISAGG_TEST_CASES=20 compute-sanitizer --error-exitcode 1 tests/engines-* gpu || status=1
}

measure() {
    ./workloads.sh ./disagg --memory gpu --transport "$@" 2> >(grep -iE 'error|warn' >&2) || status=1
}

workloads() {
    measure local
    measure tcp
    measure ucx --requests 3
    UCX_TLS=tcp,cuda_copy measure ucx --requests 3
    measure nccl --requests 3
    measure efa --provider tcp --requests 3
}

streaming() {
    for graph in "" --cuda-graph; do
        ./disagg bench --json --memory gpu --ctx tp1 --tokens 8192 --layout layers --block-tokens 16 \
            --workflow generation-first --layer-us 1000 $graph || status=1
    done
}

all=(tests soak sanitizer workloads streaming)
[ $# -gt 0 ] || set -- "${all[@]}"
for part in "$@"; do
    [[ " ${all[*]} " == *" $part "* ]] || { echo "the parts are: ${all[*]}" >&2 && exit 2; }
    "$part"
done
exit $status
