"""Draws quality.py's held-out losses, with a column for each optimizer that has a peer."""

import math
import statistics
from typing import Any
from xml.sax.saxutils import escape

from chart import STYLE, text

COLUMN, LEFT, PLOT, TOP = 360, 60, 280, 104
LOSSES, GAP, DIFFERENCES = 170, 56, 110
LINES = """
polyline { fill: none; stroke-width: 1.3 }
.grid { stroke: #8c959f; stroke-opacity: 0.3 }
.ours-line { stroke: #2f81f7 }
.peer-line { stroke: #8c959f }
"""

Curves = dict[str, list[list[float]]]  # By the class of their lines.


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from `low` or less to `high` or more."""
    rough = max(high - low, 1e-4) / 4
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * i for i in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def plot(left: int, top: int, height: int, steps: list[int], curves: Curves) -> list[str]:
    values = [value for each in curves.values() for curve in each for value in curve]
    levels = ticks(min(values), max(values))

    def x(step: float) -> float:
        return left + PLOT * step / steps[-1]

    def y(value: float) -> float:
        return top + height * (levels[-1] - value) / (levels[-1] - levels[0])

    parts = []
    for level in levels:
        parts.append(f'<path class="grid" d="M{left} {y(level):.1f}h{PLOT}"/>')
        parts.append(text(left - 6, y(level) + 4, f"{level:.4g}", ' text-anchor="end"'))
    for step in ticks(0, steps[-1]):
        if step <= steps[-1]:
            parts.append(text(x(step), top + height + 17, f"{step:g}", ' text-anchor="middle"'))
    for kind, each in curves.items():
        for curve in each:
            points = " ".join(f"{x(s):.1f},{y(v):.1f}" for s, v in zip(steps, curve, strict=True))
            parts.append(f'<polyline class="{kind}" points="{points}"/>')
    return parts


def column(left: int, name: str, results: dict[str, Any]) -> list[str]:
    record = results["optimizers"][name]
    parts = [
        f'<path class="ours-line" stroke-width="3" d="M{left} 52h16"/>',
        text(left + 22, 56, f"{name}: {record['verdict']}"),
        f'<path class="peer-line" stroke-width="3" d="M{left} 70h16"/>',
        text(left + 22, 74, record["peer"]),
    ]
    if record["verdict"] == "not finite":
        return parts
    theirs = list(results["optimizers"][record["peer"]]["losses"].values())
    losses = {"peer-line": theirs, "ours-line": list(record["losses"].values())}
    means = [statistics.fmean(at_step) for at_step in zip(*theirs, strict=True)]
    differences = {
        kind: [[loss - mean for loss, mean in zip(curve, means, strict=True)] for curve in each]
        for kind, each in losses.items()
    }
    lower = TOP + LOSSES + GAP
    return [
        *parts,
        text(left, TOP - 8, "Held-out loss by step, a line for each seed"),
        *plot(left, TOP, LOSSES, results["steps"], losses),
        text(left, lower - 8, f"Minus the mean of {record['peer']}"),
        *plot(left, lower, DIFFERENCES, results["steps"], differences),
    ]


def draw(results: dict[str, Any]) -> str:
    names = [name for name, record in results["optimizers"].items() if "verdict" in record]
    width, height = COLUMN * max(len(names), 2), TOP + LOSSES + GAP + DIFFERENCES + 32
    pretrained = results["settings"]["pretrained"]
    what = f"Fine-tuning {pretrained}" if pretrained else "Training a GPT-2"
    title = f"{what}: {results['trained_parameters'] / 1e6:.1f}M parameters, {results['device']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}{LINES}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        text(16, 30, title, ' class="title"'),
    ]
    for number, name in enumerate(names):
        parts += column(LEFT + number * COLUMN, name, results)
    return "\n".join([*parts, "</svg>\n"])
