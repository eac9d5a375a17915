#!/usr/bin/env bash
# Checks deploy/ with a real Kubernetes API server, real ranks in namespaces, the real exporters and promtool. It needs
# root or sudo, Debian's apt, micromamba, and the environment that check-python.sh leaves.
# With `servers`, it also runs the manifests' own commands: vLLM on the CPU, the router and Prometheus. That needs g++,
# AVX2 and the model hub.
# Usage: check-deploy.sh [servers] [PYTEST ARGUMENTS]
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
cd "$root"
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=${VENV:-$target/vllm}
tools=$target/deploy
as_root=$([ "$(id -u)" = 0 ] || echo sudo --preserve-env)
mkdir -p "$tools"

if [ -z "${DISAGG_BIN:-}" ]; then
    # This builds the command and the example too, and costs nothing once the tests have run.
    cargo test --quiet --locked --no-run
    export DISAGG_BIN=$target/debug/disagg DISAGG_TEST_EXAMPLE=$target/debug/examples/prometheus
fi

DEBIAN_FRONTEND=noninteractive $as_root apt-get install -qq --no-install-recommends \
    iproute2 libibverbs1 nftables openssl >/dev/null
[ -d "$tools/conda" ] || micromamba create -qy -p "$tools/conda" -c conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4 prometheus=2.34
# The image's UCX, by the image's own list of packages.
[ -d "$tools/ucx" ] || micromamba create -qy -p "$tools/ucx" -c conda-forge \
    "$(grep -o 'ucx=[0-9.]*' deploy/Dockerfile)" "cuda-version=$(sed -n 's/^ARG UCX_CUDA_VERSION=//p' deploy/Dockerfile)"
# conda-forge's Prometheus has no promtool. Installing Debian's would start a service, so it is only unpacked.
if ! command -v promtool >/dev/null && [ ! -d "$tools/debian" ]; then
    (cd "$tools" && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null)
    dpkg --extract "$tools"/prom*.deb "$tools/debian"
fi
install() { "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"; }
[ -d "$tools/python" ] || install --target "$tools/python" promql-parser==0.11.0

tests=(crates/python/tests/deploy --ignore crates/python/tests/deploy/test_deploy_servers.py)
if [ "${1:-}" = servers ]; then
    shift
    tests=(crates/python/tests/deploy)
    install "$(grep -o 'vllm-router==[0-9.]*' deploy/Dockerfile)"
    if [ -z "${DISAGG_TEST_VLLM_KERNELS:-}" ]; then
        scripts/vllm/build-kernels.sh "$venv"
        export DISAGG_TEST_VLLM_KERNELS=$venv/kernels.so
    fi
    "$venv/bin/hf" download --quiet "$(sed -n 's/.*- MODEL=//p' deploy/kubernetes/kustomization.yaml)" \
        --include '*.json' --include model.safetensors
fi

# The tests get a network with only loopback, and every process that they start ends with them.
export DISAGG_TEST_DEPLOY=1 DISAGG_REQUIRE_VLLM=1 DISAGG_TEST_UCX=$tools/ucx HF_HUB_OFFLINE=1
$as_root unshare --net --pid --mount-proc --kill-child sh -c 'mount -t tmpfs none /run && exec env -u LD_LIBRARY_PATH "$@"' - \
    "PATH=$venv/bin:$tools/conda/bin:$tools/debian/usr/bin:$PATH:/usr/sbin" \
    "PYTHONPATH=$root/crates/python/tests:$root/crates/python/tests/vllm:$tools/python" \
    python -m pytest --quiet -p no:cacheprovider "${tests[@]}" "$@"
