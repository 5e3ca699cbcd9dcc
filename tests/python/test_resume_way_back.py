"""What the top of an epoch's body changes does not count twice in a successor."""

import collections
import contextlib
import itertools
import types

import lives
import numpy as np
import pytest
import torch
import unlisted_scripts
from loops import bits_of
from ranks import Crew
from small_jobs import ctl
from torch import nn

import gpumemd
from gpumemd._resume import cuda_graphs

EPOCHS, BATCHES = 3, 3


class Meter:
    def __init__(self):
        self.count, self.total, self.patience = 0, torch.zeros(()), 3

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def halve(model, _optimizer):
    model[0].weight.data.mul_(0.5)


def write_and_undo(model, _optimizer):
    with torch.no_grad():
        model[0].weight.neg_().neg_()


WRITES = {
    "weight": halve,
    "undone": write_and_undo,
    "momentum": lambda _, optimizer: optimizer.state.clear(),
}


def train(job, dies_at=None, write=None, is_guarded=False, device="cpu", **options):
    """Without a job's name it uses no resume. It dies before the commit of step `dies_at`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).to(device)
    model.register_buffer("seen", torch.zeros(3, dtype=torch.uint8, device=device))
    model.peak = torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    log = {"loss": 0.0, "begun": 0, "history": [], "sum": torch.zeros((), device=device)}
    log |= {"array": np.zeros(2), "counts": collections.Counter(), "all": []}
    stats, meter, noise = types.SimpleNamespace(steps=0), Meter(), torch.Generator()
    total, results = torch.zeros((), device=device), log["history"]
    extra = {"log": log, "more": [stats], "meter": meter, "total": total, "noise": noise}
    run = job and gpumemd.resume(job, model, optimizer, extra, copy_every=1, **options)
    for epoch in range(run.epoch if run else 0, EPOCHS):
        log.update(loss=0.0, begun=log["begun"] + 1, sum=torch.zeros((), device=device), all=[])
        log["array"][:], stats.steps, meter.count, meter.total = 0, 0, 0, torch.zeros(())
        log["counts"].clear()
        results.append(torch.rand((), generator=noise).item())
        total.zero_()
        model.peak.data.zero_()
        model.seen = torch.zeros_like(model.seen)
        model[1].reset_running_stats()
        if write and not (is_guarded and run and run.batch_index):
            WRITES[write](model, optimizer)
        for index in run.batches(range(BATCHES)) if run else range(BATCHES):
            loss = model(torch.randn(4, 32).to(device)).exp().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for each in log["sum"], total, model.peak.data:
                each.add_(loss.detach())
            for each in log["array"], model.seen, meter.total:
                each[...] += 1
            log["loss"] += loss.item()
            log["all"].append(loss.detach())
            log["counts"]["steps"] += 1
            stats.steps, meter.count = stats.steps + 1, meter.count + 1
            if epoch * BATCHES + index == dies_at:
                lives.die()
            if run:
                run.commit()
                run.protect()
        sums = [log["loss"], log["begun"], log["array"].tolist(), dict(log["counts"]), stats.steps]
        tensors = [log["sum"], *log["all"], total, model.peak, meter.total, *model.buffers()]
        results.append([sums, meter.count, [each.tolist() for each in tensors]])
    return bits_of([model.state_dict(), optimizer.state_dict(), results])


def train_with_namespaces(*arguments, **named):
    torch.serialization.add_safe_globals([types.SimpleNamespace])
    return train(*arguments, **named)


@pytest.fixture(scope="module")
def server():
    with Crew(1) as crew:
        yield crew


@pytest.fixture
def launch(server, daemon):
    return unlisted_scripts.launcher(server, daemon, train_with_namespaces)


def test_totals_that_are_reset_there_keep_their_sums(launch, tmp_path):
    assert [launch("job", step, "undone") for step in (1, 2, 3, 5)] == [None] * 4
    ctl("snapshot", "job", str(tmp_path / "file"))
    ctl("delete", "job")
    assert launch("job", 7, "undone", fallback=tmp_path / "file") is None
    expected = launch(None, None, "undone")
    assert isinstance(expected, list)
    assert launch("job", None, "undone") == expected


@pytest.mark.parametrize("write", ["weight", "momentum"])
def test_a_write_that_cannot_be_undone_is_refused_and_loses_nothing(launch, write):
    assert launch("job", 4, write) is None
    for changed in None, "keep":
        assert "if run.batch_index == 0" in str(launch("job", None, write, changed=changed))
    assert launch("job", None, write, is_guarded=True) == launch(None, None, write)


def test_a_write_that_is_meant_stays(launch):
    assert launch("job", 7) is None
    result = launch("job", None, "weight", changed="apply")
    assert isinstance(result, list) and result[0] != launch(None)[0]


def test_totals_keep_their_sums_on_each_device(daemon, device, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def resume(*arguments, **named):
        return runs.enter_context(stock(*arguments, **named))

    stock, runs = gpumemd.resume, contextlib.ExitStack()
    monkeypatch.setattr(lives, "die", interrupt)
    monkeypatch.setattr(gpumemd, "resume", resume)
    with pytest.raises(KeyboardInterrupt), runs:
        train("job", 5, device=device)
    with pytest.raises(gpumemd.Error, match=r"'weights/0\.weight' was changed"), runs:
        train("job", write="weight", device=device)
    with runs:
        assert train("job", device=device) == train(None, device=device)


def test_what_only_successors_assign_stays(daemon):
    for _ in range(4):
        state, meter = {"restarts": 0, "starts": [], "loss": 0}, Meter()
        with gpumemd.resume("job", nn.Linear(2, 2), None, {"state": state, "meter": meter}) as run:
            if run.resumed:
                state["restarts"] += 1
                state["starts"].append(run.step)
                state.setdefault("added", run.step)
                meter.patience += 1
            state["loss"] = meter.count = 0
            for _ in itertools.islice(run.batches(range(9)), 1):
                state["loss"] += 1
                meter.count += 1
                run.commit()
    assert state == {"restarts": 3, "starts": [1, 2, 3], "added": 1, "loss": 4}
    assert (meter.patience, meter.count) == (6, 4)


def test_a_graph_that_is_captured_before_the_loop_keeps_its_tensors(daemon, device, monkeypatch):
    is_real = torch.device(device).type == "cuda"
    if not is_real:
        monkeypatch.setattr(cuda_graphs, "exist", lambda _: True)

    def capture(tensors):
        def count():
            for each in tensors:
                each.add_(1)

        count()  # The warm-up.
        if not is_real:
            return count
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            count()
        return graph.replay

    for _ in range(2):
        model, log = nn.Linear(2, 2, device=device), {}
        with gpumemd.resume("job", model, None, {"log": log}) as run:
            model.count, log["count"] = (torch.zeros(2, device=device) for _ in range(2))
            replay = capture([model.count, log["count"]])
            for _ in itertools.islice(run.batches(range(9)), 2):
                replay()
                run.commit()
        del replay
    assert model.count.tolist() == log["count"].tolist() == [5, 5]


def test_weights_that_are_halved_after_each_commit_are_refused(daemon):
    model = nn.Linear(32, 32, bias=False)
    with gpumemd.resume("job", model) as run, pytest.raises(gpumemd.Error, match="again"):
        for _ in run.batches(range(3)):
            run.commit()
            model.weight.detach().mul_(0.5)


def test_what_lies_before_the_next_of_several_loops_counts(daemon):
    for stop in 1, 2, 3:
        model, log = nn.Linear(2, 2), {"sum": 0}
        model.scale, model.bias.data = 1.0, torch.ones(2)
        with gpumemd.resume("job", model, None, {"log": log}) as run:
            for index in range(run.step // 2, stop):
                log["sum"], model.scale = 0, model.scale / 2
                model.bias.data /= 2
                for _ in run.batches(range(9), 2 * index + 2):
                    log["sum"] += 1
                    run.commit()
    assert (log["sum"], model.scale, model.bias.tolist()) == (2, 1 / 8, [1 / 8] * 2)
