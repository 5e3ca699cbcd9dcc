"""A script's own collectives during backward, while ranks use different parameters."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import Crew, in_threads
from test_zero_stacks import in_a_group
from torch import nn
from torch.testing import assert_close
from zero_cases import generator

import gpumemd
from gpumemd._collectives import interleaving
from gpumemd.optimizers import DistributedFusedAdam

WIDTH, STEPS = 128, 4
OPTIONS = {"lr": 0.1, "eps": 1.0, "weight_decay": 0}


class SumOverRanks(torch.autograd.Function):
    """As the layers of tensor parallelism, or a contrastive loss's gather, are written."""

    @staticmethod
    def forward(context, x, all_reduce):
        context.all_reduce = all_reduce
        return all_reduce(x.clone())

    @staticmethod
    def backward(context, gradient):
        return context.all_reduce(gradient.clone()), None


def through_torch(x):
    dist.all_reduce(x)
    return x


def through_functional(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


def weights(device):
    """A stem; one that rank 0 uses after the sum and the rest before; and rank 0's own head."""
    return [nn.Parameter(torch.randn(WIDTH, generator=generator(i)).to(device)) for i in range(3)]


def before_sum(ps, rank, step):
    x = torch.randn(WIDTH, generator=generator(rank, step)).to(ps[0].device) * ps[0]
    return x if rank == 0 else x * ps[1]


def after_sum(ps, rank, x):
    return (x * ps[1] * ps[2] if rank == 0 else x).tanh().sum()


def expected(device, size, first):
    ps = weights(device)
    optimizer = torch.optim.AdamW(ps, **OPTIONS)
    for step in range(STEPS):
        xs = [before_sum(ps, rank, step) for rank in range(size)]
        xs = [sum(xs)] * size if step >= first else xs
        (sum(after_sum(ps, rank, x) for rank, x in enumerate(xs)) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return ps


def data_parallel(comm, ps, kind):
    """Each weight fills a bucket."""
    if kind == "sharded":
        return DistributedFusedAdam(ps, process_group=comm, bucket_cap_mb=2**-11, **OPTIONS)
    comm.set_config("bucket_cap_mb", 2**-11)
    comm.set_config("gradient_as_bucket_view", kind == "views")
    return gpumemd.create_multi_node_optimizer(torch.optim.AdamW(ps, **OPTIONS), comm)


def trains_as_one_process(comm, device, kind, first, all_reduce):
    """The loss has the sum from step `first` on."""
    ps = weights(device)
    optimizer = data_parallel(comm, ps, kind)
    for step in range(STEPS):
        x = before_sum(ps, comm.rank, step)
        if step >= first:
            x = SumOverRanks.apply(x, all_reduce or comm.all_reduce)
        after_sum(ps, comm.rank, x).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ps, expected(device, comm.size, first))


CASES = list(itertools.product(["averaged", "views", "sharded"], [0, 2]))


@pytest.mark.parametrize(("kind", "first"), CASES)
def test_calls_of_the_same_communicator(kind, first):
    in_threads(3, lambda comm: trains_as_one_process(comm, "cpu", kind, first, None), timeout=10)


@pytest.fixture(scope="module")
def crew():
    with Crew(2) as ranks:
        yield ranks


@pytest.mark.parametrize("all_reduce", [through_torch, through_functional, None])
@pytest.mark.parametrize(("kind", "first"), CASES)
def test_calls_on_the_same_torch_group(crew, device, tmp_path, kind, first, all_reduce):
    case = trains_as_one_process, kind, first, all_reduce
    crew.run(in_a_group, 2, tmp_path / "store", device, *case)


def compiled(comm, device):
    def all_reduce(x):
        dist.barrier()  # It breaks the graph.
        return through_torch(x)

    trains_as_one_process(comm, device, "averaged", 2, torch.compile(all_reduce, backend="eager"))


def test_calls_from_compiled_code(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, compiled)


def beside_another_group(comm, device, kind):
    other = dist.new_group()

    def all_reduce(x):
        dist.all_reduce(x, group=other)
        return x

    trains_as_one_process(comm, device, kind, 2, all_reduce)


@pytest.mark.parametrize("kind", ["averaged", "sharded"])
def test_calls_on_another_group_of_the_same_ranks(crew, device, tmp_path, kind):
    crew.run(in_a_group, 2, tmp_path / "store", device, beside_another_group, kind)


def beside_another_model(comm, device):
    ps = weights(device)
    optimizer = data_parallel(comm, ps, "sharded")
    sum(ps).sum().backward()
    optimizer.step()
    critic = nn.parallel.DistributedDataParallel(nn.Linear(WIDTH, 1, device=device))
    critic(ps[0].detach()).backward()
    assert all(p.grad is None for p in ps)
    optimizer.add_param_group({"params": weights(device)})  # It refuses to drop gradients.


def test_another_models_backward_leaves_no_gradients(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, beside_another_model)


def test_a_rank_whose_pass_reaches_no_parameter_still_steps():
    def body(comm):
        ps = weights("cpu")
        optimizer = data_parallel(comm, ps, "sharded")
        optimizer.init_params()
        x = torch.ones(WIDTH, requires_grad=True) if comm.rank else ps[0]
        SumOverRanks.apply(x, comm.all_reduce).sum().backward()
        optimizer.step()
        assert_close(ps[0], weights("cpu")[0] - 0.05)  # The mean gradient is 1, as eps is.

    in_threads(2, body, timeout=10)


@pytest.mark.parametrize("kind", ["averaged", "sharded"])
def test_the_gpu_is_waited_for_only_if_buckets_may_be_under_way(monkeypatch, kind):
    waits = []
    monkeypatch.setattr(interleaving, "_wait_for_gpu", lambda: waits.append(None))
    for first, count in ((0, 0), (2, 4)):
        in_threads(2, lambda comm, n=first: trains_as_one_process(comm, "cpu", kind, n, None))
        assert len(waits) == count


def still_overlaps(comm, device):
    """Neither a collective outside backward stops it, nor one that no peer takes part in."""
    alone = [dist.new_group([rank]) for rank in range(comm.size)][comm.rank]
    ps, sent = weights(device), []
    _optimizer = data_parallel(comm, ps, "averaged")

    def look(gradient):
        dist.all_reduce(gradient.clone(), group=alone)
        sent.append([part.progress()[0] for a in comm._rounds._taking_part for part in a.parts])

    for _ in range(3):
        x = ps[0] * through_torch(torch.ones(WIDTH, device=device))
        x.register_hook(look)
        (x * ps[1] * ps[2]).sum().backward()
    assert sent == [[], [2], [2]]


def test_other_collectives_leave_the_overlap_alone(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, still_overlaps)


def every_call_of_pytorchs_works(comm, device):
    _optimizer = data_parallel(comm, weights(device), "averaged")
    own, peer = torch.full((2,), comm.rank + 1.0, device=device), 1 - comm.rank
    parts, flat = [torch.empty_like(own) for _ in range(2)], own.new_empty(4)
    dist.all_gather(parts, own)
    dist.all_gather_into_tensor(flat, own, async_op=True).wait()
    assert torch.cat(parts).tolist() == flat.tolist() == [1, 1, 2, 2]
    dist.all_to_all_single(parts[0], own)
    assert parts[0].tolist() == [1, 2]
    transfers = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, parts[1], peer)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert parts[1].tolist() == [peer + 1] * 2
    dist.all_reduce(own, dist.ReduceOp.MAX, async_op=True).get_future().wait()
    assert own.tolist() == [2, 2]
    dist.barrier()
    layer = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, device=device))
    layer(own[:1] * comm.rank).backward()
    assert layer.module.weight.grad.item() == 1


def test_pytorchs_own_calls_are_unchanged(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, every_call_of_pytorchs_works)
