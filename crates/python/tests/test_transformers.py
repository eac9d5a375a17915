import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pair import free_address

EXAMPLE = Path(__file__).parents[3] / "examples/transformers/divided.py"
LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
}


@pytest.fixture
def divided(need):
    need("transformers")

    def run(*arguments, script=EXAMPLE, **variables):
        host, port = free_address().split(":")
        launcher = ["torch.distributed.run", "--nproc-per-node=2", f"--master-addr={host}", f"--master-port={port}"]
        line = [sys.executable, "-m", *launcher, script, *arguments]
        ran = subprocess.run(
            line, check=False, stdout=subprocess.PIPE, text=True, env=os.environ | variables, timeout=600
        )
        reports = [json.loads(line) for line in ran.stdout.splitlines()]
        assert [report["workflow"] for report in reports] == ["context-first", "generation-first", "sync"] * 3
        # The first token comes with the cache, and no token of the prompt is computed again.
        assert all(report["computed_here"] == len(report["tokens"]) - 1 for report in reports)
        same = all(report["same_as_undivided"] for report in reports)
        assert same == (ran.returncode == 0)
        return same

    return run


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_gives_the_same_tokens_divided_as_undivided(divided, model):
    assert divided("--model", model, "--device", "cpu")


def test_the_comparison_notices_blocks_in_the_wrong_order(divided, tmp_path):
    script, right = tmp_path / "wrong.py", "engine.cache.read(pages)"
    wrong = "engine.cache.read(disagg.Pages(pages.tokens, [pages.blocks[0][::-1]]))"
    script.write_text(EXAMPLE.read_text().replace(right, wrong).replace("torch.empty", "torch.ones"))
    assert not divided("--model", "openai-community/gpt2", "--device", "cpu", script=script)


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_so_does_a_seeded_llama_on_the_gpu(need, divided, tmp_path, allocator):
    need("gpu")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    assert divided("--model", tmp_path, "--seed", "1", "--device", "cuda", PYTORCH_CUDA_ALLOC_CONF=allocator)
