"""Several ranks beside PyTorch's own tools, and beside others that use the same group."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Crew, in_threads
from test_optimizer_stacks import load, network, save, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

import gpumemd
from gpumemd._collectives import batch_norms
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam, LossScaler
from gpumemd.parallel import SyncBatchNorm


@pytest.fixture(scope="module")
def crew():
    with Crew(3) as ranks:
        yield ranks


def in_a_group(state, size, store, device, case, *arguments):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=state["rank"], world_size=size)
    try:
        return case(gpumemd.create_communicator(), device, *arguments)
    finally:
        dist.destroy_process_group()


def two_steps_from_a_checkpoint(comm, device, folder, step, options):
    model = network(device, seed=step)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.01, bucket_cap_mb=2**-12)
    if step:
        load(model, optimizer, folder / str(step), options)
    for each in (step, step + 1):
        train(model, optimizer, [each], slice(comm.rank, None, comm.size))
        state = get_optimizer_state_dict(model, optimizer)["state"]
        assert state["0.weight"]["step"] == each + 1
    save(model, optimizer, folder / str(step + 2), options)
    return [p.tolist() for p in model.parameters()]


@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_loads_at_any_number_of_ranks(crew, device, tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    expected = network("cpu")
    reference = torch.optim.AdamW(expected.parameters(), lr=0.01, weight_decay=0)
    for step, size in ((0, 2), (2, 3), (4, 1)):
        case = two_steps_from_a_checkpoint, tmp_path, step, options
        group = size, tmp_path / f"store{step}", device
        train(expected, reference, [step, step + 1])
        for weights in crew.run(in_a_group, *group, *case, ranks=range(size)):
            assert_close([*map(torch.tensor, weights)], [*expected.parameters()], atol=2e-5, rtol=0)


def under_ddp(comm, device):
    expected = network(device)
    train(expected, torch.optim.AdamW(expected.parameters(), lr=0.01, weight_decay=0), [0, 1])
    model, rows = network(device), slice(comm.rank, None, comm.size)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.01)
    with pytest.raises(gpumemd.Error, match="DistributedDataParallel would count them again"):
        train(ddp, optimizer, [0], rows)
    with ddp.no_sync():
        train(ddp, optimizer, [0, 1], rows)
    assert_close([*model.parameters()], [*expected.parameters()], atol=2e-5, rtol=0)

    # DDP has finished with the gradients by the time that this optimizer takes them.
    model = network(device)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.01, overlap_grad_sync=False)
    train(nn.parallel.DistributedDataParallel(model), optimizer, [0, 1], rows)
    assert_close([*model.parameters()], [*expected.parameters()], atol=2e-5, rtol=0)


def test_ddp_is_refused_where_it_would_change_the_result(crew, device, tmp_path):
    crew.run(in_a_group, 2, tmp_path / "store", device, under_ddp, ranks=range(2))


def ones(device, *sizes):
    return nn.ParameterList([torch.ones(size, device=device) for size in sizes])


def pytorchs_clipping_is_refused(comm, device):
    model, other = ones(device, 4), ones(device, 4)
    _optimizer = DistributedFusedAdam(model.parameters(), process_group=comm)
    (model[0] + other[0]).sum().backward()
    with pytest.raises(gpumemd.Error, match="use its clip_grad_norm"):
        clip_grad_norm_(model.parameters(), 1)
    assert clip_grad_norm_(other.parameters(), 1) == 2
    assert other[0].grad.tolist() == pytest.approx([0.5] * 4)
    with pytest.raises(gpumemd.Error, match="use its clip_grad_norm"):
        nn.utils.clip_grad_value_([*model, *other], 0.25)
    nn.utils.clip_grad_value_(other.parameters(), clip_value=0.25)
    assert other[0].grad.tolist() == [0.25] * 4


def test_a_lone_rank_refuses_new_gradients_after_a_clip(device):
    model = ones(device, 4)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.1)

    def norm_after_backward(factor):
        (factor * model[0]).sum().backward()
        return optimizer.clip_grad_norm(1)

    assert norm_after_backward(-100) == 200
    model[0].grad = None
    with pytest.raises(gpumemd.Error, match=r"after clip_grad_norm.*zero_grad"):
        norm_after_backward(1)
    optimizer.zero_grad()
    assert norm_after_backward(1) == 2
    optimizer.step()
    assert model[0].tolist() == pytest.approx([0.9] * 4)


def test_zero_grad_is_heard_beside_another_librarys_wrapper():
    script = """if True:
        import torch
        from gpumemd import _module_zeroing
        calls, plain = [], torch.nn.Module.zero_grad
        def theirs(self, set_to_none=True):
            calls.append("theirs")
            plain(self, set_to_none)
        def listener(*_):
            calls.append("ours")
        torch.nn.Module.zero_grad = theirs
        _module_zeroing.add(listener)
        torch.nn.Linear(1, 1).zero_grad()
        _module_zeroing.remove(listener)
        assert calls == ["ours", "theirs"] and torch.nn.Module.zero_grad is theirs, calls
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def a_modules_zero_grad_discards_reduced_gradients(comm, device):
    halves = ones(device, 40), ones(device, 24)
    model = nn.ModuleList(halves)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.1, process_group=comm)

    def backward(factor):
        (factor * sum(p.sum() for p in model.parameters())).backward()

    for weight, zeroed in ((0.9, [model]), (0.8, halves)):
        backward(-100)
        for module in zeroed:
            module.zero_grad()
        backward(1)
        optimizer.step()
        assert torch.cat([*model.parameters()]).tolist() == pytest.approx([weight] * 64)
    backward(1)
    halves[0].zero_grad()
    with pytest.raises(gpumemd.Error, match="only some of the gradients"):
        optimizer.step()


def two_sharded_optimizers_may_be_reached_in_any_order(comm, device):
    model = ones(device, 64, 64)
    optimizers = [DistributedFusedAdam([p], lr=0.1, process_group=comm) for p in model]
    for _ in range(2):
        terms = [(model[0], 1), (model[1], -3)][:: 1 if comm.rank else -1]
        sum((p * factor).sum() for p, factor in terms).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert torch.cat([*model]).tolist() == pytest.approx([0.8] * 64 + [1.2] * 64)


def averaging_waits_for_batch_norms(comm, device):
    """Only the first rank's first bucket fills before the batch norm's collective."""
    comm.set_config("bucket_cap_mb", 2**-11)
    stem, extra = ones(device, 4, 256)
    norm = SyncBatchNorm(4, affine=False, process_group=comm, device=device)
    optimizer = torch.optim.SGD([stem, extra], lr=0.1)
    gpumemd.create_multi_node_optimizer(optimizer, comm)
    for _ in range(2):
        loss = norm(torch.eye(4, device=device) * stem).square().mean()
        (loss + extra.sum() if comm.rank == 0 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert extra.tolist() == pytest.approx([0.9] * 256)


def buckets_wait_for_batch_norms_on_the_default_group(comm, device):
    """The communicator and the layer reach that group through different handles."""
    kinds = [SyncBatchNorm] + [nn.SyncBatchNorm] * (device == "cuda")
    for kind, sharded in itertools.product(kinds, (False, True)):
        (stem, extra), norm = ones(device, 4, 256), kind(4, device=device)
        parameters = [stem, *norm.parameters(), extra]
        if sharded:
            options = {"process_group": comm, "bucket_cap_mb": 2**-11}
            optimizer = DistributedFusedAdam(parameters, lr=0.1, **options)
        else:
            comm.set_config("bucket_cap_mb", 2**-11)
            optimizer = gpumemd.create_multi_node_optimizer(FusedAdam(parameters, lr=0.1), comm)
        for _ in range(3):
            loss = norm(torch.eye(4, device=device) * stem).square().mean()
            (loss + extra.sum() if comm.rank == 0 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert extra.tolist() == pytest.approx([0.7] * 256)
        del optimizer


def test_batch_norms_on_the_default_group(crew, device, tmp_path):
    case = buckets_wait_for_batch_norms_on_the_default_group
    crew.run(in_a_group, 2, tmp_path / "store", device, case, ranks=range(2))


def test_pytorchs_batch_norms_and_their_subclasses_are_found_too():
    class Derived(nn.SyncBatchNorm):
        pass

    for kind, found in ((nn.SyncBatchNorm, True), (Derived, True), (nn.BatchNorm1d, False)):
        layer = kind(4)
        assert any(p is layer.weight for p in batch_norms.all_parameters()) == found


CASES = [
    pytorchs_clipping_is_refused,
    a_modules_zero_grad_discards_reduced_gradients,
    two_sharded_optimizers_may_be_reached_in_any_order,
    averaging_waits_for_batch_norms,
]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(crew, device, tmp_path, case):
    if device == "cpu":
        in_threads(2, lambda comm: case(comm, device), timeout=20)
    else:
        crew.run(in_a_group, 2, tmp_path / "store", device, case, ranks=range(2))


def discarding_in_a_job(_comm, device, directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUMEMD_DIR", str(directory))
        for _ in range(2):
            model = ones(device, 64)
            optimizer = DistributedFusedAdam(model.parameters(), lr=0.1)
            with gpumemd.resume("job", model, optimizer) as run:
                for factor in (-100, 1):
                    model.zero_grad()
                    (factor * model[0]).sum().backward()
                optimizer.step()
                run.commit()
                count = get_optimizer_state_dict(model, optimizer)["state"]["0"]["step"]
                seen = model[0].tolist(), int(count)
    return seen


def test_a_job_of_two_ranks_discards_gradients_and_shows_its_state(daemon, device, tmp_path):
    with Crew(2) as crew:
        results = crew.run(in_a_group, 2, tmp_path / "store", device, discarding_in_a_job, daemon)
    assert results == [(pytest.approx([0.8] * 64), 2)] * 2


def test_a_lone_rank_refuses_to_clip_gradients_that_are_still_scaled(device):
    model, scaler = ones(device, 4).half(), LossScaler(1024)
    optimizer = DistributedFusedAdam(model.parameters())
    scaler.scale(model[0].sum()).backward()
    scaler.unscale_(optimizer)
    for clip in (clip_grad_norm_, gpumemd.clip_grad.clip_grad_norm_):
        with pytest.raises(gpumemd.Error, match="use its clip_grad_norm"):
            clip(model.parameters(), 1)
    assert optimizer.clip_grad_norm(1) == 2


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_a_launched_rank_works_alone_only_if_told_to(device, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    model, x = ones(device, 4), torch.eye(4, device=device)
    with pytest.raises(gpumemd.Error, match=f"{variable} is 2, but DistributedFusedAdam"):
        DistributedFusedAdam(model.parameters())
    norm = SyncBatchNorm(4, device=device)
    with pytest.raises(gpumemd.Error, match="would not see the other ranks"):
        norm(x)
    assert_close(norm.eval()(x), x, atol=1e-4, rtol=0)
    with gpumemd.create_communicator(size=1) as alone:
        assert DistributedFusedAdam(model.parameters(), process_group=alone).distributed_size == 1
        norm = SyncBatchNorm(4, process_group=alone, device=device)
        assert_close(norm(x), nn.BatchNorm1d(4, device=device)(x))
