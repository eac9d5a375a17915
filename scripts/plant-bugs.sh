#!/usr/bin/env bash
# Shows that the simulator can fail: plants bugs in a copy of the tree, and expects a failing seed for each.
# All go into one build, in which a variable chooses the bug that is live.
set -euo pipefail
cd "$(dirname "$0")/.."
export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
copy=$CARGO_TARGET_DIR/planted
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --parents -t "$copy"
cd "$copy"

core=crates/disagg-core/src
cat >>$core/lib.rs <<'END'
static PLANTED: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("PLANTED").unwrap_or_default());
END

bugs=()
# plant NAME FILE RIGHT WRONG [BEFORE] swaps an expression: the first that follows BEFORE.
plant() {
    local name=$1 file=$core/$2 right=$3 wrong=$4 before=${5:-} source
    source=$(<"$file")
    [[ $source == *"$before$right"* ]] || { echo "$file no longer has: $before$right" && exit 1; }
    echo "${source/"$before$right"/"$before(if *crate::PLANTED == \"$name\" { $wrong } else { $right })"}" >"$file"
    bugs+=("$name")
}

plant "a release before the sender is quiet" session/rx/mod.rs 'leg.may_be_written()' 'false' 'self.legs().any(|leg| '
plant "a broken link that is not fenced" session/rx/leg.rs 'self.pairing.clone().map(|pairing| (peer, pairing))' 'None'
plant "slices that are joined anew after a break" session/tx/source.rs 'cursor.ends.get(cursor.takes).copied()' 'None'
plant "a slice that is resumed too late" session/rx/leg.rs 'slice.arrived.prefix()' 'slice.arrived.bytes()'
plant "a repeated message that counts twice" session/rx/leg.rs 'self.covered.touches(&area)' 'false'
plant "a slice that lacks its last chunk" session/rx/leg.rs 'slice.arrived.bytes() < staged_bytes' 'slice.arrived.bytes() + slice.direct_bytes < staged_bytes'
plant "a lease that never ends" session/tx/lease.rs 'self.lease_end' 'self.lease_end + Time::from_secs(1 << 20)' 'else { Some('
plant "a checksum that is not compared" session/rx/checksums.rs 'found.get(cell) != Some(&u32::from_le_bytes(*sum))' 'false'
plant "a pause that counts as silence" node/mod.rs 'self.peers.paused_after(&self.effects)' 'None'

# Each guard against a router's or an engine's mistake, taken out.
plant "another model's cache" model/mod.rs 'self.check_identity(other, names)' 'Ok(())'
plant "an id that is offered again" node/spent.rs 'attempt <= spent' 'false'
plant "an answer from before a restart" session/tx/offer.rs 'self.0' '0' 'origin: '
plant "an answer from before a restart" session/tx/offer.rs 'self.0' '0' 'origin == '
plant "an earlier offer's nonce" session/tx/offer.rs 'nonce == self.nonce' 'true'
plant "a claim for an earlier attempt" session/tx/offer.rs 'transfer.attempt >= self.attempt()' 'true'
plant "a router's nonce that is ignored" request/params.rs 'Some(Nonce(NonceSource::Chosen(number)))' 'None'
plant "another prompt's hash" session/tx/offer.rs '&claim.prompt_hash' '&self.params.prompt_hash'
plant "rival claims" session/tx/claims.rs 'self.taken_attempts.contains(&attempt.number)' 'false'
plant "a second offer that goes unnoticed" session/tx/offer.rs 'self.is_contested' 'false' 'if '
plant "an id that two attention-DP groups have" session/rx/probe.rs 'theirs == Some(attempt)' 'false'
plant "a grant of a page in use" cache/occupancy.rs 'used != FREE' 'false'
plant "a source that is being written" cache/occupancy.rs 'matches!(used, Use::Writer(_))' 'false'
plant "granted blocks that nobody writes" session/rx/pages.rs 'whole_groups.push(group)' '()'
plant "tokens beyond the prompt" session/tx/source.rs 'area.tokens.end == Area::ALL.tokens.end' 'area.tokens.end > prompt_tokens'

# With a setting of its own, the copy's build does not take the place of the real one.
apart=profile.dev.package.disagg-core.codegen-units=200
program=$(cargo --config $apart test --locked --test schedules --no-run 2>&1 | tee build.log | sed -n 's/^ *Executable .*(\(.*\))$/\1/p') ||
    { cat build.log && exit 1; }
# The rarest bug, the link that is not fenced, shows in about one of 20,000.
export DISAGG_TEST_SCHEDULES=40000
"$program" --quiet no_schedule || { echo "the schedules fail without a bug" && exit 1; }
status=0
while read -r name; do
    log=$(PLANTED=$name "$program" no_schedule 2>&1) || true
    if seed=$(grep -om1 'DISAGG_TEST_SEED=[0-9]*' <<<"$log"); then
        echo "caught $name, at $seed: $(grep -A1 -m1 'panicked at' <<<"$log" | tail -n 1 | cut -c1-200)"
    else
        echo "not caught: $name"
        status=1
    fi
done < <(printf '%s\n' "${bugs[@]}" | uniq)
exit $status
