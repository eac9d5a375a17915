"""What steady transfers cost a bf16 matmul loop in the sending process, and what a cap on SMs trades for that."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch
from ranks import MODEL, Pair

TURNS = 3


def products_per_second(matrix: torch.Tensor, go_on: Callable[[float], bool]) -> float:
    """Multiplies for as long as `go_on` says, given the seconds so far."""
    start, count = time.perf_counter(), 0
    while not count or go_on(time.perf_counter() - start):
        for _ in range(20):
            product = matrix @ matrix
        product[0, 0].item()
        count += 20
    return count / (time.perf_counter() - start)


def measure(pair: Pair, matrix: torch.Tensor, gb_per_s: float, seconds: float) -> tuple[float, float]:
    """The share of its speed that the loop loses, and the rate that the transfers kept."""
    alone = products_per_second(matrix, lambda elapsed: elapsed < seconds)
    pages, count = pair.context.prefill(0), int(seconds * gb_per_s * 1e9 / pair.context.tokens / MODEL.bytes_per_token)
    # They are all on offer beforehand, so that Python in this process only multiplies.
    sessions = [pair.context.offer(pair.next_request(), pages) for _ in range(max(count, 1))]
    pair.generation.send(("receive_steadily", [tx.params for tx in sessions], gb_per_s))
    beside = products_per_second(matrix, lambda _: not pair.generation.poll())
    return 1 - beside / alone, pair.generation.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--target", help="the receiver's device, if it is another: `cpu` stands in for a slow peer")
    parser.add_argument("--size", type=int, default=8192, help="of the square matrices")
    parser.add_argument("--tokens", type=int, default=2048, help="of each request")
    parser.add_argument("--gb-per-s", type=float, default=50)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--max-sms", nargs="+", default=["auto", "32", "8"])
    arguments = parser.parse_args()
    matrix = torch.randn(arguments.size, arguments.size, dtype=torch.bfloat16, device=arguments.device)
    for cap in arguments.max_sms:
        with closing(
            Pair(arguments.device, arguments.tokens, arguments.target, transports="local", max_sms=cap)
        ) as pair:
            report = {"max_sms": cap, "unhindered_gb_per_s": pair.gb_per_s(5)}
            # The first turn brings the GPU to its working temperature.
            _, *turns = (measure(pair, matrix, arguments.gb_per_s, arguments.seconds) for _ in range(TURNS + 1))
        slowdown, kept = map(statistics.median, zip(*turns, strict=True))
        print(json.dumps(report | {"steady_gb_per_s": kept, "matmul_slowdown": slowdown}), flush=True)


if __name__ == "__main__":
    main()
