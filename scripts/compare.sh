#!/usr/bin/env bash
# Runs disagg, NIXL and Mooncake side by side. Flags go to benches/python/compare.py: try --memory gpu --svg chart.svg.
# Mooncake needs Debian's libibverbs1, ibverbs-providers and libnuma1; a peer that does not run is left out aloud.
set -euo pipefail
root=$(dirname "$(realpath "$0")")/..
target=${CARGO_TARGET_DIR:-$root/target}
python=${PYTHON:-$target/peers/bin/python}
export UCX_NET_DEVICES=lo FI_TCP_IFACE=lo NCCL_SOCKET_IFNAME=lo

[ -x "$python" ] || python3 -m venv "$target/peers"
install() { "$python" -m pip install --quiet --disable-pip-version-check "$@"; }
install matplotlib numpy torch
install --no-deps nixl-cu13==1.5.2 mooncake-transfer-engine-non-cuda==0.3.13.post1
cargo build --release --locked --manifest-path "$root/Cargo.toml" -p disagg-cli
"$python" "$root/benches/python/compare.py" "$target/release/disagg" "$@"
