"""Moves a real model's cache between two hosts at the default settings, beside one plain socket.

    scripts/shaped-link.sh python benches/python/real_cache.py 10.0.0.1 10.0.0.2

The arguments are the addresses of ranks 0 and 1, and RANK says which this is. Rank 1 checks every byte, and prints.
"""

import hashlib
import os
import socket
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import disagg

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = Path(__file__).parents[2] / "docs"
TOKENS, BLOCK_TOKENS, REQUESTS = 4096, 16, 5
GROUP_PORT, SOCKET_PORT = 7398, 7399
PATIENCE = 600


def prefill(pools: torch.Tensor) -> None:
    library: Any = transformers
    text = "".join(page.read_text() for page in sorted(MANUAL.glob("*.md")))
    tokens = library.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    model = library.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    with torch.inference_mode():
        layers = model(tokens[:, :TOKENS], use_cache=True).past_key_values.layers
    for of_layer, layer in zip(pools, layers, strict=True):
        for pool, states in zip(of_layer, (layer.keys, layer.values), strict=True):
            pool.copy_(states[0].unflatten(1, (-1, BLOCK_TOKENS)).transpose(0, 1))


def plain_seconds(group: disagg.TcpGroup, address: str, size: int) -> float:
    """Only rank 1's result is a time."""
    buffer = bytearray(size)
    if group.rank == 0:
        with socket.create_server((address, SOCKET_PORT)) as listener:
            group.all_gather(b"", PATIENCE)
            with listener.accept()[0] as stream:
                stream.sendall(buffer)
        return 0
    group.all_gather(b"", PATIENCE)
    with socket.create_connection((address, SOCKET_PORT)) as stream:
        start = time.perf_counter()
        assert stream.recv_into(buffer, size, socket.MSG_WAITALL) == size
        return time.perf_counter() - start


def main() -> None:
    addresses, rank = sys.argv[1:], int(os.environ["RANK"])
    model = disagg.Model.named("smollm2-135m", "bf16")
    heads, values = model.buffers[0].heads, model.buffers[0].values
    blocks = TOKENS // BLOCK_TOKENS
    pools = torch.zeros(len(model.layers), 2, blocks, heads, BLOCK_TOKENS, values, dtype=torch.bfloat16)
    tensors = [
        disagg.BufferTensor(layer, role, pools[layer, index])
        for layer in model.layers
        for index, role in enumerate(("key", "value"))
    ]
    settings = disagg.Settings(bind=addresses[rank])
    group = disagg.TcpGroup(f"{addresses[0]}:{GROUP_PORT}", rank, 2, settings)
    if rank == 0:
        prefill(pools)

    def digest() -> bytes:
        return hashlib.sha256(pools.view(torch.uint8).numpy().data).digest()

    pages = disagg.Pages(TOKENS, [range(blocks)])
    times = []
    with disagg.Transceiver(disagg.KvCache(model, tensors), settings=settings) as transceiver:
        # The first request makes the link, and shows how fast it is.
        for request in range(1, REQUESTS + 2):
            if rank == 0:
                tx = transceiver.send(transceiver.params().with_id(request), pages)
                tx.send()
                tx.finish(disagg.Aux(user=digest()))
                group.all_gather(tx.params.to_json().encode(), PATIENCE)
                tx.wait()
            else:
                pools.zero_()
                params = disagg.RequestParams.from_json(group.all_gather(b"", PATIENCE)[0].decode())
                start = time.perf_counter()
                received = transceiver.receive(params, pages).wait()
                times.append(time.perf_counter() - start)
                assert received.aux.user == digest(), "the bytes differ"
        link = transceiver.snapshot()["peers"][0]["link"]
        seconds = plain_seconds(group, addresses[0], pools.nbytes)
    if rank == 1:
        limit = pools.nbytes / seconds / 1e9
        rate = pools.nbytes / statistics.median(times[1:]) / 1e9
        print(
            f"{rate:.3f} GB/s, {rate / limit:.0%} of {limit:.3f}, over {link['transport']}, encrypted: {link['encrypted']}"
        )


if __name__ == "__main__":
    main()
