"""Describes vLLM's cache tensors to the transceiver. It needs no vLLM, so it can be tested on any host."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from disagg import Buffer, BufferTensor, DType, Holding, KvCache, Model

_DTYPES: dict[str, DType] = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8_e5m2",
}

# Its tensor has the usual shape, but within a block and head the order depends on the instruction set.
_CPU_BACKEND = "CPU_ATTN"

# What each back end keeps in a token's row. Others pack or shuffle their pages in ways that strides do not show.
_ROWS = {
    **dict.fromkeys(["FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"], "key_value"),
    **dict.fromkeys(["CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"], "latent"),
    _CPU_BACKEND: "cpu_page",
}


class UnsupportedError(ValueError):
    """vLLM is set up in a way that the connector cannot carry."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the disagg connector does not support {what}")


@dataclass(frozen=True)
class Layer:
    """One attention layer's cache, in terms that are the same on every rank."""

    name: str
    group: int
    backend: str
    dtype: str
    heads: int
    """In the whole model."""
    values: int
    """In a token's row: its key and then its value."""
    window: int | None = None
    encoding: str = ""
    """Whatever else both sides need to read a row alike: FP8 scales, or the CPU's instruction set."""

    def buffer(self, number: int) -> Buffer:
        if self.backend not in _ROWS:
            raise UnsupportedError(f"the attention back end {self.backend} of {self.name}")
        if self.dtype not in _DTYPES:
            raise UnsupportedError(f"the cache type {self.dtype} of {self.name}")
        # Keys and values stay one buffer, since that keeps a whole page in one run.
        role = _ROWS[self.backend] + (f"({self.encoding})" if self.encoding else "")
        return Buffer(number, role, _DTYPES[self.dtype], self.values, heads=self.heads, window=self.window)


def register(
    identity: str,
    layers: Iterable[Layer],
    tensors: Mapping[str, torch.Tensor],
    blocks: int,
    tensor_parallel: tuple[int, int] = (0, 1),
    fingerprints: dict[str, str] | None = None,
) -> tuple[KvCache, list[int]]:
    """Makes a cache of this rank's `tensors`, among the `layers` of the whole model. An `identity` may be empty.

    A tensor has the axes (kernel block, head, token, row), in any memory order, and room for `blocks` of the
    scheduler's blocks. Also returns which of vLLM's groups the cache's are, as a pipeline stage may lack some.
    """
    ordered = sorted(layers, key=lambda layer: re.sub(r"\d+", lambda digits: digits[0].zfill(9), layer.name))
    buffers = {layer: layer.buffer(number) for number, layer in enumerate(ordered)}
    held = {layer: buffer for layer, buffer in buffers.items() if layer.name in tensors}
    groups = sorted({layer.group for layer in held})
    views = [
        BufferTensor(
            buffer.layer,
            buffer.role,
            torch.unflatten(tensors[layer.name], 0, (blocks, -1)),
            "BSHND",
            group=groups.index(layer.group),
            opaque=layer.backend == _CPU_BACKEND,
        )
        for layer, buffer in held.items()
    ]
    model = Model(len(buffers), list(buffers.values())).with_identity(identity).with_fingerprints(fingerprints or {})
    holding = Holding([buffer.layer for buffer in held.values()], heads=tensor_parallel)
    return KvCache(model, views, holding), groups


def queued_work(device: torch.device) -> torch.cuda.Event | None:
    """Fires once the steps so far have left the cache alone. On the host they have."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
