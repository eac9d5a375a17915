#!/usr/bin/env bash
# Fuzzes the channel, the wire protocol, the compression, the request parameters and the config reader, for SECONDS each (default 60).
# A panic, a large allocation or a slow input fails it, and leaves the input in fuzz/artifacts.
# It needs a C++ compiler. DISAGG_TEST_MODELS may name a folder of real config.json files to start from.
# Usage: scripts/fuzz.sh [SECONDS]
set -euo pipefail
seconds=${1:-60}
models=${DISAGG_TEST_MODELS:+$(realpath "$DISAGG_TEST_MODELS")}
cd "$(dirname "$0")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
if [ ! -x "$target/tools/bin/cargo-fuzz" ]; then
    cargo install cargo-fuzz --locked --debug --root "$target/tools"
fi
# Our code here has no `unsafe`, so it needs no sanitizer, and no nightly compiler. Overflow checks are on.
"$target/tools/bin/cargo-fuzz" build --sanitizer none --codegen-units 16 --target-dir "$target/fuzz"
built=$target/fuzz/$(rustc --print host-tuple)/release

cd fuzz
"$built/seeds" corpus
trap 'rm -rf corpus/floods' EXIT
if [ -n "$models" ]; then
    cp --no-preserve=mode "$models"/*.json corpus/config
fi
# Keys and type names, from the string literals of the code that reads them.
grep -rhoE '"[A-Za-z0-9_]+"' ../crates/disagg-core/src/{model/config,request} | sort -u |
    sed -E 's/"(.*)"/"\\"\1\\""/' >corpus/words
# Mutation rarely makes long numbers by itself.
printf '"%s"\n' 4096 65536 999999 16777216 2147483648 4294967295 18446744073709551615 >>corpus/words

run() {
    printf '\n== %s\n' "$1"
    mkdir -p "artifacts/$1"
    time "$built/$1" -artifact_prefix="artifacts/$1/" -print_final_stats=1 -rss_limit_mb=512 "${@:2}"
}
run wire -timeout=60 corpus/floods/*
briefly=(-timeout=5 -max_len=16384 -max_total_time="$seconds")
run wire "${briefly[@]}" corpus/wire
run channel "${briefly[@]}" corpus/channel
run compression "${briefly[@]}" -max_len=2048
run params "${briefly[@]}" -dict=corpus/words corpus/params
run config "${briefly[@]}" -dict=corpus/words corpus/config
