#!/usr/bin/env bash
# The checks that are too slow for CI: about three hours on two cores. Name some parts to run only those. They need what
# .ci/run installs, and valgrind. The GPU's are in pack-gpu.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export DISAGG_REQUIRE_{UCX,LIBFABRIC}=1 UCX_NET_DEVICES=lo FI_TCP_IFACE=lo
[ -d "$target/conda-ucx" ] || micromamba create -qy -p "$target/conda-ucx" -c conda-forge 'ucx=1.22'
export CPATH=$target/conda-ucx/include LD_LIBRARY_PATH=$target/conda-ucx/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

random() {
    # The emulated GPU would need hours for as many cases.
    DISAGG_TEST_CASES=${DISAGG_TEST_CASES:-5000} cargo test --locked --test engines -- --skip an_emulated_device
    DISAGG_TEST_SCHEDULES=${DISAGG_TEST_SCHEDULES:-30000} cargo test --locked --test schedules -- --nocapture
}

bugs() { scripts/plant-bugs.sh; }

fuzz() { scripts/fuzz.sh; }

# On a quiet machine, a kill must be reported within a second and a stall within the heartbeat deadline.
deadlines() { DISAGG_TEST_DEADLINES=1 cargo test --locked --test end_to_end -- --test-threads 1 promise partition; }

with_newest_libfabric() {
    [ -d "$target/libfabric" ] || micromamba create -qy -p "$target/libfabric" -c conda-forge 'libfabric=2'
    LD_LIBRARY_PATH=$target/libfabric/lib "$@"
}

soak() {
    local run=(env "DISAGG_TEST_SOAK=${DISAGG_TEST_SOAK:-100000}" cargo test --locked --test end_to_end -- --nocapture)
    "${run[@]}" promise --skip cards_that_reorder
    # Those cards are made of libfabric's TCP provider. That of 1.17 leaks with each endpoint, which would count as ours.
    with_newest_libfabric "${run[@]}" cards_that_reorder
}

# The oldest UCX that we accept, and the newest libfabric. CI has the other end of each range.
versions() {
    [ -d "$target/oldest-ucx" ] || micromamba create -qy -p "$target/oldest-ucx" -c conda-forge 'ucx=1.14'
    LD_LIBRARY_PATH=$target/oldest-ucx/lib cargo test --locked --test ucx
    LD_LIBRARY_PATH=$target/oldest-ucx/lib cargo test --locked --test end_to_end links::ucx
    with_newest_libfabric cargo test --locked --test efa
    with_newest_libfabric cargo test --locked --test end_to_end links::efa
}

# The code that is unsafe on the host. The C libraries send padding that they never set, which is theirs to do.
memcheck() {
    local valgrind=(valgrind -q --error-exitcode=1 --fair-sched=yes --suppressions=scripts/memcheck.supp) program
    for program in $(cargo test --locked --no-run 2>&1 | sed -n 's/^ *Executable .*(\(.*\))$/\1/p'); do
        case $(basename "$program") in
            disagg_memory-* | disagg_transport-* | loading-* | conformance-*) "${valgrind[@]}" "$program" ;;
            engines-*) DISAGG_TEST_CASES=20 "${valgrind[@]}" "$program" host::random host::whatever halt ;;
            ucx-* | efa-*) "${valgrind[@]}" --undef-value-errors=no "$program" conformance ;;
        esac
    done
}

workloads() {
    cargo test --locked -p disagg-benches --benches
    cargo build --locked --release -p disagg-cli
    for flags in local tcp ucx "efa --provider tcp"; do
        # shellcheck disable=SC2086
        scripts/workloads.sh "$target/release/disagg" --memory host --requests 5 --transport $flags
    done
}

models() {
    python3 -m venv "$target/transformers"
    "$target/transformers/bin/pip" install --quiet --disable-pip-version-check torch 'transformers==5.27.1'
    "$target/transformers/bin/python" scripts/model_types.py
}

verbs() { scripts/check-verbs.sh; }

api() { scripts/semver.py; }

arm() { scripts/check-arm.sh; }

outside() { scripts/check-outside.sh; }

wheel() { scripts/check-wheel.sh; }

vllm() { scripts/check-vllm.sh; }
sglang() { scripts/check-sglang.sh; }

deploy() { scripts/check-deploy.sh servers; }

# It runs in the environments that the parts vllm and sglang have made.
docs() {
    scripts/check-docs.py run --environment vllm="$target/vllm-0.35.0" --environment torch="$target/vllm-0.35.0" \
        --environment sglang="$target/sglang"
}

all=(random bugs fuzz deadlines soak versions memcheck models verbs workloads api arm outside wheel vllm sglang deploy docs)
[ $# -gt 0 ] || set -- "${all[@]}"
for part in "$@"; do
    [[ " ${all[*]} " == *" $part "* ]] || { echo "the parts are: ${all[*]}" >&2 && exit 2; }
    echo "== $part (at ${SECONDS}s)"
    "$part"
done
