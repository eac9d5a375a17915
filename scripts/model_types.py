#!/usr/bin/env python3
"""Checks the config reader against transformers' own cache, after a forward pass on the meta device.

Each decoder-only type is tried as transformers saves it, with the keys left out that real files omit, and with other
values in them. The reader may refuse a file, but must not disagree. Name some types to try only those.
"""

# A model class that cannot run a file may raise anything.
# ruff: noqa: BLE001

import copy
import json
import logging
import subprocess
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

File = dict[str, Any]

LAYERS = 14
TOKENS = 5
LEAST_ACCEPTED = 0.9
# The defaults of these classes make no model that runs, or leave a kind of layer out.
NEEDED: dict[str, File] = {
    "bamba": {"attn_layer_indices": [2, 9]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "max_window_layers": 9},
    "gemma3n_text": {"num_kv_shared_layers": 4},
    "glm4_moe": {"head_dim": 128, "num_attention_heads": 32},
    "gpt_neox": {"is_decoder": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * (LAYERS // 2)},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [2, 9]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "minimax_m3_vl_text": {"sparse_attention_config": {"sparse_attention_freq": [0, 1] * (LAYERS // 2)}},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
# Their keys are also their values, which transformers stores twice.
KEYS_ARE_VALUES = {"deepseek_v4"}
# The layer patterns, which files from before these lists lack.
LISTS = ["layer_types", "indexer_types"]
OMITTED = ["num_key_value_heads", "head_dim", "sliding_window"]
# Each is tried on every type, so that a key that a class ignores is ignored here too.
STRAY: list[File] = [{"num_key_value_heads": 2}, {"head_dim": 64}, {"head_dim": 256}]
# These are tried only where the class has their first key, since its cache obeys a window that its attention ignores.
OWN: list[File] = [
    {"sliding_window": 9},
    {"sliding_window": 9, "sliding_window_pattern": 3},
    {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 5},
    {"global_attn_every_n_layers": 5},
    {"global_attention_every_n_layers": 5},
    {"attention_chunk_size": 9},
    {"multi_query": False},
    {"layer_group_size": 3},
    {"attn_layer_period": 5, "attn_layer_offset": 1},
    {"kv_lora_rank": 96},
    {"index_head_dim": 256},
    {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 16}},
    {"compress_rates": None, "compress_ratios": [0, 4, 128] * LAYERS},
    {"indexer_types": None, "index_topk_freq": 3},
    {"v_head_dim": 64},
    {"mamba_d_state": 24, "mamba_d_conv": 3},
    {"state_size": 24, "conv_kernel": 3},
]


class Layer(NamedTuple):
    """What a layer caches. All but `heads` and `window` count values. transformers treats a chunk as a window."""

    heads: int = 0
    per_token: int = 0
    window: int = 0
    per_request: int = 0
    per_entry: int = 0


def files(model_type: str) -> Iterator[File]:
    """The first is as transformers saves it."""
    needed = NEEDED.get(model_type, {})
    saved = json.loads(json.dumps(AutoConfig.for_model(model_type, num_hidden_layers=LAYERS, **needed).to_dict()))
    yield saved
    older = {key: value for key, value in saved.items() if key not in LISTS or key in needed}
    yield older
    for omitted in OMITTED:
        yield {key: value for key, value in older.items() if key != omitted}
    for changes in STRAY + [changes for changes in OWN if next(iter(changes)) in saved]:
        yield older | changes


def cached_by_transformers(file: File) -> list[Layer] | None:
    """None if it cannot run this file on the meta device, or does not keep its cache in layers."""
    try:
        config = AutoConfig.for_model(**copy.deepcopy(file))
        with torch.device("meta"), torch.no_grad():
            model = build(config)
            output = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True)
        cache = output.past_key_values if "past_key_values" in output else output.cache_params
        layers = [measure(layer, config.model_type in KEYS_ARE_VALUES) for layer in cache.layers]
    except Exception:
        return None
    # Another class keeps more than its layers show.
    return trimmed(layers) if type(cache) is DynamicCache else None


def build(config: Any) -> Any:
    from_config: Any = AutoModelForCausalLM.from_config
    options = {"attn_implementation": "eager", "dtype": torch.bfloat16}
    try:
        # The usual way to run experts needs the values of tensors.
        return from_config(config, experts_implementation="batched_mm", **options).eval()
    except ValueError:
        return from_config(config, **options).eval()


def measure(cache: Any, keys_are_values: bool) -> Layer:
    per_token = per_request = per_entry = 0
    for name, value in vars(cache).items():
        for tensor in value.values() if isinstance(value, dict) else [value]:
            if not isinstance(tensor, torch.Tensor) or tensor.dim() < 2:
                continue
            if name == "conv_states":
                # Its oldest column is never read again.
                per_request += tensor[..., 1:].numel()
            elif name in ("recurrent_states", "compression_tails"):
                per_request += tensor.numel()
            elif name == "compressed_states" and cache.compression_tails:
                per_entry += tensor.shape[-1]
            elif not (name == "values" and keys_are_values):
                per_token += tensor.numel() // TOKENS
    if per_token == 0:
        return Layer(per_request=per_request)
    return Layer(cache.keys.shape[1], per_token, getattr(cache, "sliding_window", None) or 0, per_request, per_entry)


def cached_by_reader(model: dict[str, Any]) -> list[Layer]:
    layers = [Layer()] * model["layers"]
    for buffer in model["buffers"]:
        layer = layers[buffer["layer"]]
        values = buffer["heads"] * buffer["values"]
        if buffer["life"] == "per_request":
            layer = layer._replace(per_request=layer.per_request + values)
        elif "compressed" in buffer["life"]:
            layer = layer._replace(per_entry=layer.per_entry + values)
        else:
            window = 0 if buffer["life"] == "full" else next(iter(buffer["life"].values()))["tokens"]
            layer = layer._replace(
                heads=layer.heads or buffer["heads"], per_token=layer.per_token + values, window=window
            )
        layers[buffer["layer"]] = layer
    return trimmed(layers)


def trimmed(layers: list[Layer]) -> list[Layer]:
    """transformers does not list the last layers if they share the cache of earlier ones."""
    return trimmed(layers[:-1]) if layers and layers[-1] == Layer() else layers


def is_decoder_only(model_type: str) -> bool:
    try:
        config = AutoConfig.for_model(model_type, **NEEDED.get(model_type, {}))
    except Exception:
        return model_type in NEEDED
    is_nested = "text_config" in CONFIG_MAPPING[model_type].sub_configs
    return not config.is_encoder_decoder and getattr(config, "is_decoder", True) and not is_nested


def cases(model_type: str) -> list[tuple[File, list[Layer]]]:
    """Empty if transformers cannot run the type as it saves it."""
    try:
        saved, *others = files(model_type)
    except Exception:
        return []
    if not (first := cached_by_transformers(saved)):
        return []
    distinct = [file for index, file in enumerate(others) if file not in [saved, *others[:index]]]
    return [(saved, first)] + [(file, layers) for file in distinct if (layers := cached_by_transformers(file))]


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    command = ["cargo", "run", "--quiet", "--locked", "-p", "disagg-core", "--example", "read_configs"]
    reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert reader.stdin and reader.stdout
    accepted, refused, agreed, disagreed = [], [], 0, 0
    for model_type in sys.argv[1:] or filter(is_decoder_only, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        tried = cases(model_type)
        for file, theirs in tried:
            print(json.dumps(file), file=reader.stdin, flush=True)
            answer = json.loads(reader.stdout.readline())
            saved = tried[0][0]
            if file is saved and "Ok" in answer:
                accepted.append(model_type)
            elif file is saved:
                refused.append(model_type)
            if "Err" in answer:
                continue
            ours = cached_by_reader(answer["Ok"])
            agreed += ours == theirs
            disagreed += ours != theirs
            if ours != theirs:
                changes = {key: file.get(key) for key in file | saved if file.get(key) != saved.get(key)}
                pairs = zip([*ours, None], [*theirs, None], strict=False)
                index, (our, their) = next((index, pair) for index, pair in enumerate(pairs) if pair[0] != pair[1])
                print(f"{model_type} with {changes}: layer {index} is {our}, but {their} in transformers", flush=True)
    runnable = len(accepted) + len(refused)
    print(f"transformers {transformers.__version__} runs {runnable} types, of which {len(accepted)} are accepted")
    print(f"refused: {', '.join(refused)}\n{agreed} files agree, and {disagreed} do not")
    sys.exit(disagreed > 0 or len(accepted) < LEAST_ACCEPTED * runnable)


if __name__ == "__main__":
    main()
