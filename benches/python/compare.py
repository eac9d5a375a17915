"""Runs the five workloads on disagg, NIXL and Mooncake, prints a table in Markdown, and draws a chart.

Each peer runs at several settings, and a cell is its best. `scripts/compare.sh` installs what this needs.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from chart import draw

HERE = Path(__file__).parent
MIB = 1 << 20
# The fragment and the size, in the order of workloads.sh.
WORKLOADS = {
    "block": (4 * MIB, 1024 * MIB),
    "page": (32768, 1024 * MIB),
    "shard": (8192, 1024 * MIB),
    "token": (512, 1024 * MIB),
    "short": (32768, 16 * MIB),
}
# A library that takes a list is no faster with a longer one, and would need minutes.
MOST_FRAGMENTS = 32768
MOST_BYTES_OVER_TCP = 256 * MIB
PEERS = {
    "gather": "PyTorch gather, NIXL, scatter",
    "nixl": "NIXL",
    "nixl --fresh": "NIXL, fresh pool",
    "mooncake": "Mooncake",
}
PATIENCE_SECONDS = 300
# A row's rates and limits.
Cells = tuple[list[float], list[float]]


@dataclass
class Row:
    link: str
    name: str
    rates: list[float]
    limits: list[float]


def run(line: list[Any], **variables: str) -> list[Any]:
    """The JSON object on each line of its output; none, with the reason on stderr, if it fails."""
    line = list(map(str, line))
    print(*line[1:], file=sys.stderr, flush=True)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        line, stdout=pipe, stderr=pipe, text=True, env=os.environ | variables, start_new_session=True
    ) as child:
        try:
            output, errors = child.communicate(timeout=PATIENCE_SECONDS)
        except BaseException as cause:
            os.killpg(child.pid, signal.SIGKILL)
            if not isinstance(cause, subprocess.TimeoutExpired):
                raise
            output, errors = "", str(cause)
    if child.returncode:
        print("  left out:", *errors.splitlines()[-1:], file=sys.stderr)
        return []
    reports = [json.loads(text[text.index("{") :]) for text in output.splitlines() if text.endswith("}")]
    print(" ", *(f"{report['gb_per_s']:.4g}" for report in reports), file=sys.stderr)
    return reports


def share(report: dict[str, float]) -> float:
    return report["gb_per_s"] / report["limit_gb_per_s"]


def transports(link: str, arguments: argparse.Namespace) -> list[str]:
    networks = ["tcp", "ucx", "efa --provider tcp"] + ["nccl"] * (arguments.memory == "gpu")
    return (["local", "ucx"] if link == "local" else networks)[: 1 if arguments.quick else None]


def ours(link: str, transport: str, arguments: argparse.Namespace) -> Cells | None:
    lanes = {"UCX_TLS": "tcp,cuda_copy" if arguments.memory == "gpu" else "tcp"} if link == "tcp" else {}
    flags = ["--memory", arguments.memory, "--requests", arguments.requests, "--transport", *transport.split()]
    line = [HERE / "../../scripts/workloads.sh", arguments.disagg, *flags]
    turns = [run(line, **lanes) for _ in range(arguments.turns)]
    if not all(turns):
        return None
    reports = [sorted(cell, key=share)[(len(cell) - 1) // 2] for cell in zip(*turns, strict=True)]
    return [report["gb_per_s"] for report in reports], [report["limit_gb_per_s"] for report in reports]


def theirs(link: str, library: str, arguments: argparse.Namespace) -> Cells | None:
    if library == "mooncake" and (link, arguments.memory) != ("tcp", "host"):
        return None
    most = sys.maxsize if library == "gather" else MOST_FRAGMENTS
    most_bytes = MOST_BYTES_OVER_TCP if link == "tcp" else sys.maxsize
    cases = [f"{fragment}:{min(total, fragment * most, most_bytes)}" for fragment, total in WORKLOADS.values()]
    line = [sys.executable, HERE / "peers.py", *library.split(), *cases, "--link", link]
    line += ["--device", "cuda" if arguments.memory == "gpu" else "cpu"]
    threads = [0, min(os.cpu_count() or 1, 4)] if library.startswith("nixl") else [0]
    settings = list(itertools.product(["read", "write"], threads))[: 1 if arguments.quick else None]
    runs = [run([*line, "--operation", operation, "--threads", count]) for operation, count in settings]
    best = [max(report["gb_per_s"] for report in cell) for cell in zip(*filter(None, runs), strict=True)]
    return (best, []) if best else None


def table(rows: list[Row]) -> str:
    def figure(rate: float) -> str:
        return f"{rate:.0f}" if rate >= 100 else f"{rate:#.3g}"

    def cell(rate: float, limit: float | None) -> str:
        return figure(rate) + (f" ({rate / limit:.0%} of {figure(limit)})" if limit else "")

    lines = [["Link", "", *WORKLOADS], ["---"] * (2 + len(WORKLOADS))]
    lines += [
        [row.link, row.name, *itertools.starmap(cell, itertools.zip_longest(row.rates, row.limits))] for row in rows
    ]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disagg", help="the binary")
    parser.add_argument("--memory", choices=["host", "gpu"], default="host")
    parser.add_argument("--links", nargs="+", choices=["local", "tcp"], default=["local", "tcp"])
    parser.add_argument("--requests", type=int, default=10)
    parser.add_argument("--turns", type=int, default=1, help="of disagg's; a cell is the one with the median share")
    parser.add_argument("--quick", action="store_true", help="one transport for each link, one setting for each peer")
    parser.add_argument("--keep", type=Path, default=Path(os.devnull), help="a file of finished rows, to resume from")
    parser.add_argument("--svg", type=Path, help="where to draw throughput against fragment size")
    arguments = parser.parse_args()

    rows = [Row(**row) for row in json.loads(arguments.keep.read_text())] if arguments.keep.is_file() else []
    for link in arguments.links:
        own = {f"disagg {name.split()[0]}": partial(ours, link, name) for name in transports(link, arguments)}
        for name, measure in (own | {name: partial(theirs, link, library) for library, name in PEERS.items()}).items():
            if not any((row.link, row.name) == (link, name) for row in rows) and (cells := measure(arguments)):
                rows.append(Row(link, name, *cells))
                arguments.keep.write_text(json.dumps([asdict(row) for row in rows]))
        if not any((row.link, row.name) == (link, f"disagg {link}") for row in rows):
            sys.exit(f"disagg did not run on the {link} link")
    print(table(rows))
    if arguments.svg:
        fragments = [fragment for name, (fragment, _) in WORKLOADS.items() if name != "short"]
        panels = {
            link: {row.name: row.rates[: len(fragments)] for row in rows if row.link == link}
            for link in arguments.links
        }
        draw(arguments.svg, arguments.memory, fragments, panels)


if __name__ == "__main__":
    main()
