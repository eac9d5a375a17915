#!/usr/bin/env bash
# Compiles the crates and the Python module for aarch64, as on Grace or Graviton. Nothing is linked or run.
# It needs micromamba, whose Rust has that target's standard library, and whose gcc compiles the C in `ring`.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
toolchain=$target/conda-rust
# conda-forge trails our own oldest Rust by a release.
version=1.94.0
[ -d "$toolchain" ] || micromamba create -qy -p "$toolchain" -c conda-forge --no-deps \
    rust=$version rust-std-{x86_64,aarch64}-unknown-linux-gnu=$version
gcc=$target/conda-arm-gcc
[ -d "$gcc" ] || micromamba create -qy -p "$gcc" -c conda-forge gcc_impl_linux-aarch64

export CC_aarch64_unknown_linux_gnu=$gcc/bin/aarch64-conda-linux-gnu-gcc
export AR_aarch64_unknown_linux_gnu=$gcc/bin/aarch64-conda-linux-gnu-ar
export RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=$target/arm CARGO_PROFILE_DEV_OPT_LEVEL=0 PYO3_CROSS_PYTHON_VERSION=3.11
flags=(--locked --ignore-rust-version --target aarch64-unknown-linux-gnu)

# The hub's client, the examples and the benchmarks are left out, since they take long and have no code of their own for it.
cargo check "${flags[@]}" --workspace --exclude=disagg-{cli,hub,example-engine,benches} --all-features
cargo check "${flags[@]}" -p disagg-cli --no-default-features

# Inline assembly is checked only when code is generated.
cargo build "${flags[@]}" -p disagg-memory
