#!/usr/bin/env bash
# Shows that the simulator can fail: plants one bug at a time in a copy of the tree, and expects a failing seed.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
copy=$CARGO_TARGET_DIR/planted
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --parents -t "$copy"
cd "$copy"

plant() {
    local name=$1 file=crates/disagg-core/src/session/$2 right=$3 wrong=$4 source
    source=$(<"$file")
    [[ $source == *"$right"* ]] || { echo "$file no longer has: $right" && exit 1; }
    echo "${source/"$right"/"$wrong"}" >"$file"
    log=$(DISAGG_TEST_SCHEDULES=5000 cargo test --locked -p disagg-testkit --test schedules no_schedule 2>&1) || true
    seed=$(grep -om1 'DISAGG_TEST_SEED=[0-9]*' <<<"$log") || { echo "$log" && echo "not caught: $name" && exit 1; }
    echo "caught $name, at $seed: $(grep -A1 -m1 'panicked at' <<<"$log" | tail -n 1)"
    echo "$source" >"$file"
}

plant "a release before the sender is quiet" rx.rs 'leg.exposed || leg.checks' 'leg.checks'
plant "a repeated message that counts twice" rx_leg.rs 'area.is_empty() || self.covered.touches(&area)' 'area.is_empty()'
plant "a lease that never ends" tx.rs '.then_some(self.lease_end)' '.then_some(self.lease_end + Time::from_secs(1 << 20))'
plant "a checksum that is not compared" rx_checks.rs 'cells.position(' 'cells.by_ref().take(0).position('
