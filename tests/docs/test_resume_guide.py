"""The worked crash of resume.md prints what the page shows."""

import re
import subprocess
import sys
from pathlib import Path

from pages import blocks


def without_measurements(text):
    return re.sub(r"\d+\.\d+", "N", text)


def test_the_worked_crash_ends_as_the_unbroken_run(daemon, tmp_path):
    page = {(each.heading, each.language): each.code for each in blocks(Path("docs/resume.md"))}
    (tmp_path / "train.py").write_text(page["resume", "python"])
    commands = page["a-worked-crash", "sh"].replace("python", sys.executable)
    done = subprocess.run(
        ["bash", "-c", f"exec 2>&1\n{commands}"], cwd=tmp_path, capture_output=True, check=True
    )
    # A shell that is not interactive says more about the process that was killed.
    printed = re.sub(r".*Killed.*", "Killed", done.stdout.decode())
    assert without_measurements(printed) == without_measurements(page["a-worked-crash", "text"])
    unbroken, resumed = re.findall(r"final loss (\S+)", printed)
    assert unbroken == resumed
