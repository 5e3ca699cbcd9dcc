import math
import random

import pytest
import torch

import gpumemd
from gpumemd.optimizers import FusedAdam, FusedSGD, LossScaler


@pytest.fixture(params=["ours", "pytorch"])
def scaler(request, device):
    if request.param == "ours":
        return LossScaler(1024)
    return torch.amp.GradScaler(device, init_scale=1024)


def ones(size, device):
    return torch.nn.Parameter(torch.ones(size, device=device))


def test_an_overflow_skips_the_step_visibly(device, scaler):
    p = ones(1, device)
    optimizer = FusedAdam([p], lr=0.1)
    for factor, weight, steps in [(math.inf, 1, 0), (1, 0.9, 1)]:
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.last_step_skipped) == (steps == 0)
        assert (p.item(), int(optimizer.state[p]["step"])) == pytest.approx((weight, steps))
        assert scaler.get_scale() == 512


def test_the_scale_is_read_and_updated_wherever_it_lies(device):
    p, scaler = ones(1, device), LossScaler(1024)
    optimizer = FusedAdam([p], lr=0.1)
    for scale in (512, 256, 128):
        scaler.scale(p.sum() * math.inf).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler._state[0] == scale
        left, scaler._state = scaler._state, scaler._state.clone()
        left.fill_(math.nan)


def test_clipping_sees_unscaled_gradients(device, scaler):
    p = ones(2, device)
    optimizer = FusedAdam([p], lr=0.1, max_grad_norm=1.0)
    scaler.scale(p @ torch.tensor([3.0, 4.0], device=device)).backward()
    scaler.step(optimizer)
    assert p.grad.tolist() == [3, 4]
    assert optimizer.last_grad_norm.item() == pytest.approx(5)
    assert optimizer.state[p]["exp_avg"].tolist() == pytest.approx([0.06, 0.08], rel=1e-5)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("kind", [FusedSGD, torch.optim.SGD])
def test_two_optimizers_go_as_under_gradscaler(device, kind, unscales):
    def history(scaler, kind):
        chance = random.Random(0)
        parameters = [ones(3, device), ones(1, device)]
        optimizers = [kind([p], lr=0.25) for p in parameters]
        seen = []
        for _ in range(40):
            for p, optimizer in zip(parameters, optimizers, strict=True):
                optimizer.zero_grad(set_to_none=True)
                scaler.scale(p.sum() * (math.nan if chance.random() < 0.1 else 2)).backward()
                if unscales:
                    scaler.unscale_(optimizer)
                    seen.append(p.grad.nan_to_num().tolist())
                scaler.step(optimizer)
            scaler.update()
            seen.append((scaler.get_scale(), [p.tolist() for p in parameters]))
        return seen

    options = {"init_scale": 64, "growth_factor": 4.0, "growth_interval": 3}
    expected = history(torch.amp.GradScaler(device, **options), torch.optim.SGD)
    assert history(LossScaler(**options), kind) == expected


def test_hysteresis_and_the_least_scale_survive_checkpoints(device):
    p = ones(1, device)
    optimizer = FusedSGD([p])
    scaler = LossScaler(16, growth_interval=2, hysteresis=2, min_scale=3)
    scales = []
    for overflows in (1, 0, 1, 1, 1, 1, 1, 0, 0):
        p.grad = torch.full_like(p, math.inf if overflows else 1)
        scaler.step(optimizer)
        scaler.update()
        saved, scaler = scaler.state_dict(), LossScaler()
        scaler.load_state_dict(saved)
        scales.append(scaler.get_scale())
    assert scales == [16, 16, 16, 8, 4, 3, 3, 3, 6]
    assert int(optimizer.state[p]["step"]) == 3


def test_its_state_goes_to_gradscaler_and_back():
    theirs, ours = torch.amp.GradScaler("cpu"), LossScaler()
    theirs.load_state_dict({**LossScaler(8, growth_interval=5).state_dict(), "_growth_tracker": 4})
    ours.load_state_dict(theirs.state_dict())
    assert theirs.state_dict().items() <= ours.state_dict().items()
    assert (ours.get_scale(), ours.state_dict()["_growth_tracker"]) == (8, 4)


def test_a_wrapped_optimizer_gets_unscaled_gradients():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    p = ones(1, "cpu")
    optimizer, scaler = FusedSGD([{"params": []}, {"params": [p]}], lr=0.5), LossScaler()
    for factor, stepped in [(math.inf, Wrapper()), (1, Wrapper()), (1, optimizer)]:
        p.grad = scaler.scale(torch.full_like(p, factor))
        scaler.step(stepped)
        scaler.update()
    assert (p.item(), scaler.get_scale()) == (0, 2**15)


def test_float16_gradients_are_unscaled_only_inside_the_step(device):
    p = torch.nn.Parameter(torch.zeros(1, dtype=torch.float16, device=device))
    optimizer, scaler = FusedSGD([p], lr=1, master_weights=True), LossScaler(2**16)
    p.grad = torch.full_like(p, 2**-14)
    with pytest.raises(ValueError, match="max_grad_norm"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert optimizer.state[p]["master"].item() == -(2**-30)


def test_misuse_is_refused():
    p = ones(1, "cpu")
    p.grad = torch.ones(1)
    optimizer, scaler = FusedSGD([p]), LossScaler()
    with pytest.raises(gpumemd.Error, match=r"call step\(\) before"):
        scaler.update()
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(gpumemd.Error, match=r"call update\(\) first"):
            again(optimizer)
    for options in ({"init_scale": 0}, {"hysteresis": 0}, {"backoff_factor": 2}):
        with pytest.raises(ValueError, match="above 0"):
            LossScaler(**options)


def test_a_disabled_scaler_changes_nothing():
    p = ones(1, "cpu")
    optimizer, scaler = FusedSGD([p], lr=1), LossScaler(enabled=False)
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (p.item(), scaler.get_scale(), scaler.state_dict()) == (0, 1, {})


def test_changed_factors_and_interval_take_effect(device, scaler):
    p = ones(1, device)
    optimizer = FusedAdam([p])
    scaler.set_growth_factor(4.0)
    scaler.set_backoff_factor(0.125)
    scaler.set_growth_interval(2)
    getters = scaler.get_growth_factor, scaler.get_backoff_factor, scaler.get_growth_interval
    assert [get() for get in getters] == [4, 0.125, 2]
    for factor, scale in [(1, 1024), (1, 4096), (math.inf, 512)]:
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale


def test_one_sharded_rank_shows_unscaled_gradients_to_pytorchs_clipping(device):
    p, scaler = ones(2, device), LossScaler(1024)
    optimizer = gpumemd.optimizers.DistributedFusedAdam([p])
    scaler.scale(p @ torch.tensor([3.0, 4.0], device=device)).backward()
    scaler.unscale_(optimizer)
    assert torch.nn.utils.clip_grad_norm_([p], 1).item() == 5
    scaler.step(optimizer)
    assert optimizer.state_dict()["state"][0]["exp_avg"].tolist() == pytest.approx([0.06, 0.08])
