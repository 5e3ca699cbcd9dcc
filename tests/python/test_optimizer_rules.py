"""Every rule for 1,000 steps, against its formula in float64 and against PyTorch."""

import random

import numpy
import pytest
import torch

from gpumemd.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD

STEPS = 1000
BETA1, BETA2, EPS = 0.8, 0.95, 1e-6
MOMENTS = {"betas": (BETA1, BETA2), "eps": EPS}

# Each formula takes a weight, its gradient and state, the step's number, the learning rate and the
# decay, and returns the new weight.


def adam_direction(g, s, t, share=1 - BETA1, bias_correction=True):
    s["m"] = BETA1 * s.get("m", 0) + share * g
    s["v"] = BETA2 * s.get("v", 0) + (1 - BETA2) * g * g
    bias1, bias2 = (1 - BETA1**t, 1 - BETA2**t) if bias_correction else (1, 1)
    return s["m"] / bias1 / (numpy.sqrt(s["v"] / bias2) + EPS)


def adam(w, g, s, t, lr, decay, adam_w_mode=True, **_):
    if adam_w_mode:
        return w - lr * (adam_direction(g, s, t) + decay * w)
    return w - lr * adam_direction(g + decay * w, s, t)


def sgd(w, g, s, t, lr, decay, momentum=0, dampening=0, nesterov=False, wd_after_momentum=False):
    g = g if wd_after_momentum else g + decay * w
    if momentum:
        s["m"] = g if t == 1 else momentum * s["m"] + (1 - dampening) * g
        g = g + momentum * s["m"] if nesterov else s["m"]
    return w - lr * (g + decay * w if wd_after_momentum else g)


def lamb(w, g, s, t, lr, decay, adam_w_mode=True, grad_averaging=True, use_nvlamb=False, **rest):
    share = 1 - BETA1 if grad_averaging else 1
    corrects = rest.get("bias_correction", True)
    update = adam_direction(g if adam_w_mode else g + decay * w, s, t, share, corrects)
    update = update + decay * w if adam_w_mode else update
    norms = numpy.linalg.norm(w), numpy.linalg.norm(update)
    return w - lr * (norms[0] / norms[1] if (decay or use_nvlamb) and all(norms) else 1) * update


def novograd(w, g, s, t, lr, decay, reg_inside_moment=False, norm_type=2, init_zero=False, **rest):
    norm = numpy.linalg.norm(g) if norm_type == 2 else numpy.abs(g).max(initial=0)
    old, power = s.get("n", 0 if init_zero else norm), norm_type or 1
    s["n"] = (BETA2 * old**power + (1 - BETA2) * norm**power) ** (1 / power)
    denominator = s["n"] / numpy.sqrt(1 - BETA2**t) + EPS
    share = 1 - BETA1 if rest.get("grad_averaging", True) else 1
    s["m"] = BETA1 * s.get("m", 0) + share * (
        g / denominator + decay * w if reg_inside_moment else g
    )
    m = s["m"] / (1 - BETA1**t)
    return w - lr * (m if reg_inside_moment else m / denominator + decay * w)


def adagrad(w, g, s, t, lr, decay, adagrad_w_mode=False, **_):
    g = g if adagrad_w_mode else g + decay * w
    s["h"] = s.get("h", 0) + g * g
    return w - lr * (g / (numpy.sqrt(s["h"]) + EPS) + (decay * w if adagrad_w_mode else 0))


UNUSUAL = {"grad_averaging": False, **MOMENTS}
CASES = {
    "adamw": (FusedAdam, adam, torch.optim.AdamW, MOMENTS),
    "adam": (FusedAdam, adam, torch.optim.Adam, {**MOMENTS, "adam_w_mode": False}),
    "sgd": (FusedSGD, sgd, torch.optim.SGD, {}),
    "damped": (FusedSGD, sgd, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    "nesterov": (FusedSGD, sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "late decay": (FusedSGD, sgd, None, {"momentum": 0.9, "wd_after_momentum": True}),
    "lamb": (FusedLAMB, lamb, None, MOMENTS),
    "nvlamb": (
        *(FusedLAMB, lamb, None),
        {**UNUSUAL, "adam_w_mode": False, "use_nvlamb": True, "bias_correction": False},
    ),
    "novograd": (FusedNovoGrad, novograd, None, MOMENTS),
    "novograd max": (
        *(FusedNovoGrad, novograd, None),
        {**UNUSUAL, "reg_inside_moment": True, "norm_type": 0, "init_zero": True},
    ),
    "adagrad": (FusedAdagrad, adagrad, torch.optim.Adagrad, {"eps": EPS}),
    "adagradw": (FusedAdagrad, adagrad, None, {"eps": EPS, "adagrad_w_mode": True}),
}


def in_two_groups(parameters):
    return [
        {"params": parameters[::2], "lr": 0.003, "weight_decay": 0.1},
        {"params": parameters[1::2], "lr": 0.001, "weight_decay": 0},
    ]


def compare(device, name, shapes, steps, max_norm):
    kind, formula, counterpart, options = CASES[name]
    chance, noise = random.Random(name), torch.Generator().manual_seed(0)
    ours = [torch.randn(shape, generator=noise).to(device).requires_grad_() for shape in shapes]
    theirs = [p.detach().cpu().clone().requires_grad_() for p in ours]
    exact = [p.detach().double().numpy() for p in theirs]
    states = [{"t": 0} for _ in ours]
    optimizers = [kind(in_two_groups(ours), **options, max_grad_norm=max_norm)]
    if counterpart:
        own = {key: value for key, value in options.items() if key != "adam_w_mode"}
        optimizers.append(counterpart(in_two_groups(theirs), **own, foreach=True))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.999) for each in optimizers]
    for _ in range(steps):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            present = index == 0 or chance.random() < 0.9
            b.grad = torch.randn(b.shape, generator=noise) if present else None
            a.grad = b.grad.to(device, copy=True) if present else None
        gradients = {i: p.grad.double().numpy() for i, p in enumerate(theirs) if p.grad is not None}
        norm = numpy.sqrt(sum((g * g).sum() for g in gradients.values()))
        clip = min(1, max_norm / (norm + 1e-6)) if max_norm else 1
        for i, gradient in gradients.items():
            group = optimizers[0].param_groups[i % 2]
            states[i]["t"] += 1
            rest = states[i], states[i]["t"], group["lr"], group["weight_decay"]
            exact[i] = formula(exact[i], gradient * clip, *rest, **options)
        if max_norm and counterpart:
            torch.nn.utils.clip_grad_norm_(theirs, max_norm)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    if max_norm:
        assert optimizers[0].last_grad_norm.item() == pytest.approx(norm, rel=1e-6)
    assert [int(optimizers[0].state[p]["step"]) for p in ours] == [s["t"] for s in states]
    found = [p.detach().cpu() for p in ours]
    # A float32 weight takes a rounding of up to 6e-8 of itself at each step.
    close = {"rtol": 2e-8 * steps + 1e-6, "atol": 2e-6, "check_dtype": False}
    torch.testing.assert_close(found, [torch.as_tensor(w) for w in exact], **close)
    if counterpart:
        torch.testing.assert_close(found, theirs, **close)


@pytest.mark.parametrize("name", CASES)
def test_a_thousand_steps_on_random_shapes(device, name):
    chance = random.Random(name)
    shapes = [
        (chance.randint(2049, 5000),),
        (chance.randint(1, 40), chance.randint(1, 60)),
        (),
        (0,),
    ]
    compare(device, name, shapes, STEPS, max_norm=chance.choice([None, 50.0]))


# No L2 term here: among millions of elements it cancels some gradient, whose sign is then noise.
@pytest.mark.parametrize(
    "name", ["adamw", "nesterov", "lamb", "novograd", "novograd max", "adagradw"]
)
def test_more_tiles_than_blocks_or_parts_of_the_norm(device, name):
    compare(device, name, [(1031, 2111), (5,), (300, 1000), (4096,)], steps=3, max_norm=100.0)
