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
    local name=$1 file=crates/disagg-core/src/$2 right=$3 wrong=$4 source
    source=$(<"$file")
    [[ $source == *"$right"* ]] || { echo "$file no longer has: $right" && exit 1; }
    echo "${source/"$right"/"$wrong"}" >"$file"
    log=$(DISAGG_TEST_SCHEDULES=5000 cargo test --locked -p disagg-testkit --test schedules no_schedule 2>&1) || true
    seed=$(grep -om1 'DISAGG_TEST_SEED=[0-9]*' <<<"$log") || { echo "$log" && echo "not caught: $name" && exit 1; }
    echo "caught $name, at $seed: $(grep -A1 -m1 'panicked at' <<<"$log" | tail -n 1)"
    echo "$source" >"$file"
}

plant "a release before the sender is quiet" session/rx.rs 'leg.exposed || leg.checks' 'leg.checks'
plant "a repeated message that counts twice" session/rx_leg.rs 'area.is_empty() || self.covered.touches(&area)' 'area.is_empty()'
plant "a lease that never ends" session/tx.rs '.then_some(self.lease_end)' '.then_some(self.lease_end + Time::from_secs(1 << 20))'
plant "a checksum that is not compared" session/rx_checks.rs 'cells.position(' 'cells.by_ref().take(0).position('

# Each guard against a router's or an engine's mistake, taken out.
plant "an id that is offered again" node/spent.rs 'if attempt <= spent' 'if attempt <= spent && false'
plant "an answer from before a restart" session/tx_offer.rs 'origin == self.0 ^ request.0,' 'origin == origin,'
plant "an earlier offer's nonce" session/tx_offer.rs 'nonce_fits &&' '(nonce_fits || true) &&'
plant "a claim for an earlier attempt" session/tx_offer.rs 'transfer.attempt >= self.attempt()' 'true'
plant "another prompt's hash" session/tx_offer.rs '&claim.prompt_hash' '&self.params.prompt_hash'
plant "rival claims" session/tx.rs 'if self.taken_attempts.contains(&attempt.number)' 'if false'
plant "a second offer that goes unnoticed" session/tx_offer.rs 'if self.is_contested &&' 'if false &&'
plant "a grant of a page in use" cache/occupancy.rs '|used| used != FREE' '|_| false'
plant "a source that is being written" cache/occupancy.rs 'matches!(used, Use::Writer(_))' 'matches!(used, Use::Readers(u32::MAX))'
plant "granted blocks that nobody writes" session/rx_pages.rs 'whole_groups.push(group);' ''
plant "tokens beyond the prompt" session/tx_source.rs 'if area.tokens.end == Area::ALL.tokens.end' 'if area.tokens.end > prompt_tokens'
plant "a pause that counts as silence" node/peers.rs 'Some(self.next_beat? + interval(effects) / 2)' 'Some(self.next_beat? + interval(effects) * 1000)'
