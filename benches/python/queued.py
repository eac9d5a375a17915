"""What it costs to say neither `after` nor `ready` on a GPU, with both ranks in this process."""

import itertools
import json
import statistics
import time

import torch

import disagg

MODEL = disagg.Model.named("llama-3.1-8b", "bf16")
TOKENS = 128
IDLE_REQUESTS = 1500
BUSY_REQUESTS = 100
QUEUED_PRODUCTS = 10


def main() -> None:
    source, target = (disagg.KvCacheManager(MODEL, capacity_tokens=TOKENS, device="cuda:0") for _ in range(2))
    sent = source.allocate(TOKENS)
    granted = target.allocate(TOKENS)
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda:0")
    ids = itertools.count(1)

    def request(ready: bool, products: int) -> dict[str, float]:
        """Microseconds, behind so many queued products."""
        torch.cuda.synchronize()
        for _ in range(products):
            matrix @ matrix
        tx = context.send(context.params().with_id(next(ids)), sent)
        start = time.perf_counter()
        tx.send(disagg.KvSlice(ready=ready))
        offered = time.perf_counter()
        tx.finish()
        rx = generation.receive(tx.params, disagg.Grant(granted, ready=ready))
        launching = time.perf_counter()
        if products:
            matrix @ matrix
        launched = time.perf_counter()
        rx.wait()
        seconds = {"send": offered - start, "launch": launched - launching, "request": time.perf_counter() - start}
        tx.released().wait()
        return {name: value * 1e6 for name, value in seconds.items()}

    with disagg.Transceiver(source) as context, disagg.Transceiver(target) as generation:
        request(ready=True, products=1)
        for products, count in (0, IDLE_REQUESTS), (QUEUED_PRODUCTS, BUSY_REQUESTS):
            for ready in True, False:
                runs = [request(ready, products) for _ in range(count)]
                row: dict[str, float] = {"queued_products": products, "ready": ready}
                for name in runs[0]:
                    row[f"{name}_us"] = round(statistics.median(run[name] for run in runs))
                    row[f"{name}_max_us"] = round(max(run[name] for run in runs))
                print(json.dumps(row))


if __name__ == "__main__":
    main()
