"""An engine's whole step loop, on a prefill instance and a decode instance of two ranks each.

    python examples/step_loop.py

Each rank is a process, and the main process is the router. The model is made up, so that the decode ranks can check
every byte. Everything else is what a real engine does. docs/engine/step-loop.md walks through it.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import random
import socket
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.queues import Queue

import numpy as np
from numpy.typing import NDArray

import disagg

LAYERS = 4
KV_HEADS = 4
HEAD_SIZE = 16
ROLES = ("key", "value")

RANKS = 2
# Too few for all prompts at once, so that requests queue and blocks are reused.
BLOCKS = 24
CHUNK_TOKENS = 40
NEW_TOKENS = 3
STEP_SECONDS = 0.002

PROMPT_LENGTHS = (100, 1, 250, 130, 48, 333, 77, 200)
ABANDONED_REQUEST = 4


@dataclass
class Job:
    """What the router sends to both instances."""

    params_json: str
    prompt: list[int]
    is_abandoned: bool
    """Stands in for a client that hangs up after the first chunk of its prefill."""


@dataclass
class Task:
    """A job on one rank."""

    job: Job
    request: disagg.Request
    blocks: list[int] = field(default_factory=list)
    computed_tokens: int = 0
    is_done: bool = False
    """The engine needs the blocks no longer. The transfer still may."""


def made_up_cache(prompt: list[int], layer: int, role: str) -> NDArray[np.float32]:
    """Stands in for the model. The axes are token, head and value."""
    generator = np.random.default_rng([layer, ROLES.index(role), *prompt])
    return generator.random((len(prompt), KV_HEADS, HEAD_SIZE), dtype=np.float32)


def made_up_first_token(prompt: list[int]) -> int:
    return sum(prompt) % 1000


class PagedCache:
    """The engine's own tensors and its own block allocator. A free block holds NaN, so that a late write shows."""

    def __init__(self, model: disagg.Model, holding: disagg.Holding, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.free_blocks = random.Random(block_tokens).sample(range(BLOCKS), BLOCKS)
        self.pools: list[tuple[disagg.Buffer, range, NDArray[np.float32]]] = []
        tensors = []
        for buffer in model.buffers:
            heads = holding.heads(buffer)
            if heads:
                pool = np.full((BLOCKS, block_tokens, len(heads), HEAD_SIZE), np.nan, dtype=np.float32)
                self.pools.append((buffer, heads, pool))
                tensors.append(disagg.BufferTensor(buffer.layer, buffer.role, pool, "BNHD"))
        self.registered = disagg.KvCache(model, tensors, holding)

    def allocate(self, tokens: int) -> list[int]:
        """Gives no blocks if too few are free."""
        count = -(-tokens // self.block_tokens)
        if count > len(self.free_blocks):
            return []
        self.check_free_blocks()
        return [self.free_blocks.pop() for _ in range(count)]

    def free(self, blocks: list[int]) -> None:
        for _, _, pool in self.pools:
            pool[blocks] = np.nan
        self.free_blocks += blocks

    def check_free_blocks(self) -> None:
        for _, _, pool in self.pools:
            assert np.isnan(pool[self.free_blocks]).all(), "a free block was written"

    def write(self, task: Task, tokens: range) -> None:
        for buffer, heads, pool in self.pools:
            values = made_up_cache(task.job.prompt, buffer.layer, buffer.role)
            for token in tokens:
                block, place = divmod(token, self.block_tokens)
                pool[task.blocks[block], place] = values[token, heads]

    def check(self, task: Task) -> None:
        for buffer, heads, pool in self.pools:
            expected = made_up_cache(task.job.prompt, buffer.layer, buffer.role)[:, heads]
            found = np.concatenate(pool[task.blocks])[: len(task.job.prompt)]
            assert found.tobytes() == expected.tobytes(), f"request {task.request.id} has wrong bytes"


class Engine:
    """One rank. All ranks of an instance get the same jobs in the same step, and so decide alike."""

    name: str
    topology: str
    block_tokens: int

    def __init__(self, rank: int, group_address: str) -> None:
        model = disagg.Model.attention(LAYERS, KV_HEADS, HEAD_SIZE, "fp32").with_identity("made-up-v1")
        holding = disagg.Holding.of(model, self.topology, rank)
        self.cache = PagedCache(model, holding, self.block_tokens)
        group = disagg.TcpGroup(group_address, rank, RANKS)
        settings = disagg.Settings(transports="tcp")
        self.transceiver = disagg.KvCacheTransceiver(disagg.Transceiver(self.cache.registered, group, settings))
        self.rank = rank
        self.tasks: dict[int, Task] = {}

    def add(self, job: Job) -> None:
        params = disagg.RequestParams.from_json(job.params_json).with_prompt(job.prompt)
        self.tasks[params.id] = Task(job, self.new_request(params, job))

    def new_request(self, params: disagg.RequestParams, job: Job) -> disagg.Request:
        raise NotImplementedError

    def step(self) -> None:
        raise NotImplementedError

    def tasks_in(self, state: str) -> list[Task]:
        return [task for task in self.tasks.values() if task.request.state == state and not task.is_done]

    def free_finished_tasks(self) -> None:
        for task in list(self.tasks.values()):
            if task.is_done and not self.transceiver.has_inflight_transfer(task.request):
                self.cache.free(task.blocks)
                del self.tasks[task.request.id]

    def stop(self) -> None:
        left = self.transceiver.shutdown()
        assert not any(left.values()), f"the transceiver still holds {left}"
        assert sorted(self.cache.free_blocks) == list(range(BLOCKS)), "a block was lost, or freed twice"
        self.cache.check_free_blocks()
        say(f"{self.name} rank {self.rank}: all {BLOCKS} blocks are free")


class Prefill(Engine):
    name = "prefill"
    topology = "tp2"
    block_tokens = 16

    def new_request(self, params: disagg.RequestParams, job: Job) -> disagg.Request:
        return disagg.Request.context(params, len(job.prompt))

    def step(self) -> None:
        self.transceiver.prepare_context_requests([task.request for task in self.tasks.values()])
        for task in self.tasks_in("context_init"):
            if not task.blocks:
                task.blocks = self.cache.allocate(len(task.job.prompt))
            if task.job.is_abandoned and task.computed_tokens > 0:
                self.transceiver.cancel_request(task.request)
            elif task.blocks:
                self.prefill_one_chunk(task)

        status = self.transceiver.check_context_transfer_status(0)
        for request_id in status.completed + status.failed + status.cancelled:
            self.tasks[request_id].is_done = True
        self.free_finished_tasks()

    def prefill_one_chunk(self, task: Task) -> None:
        prompt = task.job.prompt
        chunk = range(task.computed_tokens, min(task.computed_tokens + CHUNK_TOKENS, len(prompt)))
        self.cache.write(task, chunk)
        task.computed_tokens = chunk.stop

        is_last = chunk.stop == len(prompt)
        if is_last:
            task.request.aux = disagg.Aux([made_up_first_token(prompt)])
        pages = disagg.Pages(len(prompt), [task.blocks])
        self.transceiver.respond_and_send_async(task.request, disagg.KvSlice(tokens=chunk, pages=pages, last=is_last))


class Decode(Engine):
    name = "decode"
    topology = "pp2"
    block_tokens = 24

    def new_request(self, params: disagg.RequestParams, job: Job) -> disagg.Request:
        return disagg.Request.generation(params)

    def step(self) -> None:
        for task in self.tasks_in("generation_init"):
            task.blocks = self.cache.allocate(len(task.job.prompt))
            if task.blocks:
                pages = disagg.Pages(len(task.job.prompt), [task.blocks])
                self.transceiver.request_and_receive_async(task.request, pages)

        status = self.transceiver.check_gen_transfer_status(0)
        for request_id in status.failed + status.cancelled:
            task = self.tasks[request_id]
            self.finish(task, f"ended with {type(task.request.error).__name__}")
        for task in self.tasks_in("generation_trans_complete"):
            self.decode_one_token(task)
        self.free_finished_tasks()

    def decode_one_token(self, task: Task) -> None:
        self.cache.check(task)
        assert task.request.aux.first_tokens == [made_up_first_token(task.job.prompt)], "the first token is wrong"
        task.computed_tokens += 1
        if task.computed_tokens == NEW_TOKENS:
            self.finish(task, f"every byte is right, for a prompt of length {len(task.job.prompt)}")

    def finish(self, task: Task, outcome: str) -> None:
        task.is_done = True
        if self.rank == 0:
            say(f"request {task.request.id}: {outcome}")


@dataclass
class Channels:
    """How one instance is reached. A real engine has an HTTP server and a broadcast of its own."""

    group_address: str
    jobs: Queue[Job | None]
    """From the router to rank 0. `None` says that no job follows."""
    broadcast: list[Queue[list[Job | None]]]
    """From rank 0 to each rank: what has arrived, once in every step."""
    params: Queue[str]
    """From rank 0 to the router, once."""

    def arrivals(self, rank: int) -> list[Job | None]:
        if rank == 0:
            batch = []
            while not self.jobs.empty():
                batch.append(self.jobs.get())
            for queue in self.broadcast:
                queue.put(batch)
        return self.broadcast[rank].get()


def run_rank(kind: type[Engine], rank: int, channels: Channels) -> None:
    engine = kind(rank, channels.group_address)
    if rank == 0:
        channels.params.put(engine.transceiver.get_disaggregated_params().to_json())
    expects_jobs = True
    while expects_jobs or engine.tasks:
        for job in channels.arrivals(rank):
            if job is None:
                expects_jobs = False
            else:
                engine.add(job)
        engine.step()
        time.sleep(STEP_SECONDS)
    engine.stop()


def start_instance(kind: type[Engine]) -> Channels:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group_address = f"127.0.0.1:{probe.getsockname()[1]}"
    broadcast: list[Queue[list[Job | None]]] = [multiprocessing.Queue() for _ in range(RANKS)]
    channels = Channels(group_address, multiprocessing.Queue(), broadcast, multiprocessing.Queue())
    for rank in range(RANKS):
        multiprocessing.Process(target=run_rank, args=(kind, rank, channels), daemon=True).start()
    return channels


def route(prefill: Channels, decode: Channels) -> None:
    prefill_params = disagg.RequestParams.from_json(prefill.params.get(timeout=120))
    for request_id, length in enumerate(PROMPT_LENGTHS, start=1):
        params = prefill_params.with_id(request_id).with_nonce().generation_first()
        job = Job(params.to_json(), random.choices(range(50_000), k=length), request_id == ABANDONED_REQUEST)
        prefill.jobs.put(job)
        decode.jobs.put(job)
    prefill.jobs.put(None)
    decode.jobs.put(None)


def say(line: str) -> None:
    """One write for each line keeps the processes' lines apart."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def main() -> None:
    multiprocessing.set_start_method("spawn")
    prefill = start_instance(Prefill)
    decode = start_instance(Decode)
    running = {process.sentinel: process for process in multiprocessing.active_children()}
    route(prefill, decode)
    while running:
        ended = multiprocessing.connection.wait(list(running))
        for process in [running.pop(sentinel) for sentinel in list(running) if sentinel in ended]:
            process.join()
            if process.exitcode != 0:
                sys.exit("a rank has failed")


if __name__ == "__main__":
    main()
