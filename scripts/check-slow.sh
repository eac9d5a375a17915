#!/usr/bin/env bash
# The checks that are too slow for CI: about ten minutes on two cores. The GPU's are in pack-gpu.sh.
set -euo pipefail
cd "$(dirname "$0")/.."

DISAGG_TEST_CASES=${DISAGG_TEST_CASES:-5000} cargo test --locked -p disagg-testkit --test engines
DISAGG_TEST_SCHEDULES=${DISAGG_TEST_SCHEDULES:-30000} cargo test --locked -p disagg-testkit --test schedules
cargo test --locked -p disagg-benches --benches

cargo build --locked --release -p disagg-cli
for transport in local tcp; do
    scripts/workloads.sh "${CARGO_TARGET_DIR:-target}/release/disagg" --memory host --transport "$transport"
done
