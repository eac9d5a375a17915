#!/usr/bin/env bash
# Moves and verifies each model's cache between unlike topologies, layouts and block sizes.
#   check-models.sh DISAGG MODEL...     where a model is a built-in name or a config.json
set -euo pipefail
disagg=$1
shift

for model in "$@"; do
    while read -r flags; do
        # shellcheck disable=SC2086
        log=$("$disagg" bench --model "$model" --requests 1 --tokens 1100 $flags 2>&1) || { echo "$log" && exit 1; }
        echo "$(basename "$model") $flags: $(tail -n 1 <<<"$log")"
    done <<'END'
--ctx tp2pp2 --gen tp3 --gen-layout layers-nhd --gen-block-tokens 24 --layout paged-attention
--ctx dp2 --gen pp2cp2 --cached-tokens 100 --dtype nvfp4 --transport tcp --workflow generation-first
END
done
