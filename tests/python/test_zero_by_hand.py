"""Scripts that work on `p.grad` themselves, under a sharded optimizer and under AdamW."""

import copy
import gc

import pytest
import torch
from ranks import Crew, in_threads
from test_zero_stacks import in_a_group
from torch import nn
from torch.testing import assert_close
from zero_cases import generator

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam

OPTIONS = {"lr": 0.1, "eps": 0.01, "weight_decay": 0}


def network(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    for i, p in enumerate(model.parameters()):
        p.detach().copy_(torch.randn(p.shape, generator=generator(i)))
    return model


def loss(model, seed, rows):
    x = torch.randn(2, 4, generator=generator(seed)).to(next(model.parameters()).device)
    return model(x[rows]).square().mean()


def compare(comm, device, script, **options):
    """script(model, optimizer, backward) makes one step's gradients."""
    ours, theirs = network(device), network(device)
    sharded = DistributedFusedAdam(ours.parameters(), process_group=comm, **OPTIONS, **options)
    adamw = torch.optim.AdamW(theirs.parameters(), **OPTIONS)
    for model, optimizer, rows in ((ours, sharded, [comm.rank]), (theirs, adamw, [0, 1])):
        for _ in range(3):
            script(model, optimizer, lambda seed, m=model, r=rows: loss(m, seed, r).backward())
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.state_dict(), theirs.state_dict())


def set_to_none(p):
    p.grad = None


def delete(p):
    del p.grad


def zero_as_old_scripts_do(p):
    p.grad.detach_()
    p.grad.data.zero_()


def zero_in_a_list(p):
    torch._foreach_zero_([p.grad])


def replace(p):
    p.grad = torch.ones_like(p)


def dropped_gradients_are_gone(comm, device):
    for drop in (set_to_none, delete, zero_as_old_scripts_do, zero_in_a_list, replace):
        for options in ({}, {"contiguous_grad_buffer": True}):

            def script(model, optimizer, backward, drop=drop):
                backward(1)
                if hasattr(optimizer, "clip_grad_norm"):
                    optimizer.clip_grad_norm(1e-3)
                for p in model.parameters():
                    drop(p)
                backward(2)
                backward(3)

            compare(comm, device, script, **options)


def a_step_after_dropping_them_changes_nothing(comm, device):
    def script(model, optimizer, backward):
        backward(1)
        optimizer.step()
        optimizer.zero_grad()
        backward(2)
        with getattr(optimizer, "no_sync", torch.enable_grad)():
            backward(3)
        for p in model.parameters():
            p.grad = None

    compare(comm, device, script)


def other_work_between_backward_and_the_step_drops_nothing(comm, device):
    def script(model, _optimizer, backward):
        backward(1)
        torch.autograd.grad(loss(model, 2, [0]), list(model.parameters()))
        assert all(p.grad is not None and p.grad.shape == p.shape for p in model.parameters())
        copy.deepcopy(model.to(device))
        backward(3)

    compare(comm, device, script)


def giving_back_the_views_drops_nothing(comm, device):
    def script(model, optimizer, backward):
        for seed in (1, 2):
            for p in model.parameters() if hasattr(optimizer, "grad_buffer_view") else ():
                p.grad = optimizer.grad_buffer_view(p)
            backward(seed)

    compare(comm, device, script, contiguous_grad_buffer=True)


def a_model_is_converted_after_a_backward_pass_with_no_step(comm, device):
    """As when the data end in the middle of an accumulation."""
    for views in (False, True):
        model = network(device)
        options = {"process_group": comm, "contiguous_grad_buffer": views}
        optimizer = DistributedFusedAdam(model.parameters(), **options)
        optimizer.zero_grad(set_to_none=not views)
        loss(model, 0, [comm.rank]).backward()
        assert_close(model.cpu().half().state_dict(), network("cpu").half().state_dict())
        with pytest.raises(gpumemd.Error, match="among the ranks"):
            model[0].weight.grad.float().norm()
        model.zero_grad()
        assert all(p.grad is None for p in model.parameters())


def a_norm_may_be_logged_in_inference_mode(comm, device):
    def script(model, optimizer, backward):
        backward(1)
        with torch.inference_mode():
            getattr(optimizer, "grad_norm", list)()
        for p in model.parameters():
            zero_as_old_scripts_do(p)
            assert not p.grad.is_inference()
        backward(2)

    compare(comm, device, script, overlap_grad_sync=False)


def a_clip_by_hand_is_refused(comm, device):
    def by_norm(gradients):
        total = sum(g.data.norm() ** 2 for g in gradients) ** 0.5
        for g in gradients:
            g.mul_(min(1, 0.1 / (total + 1e-6)))

    def by_value(gradients):
        for g in gradients:
            g.data.clamp_(-0.1, 0.1)

    def script(model, optimizer, backward):
        backward(1)
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        if not isinstance(optimizer, DistributedFusedAdam):
            by_norm(gradients)
            return
        for clip in (by_norm, by_value, lambda each: torch._foreach_mul_(each, 0.5)):
            with pytest.raises(gpumemd.Error, match=r"among the ranks.*clip_grad_norm"):
                clip(gradients)
        optimizer.clip_grad_norm(0.1)

    compare(comm, device, script)


def dropping_only_some_is_refused(comm, device):
    model, unused = network(device), nn.Parameter(torch.ones(4, device=device))
    optimizer = DistributedFusedAdam([*model.parameters(), unused], process_group=comm, lr=0.1)
    loss(model, 0, [comm.rank]).backward()
    unused.grad = torch.ones_like(unused)
    optimizer.step()
    assert unused.tolist() == pytest.approx([0.9] * 4)
    loss(model, 0, [comm.rank]).backward()
    model[2].weight.grad = None
    with pytest.raises(gpumemd.Error, match="only some of the gradients"):
        optimizer.step()


def an_abandoned_optimizer_leaves_nothing_in_grad(comm, device):
    model = network(device)
    optimizers = []
    for _ in range(2):
        optimizers.append(DistributedFusedAdam(model.parameters(), process_group=comm))
        loss(model, 0, [comm.rank]).backward()
    optimizers.clear()
    gc.collect()
    comm.barrier()  # The collector may have run in the other rank's thread.
    assert all(p.grad is None for p in model.parameters())


CASES = [
    dropped_gradients_are_gone,
    a_step_after_dropping_them_changes_nothing,
    other_work_between_backward_and_the_step_drops_nothing,
    giving_back_the_views_drops_nothing,
    a_model_is_converted_after_a_backward_pass_with_no_step,
    a_norm_may_be_logged_in_inference_mode,
    a_clip_by_hand_is_refused,
    dropping_only_some_is_refused,
    an_abandoned_optimizer_leaves_nothing_in_grad,
]


@pytest.fixture(scope="module")
def crew():
    with Crew(2) as ranks:
        yield ranks


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(request, device, tmp_path, case):
    if device == "cpu":
        in_threads(2, lambda comm: case(comm, device), timeout=20)
    else:
        request.getfixturevalue("crew").run(in_a_group, 2, tmp_path / "store", device, case)


def a_compiled_model_accumulates(comm, device):
    def script(model, _optimizer, backward):
        backward(1)
        if model._compiled_call_impl is None:
            model.compile(backend="aot_eager", fullgraph=True)
        backward(2)
        backward(3)

    compare(comm, device, script)


def test_a_compiled_model_accumulates(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, a_compiled_model_accumulates)
