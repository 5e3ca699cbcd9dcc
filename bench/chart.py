"""Draws the README's chart from chart.txt, the output of `./dev bench optimizers`."""

import argparse
import re
import sys
from pathlib import Path
from xml.sax.saxutils import escape

HERE = Path(__file__).resolve().parent

# Each row's label, and the benchmark's lines for gpumemd and for PyTorch. All time one call.
ROWS = [
    ("AdamW", "FusedAdam", "PyTorch's counterpart of FusedAdam"),
    (
        "Unscale, clip, AdamW",
        "LossScaler and FusedAdam, clipping",
        "GradScaler, clip_grad_norm_ and AdamW",
    ),
    (
        "bf16 with masters, clip, AdamW",
        "bf16: FusedAdam with masters, clipping",
        "bf16: copy, clip_grad_norm_, AdamW, copy back",
    ),
]

WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 720, 236, 84, 88, 46, 16
# It has a background of its own, since a page's theme need not be the system's.
STYLE = """
text { font: 13px sans-serif; fill: #1f2328 }
.title { font-size: 15px; font-weight: bold }
.page { fill: #ffffff; stroke: #d0d7de }
.ours { fill: #0969da }
.peer { fill: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 }
}
"""


def milliseconds(output: str) -> dict[str, float]:
    """By name, the first figure of that name. An indented line is named after the one above."""
    times: dict[str, float] = {}
    above = ""
    for indent, name, value in re.findall(r"^  ( *)(\S.*?) +([\d.]+) ms\b", output, re.MULTILINE):
        above = above if indent else name
        times.setdefault(f"{above} / {name}" if indent else name, float(value))
    return times


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def bar(kind: str, x: float, y: float, width: float) -> str:
    return f'<rect class="{kind}" x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}"/>'


def draw(output: str) -> str:
    times = milliseconds(output)
    gpu = re.search(r"^Measured on (.+)\.$", output, re.MULTILINE)
    setting = re.search(r"PyTorch (\d+\.\d+).* Shapes: (.+)\.$", output, re.MULTILINE)
    names = [name for _, *pair in ROWS for name in pair]
    if not gpu or not setting or not times.keys() >= {*names}:
        raise ValueError("this is not the whole output of `./dev bench optimizers` on a GPU")
    scale = (WIDTH - LEFT - RIGHT) / max(times[name] for name in names)
    height = TOP + ROW * len(ROWS) + 4
    title = f"One optimizer step of {setting[2]} on an {gpu[1]}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}"'
        f' viewBox="0 0 {WIDTH} {height}">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        text(16, 30, title, ' class="title"'),
        text(16, 62, "Wall time; shorter is better"),
        bar("ours", LEFT, 49, BAR),
        text(LEFT + 22, 62, "gpumemd"),
        bar("peer", LEFT + 110, 49, BAR),
        text(LEFT + 132, 62, f"PyTorch {setting[1]}, fused"),
    ]
    for number, (label, *pair) in enumerate(ROWS):
        top = TOP + number * ROW
        parts.append(text(16, top + BAR + 5, label))
        for kind, name, y in zip(("ours", "peer"), pair, (top, top + BAR + 2), strict=True):
            width = times[name] * scale
            parts.append(bar(kind, LEFT, y, width))
            parts.append(text(LEFT + width + 6, y + 13, f"{times[name]:.1f} ms"))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, default=HERE / "chart.txt")
    parser.add_argument("--to", type=Path, default=HERE.parent / "docs/chart.svg")
    args = parser.parse_args()
    try:
        args.to.write_text(draw(args.source.read_text()))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot draw {args.source}: {error}")


if __name__ == "__main__":
    main()
