"""Cuts a recurrent layer's state into the parts that tensor parallelism splits by head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .parts import Part, View


@dataclass(frozen=True)
class Section:
    """Some channels of a convolution's state on one rank."""

    name: str
    channels: int
    held_heads: int
    heads: int


def sections_of(channels: int, recurrence: Sequence[int], ranks: int, has_one_group: bool) -> list[Section]:
    """The values and the two keys of Mamba2, in its order, from the shapes that one rank holds. None if they do not fit."""
    held_heads, value_size, key_size = recurrence
    values = Section("values", held_heads * value_size, held_heads, held_heads * ranks)
    held_groups, rest = divmod(channels - values.channels, 2 * key_size)
    if held_groups < 1 or rest:
        return []
    groups = 1 if has_one_group else held_groups * ranks
    return [values, *(Section(name, held_groups * key_size, held_groups, groups) for name in ("keys 1", "keys 2"))]


def has_one_group(text_config: object) -> bool:
    """Mamba2 copies a single group to every rank, and splits any other number."""
    return any(getattr(text_config, key, None) == 1 for key in ("n_groups", "mamba_n_groups", "mamba_ngroups"))


def views_of_convolution(runs: torch.Tensor, sections: Sequence[Section], form: str) -> list[View]:
    """`runs` is bytes, with the axes (slot, run, channel). Each run has the sections in turn."""
    channels = sum(section.channels for section in sections)
    pieces = torch.split(runs, [section.channels * runs.shape[2] // channels for section in sections], dim=2)
    return [
        view_of_state(piece, f"conv {section.name} ({form})", section.held_heads, section.heads)
        for section, piece in zip(sections, pieces, strict=True)
    ]


def view_of_state(runs: torch.Tensor, role: str, held_heads: int, heads: int) -> View:
    """`runs` is bytes, with the axes (slot, run, channel). Each run has the channels of `held_heads` heads in turn."""
    by_head = torch.unflatten(runs, 2, (held_heads, -1))
    return View(Part(role, "byte", heads, by_head.shape[1] * by_head.shape[3]), by_head, "BDHD")
