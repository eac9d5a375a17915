"""Prefills a Hugging Face model in one process and decodes in another, and checks the tokens against one process's.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/transformers/divided.py

Each process keeps a paged cache in tensors of its own, and the two differ in block size and memory order.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

import disagg
from disagg import fingerprints

CAPACITY_TOKENS = 4096
ROLES = ("key", "value")
WORKFLOWS = ("context-first", "generation-first", "sync")
PROMPTS = ["Hello", "The capital of France is", "Count with me: " + ", ".join(map(str, range(1, 60)))]
CONTEXT, GENERATION = 0, 1


class PagedCache:
    """A tensor for each layer's keys, and one for its values."""

    def __init__(self, model: Any, block_tokens: int, axes: str) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.block_tokens, self.blocks = block_tokens, CAPACITY_TOKENS // block_tokens
        sizes = {"B": self.blocks, "H": heads, "N": block_tokens, "D": head_size}

        def pool() -> torch.Tensor:
            memory = torch.empty([sizes[axis] for axis in axes], dtype=model.dtype, device=model.device)
            return memory.permute([axes.index(axis) for axis in "BNHD"])

        self.pools = [(pool(), pool()) for _ in range(config.num_hidden_layers)]
        dtype: disagg.DType = "bf16" if model.dtype == torch.bfloat16 else "fp32"
        tensors = [
            disagg.BufferTensor(layer, role, tensor, "BNHD")
            for layer, pair in enumerate(self.pools)
            for role, tensor in zip(ROLES, pair, strict=True)
        ]
        # With these, a peer that has loaded another model of the same shape is refused.
        loaded = fingerprints.of_config(config.to_dict()) | fingerprints.of_weights(model.named_parameters())
        described = disagg.Model.attention(len(self.pools), heads, head_size, dtype).with_fingerprints(loaded)
        self.registered = disagg.KvCache(described, tensors)

    def allocate(self, tokens: int) -> disagg.Pages:
        """One request runs at a time, and is released before the next, so all blocks are free."""
        return disagg.Pages(tokens, [random.sample(range(self.blocks), -(-tokens // self.block_tokens))])

    def write(self, pages: disagg.Pages, layer: int, *states: torch.Tensor) -> None:
        for pool, state in zip(self.pools[layer], states, strict=True):
            pool[self._places(pages)] = state[0].transpose(0, 1)

    def read(self, pages: disagg.Pages) -> DynamicCache:
        cache = DynamicCache()
        for layer, pair in enumerate(self.pools):
            keys, values = (pool[self._places(pages)].transpose(0, 1)[None].contiguous() for pool in pair)
            cache.update(keys, values, layer)
        return cache

    def _places(self, pages: disagg.Pages) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.arange(pages.tokens)
        return torch.tensor(pages.blocks[0])[tokens // self.block_tokens], tokens % self.block_tokens


class Engine:
    def __init__(self, model: Any, block_tokens: int, axes: str) -> None:
        self.model, self.cache = model, PagedCache(model, block_tokens, axes)
        self.transceiver = disagg.KvCacheTransceiver(disagg.Transceiver(self.cache.registered))
        self.computed_tokens = 0

    def step(self, tokens: list[int], cache: DynamicCache) -> int:
        self.computed_tokens += len(tokens)
        logits = self.model(torch.tensor([tokens], device=self.model.device), past_key_values=cache).logits
        return int(logits[0, -1].argmax())

    def decode(self, first_token: int, cache: DynamicCache, count: int) -> list[int]:
        tokens = [first_token]
        while len(tokens) < count:
            tokens.append(self.step(tokens[-1:], cache))
        return tokens

    def stream(self) -> torch.cuda.Stream | None:
        """What a slice or a grant must wait for."""
        return torch.cuda.current_stream() if self.model.device.type == "cuda" else None


def watched_cache(on_layer: Callable[[int, torch.Tensor, torch.Tensor], None]) -> DynamicCache:
    cache = DynamicCache()
    update = cache.update

    def watched_update(keys: torch.Tensor, values: torch.Tensor, layer: int, *more: Any, **named: Any) -> Any:
        on_layer(layer, keys, values)
        return update(keys, values, layer, *more, **named)

    vars(cache)["update"] = watched_update
    return cache


def route(params: disagg.RequestParams | None = None) -> disagg.RequestParams:
    """Stands in for the router, which passes the context side's parameters on."""
    message: list[Any] = [params]
    dist.broadcast_object_list(message, CONTEXT)
    return disagg.RequestParams(message[0].to_dict())


def prefill(engine: Engine, request_id: int, prompt: list[int], workflow: str) -> None:
    transceiver, pages = engine.transceiver, engine.cache.allocate(len(prompt))
    params = transceiver.get_disaggregated_params().with_id(request_id)
    if workflow == "generation-first":
        params = route(params.generation_first())
    request = disagg.Request.context(params, len(prompt))
    transceiver.prepare_context_requests([request])
    while request.state == "context_wait_scheduler":
        transceiver.prepare_context_requests([request])

    def send_layer(layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        engine.cache.write(pages, layer, keys, values)
        transceiver.respond_and_send_async(request, disagg.KvSlice(layers=layer, pages=pages, after=engine.stream()))

    request.aux = disagg.Aux([engine.step(prompt, watched_cache(send_layer))])
    transceiver.respond_and_send_async(request, disagg.KvSlice(tokens=range(0), pages=pages, last=True))
    if workflow != "generation-first":
        route(request.params)
    while request_id not in transceiver.check_context_transfer_status(1).released:
        pass
    if request.error:
        raise request.error


def generate(engine: Engine, prompt_tokens: int, workflow: str, count: int) -> list[int]:
    transceiver, pages = engine.transceiver, engine.cache.allocate(prompt_tokens)
    request, grant = disagg.Request.generation(route()), disagg.Grant(pages, after=engine.stream())
    if workflow == "sync":
        transceiver.request_and_receive_sync(request, grant)
    else:
        transceiver.request_and_receive_async(request, grant)
        while request.id not in transceiver.check_gen_transfer_status(1).released:
            pass
    if request.error:
        raise request.error
    return engine.decode(request.aux.first_tokens[0], engine.cache.read(pages), count)


def load(arguments: argparse.Namespace) -> tuple[Any, list[list[int]]]:
    """The model and the prompts."""
    on_gpu = arguments.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if arguments.seed is None:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
        return model.eval(), AutoTokenizer.from_pretrained(arguments.model)(PROMPTS).input_ids
    torch.manual_seed(arguments.seed)
    config = AutoConfig.from_pretrained(arguments.model)
    prompts = [torch.randint(config.vocab_size, [tokens]).tolist() for tokens in (1, 47, 1000)]
    with torch.device(arguments.device):
        draw: Callable[..., Any] = AutoModelForCausalLM.from_config
        return draw(config, dtype=dtype).eval(), prompts


# With fused attention on a GPU, even two undivided runs can give different tokens.
@sdpa_kernel(SDPBackend.MATH)
@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--seed", type=int, help="draw the weights and prompts, so that a config.json is enough")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    (model, prompts), is_context = load(arguments), dist.get_rank() == CONTEXT
    engine = Engine(model, 16, "BHND") if is_context else Engine(model, 24, "BNHD")
    all_same = True
    for index, prompt in enumerate(prompts):
        if not is_context:
            cache = DynamicCache()
            undivided = engine.decode(engine.step(prompt, cache), cache, arguments.tokens)
        # A prefill that nobody claims lasts only for a lease.
        dist.barrier()
        for request_id, workflow in enumerate(WORKFLOWS, index * len(WORKFLOWS)):
            if is_context:
                prefill(engine, request_id, prompt, workflow)
                continue
            engine.computed_tokens = 0
            tokens = generate(engine, len(prompt), workflow, arguments.tokens)
            all_same &= tokens == undivided
            report = {"workflow": workflow, "prompt_tokens": len(prompt), "computed_here": engine.computed_tokens}
            print(json.dumps(report | {"tokens": tokens, "same_as_undivided": tokens == undivided}), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())
