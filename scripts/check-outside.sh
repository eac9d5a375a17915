#!/usr/bin/env bash
# Uses the last commit as a stranger would, outside the checkout: builds, runs and tests examples/outside against a git
# URL and then against the packaged crates, and installs the command from each.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
CARGO_TARGET_DIR=$(cd "$root" && realpath -m "${CARGO_TARGET_DIR:-target}")/outside
commit=$(git -C "$root" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
export UCX_NET_DEVICES=lo FI_TCP_IFACE=lo NCCL_SOCKET_IFNAME=lo
cd "$work"
mkdir source crates
git -C "$root" archive "$commit" | tar -x -C source

# Checks a copy of the project in the folder $1, with $2 in place of each path, and the rest as cargo's options.
check() (
    cp -r source/examples/outside "$1"
    cd "$1"
    sed -i "s|path = \"[^\"]*\"|$2|" Cargo.toml
    cargo run --quiet "${@:3}" --bin two_processes
    cargo test --quiet "${@:3}"
)

echo "-- git (at ${SECONDS}s)"
check from-git "git = \"file://$root\", rev = \"$commit\""

cargo install --quiet --debug --locked --root installed-from-git --git "file://$root" --rev "$commit" disagg-cli
installed-from-git/bin/disagg bench --tokens 128

echo "-- packages (at ${SECONDS}s)"
# Cargo would also pack the members that are not for publishing. The builds below verify the rest.
mapfile -t private < <(cd source && cargo metadata --no-deps --format-version 1 | python3 -c '
import json, sys
for package in json.load(sys.stdin)["packages"]:
    if package["publish"] == []:
        print("--exclude=" + package["name"])')
(cd source && cargo package --quiet --locked --no-verify --workspace "${private[@]}" --target-dir "$work/packed")
echo '[patch.crates-io]' >patch.toml
for crate in packed/package/*.crate; do
    tar -xf "$crate" -C crates
    folder=$(basename "$crate" .crate)
    echo "${folder%-[0-9]*} = { path = \"$work/crates/$folder\" }" >>patch.toml
done
check from-packages "version = \"=${folder##*-}\"" --config "$work/patch.toml"

echo "-- install (at ${SECONDS}s)"
cargo install --quiet --debug --config "$work/patch.toml" --root installed --path crates/disagg-cli-*
installed/bin/disagg bench --tokens 128
echo "-- passed (at ${SECONDS}s)"
