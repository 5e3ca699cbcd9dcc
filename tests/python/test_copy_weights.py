"""copy_weights fills an evaluator that is not built quite as the trainer's model is."""

import itertools

import pytest
import torch
from loops import bits_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gpumemd

pytestmark = pytest.mark.usefixtures("daemon")

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def network(seed):
    """It has ties, a channels-last weight, and buffers of floats and of integers."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4)
    layers[4].weight = layers[3].weight
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gpumemd.resume("job", model, optimizer) as run:
        while run.step < steps:
            model(torch.randn(5, 3, 2, 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.commit()
    return model


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_evaluator_gets_what_load_state_dict_gives(dtype, device):
    expected = network(1).to(dtype)
    expected.load_state_dict(train(network(0), 3).state_dict())
    evaluator = network(2).to(device, dtype)
    assert gpumemd.copy_weights("job", evaluator) == 3
    assert bits_of(evaluator.state_dict()) == bits_of(expected.state_dict())


def rounded_once(values, dtype):
    """An older PyTorch goes from float64 to 16 bits through float32, and can be one step off."""
    best = values.to(dtype)
    for step in (-1, 1) if dtype.itemsize == 2 else ():
        other = (best.view(torch.int16) + step).view(dtype)
        is_nearer = (other.double() - values).abs() < (best.double() - values).abs()
        best = torch.where(is_nearer & best.isfinite(), other, best)
    return best


def test_every_float_is_rounded_as_pytorch_does(device):
    """The tensors take several blocks each, and have ties, subnormals and values that overflow."""
    torch.manual_seed(0)
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    halves = torch.cat([bits.view(dtype).double() for dtype in FLOATS[1:3]])
    middles = (halves[1:] + halves[:-1]) / 2
    near = middles * (1 - 2**-40), middles * (1 + 2**-40)
    values = torch.cat([halves, middles, *near, torch.randn(300_001, dtype=torch.float64)])
    model = nn.Module()
    for number, dtype in enumerate(FLOATS):
        model.register_buffer(f"b{number}", values.to(dtype, copy=True))
    gpumemd.resume("job", model).close()
    for (name, stored), dtype in itertools.product(model.named_buffers(), FLOATS):
        room = torch.ones(len(values) + 1, dtype=dtype, device=device)
        gpumemd.copy_weights("job", {name: room[:-1]})
        expected = torch.cat([rounded_once(stored, dtype), torch.ones(1, dtype=dtype)])
        torch.testing.assert_close(room.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def compiled(model):
    return torch.compile(model, backend="eager")


def with_wrapped_blocks(model):
    model[0], model[3] = compiled(model[0]), checkpoint_wrapper(model[3])
    return model


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("wrap", [compiled, with_wrapped_blocks])
def test_a_compiled_evaluator_computes_with_each_new_step(wrap, as_dict):
    evaluator, batch = wrap(network(1).double().eval()), torch.randn(2, 3, 2, 2).double()
    for steps in 1, 2:
        trained = train(network(0), steps).double().eval()
        assert not torch.equal(evaluator(batch), trained(batch))
        assert (
            gpumemd.copy_weights("job", evaluator.state_dict() if as_dict else evaluator) == steps
        )
        assert torch.equal(evaluator(batch), trained(batch))


def test_a_plain_evaluator_reads_a_job_with_wrapped_blocks():
    trained, evaluator = train(with_wrapped_blocks(network(0)), 2), network(1)
    gpumemd.copy_weights("job", evaluator)
    assert bits_of([*evaluator.state_dict().values()]) == bits_of([*trained.state_dict().values()])


@pytest.mark.parametrize(
    ("name", "into", "message"),
    [
        ("1.bias", torch.zeros(4, dtype=torch.int32), r"float32 \[4\].*not int32"),
        ("1.bias", torch.zeros(8, dtype=torch.float16), r"float32 \[4\].*not float16 \[8\]"),
        ("1.num_batches_tracked", torch.zeros((), dtype=torch.float64), "int64.*not float64"),
    ],
)
def test_only_floats_of_the_same_shape_are_converted(name, into, message):
    train(network(0), 1)
    with pytest.raises(gpumemd.Error, match=message):
        gpumemd.copy_weights("job", {name: into})
    assert not into.any()
