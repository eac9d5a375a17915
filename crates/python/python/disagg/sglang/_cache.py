"""Describes a rank's pools to the library, and turns SGLang's lists of pages into the library's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from disagg import BufferTensor, Holding, KvCache, KvSlice, Model, Pages, RankGroup
from disagg._plugins.errors import refuse
from disagg._plugins.parts import Life, Part, runs_of

from ._pools import Held, Place, held_pages
from ._state import held_state

_GATHER_SECONDS = 600
# An index lies in the pages that the latents do, so its own list of pages is not needed.
_STATES = ("mamba", "swa", "dsa")


@dataclass(frozen=True)
class Source:
    """What SGLang has on one rank."""

    kv_args: Any
    """What it would give one of its own back ends."""
    runner: Any
    draft_runner: Any | None
    window_tail: int | None
    tensor: tuple[int, int]
    """The rank's place in attention's tensor parallelism, and their number."""
    dp_rank: int


@dataclass(frozen=True)
class _Entry:
    """What a rank tells the others of a buffer."""

    place: Place
    part: Part


@dataclass(frozen=True)
class _Group:
    """The buffers that share a list of pages."""

    life: Life
    pages: int


class Cache:
    def __init__(self, source: Source, ranks: RankGroup, identity: str, fingerprints: dict[str, str]) -> None:
        """Every rank of the server must make one."""
        self._page_tokens: int = source.kv_args.page_size
        self._states = [kind.value for kind in source.kv_args.state_types]
        refuse({f"a cache with the state `{state}`": state not in _STATES for state in self._states})
        held = _find(source)
        entries = _gather(held, ranks)
        # Drafts come last, so that the others have the same numbers on a server that has none.
        first_draft = 1 + max(entry.place.layer for entry in entries if not entry.place.is_draft)

        def number(place: Place) -> int:
            return place.layer + first_draft * place.is_draft

        buffers = [entry.part.buffer(number(entry.place), entry.place.life, entry.place.is_draft) for entry in entries]
        model = Model(1 + max(number(entry.place) for entry in entries), buffers)
        model = model.with_identity(identity) if identity else model.with_fingerprints(fingerprints)
        self._groups = list(dict.fromkeys(map(_group_of, held)))
        tensors = [
            BufferTensor(
                number(one.place),
                one.view.part.role,
                one.view.tensor,
                one.view.axes,
                group=self._groups.index(_group_of(one)),
                scale=one.scale,
            )
            for one in held
        ]
        holding = Holding({number(one.place) for one in held}, heads=source.tensor, dp_rank=source.dp_rank)
        self.registered = KvCache(model, tensors, holding)
        windowed = {number(one.place) for one in held if one.place.life.window}
        self._window_layers = runs_of([layer for layer in model.layers if layer in windowed])
        self._other_layers = runs_of([layer for layer in model.layers if layer not in windowed])

    def pages(self, prompt_tokens: int, first_token: int, ids: Any, state_ids: Sequence[Any] | None) -> Pages:
        """SGLang names only the pages that move, from `first_token` on. It names the states' with a prompt's end."""
        states = dict(zip(self._states, state_ids or (), strict=False))
        blocks = -(-prompt_tokens // self._page_tokens)
        tables = []
        for group in self._groups:
            if group.life.per_request:
                tables.append(np.array(states.get("mamba", ()), np.int64).flatten())
            elif group.life.window:
                tail = states.get("swa", ())
                tables.append(_table(blocks, blocks - len(tail), tail))
            else:
                tables.append(_table(blocks, first_token // self._page_tokens, ids))
        return Pages(prompt_tokens, tables)

    def slices(self, tokens: range, pages: Pages, after: Any) -> Iterator[KvSlice]:
        """A window may begin in an earlier chunk, but its pages are named only with the last."""
        areas = [(tokens, layers) for layers in self._other_layers]
        if tokens.stop == pages.tokens:
            areas += [(range(tokens.stop), layers) for layers in self._window_layers]
        for covered, layers in areas:
            yield KvSlice(tokens=covered, layers=layers, pages=pages, after=after, ready=after is None)


def _find(source: Source) -> list[Held]:
    """They must be the very tensors that SGLang's own back ends would move."""
    held = [*held_pages(source.runner, source.window_tail), *held_state(source.runner, source.tensor[1])]
    if source.draft_runner:
        has_other_pages = source.draft_runner.token_to_kv_pool.page_size != source.kv_args.page_size
        refuse({"a draft with another page size": has_other_pages})
        for one in held_pages(source.draft_runner, None):
            held.append(replace(one, place=replace(one.place, is_draft=True)))
    lists = [source.kv_args.kv_data_ptrs, *source.kv_args.state_data_ptrs]
    # An empty tensor has the address 0.
    moved = {address for addresses in lists for address in addresses if address}
    unknown = moved - {one.address for one in held}
    pool = type(source.runner.token_to_kv_pool).__name__
    refuse({f"{len(unknown)} of the tensors that SGLang moves with this model's {pool}": unknown})
    return [one for one in held if one.address in moved]


def _gather(held: list[Held], ranks: RankGroup) -> list[_Entry]:
    """Those of all pipeline stages."""
    ours = [_Entry(one.place, one.view.part) for one in held]
    gathered = ranks.all_gather(msgspec.json.encode(ours), _GATHER_SECONDS)
    entries = {entry for of_rank in gathered for entry in msgspec.json.decode(of_rank, type=list[_Entry])}
    return sorted(entries, key=lambda entry: (entry.place.is_draft, entry.place.layer, entry.part.role))


def _group_of(held: Held) -> _Group:
    return _Group(held.place.life, len(held.view.tensor))


def _table(blocks: int, first: int, ids: Any) -> Any:
    """The other blocks are holes."""
    table = np.full(blocks, -1, np.int64)
    table[first : first + len(ids)] = ids
    return table
