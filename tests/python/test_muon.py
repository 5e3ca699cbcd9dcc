"""Muon against torch.optim.Muon, and against its formula in float64."""

import copy
import inspect
import logging

import pytest
import torch
from loops import bits_of
from torch import nn

import gpumemd
from gpumemd.optimizers import FusedSGD, LossScaler, Muon

# Square, wide and tall; with sides that fill no whole vector; and with a side of 1.
SHAPES = [(64, 64), (48, 200), (200, 48), (33, 45), (131, 7), (1, 19), (19, 1), (200, 400)]
# On a GPU, one triangle of their products is made. CUTLASS cannot take rows of an odd length.
LARGE = [(1024, 1024)] * 8 + [(1280, 3840)] * 4 + [(4096, 1024)] * 2 + [(1600, 4001)]
LARGE += [(1280, 4001)] * 4 + [(333, 1000), (1000, 648)] * 3


def orthogonalised(matrix, steps=5, coefficients=(3.4445, -4.7750, 2.0315)):
    """By the singular values, so that it shares no step with the iteration."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(steps):
        values = sum(factor * values ** (2 * i + 1) for i, factor in enumerate(coefficients))
    return left * values @ right


def error_of(ours, exact):
    return float((ours.double() - exact.double()).norm() / exact.double().norm())


def updates(make, gradients, **options):
    """What one step subtracts from each weight, with a rate of 1 and no scaling by shape."""
    weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    make(weights, lr=1.0, **options).step()
    return [-w.detach() / max(1, len(w) / w[0].numel()) ** 0.5 for w in weights]


def assert_as_exact_as_pytorch(gradients, **options):
    steps = options.get("ns_steps", 5)
    ours, theirs = (updates(make, gradients, **options) for make in (Muon, torch.optim.Muon))
    for gradient, own, peer in zip(gradients, ours, theirs, strict=True):
        exact = orthogonalised(gradient, steps)
        assert error_of(own, exact) <= max(error_of(peer, exact), 0.01), gradient.shape


def random(shapes, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


@pytest.mark.parametrize("steps", [0, 1, 4, 5, 7])
def test_it_is_as_exact_as_pytorchs(device, steps):
    assert_as_exact_as_pytorch(random(SHAPES * 2, device), ns_steps=steps)


@pytest.mark.gpu
def test_large_matrices_are_as_exact_as_pytorchs():
    assert_as_exact_as_pytorch(random(LARGE, "cuda"))


@pytest.mark.parametrize("spectrum", ["rank 1", "rank 4", "steep", "spiked", "one element"])
@pytest.mark.parametrize("size", [1e-4, 1e9])
def test_it_is_stable_on_hard_gradients(device, spectrum, size):
    gradients = []
    for noise in random([(96, 400), (400, 96), (96, 96)], device):
        left, _, right = torch.linalg.svd(noise, full_matrices=False)
        places = torch.arange(96, device=device)
        values = {
            "rank 1": 1.0 * (places < 1),
            "rank 4": 1.0 * (places < 4),
            "steep": 0.85**places,
            "spiked": 1e-3 + (places < 1),
        }.get(spectrum)
        if values is None:
            noise[5, 7] = 1e4
        gradients.append(size * (noise if values is None else left * values @ right))
    assert_as_exact_as_pytorch(gradients)
    for update in updates(Muon, gradients):
        assert torch.linalg.matrix_norm(update, 2) < 1.3


def test_a_gradient_of_zeros_only_decays(device):
    weight = nn.Parameter(torch.ones(8, 24, device=device))
    weight.grad = torch.zeros_like(weight)
    Muon([weight], lr=0.5, eps=0).step()
    assert (weight == 0.95).all()


OPTIONS = [
    {},
    {"nesterov": False, "momentum": 0.8, "weight_decay": 0.0},
    {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 8},
    {"eps": 1e3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_run_follows_pytorchs_and_each_loads_the_others_state(device, options):
    starts = random(SHAPES[:5], device)
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    own, peer = Muon(ours, lr=0.02, **options), torch.optim.Muon(theirs, lr=0.02, **options)
    for step in range(12):
        if step == 6:
            states = copy.deepcopy([each.state_dict() for each in (own, peer)])
            own, peer = Muon(ours), torch.optim.Muon(theirs)
            own.load_state_dict(states[1])
            peer.load_state_dict(states[0])
        for i, gradient in enumerate(random(SHAPES[:5], device, seed=step + 1)):
            is_missing = (step + i) % 5 == 0
            ours[i].grad, theirs[i].grad = (None if is_missing else gradient.clone() for _ in "12")
        own.step()
        peer.step()
    for start, mine, its in zip(starts, ours, theirs, strict=True):
        assert error_of(mine.detach() - start, its.detach() - start) < 0.03
        torch.testing.assert_close(
            *(o.state[p]["momentum_buffer"] for o, p in [(own, mine), (peer, its)])
        )


def test_it_has_pytorchs_arguments():
    ours, theirs = (inspect.signature(each).parameters for each in (Muon, torch.optim.Muon))
    expected = [(name, each.default) for name, each in theirs.items()]
    assert [(name, each.default) for name, each in ours.items()][: len(theirs)] == expected


@pytest.mark.parametrize(
    ("ours", "theirs"), [(Muon, torch.optim.Muon), (FusedSGD, torch.optim.SGD)]
)
def test_pytorch_cannot_go_on_from_compact_state_without_its_momentum(device, ours, theirs):
    weight = nn.Parameter(torch.ones(4, 64, device=device))
    weight.grad = torch.ones_like(weight)
    own, peer = ours([weight], lr=0.1, momentum=0.5, compact=True), theirs([weight], lr=0.1)
    own.step()
    peer.load_state_dict(own.state_dict())
    with pytest.raises(RuntimeError, match=r"shape|size"):
        peer.step()


def test_groups_of_one_shape_keep_their_own_options(device):
    gradients = random([(16, 40)] * 5, device)
    weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    counts = [5, 5, 1, 4, 2]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    groups = [{"params": [w], "ns_steps": n, "lr": n} for w, n in zip(weights, counts, strict=True)]
    Muon(groups).step()
    for weight, gradient, count in zip(weights, gradients, counts, strict=True):
        assert error_of(-weight.detach() / count, orthogonalised(gradient, count)) < 0.01


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed", "gaps"])
def test_a_convolution_is_flattened_in_any_layout(device, layout):
    (gradient,) = random([(40, 3, 3, 3)], device)
    weight = torch.zeros_like(gradient)
    if layout == "channels_last":
        weight = weight.to(memory_format=torch.channels_last)
    elif layout == "transposed":
        weight = weight.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
    elif layout == "gaps":
        weight = weight.new_zeros(40, 3, 3, 6)[..., ::2]
    weight = nn.Parameter(weight)
    weight.grad = gradient
    Muon([weight], lr=1.0).step()
    exact = orthogonalised(gradient.flatten(1)) * (40 / 27) ** 0.5
    assert error_of(-weight.detach().flatten(1), exact) < 0.01


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 8)).to(
        device
    )


def parts(model):
    return ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))


def whole(model, **options):
    matrices, others = parts(model)
    adam = {"params": others, "use_muon": False, "lr": 3e-3, "betas": (0.8, 0.9)}
    return Muon([adam, {"params": matrices}], lr=0.02, **options)


def loss_of(model, step):
    weight = next(model.parameters())
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(step)).to(weight)
    return (model(x) - x[:, :8]).float().square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_optimizer_trains_a_whole_model_as_two_of_pytorchs_do(device, dtype):
    model = network(device).to(dtype)
    twin = copy.deepcopy(model).float()
    starts = [p.detach().clone() for p in twin.parameters()]
    ours = whole(model, max_grad_norm=0.5, master_weights=True)
    matrices, others = parts(twin)
    peers = [
        torch.optim.Muon(matrices, lr=0.02),
        torch.optim.AdamW(others, lr=3e-3, betas=(0.8, 0.9), weight_decay=0.1),
    ]
    for step in range(10):
        model.zero_grad()
        loss_of(model, step).backward()
        for mine, its in zip(model.parameters(), twin.parameters(), strict=True):
            its.grad = mine.grad.float().clone()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        for optimizer in (ours, *peers):
            optimizer.step()
        torch.testing.assert_close(ours.last_grad_norm, norm)
    for start, mine, its in zip(starts, model.parameters(), twin.parameters(), strict=True):
        master = ours.state[mine].get("master", mine.detach())
        assert error_of(master - start, its.detach() - start) < (0.04 if its.dim() == 2 else 1e-4)


def test_a_schedule_cycles_the_momentum_of_an_adamw_group_too():
    weights = [nn.Parameter(torch.ones(5)) for _ in range(2)]
    pair = (
        Muon([{"params": weights[:1], "use_muon": False}]),
        torch.optim.AdamW(weights[1:], weight_decay=0.1),
    )
    for weight, optimizer in zip(weights, pair, strict=True):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for weight.grad in random([(5,)] * 9, "cpu"):
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(*weights)


def test_an_overflow_skips_the_whole_step(device):
    model = network(device)
    optimizer, scaler = whole(model), LossScaler()
    for factor in (1, torch.inf):
        before = bits_of([model.state_dict(), optimizer.state_dict()["state"]])
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        after = bits_of([model.state_dict(), optimizer.state_dict()["state"]])
        assert (after == before) == (factor != 1)


def test_a_copy_goes_on_with_the_same_bits(device):
    model = network(device)
    optimizer = whole(model)
    outcomes = []
    for step in range(3):
        for each, its in [(model, optimizer), copy.deepcopy((model, optimizer))]:
            its.zero_grad()
            loss_of(each, step).backward()
            its.step()
            outcomes.append(bits_of(each.state_dict()))
        assert outcomes[-1] == outcomes[-2]


def test_it_says_which_library_multiplies(device, caplog):
    with caplog.at_level(logging.INFO, "gpumemd"):
        updates(Muon, random([(4, 4)], device))
    assert ("cublas" if device == "cuda" else "BLAS") in caplog.text


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "use_muon"),
        ((4, 4), {"ns_steps": 100}, "ns_steps is 100"),
        ((4, 4), {"ns_coefficients": (1, 2)}, "three finite"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ((4, 4), {"momentum": 1}, "below 1"),
        ((4, 4), {"lr": -1}, "lr is -1"),
    ],
)
def test_bad_arguments_are_refused(shape, options, message):
    with pytest.raises(gpumemd.InvalidArgumentError, match=message):
        Muon([nn.Parameter(torch.ones(shape))], **options)


@pytest.mark.gpu
def test_its_scratch_is_bounded_and_given_back():
    weights = [nn.Parameter(torch.zeros(1024, 4096, device="cuda")) for _ in range(60)]
    gradient = torch.randn_like(weights[0])
    for weight in weights:
        weight.grad = gradient
    optimizer = Muon(weights)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    optimizer.step()
    assert 0 < torch.cuda.max_memory_allocated() - held < 550 << 20
    assert torch.cuda.memory_allocated() == held
    assert error_of(weights[-1].detach(), weights[0].detach()) < 0.01
