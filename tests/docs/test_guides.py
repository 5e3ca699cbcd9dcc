"""A guide's steps work when they are taken in order."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pages import blocks


def test_the_node_guide_leads_from_no_daemon_to_none(bin_dir, tmp_path):
    marker = "run by tests/docs/test_guides.py"
    steps = [block for block in blocks(Path("docs/node.md")) if block.marker == marker]
    path = os.pathsep.join([str(bin_dir), str(Path(sys.executable).parent), os.environ["PATH"]])
    # pytest's own temporary paths can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="gpumemd-test-", dir="/tmp") as directory:
        env = os.environ | {"PATH": path, "GPUMEMD_DIR": directory, "CUDA_VISIBLE_DEVICES": ""}

        def shell(script):
            command = ["bash", "-e", "-c", script]
            return subprocess.run(
                command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
            )

        try:
            done = shell("".join(step.code for step in steps))
            still_runs = shell("gpumemctl status").returncode == 0
        finally:
            shell("gpumemctl down --force")
    assert done.returncode == 0, done.stdout + done.stderr
    (promised,) = (line for step in steps for line in step.prints)
    assert promised in done.stdout.splitlines()
    assert "8 GiB" in done.stdout
    assert not still_runs
