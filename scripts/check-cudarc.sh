#!/usr/bin/env bash
# Checks that the `cuda` feature builds with whatever an engine asks of cudarc, and that our own programs build
# whichever nvcc is installed. It needs no CUDA toolkit: nothing is linked, and a stand-in plays nvcc.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
mkdir -p "$target/toolkit/bin"
cat >"$target/toolkit/bin/nvcc" <<'END'
#!/usr/bin/env bash
# Gives a version as nvcc does, and makes each output as an empty file.
source=${*: -1}
while [ $# -gt 0 ]; do
    case $1 in
    --version) printf 'nvcc\n\n\nCuda compilation tools, release 12.8, V12.8.0\n' ;;
    --output-directory) touch "$2/$(basename "$source" .cu).ptx" ;;
    -o) touch "$2" ;;
    esac
    shift
done
END
chmod +x "$target/toolkit/bin/nvcc"

echo "-- beside candle, which links the driver and takes its version from nvcc (at ${SECONDS}s)"
cargo fmt --manifest-path examples/candle/Cargo.toml --check
PATH=$target/toolkit/bin:$PATH CUDA_COMPUTE_CAP=90 \
    cargo check --quiet --manifest-path examples/candle/Cargo.toml --target-dir "$target"

echo "-- the oldest bindings, linked, and the newest, loaded (at ${SECONDS}s)"
for features in cudarc/cuda-11040,cudarc/dynamic-linking cudarc/cuda-13040,cudarc/dynamic-loading; do
    cargo check --quiet --locked -p disagg-memory --features "cuda,testing,$features"
done

echo "-- our programs name a version, so that cudarc never runs nvcc (at ${SECONDS}s)"
for package in disagg-cli disagg-python disagg-tests disagg-benches; do
    features=$(cargo tree --locked -p "$package" --invert cudarc --depth 0 --format '{f}')
    [[ $features == *cuda-12000* ]] || { echo "$package leaves CUDA's version to nvcc" && exit 1; }
done
