#!/usr/bin/env bash
# Compiles the crates and the Python module for aarch64, as on Grace or Graviton. Nothing is linked or run.
# It needs micromamba, whose Rust has that target's standard library.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
toolchain=$target/conda-rust
# conda-forge trails our own oldest Rust by a release.
version=1.94.0
[ -d "$toolchain" ] || micromamba create -qy -p "$toolchain" -c conda-forge --no-deps \
    rust=$version rust-std-{x86_64,aarch64}-unknown-linux-gnu=$version

# The examples and benchmarks are left out, since their dependencies need a C compiler for the target.
RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=$target/arm CARGO_PROFILE_DEV_OPT_LEVEL=0 PYO3_CROSS_PYTHON_VERSION=3.11 \
    cargo check --locked --ignore-rust-version --target aarch64-unknown-linux-gnu \
    --workspace --exclude disagg-example-engine --exclude disagg-benches --all-features

# Inline assembly is checked only when code is generated.
RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=$target/arm CARGO_PROFILE_DEV_OPT_LEVEL=0 \
    cargo build --locked --ignore-rust-version --target aarch64-unknown-linux-gnu -p disagg-memory
