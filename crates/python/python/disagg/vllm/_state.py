"""Cuts a recurrent layer's page into the parts that tensor parallelism splits by head."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.utils.math_utils import round_up

from ._layout import View, view_of_state


@dataclass(frozen=True)
class _Section:
    """Some channels of a convolution's state on one rank."""

    name: str
    channels: int
    held_heads: int
    heads: int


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
    channels = sum(section.channels for section in sections)
    runs = torch.unflatten(convolution, 1, (1 if is_channels_first else spec.shapes[0][0], -1))
    pieces = torch.split(runs, [section.channels * runs.shape[2] // channels for section in sections], dim=2)
    views = [
        view_of_state(piece, f"conv {section.name} ({types[0]}, {order})", section.held_heads, section.heads)
        for section, piece in zip(sections, pieces, strict=True)
    ]
    held_heads = spec.shapes[1][0]
    return [*views, view_of_state(recurrence[:, None], f"state ({types[1]})", held_heads, held_heads * ranks)]


def _split(spec: Any, pages: torch.Tensor) -> list[torch.Tensor]:
    states, start = [], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        states.append(pages[:, start : start + size])
        start += round_up(size, getattr(spec, "state_alignment", 1))
    return states


def _sections(config: VllmConfig, spec: Any, ranks: int, is_channels_first: bool) -> list[_Section]:
    """There are none unless it is Mamba2, a gated delta net or KDA."""
    kind = spec.mamba_type.name
    if kind not in ("MAMBA2", "GDN_ATTN") or [len(shape) for shape in spec.shapes] != [2, 3]:
        return []
    channels = spec.shapes[0][0 if is_channels_first else 1]
    held_heads, value_size, key_size = spec.shapes[1]
    values = _Section("values", held_heads * value_size, held_heads, held_heads * ranks)
    held_groups, rest = divmod(channels - values.channels, 2 * key_size)
    if held_groups < 1 or rest:
        return []
    groups = 1 if kind == "MAMBA2" and _has_one_group(config) else held_groups * ranks
    first, second = (_Section(name, held_groups * key_size, held_groups, groups) for name in ("keys 1", "keys 2"))
    return [values, first, second] if kind == "MAMBA2" else [first, second, values]


def _has_one_group(config: VllmConfig) -> bool:
    """Mamba2 copies a single group to every rank, and splits any other number."""
    text = config.model_config.hf_text_config
    return any(getattr(text, key, None) == 1 for key in ("n_groups", "mamba_n_groups", "mamba_ngroups"))
