"""Real servers on one GPU, of small random models with each kind of cache, against one server alone.

DISAGG_TEST_SGLANG_FLAGS gives them more flags, such as for a host without SGLang's compiled kernels.
"""

from needs import require

require("sglang", "DISAGG_REQUIRE_SGLANG")

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from sglang_fleet import addressed, ready, serve, wait_until_free

FLAGS = """--skip-tokenizer-init --max-total-tokens 4096 --context-length 1024 --max-running-requests 4
    --chunked-prefill-size 256 --disaggregation-decode-retraction-backup cpu_tensor --num-reserved-decode-tokens 16"""
DRAFT = """--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 3 --speculative-draft-model-path"""
# The window has 200 tokens, so in the longest prompt it begins a chunk before the last.
PROMPTS = [random.Random(length).choices(range(3, tiny_models.WORDS), k=length) for length in (1, 77, 300, 600)]


def body(prompt):
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def eagle_for(model):
    """A draft that is the model's only layer again. Most of what it proposes is right, unless its cache is wrong."""
    weights = load_file(model / "model.safetensors")
    # A draft does not normalise its input, so the embedding must be normal already.
    embedding = weights["model.embed_tokens.weight"]
    embedding /= embedding.square().mean(1, keepdim=True).sqrt().clamp_min(1e-3)
    save_file(weights, model / "model.safetensors")
    draft = model.with_name("eagle")
    draft.mkdir()
    config = json.loads((model / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle"]}))
    layer = {name.removeprefix("model."): weight for name, weight in weights.items() if ".layers." in name}
    del layer["layers.0.input_layernorm.weight"]
    only_the_token = torch.eye(config["hidden_size"], 2 * config["hidden_size"], dtype=embedding.dtype)
    bias = torch.zeros(config["hidden_size"], dtype=embedding.dtype)
    save_file(layer | {"fc.weight": only_the_token, "fc.bias": bias}, draft / "model.safetensors")
    return draft


@pytest.mark.parametrize("kind", ["dense", "window", "mla", "mamba", "draft"])
def test_two_gpu_servers_with_unlike_pages_give_one_servers_answers(kind, need, tmp_path):
    need("gpu")
    model = tiny_models.write(tmp_path, kind)
    flags = FLAGS.split() + os.environ.get("DISAGG_TEST_SGLANG_FLAGS", "").split()
    if kind == "mamba":
        # SGLang reads this key where transformers writes `n_groups`.
        flags += ["--max-mamba-cache-size", "32", "--json-model-override-args", '{"mamba_n_groups": 2}']
    if kind == "draft":
        flags += [*DRAFT.split(), str(eagle_for(model))]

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
        print(kind, "distance", [f"{abs(one - other):.1g}" for one, other in zip(our_logprobs, logprobs, strict=True)])
        assert our_tokens == tokens
        # The first token is computed before anything moves. If that is one server's to the bit, so must the others be.
        # If not, the prefill has rounded in another way, and a logit may be one step of bf16 away.
        tolerance = 0 if our_logprobs[0] == logprobs[0] else 0.04
        assert our_logprobs == pytest.approx(logprobs, abs=tolerance, rel=0)
        assert ours.get("spec_verify_ct") == theirs.get("spec_verify_ct")
    if kind == "draft":
        steps = [about["spec_verify_ct"] for about in in_turn]
        print(kind, "steps", steps)
        assert max(steps[1:]) <= 5, "without a draft, the 7 tokens after the first take 7"
    # A batch rounds in its own way, which can change a later token. The second is the first to need the moved cache.
    for ours, theirs in zip(at_once, expected, strict=True):
        second_logprobs = [about["output_token_logprobs"][1][0] for about in (ours, theirs)]
        assert second_logprobs[0] == pytest.approx(second_logprobs[1], abs=0.1)
