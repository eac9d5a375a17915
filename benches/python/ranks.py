"""The page workload's two ranks. The generation rank is a process of its own, which does what it is asked."""

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import disagg

MODEL = disagg.Model.named("llama-3.1-8b", "bf16")


class Rank:
    """Its pools hold two prompts, and each request gets freshly shuffled blocks."""

    def __init__(self, device: str, tokens: int, settings: dict[str, Any]) -> None:
        self.tokens, self.shuffles = tokens, 0
        self.cache = disagg.KvCacheManager(
            MODEL, capacity_tokens=2 * tokens, device=device, layout="layers", block_tokens=16
        )
        self.transceiver = disagg.Transceiver(self.cache, settings=disagg.Settings(**settings))
        views = (self.cache.tensor(buffer.layer, buffer.role, as_bytes=True) for buffer in MODEL.buffers)
        self.buffers = [from_dlpack(view).view(torch.int64) for view in views]

    def allocate(self) -> disagg.Pages:
        self.shuffles += 1
        self.cache.shuffle_free_pages(id(self) + self.shuffles)
        return self.cache.allocate(self.tokens)

    def contents(self, pages: disagg.Pages, request: int) -> list[tuple[torch.Tensor, torch.Tensor, int]]:
        """For each buffer: it, the request's blocks, and the first of the numbers that count up through them."""
        blocks = torch.tensor(pages.blocks[0], device=self.cache.device)
        return [(buffer, blocks, (request << 48) + (index << 32)) for index, buffer in enumerate(self.buffers)]

    def prefill(self, request: int) -> disagg.Pages:
        pages = self.allocate()
        for buffer, blocks, first in self.contents(pages, request):
            buffer[blocks] = counted(buffer, blocks, first)
        if self.buffers[0].is_cuda:
            torch.cuda.synchronize()
        return pages

    def offer(self, request: int, pages: disagg.Pages) -> disagg.TxSession:
        tx = self.transceiver.send(self.transceiver.params().with_id(request), pages)
        tx.send(disagg.KvSlice(ready=True))
        tx.finish(disagg.Aux([1]))
        return tx

    def receive(self, params: disagg.RequestParams) -> float:
        """The seconds from the call to its success. Every byte is checked afterwards."""
        pages = self.allocate()
        start = time.perf_counter()
        self.transceiver.receive(params, disagg.Grant(pages, ready=True)).wait()
        seconds = time.perf_counter() - start
        for buffer, blocks, first in self.contents(pages, params.id):
            if not torch.equal(buffer[blocks], counted(buffer, blocks, first)):
                raise RuntimeError("the bytes differ")
        return seconds

    def receive_steadily(self, requests: list[disagg.RequestParams], gb_per_s: float) -> float:
        """Receives them one by one, at most this fast, and gives the rate that it kept."""
        pages, size, start = self.allocate(), self.tokens * MODEL.bytes_per_token / 1e9, time.perf_counter()
        for done, params in enumerate(requests, 1):
            self.transceiver.receive(params, disagg.Grant(pages, ready=True)).wait()
            time.sleep(max(start + done * size / gb_per_s - time.perf_counter(), 0))
        return len(requests) * size / (time.perf_counter() - start)


def counted(buffer: torch.Tensor, blocks: torch.Tensor, first: int) -> torch.Tensor:
    return torch.arange(first, first + len(blocks) * buffer[0].numel(), device=buffer.device).view(
        -1, *buffer.shape[1:]
    )


def obey(orders: Connection, *arguments: Any) -> None:
    rank = Rank(*arguments)
    while order := orders.recv():
        orders.send(getattr(rank, order[0])(*order[1:]))


class Pair:
    def __init__(self, device: str, tokens: int, target: str | None = None, **settings: Any) -> None:
        processes = multiprocessing.get_context("spawn")
        self.generation, theirs = processes.Pipe()
        self.process = processes.Process(target=obey, args=(theirs, target or device, tokens, settings), daemon=True)
        self.process.start()
        theirs.close()
        self.context, self.last_request = Rank(device, tokens, settings), 0

    def next_request(self) -> int:
        self.last_request += 1
        return self.last_request

    def gb_per_s(self, requests: int) -> float:
        """At the median time, after a warm-up."""
        times: list[float] = []
        while len(times) <= requests:
            request = self.next_request()
            tx = self.context.offer(request, self.context.prefill(request))
            self.generation.send(("receive", tx.params))
            times.append(self.generation.recv())
            tx.wait()
        return self.context.tokens * MODEL.bytes_per_token / statistics.median(times[1:]) / 1e9

    def close(self) -> None:
        self.generation.send(None)
        self.process.join()
        self.context.transceiver.shutdown()
