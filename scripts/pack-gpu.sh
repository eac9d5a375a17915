#!/usr/bin/env bash
# Packs the disagg binary, the wheel, the tests and the benchmarks into dist/disagg-gpu.tar.gz, for a GPU host that has
# no Rust. It needs maturin. There: tar xf disagg-gpu.tar.gz && disagg-gpu/check-gpu.sh
set -euo pipefail
cd "$(dirname "$0")/.."
pack=dist/disagg-gpu
rm -rf "$pack"
mkdir -p "$pack/tests"

cargo build --release --locked -p disagg-cli
strip -o "$pack/disagg" "${CARGO_TARGET_DIR:-target}/release/disagg"

# Only the test programs that have a test for the GPU.
programs=$(cargo test --all-features --locked --no-run --message-format=json-render-diagnostics |
    sed -n '/"profile":{[^}]*"test":true/s/.*"executable":"\([^"]*\)".*/\1/p')
for program in $programs; do
    if [ -n "$("$program" --list --format=terse gpu)" ]; then
        strip -o "$pack/tests/$(basename "$program")" "$program"
    fi
done

for bench in sessions stages; do
    program=$(cargo bench --locked --no-run -p disagg-benches --bench $bench 2>&1 | sed -n 's/^ *Executable .*(\(.*\))$/\1/p')
    strip -o "$pack/$bench" "$program"
done
maturin build --release --locked --strip --quiet --out "$pack"

git ls-files README.md benches/python crates/python/tests examples/transformers pyproject.toml scripts/serving scripts/workloads.sh | xargs cp --parents -t "$pack"
cp scripts/check-gpu.sh "$pack"
tar -C dist -czf "$pack.tar.gz" disagg-gpu
rm -r "$pack"
ls -lh "$pack.tar.gz"
