"""Finds the tensors in SGLang's pools of pages, and says what each holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import UnquantizedKVCacheMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from disagg import DType
from disagg._plugins.errors import UnsupportedError, refuse
from disagg._plugins.parts import Life, Part, View

_DTYPES: dict[torch.dtype, DType] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8_e5m2",
}
_SCALES = {"key": "k_scale_float", "value": "v_scale_float", "latent": "k_scale_float"}


@dataclass(frozen=True)
class Place:
    """Which layer a buffer belongs to and how long it lives, in terms that are the same on every rank."""

    layer: int
    life: Life
    is_draft: bool = False


@dataclass(frozen=True)
class Held:
    """One buffer of one layer on this rank."""

    place: Place
    view: View
    address: int
    """Where the tensor of SGLang's begins that it is a part of."""
    scale: float | None = None


def held_pages(runner: Any, window_tail: int | None) -> Iterator[Held]:
    """`runner` runs the model or its draft. A window's pool keeps the prompt's last `window_tail` tokens."""
    attention = {layer.layer_id: layer for layer in runner.model.modules() if isinstance(layer, RadixAttention)}
    for held in _of_any_pool(runner.token_to_kv_pool, runner.model_config, window_tail):
        part = held.view.part
        if part.dtype.startswith("fp8") and part.role in _SCALES:
            yield replace(held, scale=getattr(attention.get(held.place.layer), _SCALES[part.role], None))
        else:
            yield held


def _of_any_pool(pool: Any, config: Any, window_tail: int | None) -> Iterator[Held]:
    heads = config.get_total_num_kv_heads()
    # A subclass may lay the same tensors out in another way.
    if type(pool) is SWAKVPool:
        refuse({"a window in a ring for each request": pool.request_window is not None})
        full = [layer for layer, (_, has_window) in pool.layers_mapping.items() if not has_window]
        windowed = [layer for layer, (_, has_window) in pool.layers_mapping.items() if has_window]
        yield from _of_plain_pool(pool.full_kv_pool, full, heads, Life())
        if window_tail is not None:
            # The library's window also counts the token that is being decoded.
            life = Life(window=window_tail + 1)
            yield from _of_plain_pool(pool.swa_kv_pool, windowed, config.get_swa_num_kv_heads(1), life)
    elif type(pool) is HybridLinearKVPool:
        yield from _of_plain_pool(pool.full_kv_pool, list(pool.full_attention_layer_id_mapping), heads, Life())
    else:
        yield from _of_plain_pool(pool, None, heads, Life())


def _of_plain_pool(pool: Any, layers: Sequence[int] | None, heads: int, life: Life) -> Iterator[Held]:
    """`layers` are given for a pool within another, which numbers its own from 0."""
    _check(pool)
    if layers is None:
        layers = range(pool.start_layer, pool.start_layer + pool.layer_num)
    if type(pool) is MHATokenToKVPool:
        roles = {"key": pool.k_buffer, "value": pool.v_buffer}
    else:
        heads = 1
        roles = {_latent_role(pool): pool.kv_buffer}
    for role, tensors in roles.items():
        for layer, tensor in _present(layers, tensors):
            yield Held(Place(layer, life), _view_of_pages(pool, tensor, role, heads), tensor.data_ptr())
    if type(pool) is DSATokenToKVPool:
        for layer, tensor in _present(layers, pool.index_k_with_scale_buffer):
            for view in _views_of_index(pool, tensor):
                yield Held(Place(layer, life), view, tensor.data_ptr())


def _check(pool: Any) -> None:
    if type(pool) not in (MHATokenToKVPool, MLATokenToKVPool, DSATokenToKVPool):
        raise UnsupportedError(f"this model's kind of cache, SGLang's {type(pool).__name__}")
    layout = getattr(pool, "kv_cache_layout", "nhd")
    if type(pool) is MHATokenToKVPool:
        has_block_scales = not isinstance(pool.quant_method, UnquantizedKVCacheMethod)
    else:
        has_block_scales = pool.kv_scale_buffer is not None
    refuse(
        {
            "a cache with block scales": has_block_scales,
            f"a cache of {pool.dtype}": pool.dtype not in _DTYPES,
            f"the cache layout {layout}": layout != "nhd",
            "a sparse index that pools its keys": getattr(pool, "index_kpool", 1) > 1,
            # Only part of such a pool's addresses have memory behind them.
            "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": pool.post_capture_active,
        }
    )


def _present(layers: Sequence[int], tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that reads another's cache has an empty tensor."""
    return ((layer, tensor) for layer, tensor in zip(layers, tensors, strict=True) if tensor.numel())


def _latent_role(pool: Any) -> str:
    if not pool.dsa_kv_cache_store_fp8:
        return "latent"
    return "latent with ue8m0 scales" if pool.kv_scale_ue8m0 else "latent with fp32 scales"


def _view_of_pages(pool: Any, tensor: torch.Tensor, role: str, heads: int) -> View:
    part = Part(role, _DTYPES[pool.dtype], heads, tensor.shape[-1])
    pages = len(tensor) // pool.page_size
    return View(part, torch.unflatten(tensor[: pages * pool.page_size], 0, (pages, pool.page_size)), "BNHD")


def _views_of_index(pool: Any, pages: torch.Tensor) -> Iterator[View]:
    """A page has the keys of all its tokens, and then their scales."""
    form = "fp4" if pool.use_fp4_indexer else "fp8"
    key_bytes = pool.page_size * pool.index_key_bytes_per_token
    for role, piece in (f"index key ({form})", pages[:, :key_bytes]), ("index scale", pages[:, key_bytes:]):
        by_token = torch.unflatten(piece, 1, (pool.page_size, -1))
        yield View(Part(role, "byte", 1, by_token.shape[2]), by_token, "BND")
