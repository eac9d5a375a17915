"""vLLM's cache layouts, on the host and on the GPU. The views are made as vLLM makes them, but without it."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from needs import require
from ranks import on_ranks

require("torch", "DISAGG_REQUIRE_TORCH")

import torch

import disagg
from disagg._plugins.parts import Life
from disagg.vllm._layout import HeldLayer, Layout, Table, as_pages, view_of_rows, view_of_whole_pages
from disagg.vllm._streaming import Streaming, queued_work

# Layer, block, head, token and content, from the outermost in memory.
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
BLOCKS, TOKENS, MARKER, SECONDS = 24, 75, 0xA5, 60
TORCH_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp8": torch.uint8}


@dataclass(frozen=True)
class Side:
    order: str = "LBHNC"
    block_tokens: int = 16
    kernel_tokens: int | None = None
    ranks: int = 1


@dataclass(frozen=True)
class Layer:
    name: str
    group: int
    window: int | None
    role: str = "key_value"
    dtype: str = "bf16"
    heads: int = 4
    values: int = 128
    has_rows: bool = True


def layers(windows=(None,), **changes):
    """Two layers in each group."""
    return [
        Layer(f"model.layers.{9 + index}.attn", index % len(windows), windows[index % len(windows)], **changes)
        for index in range(2 * len(windows))
    ]


class Rank:
    """One allocation, in which the groups overlay one another, since a block belongs to one of them at a time."""

    def __init__(self, model, side, rank, device):
        self.model, self.side = model, side
        heads, dtype = max(1, model[0].heads // side.ranks), TORCH_TYPES[model[0].dtype]
        first_head = rank * model[0].heads // side.ranks
        self.heads = slice(first_head, first_head + heads)
        tokens = side.kernel_tokens or side.block_tokens
        blocks = BLOCKS * side.block_tokens // tokens
        sizes = {"L": 2, "B": blocks, "H": heads, "N": tokens, "C": model[0].values * dtype.itemsize}
        memory = torch.full([sizes[axis] for axis in side.order], MARKER, dtype=torch.uint8, device=device)
        self.memory = memory.permute([side.order.index(axis) for axis in "LBHNC"])
        groups = len(model) // 2
        self.tensors = {layer.name: self.memory[at // groups].view(dtype) for at, layer in enumerate(model)}
        held = [self._held(layer) for layer in model]
        self.layout = Layout(held, [layer.layer for layer in held], (rank, side.ranks))
        self.cache = self.layout.register("test", {})
        # vLLM gives no request the first block.
        ids = 1 + torch.randperm(BLOCKS - 1, generator=torch.Generator().manual_seed(side.block_tokens + side.ranks))
        self.blocks = ids[: groups * math.ceil(TOKENS / side.block_tokens)].view(groups, -1).tolist()

    def _held(self, layer):
        pages = as_pages(self.tensors[layer.name], BLOCKS)
        if layer.has_rows:
            view = view_of_rows(pages, layer.role, layer.dtype, layer.heads, layer.values)
        else:
            view = view_of_whole_pages(pages, layer.role, layer.heads, self.side.ranks)
        return HeldLayer(layer.name, Table(layer.group, Life(layer.window), self.side.block_tokens), pages, [view])

    def places(self, layer):
        """The tokens that the layer keeps, and the indices at which a kernel finds them."""
        tokens = torch.arange(max(0, TOKENS + 1 - (layer.window or math.inf)), TOKENS)
        size, kernel_tokens = self.side.block_tokens, self.tensors[layer.name].shape[2]
        slots = torch.tensor(self.blocks[layer.group])[tokens // size] * size + tokens % size
        return tokens, (slots // kernel_tokens, slice(None), slots % kernel_tokens)

    def write(self, content):
        for layer, rows in zip(self.model, content, strict=True):
            tokens, places = self.places(layer)
            self.tensors[layer.name].view(torch.uint8)[places] = rows[tokens, self.heads]

    def check(self, content):
        for layer, rows in zip(self.model, content, strict=True):
            tokens, places = self.places(layer)
            assert torch.equal(self.tensors[layer.name].view(torch.uint8)[places], rows[tokens, self.heads])
        self.check_other_blocks()

    def check_other_blocks(self):
        others = sorted(set(range(BLOCKS)).difference(*self.blocks))
        assert (self.memory.unflatten(1, (BLOCKS, -1))[:, others] == MARKER).all()


def instance(model, side, device="cpu"):
    return [Rank(model, side, rank, device) for rank in range(side.ranks)]


def transfer(senders, receivers):
    with ExitStack() as stack:

        def start(ranks):
            started = on_ranks(len(ranks), lambda group: disagg.Transceiver(ranks[group.rank].cache, group))
            return [(rank, stack.enter_context(transceiver)) for rank, transceiver in zip(ranks, started, strict=True)]

        context, generation, sessions = start(senders), start(receivers), []
        params = context[0][1].params().with_id(1)
        for rank, transceiver in generation:
            grant = disagg.Grant(rank.layout.pages(rank.blocks, TOKENS), after=queued_work(rank.memory.device))
            sessions.append(transceiver.receive(params, grant))
        for rank, transceiver in context:
            sessions.append(transceiver.send(params, disagg.Pages(TOKENS)))
            streaming = Streaming(rank.layout, is_by_layer=True)
            for chunk in range(40), range(40, TOKENS):
                streaming.add(sessions[-1], chunk, rank.layout.pages(rank.blocks, TOKENS))
                streaming.step_written()
            sessions[-1].finish()
        for session in sessions:
            session.wait(SECONDS)


def check_transfer(model, sender, receiver, device):
    senders, receivers = instance(model, sender, device), instance(model, receiver, device)
    shape = len(model), TOKENS, model[0].heads, model[0].values * TORCH_TYPES[model[0].dtype].itemsize
    content = torch.randint(256, shape, dtype=torch.uint8, device=device)
    for rank in senders:
        rank.write(content)
    transfer(senders, receivers)
    for rank in receivers:
        rank.check(content)


@pytest.mark.parametrize("receiver", ORDERS)
@pytest.mark.parametrize("sender", ORDERS)
def test_any_memory_order_pairs_with_any(device, sender, receiver):
    check_transfer(layers(), Side(sender, ranks=2), Side(receiver), device)


CASES = {
    "split heads": (layers(), Side("LBNHC"), Side("LBHNC", ranks=4)),
    "copied heads": (layers(heads=2), Side(ranks=4), Side("BLNHC", ranks=2)),
    "block sizes": (layers(), Side(block_tokens=48), Side("LBNHC", block_tokens=32, ranks=2)),
    "kernel blocks": (layers(), Side(block_tokens=64, kernel_tokens=16), Side(block_tokens=96, kernel_tokens=32)),
    "groups": (layers(windows=(None, 20, 40)), Side("BLHNC", ranks=2), Side("LBNHC", block_tokens=32)),
    "fp8": (layers(dtype="fp8"), Side(ranks=2), Side("LBNHC")),
    "latent": (layers(role="latent", heads=1, values=576), Side(block_tokens=64, ranks=2), Side(ranks=3)),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_cache_arrives_whole(device, case):
    check_transfer(*CASES[case], device)


def test_pages_whose_tokens_are_not_in_rows_move_whole(device):
    model = layers(has_rows=False)
    senders, (receiver,) = instance(model, Side(ranks=2), device), instance(model, Side(), device)
    for rank in senders:
        rank.memory.random_()
    transfer(senders, [receiver])
    sent = torch.cat([rank.memory[:, rank.blocks[0]] for rank in senders], dim=2)
    assert torch.equal(receiver.memory[:, receiver.blocks[0]], sent)
    receiver.check_other_blocks()


@pytest.mark.parametrize(
    ("ours", "theirs", "block_tokens", "named"),
    [
        ({}, {"dtype": "fp32"}, 16, "fp32"),
        ({}, {"windows": (32,)}, 16, "window"),
        ({}, {"has_rows": False}, 16, "key_value"),
        ({"role": "key_value(1,1)"}, {"role": "key_value(1,2)"}, 16, r"key_value\(1,[12]\)"),
        ({"has_rows": False}, {"has_rows": False}, 32, "rows a page"),
    ],
)
def test_caches_that_would_be_misread_do_not_pair(ours, theirs, block_tokens, named):
    receivers = instance(layers(**theirs), Side(block_tokens=block_tokens))
    with pytest.raises(disagg.MismatchError, match=named):
        transfer(instance(layers(**ours), Side()), receivers)
