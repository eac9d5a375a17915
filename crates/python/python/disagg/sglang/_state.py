"""Finds the tensors in SGLang's pool of recurrent state, and how tensor parallelism splits each."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from disagg._plugins.errors import refuse
from disagg._plugins.parts import Life, View
from disagg._plugins.recurrent import Section, has_one_group, sections_of, view_of_state, views_of_convolution

from ._pools import Held, Place


def held_state(runner: Any, ranks: int) -> Iterator[Held]:
    pool = getattr(runner.req_to_token_pool, "mamba_pool", None)
    if pool is None:
        return
    sections = _sections(pool, runner, ranks)
    seen: Counter[tuple[int, str]] = Counter()
    for field, slots, split_axis, layer in pool._iter_transfer_state_entries():
        refuse({f"the recurrent state `{field}`": field not in ("conv", "temporal")})
        name = f"{field} {seen[layer, field]}"
        seen[layer, field] += 1
        for view in _views(field, name, slots, split_axis, sections, ranks):
            yield Held(Place(layer, Life(per_request=True)), view, slots.data_ptr())


def _views(
    field: str, name: str, slots: torch.Tensor, split_axis: int, sections: list[Section], ranks: int
) -> list[View]:
    form = str(slots.dtype).removeprefix("torch.")
    runs = slots.view(len(slots), math.prod(slots.shape[1 : 1 + split_axis]), -1).view(torch.uint8)
    if sections and field == "conv":
        return views_of_convolution(runs, sections, f"{form}, {'by token' if split_axis else 'by channel'}")
    if sections and field == "temporal":
        held_heads = slots.shape[1]
        return [view_of_state(runs, f"state ({form})", held_heads, held_heads * ranks)]
    # How the ranks divide it is unknown, so it moves only between equally many.
    return [view_of_state(runs, f"{name} ({form}, tp{ranks})", 1, ranks)]


def _sections(pool: Any, runner: Any, ranks: int) -> list[Section]:
    """There are none unless it is Mamba2, or the pool names them, as for a gated delta net and KDA."""
    convolutions = pool.mamba_cache.conv
    if len(convolutions) != 1:
        return []
    channels = convolutions[0].shape[2 + pool.conv_slice_axis]
    recurrence = pool.mamba_cache.temporal.shape[2:]
    widths = pool.conv_shard_groups
    if widths and sum(widths) == channels * ranks:
        # Any number of ranks that can split this model divides this number too.
        heads = math.gcd(*widths, recurrence[0] * ranks)
        return [Section(str(number), width // ranks, heads // ranks, heads) for number, width in enumerate(widths)]
    if any(type(module).__name__ == "MambaMixer2" for module in runner.model.modules()):
        return sections_of(channels, recurrence, ranks, has_one_group(runner.model_config.hf_text_config))
    return []
