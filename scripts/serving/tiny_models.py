"""Writes small models with seeded random weights, and a tokenizer whose words are t0, t1 and so on.

Usage: tiny_models.py FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 4096
SHARED = {
    "vocab_size": WORDS,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 16384,
    # Weights this wide make attention selective, so that one wrong row of the cache shows in the answer.
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {}),
    "draft": ("llama", {"num_hidden_layers": 1}),
    "window": ("gemma3_text", {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "mla": (
        "deepseek_v3",
        {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
        | {"first_k_dense_replace": 4, "q_lora_rank": 256, "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    ),
    "mamba": (
        "nemotron_h",
        {"hybrid_override_pattern": "M*M-", "mamba_num_heads": 16, "mamba_head_dim": 64}
        | {"n_groups": 2, "ssm_state_size": 128},
    ),
}
# Llama-3.1-8B's attention and cache, with a small MLP. It is served with the engine's dummy weights.
LARGE = {"hidden_size": 4096, "intermediate_size": 2048, "num_hidden_layers": 32, "num_attention_heads": 32}


def write(root: Path, name: str) -> Path:
    """`name` is one of `MODELS`, or `8b`. It gives the model's folder."""
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(WORDS)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(root / name)
    if name == "8b":
        keys = SHARED | LARGE | {"num_key_value_heads": 8, "architectures": ["LlamaForCausalLM"]}
        library.AutoConfig.for_model("llama", **keys).save_pretrained(root / name)
    else:
        kind, changes = MODELS[name]
        torch.manual_seed(0)
        config = library.AutoConfig.for_model(kind, **SHARED | changes)
        library.AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
    return root / name


if __name__ == "__main__":
    for model in (*MODELS, "8b"):
        write(Path(sys.argv[1]), model)
