"""Dynamo's disaggregated vLLM recipes: their options, and the caches that vLLM 0.35.0 makes for them.

The recipes are the 19 disaggregated vLLM rows of `recipes/README.md` in https://github.com/ai-dynamo/dynamo at commit
01be4d70c0ee6da09a9e78c7a3a05b2ef2f01e17. The options come from one manifest of each row, at the commit that `source`
names. The sizes come from the models' configurations, and `caveat` says what is assumed. Rows have their real widths,
but a model keeps only enough layers to show each kind.
"""

from needs import require

require("vllm", "DISAGG_REQUIRE_VLLM")

import math
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Recurrence
from vllm.v1.core.single_type_kv_cache_manager import (
    CircularBufferManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec, SparseCacheRole, get_kv_quant_mode


@dataclass(frozen=True)
class Side:
    """One engine's options. `None` and "auto" leave the choice to vLLM."""

    transfer: dict | None
    """All of `--kv-transfer-config`."""
    tp: int = 1
    pp: int = 1
    dp: int = 1
    dcp: int = 1
    pcp: int = 1
    expert_parallel: bool = False
    block_size: int | None = None
    kv_cache_dtype: str = "auto"
    indexer_kv_dtype: str = "auto"
    speculation: str | None = None
    speculative_tokens: int = 0
    prefix_caching: bool = True
    async_scheduling: bool | None = None
    hybrid_manager: bool | None = None
    mamba_cache_mode: str | None = None
    mamba_ssm_cache_dtype: str = "auto"
    cumem_allocator: bool = False
    env: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    name: str
    architecture: str
    source: str
    """The manifest's folder under `recipes/`, and its commit."""
    prefill: Side
    decode: Side
    kv_heads: int
    """`num_key_value_heads` of the model's configuration. A latent cache has one head whatever this says."""
    layout: str
    """What vLLM resolves on that GPU if the connector asks for none."""
    flashinfer: bool = False
    """Whether plain attention runs on FlashInfer for Blackwell, not on FlashAttention."""
    value_heads: int | None = None
    """Heads of the recurrent state."""
    groups: int | None = None
    """Mamba2's `n_groups`, or the key heads of a gated delta net."""
    caveat: str = ""


def nixl(role="kv_both", device=None, **extra):
    config = {"kv_connector": "NixlConnector", "kv_role": role}
    config |= {"kv_buffer_device": device} if device else {}
    return config | ({"kv_connector_extra_config": extra} if extra else {})


def offloaded(first, **extra):
    second = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    both = {"connectors": [first, second]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": both}


def _sides(first, second=None, *, prefill=None, decode=None, **both):
    """The transfer configurations of prefill and decode, the options of one alone, and those that they share."""
    return Side(first, **both | (prefill or {})), Side(second or first, **both | (decode or {}))


def _draft(method, tokens):
    return {"speculation": method, "speculative_tokens": tokens}


_ROLES = _PRODUCER, _CONSUMER = "kv_producer", "kv_consumer"
_IN_TURN = {"async_scheduling": False}
_DS = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
_HYBRID = {"block_size": 64, "kv_cache_dtype": "fp8", "hybrid_manager": True}
_QWEN35 = _sides(nixl(num_threads=8), mamba_ssm_cache_dtype="float16", env=_DS, decode=_IN_TURN, **_HYBRID)
# The manifests ask for this indexer by an older name, `use_fp4_indexer_cache`.
_V4 = {"block_size": 256, "kv_cache_dtype": "fp8", "indexer_kv_dtype": "mxfp4", "prefill": _IN_TURN}
_V4_TRANSFERS = nixl(device="cuda"), nixl(device="cuda", num_threads=8)
_MISTRAL_OFFLOAD = {
    "cpu_bytes_to_use": 618475290624,
    "blocks_per_chunk": 4,
    "offload_prompt_only": True,
    "self_describing_kv_events": True,
}

# fmt: off
RECIPES = [
    Recipe("Qwen3-32B", "qwen3", "qwen3-32b/vllm/disagg-kv-router@18397ec7",
           *_sides(nixl(), tp=2, block_size=64, async_scheduling=True, decode={"prefix_caching": False}),
           kv_heads=8, layout="LBNHC"),
    Recipe("Qwen3-32B-FP8", "qwen3", "qwen3-32b-fp8/vllm/disagg@04521f47",
           *_sides(nixl(), tp=2, block_size=128, prefix_caching=False, decode={"tp": 4}),
           kv_heads=8, layout="LBNHC"),
    Recipe("DeepSeek-R1", "deepseek_v3", "deepseek-r1/vllm/disagg@0044eb90",
           *_sides(None, dp=16, expert_parallel=True, async_scheduling=True),
           kv_heads=128, layout="LBNHC", caveat="At that commit the manifest leaves the connector to Dynamo."),
    Recipe("gpt-oss-120b", "gpt_oss", "gpt-oss-120b/vllm/disagg-b200-agentic@04521f47",
           *_sides(nixl(), async_scheduling=True, **_HYBRID, **_draft("eagle3", 3)),
           kv_heads=8, layout="LBHNC", flashinfer=True,
           caveat="The draft is assumed to have full attention and the model's heads."),
    Recipe("K-EXAONE-2.0", "exaone_moe", "k-exaone-2.0/vllm/disagg-b200-chat@08adc3d8",
           *_sides(*(nixl(role, "cuda", num_threads=8) for role in _ROLES),
                   tp=4, block_size=64, **_draft("exaone_moe_mtp", 2)),
           kv_heads=8, layout="LBHNC", flashinfer=True,
           caveat="8 heads of 128 are assumed. The transfer configuration is in KV_TRANSFER_CONFIG, not in a flag."),
    Recipe("Beam", "beam", "beam-1.0-501b/vllm/disagg-b200-nvfp4@978ed0fb",
           *_sides(*(offloaded(nixl(role), cpu_bytes_to_use=160_000_000_000) for role in _ROLES),
                   tp=4, block_size=64, kv_cache_dtype="fp8_e4m3", **_draft("dflash", 7)),
           kv_heads=8, layout="LBHNC", flashinfer=True, caveat="The draft's heads and window are assumed."),
    Recipe("DeepSeek-V4-Flash", "deepseek_v4", "deepseek-v4/deepseek-v4-flash/vllm/disagg-b200-agentic@04521f47",
           *_sides(*_V4_TRANSFERS, tp=4, **_V4),
           kv_heads=1, layout="BLHNC"),
    Recipe("DeepSeek-V4.1-Flash", "deepseek_v41", "deepseek-v4.1-flash/vllm/disagg-b200-agentic@06c8fbf1",
           *_sides(nixl(device="cuda", backends=["UCX"], num_threads=4),
                   tp=4, expert_parallel=True, indexer_kv_dtype="mxfp4", **_draft("dspark", 3)),
           kv_heads=1, layout="BLHNC"),
    Recipe("DeepSeek-V4-Pro", "deepseek_v4", "deepseek-v4/deepseek-v4-pro/vllm/disagg-b200-agentic@04521f47",
           *_sides(*_V4_TRANSFERS, tp=8, expert_parallel=True, decode=_draft("mtp", 2), **_V4),
           kv_heads=1, layout="BLHNC"),
    Recipe("DeepSeek-V4-Pro-0813", "deepseek_v4", "deepseek-v4/deepseek-v4-pro-0813/vllm/disagg-gb200-agentic@29b99dd4",
           *_sides(nixl(_PRODUCER, "cuda"), nixl(_CONSUMER, "cuda", num_threads=8),
                   tp=8, expert_parallel=True, **_V4, **_draft("dspark", 5)),
           kv_heads=1, layout="BLHNC"),
    Recipe("Qwen3.5-122B-NVFP4", "qwen3_5", "qwen3.5-122b/nvfp4/vllm/disagg-b200-agentic@04451769",
           *_QWEN35, kv_heads=2, layout="LBHNC", flashinfer=True, value_heads=64, groups=16),
    Recipe("Qwen3.5-122B-FP8", "qwen3_5", "qwen3.5-122b/fp8/vllm/disagg-h200-agentic@5521cbad",
           *_QWEN35, kv_heads=2, layout="LBNHC", value_heads=64, groups=16),
    Recipe("Qwen3.8-2.4T", "qwen3_5_text", "qwen3.8-2.4t-a95b-fp8/vllm/agg-gb300-agentic@08b9d685",
           *_sides(None, tp=16, kv_cache_dtype="fp8", async_scheduling=False, **_draft("mtp", 3)),
           kv_heads=4, layout="LBHNC", flashinfer=True, value_heads=128, groups=16,
           caveat="The disaggregated manifests are for SGLang, so both sides take vLLM's aggregated options."),
    Recipe("Qwen3.8-Flash-Next", "qwen4_exp", "qwen3.8-flash-next/vllm/disagg-b200-agentic@0f507259",
           *_sides(*(nixl(role, "cuda") for role in _ROLES),
                   tp=4, expert_parallel=True, hybrid_manager=True, env=_DS, **_draft("mtp", 3)),
           kv_heads=2, layout="BLNHC", value_heads=48, groups=16),
    Recipe("Kimi-K3", "kimi_k3", "kimi-k3/vllm/disagg-gb300-agentic@04451769",
           *_sides(nixl(), tp=8, kv_cache_dtype="fp8", async_scheduling=True, cumem_allocator=True,
                   env=_DS | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
           kv_heads=96, layout="LBNHC", value_heads=96),
    Recipe("Nemotron-3-Ultra", "nemotron_h", "nemotron-3-ultra/vllm/disagg-b200-agentic-256K@5168f6d3",
           *_sides(*map(nixl, _ROLES), tp=4, async_scheduling=True, mamba_cache_mode="align",
                   mamba_ssm_cache_dtype="bfloat16", env=_DS, **_HYBRID),
           kv_heads=2, layout="LBHNC", flashinfer=True, value_heads=256, groups=8),
    Recipe("MiniMax-M3", "minimax_m3", "minimax-m3/vllm/disagg-gb200-agentic@17fbef20",
           *_sides(nixl(), tp=4, block_size=128, kv_cache_dtype="fp8", indexer_kv_dtype="fp8", cumem_allocator=True,
                   **_draft("eagle3", 3)),
           kv_heads=4, layout="LBHNC", flashinfer=True),
    Recipe("Mistral-Large-4", "mistral_large_4", "mistral-large-4/vllm/disagg-gb300-agentic@cdc190c7",
           *_sides(*(offloaded(nixl(role, "cuda", backends=["UCX"], kv_lease_duration=120), **_MISTRAL_OFFLOAD)
                     for role in _ROLES),
                   tp=4, block_size=64, hybrid_manager=False, **_draft("dspark", 3),
                   prefill=_IN_TURN | {"cumem_allocator": True}, decode={"expert_parallel": True}),
           kv_heads=64, layout="LBNHC", caveat="The draft's backend is assumed to ask for no alignment."),
    Recipe("A.X-K2", "deepseek_v32", "ax-k2/vllm/disagg-b200-chat@571bce03",
           *_sides(*(nixl(role, "cuda", backends=["UCX"], num_threads=8) for role in _ROLES),
                   tp=4, block_size=64, kv_cache_dtype="fp8", **_draft("eagle3", 3),
                   prefill=_IN_TURN, decode={"async_scheduling": True}),
           kv_heads=64, layout="LBNHC",
           caveat="vLLM 0.35 and 0.36 lack this model. DeepSeek V3.2's cache stands in, and 64 heads are assumed."),
]
# fmt: on

_SHAPES = mamba_utils.MambaStateShapeCalculator
_full, _window = FullAttentionManager.layer_config, SlidingWindowManager.layer_config
_ring = CircularBufferManager.layer_config


def _element(cache_dtype):
    dtype = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
    return {"dtype": dtype, "kv_quant_mode": get_kv_quant_mode(cache_dtype)}


def _heads(recipe, side, head_size, cache_dtype=None, **changes):
    """Keys and values, with the heads split over the ranks."""
    keys = {"block_size": side.block_size or 16, "num_kv_heads": max(1, recipe.kv_heads // side.tp)}
    keys |= {"block_stride_alignment": MultipleOf(1024) if recipe.flashinfer else None}
    return AttentionSpec(head_size=head_size, **keys | _element(cache_dtype or side.kv_cache_dtype) | changes)


def _row(block_size, width, dtype, **changes):
    """One row for each token or group of tokens, the same on every rank."""
    keys = {"num_kv_heads": 1, "max_tp_shards": 1} | changes
    return MLAAttentionSpec(block_size=block_size, head_size=width, dtype=dtype, **keys)


def _latent(block_size, cache_dtype, width=576, **changes):
    return _row(block_size, width, cache_dtype_str=cache_dtype, **_element(cache_dtype), **changes)


def _drafts(side, layers):
    return {name: replace(layer, is_draft=True) for name, layer in layers.items() if side.speculation}


def _state(side, kind, shapes, default_dtype="float32"):
    dtype = default_dtype if side.mamba_ssm_cache_dtype == "auto" else side.mamba_ssm_cache_dtype
    dtypes = (torch.bfloat16, getattr(torch, dtype))[: len(shapes)]
    return MambaSpec(block_size=-1, shapes=shapes, dtypes=dtypes, mamba_type=kind, block_stride_alignment=1)


def _hybrid(side, attention, states, step, checkpoint=None):
    """Grows the attention block, by `step` tokens, until its page holds any state, and pads the states to that page."""
    token = attention.page_size_bytes // attention.block_size
    step = max(step, side.block_size or 16)
    block_size = round_up(max(state.page_size_bytes for state in states), step * token) // token
    params = {"num_speculative_blocks": side.speculative_tokens}
    if side.prefix_caching:
        params |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": checkpoint or block_size}
    # Without prefix caching a state's block is as long as the longest request.
    sizes = {"block_size": block_size if side.prefix_caching else 262144, "page_size_padded": block_size * token}
    return _full(replace(attention, block_size=block_size)), *(
        MambaManager.layer_config(replace(state, **sizes), enable_prefix_caching=side.prefix_caching, **params)
        for state in states
    )


def _delta_net(recipe, side):
    sizes = side.tp, recipe.groups, recipe.value_heads, 128, 128, 4, side.speculative_tokens
    return _state(side, Recurrence.GDN_ATTN, _SHAPES.gated_delta_net_state_shape(*sizes))


def _qwen3(recipe, side):
    return {f"model.layers.{at}.self_attn.attn": _full(_heads(recipe, side, 128)) for at in range(2)}


def _deepseek_v3(recipe, side):
    layer = _full(_latent(side.block_size or 16, side.kv_cache_dtype))
    return {f"model.layers.{at}.self_attn.attn": layer for at in range(2)}


def _gpt_oss(recipe, side):
    spec = _heads(recipe, side, 64)
    kinds = [_window(spec, sliding_window=128), _full(spec)] * 2
    layers = {f"model.layers.{at}.attn.attn": layer for at, layer in enumerate(kinds)}
    return layers | _drafts(side, {"model.layers.36.self_attn.attn": _full(spec)})


def _exaone_moe(recipe, side):
    spec = _heads(recipe, side, 128, "fp8")  # The checkpoint asks for FP8.
    kinds = _full(spec), _window(spec, sliding_window=4096), _window(spec, sliding_window=128), _full(spec)
    layers = {f"model.layers.{at}.self_attn.attn": layer for at, layer in enumerate(kinds)}
    return layers | _drafts(side, {"mtp.layers.0.self_attn.attn": kinds[2]})


def _beam(recipe, side):
    spec = _heads(recipe, side, 128)
    local = _window(spec, sliding_window=512)
    kinds = {3: local, 4: local, 5: _full(spec), 11: _full(spec)}
    layers = {f"model.layers.{at}.self_attn.attn": layer for at, layer in kinds.items()}
    draft = DFlashSlidingWindowManager.layer_config(
        replace(spec, block_stride_alignment=None),
        sliding_window=4096,
        num_speculative_tokens=side.speculative_tokens,
        max_in_flight_steps=side.pp + (side.async_scheduling is not False),
        num_lookahead_tokens=side.speculative_tokens + 1,
    )
    return layers | _drafts(side, {f"model.layers.{at}.self_attn.attn": draft for at in (52, 53)})


def _deepseek_v4(recipe, side):
    def state(block_size, width, window):
        return _window(_row(block_size, width, torch.float32, alignment=576), sliding_window=window)

    def packed(block_size, **keys):
        keys |= {"state_content_bytes": 584, "alignment": 576, "model_version": "deepseek_v4"}
        return _latent(block_size, "fp8_ds_mla", 512, **keys)

    recent = _window(packed(64), sliding_window=128)
    whole = {"block_stride_alignment": MultipleOf(256)}
    width = 68 if side.indexer_kv_dtype == "mxfp4" else 132
    index = _row(side.block_size, width, torch.uint8, tokens_per_state=4, alignment=576, **whole)
    layers = {
        "model.layers.2.attn.indexer.k_cache": _full(index),
        "model.layers.2.attn.indexer.compressor.state_cache": state(4, 512, 8),
        "model.layers.2.attn.swa_cache": recent,
        "model.layers.2.attn": _full(packed(side.block_size, tokens_per_state=4, **whole)),
        "model.layers.2.attn.compressor.state_cache": state(4, 2048, 8),
        "model.layers.3.attn.swa_cache": recent,
        "model.layers.3.attn": _full(packed(side.block_size, tokens_per_state=128, **whole)),
        "model.layers.3.attn.compressor.state_cache": state(8, 1024, 128),
    }
    drafts = (61, 62) if side.speculation == "dspark" else (61,)
    return layers | _drafts(side, {f"model.layers.{at}.attn.swa_cache": recent for at in drafts})


def _deepseek_v41(recipe, side):
    def packed(block_size, width, **keys):
        keys |= {"state_content_bytes": width, "alignment": 512, "model_version": "deepseek_v4"}
        return _latent(block_size, "nvfp4_ds_mla", 512, **keys)

    block_size = side.block_size or 128
    spec = packed(32, 528, block_stride_alignment=math.lcm(528, 288))
    recent = _window(spec, sliding_window=128, bounded_replay=True)
    width = 68 if side.indexer_kv_dtype == "mxfp4" else 132
    layers = {}
    # Most layers have only the window, and read the compressed rows of an earlier layer.
    for at, ratio in {2: 2, 3: None, 20: 1}.items():
        name = f"language_model.model.layers.{at}.attn"
        if ratio:
            layers[name] = _full(
                packed(block_size, 288, tokens_per_state=ratio, block_stride_alignment=MultipleOf(128))
            )
            index = _row(block_size, width, torch.uint8, tokens_per_state=ratio, alignment=512)
            layers[f"{name}.indexer.k_cache"] = _full(replace(index, block_stride_alignment=256))
        layers[f"{name}.swa_cache"] = recent
        if ratio == 2:
            rows = max(8, 1 << (side.speculative_tokens + 1).bit_length())
            keys = {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": 1024, "head_size_v": 0, "dtype": torch.float32}
            layers[f"{name}.compressor.state_cache"] = _ring(AttentionSpec(block_size=rows, **keys))
    return layers | _drafts(side, {f"model.layers.{at}.attn.swa_cache": recent for at in (40, 41)})


def _qwen3_5(recipe, side, model="language_model.model"):
    attention, state = _hybrid(side, _heads(recipe, side, 256), [_delta_net(recipe, side)], 64)
    layers = {f"{model}.layers.{at}.linear_attn": state for at in (1, 2)}
    layers[f"{model}.layers.3.self_attn.attn"] = attention
    return layers | _drafts(side, {"mtp.layers.0.self_attn.attn": attention})


def _qwen3_5_text(recipe, side):
    return _qwen3_5(recipe, side, "model")


def _qwen4_exp(recipe, side):
    sparse = {"cache_role": SparseCacheRole.SPARSE, "topk_buffer_width": 2051, "is_index_group_leader": True}
    ngrams = _state(side, Recurrence.SHORT_CONV, _SHAPES.short_conv_state_shape(1, 10240, 10, side.speculative_tokens))
    states = _delta_net(recipe, side), replace(ngrams, tp_replicated=True)
    attention, state, ngrams = _hybrid(side, _heads(recipe, side, 256, **sparse), states, 64)
    # Every rank holds the same keys of the indexer, but neither spec says so. A raw key ends in three int64 positions.
    rows = round_up(4 + side.speculative_tokens, 4)
    raw = AttentionSpec(block_size=rows, num_kv_heads=1, head_size=140, head_size_v=0, dtype=torch.bfloat16)
    keys = {"max_tp_shards": None, "tokens_per_state": 4, "cache_role": SparseCacheRole.INDEXER}
    compressed = _row(attention.spec.block_size, 128, torch.bfloat16, **keys)
    kinds = {"indexer.raw_key_cache": _ring(raw), "indexer.compressed_key_cache": _full(compressed), "attn": attention}
    model = "language_model.model.layers"
    layers = {f"{model}.0.linear_attn": state, f"{model}.1.ple": ngrams, f"{model}.1.linear_attn": state}
    layers |= {f"{model}.3.self_attn.{name}": layer for name, layer in kinds.items()}
    return layers | _drafts(side, {f"mtp.layers.48.self_attn.{name}": layer for name, layer in kinds.items()})


def _kimi_k3(recipe, side):
    shapes = _SHAPES.kda_state_shape(side.tp, recipe.value_heads, 128, num_spec=side.speculative_tokens)
    latent = _latent(1, side.kv_cache_dtype, block_stride_alignment=MultipleOf(64))
    attention, state = _hybrid(side, latent, [_state(side, Recurrence.GDN_ATTN, shapes)], 128, checkpoint=16)
    kinds = {1: state, 2: state, 3: attention}
    return {f"language_model.model.layers.{at}.self_attn": layer for at, layer in kinds.items()}


def _nemotron_h(recipe, side):
    heads = recipe.value_heads
    shapes = _SHAPES.mamba2_state_shape(side.tp, heads * 64, recipe.groups, heads, 64, 128, 4, side.speculative_tokens)
    states = [_state(side, Recurrence.MAMBA2, shapes)]
    attention, state = _hybrid(side, _heads(recipe, side, 128), states, 16, checkpoint=1)
    return {"model.layers.4.mixer": state, "model.layers.6.mixer": state, "model.layers.7.mixer.attn": attention}


def _minimax_m3(recipe, side):
    whole = {"block_stride_alignment": MultipleOf(128)}
    dtype = torch.float8_e4m3fn if side.indexer_kv_dtype == "fp8" else torch.bfloat16
    # Every rank holds the same index, but the spec does not say so.
    index = _row(side.block_size, 128, dtype, max_tp_shards=None, cache_role=SparseCacheRole.INDEXER, **whole)
    layers = {
        "language_model.model.layers.2.self_attn.attn": _full(_heads(recipe, side, 128)),
        "language_model.model.layers.3.self_attn.attn.index_cache": _full(index),
        "language_model.model.layers.3.self_attn.attn": _full(_heads(recipe, side, 128, **whole)),
    }
    draft = _full(_heads(recipe, side, 128, block_stride_alignment=None))
    return layers | _drafts(side, {"model.layers.60.self_attn.attn": draft})


def _sparse(side, model, indexed, cache_dtype, **keys):
    """Latent rows, and an indexer's keys in the layers that `indexed` marks."""
    keys |= {"cache_role": SparseCacheRole.SPARSE, "topk_buffer_width": 2048}
    index = _row(side.block_size, 132, torch.uint8, cache_role=SparseCacheRole.INDEXER)
    layers = {}
    for at, leads in indexed.items():
        name = f"{model}.layers.{at}.self_attn"
        if leads:
            layers[f"{name}.indexer.k_cache"] = _full(replace(index, block_stride_alignment=MultipleOf(64)))
        layers[f"{name}.attn"] = _full(_latent(side.block_size, cache_dtype, is_index_group_leader=leads, **keys))
    return layers


def _mistral_large_4(recipe, side):
    model = "language_model.model"
    packed = {"state_content_bytes": 656, "block_stride_alignment": 656}
    layers = _sparse(side, model, {35: True, 37: False, 39: True}, "fp8_ds_mla", **packed)
    del layers[f"{model}.layers.39.self_attn.attn"]  # It reads the rows of layer 35.
    draft = _window(_latent(side.block_size, "auto"), sliding_window=2048 + side.speculative_tokens)
    return layers | _drafts(side, {f"model.layers.{at}.self_attn.attn": draft for at in (72, 73)})


def _deepseek_v32(recipe, side):
    layers = _sparse(side, "model", {0: True, 1: True}, side.kv_cache_dtype, block_stride_alignment=32 * 576)
    draft = _full(_latent(side.block_size, side.kv_cache_dtype, block_stride_alignment=MultipleOf(64)))
    return layers | _drafts(side, {"model.layers.61.self_attn.attn": draft})


def layers(recipe, side):
    """One rank's `{layer name: KVCacheLayerConfig}`. `side` is `recipe.prefill`, `recipe.decode` or a changed copy."""
    channels_first = side.env.get("VLLM_SSM_CONV_STATE_LAYOUT") == "DS"
    with mock.patch.object(mamba_utils, "is_conv_state_dim_first", lambda: channels_first):
        return globals()[f"_{recipe.architecture}"](recipe, side)


def kernel_block_sizes(recipe, plan):
    """For `allocate_kv_cache`: the tokens in a kernel's block, for each group of a rank's plan."""

    def size(group):
        limits = [spec.block_stride_alignment for spec in group.kv_cache_specs.values()]
        limits = [limit.base for limit in limits if isinstance(limit, MultipleOf)]
        # vLLM splits no block that holds other layers too.
        return group.block_size if recipe.layout.startswith("B") else math.gcd(group.block_size, *limits)

    return [size(group) for group in plan.kv_cache_groups]
