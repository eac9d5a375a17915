#!/usr/bin/env bash
# Runs in the folder that pack-gpu.sh makes, on a GPU host: the GPU tests, the five workloads over each
# transport, and the streaming benchmark. Name some of `tests`, `workloads` and `streaming` to run only those.
set -uo pipefail
cd "$(dirname "$0")" || exit
status=0

tests() {
    for program in tests/*; do
        DISAGG_REQUIRE_GPU=1 "$program" gpu || status=1
    done
}

workloads() {
    for transport in local tcp; do
        ./workloads.sh ./disagg --memory gpu --transport "$transport" 2> >(grep -iE 'error|warn' >&2) || status=1
    done
}

streaming() {
    for graph in "" --cuda-graph; do
        ./disagg bench --json --memory gpu --ctx tp1 --tokens 8192 --layout layers --block-tokens 16 \
            --workflow generation-first --layer-us 1000 $graph || status=1
    done
}

parts=("$@")
[ $# -gt 0 ] || parts=(tests workloads streaming)
for part in "${parts[@]}"; do
    case $part in
        tests | workloads | streaming) "$part" ;;
        *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
exit $status
