"""Gradient averaging. test_communicator_processes.py runs the shared cases on NCCL."""

import gc
import json
import subprocess
import weakref

import gradient_cases
import numpy
import pytest
import torch
from gradient_cases import Branches, parameters_with
from ranks import in_threads
from torch.utils.checkpoint import checkpoint

import gpumemd


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("case", gradient_cases.ALL, ids=lambda case: case.__name__)
def test_agrees_with_the_reference(case, size):
    in_threads(size, lambda comm: case(comm, "cpu"))


def test_mixed_dtype_model():
    def body(comm):
        half, single = ([1, 2, 3], [0.5]) if comm.rank == 0 else ([3, 4, 5], [1.5])
        model = torch.nn.ParameterList(
            parameters_with([torch.tensor(half).half(), torch.tensor(single)], "cpu")
        )
        comm.allreduce_grad(model)
        return [(parameter.grad.dtype, parameter.grad.tolist()) for parameter in model]

    assert in_threads(2, body) == [[(torch.float16, [2, 3, 4]), (torch.float32, [1])]] * 2


def test_gradients_in_a_bucket_are_aligned_and_stay_there(device):
    comm = gpumemd.create_communicator(gradient_as_bucket_view=True)
    shapes = [(16, 16), (3,), (16, 16)]
    parameters = parameters_with([torch.ones(shape).bfloat16() for shape in shapes], device)
    comm.allreduce_grad(parameters)
    places = [parameter.grad.data_ptr() for parameter in parameters]
    assert [place % 16 for place in places] == [0, 0, 0]
    assert len({parameter.grad.untyped_storage().data_ptr() for parameter in parameters}) == 1
    comm.allreduce_grad(parameters)
    assert [parameter.grad.data_ptr() for parameter in parameters] == places
    assert all((parameter.grad == 1).all() for parameter in parameters)


@pytest.mark.parametrize("wire", gradient_cases.FLOATS)
def test_casts_round_as_pytorch_does_at_any_length_and_alignment(wire, device):
    comm = gpumemd.create_communicator(allreduce_grad_dtype=wire)
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 40, (1000,), generator=generator).tolist()
    lengths += [4095, 4096, 4097, 8192, 100_003]
    for dtype in gradient_cases.FLOATS:
        values = torch.randn(sum(lengths), generator=generator).mul(1000).to(device, dtype)
        flat = values.clone()
        parameters = [torch.nn.Parameter(part) for part in values.split(lengths)]
        for parameter, gradient in zip(parameters, flat.split(lengths), strict=True):
            parameter.grad = gradient
        comm.allreduce_grad(parameters)
        assert torch.equal(flat, values.to(wire).to(dtype))


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    comm = gpumemd.create_communicator(allreduce_grad_dtype="bfloat16")
    parameter = torch.nn.Parameter(torch.empty(2**32 + 8, dtype=torch.float16, device="cuda"))
    parameter.grad = torch.full_like(parameter, 1.001)
    comm.allreduce_grad([parameter])
    assert parameter.grad.min() == parameter.grad.max() == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("batched", "launches"), [(True, 2), (False, 200)])
def test_one_launch_each_way(batched, launches):
    comm = gpumemd.create_communicator(allreduce_grad_dtype="fp16", batched_copy=batched)
    parameters = parameters_with([torch.ones(100_000)] * 100, "cuda")
    comm.allreduce_grad(parameters)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        comm.allreduce_grad(parameters)
        torch.cuda.synchronize()
    assert sum("PackRanges" in event.name for event in profile.events()) == launches


def test_buckets_are_averaged_while_backward_still_runs():
    def body(comm):
        comm.set_config("bucket_cap_mb", 0.0005)
        model = Branches(0)
        optimizer = gpumemd.create_multi_node_optimizer(torch.optim.SGD(model.parameters()), comm)
        seen = []
        last = model.layers[3].weight
        model.layers[0].weight.register_hook(lambda _: seen.append(last.grad.clone()))
        model.loss(comm.rank, 0).backward()
        assert torch.equal(seen[0], last.grad)
        with optimizer.no_sync():
            model.loss(comm.rank, 0).backward()
        return seen[0], last.grad

    (early, accumulated), (other_early, other_accumulated) = in_threads(2, body)
    assert torch.equal(early, other_early)
    assert not torch.equal(accumulated, other_accumulated)


@pytest.mark.parametrize("kind", [torch.optim.SGD, gpumemd.optimizers.FusedSGD])
def test_a_rank_that_runs_no_backward_still_steps_with_the_rest(kind):
    def body(comm):
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = gpumemd.create_multi_node_optimizer(kind([weight], lr=1), comm)
        for step in range(2):
            optimizer.zero_grad()
            if comm.rank == step:
                (4 * weight).sum().backward()
            optimizer.step()
        return weight.tolist()

    assert in_threads(2, body) == [[-4, -4]] * 2


def test_a_line_search_takes_the_same_path_on_every_rank():
    def body(comm):
        weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.LBFGS([weight], line_search_fn="strong_wolfe")
        gpumemd.create_multi_node_optimizer(optimizer, comm)

        def closure():
            optimizer.zero_grad()
            loss = (weight - 10 * comm.rank).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        return weight.item()

    first, second = in_threads(2, body)
    assert first == second == pytest.approx(5)


def test_a_backward_pass_that_fails_spoils_no_later_one():
    def fail(_gradient):
        raise MemoryError

    def body(comm):
        comm.set_config("bucket_cap_mb", 0.0005)
        model = Branches(0)
        optimizer = gpumemd.create_multi_node_optimizer(torch.optim.SGD(model.parameters()), comm)
        with model.layers[2].weight.register_hook(fail), pytest.raises(MemoryError):
            model.loss(comm.rank, 1).backward()
        optimizer.zero_grad()
        model.loss(comm.rank, 1).backward()
        return model.layers[3].weight.grad

    reference = Branches(0)
    ((reference.loss(0, 1) + reference.loss(1, 1)) / 2).backward()
    for gradient in in_threads(2, body):
        torch.testing.assert_close(gradient, reference.layers[3].weight.grad)


def test_a_gradient_that_changes_after_it_was_sent_is_an_error():
    comm = gpumemd.create_communicator(allreduce_grad_dtype="float32", bucket_cap_mb=1e-5)
    shared, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*shared.parameters(), *head.parameters()])
    gpumemd.create_multi_node_optimizer(optimizer, comm)
    x = torch.ones(2, requires_grad=True)
    for _ in range(2):
        x = checkpoint(shared, x, use_reentrant=True)
    with pytest.raises(gpumemd.Error, match="use_reentrant=False"):
        head(x).backward()


def test_dropping_the_optimizer_frees_its_hooks():
    comm = gpumemd.create_communicator(allreduce_grad_dtype="float16")
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = gpumemd.create_multi_node_optimizer(torch.optim.SGD([weight]), comm)
    with pytest.raises(ValueError, match="already"):
        gpumemd.create_multi_node_optimizer(optimizer, comm)
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    (weight * 1e-9).backward()
    assert gone() is None
    assert weight.grad > 0


def pools():
    listed = subprocess.run(["gpumemctl", "pools", "--json"], check=True, capture_output=True)
    return json.loads(listed.stdout).get("pools", [])


@pytest.mark.parametrize("given", [False, True], ids=["asked-for", "given"])
def test_buckets_can_lie_in_a_pool(given, daemon):
    def body(comm):
        pool = gpumemd.open_pool(f"mine{comm.rank}", "cpu") if given else True
        comm.set_config("bucket_pool", pool)
        comm.set_config("gradient_as_bucket_view")
        parameters = parameters_with([torch.full((1000,), 2.0 * comm.rank)], "cpu")
        comm.allreduce_grad(parameters)
        comm.barrier()
        assert len(pools()) == 2
        return parameters[0].grad

    gradients = in_threads(2, body)
    gc.collect()
    assert all((gradient == 1).all() for gradient in gradients)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    assert any(int(a, 16) <= gradients[0].data_ptr() < int(b, 16) for a, b in spans)


def test_settings():
    comm = gpumemd.create_communicator()
    assert comm.get_config("allreduce_grad_dtype") is None
    assert comm.get_config("batched_copy") is True
    for spelling in (torch.float16, numpy.float16, numpy.dtype("float16"), "float16", "fp16"):
        comm.set_config("allreduce_grad_dtype", spelling)
        assert comm.get_config()["allreduce_grad_dtype"] == torch.float16
    for name, value in [
        ("allreduce_grad_dtype", torch.int32),
        ("allreduce_grad_dtype", numpy.complex64),
        ("allreduce_grad_dtype", "nn"),
        ("batched_copy", "no"),
        ("bucket_cap_mb", 0),
        ("bucket_pool", "mine"),
        ("batch_copy", True),
    ]:
        with pytest.raises(ValueError, match=name):
            comm.set_config(name, value)
    with pytest.raises(ValueError, match="no setting 'dtype'"):
        comm.get_config("dtype")
    assert comm.get_config("allreduce_grad_dtype") == torch.float16


def test_a_sparse_gradient_is_refused():
    model = torch.nn.Embedding(4, 2, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="gradient of weight is sparse"):
        gpumemd.create_communicator(allreduce_grad_dtype="fp32").allreduce_grad(model)
