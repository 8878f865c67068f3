"""Draw the chart of docs/performance.md from the benchmark's JSON.

scripts/benchmark --json results.json
.venv/bin/python -m benchmarks.pipeline.chart results.json docs/images/speed.png
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {"k1": "2 ranks, K=1", "k4": "2 ranks, K=4", "local": "1 process, our DLRM"}
WORKLOADS = ("small", "wide", "multi-hot")
COLOURS = {"plain loop": "#b8b8b8", "ours": "#1f6fb2", "floor": "#d9e6f2"}


def draw(report: dict, path: str) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (prefix, title) in zip(panels, PANELS.items(), strict=True):
        for offset, (row, colour) in enumerate(COLOURS.items(), -1):
            speeds = [report["cases"][f"{prefix}/{name}"]["rows"][row]["speed"] for name in WORKLOADS]
            bars = axes.bar([n + 0.28 * offset for n in range(3)], speeds, 0.28, color=colour, label=row)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8, label="torchrec's pipeline", zorder=0)
        axes.set_xticks(range(3), WORKLOADS)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("times torchrec's speed")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
