"""Each way of writing to a shared weight raises, and each way of reading one is unchanged."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import Process
from safetensors.torch import save_file
from torch.nn import functional

import gpumemd
from gpumemd import _write_guard

pytestmark = pytest.mark.usefixtures("daemon")

VALUES = torch.linspace(-2, 2, 16).view(4, 4)
REFUSAL = r"would write to 'w'.*gpumemd\.unshare\(model\)"


@pytest.fixture
def file(tmp_path):
    save_file({"w": VALUES}, path := tmp_path / "model.safetensors")
    return path


def load_weight(file, device="cpu"):
    return torch.nn.Parameter(gpumemd.load("m", file, device).tensor("w"), requires_grad=False)


def set_as_data(weight):
    other = torch.nn.Parameter(weight.clone(), requires_grad=False)
    other.data = weight.data
    other.zero_()


WRITES = {
    "out": lambda w: torch.add(w, 1, out=w),
    "out of a product": lambda w: torch.addmm(w.clone(), w.clone(), w.clone(), out=w.data),
    "second out": lambda w: torch.aminmax(w.clone(), dim=0, out=(w.new_empty(4), w[0])),
    "list of outs": lambda w: torch.unbind_copy(w + 1, out=list(w)),
    "function": lambda w: torch.clamp_(w, 0, 1),
    "functional": lambda w: functional.relu(w, inplace=True),
    "operator": lambda w: torch.ops.aten.mul_.Scalar(w, 2),
    "view by a function": lambda w: torch.diagonal(torch.flatten(w).view(4, 4)).zero_(),
    "view of another dtype": lambda w: w.view(torch.int32).bitwise_not_(),
    "mask": lambda w: w.__setitem__(w > 0, 0),
    "max_norm": lambda w: functional.embedding(w.new_zeros(1, dtype=torch.long), w, max_norm=0.1),
    "data of another": set_as_data,
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_raises_until_the_weight_is_unshared(file, device, mode):
    for name, write in WRITES.items():
        with mode():
            weight = load_weight(file, device)
            with pytest.raises(gpumemd.Error, match=REFUSAL):
                write(weight)
            write(gpumemd.unshare(weight))
        assert not torch.equal(weight.cpu(), VALUES), name


def test_numpy_gets_an_array_that_cannot_be_written(file):
    weight = load_weight(file)
    for array in weight.numpy(), np.asarray(weight), torch.t(weight.data).cpu().numpy(force=True):
        assert array.ctypes.data == weight.data_ptr()
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(gpumemd.Error, match=REFUSAL):
        weight.apply_(abs)
    assert weight.clone().numpy().flags.writeable
    assert gpumemd.unshare(weight).numpy().flags.writeable


READS = (
    lambda w: torch.add(w, 2, out=torch.empty_like(w)),
    lambda w: torch.ones_like(w).addmm_(w, w, alpha=0.3),
    lambda w: torch.ldexp(w, w),  # It calls pow with `out`, and a number in place of a tensor.
    lambda w: w[None].squeeze_(0).t_(),
    lambda w: w.new_tensor([1, 2]) + w.data.new(2).fill_(3),
    lambda w: torch.func.grad(lambda x: (x @ w).sin().sum())(w),
    lambda w: w.to(torch.bfloat16),
)


def test_a_read_gives_what_it_does_on_private_memory(file, device):
    weight = load_weight(file, device)
    assert (type(weight), weight._version) == (torch.nn.Parameter, 0)
    for read in READS:
        torch.testing.assert_close(read(weight), read(VALUES.to(device)), rtol=0, atol=0)


def test_attention_keeps_its_fast_path(tmp_path, device):
    torch.manual_seed(0)
    own = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    save_file(own.state_dict(), tmp_path / "model.safetensors")
    shared, inputs = copy.deepcopy(own), torch.randn(2, 5, 16, device=device)
    shared.load_state_dict(gpumemd.load("m", tmp_path, device).tensors(), assign=True)
    shared._sa_block = None  # Only the slow path calls it.
    with torch.no_grad():
        assert torch.equal(shared(inputs), own(inputs))


def test_only_an_operator_that_writes_and_has_a_shared_argument_runs_python(file, monkeypatch):
    weight, own, seen = load_weight(file), VALUES.clone(), []
    find = _write_guard._find
    monkeypatch.setattr(_write_guard, "_find", lambda *name: seen.append(name) or find(*name))
    own.add_(functional.linear(own, weight) * weight.T[0])
    assert not seen
    own.add_(weight)
    assert seen == [("aten::add_", "Tensor")]


def use_collectives(pipe, file, device, backend, rank, size):
    dist.init_process_group(backend, f"file://{file}.store", rank=rank, world_size=size)
    weight = load_weight(file, device)
    own = weight + 1
    writes = [
        lambda: dist.all_reduce(weight),
        lambda: dist.all_reduce(weight.data[0], async_op=True),
        lambda: dist.reduce(weight, 0),
        lambda: dist.all_gather_into_tensor(weight, own[: 4 // size]),
        lambda: dist.reduce_scatter_tensor(weight[: 4 // size], own),
        lambda: dist.all_to_all_single(weight, own),
        lambda: dist.scatter(weight, None if rank else [own] * size, 0),
        lambda: dist.all_gather([weight] * size, own),
    ]
    for write in writes + [lambda: dist.recv(weight, 1 - rank)] * (size == 2):
        with pytest.raises(RuntimeError, match=REFUSAL):
            write()

    dist.broadcast(weight, 0)
    dist.broadcast(weight, 0, async_op=True).wait()
    gathered = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(gathered, weight)
    assert all(torch.equal(each.cpu(), VALUES) for each in gathered)
    if rank:
        with pytest.raises(gpumemd.Error, match="load one model on all ranks"):
            dist.broadcast(weight, 0)
    else:
        dist.broadcast(own, 0)
    dist.barrier()
    dist.destroy_process_group()
    pipe.send("passed")


@pytest.mark.parametrize(
    ("place", "backend", "size"),
    [("cpu", "gloo", 2), pytest.param("cuda", "nccl", 1, marks=pytest.mark.gpu)],
)
def test_a_collective_raises_unless_it_leaves_the_weight_as_it_is(file, place, backend, size):
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Process(use_collectives, file, place, backend, rank, size))
            for rank in range(size)
        ]
        assert [each.receive() for each in ranks] == ["passed"] * size
