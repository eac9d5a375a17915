"""Ranks with SGLang's real pools and no model. What each byte should be is worked out here, from the whole model's."""

import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from ranks import on_ranks
from sglang.srt.configs.mamba_utils import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateShape,
)
from sglang.srt.disaggregation.utils import MetadataBuffers
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MambaPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.static_kv_storage import _static_state_entries
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context, get_parallel

from disagg import Transceiver
from disagg.sglang._aux import AuxRows
from disagg.sglang._cache import Cache, Source
from disagg.sglang._manager import Manager
from disagg.sglang._rank import Rank

LAYERS, HEADS, WINDOW_HEADS, DRAFT_HEADS, STATE_HEADS = 4, 4, 2, 2, 8
SLOTS, WINDOW_TAIL = 512, 41
PROMPT = list(range(100, 250))
UNTOUCHED = 0xEE


class MambaMixer2(torch.nn.Module):
    """The real one needs a process group. Only its name is read."""


@dataclass(frozen=True)
class Shape:
    kind: str = "mha"
    page: int = 16
    dtype: torch.dtype = torch.bfloat16
    tp: int = 1
    dp: int = 1
    pp: int = 1
    scale: float | None = None
    has_draft: bool = False
    groups: int = 4
    top_logprobs: int = 128


@dataclass(frozen=True)
class Rows:
    """Some of a rank's memory as bytes, and what a prefill writes there."""

    keeps: str
    """`all` and `window` have the axes page and token, `state` has slots, and `draft` is like `all`."""
    memory: torch.Tensor
    content: torch.Tensor


def noise(name, *shape):
    return torch.from_numpy(np.random.default_rng(zlib.crc32(repr(name).encode())).integers(0, 200, shape, np.uint8))


def share(whole, axis, tp_rank, tp):
    """With more ranks than heads, neighbours hold the same head."""
    heads = whole.shape[axis]
    return whole.narrow(axis, tp_rank * heads // tp, max(heads // tp, 1))


class Pools:
    """One rank's."""

    def __init__(self, shape, device, layers, tp_rank):
        self.shape, self.device, self.layers, self.tp_rank = shape, device, layers, tp_rank
        self.rows = []
        self.mamba = None
        self.target = getattr(self, f"_{shape.kind}")()
        self.draft = None
        if shape.has_draft and layers.stop == LAYERS:
            self.draft = self._attention(range(1), DRAFT_HEADS, "draft")
        for rows in self.rows:
            rows.memory.fill_(UNTOUCHED)

    def source(self, dp_rank):
        state = _static_state_entries(
            self.target, draft_token_to_kv_pool=self.draft, total_kv_layers=4, state_pool=None
        )
        kv_args = SimpleNamespace(
            page_size=self.shape.page,
            kv_data_ptrs=[
                ptr for pool in (self.target, self.draft) if pool for ptr in pool.get_contiguous_buf_infos()[0]
            ],
            state_types=[entry.state_type for entry in state.wire_entries],
            state_data_ptrs=[state.regions[entry.sub_pool].ptrs for entry in state.wire_entries],
        )
        draft = self.draft and self._runner(self.draft, DRAFT_HEADS)
        window_tail = WINDOW_TAIL if self.shape.kind == "window" else None
        return Source(
            kv_args, self._runner(self.target, HEADS), draft, window_tail, (self.tp_rank, self.shape.tp), dp_rank
        )

    def _runner(self, pool, heads):
        modules = [RadixAttention(1, 16, 1.0, 1, layer) for layer in self.layers]
        for module in modules:
            module.k_scale_float = module.v_scale_float = self.shape.scale
        if self.shape.kind == "mamba2":
            modules.append(MambaMixer2())
        config = SimpleNamespace(
            get_total_num_kv_heads=lambda: heads,
            get_swa_num_kv_heads=lambda ranks: WINDOW_HEADS // ranks,
            hf_text_config=SimpleNamespace(n_groups=self.shape.groups),
        )
        requests = SimpleNamespace(mamba_pool=self.mamba)
        model = torch.nn.ModuleList(modules)
        return SimpleNamespace(token_to_kv_pool=pool, req_to_token_pool=requests, model=model, model_config=config)

    def _held(self, heads):
        return max(heads // self.shape.tp, 1)

    def _common(self, layers):
        return {
            "layer_num": len(layers),
            "start_layer": layers.start,
            "device": self.device,
            "enable_memory_saver": False,
        }

    def _add(self, keeps, name, paged, heads):
        """`paged` has the axes page, token, head and value."""
        memory = paged.view(torch.uint8)
        whole = noise((keeps, name), len(PROMPT), heads, memory.shape[-1])
        self.rows.append(Rows(keeps, memory, share(whole, 1, self.tp_rank, self.shape.tp)))

    def _add_layer(self, keeps, pool, layer, heads, roles=("key", "value")):
        for role in roles:
            tensor = getattr(pool, f"get_{role}_buffer")(layer)
            self._add(keeps, (layer, role), tensor.unflatten(0, (-1, self.shape.page)), heads)

    def _attention(self, layers, heads, keeps="all"):
        page, dtype = self.shape.page, self.shape.dtype
        pool = MHATokenToKVPool(SLOTS, page, dtype, self._held(heads), 16, v_head_dim=8, **self._common(layers))
        for layer in layers:
            self._add_layer(keeps, pool, layer, heads)
        return pool

    def _mha(self):
        return self._attention(self.layers, HEADS)

    def _mla(self):
        pool = MLATokenToKVPool(SLOTS, self.shape.page, self.shape.dtype, 32, 8, **self._common(self.layers))
        for layer in self.layers:
            self._add_layer("all", pool, layer, 1, ["key"])
        return pool

    def _sparse(self):
        """Layer 2 reuses the tokens that layer 1 has picked, and so has no index."""
        width = 656 if self.shape.dtype.itemsize == 1 else 576
        keys = {"index_head_dim": 128, "kv_cache_dim": width, "skip_topk_layers": [at == 2 for at in self.layers]}
        pool = DSATokenToKVPool(SLOTS, 64, 512, self.shape.dtype, 64, **self._common(self.layers), **keys)
        for layer in self.layers:
            self._add_layer("all", pool, layer, 1, ["key"])
            if layer != 2:
                pages = pool.get_index_k_with_scale_buffer(layer)
                self._add("all", (layer, "index"), pages[:, : 64 * 128].unflatten(1, (64, 1, 128)), 1)
                self._add("all", (layer, "scale"), pages[:, 64 * 128 :].unflatten(1, (64, 1, 4)), 1)
        return pool

    def _window(self):
        windowed, full = list(self.layers[0::2]), list(self.layers[1::2])
        keys = {"swa_head_num": self._held(WINDOW_HEADS), "swa_head_dim": 32, "swa_v_head_dim": 32}
        page, dtype = self.shape.page, self.shape.dtype
        pool = SWAKVPool(SLOTS, SLOTS // 2, page, dtype, self._held(HEADS), 16, windowed, full, self.device, **keys)
        for layer in windowed:
            self._add_layer("window", pool, layer, WINDOW_HEADS)
        for layer in full:
            self._add_layer("all", pool, layer, HEADS)
        return pool

    def _mamba2(self):
        return self._mamba_like([(STATE_HEADS, 4), (self.shape.groups, 8), (self.shape.groups, 8)])

    def _unknown_state(self):
        return self._mamba2()

    def _delta_net(self):
        return self._mamba_like([(4, 8), (4, 8), (STATE_HEADS, 4)], conv_shard_groups=[32, 32, 32])

    def _mamba_like(self, sections, **keys):
        sizes = {"intermediate_size": 32, "num_heads": STATE_HEADS, "head_dim": 4, "state_size": 8, "conv_kernel": 4}
        shape = Mamba2StateShape.create(tp_world_size=self.shape.tp, n_groups=self.shape.groups, **sizes, **keys)
        return self._hybrid(Mamba2CacheParams(shape=shape, layers=[0, 2]), sections)

    def _kda(self):
        shape = KimiLinearStateShape.create(tp_world_size=self.shape.tp, num_heads=STATE_HEADS, head_dim=4)
        return self._hybrid(KimiLinearCacheParams(shape=shape, layers=[0, 2]), [(STATE_HEADS, 4)] * 3)

    def _hybrid(self, params, sections):
        """`sections` are the heads of each part of the convolution in the whole model, and the channels of one."""
        recurrent, full = list(self.layers[0::2]), list(self.layers[1::2])
        keys = {"size": 6, "spec_state_size": 6, "mamba_layer_ids": recurrent, "device": self.device}
        self.mamba = MambaPool(cache_params=params, **keys)
        page, dtype = self.shape.page, self.shape.dtype
        pool = HybridLinearKVPool(SLOTS, dtype, page, self._held(HEADS), 16, full, self.device, self.mamba)
        for layer in full:
            self._add_layer("all", pool, layer, HEADS)
        state, tp = self.mamba.mamba_cache, self.shape.tp
        for index, layer in enumerate(recurrent):
            wholes = [noise((layer, number), *section, 3, 2) for number, section in enumerate(sections)]
            content = torch.cat([share(whole, 0, self.tp_rank, tp).flatten(0, 1) for whole in wholes])
            memory = state.conv[0][index].view(torch.uint8).unflatten(-1, (-1, 2))
            self.rows.append(Rows("state", memory.transpose(1, 2) if self.shape.kind == "kda" else memory, content))
            memory = state.temporal[index].view(torch.uint8)
            whole = noise((layer, "state"), STATE_HEADS, *memory.shape[2:])
            self.rows.append(Rows("state", memory, share(whole, 0, self.tp_rank, tp)))
        return pool


class Server:
    """Its ranks go by pipeline stage, then attention-DP group, then tensor rank. It has pages for one prompt."""

    def __init__(self, shape, device):
        places = list(np.ndindex(shape.pp, shape.dp, shape.tp))
        stages = [range(stage * LAYERS // shape.pp, (stage + 1) * LAYERS // shape.pp) for stage in range(shape.pp)]
        with get_context().override_server_args(), get_parallel().override(attn_dcp_size=1):
            pools = [Pools(shape, device, stages[stage], tp_rank) for stage, _, tp_rank in places]
            sources = [of_rank.source(dp_rank) for of_rank, (_, dp_rank, _) in zip(pools, places, strict=True)]

        def start(group):
            source = sources[group.rank]
            cache = Cache(source, group, "model", {})
            hidden = 64 if shape.has_draft else 16
            metadata = MetadataBuffers(4, hidden, torch.float32, 16, shape.top_logprobs)
            manager = Manager.__new__(Manager)
            manager.prefill_info_table, manager.granted, manager.kv_args = {}, {}, source.kv_args
            manager.rank = Rank(Transceiver(cache.registered, group), cache, AuxRows(metadata), None, None)
            return SimpleNamespace(
                manager=manager, rows=pools[group.rank].rows, metadata=metadata, dp_rank=source.dp_rank
            )

        self.shape = shape
        self.ranks = on_ranks(len(places), start)
        self.address = self.ranks[0].manager.rank.transceiver.params().to_dict()["ctx_info_endpoint"]
        random = np.random.default_rng(shape.page + shape.tp)
        blocks = -(-len(PROMPT) // shape.page)
        self.pages = 1 + random.permutation(SLOTS // shape.page)[:blocks].astype(np.int32)
        self.window_pages = 1 + random.permutation(SLOTS // 2 // shape.page)[:blocks]
        self.state_slot = 1 + shape.tp % 5

    def group(self, dp_rank):
        return [rank for rank in self.ranks if rank.dp_rank == dp_rank]

    def state_ids(self, cached=0):
        """As SGLang's schedulers list them."""
        window_start = max(cached, len(PROMPT) - WINDOW_TAIL) // self.shape.page
        ids = {
            "mamba": [np.array(self.state_slot)],
            "swa": self.window_pages[window_start:],
            "dsa": self.pages[cached // self.shape.page :],
        }
        return [ids[kind.value] for kind in self.ranks[0].manager.kv_args.state_types]

    def write(self, rows, memory, tokens):
        """Puts the content of `tokens` into `memory`, which is shaped like that of `rows`."""
        if rows.keeps == "state":
            if tokens.stop == len(PROMPT):
                memory[self.state_slot] = rows.content.to(memory.device)
            return
        pages = self.window_pages if rows.keeps == "window" else self.pages
        at = np.arange(tokens.start, tokens.stop)
        page_of_token = torch.from_numpy(pages[at // self.shape.page]).long()
        memory[page_of_token, torch.from_numpy(at % self.shape.page)] = rows.content[at].to(memory.device)

    def shutdown(self):
        for rank in self.ranks:
            rank.manager.rank.transceiver.shutdown()
