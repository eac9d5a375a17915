"""Cuts a recurrent layer's page into the parts that tensor parallelism splits by head."""

import math
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.utils.math_utils import round_up

from disagg._plugins.parts import View
from disagg._plugins.recurrent import Section, has_one_group, sections_of, view_of_state, views_of_convolution


def views_of_state(config: VllmConfig, spec: Any, pages: torch.Tensor) -> list[View]:
    ranks = 1 if spec.tp_replicated else config.parallel_config.tensor_parallel_size
    states = _split(spec, pages.flatten(1))
    types = [str(dtype).removeprefix("torch.") for dtype in spec.dtypes]
    is_channels_first = mamba_utils.is_conv_state_dim_first()
    order = "by channel" if is_channels_first else "by token"
    sections = _sections(config, spec, ranks, is_channels_first)
    if not sections:
        # How the ranks divide it is unknown, so it moves only between equally many.
        return [
            view_of_state(state[:, None], f"state {number} ({types[number]}, {order}, tp{ranks})", 1, ranks)
            for number, state in enumerate(states)
        ]
    convolution, recurrence = states
    runs = torch.unflatten(convolution, 1, (1 if is_channels_first else spec.shapes[0][0], -1))
    views = views_of_convolution(runs, sections, f"{types[0]}, {order}")
    held_heads = spec.shapes[1][0]
    return [*views, view_of_state(recurrence[:, None], f"state ({types[1]})", held_heads, held_heads * ranks)]


def _split(spec: Any, pages: torch.Tensor) -> list[torch.Tensor]:
    states, start = [], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        states.append(pages[:, start : start + size])
        start += round_up(size, getattr(spec, "state_alignment", 1))
    return states


def _sections(config: VllmConfig, spec: Any, ranks: int, is_channels_first: bool) -> list[Section]:
    """There are none unless it is Mamba2, a gated delta net or KDA."""
    kind = spec.mamba_type.name
    if kind not in ("MAMBA2", "GDN_ATTN") or [len(shape) for shape in spec.shapes] != [2, 3]:
        return []
    channels = spec.shapes[0][0 if is_channels_first else 1]
    is_mamba2 = kind == "MAMBA2"
    shares_keys = is_mamba2 and has_one_group(config.model_config.hf_text_config)
    sections = sections_of(channels, spec.shapes[1], ranks, shares_keys)
    # The others have their values last.
    return sections if is_mamba2 else sections[1:] + sections[:1]
