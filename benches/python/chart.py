"""Draws throughput against fragment size."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

TITLES = {"local": "Within one host", "tcp": "Over TCP on loopback"}
COLOURS = {"disagg": "#0969da", "PyTorch": "#57606a", "NIXL": "#1a7f37", "Mooncake": "#bc4c00"}


def size(count: int) -> str:
    return f"{count >> 20} MiB" if count >> 20 else f"{count >> 10} KiB" if count >> 10 else f"{count} B"


def draw(path: Path, memory: str, fragments: list[int], panels: dict[str, dict[str, list[float]]]) -> None:
    """Each panel shows the link's own transport of disagg's, and every peer."""
    figure, lines = Figure(figsize=(3 + 3.5 * len(panels), 3.6), layout="constrained"), {}
    for axes, (link, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, rates in rows.items():
            maker = name.split()[0].rstrip(",")
            if maker != "disagg" or name == f"disagg {link}":
                label, width = ("disagg", 3) if maker == "disagg" else (name, 1.5)
                style = "o--" if name.endswith("fresh pool") else "o-"
                (lines[label],) = axes.loglog(fragments, rates, style, color=COLOURS[maker], linewidth=width)
        axes.set(title=f"{TITLES[link]}, {memory.replace('gpu', 'GPU')} memory", xlabel="Fragment size", ylabel="GB/s")
        axes.set_xticks(fragments, [size(fragment) for fragment in fragments])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.invert_xaxis()
        axes.grid(color="#eaeef2")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "disagg"}):
        figure.savefig(path, metadata={"Date": None})
