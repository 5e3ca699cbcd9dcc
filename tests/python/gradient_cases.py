"""What every rank checks of gradient averaging, on any back end, against float64."""

import pytest
import torch
from collective_cases import FLOATS, draw

import gpumemd

SHAPES = ((3,), (16, 16), (), (0,), (9001,), (2, 3, 4, 5))


def parameters_with(gradients, device):
    parameters = []
    for gradient in gradients:
        parameters.append(torch.nn.Parameter(torch.zeros_like(gradient, device=device)))
        parameters[-1].grad = gradient.to(device, copy=True)
    return parameters


def assert_mean(result, rows, wire=None):
    wide = torch.stack(rows).double()
    formats = [torch.finfo(dtype) for dtype in (result.dtype, wire or result.dtype)]
    eps = max(each.eps for each in formats)
    floor = max(each.smallest_normal for each in formats)
    bound = (len(rows) + 1) / 2 * eps * (wide.abs().mean(0) + 4 * floor)
    assert result.dtype == rows[0].dtype
    assert ((result.cpu().double() - wide.mean(0)).abs() <= bound).all(), (result.dtype, wire)


def assert_same_on_all_ranks(comm, tensors):
    flat = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
    assert all(torch.equal(row, flat) for row in comm.all_gather(flat))


def mixed_dtypes(comm, device):
    """Every gradient dtype on every wire, in several buckets."""
    layouts = [(shape, dtype) for shape in SHAPES for dtype in FLOATS]
    rows = [[draw(r, *each, seed) for r in range(comm.size)] for seed, each in enumerate(layouts)]
    comm.set_config("bucket_cap_mb", 0.01)
    for number, wire in enumerate((None, *FLOATS, None)):
        comm.set_config("allreduce_grad_dtype", wire)
        comm.set_config("batched_copy", number % 2 == 0)
        comm.set_config("gradient_as_bucket_view", number >= 3)
        parameters = parameters_with([row[comm.rank] for row in rows], device)
        comm.allreduce_grad(parameters)
        for parameter, row in zip(parameters, rows, strict=True):
            assert_mean(parameter.grad, row, wire)
        assert_same_on_all_ranks(comm, [parameter.grad for parameter in parameters])


def extremes(comm, device):
    """The sum of the largest values overflows, and a share of the least underflows."""
    for dtype, wires in {
        torch.float16: (None, torch.float16, torch.float32, torch.float64),
        torch.bfloat16: (torch.float32, torch.float64),
        torch.float32: (torch.float64,),
    }.items():
        info = torch.finfo(dtype)
        values = [info.max, -info.max, info.smallest_normal * info.eps, torch.inf]
        for wire in wires:
            comm.set_config("allreduce_grad_dtype", wire)
            (parameter,) = parameters_with([torch.tensor(values, dtype=dtype)], device)
            comm.allreduce_grad([parameter])
            assert parameter.grad.tolist() == values, (dtype, wire)
    comm.set_config("allreduce_grad_dtype", None)
    for dtype in FLOATS[1:]:
        info = torch.finfo(dtype)
        values = [info.max / (2 - info.eps), info.smallest_normal]
        (parameter,) = parameters_with([torch.tensor(values, dtype=dtype)], device)
        comm.allreduce_grad([parameter])
        assert parameter.grad.tolist() == values, dtype


def layouts(comm, device):
    """Gradients that are strided, misaligned, laid out unlike their parameter, or complex."""
    rows = [draw(rank, (2, 3, 4, 5), torch.float32) for rank in range(comm.size)]
    own = rows[comm.rank].to(device)
    parameters = parameters_with([own, own, own.to(memory_format=torch.channels_last)], device)
    if comm.rank == 0:
        parameters[0].grad = own.to(memory_format=torch.channels_last)
    flat = torch.full((122,), 7.0, device=device)
    parameters[1].grad = flat[1:121].view(own.shape).copy_(own)
    parameters += parameters_with([torch.complex(own, 2 * own)], device)
    comm.allreduce_grad(parameters)
    for gradient in [p.grad.real for p in parameters] + [parameters[3].grad.imag / 2]:
        assert_mean(gradient, rows)
    assert flat[0] == flat[121] == 7


def missing(comm, device):
    for as_view in (False, True):
        comm.set_config("gradient_as_bucket_view", as_view)
        everywhere, on_last, nowhere = parameters = parameters_with([torch.ones(5)] * 3, device)
        comm.allreduce_grad(parameters)
        nowhere.grad = None
        on_last.grad = torch.full_like(on_last, 12) if comm.rank == comm.size - 1 else None
        comm.allreduce_grad(parameters)
        assert everywhere.grad.tolist() == [1] * 5
        assert on_last.grad.tolist() == [12 / comm.size] * 5
        assert nowhere.grad is None
        comm.allreduce_grad(parameters, zero_fill=True)
        assert nowhere.grad.tolist() == [0] * 5


class Branches(torch.nn.Module):
    """Its weights depend on the seed alone, and not on a generator that threads share."""

    def __init__(self, seed):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))
        self.register_buffer("count", torch.tensor(seed))
        self.double()
        with torch.no_grad():
            for number, parameter in enumerate(self.parameters()):
                parameter.copy_(draw(seed, parameter.shape, torch.float64, number) / 3)

    def loss(self, rank, step):
        """Only rank 0 uses layer 1, and only on even steps."""
        x = draw(rank, (4, 8), torch.float64, 100 + step).to(self.count.device)
        for number, layer in enumerate(self.layers):
            if number != 1 or (rank == 0 and step % 2 == 0):
                x = layer(x).tanh()
        return x.square().mean()


def training(comm, device):
    """Against one process that takes every rank's batches, while the parameters change."""
    comm.set_config("bucket_cap_mb", 0.0005)
    for as_view, overlap in ((False, True), (True, True), (False, False)):
        comm.set_config("gradient_as_bucket_view", as_view)
        model, reference = Branches(comm.rank).to(device), Branches(0)
        with torch.no_grad():  # No rank may train on a layer that it has yet to be given.
            model.layers[0].load_state_dict(reference.layers[0].state_dict())
        ours, theirs = (
            torch.optim.SGD(each.layers[1:].parameters(), lr=0.1, momentum=0.9)
            for each in (model, reference)
        )
        ours = gpumemd.create_multi_node_optimizer(ours, comm, overlap=overlap)
        for step in range(6):
            for each, optimizer in ((model, ours), (reference, theirs)):
                each.zero_grad(set_to_none=step != 1)
                each.layers[3].requires_grad_(step != 3)
                if step == 2:
                    optimizer.add_param_group({"params": each.layers[0].parameters()})
            with ours.no_sync():
                model.loss(comm.rank, 3 * step).backward()
            model.loss(comm.rank, 3 * step + 10 + (step == 4)).backward()
            for rank in range(comm.size):
                (reference.loss(rank, 3 * step) / comm.size).backward()
                (reference.loss(rank, 3 * step + 10 + (step == 4)) / comm.size).backward()
            # Before the step, where clipping and a loss scaler look.
            for mine, its in zip(trained(ours), trained(theirs), strict=True):
                torch.testing.assert_close(mine.grad, its.grad, check_device=False)
            ours.step()
            theirs.step()
        torch.testing.assert_close(trained(ours), trained(theirs), check_device=False)
        assert_same_on_all_ranks(comm, trained(ours))


def trained(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def broadcasts(comm, device):
    model = Branches(comm.rank).to(device)
    model.layers[0].half()
    expected = Branches(comm.size - 1)
    expected.layers[0].half()
    comm.broadcast_parameters(model, root=comm.size - 1)
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


def disagreements(comm, device):
    if comm.size == 1:
        return
    parameters = parameters_with([torch.ones(2, 3 + (comm.rank == comm.size - 1))], device)
    for call in (comm.allreduce_grad, comm.broadcast_parameters):
        with pytest.raises(
            gpumemd.Error, match=rf"\[2, 3\].* where rank {comm.size - 1} .*\[2, 4\]"
        ):
            call(parameters)


ALL = (mixed_dtypes, extremes, layouts, missing, training, broadcasts, disagreements)


def run(case, comm, device):
    settings = comm.get_config()
    case(comm, device)
    for name, value in settings.items():
        comm.set_config(name, value)
