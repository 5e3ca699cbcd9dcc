"""The contract of gpumemd.resume, within one process."""

import copy
import gc
import io
import logging
import subprocess

import pytest
import torch
from kill_job import striped_mask
from torch import nn

import gpumemd
from gpumemd.optimizers import FusedAdam


def build(device="cpu", width=8, lr=0.1):
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(8, 8), nn.Linear(8, 8)
        )
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model, FusedAdam(model.parameters(), lr=lr)


def backward(model):
    model(torch.randn(4, 8, device=model[0].weight.device)).square().mean().backward()


def train(model, optimizer, run, steps):
    for _ in range(steps):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
        if run:
            run.commit()


def snapshot(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def leave_job(device="cpu", steps=3):
    """Trains and closes "job". Returns its state."""
    model, optimizer = build(device)
    with gpumemd.resume("job", model, optimizer) as run:
        train(model, optimizer, run, steps)
        return snapshot(model, optimizer)


@pytest.fixture
def job(daemon):
    model, optimizer = build()
    return model, optimizer, gpumemd.resume("job", model, optimizer)


def test_the_first_time_moves_all_state_into_the_pool(daemon, device):
    states = []
    for protected in (False, True):
        model, optimizer = build(device)
        train(model, optimizer, None, 2)
        optimizer.set_masks({model[0].weight: striped_mask(model[0].weight)})
        backward(model)
        run = gpumemd.resume("job", model, optimizer) if protected else None
        moved = model[0].weight.grad
        train(model, optimizer, run, 2)
        states.append(snapshot(model, optimizer))
    assert_same(*states)
    weight = model[0].weight
    homes = {"weights/0.weight": weight, "gradients/0.weight": moved}
    homes["buffers/1.running_mean"] = model[1].running_mean
    homes["exp_avg/0.weight"] = optimizer.state[weight]["exp_avg"]
    homes["masks/0.weight"] = optimizer.state[weight]["mask"]
    for name, tensor in homes.items():
        assert run.pool.tensor(name).data_ptr() == tensor.data_ptr(), name
    assert "exp_avg/0.bias" not in run.pool.names()


def test_a_meta_model_attaches_and_stays_tied_and_frozen(daemon, device, caplog):
    expected = leave_job(device)
    model, optimizer = build("meta")
    with caplog.at_level(logging.INFO, "gpumemd"):
        run = gpumemd.resume("job", model, optimizer, device=device)
    assert (run.step, run.resumed, run.repaired, run.deaths) == (3, True, False, 0)
    assert "at step 3" in caplog.text
    assert " s ago" in caplog.text
    assert_same(snapshot(model, optimizer), expected)
    assert model[3].weight is model[2].weight
    assert isinstance(model[0].weight, nn.Parameter)
    assert not model[0].bias.requires_grad
    train(model, optimizer, run, 1)
    assert not torch.equal(model[0].weight, expected[0]["0.weight"])
    assert torch.equal(model[0].bias, expected[0]["0.bias"])


def test_a_new_meta_model_needs_initialize(daemon, device):
    with pytest.raises(gpumemd.Error, match="pass `initialize`"):
        gpumemd.resume("job", *build("meta"), device=device)
    with pytest.raises(gpumemd.Error) as failure:
        gpumemd.open_pool("job", device, read_only=True)
    assert failure.value.code == "NOT_FOUND"
    for value in (7, 9):
        model, optimizer = build("meta")
        fill = lambda m, value=value: m[0].weight.fill_(value)  # noqa: E731
        with gpumemd.resume("job", model, optimizer, device=device, initialize=fill):
            assert model[0].weight.unique().tolist() == [7]


def test_channels_last_weights_keep_their_layout(daemon, device):
    results = []
    for protected in (False, True):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 4, 3).to(device, memory_format=torch.channels_last)
        optimizer = FusedAdam(model.parameters())
        run = gpumemd.resume("job", model, optimizer) if protected else None
        model.weight.grad = torch.randn(4, 4, 3, 3, device=device)
        optimizer.step()
        if run:
            run.commit()
        assert model.weight.is_contiguous(memory_format=torch.channels_last)
        results.append(model.weight.detach().clone())
    assert_same(*results)


def untie(model, optimizer):
    model[3].weight = nn.Parameter(model[2].weight.detach().clone())
    return model, FusedAdam(model.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: build(width=4), r"weight 0.weight was float32 \[8, 8\] and is now float32 \[4, 8"),
        (lambda: build(lr=0.2), "lr of group 0 of optimizer 0 was 0.1 and is now 0.2"),
        (lambda: untie(*build()), "3.weight was tied to 2.weight and is now absent"),
        (lambda: (*build(), {"seen": {}}), "was absent and is now a dict"),
        (
            lambda: (m := build()[0], FusedAdam(list(m.parameters())[::-1], lr=0.1)),
            "parameter 0 of optimizer 0 was 0.weight in group 0 and is now 3.bias",
        ),
    ],
)
def test_a_difference_is_named_and_changes_nothing(daemon, change, message):
    expected = leave_job()
    changed = change()
    before = copy.deepcopy(changed[0].state_dict())
    with pytest.raises(gpumemd.Error, match=message):
        gpumemd.resume("job", *changed)
    assert_same(changed[0].state_dict(), before)
    model, optimizer = build()
    assert gpumemd.resume("job", model, optimizer).step == 3
    assert_same(snapshot(model, optimizer), expected)


def test_fresh_starts_over_with_any_model(daemon, device):
    leave_job(device)
    run = gpumemd.resume("job", *build(device, lr=0.5), fresh=True)
    assert (run.step, run.resumed) == (0, False)


def test_finish_deletes_the_pool_and_leaves_a_usable_model(daemon, device):
    model, optimizer = build(device)
    run = gpumemd.resume("job", model, optimizer)
    train(model, optimizer, run, 2)
    before = snapshot(model, optimizer)
    run.finish()
    assert gpumemd.resume("job", *build(device)).step == 0
    assert_same(snapshot(model, optimizer), before)
    train(model, optimizer, None, 1)
    assert int(optimizer.state[model[0].weight]["step"]) == 3
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    assert file.tell() < 10_000


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("before_commit", [True, False])
@pytest.mark.parametrize("whose", [0, 1])
def test_zero_grad_works_on_either_side_of_commit(daemon, whose, before_commit, set_to_none):
    plain = build()
    train(*plain, None, 3)
    model, optimizer = owners = build()
    run = gpumemd.resume("job", model, optimizer)
    actions = [lambda: owners[whose].zero_grad(set_to_none=set_to_none), run.commit]
    for _ in range(3):
        backward(model)
        optimizer.step()
        for action in actions if before_commit else reversed(actions):
            action()
    assert_same(snapshot(model, optimizer), snapshot(*plain))


def test_step_only_stages(job):
    model, optimizer, run = job
    before = model[0].weight.detach().clone()
    backward(model)
    optimizer.step()
    assert torch.equal(model[0].weight, before)
    run.commit()
    assert not torch.equal(model[0].weight, before)


def test_a_staged_step_is_never_dropped_in_silence(job):
    model, optimizer, run = job
    batches = run.batches([1, 2])
    next(batches)
    backward(model)
    optimizer.step()
    for misuse in (optimizer.step, optimizer.state_dict, run.close, run.finish, batches.__next__):
        with pytest.raises(gpumemd.Error, match=r"call run.commit\(\) before"):
            misuse()
    run.commit()
    assert int(optimizer.state[model[0].weight]["step"]) == 1


def test_gradients_may_not_cross_a_commit(daemon):
    model, _ = build()
    first, second = FusedAdam(model[0].parameters()), FusedAdam(model[1].parameters())
    run = gpumemd.resume("job", model, [first, second])
    backward(model)
    with pytest.raises(gpumemd.Error, match=r"commit only after optimizer.step\(\)"):
        run.commit()
    first.step()
    run.commit()
    backward(model)
    with pytest.raises(gpumemd.Error, match=r"'1.weight' was accumulated across a commit"):
        second.step()
    second.zero_grad()
    backward(model)
    second.step()
    run.commit()


def test_a_staged_gradient_may_not_change(job):
    model, optimizer, run = job
    backward(model)
    gradient = model[0].weight.grad
    optimizer.step()
    gradient.zero_()
    with pytest.raises(gpumemd.Error, match="changed in place"):
        run.commit()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, o, r: o.load_state_dict(o.state_dict()), "before gpumemd.resume"),
        (lambda m, o, r: o.add_param_group({"params": []}), "before gpumemd.resume"),
        (lambda m, o, r: (m.double(), o.step()), "'0.weight' was moved out of the pool"),
        (lambda m, o, r: (m.requires_grad_(), backward(m), o.step()), "'0.bias' was frozen"),
        (lambda m, o, r: (untie(m, o), r.commit()), "replaced its parameter '2.weight'"),
        (lambda m, o, r: (setattr(m[1], "running_var", None), r.commit()), "'1.running_var'"),
        (lambda m, o, r: o.step(), "no parameter has a gradient"),
        (lambda m, o, r: (backward(m), o.step(), o.last_grad_norm), r"call run.commit\(\)"),
        (lambda m, o, r: [(r.commit(), r.commit()) for _ in r.batches("ab")], "once a batch"),
        (lambda m, o, r: (next(r.batches("ab")), backward(m), r.batches("ab")), "run.abort"),
        (lambda m, o, r: gpumemd.resume("x", *build(), [1]), "map names"),
        (lambda m, o, r: (r.close(), o.step()), "run is closed"),
        (lambda m, o, r: (r.close(), r.commit()), "is closed"),
        (lambda m, o, r: gpumemd.resume("job", *build()), "live writer"),
        (lambda m, o, r: gpumemd.resume("job", *build(), fresh=True), "live writer"),
        (lambda m, o, r: gpumemd.resume("other", m, o), "live writer"),
        (lambda m, o, r: gpumemd.resume("x", m, torch.optim.SGD(m.parameters())), "FusedAdam"),
        (lambda m, o, r: gpumemd.resume("x", *build(), {"n": 3}), "state_dict"),
        (lambda m, o, r: gpumemd.resume("x", *build(), {"n": {1: lambda: 0}}), "pickled"),
        (lambda m, o, r: gpumemd.resume("x", *build(), device="tpu"), "cannot train on"),
    ],
)
def test_misuse_is_an_error(job, misuse, message):
    with pytest.raises(gpumemd.Error, match=message):
        misuse(*job)


def test_state_that_changes_after_the_commit_is_an_error(daemon):
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler = torch.amp.GradScaler("cpu")
    run = gpumemd.resume("job", model, optimizer, {"scheduler": scheduler, "scaler": scaler})
    batches = run.batches([1, 2])
    next(batches)
    backward(model)
    scaler.step(optimizer)
    with pytest.raises(gpumemd.Error, match=r"scaler.update"):
        run.commit()
    scaler.update()
    run.commit()
    scheduler.step()
    with pytest.raises(gpumemd.Error, match=r"changed after run.commit"):
        next(batches)


def test_an_average_or_a_draw_after_the_commit_is_noticed(daemon, caplog):
    model, optimizer = build()
    average = torch.optim.swa_utils.AveragedModel(model)
    run = gpumemd.resume("job", model, optimizer, {"average": average})
    actions = [int, lambda: torch.rand(1), lambda: average.update_parameters(model)]
    with pytest.raises(gpumemd.Error, match=r"extra\['average'\] was changed after"):
        for late in run.batches(actions):
            assert ("random numbers were drawn" in caplog.text) == (run.step == 2)
            run.commit()
            late()


def test_ctrl_c_just_after_the_commit_repeats_no_step(job, monkeypatch):
    model, optimizer, run = job
    commit = gpumemd._native.library.gpumemd_run_commit

    def interrupted(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(gpumemd._native.library, "gpumemd_run_commit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, run, 1)
    run.close()
    assert run.step == gpumemd.resume("job", *build()).step == 1


@pytest.mark.parametrize("end", ["close", "abort"])
def test_an_ended_run_no_longer_touches_its_pool(daemon, bin_dir, device, end):
    model, optimizer = build(device)
    run = gpumemd.resume("job", model, optimizer)
    optimizer.set_masks({model[0].weight: striped_mask(model[0].weight)})
    run.commit()
    train(model, optimizer, run, 2)
    expected = snapshot(model, optimizer)
    if end == "abort":
        model[0].weight.grad = torch.ones_like(model[0].weight)
        optimizer.step()
    getattr(run, end)()
    assert_same(snapshot(model, optimizer), expected)
    # Another process can take the lease.
    subprocess.run([bin_dir / "attach_bench", "job", device], input=b"", check=True)
    model.load_state_dict(build(device)[0].state_dict())
    assert gpumemd.resume("job", model, optimizer).step == 3
    assert_same(snapshot(model, optimizer), expected)


def test_a_checkpoint_starts_a_job_and_yields_to_its_pool(daemon):
    def start(checkpoint, length=20):
        model, optimizer = build()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, length)
        if checkpoint:
            optimizer.load_state_dict(checkpoint[1])
            scheduler.load_state_dict(checkpoint[2])
        first_step = checkpoint[0] if checkpoint else 0
        run = gpumemd.resume("job", model, optimizer, {"lr": scheduler}, first_step=first_step)
        with run:
            found = run.step
            for _ in range(3):
                backward(model)
                optimizer.step()
                scheduler.step()
                run.commit()
            return found, copy.deepcopy((run.step, optimizer.state_dict(), scheduler.state_dict()))

    _, checkpoint = start(None)
    assert [start(checkpoint)[0] for _ in range(2)] == [3, 6]
    with pytest.raises(gpumemd.Error, match=r"total_steps of extra.* was 20.0 and is now 50"):
        start(None, length=50)
    gpumemd.open_pool("job", "host", durable=True).delete()
    assert [start(checkpoint)[0] for _ in range(2)] == [3, 6]


def test_buffers_that_trade_places_keep_their_values(daemon):
    model, optimizer = build()
    model.register_buffer("current", torch.zeros(1))
    model.register_buffer("previous", torch.zeros(1))
    run = gpumemd.resume("job", model, optimizer)
    for _ in range(3):
        model.previous, model.current = model.current, model.current + 1
        run.commit()
    assert (model.current.item(), model.previous.item()) == (3, 2)


def test_a_meta_lstm_works_once_all_its_buffers_are_filled(daemon):
    def start(initialize):
        with torch.device("meta"):
            model = nn.LSTM(2, 2)
            model.register_buffer("table", torch.ones(2), persistent=False)
        optimizer = FusedAdam(model.parameters())
        gpumemd.resume("job", model, optimizer, initialize=initialize, device="cpu")
        return model

    with pytest.raises(gpumemd.Error, match="left buffer 'table' empty"):
        start(nn.LSTM.reset_parameters)
    model = start(lambda m: (m.reset_parameters(), m.table.fill_(1)))
    model(torch.ones(3, 2))[0].sum().backward()
    assert model.weight_ih_l0.grad.any()


def test_a_scaler_must_be_in_extra(job):
    model, optimizer, _ = job
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.randn(4, 8)).sum()).backward()
    with pytest.raises(gpumemd.Error, match="put the scaler in `extra`"):
        scaler.step(optimizer)


def test_extra_has_a_stated_limit_and_a_refused_commit_can_be_repeated(daemon, device):
    extra = {"notes": {"text": b""}, "generator": torch.Generator().manual_seed(3)}
    model, optimizer = build(device)
    with gpumemd.resume("job", model, optimizer, extra) as run:
        backward(model)
        optimizer.step()
        extra["notes"]["text"] = bytes(16 << 20)
        with pytest.raises(ValueError, match=r"the limit is 16777216.*largest is extra\['notes'\]"):
            run.commit()
        extra["notes"]["text"] = b"x" * (15 << 20)
        run.commit()
    found = {"notes": {}, "generator": torch.Generator()}
    model, optimizer = build(device)
    gpumemd.resume("job", model, optimizer, found)
    assert found["notes"] == extra["notes"]
    assert found["generator"].initial_seed() == 3
    assert int(optimizer.state[model[0].weight]["step"]) == 1


def test_a_write_outside_the_step_is_warned_of_once(job, caplog):
    model, optimizer, run = job
    train(model, optimizer, run, 2)
    assert "outside" not in caplog.text
    for _ in range(2):
        with torch.no_grad():
            model[0].weight.clamp_(-0.1, 0.1)
        run.commit()
    assert caplog.text.count("'0.weight' was written outside") == 1


def test_repeated_deaths_at_one_step_are_reported(daemon, caplog):
    leave_job()
    deaths = []
    for steps in (0, 0, 0, 1, 0):
        model, optimizer = build()
        with pytest.raises(ZeroDivisionError), gpumemd.resume("job", model, optimizer) as run:
            deaths.append(run.deaths)
            train(model, optimizer, run, steps)
            raise ZeroDivisionError
    assert deaths == [0, 1, 2, 3, 1]
    assert "3 processes in a row have died at step 3" in caplog.text


@pytest.mark.parametrize(
    ("tensor", "offset", "code"),
    [
        ("run/record/0", 200, "DATA_LOSS"),
        ("run/manifest", 0, "DATA_LOSS"),
        ("run/control", 24, "DATA_LOSS"),
        ("run/control", 0, "FAILED_PRECONDITION"),
    ],
)
def test_damaged_or_newer_state_is_never_trained_on(daemon, device, tensor, offset, code):
    leave_job(device)
    gpumemd.open_pool("job", device, durable=True).tensor(tensor)[offset] ^= 0x40
    with pytest.raises(gpumemd.Error, match="`fresh`") as failure:
        gpumemd.resume("job", *build(device))
    assert failure.value.code == code
    assert gpumemd.resume("job", *build(device), fresh=True).step == 0


def test_a_pool_that_is_no_job_is_left_alone(daemon):
    gpumemd.open_pool("job", "host", durable=True).tensor("mine", 1).fill_(5)
    gc.collect()
    with pytest.raises(gpumemd.Error, match="no run made"):
        gpumemd.resume("job", *build())
    assert gpumemd.open_pool("job", "host", durable=True).tensor("mine").item() == 5


@pytest.mark.gpu
def test_commits_do_not_wait_for_the_gpu_until_a_ring_ahead(daemon):
    model, optimizer = build("cuda")
    scaler = torch.amp.GradScaler()
    run = gpumemd.resume("job", model, optimizer, {"scaler": scaler})
    blocker = torch.cuda.Event()
    for step in range(2 + 9):
        if step == 2:
            torch.cuda.synchronize()
            torch.cuda._sleep(2_000_000_000)
            blocker.record()
        scaler.scale(model(torch.randn(4, 8, device="cuda")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        run.commit()
        if step >= 2:
            assert blocker.query() == (step == 2 + 8)
