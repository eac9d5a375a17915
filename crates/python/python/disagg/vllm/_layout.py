"""Describes vLLM's cache tensors and block tables to the transceiver. It needs no vLLM, so any host can test it."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from disagg import BufferTensor, DType, Holding, KvCache, Model, Pages
from disagg._plugins.parts import Life, Part, View

BlockTables = Sequence[Sequence[int]]
"""A request's block ids, for each of vLLM's cache groups."""

_NULL_BLOCK = 0


@dataclass(frozen=True)
class Layer:
    """One layer's cache, in terms that are the same on every rank."""

    name: str
    life: Life
    parts: tuple[Part, ...]
    is_draft: bool = False


@dataclass(frozen=True)
class Deal:
    """Context parallelism gives this rank the `rank`th of every `ranks` runs of tokens. A block holds `runs` of them."""

    rank: int = 0
    ranks: int = 1
    runs: int = 1


@dataclass(frozen=True)
class Table:
    """How some layers read one of vLLM's block tables."""

    group: int
    life: Life
    block_tokens: int
    """The tokens of the prompt that one entry stands for, on all context-parallel ranks together."""
    deal: Deal = Deal()

    def pages(self, tables: BlockTables, tokens: int) -> list[int | None]:
        """The transceiver's block list for a prompt of `tokens`. The table may lack that prompt's later blocks."""
        blocks = [None if block == _NULL_BLOCK else block for block in tables[self.group]]
        if self.life.per_request:
            last = (tokens - 1) // self.block_tokens
            return blocks[last : last + 1]
        rank, ranks, runs = self.deal.rank, self.deal.ranks, self.deal.runs
        if ranks > 1:
            ours = [block and block * runs + run for block in blocks for run in range(runs)]
            blocks = [None] * (len(ours) * ranks)
            blocks[rank::ranks] = ours
        tokens_in_rows = tokens - tokens % (self.life.compress or 1)
        return blocks[: math.ceil(tokens_in_rows * ranks * runs / self.block_tokens)]

    def loaded_blocks(self, tables: BlockTables, tokens: range) -> list[int]:
        """vLLM's blocks that hold some of `tokens`."""
        blocks = tables[self.group][tokens.start // self.block_tokens : math.ceil(tokens.stop / self.block_tokens)]
        return [block for block in blocks if block != _NULL_BLOCK]


@dataclass(frozen=True)
class HeldLayer:
    """One layer's cache on this rank."""

    name: str
    table: Table
    pages: torch.Tensor
    """Bytes, with the axes (block, kernel block, head, token, row) in any memory order."""
    views: list[View]
    is_draft: bool = False

    @property
    def layer(self) -> Layer:
        return Layer(self.name, self.table.life, tuple(view.part for view in self.views), self.is_draft)


class Layout:
    """This rank's layers, among those of the whole model."""

    def __init__(self, held: Iterable[HeldLayer], layers: Iterable[Layer], tensor_parallel: tuple[int, int]) -> None:
        self.held = {layer.name: layer for layer in held}
        # Drafts come last, so that the others have the same numbers on a server that has none.
        self.layers = sorted(set(layers), key=lambda layer: (layer.is_draft, _natural_order(layer.name)))
        self.numbers = {layer.name: number for number, layer in enumerate(self.layers)}
        self.device = next(iter(self.held.values())).pages.device
        self._tensor_parallel = tensor_parallel
        self._tables = list(dict.fromkeys(layer.table for layer in self.held.values()))

    def register(self, identity: str, fingerprints: dict[str, str]) -> KvCache:
        buffers = [
            part.buffer(number, layer.life, layer.is_draft)
            for number, layer in enumerate(self.layers)
            for part in layer.parts
        ]
        model = Model(len(self.layers), buffers).with_identity(identity).with_fingerprints(fingerprints)
        tensors = [
            BufferTensor(
                self.numbers[layer.name],
                view.part.role,
                view.tensor,
                view.axes,
                group=self._tables.index(layer.table),
                opaque=view.opaque,
            )
            for layer in self.held.values()
            for view in layer.views
        ]
        return KvCache(model, tensors, self._holding())

    def pages(self, tables: BlockTables, tokens: int) -> Pages:
        return Pages(tokens, [table.pages(tables, tokens) for table in self._tables])

    def clear_unloaded(self, tables: BlockTables, tokens: range) -> None:
        """Zeroes what a load of `tokens` may leave unwritten in its blocks.

        A block may have held state of another type, which would read as NaN. vLLM leaves it to a load to clear that.
        """
        loaded = {table: table.loaded_blocks(tables, tokens) for table in self._tables if not table.life.per_request}
        unloaded: list[torch.Tensor] = []
        for layer in self.held.values():
            blocks = loaded.get(layer.table)
            if blocks and layer.is_draft:
                # The sender may have no draft.
                layer.pages.index_fill_(0, torch.tensor(blocks).to(self.device, non_blocking=True), 0)
            elif blocks:
                unloaded += [layer.pages[block] for block in {blocks[0], blocks[-1]}]
        if unloaded:
            torch._foreach_zero_(unloaded)

    def _holding(self) -> Holding:
        deal = max((table.deal for table in self._tables), key=lambda deal: deal.ranks)
        numbers = [self.numbers[name] for name in self.held]
        holding = Holding(numbers, heads=self._tensor_parallel, blocks=(deal.rank, deal.ranks))
        return holding.keep_whole(
            self.numbers[name] for name, layer in self.held.items() if layer.table.deal.ranks < deal.ranks
        )


def as_pages(tensor: torch.Tensor, blocks: int) -> torch.Tensor:
    """`HeldLayer.pages`, of vLLM's tensor of kernel blocks."""
    return torch.unflatten(tensor.view(torch.uint8), 0, (blocks, -1))


def view_of_rows(pages: torch.Tensor, role: str, dtype: DType, heads: int, values: int, runs: int = 1) -> View:
    """Each token's values lie in its own row, so any block size and memory order can take them.

    With several `runs` in a block, it raises `RuntimeError` unless the runs of all blocks are evenly spaced.
    """
    part = Part(role, dtype, heads, values)
    if runs == 1:
        return View(part, pages, "BSHND")
    by_token = pages.transpose(2, 3)
    return View(part, by_token.view(len(pages) * runs, -1, *by_token.shape[3:]), "BNHD")


def view_of_whole_pages(pages: torch.Tensor, role: str, heads: int | None, ranks: int) -> View:
    """The tokens of a kernel's block lie in some order of its own. `heads` is `None` if tensor parallelism's does too."""
    _, _, held_heads, tokens, row = pages.shape
    role += f", {tokens} rows a page"
    has_tokens_together = tokens == 1 or pages.stride(3) == row
    if not has_tokens_together:
        by_token = pages.transpose(2, 3).view(*pages.shape[:2], 1, tokens, held_heads * row)
        return View(Part(f"{role}, by token, tp{ranks}", "byte", ranks, held_heads * row), by_token, "BSHND", True)
    if heads is None:
        return View(Part(f"{role}, tp{ranks}", "byte", held_heads * ranks, row), pages, "BSHND", True)
    return View(Part(role, "byte", heads, row), pages, "BSHND", True)


def view_of_ring(whole_pages: View) -> View:
    """A ring's one page moves whole, since which of its rows are live depends on the prompt's length."""
    part, slots = whole_pages.part, whole_pages.tensor.squeeze(1).flatten(2)
    return View(Part(part.role, "byte", part.heads, slots.shape[2]), slots, "BHD")


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
