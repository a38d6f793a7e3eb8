"""The results of `traffic`, as a table and as a picture."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

import numpy as np

# Stream -> contender -> figures.
Results = dict[str, dict[str, dict[str, Any]]]

OURS, THREADED, EXACT = "onnx-bridge", "4 threads", "buckets=False"
_HEAD = "Stream|Contender|Requests|Mean|Median|99%|Worst|Error|Convert, s|Load, s|GPU, MiB".split(
    "|"
)


def row(stream: str, contender: str, figures: dict[str, Any]) -> list[str]:
    times = figures["times"]
    spread = np.mean(times), np.median(times), np.percentile(times, 99), max(times)
    rest = {"error": ".1e", "convert": ".0f", "load": ".1f", "memory": ".0f"}
    return [
        stream,
        contender,
        str(len(times)),
        *(f"{each:.2f}" if each < 100 else f"{each:.0f}" for each in spread),
        *("" if figures.get(key) is None else format(figures[key], rest[key]) for key in rest),
    ]


def ratios(results: Results, contender: str) -> dict[str, float]:
    """Its mean time over ours, on the streams that both serve."""
    return {
        stream: np.mean(own[contender]["times"]) / np.mean(own[OURS]["times"])
        for stream, own in results.items()
        if contender in own and OURS in own
    }


def _rivals(results: Results) -> list[str]:
    named = dict.fromkeys(contender for own in results.values() for contender in own)
    return [name for name in named if name not in (OURS, THREADED) and ratios(results, name)]


def markdown(results: Results) -> str:
    rows = [row(name, *entry) for name, own in results.items() for entry in own.items()]
    lines = [f"| {' | '.join(cells)} |" for cells in [_HEAD, ["---"] * len(_HEAD), *rows]]
    lines += ["", "Times are milliseconds. Mean time over ours, as a geometric mean:"]
    for rival in _rivals(results):
        found = ratios(results, rival).values()
        lines.append(f"  {rival}: {statistics.geometric_mean(found):.2f} on {len(found)} streams")
    lines.append("The most of float16's tolerance that any request of ours takes:")
    shares = {name: own.get(OURS, {}).get("share") for name, own in results.items()}
    return "\n".join([*lines, *(f"  {n}: {s:.0%}" for n, s in shares.items() if s is not None)])


def plot(results: Results, gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, streams = figure.subplots(), list(results)
    for rival, marker in zip(_rivals(results), "xosD^v", strict=False):
        found = ratios(results, rival)
        axes.scatter([*found.values()], [*map(streams.index, found)], label=rival, marker=marker)
    axes.axvline(1, color="black")
    axes.axvspan(0.6, 1, color="tab:red", alpha=0.08)
    axes.set(xscale="log", xlim=(0.6, None), title=f"Varying requests in float16 on {gpu}")
    axes.set_xlabel("Mean time over onnx-bridge's (left of the line, onnx-bridge loses)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(streams)), streams)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)
