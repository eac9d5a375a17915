"""Reads vLLM's cache specs and layers, and says what each layer keeps, and how its bytes lie."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVQuantMode, MambaSpec

from disagg import DType
from disagg._plugins.errors import UnsupportedError, refuse
from disagg._plugins.parts import Life, View

from . import _releases
from ._layout import Deal, HeldLayer, Table, as_pages, view_of_ring, view_of_rows, view_of_whole_pages
from ._probe import keeps_rows
from ._ranks import Ranks
from ._releases import CacheGroup
from ._state import views_of_state

_DTYPES: dict[str, DType] = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8_e5m2",
}

_RINGS = ("CircularBufferManager", "KpoolTailManager")
# A ring's table has one entry, whatever the prompt's length.
_ANY_LENGTH = 1 << 31


def held_layers(
    config: VllmConfig,
    cache_config: KVCacheConfig,
    tensors: dict[str, torch.Tensor],
    model: torch.nn.Module,
    ranks: Ranks,
) -> list[HeldLayer]:
    """The layers that have a cache of their own on this worker. It refuses any that cannot move."""
    refuse(
        {
            "models without a KV cache": not cache_config.kv_cache_groups,
            "HiSparse": cache_config.hisparse_host_num_blocks is not None,
            "caches that vLLM rebuilds after a load": (
                len(cache_config.transfer_group_ids) < len(cache_config.kv_cache_groups)
            ),
        }
    )
    placed = {name for tensor in cache_config.kv_cache_tensors for name in tensor.layers}
    reader = _Reader(config, cache_config, model, ranks)
    return [
        reader.layer(name, number, group, tensors[name])
        for number, group in enumerate(_releases.cache_groups(cache_config))
        for name in group.specs
        if name in placed
    ]


class _Reader:
    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, model: torch.nn.Module, ranks: Ranks) -> None:
        self._config = config
        self._blocks = cache_config.num_blocks
        self._ranks = ranks
        self._parents = {id(child): parent for parent in model.modules() for child in parent.children()}
        self._trials: dict[object, bool] = {}

    def layer(self, name: str, number: int, group: CacheGroup, tensor: torch.Tensor) -> HeldLayer:
        spec = group.specs[name]
        if not isinstance(spec, AttentionSpec | MambaSpec) or type(spec).__name__ == "HiddenStateCacheSpec":
            raise UnsupportedError(f"the caches of {type(spec).__name__}, as in {name}")
        module = self._config.compilation_config.static_forward_context[name]
        is_draft = (
            self._config.speculative_config is not None and bool(self._parents) and id(module) not in self._parents
        )
        life = _life(name, group)
        pages = as_pages(tensor, self._blocks)
        if isinstance(spec, MambaSpec):
            table = Table(number, life, group.block_tokens)
            return HeldLayer(name, table, pages, views_of_state(self._config, spec, pages), is_draft)

        heads = self._heads(module, spec, is_draft)
        if group.manager in _RINGS:
            view = view_of_ring(self._whole_pages(module, spec, pages, heads))
            return HeldLayer(name, Table(number, life, _ANY_LENGTH), pages, [view], is_draft)
        deal = self._deal(name, group, life)
        if self._has_rows(module, spec, tensor):
            view = self._rows(name, module, spec, pages, heads, deal)
        elif deal.runs == 1:
            view = self._whole_pages(module, spec, pages, heads)
        else:
            raise _needs_whole_blocks(name, group.block_tokens)
        return HeldLayer(name, Table(number, life, group.block_tokens * deal.ranks, deal), pages, [view], is_draft)

    def _has_rows(self, module: Any, spec: Any, tensor: torch.Tensor) -> bool:
        # A packed cache is not tried, since its back end may remember where it wrote.
        is_packed = spec.state_content_bytes is not None or spec.num_head_slots is not None
        if is_packed or spec.tokens_per_state != 1 or _dtype_name(module, spec) not in _DTYPES:
            return False
        kind = type(getattr(module, "impl", None)), getattr(module, "isa", None), spec, tensor.shape, tensor.stride()
        if kind not in self._trials:
            dtype = self._config.model_config.dtype
            assert isinstance(dtype, torch.dtype)
            self._trials[kind] = keeps_rows(module, spec, tensor, dtype)
        return self._trials[kind]

    def _rows(self, name: str, module: Any, spec: Any, pages: torch.Tensor, heads: int, deal: Deal) -> View:
        # Keys and values stay one buffer, since that keeps a whole page in one run.
        role = ("key_value" if spec.head_size_v else "latent") + _scales(module, spec)
        dtype = _DTYPES[_dtype_name(module, spec)]
        try:
            return view_of_rows(pages, role, dtype, heads, spec.head_size + spec.head_size_v, deal.runs)
        except RuntimeError:
            raise _needs_whole_blocks(name, spec.block_size) from None

    def _whole_pages(self, module: Any, spec: Any, pages: torch.Tensor, heads: int) -> View:
        kernel = module.get_attn_backend().get_name() + (f" {module.isa}" if hasattr(module, "isa") else "")
        role = f"{kernel} page of {_dtype_name(module, spec)}{_scales(module, spec)}"
        has_plain_heads = pages.shape[2] == spec.num_kv_heads and spec.num_head_slots is None
        return view_of_whole_pages(pages, role, heads if has_plain_heads else None, self._ranks.tensor[1])

    def _heads(self, module: Any, spec: Any, is_draft: bool) -> int:
        """How many heads the whole model has in this layer. Fewer heads than ranks are copied to several."""
        held: int = spec.num_kv_heads
        ranks = self._ranks.tensor[1]
        if held > 1 or ranks == 1:
            return held * ranks
        if spec.max_tp_shards == 1 or spec.head_size_v == 0:
            return 1
        speculation = self._config.speculative_config
        model = speculation.draft_model_config if speculation and is_draft else self._config.model_config
        owners: list[Any] = [module, self._parents.get(id(module))]
        counts = [owner.total_num_kv_heads for owner in owners if hasattr(owner, "total_num_kv_heads")]
        if not counts and not self._has_unlike_heads(is_draft):
            counts = [model.get_total_num_kv_heads()]
        # Taking every rank's head to be its own is never wrong. It only keeps other parallelisms from pairing.
        return int(counts[0]) if counts and ranks % counts[0] == 0 else ranks

    def _has_unlike_heads(self, is_draft: bool) -> bool:
        text = self._config.model_config.hf_text_config.to_dict()
        keys = [key for key, value in text.items() if value and ("key_value_heads" in key or "kv_heads" in key)]
        return not is_draft and (len(keys) > 1 or "per_layer_config" in text or "block_configs" in text)

    def _deal(self, name: str, group: CacheGroup, life: Life) -> Deal:
        rank, ranks = self._ranks.context
        if ranks == 1 or not group.is_dealt:
            return Deal()
        refuse({f"context parallelism over a compressed cache, as in {name}": life.compress})
        run_tokens = self._config.parallel_config.cp_kv_cache_interleave_size
        return Deal(rank, ranks, group.block_tokens // run_tokens)


def _life(name: str, group: CacheGroup) -> Life:
    policy = group.policy
    if group.manager == "MambaManager" or group.manager in _RINGS:
        return Life(per_request=True)
    tokens_per_row = group.specs[name].tokens_per_state
    refuse({f"several rows for a token, as in {name}": tokens_per_row < 1})
    # R-SWA keeps all of the prompt, and a window only of the answer.
    if group.manager in ("FullAttentionManager", "RSWAManager"):
        return Life(compress=int(tokens_per_row) if tokens_per_row > 1 else None)
    refuse({f"a compressed cache that forgets tokens, as in {name}": tokens_per_row > 1})
    if group.manager == "ChunkedLocalAttentionManager":
        return Life(chunk=policy.attention_chunk_size)
    if group.manager not in ("SlidingWindowManager", "DFlashSlidingWindowManager"):
        raise UnsupportedError(f"the caches of {group.manager}, as in {name}")
    if getattr(policy, "bounded_replay", False) and not _releases.TRUSTS_A_LOADED_WINDOW:
        raise UnsupportedError(f"bounded replay on vLLM {_releases.RELEASE}; pass --no-swa-bounded-replay")
    return Life(window=policy.sliding_window + policy.extra_retained_tokens)


def _dtype_name(module: Any, spec: Any) -> str:
    if spec.kv_quant_mode == KVQuantMode.NONE:
        return str(spec.dtype).removeprefix("torch.")
    named = getattr(spec, "cache_dtype_str", None) or getattr(module, "kv_cache_dtype", None)
    return str(named or spec.kv_quant_mode.name)


def _scales(module: Any, spec: Any) -> str:
    """A scale for each head differs from rank to rank. It comes from the checkpoint, whose fingerprints cover it."""
    scales = [getattr(module, name) for name in ("_k_scale", "_v_scale") if hasattr(module, name)]
    if spec.kv_quant_mode == KVQuantMode.NONE or not scales:
        return ""
    return "(" + ",".join(f"{scale.item():.9g}" if scale.numel() == 1 else "by head" for scale in scales) + ")"


def _needs_whole_blocks(name: str, block_tokens: int) -> UnsupportedError:
    return UnsupportedError(
        f"context parallelism within the blocks of {name}; pass --cp-kv-cache-interleave-size {block_tokens}"
    )
