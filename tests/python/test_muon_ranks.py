"""Muon and compact state on several ranks: DDP, FSDP2 and our communicator."""

import copy
import itertools
import logging
import logging.handlers
import os

import loops
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from loops import Script, bits_of
from ranks import Crew, in_threads
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gpumemd
from gpumemd.optimizers import AdamW, Muon


def join(state, store, device):
    if device == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=state["rank"], world_size=4)
    state["device"] = device
    state["grid"] = init_device_mesh(device, (2, 2), mesh_dim_names=("replicas", "shards"))
    state["line"] = init_device_mesh(device, (4,))
    state["log"] = logging.handlers.BufferingHandler(1000)
    logging.getLogger("gpumemd").addHandler(state["log"])
    logging.getLogger("gpumemd").setLevel(logging.INFO)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def crew(request, tmp_path_factory):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with Crew(4) as ranks:
        ranks.run(join, tmp_path_factory.mktemp("ranks") / "store", request.param)
        yield ranks


def network(device="cpu"):
    """Five matrices have one shape. Some rows divide unevenly, or leave a rank none."""
    torch.manual_seed(0)
    sides = [64, 64, 64, 64, 64, 64, 13, 7, 2]
    pairs = itertools.pairwise(sides)
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairs)).to(device)


def muon(model, **options):
    matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    return Muon([{"params": matrices}, {"params": others, "use_muon": False}], lr=0.01, **options)


def train(model, optimizer, steps, offset=0):
    """With made-up gradients, which are the same for any sharding."""
    for step in steps:
        generator = torch.Generator().manual_seed(step + offset)
        for p in model.parameters():
            gradient = torch.randn(p.shape, generator=generator).to(p.device, p.dtype)
            if hasattr(p, "device_mesh"):
                gradient = dist.tensor.distribute_tensor(
                    gradient, p.device_mesh, p.placements, src_data_rank=None
                )
            p.grad = gradient
        optimizer.step()


def wholes(model):
    return [
        (p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()
    ]


def assert_as_alone(model, device, steps, **options):
    alone = network(device)
    train(alone, muon(alone, share_work=False, **options), range(steps))
    # A GPU may sum in another order for a batch of another size.
    tolerance = 1e-4 if device == "cuda" else 1e-6
    torch.testing.assert_close(wholes(model), wholes(alone), rtol=0, atol=tolerance)


def sharing(state):
    """How many ranks the latest plan said that it has."""
    message = state["log"].buffer[-1].getMessage()
    return int(message.split(", and ")[1].split()[0]) if ", and " in message else 1


def check_fsdp(state, mesh):
    model = fully_shard(network(state["device"]), mesh=state[mesh])
    train(model, muon(model, max_grad_norm=1.0), range(3))
    assert sharing(state) == 4
    assert_as_alone(model, state["device"], 3, max_grad_norm=1.0)
    with pytest.raises(gpumemd.InvalidArgumentError, match="leave process_group out"):
        train(model, muon(model, process_group=dist.group.WORLD), range(1))


@pytest.mark.parametrize("mesh", ["line", "grid"])
def test_fsdp2_gives_the_results_of_one_rank(crew, mesh):
    crew.run(check_fsdp, mesh)


def check_ddp(state):
    model = DistributedDataParallel(network(state["device"]))
    optimizer = muon(model)
    train(model, optimizer, range(1))
    if state["rank"] == 0:  # Which makes this rank alone plan anew.
        model.module[0].weight.data = model.module[0].weight.data.clone()
        optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(1, 3))
    assert sharing(state) == 4
    assert_as_alone(model, state["device"], 3)
    return bits_of(model.state_dict())


def test_ddps_ranks_share_the_matrices_and_keep_the_same_bits(crew):
    first, *others = crew.run(check_ddp)
    assert all(other == first for other in others)


def check_no_replicas(state, kind):
    model = network(state["device"])
    wrapped = None if kind == "own models" else DistributedDataParallel(model)
    matrices = [p for p in model.parameters() if p.dim() == 2]
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(matrices, Muon)
    else:
        optimizer = Muon(matrices[state["rank"] :][:1] if kind == "own matrices" else matrices)
    if kind in ("join", "no_sync"):
        train(model, optimizer, range(1))
        assert sharing(state) == 4
    if kind == "join":
        dist.algorithms.Join([wrapped])
    elif kind == "no_sync":
        with wrapped.no_sync():
            wrapped(torch.ones(64, device=state["device"])).sum().backward()
    train(model, optimizer, range(1), offset=state["rank"])
    assert sharing(state) == 1


@pytest.mark.parametrize("kind", ["own models", "own matrices", "zero", "join", "no_sync"])
def test_ranks_that_may_differ_do_their_own_work(crew, kind):
    crew.run(check_no_replicas, kind)


def test_each_matrix_is_the_work_of_one_rank():
    """Each rank is given gradients of its own here, so a result shows whose they were."""

    def updates(rank, **options):
        weights = [nn.Parameter(torch.zeros(8, 16)) for _ in range(6)]
        train(nn.ParameterList(weights), Muon(weights, **options), [rank])
        return torch.stack(weights).detach()

    shared = in_threads(3, lambda comm: updates(comm.rank, process_group=comm))
    assert all(torch.equal(each, shared[0]) for each in shared)
    owners = torch.stack([(updates(rank) == shared[0]).flatten(1).all(1) for rank in range(3)])
    assert owners.sum(0).tolist() == [1] * 6
    assert owners.sum(1).tolist() == [2] * 3


def test_the_ranks_that_average_its_gradients_share_the_work(caplog):
    def step(comm):
        model = nn.Linear(4, 4, bias=False)
        optimizer = gpumemd.create_multi_node_optimizer(Muon(model.parameters()), comm)
        model(torch.ones(4) + comm.rank).sum().backward()
        optimizer.step()
        return bits_of(model.weight)

    with caplog.at_level(logging.INFO, "gpumemd"):
        first, second = in_threads(2, step)
    assert first == second
    assert "2 ranks share" in caplog.text


def test_ranks_with_different_matrices_are_refused():
    def step(comm):
        model = nn.Linear(4, 4 + comm.rank, bias=False)
        with pytest.raises(gpumemd.InvalidArgumentError, match="differ in the matrices"):
            train(model, Muon(model.parameters(), process_group=comm), range(1))

    in_threads(2, step)


def check_columns(state):
    model = nn.Linear(512, 8, bias=False).to(state["device"])
    alone = copy.deepcopy(model)
    model = parallelize_module(model, state["line"], RowwiseParallel())
    with pytest.raises(gpumemd.InvalidArgumentError, match="divided by rows"):
        Muon(model.parameters())
    optimizer = AdamW(model.parameters(), compact=True)
    train(model, optimizer, range(1))
    assert optimizer.state[model.weight]["exp_avg_scales"].shape == (8, 8)
    moment = optimizer.state_dict(float32=True)["state"][0]["exp_avg"].full_tensor()
    exact = torch.randn(alone.weight.shape, generator=torch.Generator().manual_seed(0)) / 10
    assert (moment.cpu() - exact).norm() / exact.norm() < 0.05


def test_a_matrix_that_is_divided_by_columns_is_compact_but_no_muons(crew):
    crew.run(check_columns)


def check_checkpoint(state, folder):
    def moments(optimizer):
        return bits_of(optimizer.state_dict(float32=True)["state"])

    model = fully_shard(network(state["device"]).bfloat16(), mesh=state["line"])
    optimizer = muon(model, compact=True)
    train(model, optimizer, range(3))
    assert optimizer.state[model[0].weight]["momentum_buffer_codes"].dtype == torch.int8
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    other = fully_shard(network(state["device"]).bfloat16(), mesh=state["grid"])
    successor = muon(other, compact=True)
    loaded = dict(enumerate(get_state_dict(other, successor)))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(other, successor, model_state_dict=loaded[0], optim_state_dict=loaded[1])
    assert moments(successor) == moments(optimizer)


def test_a_compact_checkpoint_loads_whole_on_another_mesh(crew, tmp_path):
    crew.run(check_checkpoint, tmp_path)


def check_resume(state, daemon, folder):
    os.environ["GPUMEMD_DIR"] = str(daemon)

    def script(device):
        seed = torch.initial_seed()
        model = network(device).bfloat16()
        torch.manual_seed(seed)
        nn.init.normal_(model[0].weight)
        fully_shard(model, mesh=state["grid"])
        optimizer = muon(model, compact=True)

        def body(_):
            optimizer.zero_grad()
            x = torch.randn(4, 64, dtype=torch.bfloat16, device=device) + state["rank"]
            model(x).float().square().mean().backward()
            optimizer.step()

        return Script(model, optimizer, body)

    loops.check(script, state["device"], folder)


def test_compact_muon_under_fsdp2_has_the_same_bits_under_resume(crew, daemon, tmp_path):
    crew.run(check_resume, daemon, tmp_path)


def check_other_sharding(state, daemon, folder):
    os.environ["GPUMEMD_DIR"] = str(daemon)

    def start(name, mesh=None, **options):
        model = network(state["device"]).bfloat16()
        if mesh is not None:
            fully_shard(model, mesh=state[mesh])
        optimizer = AdamW(model.parameters(), compact=True)
        return model, optimizer, gpumemd.resume(name, model, optimizer, **options)

    model, optimizer, run = start("whole")
    with run:
        train(model, optimizer, range(2))
        run.commit()
        run.snapshot(folder / "job").wait()
    with pytest.raises(gpumemd.Error, match="shard the model as it was"):
        start("whole", "line")
    other, successor, run = start("sharded", "line", fallback=folder / "job")
    with run:
        train(other, successor, [2])
        run.commit()
    with pytest.raises(gpumemd.Error, match="shard the model as it was"):
        start("sharded")
    train(model, optimizer, [2])
    ours, theirs = (each.state_dict(float32=True)["state"] for each in (successor, optimizer))
    for number, expected in theirs.items():
        error = ours[number]["exp_avg"].full_tensor() - expected["exp_avg"]
        assert error.norm() < 0.1 * expected["exp_avg"].norm()


def test_a_compact_job_goes_to_fsdp2_by_its_snapshot_and_not_by_its_pools(crew, daemon, tmp_path):
    crew.run(check_other_sharding, daemon, tmp_path)
