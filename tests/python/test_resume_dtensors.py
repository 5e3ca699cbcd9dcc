"""FSDP2 under resume: nested, replicated as well as sharded, and in mixed precision."""

import pytest
import torch
import torch.distributed as dist
from kill_job import digest
from ranks import Crew
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gpumemd
from gpumemd.optimizers import FusedAdam


def build(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, FusedAdam(model.parameters(), lr=0.1, max_grad_norm=0.1)


def train(mesh, rank, stops):
    """Steps 0 and 5 are outside the job, which is left and taken up again at each of `stops`."""
    (model, optimizer), run = build(mesh), None
    for step in range(6):
        x = torch.full((2, 9), step - rank / 4)
        with torch.no_grad():
            model(x)  # Which leaves the root's parameters gathered.
        if step in stops:
            if run is not None:
                run.close()
                for parameter in model.parameters():
                    parameter.detach().zero_()
                model, optimizer = build(mesh)
            run = gpumemd.resume("job", model, optimizer, first_step=1)
        if step == 5 and run is not None:
            run = run.finish()
        model(x).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if run is not None:
            run.commit()
    moments = [state["exp_avg_sq"] for state in optimizer.state.values()]
    return [digest(tensor.full_tensor()) for tensor in (*model.parameters(), *moments)]


def compare(state, store):
    rank = state["rank"]
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    assert train(mesh, rank, (1, 3)) == train(mesh, rank, ())
    with torch.device("meta"):
        blank = build(mesh)
    with pytest.raises(gpumemd.InvalidArgumentError, match="to_empty"):
        gpumemd.resume("blank", *blank)


def test_shards_move_into_a_job_and_out_again(daemon, tmp_path):
    with Crew(4) as crew:
        crew.run(compare, tmp_path / "store")
