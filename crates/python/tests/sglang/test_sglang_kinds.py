"""Real servers of small random models with each kind of cache, against one server alone.

DISAGG_TEST_SGLANG_FLAGS gives the servers on a GPU more flags, such as for a host without SGLang's compiled kernels.
"""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import tiny_models
from sglang_fleet import ON_CPU, addressed, ready, serve, wait_until_free

FLAGS = """--skip-tokenizer-init --max-total-tokens 4096 --context-length 1024 --max-running-requests 4
    --chunked-prefill-size 256 --disaggregation-decode-retraction-backup cpu_tensor --num-reserved-decode-tokens 16"""
DRAFT = """--speculative-algorithm STANDALONE --speculative-num-steps 2 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 3 --speculative-draft-model-path"""
# The window has 200 tokens, so in the longest prompt it begins a chunk before the last.
PROMPTS = [random.Random(length).choices(range(3, tiny_models.WORDS), k=length) for length in (1, 77, 300, 600)]
NEEDS_KERNELS = "mamba", "draft"


def body(prompt):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


@pytest.mark.parametrize("kind", ["dense", "window", "mla", "mamba", "draft"])
def test_two_servers_with_unlike_pages_give_one_servers_answers(kind, device, tmp_path):
    if device == "cpu" and kind in NEEDS_KERNELS:
        pytest.skip("SGLang runs it only with compiled kernels")
    model = tiny_models.write(tmp_path, "dense" if kind == "draft" else kind)
    flags = FLAGS.split()
    if device == "cpu":
        flags += [*ON_CPU, "--sleep-on-idle"]
    else:
        flags += ["--max-mamba-cache-size", "32", *os.environ.get("DISAGG_TEST_SGLANG_FLAGS", "").split()]
    if kind == "draft":
        # The model is its own draft, so nearly all that it proposes is right, unless the draft's cache is wrong.
        flags += [*DRAFT.split(), str(model)]

    def divided(prompt):
        asked = body(prompt) | addressed(prefill)
        with closing(prefill.send("/generate", asked)):
            return decode.ask("/generate", asked)["meta_info"]

    with (
        serve(tmp_path, model, None, [*flags, "--page-size", "1"]) as alone,
        serve(tmp_path, model, "prefill", [*flags, "--page-size", "1"]) as prefill,
        serve(tmp_path, model, "decode", [*flags, "--page-size", "16"]) as decode,
    ):
        ready(alone, prefill, decode)
        expected = [alone.ask("/generate", body(prompt))["meta_info"] for prompt in PROMPTS]
        # In turn the sums have one server's order. The second round, at once, finds the prompts in the prefill's cache.
        in_turn = [divided(prompt) for prompt in PROMPTS]
        with ThreadPoolExecutor(len(PROMPTS)) as threads:
            at_once = list(threads.map(divided, PROMPTS))
        assert decode.metric("realtime_tokens_total", 'mode="prefill_compute"') == 0
        wait_until_free(prefill, decode)
    for ours, theirs in zip(in_turn, expected, strict=True):
        (our_logprobs, our_tokens, _), (logprobs, tokens, _) = (
            zip(*about["output_token_logprobs"], strict=True) for about in (ours, theirs)
        )
        print(kind, "distance", max(abs(one - other) for one, other in zip(our_logprobs, logprobs, strict=True)))
        assert our_tokens == tokens
        assert our_logprobs == pytest.approx(logprobs, abs=0.02)
        assert ours.get("spec_verify_ct") == theirs.get("spec_verify_ct")
    assert [about["completion_tokens"] for about in at_once] == [8] * len(PROMPTS)
