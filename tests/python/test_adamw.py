"""AdamW, and the options that come from torch.optim, against PyTorch in float64."""

import copy
import inspect

import pytest
import torch
from torch import nn

import gpumemd
from gpumemd.optimizers import (
    AdamW,
    DistributedFusedAdam,
    FusedAdagrad,
    FusedAdam,
    FusedSGD,
    LossScaler,
    Muon,
)

CASES = {
    "defaults": (AdamW, torch.optim.AdamW, {}),
    "amsgrad": (AdamW, torch.optim.AdamW, {"amsgrad": True, "betas": (0.8, 0.7)}),
    "maximize": (AdamW, torch.optim.AdamW, {"maximize": True, "weight_decay": 0.5}),
    "fused amsgrad": (FusedAdam, torch.optim.AdamW, {"amsgrad": True, "weight_decay": 0.1}),
    "sgd": (FusedSGD, torch.optim.SGD, {"maximize": True, "momentum": 0.9, "weight_decay": 0.5}),
    "zero": (DistributedFusedAdam, torch.optim.AdamW, {"maximize": True, "weight_decay": 0.5}),
    "adagrad": (
        FusedAdagrad,
        torch.optim.Adagrad,
        {"lr_decay": 0.1, "initial_accumulator_value": 3.0, "maximize": True, "weight_decay": 0.5},
    ),
}


def advance(weights, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in weights:
            gradient = torch.randn(weight.shape, generator=generator) / (1 + step % 7)
            weight.grad = gradient.to(weight)
        optimizer.step()


def ones(**where):
    return [nn.Parameter(torch.ones(size, **where)) for size in (5, 4200)]


@pytest.mark.parametrize("case", CASES)
def test_it_has_pytorchs_numbers_and_trades_its_state_with_it(device, case):
    ours, theirs, options = CASES[case]
    exact, weights = ones(dtype=torch.float64), ones(device=device)
    advance(exact, theirs(exact, **options), range(60))
    optimizer = ours(weights, **options)
    advance(weights, optimizer, range(20))
    for first, make in ((20, theirs), (40, ours)):
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), make(weights, **options)
        optimizer.load_state_dict(saved)
        advance(weights, optimizer, range(first, first + 20))
    # Each step rounds a weight near 1 twice.
    ends = [weight.cpu().double() for weight in weights]
    torch.testing.assert_close(ends, exact, rtol=0, atol=60 * 2**-23)


def test_only_the_groups_that_ask_for_amsgrad_get_it(device):
    outcomes = []
    for make in (AdamW, torch.optim.AdamW):
        weights = ones(device=device)
        groups = [{"params": weights[:1], "amsgrad": True}, {"params": weights[1:]}]
        optimizer = make(groups, betas=(0.8, 0.7))
        advance(weights, optimizer, range(20))
        outcomes.append([weights, [dict.fromkeys(optimizer.state[w], 0) for w in weights]])
    torch.testing.assert_close(*outcomes)


def test_adamw_has_pytorchs_arguments():
    ours, theirs = (inspect.signature(each).parameters for each in (AdamW, torch.optim.AdamW))
    expected = [(name, each.kind, each.default) for name, each in theirs.items()]
    assert [(name, each.kind, each.default) for name, each in ours.items()][:-1] == expected
    with pytest.raises(gpumemd.InvalidArgumentError, match="differentiable"):
        AdamW(ones(), differentiable=True)


@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_gradient_that_two_parameters_share_is_not_unscaled_twice(device, offset, unscales_first):
    weights = [nn.Parameter(torch.ones(8, device=device)) for _ in range(2)]
    optimizer, scaler = FusedSGD(weights, lr=0.25), LossScaler(init_scale=4.0)
    shared = scaler.scale(torch.ones(11, device=device))
    weights[0].grad, weights[1].grad = shared[:8], shared[offset:][:8]
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    for weight in weights:
        assert (weight.grad.tolist(), weight.tolist()) == ([1] * 8, [0.75] * 8)


def test_a_lone_distributed_fused_adam_unscales_a_shared_gradient_once(device):
    weights = [nn.Parameter(torch.ones(8, device=device)) for _ in range(2)]
    optimizer, scaler = DistributedFusedAdam(weights, lr=0.25, eps=1), LossScaler(init_scale=4.0)
    for step in (1, 2):
        shared = scaler.scale(torch.ones(11, device=device))
        weights[0].grad, weights[1].grad = shared[:8], shared[3:]
        scaler.step(optimizer)
        scaler.update()
        for weight in weights:
            assert weight.grad.tolist() == [1] * 8
            assert weight.tolist() == pytest.approx([1 - step / 8] * 8)


@pytest.mark.parametrize("make", [AdamW, Muon])
def test_lightning_clips_for_it_in_mixed_precision(make):
    plugins = pytest.importorskip("lightning.pytorch.plugins.precision")
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.full((2, 2), 3.0)
    plugins.MixedPrecision("bf16-mixed", "cpu").clip_gradients(make([weight]), 1.0)
    torch.testing.assert_close(weight.grad.norm(), torch.tensor(1.0))
