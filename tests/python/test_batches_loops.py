"""Training loops around run.batches: the manual's, and those that read ahead."""

import collections
import concurrent.futures
import io
import itertools
import re
import sys
import types
from pathlib import Path

import pytest

pytest.importorskip("tqdm")

import torch
from lives import die
from loader_cases import seed
from loops import bits_of
from processes import Process
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import gpumemd

MANUAL = Path(__file__).parents[2] / "docs" / "resume-data.md"
EPOCH_LOOP = re.search(r"## A loop over epochs.*?```python\n(.*?)```", MANUAL.read_text(), re.S)[1]


class Unprotected:
    """Stands in for a Run, and leaves the loader to itself."""

    epoch = 0

    def batches(self, loader):
        for index, batch in enumerate(loader):
            self.batch_index = index
            yield batch

    def commit(self):
        pass

    finish = commit


def script_objects(life):
    seed(0)
    data = TensorDataset(torch.randn(10, 3), torch.randn(10, 1))
    seed(life)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        "train_loader": DataLoader(data, 4, shuffle=True),
        "validation_loader": DataLoader(data, 10),
        "loss_of": nn.functional.mse_loss,
        "epochs": 2,
        "torch": torch,
        "gpumemd": gpumemd,
    }


def run_manuals_loop(names, before_line):
    def trace(frame, event, _):
        if frame.f_code.co_filename != MANUAL.name:
            return None
        if event == "line":
            before_line(names)
        return trace

    sys.settrace(trace)
    try:
        exec(compile(EPOCH_LOOP, MANUAL.name, "exec"), names)
    finally:
        sys.settrace(None)
    states = [names[name].state_dict() for name in ("model", "optimizer")]
    return bits_of(states), names["scheduler"].get_last_lr(), names["log"]


def unbroken_loop():
    """What it ends with, and how many lines it runs."""
    stand_in = types.SimpleNamespace(resume=lambda *_, **__: Unprotected())
    lines = []
    return run_manuals_loop(script_objects(0) | {"gpumemd": stand_in}, lines.append), len(lines)


def loop_that_stops(line, stop):
    lines = itertools.count()
    run_manuals_loop(script_objects(0), lambda names: next(lines) == line and stop(names))


def killed_loop(pipe, line):
    loop_that_stops(line, lambda _: die())


def successors_result():
    names = script_objects(0)
    return run_manuals_loop(names, lambda _: None)


@pytest.mark.filterwarnings("error:Detected call")
def test_the_manuals_loop_is_right_after_a_kill_before_any_line(daemon):
    expected, lines = unbroken_loop()
    for line in range(lines):
        with Process(killed_loop, line) as process:
            assert process.wait() == -9
        assert successors_result() == expected, f"killed after {line} lines"


def start(**extra):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = gpumemd.resume("job", model, optimizer, extra={"scheduler": scheduler, **extra})
    return types.SimpleNamespace(run=run, model=model, optimizer=optimizer, scheduler=scheduler)


def backward(job):
    job.model(torch.ones(1)).backward()


def step(job):
    job.optimizer.step()
    job.optimizer.zero_grad()
    job.run.commit()


def train(job, batches, accumulate=1):
    for count, _ in enumerate(batches, start=1):
        backward(job)
        if count % accumulate == 0:
            step(job)


@pytest.mark.filterwarnings("error:Detected call")
def test_a_decay_at_the_top_of_an_epoch_is_not_applied_twice(daemon):
    job = start()
    with job.run:
        train(job, itertools.islice(job.run.batches(range(5)), 2))
    job = start()
    job.scheduler.step()
    with job.run, pytest.raises(gpumemd.Error, match="step it at the end of the epoch's body"):
        job.run.batches(range(5))


@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_rate_that_only_a_successor_sets_takes_effect(daemon, caplog, factor):
    for own in (1, factor):
        job = start()
        with job.run:
            job.optimizer.param_groups[0]["lr"] *= own
            train(job, itertools.islice(job.run.batches(range(5)), 2))
    assert caplog.text.count("a learning rate went from") == (factor != 1)


def test_draws_at_the_top_of_an_epoch_are_not_made_twice(daemon):
    job = start()
    with job.run:
        train(job, itertools.islice(job.run.batches(range(5)), 2))
    expected = torch.rand(())
    job = start()
    with job.run:
        torch.rand(())
        next(job.run.batches(range(5)))
        assert torch.rand(()) == expected


def test_a_validation_loader_does_not_count_as_an_epoch(daemon):
    job = start()
    with job.run:
        train(job, job.run.batches(range(3)))
        assert list(job.run.batches(range(2))) == [0, 1]  # That does no harm at the job's end.
        with pytest.raises(gpumemd.Error, match="iterate over a validation loader directly"):
            train(job, job.run.batches(range(3)))
    assert job.run.step == 3


def one_ahead(batches):
    waiting = next(batches)
    for batch in batches:
        yield waiting
        waiting = batch
    yield waiting


def three_ahead(batches):
    waiting = collections.deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > 3:
            yield waiting.popleft()
    yield from waiting


class Preloader:
    """As Apex's ImageNet example has it."""

    def __init__(self, batches):
        self.batches = batches
        self.waiting = next(batches)

    def __iter__(self):
        return self

    def __next__(self):
        batch, self.waiting = self.waiting, next(self.batches)
        return batch


def loading_after_the_step(batches):
    waiting = collections.deque([next(batches), next(batches)])
    while waiting:
        yield waiting.popleft()
        waiting.extend(itertools.islice(batches, 1))


def in_a_thread(batches):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        while True:
            yield pool.submit(next, batches).result()


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "prefetch", [one_ahead, three_ahead, Preloader, loading_after_the_step, in_a_thread]
)
@pytest.mark.parametrize("loader", [range(20), DataLoader(range(20))], ids=["numbers", "tensors"])
def test_a_prefetcher_around_the_batches_is_an_error_with_the_remedy(
    daemon, prefetch, accumulate, loader
):
    job = start()
    with job.run, pytest.raises(gpumemd.Error, match=r"run.batches\(Prefetcher\(loader\)\)"):
        train(job, prefetch(job.run.batches(loader)), accumulate)
    assert job.run.step <= 1


def test_a_loop_that_fetches_the_next_batch_before_its_commit_is_an_error(daemon):
    job = start()
    batches = job.run.batches(range(20))
    next(batches)
    with job.run, pytest.raises(gpumemd.Error, match="ahead of the loop"):
        for _ in range(2):
            backward(job)
            next(batches)
            step(job)


def test_a_loop_that_holds_the_next_batch_in_a_variable_is_an_error(daemon):
    job = start()
    batches = job.run.batches(DataLoader(range(20)))
    waiting = next(batches)
    with job.run, pytest.raises(gpumemd.Error, match="ahead of the loop"):
        for _ in range(2):
            inputs, waiting = waiting.float(), next(batches)
            job.model(inputs).backward()
            step(job)


def by_pairs(job, batches):
    for inputs, _upcoming in itertools.pairwise(batches):
        job.model(inputs.float()).backward()
        step(job)


def one_behind(job, batches):
    waiting = None
    for batch in batches:
        if waiting is not None:
            backward(job)
            step(job)
        waiting = batch


@pytest.mark.parametrize("loop", [by_pairs, one_behind])
def test_a_for_loop_that_trains_on_the_batch_before_is_an_error(daemon, loop):
    job = start()
    with job.run, pytest.raises(gpumemd.Error, match="ahead of the loop"):
        loop(job, job.run.batches(DataLoader(range(20))))


def through_a_filter(job, batches):
    def kept():
        for batch in batches:
            if batch:
                yield batch

    train(job, kept())


def through_a_filtering_expression(job, batches):
    train(job, (batch + 1 for batch in batches if batch))


def passing_over_the_first(job, batches):
    while (batch := next(batches, None)) is not None:
        if batch:
            backward(job)
            step(job)


def with_a_bar(job, batches):
    train(job, tqdm(batches, file=io.StringIO()), accumulate=2)


def through_a_generator(job, batches):
    train(job, (batch + 1 for batch in batches), accumulate=2)


def passing_over_some(job, batches):
    for batch in batches:
        if batch in (0, 1, 5):
            continue
        backward(job)
        step(job)


def collecting_micro_batches(job, batches):
    while group := list(itertools.islice(batches, 4)):
        for _ in group:
            backward(job)
        step(job)


@pytest.mark.parametrize(
    "loop",
    [
        *(with_a_bar, through_a_generator, passing_over_some, collecting_micro_batches),
        *(through_a_filter, through_a_filtering_expression, passing_over_the_first),
    ],
)
@pytest.mark.parametrize("size", [6, 12])
def test_a_loop_that_holds_no_batch_back_is_accepted(daemon, loop, size):
    job = start()
    with job.run:
        for _ in range(2):
            loop(job, job.run.batches(DataLoader(range(size))))
        assert job.run.epoch == 2
