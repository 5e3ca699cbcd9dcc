"""README.md keeps its promises."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pages import ROOT, blocks, links
from processes import Process

README = Path("README.md")
STEPS, KILLED_AT = 140, 130


def _train(pipe, script, dies_before):
    import torch  # noqa: PLC0415

    import gpumemd  # noqa: PLC0415

    commit, backward, steps = gpumemd.Run.commit, torch.Tensor.backward, []

    def die_if(call):
        if (call, len(steps)) == (dies_before, KILLED_AT):
            os.kill(os.getpid(), signal.SIGKILL)

    def backward_or_die(loss):
        die_if("backward")
        backward(loss)

    def commit_or_die(run):
        die_if("commit")
        steps.append(run.step)
        commit(run)

    gpumemd.Run.commit, torch.Tensor.backward = commit_or_die, backward_or_die
    torch.manual_seed(0)
    exec(script, names := {})
    pipe.send((names["run"].source, steps, names["model"].weight.tolist()))


@pytest.mark.parametrize(("dies_before", "source"), [("backward", "live"), ("commit", "host")])
def test_the_loop_survives_a_kill(daemon, dies_before, source):
    (script,) = (block.code for block in blocks(README) if block.language == "python")
    assert "steps=100_000" in script
    script = script.replace("steps=100_000", f"steps={STEPS}")
    with Process(_train, script, None) as unbroken:
        _, _, weights = unbroken.receive()
    with Process(_train, script, dies_before) as killed:
        assert killed.wait() == -signal.SIGKILL
    with Process(_train, script, None) as successor:
        found = successor.receive()
    # Which step has the newest host copy depends on the machine's speed.
    first = KILLED_AT if source == "live" else min(found[1][0], KILLED_AT)
    assert found == (source, list(range(first, STEPS)), weights)


def test_it_leads_to_every_page():
    assert "docs/README.md" in links(README)
    pages = {path.name for path in ROOT.glob("docs/*.md")} - {"README.md"}
    assert pages - set(links("docs/README.md")) == set()


@pytest.mark.skipif(not (ROOT / "bench/chart.txt").exists(), reason="needs the source tree")
def test_the_chart_is_drawn_from_the_benchmarks_output(tmp_path):
    def draw(output):
        (tmp_path / "output").write_text(output)
        command = [sys.executable, ROOT / "bench/chart.py", "output", "--to", "chart.svg"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.stderr or (tmp_path / "chart.svg").read_text()

    output = (ROOT / "bench/chart.txt").read_text()
    assert draw(output) == (ROOT / "docs/chart.svg").read_text()
    assert ">12.3 ms<" in draw("  FusedAdam    12.34 ms\n" + output)
    assert "not the whole output" in draw(output.partition("  bf16: ")[0])
