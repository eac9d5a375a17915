# Makes the manual's `sglang.launch_server` run on the CPU, as in the tests of real servers. check-docs.py sources it.
python() {
    if [ "${2:-}" = sglang.launch_server ]; then
        SGLANG_HOST_IP=127.0.0.1 SGLANG_USE_CPU_ENGINE=1 SGLANG_CPU_OMP_THREADS_BIND='0|0' SGLANG_NCCL_SO_PATH=absent \
            OMP_NUM_THREADS=1 command python "$@" --device cpu --attention-backend torch_native --grammar-backend none \
            --dtype float32 --max-total-tokens 2048 --context-length 1024 --max-running-requests 8 --sleep-on-idle \
            --disaggregation-decode-retraction-backup cpu_tensor || kill -USR1 $$
    else
        command python "$@"
    fi
}
# The page waits for its servers without a limit, so one that dies ends the shell.
trap 'exit 1' USR1
