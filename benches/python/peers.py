"""Times NIXL or Mooncake moving scattered fragments between two processes on loopback, and prints a JSON line a case.

Fragments lie at new random places each time, in pools of twice their total, or with --fresh in order. The clock runs from "the places are known" to "the
bytes are in place", with no control messages. The last repetition of each case is checked by a checksum.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

# Mooncake's queue for a peer over TCP holds this many.
MOONCAKE_BATCH = 1024
PAGE_BYTES = 32768


class Memory:
    """A pool of random bytes, and behind it room for half as many, to gather into."""

    def __init__(self, pool_bytes: int, device: str) -> None:
        self.pool_bytes, self.on_gpu = pool_bytes, device != "cpu"
        words = pool_bytes * 3 // 16
        if self.on_gpu:
            torch.seed()
            self.words = torch.randint(1 << 62, [words], device=device)
        else:
            # NumPy asks for huge pages, as disagg does.
            self.words = torch.from_numpy(np.random.default_rng().integers(1 << 62, size=words))
        self.address, self.bytes = self.words.data_ptr(), self.words.nbytes

    def gather(self, fragment: int, places: torch.Tensor) -> torch.Tensor:
        pool, packed = self._rows(fragment, len(places))
        torch.index_select(pool, 0, places, out=packed)
        self._wait()
        return packed

    def scatter(self, fragment: int, places: torch.Tensor) -> None:
        pool, packed = self._rows(fragment, len(places))
        pool.index_copy_(0, places, packed)
        self._wait()

    def checksum(self, fragment: int, places: torch.Tensor) -> int:
        """A sum of running sums, so that the order counts."""
        return int(self.gather(fragment, places).view(torch.int64).view(-1).cumsum_(0).sum())

    def _rows(self, fragment: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        # PyTorch indexes element by element, so the widest type is the fastest.
        rows = self.words.view(torch.complex128).view(-1, fragment // 16)
        return rows[: self.pool_bytes // fragment], rows[self.pool_bytes // fragment :][:count]

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


class Nixl:
    def __init__(self, name: str, memory: Memory, arguments: argparse.Namespace) -> None:
        api = importlib.import_module("nixl_cu13._api")
        self.kind, self.operation = "VRAM" if memory.on_gpu else "DRAM", arguments.operation.upper()
        # Its progress thread spins, and on a small host takes the core that the copy needs.
        config = api.nixl_agent_config(enable_prog_thread=arguments.threads > 0, num_threads=arguments.threads)
        self.agent = api.nixl_agent(name, config)
        self.agent.register_memory([(memory.address, memory.bytes, 0, "")], self.kind)
        self.card = self.agent.get_agent_metadata()

    def connect(self, card: Any) -> None:
        self.peer = self.agent.add_remote_agent(card)

    def serve_until_told(self, initiator: Connection) -> None:
        while not initiator.poll():
            for _ in range(100):
                self.agent.get_new_notifs()

    def move(self, ours: Any, theirs: Any, fragment: int) -> None:
        lists = [self._describe(addresses, fragment) for addresses in (ours, theirs)]
        self._run(self.agent.initialize_xfer(self.operation, *lists, self.peer))

    def prepare(self, ours: Any, theirs: Any, fragment: int) -> Callable[[], None]:
        """As vLLM does: fragments are described once, and NIXL merges the adjacent ones of each transfer."""
        here = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", self._describe(ours, fragment))
        there = self.agent.prep_xfer_dlist(self.peer, self._describe(theirs, fragment))
        every = np.arange(len(ours), dtype=np.int32)
        return lambda: self._run(self.agent.make_prepped_xfer(self.operation, here, every, there, every))

    def _describe(self, addresses: Any, fragment: int) -> Any:
        table = np.zeros((len(addresses), 3), np.uint64)
        table[:, 0], table[:, 1] = addresses, fragment
        return self.agent.get_xfer_descs(table, self.kind)

    def _run(self, transfer: Any) -> None:
        state = self.agent.transfer(transfer)
        while state == "PROC":
            state = self.agent.check_xfer_state(transfer)
        self.agent.release_xfer_handle(transfer)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")


class Mooncake:
    def __init__(self, name: str, memory: Memory, arguments: argparse.Namespace) -> None:
        engine = importlib.import_module("mooncake.engine").TransferEngine()
        if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(
            memory.address, memory.bytes
        ):
            raise RuntimeError(f"Mooncake's {name} did not start")
        self.transfer = getattr(engine, f"batch_transfer_sync_{arguments.operation}")
        self.card = f"127.0.0.1:{engine.get_rpc_port()}"

    def connect(self, card: Any) -> None:
        self.peer = card

    def move(self, ours: Any, theirs: Any, fragment: int) -> None:
        for start in range(0, len(ours), MOONCAKE_BATCH):
            here, there = (addresses[start : start + MOONCAKE_BATCH].tolist() for addresses in (ours, theirs))
            if self.transfer(self.peer, here, there, [fragment] * len(here)):
                raise RuntimeError("Mooncake's transfer failed")


def start(name: str, arguments: argparse.Namespace, other: Connection) -> tuple[Memory, Nixl | Mooncake, int]:
    """This process's memory and library, and the address of the other's memory."""
    memory = Memory(2 * max(total for _, total in arguments.cases), arguments.device)
    library = (Mooncake if arguments.library == "mooncake" else Nixl)(name, memory, arguments)
    other.send((library.card, memory.address))
    card, address = other.recv()
    library.connect(card)
    return memory, library, address


def serve(arguments: argparse.Namespace, initiator: Connection) -> None:
    memory, library, _ = start("target", arguments, initiator)
    while case := initiator.recv():
        fragment, places = case[0], torch.from_numpy(case[1]).to(arguments.device)
        initiator.send(None)
        while order := initiator.recv():
            if order == "serve":
                if isinstance(library, Nixl) and not arguments.threads:
                    library.serve_until_told(initiator)
                continue
            result = getattr(memory, order)(fragment, places)
            initiator.send(result if order == "checksum" else None)
    os._exit(0)


def fresh_places(fragment: int, count: int) -> tuple[Any, Any]:
    """An unused pool gives out adjacent blocks. A fragment below a page is some of its heads, with others between."""
    places = np.arange(count)
    return (places if fragment >= PAGE_BYTES else 2 * places), places


def initiate(arguments: argparse.Namespace, target: Connection) -> None:
    memory, library, their_address = start("initiator", arguments, target)

    def ask(order: object) -> Any:
        target.send(order)
        return target.recv()

    def once(fragment: int, total: int, check: bool) -> float:
        ours, theirs = (np.random.permutation(memory.pool_bytes // fragment)[: total // fragment] for _ in range(2))
        prepared = None
        if arguments.fresh and isinstance(library, Nixl):
            ours, theirs = fresh_places(fragment, len(ours))
            prepared = library.prepare(memory.address + ours * fragment, their_address + theirs * fragment, fragment)
        places = torch.from_numpy(ours).to(arguments.device)
        ask((fragment, theirs))
        begin = time.perf_counter()
        if prepared:
            target.send("serve")
            prepared()
        elif arguments.library != "gather":
            target.send("serve")
            library.move(memory.address + ours * fragment, their_address + theirs * fragment, fragment)
        else:
            writes = arguments.operation == "write"
            memory.gather(fragment, places) if writes else ask("gather")
            target.send("serve")
            library.move([memory.address + memory.pool_bytes], [their_address + memory.pool_bytes], total)
            ask("scatter") if writes else memory.scatter(fragment, places)
        seconds = time.perf_counter() - begin
        if check and ask("checksum") != memory.checksum(fragment, places):
            raise RuntimeError("the bytes differ")
        target.send(None)
        return seconds

    for fragment, total in arguments.cases:
        _warm_up, *times = (once(fragment, total, turn == arguments.repeat) for turn in range(arguments.repeat + 1))
        print(json.dumps({"gb_per_s": total / statistics.median(times) / 1e9}), flush=True)
    target.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["nixl", "mooncake", "gather"], help="gather: PyTorch packs, NIXL moves")
    parser.add_argument("cases", nargs="+", type=lambda case: tuple(map(int, case.split(":"))), help="FRAGMENT:TOTAL")
    parser.add_argument("--link", choices=["local", "tcp"], default="local")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--operation", choices=["write", "read"], default="write")
    parser.add_argument("--threads", type=int, default=0, help="NIXL's; with 0 the callers poll")
    parser.add_argument("--fresh", action="store_true", help="for NIXL: pools that have not been shuffled by use")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()

    os.environ.update(UCX_NET_DEVICES="lo", MC_TCP_BIND_ADDRESS="127.0.0.1", MC_FORCE_TCP="1")
    os.environ.update(NIXL_LOG_LEVEL="ERROR", UCX_WARN_UNUSED_ENV_VARS="n", MC_LOG_LEVEL="ERROR")
    # Their fast paths, which are off by default.
    os.environ.update(NIXL_UCX_SGL_ENABLE="1", UCX_CUDA_IPC_ENABLE_GET_ZCOPY="on", MC_TCP_ENABLE_CONNECTION_POOL="1")
    if arguments.link == "tcp":
        os.environ["UCX_TLS"] = "tcp" if arguments.device == "cpu" else "tcp,cuda_copy"
    processes = multiprocessing.get_context("spawn")
    near, far = processes.Pipe()
    target = processes.Process(target=serve, args=(arguments, far), daemon=True)
    target.start()
    far.close()
    initiate(arguments, near)
    target.join()
    # Their destructors can wait for the other process.
    os._exit(0)


if __name__ == "__main__":
    main()
