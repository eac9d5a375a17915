"""Describes a pool of SGLang's to the library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.quantization.fp4_kv_cache_quant_method import UnquantizedKVCacheMethod
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from disagg import Buffer, BufferTensor, DType, Holding, KvCache, Model, Pages
from disagg._plugins.errors import UnsupportedError, refuse

_DTYPES: dict[torch.dtype, DType] = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8_e5m2",
}


@dataclass(frozen=True)
class Place:
    """A rank's part of the model."""

    layers: int
    """Of all pipeline stages."""
    kv_heads: int
    """Of all ranks."""
    tensor: tuple[int, int] = (0, 1)
    """Its rank in attention's tensor parallelism, and their number."""
    dp_rank: int = 0


@dataclass(frozen=True)
class _Role:
    name: str
    heads: int
    tensors: Sequence[torch.Tensor]
    """For each of the rank's layers, with the axes token, head and value."""
    scale: str
    """The attribute of an attention layer that has its FP8 scale."""


def register(
    pool: Any, place: Place, attention: dict[int, Any], identity: str, fingerprints: dict[str, str]
) -> KvCache:
    """`attention` has the model's attention layers, by their number."""
    roles = list(_roles(pool, place))
    refuse(
        {
            f"a cache of {pool.dtype}": pool.dtype not in _DTYPES,
            # Only part of such a pool's addresses have memory behind them.
            "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": pool.post_capture_active,
        }
    )
    buffers = [
        Buffer(layer, role.name, _DTYPES[pool.dtype], role.tensors[0].shape[-1], heads=role.heads)
        for layer in range(place.layers)
        for role in roles
    ]
    model = Model(place.layers, buffers)
    model = model.with_identity(identity) if identity else model.with_fingerprints(fingerprints)
    layers = range(pool.start_layer, pool.start_layer + pool.layer_num)
    tensors = [
        BufferTensor(layer, role.name, _paged(pool, tensor), "BNHD", scale=_scale(pool, attention.get(layer), role))
        for role in roles
        for layer, tensor in zip(layers, role.tensors, strict=True)
    ]
    return KvCache(model, tensors, Holding(layers, heads=place.tensor, dp_rank=place.dp_rank))


def pages_from(first_token: int, ids: Any, page_tokens: int, prompt_tokens: int) -> Pages:
    """SGLang names only the pages that move. The others are holes."""
    table = np.full(-(-prompt_tokens // page_tokens), -1, np.int64)
    first = first_token // page_tokens
    table[first : first + len(ids)] = ids
    return Pages(prompt_tokens, [table])


def _roles(pool: Any, place: Place) -> Iterator[_Role]:
    # A subclass keeps more than these tensors, such as scales or an index.
    if type(pool) is MHATokenToKVPool:
        refuse(
            {
                f"the cache layout {pool.kv_cache_layout}": pool.kv_cache_layout != "nhd",
                "a cache with block scales": not isinstance(pool.quant_method, UnquantizedKVCacheMethod),
            }
        )
        yield _Role("key", place.kv_heads, pool.k_buffer, "k_scale_float")
        yield _Role("value", place.kv_heads, pool.v_buffer, "v_scale_float")
    elif type(pool) is MLATokenToKVPool and pool.kv_scale_buffer is None:
        yield _Role("latent", 1, pool.kv_buffer, "k_scale_float")
    else:
        raise UnsupportedError(f"this model's kind of cache, SGLang's {type(pool).__name__}")


def _paged(pool: Any, rows: torch.Tensor) -> torch.Tensor:
    pages = len(rows) // pool.page_size
    return rows[: pages * pool.page_size].view(pages, pool.page_size, *rows.shape[1:])


def _scale(pool: Any, layer: Any, role: _Role) -> float | None:
    return getattr(layer, role.scale, None) if pool.dtype.itemsize == 1 else None
