#!/usr/bin/env bash
# Runs a program as ranks 0 and 1, in two network namespaces whose link is shaped to 2 Gbit/s. It needs root, ip and tc.
# With DELAY_MS, each packet also takes that long in either direction. Rank 0 has the address 10.0.0.1. For example:
#   shaped-link.sh disagg bench --ctx tp1 --gen tp1 --content normal --rendezvous 10.0.0.1:7399
set -euo pipefail
hosts=("disagg-$$-0" "disagg-$$-1")
ends=("dis$$-0" "dis$$-1")
secret=$(mktemp)
trap 'rm "$secret"; jobs -pr | xargs -r kill; for host in "${hosts[@]}"; do ip netns delete "$host"; done' EXIT
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$secret"

if [ -n "${DELAY_MS:-}" ]; then
    python3 "$(dirname "$0")/delay_line.py" "$DELAY_MS" "${ends[@]}" &
    until ip link show "${ends[1]}" &>/dev/null; do kill -0 $! && sleep 0.1 || exit; done
    # Python could not keep up with packets of the usual size.
    mtu=60000
else
    ip link add "${ends[0]}" type veth peer "${ends[1]}"
    mtu=1500
fi
for rank in 0 1; do
    host=${hosts[rank]}
    ip netns add "$host"
    ip link set "${ends[rank]}" netns "$host" name fabric0 mtu $mtu
    ip -n "$host" address add "10.0.0.$((rank + 1))/24" dev fabric0
    for link in lo fabric0; do ip -n "$host" link set $link up; done
    tc -n "$host" qdisc add dev fabric0 root tbf rate 2gbit burst 1mb latency 20ms
done

export WORLD_SIZE=2 DISAGG_SECRETS_FILE=$secret UCX_NET_DEVICES=fabric0 FI_TCP_IFACE=fabric0 NCCL_SOCKET_IFNAME=fabric0
RANK=1 ip netns exec "${hosts[1]}" "$@" &
RANK=0 ip netns exec "${hosts[0]}" "$@"
wait $!
