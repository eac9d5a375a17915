"""A made-up model for any of vLLM's cache specs. It shares no code with the connector.

It writes into each token's row bytes that depend on all tokens up to it, and checks every row and state that a real
kernel would read. So any wrong byte that could reach an answer fails the test.
"""

import itertools
import math
import zlib
from types import SimpleNamespace

import torch
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import MambaSpec

# What a block holds that was last used for something else.
STALE = 0xFF


class Attention(torch.nn.Module):
    """A layer as the connector meets it. One that `shuffles` keeps each page's bytes by column, and not by row."""

    def __init__(self, spec, heads, shuffles=False, **attributes):
        super().__init__()
        is_latent = not isinstance(spec, MambaSpec) and spec.head_size_v == 0
        self.shuffles = shuffles
        self.total_num_kv_heads = heads
        self.kv_cache_dtype = "fp8"
        self._k_scale = self._v_scale = torch.tensor(1.0)
        self.impl = SimpleNamespace(do_kv_cache_update=self._write_latent if is_latent else self._write)
        if is_latent:
            self.kv_lora_rank = spec.head_size // 2
        vars(self).update(attributes)

    def get_attn_backend(self):
        return SimpleNamespace(get_name=lambda: "MADE_UP")

    def _write(self, _layer, key, value, cache, slots):
        row = torch.cat([key[0], value[0]], dim=-1)
        row = row.to(torch.float8_e4m3fn if cache.itemsize == 1 else cache.dtype).view(torch.uint8)
        self.rows(cache.view(torch.uint8))[0, :, slots[0]] = row

    def _write_latent(self, latent, rotary, cache, slots, _type, _scale):
        self._write(self, latent[None], rotary, cache[:, None], slots)

    def rows(self, cache):
        """A view of bytes, with the axes (kernel block, head, token, row)."""
        if not self.shuffles:
            return cache
        _, heads, tokens, row = cache.shape
        if tokens == 1 or cache.stride(2) == row:
            return cache.as_strided(cache.shape, (*cache.stride()[:2], 1, tokens))
        return cache.as_strided(cache.shape, (cache.stride(0), 1, heads, heads * tokens))


def _bytes(name, prefixes, places):
    """A byte for each prefix and place. None is `STALE`, or zero."""
    mixed = (prefixes.view(-1, *[1] * places.ndim) + zlib.crc32(name.encode()) % 9973) * (
        2 * places + 1
    ) + places // 251
    return (mixed % 9973 % 251 + 1).to(torch.uint8)


class Rank:
    """One worker's layers."""

    def __init__(self, plan, tensors, modules, tensor_rank, tensor_ranks, deal, conv_sections, is_channels_first):
        """`deal` is this rank's place in context parallelism, their number, and the tokens that each gets in turn.

        `conv_sections` has each section's channels in the whole model, and whether every rank has them all.
        """
        self.plan, self.tensors, self.modules = plan, tensors, modules
        self._rank, self._ranks, self._deal = tensor_rank, tensor_ranks, deal
        self._conv_sections, self._is_channels_first = conv_sections, is_channels_first
        self.unchecked = set()
        """Layers that the prefill does not have."""
        for tensor in tensors.values():
            tensor.view(torch.uint8).fill_(STALE)

    def pages(self, name):
        return self.tensors[name].view(torch.uint8).unflatten(0, (self.plan.num_blocks, -1))

    def prepare(self, step):
        """What vLLM's runner does to blocks before a step."""
        for name in self.tensors:
            self.pages(name)[step.new_block_ids_to_zero or []] = 0
        for copy, name in itertools.product(step.kv_cache_block_copies or [], self.tensors):
            self.pages(name)[copy[1]] = self.pages(name)[copy[0]]

    def layers(self):
        """Each layer's name, with its group's number."""
        groups = self.plan.kv_cache_groups
        return [(name, number) for number, group in enumerate(groups) for name in group.layer_names]

    def run_layer(self, name, number, request, tokens, span, table):
        group = self.plan.kv_cache_groups[number]
        prefixes = torch.tensor(
            list(itertools.accumulate(tokens, lambda state, token: (state * 31 + token + 1) % 9973))
        )
        if isinstance(group.kv_cache_specs[name], MambaSpec):
            is_right = self._run_state(name, group, prefixes, span, table)
        else:
            is_right = self._run_rows(name, group, prefixes, span, torch.tensor(table))
        assert is_right or name in self.unchecked, f"{request} reads wrong bytes in {name}, before token {span.start}"

    def _run_rows(self, name, group, prefixes, span, table):
        spec, policy, module = group.kv_cache_specs[name], group.manager_config.params, self.modules[name]
        rows = module.rows(self.tensors[name].view(torch.uint8))
        ratio = spec.tokens_per_state
        block_rows = spec.block_size // ratio
        is_ring = issubclass(group.manager_cls, CircularBufferManager)
        oldest = 0
        if is_ring:
            oldest = span.start - span.start % block_rows
        elif hasattr(policy, "sliding_window"):
            oldest = max(0, span.start + 1 - policy.sliding_window)
        elif hasattr(policy, "attention_chunk_size"):
            oldest = span.start - span.start % policy.attention_chunk_size

        entries = torch.arange(oldest // ratio, span.stop // ratio)
        rank, ranks, run = self._deal if group.dcp_sharded else (0, 1, 1)
        entries = entries[entries // run % ranks == rank]
        local = entries // (run * ranks) * run + entries % run
        blocks = table[torch.zeros_like(local) if is_ring else local // block_rows]
        is_new = entries >= span.start // ratio
        slots = blocks * block_rows + local % block_rows
        places = slots // rows.shape[2], slots % rows.shape[2]

        total = 1 if spec.head_size_v == 0 else module.total_num_kv_heads
        heads = self._rank * total // self._ranks + torch.arange(rows.shape[1])
        expected = _bytes(
            name, prefixes[(entries + 1) * ratio - 1], heads[:, None] * 4099 + torch.arange(rows.shape[3])
        )
        # A DFlash draft has blocks only for the end of each chunk.
        is_read = ~is_new & ((blocks != 0) | ("DFlash" not in group.manager_cls.__name__))
        is_right = torch.equal(rows[places[0][is_read], :, places[1][is_read]], expected[is_read])
        if self.plan.needs_kv_cache_zeroing and not is_ring and len(blocks):
            is_right &= not (self.pages(name)[blocks[blocks != 0].unique()] == STALE).any()
        is_written = is_new & (entries >= span.stop - block_rows) if is_ring else is_new
        rows[places[0][is_written], :, places[1][is_written]] = expected[is_written]
        return is_right

    def _run_state(self, name, group, prefixes, span, table):
        spec, pages = group.kv_cache_specs[name], self.pages(name).flatten(1)
        places = self._places_in_state(spec)

        def slot(tokens):
            return pages[table[(tokens - 1) // group.block_size], : len(places)]

        before, after = _bytes(name, prefixes[[span.start - 1, span.stop - 1]], places)
        is_right = span.start == 0 or torch.equal(slot(span.start), before)
        slot(span.stop).copy_(after)
        return is_right

    def _places_in_state(self, spec):
        """For each byte of this rank's page, a number that is the same under any tensor parallelism."""
        rank, ranks = (0, 1) if spec.tp_replicated else (self._rank, self._ranks)
        states = []
        for number, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
            values = rank * math.prod(shape) + torch.arange(math.prod(shape))
            if number == 0 and self._conv_sections and not spec.tp_replicated:
                sections = [
                    at * 100_000 + (torch.arange(size) if is_copied else torch.arange(size).chunk(ranks)[rank])
                    for at, (size, is_copied) in enumerate(self._conv_sections)
                ]
                values = torch.cat(sections)[:, None] * 16 + torch.arange(shape[self._is_channels_first])
                values = (values if self._is_channels_first else values.T).flatten()
            states.append((values[:, None] * 4 + torch.arange(dtype.itemsize) + number).flatten())
        return torch.cat(states)
