"""FSDP2's parameters, against the same model unsharded."""

import contextlib
import copy
import functools
import math
import os

import pytest
import torch
import torch.distributed as dist
from processes import Process
from torch.distributed.checkpoint import state_dict as checkpoint
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from gpumemd.clip_grad import clip_grad_norm_
from gpumemd.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedNovoGrad,
    FusedSGD,
    LossScaler,
)

KINDS = [
    FusedAdam,
    functools.partial(FusedSGD, momentum=0.9),
    FusedLAMB,
    FusedNovoGrad,
    functools.partial(FusedNovoGrad, norm_type=0),
    FusedAdagrad,
]


def train_both(mesh, device, kind):
    torch.manual_seed(0)
    # The last layer leaves some ranks an empty shard.
    whole = torch.nn.Sequential(torch.nn.Linear(90, 71), torch.nn.Linear(71, 1)).to(device)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
    plain = [torch.ones(3, device=device, requires_grad=True) for _ in range(2)]
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5}
    jobs = [
        (model, extra, kind([*model.parameters(), extra], **options), LossScaler(8))
        for model, extra in zip((whole, sharded), plain, strict=True)
    ]
    for step in range(4):
        x = torch.randn(5, 90, device=device)
        norms = []
        for model, extra, optimizer, scaler in jobs:
            optimizer.zero_grad()
            scaler.scale((model(x) * extra).square().mean()).backward()
            gradient = model[0].weight.grad
            if step in (1, 2) and (model is whole or mesh.get_coordinate()[-1] == 0):
                (gradient if model is whole else gradient.to_local())[0, 0] = math.inf
            if step >= 2:
                scaler.unscale_(optimizer)
            if step == 3:
                listed = [*model.parameters(), extra]
                norms += clip_grad_norm_(listed, 9, math.inf), clip_grad_norm_(listed, 0.7)
            scaler.step(optimizer)
            scaler.update()
            assert bool(optimizer.last_step_skipped) == (step in (1, 2))
            norms.append(optimizer.last_grad_norm.nan_to_num(math.inf, math.inf))
        torch.testing.assert_close(norms[: len(norms) // 2], norms[len(norms) // 2 :])
    assert [scaler.get_scale() for *_, scaler in jobs] == [2, 2]
    gathered = [p.full_tensor() for p in sharded.parameters()]
    torch.testing.assert_close([*gathered, plain[1]], [*whole.parameters(), plain[0]])

    first, second = (kind(sharded.parameters()) for _ in range(2))
    first.step()
    sharded.zero_grad()
    full = checkpoint.StateDictOptions(full_state_dict=True)
    saved = checkpoint.get_optimizer_state_dict(sharded, first, options=full)
    checkpoint.set_optimizer_state_dict(sharded, second, saved, options=full)
    for p in sharded.parameters():
        for key, value in first.state[p].items():
            assert torch.equal(value, second.state[p][key]), key


def local_experts_have_no_common_norm(mesh, device):
    model = fully_shard(torch.nn.Linear(4, 4, device=device), mesh=mesh)
    expert = torch.zeros(5000, device=device, requires_grad=True)
    x = torch.randn(5000, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    (model(x[:4]).sum() + expert @ x).backward()
    listed = [*model.parameters(), expert]
    clipping = FusedAdam(listed, max_grad_norm=1)
    for call in (clipping.step, FusedNovoGrad(listed).step, lambda: clip_grad_norm_(listed, 1)):
        with pytest.raises(ValueError, match=r"\[5000\].*differs between ranks.*from_local"):
            call()
    FusedSGD(listed, lr=1).step()
    torch.testing.assert_close(expert, -x)


def replicas_may_differ_by_noise(mesh, device):
    model = fully_shard(torch.nn.Linear(4, 4, device=device), mesh=mesh)
    scale, shift = (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    (0 * model(scale).sum() + scale.sum() + 1e-7 * dist.get_rank() * shift.sum()).backward()
    assert clip_grad_norm_([*model.parameters(), scale, shift], 1).item() == pytest.approx(2)


def meshes_count_their_checks_apart(device):
    """Rank 1 comes to the second mesh with more calls behind it than rank 2."""
    meshes = [DeviceMesh(device, ranks) for ranks in ([0, 1], [1, 2])]
    for mesh in (each for each in meshes if each.get_coordinate() is not None):
        parts = [DTensor.from_local(torch.ones(2, device=device), mesh, [Shard(0)])]
        parts.append(torch.ones(5, device=device))
        for part in parts:
            part.grad = part.clone()
        for _ in range(3):
            assert clip_grad_norm_(parts, 10).item() == pytest.approx(3)


def rank_main(pipe, device, rank, shape, store):
    # NCCL takes ranks on one GPU only for ranks of different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=math.prod(shape))
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for kind in KINDS:
        train_both(mesh, device, kind)
    local_experts_have_no_common_norm(mesh, device)
    replicas_may_differ_by_noise(mesh, device)
    meshes_count_their_checks_apart(device)
    pipe.send("agreed")
    dist.destroy_process_group()


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["sharded", "sharded and replicated"])
def test_shards_train_as_the_whole_model_does(device, shape, tmp_path):
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Process(rank_main, device, rank, shape, tmp_path / "store"))
            for rank in range(math.prod(shape))
        ]
        assert [rank.receive() for rank in ranks] == ["agreed"] * len(ranks)
