"""Measured speeds stand on the performance pages. The README may repeat them exactly."""

# ruff: noqa: RUF001 (the pages write ratios with a multiplication sign)

import re
from pathlib import Path

import pytest
from pages import PAGES, prose

README = Path("README.md")
PERFORMANCE = [page for page in PAGES if page.name.startswith("performance")]
# Its numbers are assumptions, and what follows from them.
NOT_MEASURED = (Path("docs/scaling.md"), "a-model-of-one-step")

NUMBER = r"(?<![\d.,])\d+(?:[.,]\d+)*"
# Timeouts and intervals are in seconds or whole milliseconds, so this cannot look for those.
SPEED = re.compile(
    rf"{NUMBER}(?:×(?!\d)| (?:ns|µs|[MGT]B/s)\b| times (?:as fast|faster|the speed))|\d+\.\d+ ms\b"
)
FIGURE = re.compile(rf"{NUMBER}(?:×|%| (?:ns|µs|ms|s|[MGT]B/s|times)\b)")


@pytest.mark.parametrize("page", sorted({*PAGES} - {README, *PERFORMANCE}), ids=str)
def test_no_other_page_has_a_measured_speed(page):
    texts = (text for heading, text in prose(page) if (page, heading) != NOT_MEASURED)
    assert [found for text in texts for found in SPEED.findall(text)] == []


def test_a_speed_is_told_from_a_limit():
    speeds = ["3.51 ms", "1,713 µs", "54 GB/s", "2.22×", "2.6 times as fast"]
    others = ["100 ms", "0.02 s", "8 × 1,024", "4×4 blocks", "1.5 times as long", "512 MiB"]
    assert [found for text in speeds + others for found in SPEED.findall(text)] == speeds


def test_the_readme_repeats_the_performance_pages_figures():
    def figures(*pages):
        return {each for page in pages for _, text in prose(page) for each in FIGURE.findall(text)}

    assert figures(README)
    assert figures(README) - figures(*PERFORMANCE) == set()
