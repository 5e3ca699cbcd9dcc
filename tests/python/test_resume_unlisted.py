"""State that the script has not put in `extra` comes back, or the job is refused."""

import copy
import itertools
import shutil

import loops
import pytest
import torch
import unlisted_scripts
from ranks import Crew
from small_jobs import ctl
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau, StepLR
from unlisted_scripts import SCHEDULERS, Forgetful, warm_up

import gpumemd


@pytest.fixture(scope="module")
def server():
    with Crew(1) as crew:
        yield crew


@pytest.fixture
def launch(server, daemon):
    return unlisted_scripts.launcher(server, daemon)


class Holder:
    def __init__(self, scheduler):
        self.parts = {"scheduler": scheduler}

    def state_dict(self):
        return self.parts["scheduler"].state_dict()

    def load_state_dict(self, state):
        self.parts["scheduler"].load_state_dict(state)


class Noam:
    """A scheduler with no base class."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.count**-0.5

    def state_dict(self):
        return {"count": self.count}


def rates(make, stop, extra=lambda _: {}, after_resume=False, **options):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler, seen = None if after_resume else make(optimizer), []
    with gpumemd.resume("job", model, optimizer, extra(scheduler), **options) as run:
        scheduler = scheduler or make(optimizer, run.step)
        while run.step < stop:
            model(torch.ones(2)).sum().backward()
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            optimizer.zero_grad()
            run.commit()
    return seen


def test_a_scheduler_is_refused_before_the_job_has_a_step(daemon):
    with pytest.raises(gpumemd.Error, match=r"a LambdaLR that resume was not given.*extra="):
        rates(warm_up, 3)
    with pytest.raises(gpumemd.Error, match="a Noam that resume was not given"):
        rates(Noam, 3)
    assert rates(warm_up, 2, lambda each: {"scheduler": each}) == pytest.approx([0.05, 0.1])


@pytest.mark.parametrize("has_first", [False, True])
@pytest.mark.parametrize("make", [ReduceLROnPlateau, lambda optimizer: StepLR(optimizer, 2)])
def test_one_that_would_first_step_after_an_epoch_is_refused_at_once(daemon, make, has_first):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    extra, unlisted = {"first": warm_up(optimizer)} if has_first else {}, make(optimizer)
    with gpumemd.resume("job", model, optimizer, extra) as run:
        for _ in range(2):
            with pytest.raises(gpumemd.Error, match=f"a {type(unlisted).__name__} that resume"):
                run.commit()
        del unlisted
        run.commit()


@pytest.mark.parametrize("options", [{"extra": lambda x: {"x": Holder(x)}}, {"after_resume": True}])
def test_one_whose_place_a_successor_finds_is_accepted(daemon, options):
    seen = rates(warm_up, 2, **options) + rates(warm_up, 4, **options)
    assert seen == pytest.approx([0.05, 0.1, 0.15, 0.2])


def test_one_that_needs_no_state_is_accepted(daemon):
    def halving(optimizer):
        return ExponentialLR(optimizer, 0.5)

    assert rates(halving, 2) + rates(halving, 4) == [1, 0.5, 0.25, 0.125]


def test_a_successor_that_lacks_a_later_scheduler_or_starts_it_anew_must_say_so(daemon):
    rates(warm_up, 2, after_resume=True)
    with pytest.raises(gpumemd.Error, match="has not built it again"):
        rates(lambda *_: None, 4, after_resume=True)
    anew = rates(lambda each, _: warm_up(each), 4, after_resume=True, changed="apply")
    assert anew == pytest.approx([0.05, 0.1])


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_one_built_after_resume_gets_its_state_in_run_batches(launch, scheduler):
    assert [launch("job", step, scheduler) for step in (2, 4, 7)] == [None] * 3
    assert launch("job", None, scheduler) == launch(None, None, scheduler)


@pytest.mark.parametrize("scheduler", ["sequence", "plateau"])
def test_in_another_loop_the_successor_is_refused_and_loses_nothing(launch, scheduler):
    assert launch("job", 5, scheduler, "steps") is None
    assert "is not as the job left it" in str(launch("job", None, scheduler, "steps"))
    expected = launch(None, None, scheduler, "steps")
    assert launch("job", None, scheduler, "steps", changed="keep") == expected


def test_a_scheduler_that_steps_after_each_commit_is_refused(daemon):
    def train(name, steps_first):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        optimizer.step()
        scheduler = warm_up(optimizer)
        optimizer._opt_called = True
        with gpumemd.resume(name, model, optimizer, {"scheduler": scheduler}) as run:
            for _ in range(4):
                if steps_first:
                    scheduler.step()
                optimizer.step()
                run.commit()
                if not steps_first:
                    scheduler.step()

    train("sound", steps_first=True)
    with pytest.raises(gpumemd.Error, match=r"is stepped after each run\.commit"):
        train("late", steps_first=False)


@pytest.mark.parametrize("at_top", [None, "attributes"])
def test_attributes_come_back_after_kills_and_from_a_snapshot(launch, tmp_path, at_top):
    assert [launch("job", step, at_top=at_top) for step in (1, 2, 4, 6)] == [None] * 4
    ctl("snapshot", "job", str(tmp_path / "file"))
    ctl("delete", "job")
    named = {"at_top": at_top, "fallback": tmp_path / "file"}
    assert launch("job", 9, **named) is None
    assert launch("job", **named) == launch(None, at_top=at_top)


@pytest.mark.parametrize("at_top", ["scale", "rate"])
def test_a_decay_at_the_top_of_an_epoch_never_counts_twice(launch, at_top):
    assert launch("job", 2, at_top=at_top) is None
    assert "twice" in str(launch("job", at_top=at_top))
    assert launch("job", at_top=at_top, changed="keep") == launch(None, at_top=at_top)


def test_attributes_come_back_from_each_copy(daemon, device, tmp_path):
    def script(device):
        model = nn.Linear(4, 4, device=device)
        model.projection = torch.randn(4, 4, device=device)  # Each successor has another seed.
        model.mean, model.last, model.all = torch.zeros(4, device=device), None, []
        optimizer = torch.optim.AdamW(model.parameters())

        def body(_step):
            y = model(torch.randn(4, device=device) @ model.projection) - model.mean
            model.mean.data.lerp_(y.detach(), 0.1)
            y.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.last = y
            model.all.append(y.detach())

        return loops.Script(model, optimizer, body, probe=lambda: (model.last, model.all))

    loops.check(script, device, tmp_path)


def test_an_edit_takes_effect_unless_the_job_has_changed_that_attribute(daemon):
    model = Forgetful()
    with gpumemd.resume("job", model) as run:
        model(torch.ones(2, 4))
        run.commit()
    edited = Forgetful(scale=3.0)
    edited.temperature, edited.config.name, edited.counts["new"] = 9.0, "b", 1
    history, mean = edited.history, edited.mean
    with gpumemd.resume("job", edited):
        assert (edited.scale, edited.config.name, edited.counts["new"]) == (3.0, "b", 1)
        assert (edited.temperature, edited.config.gain, edited.counts["calls"]) == (1.9, 1.1, 1)
        assert edited.weights.tolist() == [1] * 4
        assert edited.history is history and history == model.history
        assert edited.mean is mean and torch.equal(mean, model.mean)
    wider = Forgetful(scale=3.0, width=5)
    with gpumemd.resume("job", wider):
        assert wider.weights.tolist() == [3] * 5


def test_a_flag_for_what_only_this_process_has_made_is_not_kept(daemon):
    for _ in range(2):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        with gpumemd.resume("job", model) as run:
            assert not hasattr(model[0], "is_open") and not hasattr(model[1], "hooks_installed")
            model[0].is_open, model[0].copy, model[1].hooks_installed = True, shutil.copy, True
            model[0].count = getattr(model[0], "count", 0) + 1
            run.commit()
            copy.deepcopy(model)
    assert model[0].count == 2


def test_a_list_that_gains_a_tensor_with_each_step_seldom_slows_a_commit(daemon, monkeypatch):
    model, scans = nn.Linear(2, 2), []
    model.losses = []
    with gpumemd.resume("job", model) as run:
        refresh = run._job.refresh
        monkeypatch.setattr(run._job, "refresh", lambda: scans.append(run.step) or refresh())
        for step in range(300):
            model.losses.append(torch.tensor(float("nan") if step == 9 else step / 2))
            run.commit()
        assert run.diverged_at is None
    assert scans == [0, 1, 2, 3, 4, 256]


def test_an_output_that_a_compiled_graph_has_overwritten_is_left_out(daemon):
    model = nn.Linear(2, 2)
    with gpumemd.resume("job", model) as run:
        model.last, model.count = torch.ones(2), 1
        run.commit()
        torch._C._set_storage_access_error_msg(model.last, "overwritten by a subsequent run")
        run.commit()
    with gpumemd.resume("job", successor := nn.Linear(2, 2)):
        assert successor.count == 1 and not hasattr(successor, "last")


def test_a_scheduler_may_still_lack_its_optimizer(daemon):
    class Wrapper(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    gpumemd.resume("job", nn.Linear(2, 2)).finish()
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = StepLR(optimizer, 2)
    assert Wrapper(scheduler).optimizer is optimizer
    del scheduler.optimizer
    assert not hasattr(scheduler, "optimizer")


def test_no_commit_pickles_the_tensor_rate_of_a_later_scheduler(daemon, device):
    seen = []
    for _ in range(2):
        model = nn.Linear(2, 2, device=device)
        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(1.0, device=device))
        with gpumemd.resume("job", model, optimizer) as run:
            scheduler = StepLR(optimizer, 1, 0.5)
            for _ in itertools.islice(run.batches(range(9)), 2):
                seen.append(float(scheduler.get_last_lr()[0]))
                optimizer.step()
                scheduler.step()
                run.commit()
                assert run._job._pickled_tensors == 0
    assert seen == [1, 0.5, 0.25, 0.125]


def test_a_list_of_each_steps_outputs_takes_a_few_tensors_and_comes_back(daemon, device):
    def row(step):
        labels = torch.arange(step % 3, device=device)
        return {"loss": torch.tensor(step / 2, device=device), "more": (labels, [step, labels])}

    for steps in 20, 40:
        model = nn.Linear(2, 2, device=device)
        model.outputs = outputs = []
        with gpumemd.resume("job", model) as run:
            for step in range(run.step, steps):
                outputs.append(row(step))
                run.commit()
            assert len(run._job.placement.table.entries) == 5
    torch.testing.assert_close(outputs, list(map(row, range(40))), rtol=0, atol=0)
    assert type(outputs[0]["more"]) is tuple


def test_a_write_without_a_sign_reaches_a_list_of_tensors(daemon, device):
    for _ in range(2):
        model = nn.Linear(2, 2, device=device)
        with gpumemd.resume("job", model) as run:
            if not run.resumed:
                model.means = [torch.zeros((), device=device) for _ in range(8)]
            for _ in range(3):
                model.means[7].data.add_(1)
                run.commit()
    assert model.means[7] == 6
