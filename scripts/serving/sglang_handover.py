"""Times the hand-over between real SGLang servers on pages of one token, with disagg and with SGLang's own back ends.

The time is SGLang's own: the stage `prefill_transfer_kv_cache`, from the call that sends until the prefill's scheduler sees the
transfer succeed. The prompt is one chunk, so all of the cache moves in that stage. It prints a table in Markdown.
"""

import argparse
import json
import os
import random
import statistics
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from pathlib import Path

from sglang_fleet import ON_CPU, SglangServer, addressed, ready, serve, wait_until_free

# Llama-3.1-8B's cache, in a model that is quick to run.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
ROWS = {
    "disagg": ("disagg", {}),
    "disagg, over TCP": ("disagg", {"DISAGG_TRANSPORTS": "tcp"}),
    "NIXL": ("nixl", {"NIXL_UCX_SGL_ENABLE": "1", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}),
    "Mooncake, over TCP": (
        "mooncake",
        {"MOONCAKE_PROTOCOL": "tcp", "MC_FORCE_TCP": "1", "MC_TCP_BIND_ADDRESS": "127.0.0.1"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the model and the logs")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--requests", type=int, default=7)
    parser.add_argument("--gpu", metavar="FLAGS", help="run on the GPU, and give each server these flags")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    arguments.out = arguments.out.resolve()
    (arguments.out / "model").mkdir(parents=True, exist_ok=True)
    (arguments.out / "model/config.json").write_text(json.dumps(MODEL))
    print("| Median ms | Shuffled pools | Fresh pools |\n|---|---|---|")
    for row in arguments.rows:
        try:
            cells = [f"{milliseconds:.1f}" for milliseconds in medians(arguments, *ROWS[row])]
        except AssertionError:
            if ROWS[row][0] == "disagg":
                raise
            cells = [f"It did not run. The logs are in {arguments.out}.", ""]
        print("|", " | ".join([row, *cells]), "|", flush=True)


def medians(arguments: argparse.Namespace, backend: str, variables: dict[str, str]) -> Iterator[float]:
    shuffle = arguments.out / "shuffle"
    room = 2 * arguments.tokens + 64
    flags = f"""--disaggregation-transfer-backend {backend} --load-format dummy --skip-tokenizer-init --page-size 1
        --max-total-tokens {room} --context-length {arguments.tokens + 64} --chunked-prefill-size -1 --max-running-requests 4
        --disaggregation-decode-retraction-backup cpu_tensor --num-reserved-decode-tokens 8""".split()
    flags += ON_CPU if arguments.gpu is None else arguments.gpu.split()
    variables = variables | {"SHUFFLE_IF": str(shuffle), "PYTHONPATH": os.pathsep.join(sys.path)}

    def start(mode: str) -> AbstractContextManager[SglangServer]:
        return serve(arguments.out, arguments.out / "model", mode, flags, variables, launcher="sglang_timed")

    with start("prefill") as prefill, start("decode") as decode:
        ready(prefill, decode)
        for set_flag in shuffle.touch, shuffle.unlink:
            set_flag()
            # The first one makes the connections.
            times = [hand_over(prefill, decode, arguments.tokens) for _ in range(1 + arguments.requests)]
            yield statistics.median(times[1:])


def hand_over(prefill: SglangServer, decode: SglangServer, tokens: int) -> float:
    def total() -> float:
        return 1000 * prefill.metric("per_stage_req_latency_seconds_sum", 'stage="prefill_transfer_kv_cache"')

    wait_until_free(prefill, decode)
    before = total()
    prompt = random.choices(range(1000), k=tokens)
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}} | addressed(prefill)
    with closing(decode.send("/generate", body)) as decoding:
        prefill.ask("/generate", body)
        assert decoding.getresponse().status == 200
    return total() - before


if __name__ == "__main__":
    main()
