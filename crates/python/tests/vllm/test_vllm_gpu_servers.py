"""Real servers under vLLM's GPU runner with its defaults, against one server alone. check-vllm-gpu.sh runs them.

A server that is given no `kv_transfer_params` is the one alone. Requests go one at a time, so that the pair does the
very same sums, and then every log-probability must be equal. Where the sums differ, the servers run in fp32.
"""

import json
import os
import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import vllm_fleet as fleet
from processes import free_port, wait_for
from vllm_fleet import wait_until_free

if not os.environ.get("DISAGG_TEST_VLLM_MODELS"):
    pytest.skip("DISAGG_TEST_VLLM_MODELS names no models; run scripts/check-vllm-gpu.sh", allow_module_level=True)

MODELS = Path(os.environ["DISAGG_TEST_VLLM_MODELS"])
PATH = "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
# The last is computed in two chunks.
LENGTHS = [2, 17, 193, 961, 3073]
USUAL = "--max-model-len 4096 --max-num-batched-tokens 2048 --max-num-seqs 32 --gpu-memory-utilization 0.02"
FP32 = "--dtype float32 --attention-backend TRITON_ATTN"
FP32_TOLERANCE = 1e-3


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def serve(name, model, flags="", cache=512 << 20, keys=None, **environment):
            flags = f"{USUAL} --kv-cache-memory-bytes {cache} {flags}"
            transfer = fleet.connector("kv_both", **keys or {})
            # Tuning Mamba's kernels in full precision would take minutes.
            environment |= {"TRITON_F32_DEFAULT": "ieee", "VLLM_TRITON_FORCE_FIRST_CONFIG": str(int(FP32 in flags))}
            return stack.enter_context(
                fleet.serve(tmp_path / f"{name}.log", MODELS / model, transfer, flags.split(), environment)
            )

        serve.proxy = lambda prefill, decode: stack.enter_context(
            fleet.proxy(tmp_path, prefill.url, decode.url)
        ).ready()
        yield serve


def new_prompt(length):
    return random.choices(range(4, 4096), k=length)


def complete(server, prompt, **keys):
    return server.ask(PATH, GREEDY | {"prompt": prompt} | keys)


def alone(server, prompt, **keys):
    return complete(server, prompt, **{"cache_salt": secrets.token_hex()} | keys)


def in_turn(prefill, decode, prompt, **keys):
    """As a stock router calls them."""
    offer = complete(prefill, prompt, kv_transfer_params={"do_remote_decode": True}, **keys | {"max_tokens": 1})
    return complete(decode, prompt, kv_transfer_params=offer["kv_transfer_params"], **keys)


def endpoint_of(prefill):
    asked = {"do_remote_decode": True}
    return complete(prefill, [5], max_tokens=1, kv_transfer_params=asked)["kv_transfer_params"]["disagg"][
        "ctx_info_endpoint"
    ]


def transfer_at_once(prefill):
    named = {"disagg_request_id": secrets.randbits(53), "ctx_info_endpoint": endpoint_of(prefill)}
    return {"disagg": named, "at_once": True, "first_token": True}


def at_once(prefill, decode, prompt, **keys):
    transfer = transfer_at_once(prefill)
    body = (
        GREEDY | keys | {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": transfer | {"do_remote_decode": True}}
    )
    with closing(prefill.send(PATH, body)) as connection:
        answer = complete(decode, prompt, kv_transfer_params=transfer | {"do_remote_prefill": True}, **keys)
        assert json.load(connection.getresponse())["kv_transfer_params"]["at_once"]
    return answer


def distance(ours, theirs):
    """The largest difference between two answers' log-probabilities, which is infinite if their tokens differ."""
    ours, theirs = ours["choices"][0], theirs["choices"][0]
    if ours["token_ids"] != theirs["token_ids"]:
        return float("inf")
    pairs = zip(ours["logprobs"]["token_logprobs"], theirs["logprobs"]["token_logprobs"], strict=True)
    return max(abs(first - second) for first, second in pairs)


def alone_after_a_hit(server, prompt):
    """The sums of a decoder that computes the prompt's last token, if the others fill whole blocks."""
    salt = secrets.token_hex()
    complete(server, prompt[:-1], max_tokens=1, cache_salt=salt)
    return complete(server, prompt, cache_salt=salt)


def check_pair(prefill, decode, tolerance=0.0, calls=(in_turn, at_once), reference=alone, lengths=LENGTHS):
    distances, computed = {}, {}
    prefill.ready()
    decode.ready()
    for call in calls:
        for length in lengths:
            prompt = new_prompt(length)
            expected = reference(prefill, prompt)
            with decode.counting() as counts:
                answer = call(prefill, decode, prompt, cache_salt=secrets.token_hex())
            distances[call.__name__, length] = distance(expected, answer)
            computed[call.__name__, length] = counts["computed"]
        # The control has one other token, far enough from the end to reach the answer only through the cache.
        prompt[-20] = 3
        control = distance(expected, call(prefill, decode, prompt))
        print(f"{prefill.log.stem} to {decode.log.stem}, {call.__name__}: {max(distances.values())}, control {control}")
        assert control > tolerance
    assert all(found <= tolerance for found in distances.values()), distances
    assert all(count <= (name == "in_turn") for (name, _), count in computed.items()), computed
    wait_until_free(prefill, decode)


def check_churn(prefill, decode, proxy):
    """More work than the decoder has blocks for, with shared prefixes, while other clients hang up."""
    prefixes = [new_prompt(random.randint(1, 400)) for _ in range(10)]
    prompts = [random.choice(prefixes) + new_prompt(random.randint(1, 600)) for _ in range(96)]

    def ask(prompt):
        if random.random() < 0.3:
            with closing(proxy.send(PATH, GREEDY | {"prompt": new_prompt(700), "max_tokens": 200})):
                time.sleep(random.random() * 0.2)
        return complete(proxy, prompt, max_tokens=96)

    with ThreadPoolExecutor(48) as threads:
        expected = list(threads.map(lambda prompt: alone(prefill, prompt, max_tokens=96), prompts))
        distances = list(map(distance, expected, threads.map(ask, prompts)))
    preemptions = decode.metric("num_preemptions_total")
    print(f"{decode.log.stem} under churn: {max(distances)}, with {preemptions} preemptions")
    assert max(distances) <= FP32_TOLERANCE and preemptions > 0
    assert decode.metric("disagg_failed_loads_total") == 0
    wait_until_free(prefill, decode)


def test_dense_with_unequal_blocks_and_orders(serve):
    small = serve("block16", "dense", "--block-size 16", VLLM_KV_CACHE_LAYOUT="LBNHC")
    odd = serve("block48", "dense", "--block-size 48", VLLM_KV_CACHE_LAYOUT="BLHNC")
    check_pair(small, odd)
    check_pair(odd, small)
    # Seeded samples are the same wherever their first token is drawn.
    body = {"prompt": [new_prompt(100), new_prompt(300)], "n": 2, "temperature": 1, "seed": 3, "max_tokens": 1}
    expected = [choice["text"] for choice in small.ask(PATH, body | {"cache_salt": "alone"})["choices"]]
    with odd.counting() as counts:
        assert [choice["text"] for choice in serve.proxy(small, odd).ask(PATH, body)["choices"]] == expected
    assert counts["computed"] == 0
    wait_until_free(small, odd)


def test_fp8_and_a_killed_prefill(serve):
    prefill, decode = (serve(name, "dense", "--kv-cache-dtype fp8") for name in ("fp8-prefill", "fp8-decode"))
    check_pair(prefill, decode)
    prompt = new_prompt(1000)
    offer = complete(prefill, prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
    early = {"prompt": new_prompt(1000), "kv_transfer_params": transfer_at_once(prefill) | {"do_remote_prefill": True}}
    with closing(decode.send(PATH, early)) as waiting:
        wait_for(lambda: decode.metric("disagg_held_blocks"), "the load to have blocks", 20)
        prefill.kill()
        assert waiting.getresponse().status == 500
    assert decode.call(PATH, GREEDY | {"prompt": prompt, "kv_transfer_params": offer})[0] == 500
    wait_until_free(decode)
    assert decode.metric("disagg_failed_loads_total") == 2
    alone(decode, prompt)


def test_mla_and_a_killed_decoder(serve):
    prefill, decode = (serve(name, "mla", keys={"lease_ms": 5000}) for name in ("mla-prefill", "mla-decode"))
    check_pair(prefill, decode)
    prompt, transfer = new_prompt(1000), transfer_at_once(prefill)
    body = GREEDY | {"prompt": prompt, "kv_transfer_params": transfer | {"do_remote_prefill": True}}
    with closing(decode.send(PATH, body)):
        wait_for(lambda: decode.metric("disagg_held_blocks"), "the load to have blocks", 20)
        decode.kill()
        complete(prefill, prompt, max_tokens=1, kv_transfer_params=transfer | {"do_remote_decode": True})
    wait_until_free(prefill)
    alone(prefill, prompt)


def test_windows_and_sleep(serve):
    prefill, decode = (serve(name, "window", "--enable-sleep-mode") for name in ("window-prefill", "window-decode"))
    check_pair(prefill, decode, calls=[at_once])
    for sleeper in prefill, decode:
        assert sleeper.call("/sleep?level=1", b"")[0] == sleeper.call("/wake_up", b"")[0] == 200
        check_pair(prefill, decode, calls=[in_turn], reference=alone_after_a_hit, lengths=[193, 961])


def test_a_mamba_hybrid(serve):
    check_pair(serve("mamba-prefill", "mamba"), serve("mamba-decode", "mamba"), calls=[at_once])


def test_a_mamba_hybrid_in_fp32_under_preemption_and_aborts(serve):
    prefill, decode = serve("mamba32-prefill", "mamba", FP32), serve("mamba32-decode", "mamba", FP32, cache=48 << 20)
    check_pair(prefill, decode, FP32_TOLERANCE)
    check_churn(prefill, decode, serve.proxy(prefill, decode))


def speculation(**keys):
    return "--speculative-config " + json.dumps(keys, separators=(",", ":"))


def test_ngram_speculation(serve):
    flags = f"{FP32} {speculation(method='ngram', num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=3)}"
    prefill, decode = serve("ngram-prefill", "dense", flags), serve("ngram-decode", "dense", flags)
    check_pair(prefill, decode, FP32_TOLERANCE)
    assert decode.metric("spec_decode_num_draft_tokens_total") > 0


def test_eagle_speculation(serve):
    draft = {"model": str(MODELS / "draft"), "draft_load_config": {"load_format": "dummy"}}
    flags = speculation(method="eagle", num_speculative_tokens=2, **draft)
    prefill, decode = serve("eagle-prefill", "dense", flags), serve("eagle-decode", "dense", flags)
    check_pair(prefill, decode)
    before = decode.metric("disagg_bytes_total", "receive")
    in_turn(prefill, decode, new_prompt(100))
    # The draft's one layer moves with the model's four.
    assert decode.metric("disagg_bytes_total", "receive") - before == 100 * 5 * 4 * 2 * 128 * 2
    assert decode.metric("spec_decode_num_draft_tokens_total") > 0


def test_tp2_and_pp2_to_tp1_under_preemption_and_aborts(serve):
    def two_ranks(name, flag):
        """As two nodes, since NCCL refuses two ranks on one GPU of one host."""
        flags = f"{FP32} {flag} 2 --disable-custom-all-reduce --nnodes 2 --master-addr 127.0.0.1"
        flags += f" --master-port {free_port()}"
        environment = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "NCCL_IB_DISABLE": "1"}
        serve(f"{name}-rank1", "dense", f"{flags} --node-rank 1 --headless", NCCL_HOSTID=f"{name}1", **environment)
        return serve(name, "dense", f"{flags} --node-rank 0", NCCL_HOSTID=f"{name}0", **environment)

    one = serve("tp1", "dense", f"{FP32} --block-size 32", cache=96 << 20)
    tensor, pipeline = two_ranks("tp2", "-tp"), two_ranks("pp2", "-pp")
    for prefill in tensor, pipeline:
        check_pair(prefill, one, FP32_TOLERANCE, reference=lambda _, prompt: alone(one, prompt))
    check_pair(one, tensor, FP32_TOLERANCE, lengths=[961])
    check_pair(one, pipeline, FP32_TOLERANCE, lengths=[961])
    check_churn(pipeline, one, serve.proxy(pipeline, one))
