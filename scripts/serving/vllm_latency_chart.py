"""Draws how much later than one server's the first and second token come, from vllm_latency.py's samples.

Usage: vllm_latency_chart.py latency.json chart.svg
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BASELINE = "One server"
COLOURS = {"NixlConnector, in turn": "#1a7f37", "disagg, in turn": "#80ccff", "disagg, at once": "#0969da"}


def main() -> None:
    samples = json.loads(Path(sys.argv[1]).read_text())
    lengths = list(samples[BASELINE])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for token, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        medians = {
            name: [statistics.median(times[token] for times in row[length]) for length in lengths]
            for name, row in samples.items()
        }
        for place, (name, colour) in enumerate(COLOURS.items()):
            later = [ours - alone for ours, alone in zip(medians[name], medians[BASELINE], strict=True)]
            places = [column + 0.28 * (place - 1) for column in range(len(lengths))]
            axes.bar_label(axes.bar(places, later, 0.26, color=colour, label=name), fmt="%.1f")
        axes.set(title=("First", "Second")[token] + " token", xlabel="Tokens in the prompt")
        axes.set_xticks(range(len(lengths)), [f"{int(length):,}" for length in lengths])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="ms later than one server")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "disagg"}):
        figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
