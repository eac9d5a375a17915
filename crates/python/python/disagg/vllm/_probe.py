"""Finds out how an attention back end fills its pages, by having it write one token.

Some back ends give their tensor the usual shape, and then shuffle the tokens within each page.
"""

from typing import Any

import torch
from vllm.logger import init_logger

_log = init_logger("vllm.disagg")

# vLLM gives no request the first block, so a trial there harms none.
_TOKEN = 1


def keeps_rows(module: Any, spec: Any, cache: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a token's key and then its value land in that token's row of `cache`, and nowhere else.

    `cache` has the axes (kernel block, head, token, row), and `dtype` is the model's.
    """
    if not hasattr(getattr(module, "impl", None), "do_kv_cache_update") or cache.shape[2] <= _TOKEN:
        return False
    _, heads, _, values = cache.shape
    # Signs survive any type and scale, and random ones show any other order.
    is_negative = torch.rand(heads, values, generator=torch.Generator().manual_seed(0), device="cpu") < 0.5
    row = torch.where(is_negative, -1.0, 1.0).to(cache.device, dtype)[None]
    page = cache[0].view(torch.uint8)
    before = page.clone()
    try:
        page.zero_()
        _write(module, spec, cache, row)
        # The sign is the highest bit of a value's last byte.
        highest_bytes = page[..., cache.itemsize - 1 :: cache.itemsize].to("cpu", copy=True)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        _log.debug("A trial write to the cache failed, so its pages move whole: %r", error)
        return False
    finally:
        page.copy_(before)
    written = highest_bytes[:, _TOKEN]
    is_alone = highest_bytes.count_nonzero() == written.count_nonzero() == written.numel()
    return bool(is_alone) and torch.equal(written >= 0x80, is_negative)


def _write(module: Any, spec: Any, cache: torch.Tensor, row: torch.Tensor) -> None:
    slots = torch.tensor([_TOKEN], device=cache.device)
    update = module.impl.do_kv_cache_update
    if spec.head_size_v:
        key, value = row[..., : spec.head_size], row[..., spec.head_size :]
        update(module, key.contiguous(), value.contiguous(), cache, slots)
    else:
        latent, rotary = row[:, 0, : module.kv_lora_rank], row[..., module.kv_lora_rank :]
        update(
            latent.contiguous(), rotary.contiguous(), cache.squeeze(1), slots, module.kv_cache_dtype, module._k_scale
        )
