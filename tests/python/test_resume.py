"""The contract of gpumemd.resume, within one process."""

import copy
import gc
import io
import logging
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from ranks import in_threads
from torch import nn

import gpumemd
from gpumemd.optimizers import FusedAdam


def striped_mask(weight):
    return torch.full((weight.numel() // 8,), 0b0110_0011, dtype=torch.uint8)


def build(device="cpu", width=8, lr=0.1, rule=FusedAdam):
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(8, 8), nn.Linear(8, 8)
        )
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model, rule(model.parameters(), lr=lr)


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


def leave_job(device="cpu", steps=3, **how):
    """Trains and closes "job". Returns its state."""
    model, optimizer = build(device, **how)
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
        train(model, optimizer, run, 2)
        states.append(snapshot(model, optimizer))
    assert_same(*states)
    weight = model[0].weight
    homes = {"weights/0.weight": weight}
    homes["exp_avg/0.weight"] = optimizer.state[weight]["exp_avg"]
    homes["masks/0.weight"] = optimizer.state[weight]["mask"]
    for name, tensor in homes.items():
        assert run.pool.tensor(name).data_ptr() == tensor.data_ptr(), name
    assert "exp_avg/0.bias" not in run.pool.names()
    # Forward changes a buffer, so the pool has it as the last commit saw it.
    committed = model[1].running_mean.clone()
    backward(model)
    assert torch.equal(run.pool.tensor("buffers/1.running_mean"), committed)
    assert not torch.equal(model[1].running_mean, committed)


def test_new_state_is_in_the_pool_by_the_end_of_its_step(daemon, device):
    model, optimizer = build(device, rule=torch.optim.AdamW)
    run = gpumemd.resume("job", model, optimizer)
    backward(model)
    optimizer.step()
    moment = optimizer.state[model[0].weight]["exp_avg"]
    assert run.pool.tensor("exp_avg/0.weight").data_ptr() == moment.data_ptr()


def test_a_steady_loop_is_never_scanned_again(daemon, device, monkeypatch):
    model, optimizer = build(device, rule=torch.optim.AdamW)
    scheduler, notes = torch.optim.lr_scheduler.StepLR(optimizer, 2), {"step": 0}
    run = gpumemd.resume("job", model, optimizer, {"scheduler": scheduler, "notes": notes})
    scan, scanned = run._job.scan, set()
    monkeypatch.setattr(run._job, "scan", lambda: scanned.add(run.step) or scan())
    for step in range(8):
        train(model, optimizer, None, 1)
        scheduler.step()
        notes["step"] = step
        model[1].running_var = model[1].running_var + 1
        run.commit()
    expected = snapshot(model, optimizer)
    assert scanned == {0}
    run.close()
    model, optimizer = build(device, rule=torch.optim.AdamW)
    extra = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "notes": {}}
    gpumemd.resume("job", model, optimizer, extra)
    assert_same(snapshot(model, optimizer), expected)
    assert extra["notes"] == {"step": 7}


def test_a_large_tensor_stays_outside_only_while_it_has_an_alias(daemon, device, caplog):
    model = nn.Linear(4096, 4096, bias=False, device=device)
    alias = model.weight.detach()
    run = gpumemd.resume("job", model)
    for _ in range(4):
        run.commit()
    assert alias.data_ptr() == model.weight.data_ptr()
    assert caplog.text.count("64 MiB of tensors, such as 'weights/weight'") == 1
    expected, alias = alias.clone(), None
    for _ in range(8):
        run.commit()
    assert run.pool.tensor("weights/weight").data_ptr() == model.weight.data_ptr()
    assert torch.equal(model.weight, expected)


def test_a_large_buffer_that_cannot_grow_in_place_is_explained(daemon, device, caplog):
    model = nn.Module()
    model.register_buffer("cache", torch.ones(1 << 19, device=device))
    with pytest.raises(RuntimeError, match="not resizable"), gpumemd.resume("job", model):
        model.cache.resize_(1 << 20)
    assert "assign a new tensor instead" in caplog.text

    model.cache = torch.ones(1 << 19, device=device)
    with gpumemd.resume("job", model) as run:
        model.cache = model.cache.new_zeros(1 << 20)
        run.commit()
        model.cache.resize_(1 << 21).fill_(2)  # It is known to grow now.
        run.commit()


@pytest.mark.parametrize(
    "draw",
    [random.random, lambda: random.gauss(0, 1), np.random.random, np.random.standard_normal],
)
def test_each_commit_sees_a_single_draw(daemon, draw):
    random.seed(0)
    np.random.seed(0)
    model = nn.Linear(1, 1)
    for _ in range(4):  # Every other normal value is a cached one.
        with gpumemd.resume("job", model) as run:
            run.commit()
            draw()
            run.commit()
        expected = draw(), draw()
        with gpumemd.resume("job", model):
            assert (draw(), draw()) == expected


CHANGES = {
    "data": lambda model, _: setattr(model[0].weight, "data", model[0].weight.data + 1),
    "strides": lambda model, _: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "state": lambda model, state: state[model[0].weight].update(exp_avg=torch.ones(8, 8)),
    "new state": lambda model, state: state[model[0].weight].update(more=torch.ones(3)),
    "no state": lambda model, state: state.pop(model[0].weight),
    "buffer": lambda model, _: setattr(model[1], "running_mean", torch.ones(8)),
    "new buffer": lambda model, _: model[2].register_buffer("more", torch.ones(3)),
    "mode": lambda model, _: model[1].eval(),
    "requires_grad": lambda model, _: model[2].bias.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_many_like_commits_is_noticed(job, change):
    model, optimizer, run = job
    train(model, optimizer, run, 4)
    CHANGES[change](model, optimizer.state)
    run.commit()

    def outcome():
        flags = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
        states = [dict(optimizer.state.get(p, {})) for p in model.parameters()]
        return copy.deepcopy([model.state_dict(), states, flags])

    expected = outcome()
    run.close()
    model, optimizer = build()
    if change == "strides":
        CHANGES[change](model, None)
    assert gpumemd.resume("job", model, optimizer).source == "live"
    assert_same(outcome(), expected)


def test_a_move_keeps_a_tensors_alignment(daemon, device):
    model = nn.Module()
    model.weight = nn.Parameter(torch.randn(1000, device=device)[67:])
    old = model.weight.data_ptr()
    gpumemd.resume("job", model)
    assert model.weight.data_ptr() != old
    assert model.weight.data_ptr() % 256 == 67 * 4 % 256


def test_names_are_those_of_the_state_dict_however_the_model_is_wrapped(daemon):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper  # noqa: PLC0415

    expected = leave_job()
    model, optimizer = build()
    model[0] = checkpoint_wrapper.checkpoint_wrapper(model[0])
    model[1] = torch.compile(model[1], backend="eager")
    with gpumemd.resume("job", torch.compile(model, backend="eager"), optimizer):
        assert torch.equal(model[0].weight, expected[0]["0.weight"])
    model[0].weight.detach().zero_()
    assert gpumemd.copy_weights("job", model) == 3
    assert torch.equal(model[0].weight, expected[0]["0.weight"])


def test_a_meta_model_attaches_and_stays_tied_and_frozen(daemon, device, caplog):
    expected = leave_job(device)
    model, optimizer = build("meta")
    with caplog.at_level(logging.INFO, "gpumemd"):
        run = gpumemd.resume("job", model, optimizer, device=device)
    assert (run.step, run.resumed, run.repaired, run.deaths) == (3, True, False, 0)
    assert (run.source, run.steps_lost, run.diverged_at) == ("live", 0, None)
    assert re.search("at step 3 .* the live copy, .* s ago; 0 steps lost", caplog.text)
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
        with gpumemd.resume("job", model, optimizer, device=device, initialize=fill) as run:
            assert model[0].weight.unique().tolist() == [7]
            run.commit()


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
        (lambda: untie(*build()), "3.weight was tied to 2.weight and is now float32"),
        (lambda: (*build(), {"seen": {}}), r"`extra` was \[\] and is now \['seen'\]"),
        (lambda: build(rule=torch.optim.AdamW), "was a FusedAdam and is now a AdamW"),
        (
            lambda: (m := build()[0].requires_grad_(), FusedAdam(m.parameters(), lr=0.1)),
            "requires_grad of 0.bias was False",
        ),
        (lambda: (build()[0], None), "optimizer 0 was a FusedAdam and is now absent"),
        (
            lambda: (m := build()[0], FusedAdam(list(m.parameters())[1:], lr=0.1)),
            "0.weight",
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


def test_a_stock_optimizer_must_be_built_with_the_same_numbers(daemon):
    leave_job(rule=torch.optim.AdamW)
    with pytest.raises(gpumemd.Error, match=r"lr of group 0 of optimizer 0 was 0.1 and is now 0.2"):
        gpumemd.resume("job", *build(lr=0.2, rule=torch.optim.AdamW))
    model, optimizer = build(rule=torch.optim.AdamW)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(gpumemd.Error, match="weight_decay of group 0"):
        gpumemd.resume("job", model, optimizer)


def test_the_same_objects_go_back_to_the_last_commit(daemon, device):
    model, _ = build(device)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)
    run = gpumemd.resume("job", model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.05
    train(model, optimizer, run, 2)
    run.protect()
    expected = snapshot(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    backward(model)
    optimizer.step()
    model.eval()
    run.abort()
    assert gpumemd.resume("job", model, optimizer).step == 2
    assert_same(snapshot(model, optimizer), expected)
    assert [group["lr"] for group in optimizer.param_groups] == [0.05]
    assert (model[0].bias.requires_grad, model[1].training) == (False, True)
    assert model[2].weight.grad is None


def test_a_successor_is_refused_a_parameter_that_it_cannot_find(daemon):
    model, optimizer = build()
    loose = nn.Parameter(torch.ones(2))
    with gpumemd.resume("job", model, optimizer) as run:
        optimizer.add_param_group({"params": [loose]})
        run.commit()
    model, optimizer = build()
    with pytest.raises(gpumemd.Error, match="add its group to the optimizer before"):
        gpumemd.resume("job", model, optimizer)
    optimizer.add_param_group({"params": [loose := nn.Parameter(torch.zeros(2))]})
    gpumemd.resume("job", model, optimizer)
    assert loose.tolist() == [1, 1]


def test_a_death_inside_a_step_costs_the_steps_since_the_host_copy(daemon, device, caplog):
    model, optimizer = build(device)
    run = gpumemd.resume("job", model, optimizer, copy_every=100)
    train(model, optimizer, run, 2)
    run.protect()
    expected = snapshot(model, optimizer)
    train(model, optimizer, run, 3)
    assert (run.copied_step, run.copy_every) == (2, 100)
    train(model, optimizer, None, 1)
    run.abort()
    model, optimizer = build(device)
    run = gpumemd.resume("job", model, optimizer)
    assert (run.step, run.source, run.steps_lost) == (2, "host", 3)
    assert re.search("at step 2 .* a host copy, .* since .*; 3 steps lost", caplog.text)
    assert_same(snapshot(model, optimizer), expected)


def test_without_host_copies_a_new_job_first_writes_its_snapshot(daemon, device, tmp_path):
    options = {"host_copies": False, "snapshot": tmp_path / "file", "snapshot_every": 100}
    model, optimizer = build(device)
    expected = snapshot(model, optimizer)
    run = gpumemd.resume("job", model, optimizer, **options)
    train(model, optimizer, run, 2)
    train(model, optimizer, None, 1)
    run.abort()
    run = gpumemd.resume("job", model, optimizer, **options)
    assert (run.step, run.source) == (0, "snapshot")
    assert_same(snapshot(model, optimizer), expected)


def test_a_model_on_the_cpu_moves_to_the_device(daemon, device):
    for steps in (0, 2):
        model, optimizer = build(rule=torch.optim.AdamW)
        with gpumemd.resume("job", model, optimizer, device=device) as run:
            assert run.step == steps
            assert {each.device.type for each in model.state_dict().values()} == {device}
            train(model, optimizer, run, 2)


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


def test_a_step_changes_the_weights_at_once(job):
    model, optimizer, _ = job
    before = model[0].weight.detach().clone()
    backward(model)
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


@pytest.mark.parametrize(("rule", "kept"), [(FusedAdam, False), (torch.optim.AdamW, True)])
def test_a_commit_drops_only_the_gradients_that_our_optimizers_have_used(daemon, rule, kept):
    model, optimizer = build(rule=rule)
    run = gpumemd.resume("job", model, optimizer)
    backward(model)
    optimizer.step()
    assert model[0].weight.grad is not None
    run.commit()
    assert (model[0].weight.grad is not None) == kept


def test_closing_after_a_step_without_a_commit_is_warned_of(job, caplog):
    model, optimizer, run = job
    train(model, optimizer, None, 1)
    run.close()
    assert "has stepped since the last commit" in caplog.text


@pytest.mark.parametrize("rule", [FusedAdam, torch.optim.AdamW])
@pytest.mark.parametrize("more", [0, 1])
def test_gradients_may_not_cross_a_commit(daemon, device, rule, more):
    model, optimizer = build(device, rule=rule)
    run = gpumemd.resume("job", model, optimizer)
    backward(model)
    run.commit()
    for _ in range(more):
        backward(model)
    before = snapshot(model, optimizer)
    with pytest.raises(gpumemd.Error, match=r"'0.weight' was accumulated across a commit"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    optimizer.zero_grad(set_to_none=False)
    train(model, optimizer, run, 1)


def test_a_stock_optimizer_needs_its_zero_grad(daemon):
    model, optimizer = build(rule=torch.optim.AdamW)
    run = gpumemd.resume("job", model, optimizer)
    backward(model)
    optimizer.step()
    run.commit()
    backward(model)
    with pytest.raises(gpumemd.Error, match="zero_grad"):
        optimizer.step()


def test_gradients_that_are_overwritten_or_zeroed_through_data_raise_no_alarm(daemon, device):
    model, optimizer = build(device, rule=torch.optim.AdamW)
    trained = [p for p in model.parameters() if p.requires_grad]
    run = gpumemd.resume("job", model, optimizer)
    for step in range(6):
        if step % 2:
            made = torch.autograd.grad(model(torch.randn(4, 8, device=device)).sum(), trained)
            torch._foreach_copy_([p.grad for p in trained], made)
        else:
            for parameter in trained if step else ():
                parameter.grad.data.zero_()
            backward(model)
        optimizer.step()
        run.commit()
    assert int(optimizer.state[trained[0]]["step"]) == 6


def resume_on_another_thread(**options):
    in_threads(1, lambda _: gpumemd.resume("job", *build(), **options))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, o, r: [(r.commit(), r.commit()) for _ in r.batches("ab")], "once a batch"),
        (lambda m, o, r: (next(r.batches("ab")), backward(m), r.batches("ab")), "run.abort"),
        (lambda m, o, r: gpumemd.resume("x", *build(), [1]), "map names"),
        (lambda m, o, r: (r.close(), r.commit()), "is closed"),
        (lambda m, o, r: resume_on_another_thread(), "live writer"),
        (lambda m, o, r: resume_on_another_thread(fresh=True), "live writer"),
        (lambda m, o, r: gpumemd.resume("other", m, o), "live writer"),
        (lambda m, o, r: [(r.commit(), o.step()) for _ in r.batches("ab")], "stepped after"),
        (lambda m, o, r: gpumemd.resume("x", build()[0], object()), "torch.optim.Optimizer"),
        (lambda m, o, r: gpumemd.resume("x", nn.LazyLinear(2)), "run one forward pass"),
        (lambda m, o, r: gpumemd.resume("x", *build(), copy_every=0), "1 or more"),
        (lambda m, o, r: gpumemd.resume("x", *build(), host_copies=False), "pass `snapshot`"),
        (lambda m, o, r: gpumemd.resume("x", *build(), allow_non_finite=["9.*"]), "no tensor"),
        (lambda m, o, r: gpumemd.resume("x", *build(), allow_non_finite=True), "names of"),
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
def test_an_ended_run_no_longer_touches_its_pool(daemon, device, end):
    model, optimizer = build(device)
    run = gpumemd.resume("job", model, optimizer)
    optimizer.set_masks({model[0].weight: striped_mask(model[0].weight)})
    run.commit()
    train(model, optimizer, run, 2)
    expected = snapshot(model, optimizer)
    getattr(run, end)()
    assert_same(snapshot(model, optimizer), expected)
    # Another process can take the lease.
    script = f"import gpumemd; gpumemd.open_pool('job', {device!r}, durable=True)"
    subprocess.run([sys.executable, "-c", script], check=True)
    train(model, optimizer, None, 1)
    assert int(optimizer.state[model[0].weight]["step"]) == 3
    run = gpumemd.resume("job", model, optimizer)
    assert (run.step, run.source) == (3, "live")
    assert_same(snapshot(model, optimizer), expected)


@pytest.mark.parametrize("rule", [FusedAdam, torch.optim.AdamW])
def test_a_checkpoint_starts_a_job_and_yields_to_its_pool(daemon, rule):
    def start(checkpoint, length=20):
        model, optimizer = build(rule=rule)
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
                optimizer.zero_grad()
                scheduler.step()
                run.commit()
            return found, copy.deepcopy((run.step, optimizer.state_dict(), scheduler.state_dict()))

    _, checkpoint = start(None)
    assert [start(checkpoint)[0] for _ in range(2)] == [3, 6]
    with pytest.raises(gpumemd.Error, match=r"total_steps of extra.* was 20 and is now 50"):
        start(None, length=50)
    subprocess.run(["gpumemctl", "delete", "job"], check=True)
    assert [start(checkpoint)[0] for _ in range(2)] == [3, 6]


def test_buffers_that_trade_places_keep_their_values(daemon):
    model, optimizer = build()
    model.register_buffer("current", torch.zeros(1))
    model.register_buffer("previous", torch.zeros(1))
    run = gpumemd.resume("job", model, optimizer)
    for _ in range(3):
        model.previous, model.current = model.current, model.current + 1
        run.commit()
    run.close()
    model.previous, model.current = torch.zeros(1), torch.zeros(1)
    gpumemd.resume("job", model, optimizer)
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
        extra["notes"]["text"] = bytes(256 << 20)
        with pytest.raises(ValueError, match=r"268435456.*largest is extra\['notes'\]"):
            run.commit()
        extra["notes"]["text"] = b"x" * (17 << 20)
        run.commit()
    found = {"notes": {}, "generator": torch.Generator()}
    model, optimizer = build(device)
    gpumemd.resume("job", model, optimizer, found)
    assert found["notes"] == extra["notes"]
    assert found["generator"].initial_seed() == 3
    assert int(optimizer.state[model[0].weight]["step"]) == 1


def test_a_write_after_the_commit_is_warned_of_once(job, caplog):
    model, _, run = job
    for late in run.batches([False, False, True, True]):
        assert ("was written after" in caplog.text) == (run.step == 3)
        if not late:
            model[0].weight.detach().clamp_(-0.1, 0.1)
        run.commit()
        if late:
            model[0].weight.detach().clamp_(-0.1, 0.1)
    assert caplog.text.count("'weights/0.weight' was written after") == 1


def test_a_lasting_write_after_the_commit_is_refused_when_it_comes_again(job):
    model, _, run = job
    with pytest.raises(gpumemd.Error, match=r"'weights/0\.weight' was changed after run.commit"):
        for _ in run.batches(range(5)):
            run.commit()
            model[0].weight.detach().mul_(0.5)
    assert run.step == 2


def test_an_unfused_optimizers_scaler_must_be_in_extra_too(daemon):
    model = nn.Linear(2, 2)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    with gpumemd.resume("job", model, optimizer):
        scaler.scale(model(torch.ones(2)).sum()).backward()
        with pytest.raises(gpumemd.Error, match="put the scaler in `extra`"):
            scaler.step(optimizer)
        assert not optimizer.state


def test_a_rank_that_would_resume_by_itself_is_refused(daemon, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(gpumemd.Error, match="would come back at different steps"):
        gpumemd.resume("job", nn.Linear(2, 2))
    with gpumemd.create_communicator(size=1) as alone:
        gpumemd.resume("job", nn.Linear(2, 2), group=alone).finish()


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


def test_a_stray_write_into_the_pool_is_never_trained_on(daemon, device):
    model, optimizer = build(device)
    with gpumemd.resume("job", model, optimizer) as run:
        train(model, optimizer, run, 3)
        run.protect()
    expected = snapshot(model, optimizer)
    gpumemd.open_pool("job", device, durable=True).tensor("exp_avg/0.weight")[2, 3].neg_()
    model, optimizer = build(device)
    assert gpumemd.resume("job", model, optimizer).source == "host"
    assert_same(snapshot(model, optimizer), expected)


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
    run = gpumemd.resume("job", model, optimizer, {"scaler": scaler}, copy_every=100)
    blocker = torch.cuda.Event()
    for step in range(2 + 8):
        if step == 2:
            assert run.diverged_at is None  # Which waits for the commits.
            torch.cuda._sleep(2_000_000_000)
            blocker.record()
        scaler.scale(model(torch.randn(4, 8, device="cuda")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        run.commit()
        if step >= 2:
            # The eighth commit behind the blocker is the first to wait.
            assert blocker.query() == (step == 2 + 7)
