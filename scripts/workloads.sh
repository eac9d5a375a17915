#!/usr/bin/env bash
# Runs the five standard workloads, and prints a name and a JSON object for each.
#   workloads.sh DISAGG [FLAG...]     for example: workloads.sh target/release/disagg --transport tcp
set -euo pipefail
disagg=$1
shift

while read -r name flags; do
    # shellcheck disable=SC2086
    result=$("$disagg" bench --json --model llama-3.1-8b --ctx tp1 $flags "$@")
    echo "$name $result"
done <<'END'
block --tokens 8192 --gen tp1 --layout v2 --block-tokens 32
page  --tokens 8192 --gen tp1 --layout layers --block-tokens 16
shard --tokens 8192 --gen tp4 --layout layers --block-tokens 16
token --tokens 8192 --gen tp4 --layout layers-nhd --block-tokens 16
short --tokens 128 --gen tp1 --layout layers --block-tokens 16
END
