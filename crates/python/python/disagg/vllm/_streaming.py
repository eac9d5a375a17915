"""Sends the tokens that a step computes, layer by layer as the model gets to them."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

import torch

from disagg import Error, KvSlice, Pages, TxSession
from disagg._plugins.parts import runs_of

from ._layout import Layout

# A slice costs the model's thread about 0.1 ms, so it should be one that the link needs longer for.
_LEAST_SLICE_BYTES = 16 << 20
_LEAST_MAPPED_SLICE_BYTES = 256 << 20
# Far more steps than an engine has under way.
_MOST_STEPS_REMEMBERED = 64


@dataclass
class _Chunk:
    session: TxSession
    tokens: range
    pages: Pages


class Streaming:
    def __init__(self, layout: Layout, is_by_layer: bool) -> None:
        """Unless `is_by_layer`, a step's tokens all go at its end."""
        self._layout = layout
        self._is_by_layer = is_by_layer
        self.is_mapped = False
        """Whether the last request was written straight into its receiver's memory."""
        self._token_bytes = {
            name: layer.pages[0].numel() / layer.table.block_tokens for name, layer in layout.held.items()
        }
        self._has_draft = any(layer.is_draft for layer in layout.held.values())
        self.step: int | None = None
        self._ends_of_steps: OrderedDict[int, torch.cuda.Event | None] = OrderedDict()
        self._chunks: list[_Chunk] = []
        self._tokens = 0
        self._unsent: set[str] = set()
        self._written: set[str] = set()
        self._written_bytes = 0.0

    def send_computed(self, session: TxSession, pages: Pages, step: int | None) -> None:
        """Sends all of a request whose last step has given its token, without waiting for the steps queued since."""
        if not self._has_draft:
            session.send(KvSlice(pages=pages, ready=True))
            return
        # A draft model writes its cache after the token has left.
        end = None if step is None else self._ends_of_steps.get(step)
        session.send(KvSlice(pages=pages, after=end or queued_work(self._layout.device)))

    def add(self, session: TxSession, tokens: range, pages: Pages) -> None:
        self._chunks.append(_Chunk(session, tokens, pages))
        self._tokens += len(tokens)
        self._unsent = set(self._layout.held)

    def layer_written(self, name: str) -> None:
        """vLLM says this only of attention layers, and not within a CUDA graph."""
        if name not in self._unsent or name in self._written or not self._is_by_layer:
            return
        self._written.add(name)
        self._written_bytes += self._tokens * self._token_bytes[name]
        if self._written_bytes < (_LEAST_MAPPED_SLICE_BYTES if self.is_mapped else _LEAST_SLICE_BYTES):
            return
        if not (self._layout.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._send(self._written)

    def step_written(self) -> None:
        if self._unsent:
            self._send(self._unsent)
        self._chunks.clear()
        self._tokens = 0
        if self._has_draft and self.step is not None:
            self._ends_of_steps[self.step] = queued_work(self._layout.device)
            if len(self._ends_of_steps) > _MOST_STEPS_REMEMBERED:
                self._ends_of_steps.popitem(last=False)

    def _send(self, names: set[str]) -> None:
        written = queued_work(self._layout.device)
        runs = runs_of(sorted(self._layout.numbers[name] for name in names))
        for chunk, layers in itertools.product(self._chunks, runs):
            try:
                chunk.session.send(KvSlice(tokens=chunk.tokens, layers=layers, pages=chunk.pages, after=written))
            except Error as error:
                chunk.session.abort(error)
        self._unsent = self._unsent - names
        self._written = set()
        self._written_bytes = 0


def queued_work(device: torch.device) -> torch.cuda.Event | None:
    """Fires once the kernels so far have ended. On the host they have."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
