"""Runs the page workload from Python and from Rust in turn, and prints both rates."""

import argparse
import json
import statistics
import subprocess
from contextlib import closing

from ranks import Pair

TOKENS = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disagg", help="the binary")
    parser.add_argument("--memory", choices=["host", "gpu"], default="host")
    parser.add_argument("--transport", default="local")
    parser.add_argument("--requests", type=int, default=10)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    line = [
        arguments.disagg,
        "bench",
        "--json",
        "--ctx=tp1",
        "--layout=layers",
        "--block-tokens=16",
        f"--tokens={TOKENS}",
    ]
    line += [f"--{flag}={getattr(arguments, flag)}" for flag in ("memory", "transport", "requests")]

    rust, python = [], []
    with closing(
        Pair("cuda:0" if arguments.memory == "gpu" else "cpu", TOKENS, transports=arguments.transport)
    ) as pair:
        for _ in range(arguments.turns):
            rust.append(json.loads(subprocess.check_output(line, stderr=subprocess.DEVNULL))["gb_per_s"])
            python.append(pair.gb_per_s(arguments.requests))
    ratio = statistics.median(python) / statistics.median(rust)
    print(json.dumps({"rust_gb_per_s": rust, "python_gb_per_s": python, "ratio_of_medians": ratio}))


if __name__ == "__main__":
    main()
