"""SyncBatchNorm on several ranks, against float64 batch norm on the whole batch."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import Crew, in_threads
from test_batch_norm import TOLERANCE, channels_last, compare, random_layer

import gpumemd
from gpumemd.parallel import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

SPLITS = {2: [(1, 6), (0, 5), (4, 0)], 3: [(3, 3, 3), (0, 1, 7), (1, 0, 1)], 4: [(2, 0, 5, 1)]}


def uneven_batch(comm, device):
    layer = SyncBatchNorm(1, eps=0, process_group=comm, device=device)
    x = [[1.0], [3.0, 5.0, 7.0], [], []][comm.rank]
    y = layer(torch.tensor(x, device=device).view(-1, 1))
    expected = [[-1.34164], [-0.44721, 0.44721, 1.34164], [], []][comm.rank]
    assert y.flatten().tolist() == pytest.approx(expected, abs=1e-5)
    assert layer.running_mean.item() == pytest.approx(0.4)
    assert layer.running_var.item() == pytest.approx(1.566667)


def any_split(comm, device):
    generator = torch.Generator().manual_seed(0)
    # Ranks need not share a layout.
    layout = channels_last if comm.rank % 2 else torch.Tensor.contiguous
    for split, dtype in itertools.product(SPLITS[comm.size], TOLERANCE):
        start = sum(split[: comm.rank])
        rows = slice(start, start + split[comm.rank])
        shape = (sum(split), 8, 9, 8)
        x, dy, z = (layout(torch.randn(shape, generator=generator).to(dtype)) for _ in range(3))
        x += torch.arange(len(x)).view(-1, 1, 1, 1)
        layer = random_layer(8, generator, process_group=comm, fuse_relu=len(x) % 2 == 1)
        compare(layer, device, x, dy, z, rows, total=comm.all_reduce)
        every = comm.all_gather(torch.cat([layer.running_mean, layer.running_var]))
        assert (every == every[0]).all()


def evaluation_is_local(comm, device):
    if comm.rank == 0:
        layer = random_layer(2, process_group=comm, track_running_stats=False, fuse_relu=True)
        compare(layer.eval(), device, *torch.randn(2, 5, 2, 3))


def run_cases(comm, device):
    for case in (uneven_batch, any_split, evaluation_is_local):
        case(comm, device)


@pytest.mark.parametrize("size", SPLITS)
def test_on_the_host(size):
    in_threads(size, lambda comm: run_cases(comm, "cpu"))


def with_nccl(state, size, directory):
    options = {"rank": state["rank"], "size": size, "timeout": 60}
    with gpumemd.create_communicator(rendezvous=directory, **options) as comm:
        run_cases(comm, "cuda")
        return comm.backend("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("size", SPLITS)
def test_with_nccl(size, tmp_path):
    with Crew(size) as crew:
        assert all(name.startswith("NCCL") for name in crew.run(with_nccl, size, tmp_path))


def with_torch_groups(state, directory, device):
    rank, backend = state["rank"], "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=4)
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(device)
    x, target = torch.randn(8, 3, device=device), torch.randn(8, 4, device=device)
    model = torch.nn.parallel.DistributedDataParallel(convert_syncbn_model(copy.deepcopy(plain)))
    torch.nn.functional.mse_loss(model(x.chunk(4)[rank]), target.chunk(4)[rank]).backward()
    torch.nn.functional.mse_loss(plain(x), target).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    torch.testing.assert_close(model.module.state_dict(), plain.state_dict())

    assert create_syncbn_process_group(0) is None
    with pytest.raises(ValueError, match="divide the 4 ranks"):
        create_syncbn_process_group(3)
    pair = SyncBatchNorm(1, momentum=1, process_group=create_syncbn_process_group(2), device=device)
    pair(torch.full((1, 1), float(rank), device=device))
    return pair.running_mean.item()


def test_with_torch_groups_and_ddp(device, tmp_path):
    with Crew(4) as crew:
        assert crew.run(with_torch_groups, tmp_path, device) == [0.5, 0.5, 2.5, 2.5]


def test_converting_again_gives_the_layers_the_new_group():
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))

    def body(comm):
        model = convert_syncbn_model(convert_syncbn_model(torch.nn.BatchNorm1d(4)), comm)
        return model(x.chunk(2)[comm.rank])

    torch.testing.assert_close(torch.cat(in_threads(2, body)), torch.nn.BatchNorm1d(4)(x))
