"""The results of `speed`, as tables and as a picture."""

from __future__ import annotations

import statistics
from pathlib import Path

# Point -> column -> [milliseconds, relative error against float32].
Results = dict[str, dict[str, list[float]]]

OURS = "onnx-bridge"
COLUMNS = (
    OURS,
    "onnx-bridge, no pins",
    "eager",
    "eager + graph",
    "torch.compile",
    "Torch-TensorRT",
    "stock",
    "stock + graph",
)


def ratios(results: Results, column: str) -> dict[str, float]:
    """How many times as long as ours a contender takes, at the points where both run."""
    both = {row: cells for row, cells in results.items() if column in cells and OURS in cells}
    return {row: cells[column][0] / cells[OURS][0] for row, cells in both.items()}


def markdown(results: Results) -> str:
    columns = [column for column in COLUMNS if any(column in cells for cells in results.values())]

    def line(*cells: str) -> str:
        return f"| {' | '.join(cells)} |"

    def table(title: str, index: int, form: str) -> list[str]:
        rows = (
            line(row, *(format(cells[c][index], form) if c in cells else "fails" for c in columns))
            for row, cells in results.items()
        )
        return [line(title, *columns), line(*["---"] * (len(columns) + 1)), *rows]

    found = [ratios(results, column).values() for column in columns]
    means = (f"{statistics.geometric_mean(values):.2f}" if values else "" for values in found)
    times = [*table("Milliseconds", 0, ".2f"), line("**Time over ours, geometric mean**", *means)]
    return "\n".join([*times, "", *table("Error against float32", 1, ".1e")])


def plot(results: Results, gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes, rows = figure.subplots(), list(results)
    for column, marker in zip(COLUMNS[2:], "osD^vx", strict=True):
        found = ratios(results, column)
        axes.scatter(
            list(found.values()), list(map(rows.index, found)), label=column, marker=marker
        )
    axes.axvline(1, color="black")
    axes.axvspan(0.6, 1, color="tab:red", alpha=0.08)
    axes.set(xscale="log", xlim=(0.6, None), title=f"float16 on {gpu}")
    axes.set_xlabel("Time over onnx-bridge's (left of the line, onnx-bridge loses)")
    ticks = [0.7, 1, 1.5, 2, 3, 5, 10]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)
