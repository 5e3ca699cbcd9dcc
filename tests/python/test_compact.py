"""Compact state: close to PyTorch's float32, unbiased where 8 bits are hard, and kept whole."""

import copy
import functools
import io

import loops
import pytest
import torch
from loops import Script, bits_of
from ranks import in_threads
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gpumemd
from gpumemd import optimizers
from gpumemd.optimizers import AdamW, DistributedFusedAdam, FusedSGD, LossScaler, Muon
from gpumemd.sparsity import packed_mask

RULES = {
    "adamw": (AdamW, torch.optim.AdamW, {}),
    "sgd": (FusedSGD, torch.optim.SGD, {"momentum": 0.9}),
}
OURS = {
    "adamw": AdamW,
    "sgd": functools.partial(FusedSGD, momentum=0.9),
    "muon": Muon,
    "zero": DistributedFusedAdam,
}
EXACTLY = {"rtol": 0, "atol": 0}


def master_of(optimizer, parameter):
    """By the docs' description: a remainder holds the next 8 bits of a float32."""
    wide = parameter.detach().float()
    if (low := optimizer.state[parameter].get("short_remainder")) is None:
        return wide
    return (wide.view(torch.int32) + low.int() * 256).view(torch.float32)


def distances(device, gradient_of, steps, rule="adamw", dtype=torch.float32, start=0.0, **options):
    """How far each of 4,133 weights has moved, with compact state and with PyTorch."""
    ours, theirs, own = RULES[rule]
    options = {"lr": 1e-3, "weight_decay": 0, **own, **options}
    mine = nn.Parameter(torch.full((4133,), start, dtype=dtype, device=device))
    peer = nn.Parameter(torch.full((4133,), start, dtype=torch.float64))
    compact, exact = ours([mine], compact=True, **options), theirs([peer], **options)
    generator = torch.Generator().manual_seed(1)
    for step in range(steps):
        gradient = gradient_of(step, torch.randn(4133, generator=generator)).to(dtype)
        mine.grad, peer.grad = gradient.to(device), gradient.double()
        compact.step()
        exact.step()
    return master_of(compact, mine).cpu().double() - start, peer.detach() - start


def error_of(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_it_follows_pytorch_on_noisy_gradients(device, rule, dtype):
    ours, exact = distances(device, lambda _, noise: noise + 0.3, 300, rule, dtype)
    assert error_of(ours, exact) < 0.03
    assert abs(ours.mean() / exact.mean() - 1) < 0.01


def test_a_second_moment_decays_after_the_gradients_shrink(device):
    def gradient(step, noise):
        return (1 + noise / 4) * (1 if step < 100 else 0.01)

    early = distances(device, gradient, 200)
    late = distances(device, gradient, 3000)
    ours, exact = (after - before for after, before in zip(late, early, strict=True))
    # A second moment that stalls gives under half of this distance.
    assert abs(ours.mean() / exact.mean() - 1) < 0.02
    assert error_of(ours, exact) < 0.05


@pytest.mark.parametrize("size", [1e-9, 1e-15, 1e12])
@pytest.mark.parametrize("rule", ["adamw", "sgd"])
def test_the_size_of_the_gradients_does_not_matter(device, rule, size):
    options = {"eps": size / 100} if rule == "adamw" else {}
    ours, exact = distances(device, lambda _, noise: (noise + 0.5) * size, 200, rule, **options)
    assert error_of(ours, exact) < 0.03


@pytest.mark.parametrize("rule", RULES)
def test_small_gradients_beside_large_ones_move_their_weights_as_far(device, rule):
    sizes = torch.tensor([1, 1e-3, 0, 3e-2]).repeat(1034)[:4133]
    ours, exact = distances(device, lambda _, noise: (1 + noise / 2) * sizes, 400, rule)
    assert not ours[sizes == 0].any()
    ratios = (ours / exact)[sizes != 0]
    assert 0.7 < ratios.min() < ratios.max() < 1.3
    assert abs(ratios[1::3].mean() - 1) < 0.05


def test_gradients_beyond_a_groups_range_never_move_too_far(device):
    sizes = torch.tensor([1, 1e-7]).repeat(2067)[:4133]
    ours, exact = distances(device, lambda _, noise: (1 + noise / 2) * sizes, 200, eps=0)
    assert (ours / exact).abs().max() < 1.3


def test_updates_far_below_a_masters_last_bit_add_up(device):
    options = {"dtype": torch.bfloat16, "start": 1.5, "lr": 2**-20}
    ours, exact = distances(device, lambda _, noise: 1 + 0 * noise, 1000, **options)
    assert abs(ours.mean() / exact.mean() - 1) < 0.02
    assert error_of(ours, exact) < 0.1


def test_a_parameter_costs_about_seven_bytes(device):
    weight = nn.Parameter(torch.randn(64, 256, dtype=torch.bfloat16, device=device))
    weight.grad = torch.randn_like(weight)
    optimizer = AdamW([weight], compact=True)
    optimizer.step()
    held = [weight, weight.grad, *optimizer.state[weight].values()]
    assert sum(tensor.nbytes for tensor in held) / weight.numel() == pytest.approx(7.125, abs=0.01)


def stepped(make, weight, steps=5, place=lambda tensor: tensor):
    parameter = nn.Parameter(place(weight.clone()))
    optimizer = make([parameter], lr=0.01, compact=True)
    generator = torch.Generator().manual_seed(2)
    for _ in range(steps):
        parameter.grad = place(torch.randn(weight.shape, generator=generator).to(weight))
        optimizer.step()
    return parameter, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon"])
def test_alignment_changes_no_bit(device, rule, offset, dtype):
    def shifted(tensor):
        return tensor.new_empty(offset + tensor.numel())[offset:].view_as(tensor).copy_(tensor)

    weight = torch.randn(50, 130, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    runs = [stepped(OURS[rule], weight, place=place) for place in (torch.clone, shifted)]
    first, second = ([p, optimizer.state[p]] for p, optimizer in runs)
    assert bits_of(first) == bits_of(second)


def test_equal_parameters_are_rounded_differently(device):
    pair = [nn.Parameter(torch.zeros(256, device=device)) for _ in range(2)]
    optimizer = AdamW(pair, compact=True)
    pair[0].grad = torch.randn(256, device=device)
    pair[1].grad = pair[0].grad.clone()
    optimizer.step()
    assert not torch.equal(*(optimizer.state[p]["exp_avg_codes"] for p in pair))


@pytest.mark.parametrize("rule", ["adamw", "sgd", "muon"])
def test_a_nan_shows_in_its_weight(device, rule):
    weight, optimizer = stepped(OURS[rule], torch.ones(64, 64, dtype=torch.bfloat16, device=device))
    weight.grad[3, 5] = torch.nan
    optimizer.step()
    assert weight[3, 5].isnan()


def test_weights_that_were_zeroed_from_outside_stay_near_zero(device):
    weight, optimizer = stepped(AdamW, torch.ones(64, 64, dtype=torch.bfloat16, device=device))
    weight.detach().mul_(torch.tensor([0.0, -0.0], device=device).repeat(32))
    optimizer.step()
    assert weight.abs().max() < 0.02


def network(device, dtype=torch.bfloat16):
    """The first matrix has rows of whole groups, and the second has not."""
    return nn.Sequential(nn.Linear(64, 40, False), nn.Tanh(), nn.Linear(40, 8, False)).to(
        device, dtype
    )


def train(model, optimizer, steps, scaler=None):
    weight = next(model.parameters())
    for step in steps:
        x = torch.randn(6, 64, generator=torch.Generator().manual_seed(step)).to(weight)
        loss = model(x).float().square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
        scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
        optimizer.zero_grad()


def through_a_file(saved):
    buffer = io.BytesIO()
    torch.save(saved, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    ("rule", "options"),
    [(rule, {}) for rule in OURS] + [(rule, {"float32": True}) for rule in list(OURS)[:-1]],
)
def test_a_state_dict_continues_the_run_bit_for_bit(device, rule, options):
    torch.manual_seed(0)
    model = network(device)
    optimizer = OURS[rule](model.parameters(), lr=0.01, compact=True)
    train(model, optimizer, range(6))
    twin = copy.deepcopy(model)
    successor = OURS[rule](twin.parameters(), lr=0.5, compact=True)
    successor.load_state_dict(through_a_file(optimizer.state_dict(**options)))
    train(model, optimizer, range(6, 12))
    train(twin, successor, range(6, 12))
    assert bits_of([twin.state_dict(), successor.state_dict()["state"]]) == bits_of(
        [model.state_dict(), optimizer.state_dict()["state"]]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_a_flattened_distributed_checkpoint_keeps_every_moment(device, rule):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model = network(device)
    optimizer, successor = (OURS[rule](model.parameters(), compact=True) for _ in range(2))
    train(model, optimizer, range(3))
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
    set_optimizer_state_dict(model, successor, saved, options=options)
    assert bits_of(successor.state_dict()["state"]) == bits_of(optimizer.state_dict()["state"])


def test_storing_what_was_loaded_changes_no_value():
    generator = torch.Generator().manual_seed(3)
    spans = torch.rand(2000, 1, generator=generator) ** 3 * 60
    centres = torch.rand(2000, 1, generator=generator) * 200 - 140
    values = 2 ** (centres + spans * torch.rand(2000, 64, generator=generator))
    values *= torch.randint(-3, 4, values.shape, generator=generator).sign()

    def reloaded(state):
        weight = nn.Parameter(torch.zeros(2000, 64))
        optimizer = AdamW([weight], compact=True)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        assert optimizer.state[weight]["exp_avg_codes"].dtype == torch.int8
        return optimizer.state_dict(float32=True)["state"][0]

    once = reloaded({"step": 1, "exp_avg": values, "exp_avg_sq": values.abs()})
    torch.testing.assert_close(reloaded(once), once, **EXACTLY)
    held = (spans < 14) & (centres > -120)
    assert ((once["exp_avg"] - values).abs() <= values.abs() / 16)[held[:, 0]].all()
    assert (once["exp_avg_sq"] > 0).eq(values != 0).all()


def test_the_state_comes_from_pytorchs_optimizer_and_goes_back(device):
    torch.manual_seed(0)
    model = network(device, torch.float32)
    twin = copy.deepcopy(model)
    start = twin[0].weight.detach().clone()
    train(twin, torch.optim.AdamW(twin.parameters()), range(30))
    first, last = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    compact = AdamW(model.parameters(), compact=True)
    train(model, first, range(10))
    compact.load_state_dict(first.state_dict())
    train(model, compact, range(10, 20))
    last.load_state_dict(compact.state_dict(float32=True))
    train(model, last, range(20, 30))
    assert error_of(model[0].weight.detach() - start, twin[0].weight.detach() - start) < 0.04


def test_an_optimizer_that_is_not_compact_loads_a_compact_state(device):
    weight, compact = stepped(AdamW, torch.ones(8, 64, dtype=torch.bfloat16, device=device))
    outcomes = []
    for float32 in (False, True):
        twin = copy.deepcopy(weight)
        twin.grad = weight.grad
        wide = AdamW([twin], store_param_remainders=True)
        wide.load_state_dict(compact.state_dict(float32=float32))
        wide.step()
        assert wide.state[twin].keys() == {"step", "exp_avg", "exp_avg_sq", "remainder"}
        outcomes.append(bits_of([twin, wide.state[twin]]))
    assert outcomes[0] == outcomes[1]


def test_a_state_reaches_a_model_of_another_memory_format(device):
    weight = torch.randn(8, 64, 3, 3, device=device)
    _, optimizer = stepped(AdamW, weight)
    other = AdamW([nn.Parameter(weight.to(memory_format=torch.channels_last))], compact=True)
    other.load_state_dict(optimizer.state_dict())
    before, after = (each.state_dict(float32=True)["state"][0] for each in (optimizer, other))
    assert error_of(after["exp_avg"], before["exp_avg"]) < 0.03


@pytest.mark.parametrize("damage", ["cast", "made contiguous", "no scales"])
def test_codes_that_were_changed_are_refused(damage):
    _, optimizer = stepped(AdamW, torch.ones(30, 8).T)
    saved = copy.deepcopy(optimizer.state_dict())
    state = saved["state"][0]
    if damage == "cast":
        state["exp_avg_codes"] = state["exp_avg_codes"].float()
    elif damage == "made contiguous":
        state["exp_avg_codes"] = state["exp_avg_codes"].contiguous()
    else:
        del state["exp_avg_scales"]
    with pytest.raises(gpumemd.InvalidArgumentError, match="float32=True"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("name", ["FusedLAMB", "FusedAdagrad"])
def test_rules_that_cannot_be_compact_say_so(name):
    with pytest.raises(gpumemd.InvalidArgumentError, match="no compact state"):
        getattr(optimizers, name)([nn.Parameter(torch.ones(2))], compact=True)


def test_amsgrad_refuses_compact_state():
    with pytest.raises(gpumemd.InvalidArgumentError, match="one or the other"):
        AdamW([nn.Parameter(torch.ones(2))], compact=True, amsgrad=True)


def test_a_sharded_bfloat16_weight_gets_its_master_without_store_params(device):
    weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16, device=device))
    optimizer = DistributedFusedAdam([weight], lr=1e-4, compact=True, store_params=False)
    for _ in range(200):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert (weight - 0.98).abs().max() < 0.005


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((DistributedFusedAdam, False), (DistributedFusedAdam, True), "now a compact Dist"),
        ((DistributedFusedAdam, False), (AdamW, True), "now a compact FusedAdam"),
        ((AdamW, True), (DistributedFusedAdam, False), "was a compact FusedAdam"),
        ((AdamW, False), (lambda given, compact: torch.optim.AdamW(given), False), "now a AdamW"),
    ],
)
def test_a_job_refuses_an_optimizer_that_cannot_take_its_state(
    daemon, tmp_path, first, second, message
):
    def start(name, make, compact, **options):
        model = network("cpu", torch.float32)
        optimizer = make(model.parameters(), compact=compact)
        return model, optimizer, gpumemd.resume(name, model, optimizer, **options)

    model, optimizer, run = start("first", *first)
    with run:
        train(model, optimizer, range(1))
        run.commit()
        run.snapshot(tmp_path / "job").wait()
    with pytest.raises(gpumemd.Error, match=message):
        start("second", *second, fallback=tmp_path / "job")


@pytest.mark.parametrize("rule", OURS)
def test_a_loss_scale_changes_no_bit_of_a_clipped_run(device, rule):
    outcomes = []
    for scaler in (None, LossScaler(init_scale=1024.0)):
        torch.manual_seed(0)
        model = network(device)
        optimizer = OURS[rule](model.parameters(), lr=0.01, compact=True, max_grad_norm=0.01)
        train(model, optimizer, range(5), scaler)
        assert optimizer.last_grad_norm > 0.01
        outcomes.append(bits_of(model.state_dict()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("rule", OURS)
def test_pruned_weights_and_their_moments_stay_zero(device, rule):
    model = network(device)
    optimizer = OURS[rule](model.parameters(), lr=0.01, compact=True)
    train(model, optimizer, range(2))
    scores = torch.rand(40, 16, 4, device=device)
    kept = (scores.argsort().argsort() >= 2).view(40, 64)
    optimizer.set_masks({model[0].weight: packed_mask(scores.view(40, 64))})
    train(model, optimizer, range(3))
    saved = optimizer.state_dict() if rule == "zero" else optimizer.state_dict(float32=True)
    arrays = [each for each in saved["state"][0].values() if each.shape == kept.shape]
    for array in (model[0].weight, *arrays):
        assert not array.to(device)[~kept].any()
        assert array.to(device)[kept].any()


def test_an_edit_reaches_the_values_of_compact_state(device):
    weight, optimizer = stepped(AdamW, torch.randn(8, 64, dtype=torch.bfloat16, device=device))
    before = optimizer.state_dict(float32=True)["state"][0]
    optimizer.edit_state(weight, lambda _key, values: values.copy_(values.flip(0)))
    weight.detach().copy_(weight.flip(0))
    after = optimizer.state_dict(float32=True)["state"][0]
    for key in ("exp_avg", "exp_avg_sq", "master"):
        assert torch.equal(after[key], before[key].flip(0))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["adamw", "muon"])
def test_a_cuda_graph_rounds_anew_at_each_replay(rule):
    weight = torch.randn(96, 192, dtype=torch.bfloat16, device="cuda")
    outcomes = []
    for captures in (False, True):
        make = functools.partial(OURS[rule], capturable=True)
        parameter, optimizer = stepped(make, weight, steps=1)
        step = optimizer.step
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for _ in range(5):
            step()
        outcomes.append(bits_of([parameter, optimizer.state[parameter]]))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("rule", OURS)
def test_it_has_the_same_bits_under_resume(daemon, device, tmp_path, rule):
    def script(device):
        model = network(device)
        optimizer = OURS[rule](model.parameters(), lr=0.01, compact=True)
        return Script(model, optimizer, lambda step: train(model, optimizer, [step]))

    loops.check(script, device, tmp_path)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_job_of_pytorchs_optimizer_goes_on_with_ours(daemon, name):
    def run(makers):
        for make in makers:
            torch.manual_seed(0)
            model = network("cpu", torch.float32)
            start = model[0].weight.detach().clone()
            optimizer = make(model.parameters())
            with gpumemd.resume(f"{len(set(makers))} kinds", model, optimizer) as job:
                for step in range(job.step, job.step + 5):
                    # Of full rank. Muon magnifies any rounding in the directions that one lacks.
                    generator = torch.Generator().manual_seed(step)
                    model[0].weight.grad = torch.randn(40, 64, generator=generator)
                    optimizer.step()
                    optimizer.zero_grad()
                    job.commit()
        return model[0].weight.detach() - start

    theirs, ours = getattr(torch.optim, name), getattr(optimizers, name)
    switched = run([theirs, functools.partial(ours, compact=True), ours])
    assert error_of(switched, run([theirs] * 3)) < 0.1


def test_ranks_share_compact_state_out_and_hand_it_to_other_ranks():
    torch.manual_seed(0)
    start = network("cpu")

    def run(comm, steps, loaded=None):
        model = copy.deepcopy(start)
        optimizer = DistributedFusedAdam(model.parameters(), process_group=comm, compact=True)
        if loaded:
            model.load_state_dict(loaded[0])
            optimizer.load_state_dict(loaded[1])
        train(model, optimizer, steps)
        return model.state_dict(), optimizer.state_dict(), optimizer.buffer_bytes()["state"]

    halfway = in_threads(3, lambda comm: run(comm, range(10)))
    assert sum(size for *_, size in halfway) < 3.6 * (64 * 40 + 40 * 8)
    first, second = in_threads(2, lambda comm: run(comm, range(10, 20), halfway[0]))
    assert bits_of(first[0]) == bits_of(second[0])
    peer = copy.deepcopy(start).float()
    train(peer, torch.optim.AdamW(peer.parameters(), weight_decay=0), range(20))
    origin = start[0].weight.detach().float()
    ours = first[1]["state"][0]["master"] - origin
    assert error_of(ours, peer[0].weight.detach() - origin) < 0.08
