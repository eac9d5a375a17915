#!/usr/bin/env bash
# Runs UCX and libfabric over real verbs, between two emulated hosts. It needs Debian, root and micromamba.
# Name some parts to run only those. `quick` takes a minute or two, and the others together about 40 minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
libraries=$target/conda-verbs
[ -d "$libraries" ] || micromamba create -qy -p "$libraries" -c conda-forge 'ucx=1.22' 'libfabric=2'

programs=$(cargo test --locked --no-run 2>&1) || { echo "$programs" && exit 1; }
program() { sed -n "s/^ *Executable .*(\(.*\/$1-[0-9a-f]*\))$/\1/p" <<<"$programs"; }
end_to_end="$(program end_to_end) --ignored --nocapture --test-threads 1"
senders="$end_to_end links::verbs::the_host_of_the_senders >/dev/null"
disagg=$target/debug/disagg

# guests CARDS FIRST SECOND, where CARDS are those that UCX may use.
guests() {
    local start="set -e; export UCX_NET_DEVICES=$1 FI_TCP_IFACE=eth0;"
    LD_LIBRARY_PATH=$libraries/lib scripts/guests/run.sh "$start $2" "$start $3"
}

# tests TRANSPORT NAME... gives the command that runs each of these tests in a process of its own.
tests() {
    local name
    for name in "${@:2}"; do
        echo "echo '-- $1: $name'; DISAGG_TEST_VERBS=$1 $end_to_end links::verbs::$name | tee /var/tmp/said;" \
            "grep -q 'ok. 1 passed' /var/tmp/said;"
    done
}

quick() { guests rdma0:1 "$senders" "$(tests ucx a_request_goes a_killed_sender)"; }

faults() {
    local transport
    for transport in ucx efa; do
        guests rdma0:1 "$senders" "$(tests $transport a_request_goes a_killed_sender a_frozen_sender without_the_fence \
            a_partition a_request_outlives power_loss)"
    done
}

spare() { guests rdma0:1,rdma1:1 "$senders" "$(tests ucx spare_card)"; }

# The oldest UCX that we accept keeps registrations in another way.
oldest() {
    local libraries=$target/oldest-ucx
    [ -d "$libraries" ] || micromamba create -qy -p "$libraries" -c conda-forge 'ucx=1.14'
    local start="export UCX_UD_VERBS_ETH_DGID_CHECK=n;"
    guests rdma0:1 "$start $senders" "$start $(tests ucx a_killed_sender a_frozen_sender)"
}

conformance() {
    guests rdma0:1 true "$(program ucx) --ignored verbs_conform; $(program efa) --ignored verbs_conform"
}

crowds() {
    GUEST_MEMORY=10G guests rdma0:1 true "export UCX_TLS=rc DISAGG_TEST_LINKS=${DISAGG_TEST_LINKS:-1000};
        $(tests ucx many_peers many_closed_links) $(tests efa many_peers many_closed_links)"
}

tools() {
    local sweep="RANK=\$((HOST - 1)) WORLD_SIZE=2 DISAGG_SECRETS=$(printf %064d 1) $disagg bench --sweep --provider verbs"
    sweep+=" --rendezvous 192.0.2.1:7300 --model smollm2-135m --tokens 8 --block-tokens 4 --requests 2 --ctx tp1"
    guests rdma0:1 "$sweep >\$EXCHANGE/sweep || true; touch \$EXCHANGE/swept" "$sweep
        until [ -e \$EXCHANGE/swept ]; do sleep 1; done
        cat \$EXCHANGE/sweep; [ \$(grep -c 'pages released' \$EXCHANGE/sweep) = 3 ]
        unset UCX_NET_DEVICES
        $disagg doctor --transport ucx | tee /var/tmp/said; [ \$(grep -c '^rdma.*works.*rc_verbs' /var/tmp/said) = 2 ]
        ulimit -l 1024
        setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock $disagg doctor --transport ucx | tee /var/tmp/said
        grep -q '^rdma0:1 no' /var/tmp/said; grep -q 'warning: .*ulimit -l' /var/tmp/said"
}

all=(quick faults spare oldest conformance crowds tools)
[ $# -gt 0 ] || set -- "${all[@]:1}"
for part in "$@"; do
    [[ " ${all[*]} " == *" $part "* ]] || { echo "the parts are: ${all[*]}" >&2 && exit 2; }
    echo "== verbs: $part (at ${SECONDS}s)"
    "$part"
done
