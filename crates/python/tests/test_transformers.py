import json
from pathlib import Path

import pytest
from pair import torchrun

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
        ran = torchrun(script, *arguments, **variables)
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


def test_a_seeded_model_needs_only_its_config(divided, tmp_path):
    small = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | small))
    assert divided("--model", tmp_path, "--seed", "1", "--device", "cpu")


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_a_seeded_llama_gives_the_same_tokens_on_the_gpu(need, divided, tmp_path, allocator):
    need("gpu")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    assert divided("--model", tmp_path, "--seed", "1", "--device", "cuda", PYTORCH_CUDA_ALLOC_CONF=allocator)
