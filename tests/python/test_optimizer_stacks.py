"""The optimizers beside PyTorch's own tools: checkpoints, loss scalers and their peers."""

import contextlib
import copy
import io
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

import gpumemd
from gpumemd import _torch, optimizers
from gpumemd.optimizers import DistributedFusedAdam, FusedAdagrad, FusedAdam, LossScaler
from gpumemd.sparsity import packed_mask

pytestmark = [
    pytest.mark.filterwarnings("ignore:GradScaler is going to stop"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

RULES = ["FusedAdam", "FusedSGD", "FusedLAMB", "FusedNovoGrad", "FusedAdagrad"]
EXACTLY = {"rtol": 0, "atol": 0}
SCALERS = {"GradScaler": torch.amp.GradScaler, "LossScaler": lambda _device: LossScaler()}


def narrow(device, scaler):
    """GradScaler cannot check bfloat16 gradients on a GPU."""
    return torch.float16 if (device, scaler) == ("cuda", "GradScaler") else torch.bfloat16


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)


def batch(step, device):
    return torch.randn(6, 16, generator=torch.Generator().manual_seed(step)).to(device)


def train(model, optimizer, steps, part=slice(None)):
    weight = next(model.parameters())
    for step in steps:
        model(batch(step, weight.device)[part].to(weight)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def save(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    both = {"model": weights, "optimizer": state}
    dcp.load(both, checkpoint_id=path)
    loaded = {"model_state_dict": both["model"], "optim_state_dict": both["optimizer"]}
    set_state_dict(model, optimizer, **loaded, options=options)


@pytest.fixture(params=["plain", "resumed"])
def job(request):
    """job(model, optimizer) gives the function that ends an iteration."""
    if request.param == "plain":
        return lambda *_, **__: contextlib.nullcontext(lambda: None)
    request.getfixturevalue("daemon")

    @contextlib.contextmanager
    def resumed(model, optimizer, **options):
        with gpumemd.resume("job", model, optimizer, **options) as run:
            yield run.commit

    return resumed


@pytest.mark.parametrize("kind", [FusedAdam, DistributedFusedAdam])
def test_asking_for_the_state_takes_no_step(device, job, kind):
    model = nn.ParameterList([torch.ones(1)]).to(device)
    optimizer = kind(model.parameters(), lr=0.1)
    with job(model, optimizer) as commit:
        for count in (1, 2):
            model[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            commit()
            assert get_optimizer_state_dict(model, optimizer)["state"]["0"]["step"] == count
        assert model[0].item() == pytest.approx(0.8)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", [*RULES, "DistributedFusedAdam"])
def test_a_distributed_checkpoint_continues_the_run_bit_for_bit(device, tmp_path, name, flatten):
    def build(seed):
        model = network(device, seed).bfloat16()
        extra = {"momentum": 0.9} if name == "FusedSGD" else {}
        extra |= {"master_weights": True} if name in RULES else {}
        return model, getattr(optimizers, name)(model.parameters(), lr=0.01 + seed, **extra)

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    straight, saved, loaded = build(0), build(0), build(1)
    train(*straight, range(4))
    train(*saved, range(2))
    save(*saved, tmp_path, options)
    load(*loaded, tmp_path, options)
    for model, optimizer in (saved, loaded):
        train(model, optimizer, [2, 3])
        assert_close(model.state_dict(), straight[0].state_dict(), **EXACTLY)
        assert_close(optimizer.state_dict()["state"], straight[1].state_dict()["state"], **EXACTLY)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("kind", [FusedAdam, DistributedFusedAdam])
def test_an_optimizer_that_has_only_masks_loads_all_its_state(device, tmp_path, kind, flatten):
    def build(seed):
        model = network(device, seed)
        optimizer = kind(model.parameters(), lr=0.1)
        optimizer.set_masks({model[0].weight: packed_mask(model[0].weight.detach())})
        return model, optimizer

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved, loaded = build(0), build(1)
    train(*saved, range(2))
    save(*saved, tmp_path, options)
    load(*loaded, tmp_path, options)
    for each in (saved, loaded):
        train(*each, [2])
    assert_close(loaded[0].state_dict(), saved[0].state_dict(), **EXACTLY)


def test_a_distributed_checkpoint_loads_into_a_job_and_its_successor(daemon, device, tmp_path):
    expected = network(device)
    train(expected, torch.optim.AdamW(expected.parameters(), lr=0.01, weight_decay=0), range(4))
    saved = network(device)
    optimizer = DistributedFusedAdam(saved.parameters(), lr=0.01)
    train(saved, optimizer, range(2))
    save(saved, optimizer, tmp_path)
    for step in (2, 3):
        model = network(device, seed=step)
        optimizer = DistributedFusedAdam(model.parameters(), lr=0.01)
        with gpumemd.resume("job", model, optimizer) as run:
            if not run.step:
                load(model, optimizer, tmp_path)
            train(model, optimizer, [step])
            run.commit()
            weights = copy.deepcopy(model.state_dict())
    assert_close(weights, expected.state_dict())


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("name", [*RULES, "DistributedFusedAdam"])
def test_a_scaled_step_leaves_the_gradients_unscaled(device, name, scaler):
    """With whole and ragged tiles, and a gradient that is laid out otherwise than its weight."""
    torch.manual_seed(0)
    forms = [((5000,), torch.float32), ((4099,), narrow(device, scaler)), ((2050,), torch.float16)]
    forms += [((3, 5), torch.float32)]
    if (device, scaler) == ("cuda", "GradScaler"):  # Its own check takes no bfloat16 there.
        forms[1] = (4099,), torch.float32
    true = [(torch.randint(-8, 9, shape) / 64).to(device, dtype) for shape, dtype in forms]
    ours, plain = ([nn.Parameter(torch.ones_like(g)) for g in true] for _ in range(2))
    options = {"max_grad_norm": 1.0} | ({"master_weights": True} if name in RULES else {})
    scaled, unscaled = (getattr(optimizers, name)(ps, **options) for ps in (ours, plain))
    scaler = SCALERS[scaler](device)
    for transposed in (False, False, True):
        for p, q, g in zip(ours, plain, true, strict=True):
            p.grad, q.grad = scaler.scale(g.float()).to(g), g.clone()
        if transposed:
            ours[3].grad = ours[3].grad.t().contiguous().t()
        scaler.step(scaled)
        scaler.update()
        unscaled.step()
        assert_close([p.grad for p in ours + plain], true * 2, **EXACTLY)
        assert_close(ours, plain)


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("kind", [FusedAdam, DistributedFusedAdam])
def test_a_loop_reads_the_gradients_that_pytorchs_reads(device, job, kind, scaler):
    def history(kind, scaler, job):
        model, seen = network(device), []
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0)
        with job(model, optimizer, extra={"scaler": scaler}) as commit:
            for step in range(4):
                loss = model(batch(step, device)).square().mean()
                scaler.scale(loss * (math.inf if step == 1 else 1)).backward()
                if step == 2:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                seen += [p.grad.clone() for p in model.parameters() if step != 1]
                optimizer.zero_grad()
                commit()
            return seen, copy.deepcopy(model.state_dict()), scaler.get_scale()

    def no_job(*_, **__):
        return contextlib.nullcontext(lambda: None)

    expected = history(torch.optim.AdamW, torch.amp.GradScaler(device), no_job)
    assert_close(history(kind, SCALERS[scaler](device), job), expected)


PEERS = {
    "AdamW": ("FusedAdam", {}, {}),
    "Adam": ("FusedAdam", {"adam_w_mode": False}, {}),
    "AdamW, sharded": ("DistributedFusedAdam", {}, {}),
    "Adam, sharded": ("DistributedFusedAdam", {"adam_w_mode": False}, {}),
    "SGD": ("FusedSGD", {}, {"momentum": 0.9, "dampening": 0.1}),
    "SGD, plain": ("FusedSGD", {}, {}),
    "SGD, nesterov": ("FusedSGD", {}, {"momentum": 0.9, "nesterov": True}),
    "Adagrad": ("FusedAdagrad", {}, {}),
}


@pytest.mark.parametrize("first_steps", [0, 2])
@pytest.mark.parametrize("peer", PEERS)
def test_the_state_goes_to_pytorchs_optimizer_and_back(device, peer, first_steps):
    """The last bias is frozen at first, so it has no state when the state first moves."""
    name, own, shared = PEERS[peer]
    shared = {"lr": 0.05, "weight_decay": 0.1, **shared}

    def ours(model):
        return getattr(optimizers, name)(model.parameters(), **own, **shared)

    def theirs(model):
        return getattr(torch.optim, peer.partition(",")[0])(model.parameters(), **shared)

    results = []
    for makers in ([ours, theirs, ours, theirs], [theirs] * 4):
        model, optimizer = network(device), None
        for turn, make in enumerate(makers):
            model[2].bias.requires_grad_(turn > 0)
            previous, optimizer = optimizer, make(model)
            if previous is not None:
                optimizer.load_state_dict(copy.deepcopy(previous.state_dict()))
            train(model, optimizer, range(2 if turn else first_steps))
        results.append(model.state_dict())
    assert_close(*results)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_adagrads_distributed_checkpoint_of_0_1_0_loads(device, tmp_path, flatten, earlier_steps):
    """That release saved three options, and no state for a frozen parameter."""

    def build(seed):
        model = network(device, seed)
        model[2].bias.requires_grad_(False)
        return model, FusedAdagrad(model.parameters(), lr=0.1 + seed)

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved, loaded = build(0), build(1)
    train(*saved, range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FusedAdagrad, "state_dict")
        assert saved[1].state_dict()["param_groups"][0].keys() == {*saved[1].defaults, "params"}
        save(*saved, tmp_path, options)
    train(*loaded, range(earlier_steps))
    loaded[1].load_state_dict(copy.deepcopy(loaded[1].state_dict()))
    load(*loaded, tmp_path, options)
    for each in (saved, loaded):
        train(*each, [2])
    assert_close(loaded[0].state_dict(), saved[0].state_dict(), **EXACTLY)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_adagrads_state_reaches_pytorchs_directly_or_through_a_file(device, through_a_file):
    model, expected = network(device), network(device)
    train(expected, torch.optim.Adagrad(expected.parameters(), lr=0.1), range(3))
    ours, theirs = FusedAdagrad(model.parameters(), lr=0.1), torch.optim.Adagrad(model.parameters())
    train(model, ours, range(2))
    state = ours.state_dict()
    if through_a_file:
        torch.save(state, file := io.BytesIO())
        assert b"gpumemd" not in file.getvalue()
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    theirs.load_state_dict(state)
    train(model, theirs, [2])
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("name", [*RULES, "DistributedFusedAdam"])
def test_a_skipped_step_leaves_the_gradients_unscaled_too(device, name, scaler):
    """Some are missing, empty, or laid out otherwise than their weights."""
    forms = [((5000,), torch.float32), ((4099,), narrow(device, scaler)), ((3, 5), torch.float32)]
    forms += [((0,), torch.float32), ((2,), torch.float32)]
    torch.manual_seed(0)
    true = [(torch.randint(-8, 9, shape) / 64).to(device, dtype) for shape, dtype in forms]
    weights = [nn.Parameter(torch.ones_like(g)) for g in true]
    options = {"master_weights": True} if name in RULES else {}
    optimizer, scaler = getattr(optimizers, name)(weights, **options), SCALERS[scaler](device)
    for turn, first in enumerate((math.inf, 1, math.inf, math.inf, math.inf)):
        true[0][0] = first
        for p, g in zip(weights, true, strict=True):
            p.grad = scaler.scale(g.float()).to(g)
        if turn == 3:
            weights[2].grad = weights[2].grad.t().contiguous().t()
        if turn == 4:
            weights[1].grad = true[1] = None
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.last_step_skipped) == (first != 1)
        assert_close([p.grad for p in weights], true, **EXACTLY)


def test_a_capture_is_looked_for_on_the_gpu_that_is_asked_about(monkeypatch):
    """With a stand-in for two GPUs, of which the second is capturing."""
    visited = [0]

    @contextlib.contextmanager
    def on(device):
        visited.append(device.index)
        yield
        visited.append(visited[-2])

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: visited[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: visited[-1] == 1)
    monkeypatch.setattr(torch.cuda, "device", on)
    assert not any(_torch.is_capturing(torch.device(name)) for name in ("cpu", "cuda", "cuda:0"))
    assert visited == [0]
    assert _torch.is_capturing(torch.device("cuda:1"))
    visited.append(1)
    assert not _torch.is_capturing(torch.device("cuda:0"))
