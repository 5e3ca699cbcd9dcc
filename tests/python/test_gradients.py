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


def data_parallel(comm, *tensors, **options):
    return gpumemd.create_multi_node_optimizer(torch.optim.SGD(tensors, lr=1), comm, **options)


def zeros(*shape):
    return torch.nn.Parameter(torch.zeros(*shape or (1,)))


def test_buckets_are_sent_while_backward_still_runs():
    def body(comm):
        comm.set_config("bucket_cap_mb", 0.0005)
        model = Branches(0)
        optimizer = data_parallel(comm, *model.parameters())
        seen = []
        model.layers[0].weight.register_hook(
            lambda _: seen.append(
                [part.progress() for a in comm._rounds._taking_part for part in a.parts]
            )
        )
        for _ in range(2):  # The first pass shows whether backward makes collectives.
            model.loss(0, 0).backward()
        with optimizer.no_sync():
            model.loss(comm.rank, 0).backward()
        assert seen == [[], [(3, 4)], []]
        return model.layers[3].weight.grad

    assert not torch.equal(*in_threads(2, body))


def test_a_gradient_that_is_a_view_of_backwards_own_memory_is_left_alone_until_it_ends():
    def body(comm):
        comm.set_config("bucket_cap_mb", 1e-5)
        weight, position = zeros(1, 8), zeros(8)
        _optimizer = data_parallel(comm, weight, position)
        x, k = (torch.full((1, 8), each) for each in ((1.0, 1.0), (3.0, 5.0))[comm.rank])
        ((weight * x + position.unsqueeze(0)) * k).sum().backward()
        return weight.grad[0, 0].item(), position.grad[0].item()

    assert in_threads(2, body) == [(8, 3)] * 2


def test_a_rank_without_backward_must_catch_up_before_its_step():
    def body(comm):
        weight = zeros()
        optimizer = data_parallel(comm, weight)
        if comm.rank == 0:
            weight.sum().backward()
        else:
            with pytest.raises(gpumemd.Error, match=r"call optimizer\.synchronize"):
                optimizer.step()
        optimizer.zero_grad()
        weight.grad = torch.tensor([4.0 * comm.rank - 1])  # As after torch.autograd.grad.
        optimizer.step()
        return weight.item()

    assert in_threads(2, body) == [-1, -1]


@pytest.mark.parametrize("in_a_closure", [False, True])
def test_a_step_after_no_sync_is_refused_until_the_gradients_are_averaged(in_a_closure):
    """Each rank's own gradient would be clipped to 1 or -1, whose mean is 0."""

    def body(comm):
        weight = zeros()
        optimizer = data_parallel(comm, weight)

        def backward(synchronize=False):
            optimizer.zero_grad()
            with optimizer.no_sync():
                (weight * (10, -2)[comm.rank]).sum().backward()
            if synchronize:
                optimizer.synchronize()
            weight.grad.data.clamp_(-1, 1)

        arguments = [backward] if in_a_closure else []
        backward()
        with pytest.raises(gpumemd.Error, match=r"inside no_sync.*optimizer\.synchronize"):
            optimizer.step(*arguments)
        backward(synchronize=True)
        optimizer.step()
        return weight.item()

    assert in_threads(2, body) == [-1, -1]


@pytest.mark.parametrize("through_optimizer", [True, False])
def test_a_skipped_step_does_not_put_a_rank_out_of_step(through_optimizer):
    def body(comm):
        weight = zeros()
        optimizer = data_parallel(comm, weight)
        weight.sum().backward()
        if through_optimizer:
            optimizer.zero_grad(set_to_none=False)
        else:
            weight.grad = None
        if comm.rank == 0:
            (4 * weight).sum().backward()
        optimizer.synchronize()
        optimizer.step()
        return weight.item()

    assert in_threads(2, body) == [-2, -2]


def test_two_optimizers_share_a_communicator_although_a_rank_uses_one_alone():
    def body(comm):
        small, large = zeros(1), zeros(2)
        optimizers = data_parallel(comm, small), data_parallel(comm, large)
        for step in range(2):
            used = (small, large) if comm.rank == 0 else ((small, large)[step],)
            sum(2 * weight.sum() for weight in used).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return small.tolist(), large.tolist()

    assert in_threads(2, body) == [([-3], [-3, -3])] * 2


def test_a_parameter_that_is_unfrozen_is_averaged_by_the_next_backward():
    def body(comm):
        weight = zeros().requires_grad_(False)
        _optimizer = data_parallel(comm, weight)
        assert not weight.requires_grad
        (weight.requires_grad_() * (1, -3)[comm.rank]).sum().backward()
        return weight.grad.item()

    assert in_threads(2, body) == [-1, -1]


def test_reentrant_checkpoints_share_one_round_however_many_a_rank_has():
    def body(comm):
        weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(4)]
        _optimizer = data_parallel(comm, *weights)
        x = torch.ones(1, requires_grad=True)
        for weight in weights[: 2 + 2 * comm.rank]:
            x = checkpoint(weight.mul, x, use_reentrant=True)
        x.sum().backward()
        comm.barrier()
        return [weight.grad.item() for weight in weights]

    assert in_threads(2, body) == [[1, 1, 0.5, 0.5]] * 2


def test_a_rank_may_lack_the_gradient_of_a_master_weight():
    def body(comm):
        masters = [torch.zeros(1), torch.zeros(1)]
        for step in range(2):
            masters[0].grad = torch.ones(1)
            masters[1].grad = None if comm.rank == step else torch.ones(1)
            comm.allreduce_grad(masters)
            assert [master.grad.item() for master in masters] == [1, 0.5]

    in_threads(2, body)


@pytest.mark.parametrize("kind", [torch.optim.SGD, gpumemd.optimizers.FusedSGD])
def test_a_rank_that_runs_no_backward_still_steps_with_the_rest(kind):
    def body(comm):
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = gpumemd.create_multi_node_optimizer(kind([weight], lr=1), comm)
        for step in range(2):
            optimizer.zero_grad()
            if comm.rank == step:
                (100 * weight[0]).backward()
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(weight, 2)
            optimizer.step()
        return weight.tolist()

    first, second = in_threads(2, body)
    assert first == second == pytest.approx([-4, 0])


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
