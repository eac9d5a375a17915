# Makes the manual's `vllm serve` run on the CPU, as in the tests of real servers. check-docs.py sources it.
platform=$(mktemp -d -p "$PWD")
PYTHONPATH=scripts/serving:crates/python/tests/vllm python -c '
import pathlib, sys, servers
servers.install_platform(pathlib.Path(sys.argv[1]))' "$platform"

vllm() {
    PYTHONPATH=$platform DISAGG_TEST_VLLM_KERNELS=$(python -c 'import sys; print(sys.prefix)')/kernels.so \
        VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 \
        command vllm "$@" --enforce-eager --dtype float32 --block-size 32 --max-model-len 1024 \
        --kv-cache-memory-bytes $((256 << 20)) || kill -USR1 $$
}
# The page waits for its servers without a limit, so one that dies ends the shell.
trap 'exit 1' USR1
