"""SyncBatchNorm against float64 batch norm on the whole batch."""

import copy
import random

import pytest
import torch
from torch import nn

import gpumemd
from gpumemd.parallel import SyncBatchNorm, convert_syncbn_model

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Planes that are long, odd, short and absent; rows that split a vector; several parts a channel.
SHAPES = [
    (3, 5, 24, 24),
    (2, 3, 33, 31),
    (9, 16, 7, 7),
    (5, 8, 14, 14),
    (4, 3, 5),
    (70, 13),
    (3000, 24),
    (2, 600),
    (2, 4, 3, 8, 8),
    (6, 8, 96, 96),
]


def assert_near(ours, exact, tolerance):
    assert ours.shape == exact.shape
    if exact.numel():
        error = (ours.detach().cpu().double() - exact.detach()).abs().max()
        assert error <= tolerance * max(exact.detach().abs().max(), 1e-3)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def random_layer(channels, generator=None, **options):
    layer = SyncBatchNorm(channels, **options)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        if tensor is not None:
            tensor.detach().uniform_(0.5, 2, generator=generator)
    return layer


def reference_for(layer):
    options = (layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    reference = nn.BatchNorm1d(layer.num_features, *options, dtype=torch.float64)
    reference.load_state_dict(layer.state_dict())
    return reference.train(layer.training)


def compare(layer, device, x, dy, z=None, rows=slice(None), total=lambda gradient: gradient):
    """Runs `layer` on its `rows` of the batch, and the reference on all of it."""
    tolerance = TOLERANCE[x.dtype]
    reference = reference_for(layer)
    inputs = [t[rows].to(device).detach().requires_grad_() for t in (x, z) if t is not None]
    exact_inputs = [t.double().requires_grad_() for t in (x, z) if t is not None]
    layer.to(device).zero_grad()
    y = layer(*inputs)
    y.backward(dy[rows].to(device))

    exact = reference(exact_inputs[0].reshape(*x.shape[:2], -1)).view(x.shape)
    exact = exact if z is None else exact + exact_inputs[1]
    if layer.fuse_relu:
        # An output within rounding of zero may fall on either side.
        passes = exact > 0
        near_zero = exact[rows].abs() < 1e-5
        passes[rows] = torch.where(near_zero, y.cpu() > 0, passes[rows])
        exact = exact * passes
    exact.backward(dy.double())

    assert y.dtype == x.dtype
    assert_near(y, exact[rows], tolerance)
    for ours, theirs in zip(inputs, exact_inputs, strict=True):
        assert_near(ours.grad, theirs.grad[rows], 10 * tolerance if len(x) == 2 else tolerance)
    for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
        assert_near(total(ours.grad), theirs.grad, TOLERANCE[ours.dtype])
    for ours, theirs in zip(layer.buffers(), reference.buffers(), strict=True):
        assert_near(ours, theirs, TOLERANCE.get(ours.dtype, 0))
    return y


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_matches_float64_and_keeps_the_layout(device, dtype, layout):
    torch.manual_seed(0)
    for shape in SHAPES:
        x, dy, z = (layout((2 * torch.randn(shape) + 1).to(dtype)) for _ in range(3))
        y = compare(random_layer(shape[1]), device, x, dy)
        assert y.stride() == x.stride()
        compare(random_layer(shape[1], fuse_relu=True), device, x, dy.contiguous(), z)


def test_random_shapes_and_options(device):
    torch.manual_seed(1)
    choose = random.Random(1).choice
    for _ in range(100):
        shape = [choose([3, 8, 17]), choose([1, 2, 8, 20])]
        shape += [choose([1, 2, 8, 19]) for _ in range(choose([0, 1, 2]))]
        dtype = choose(list(TOLERANCE))
        layer = random_layer(
            shape[1],
            eps=choose([1e-5, 0.1]),
            momentum=choose([0.1, 0.7, None]),
            affine=choose([True, False]),
            track_running_stats=choose([True, True, False]),
            fuse_relu=choose([True, False]),
            dtype=choose([torch.float32, dtype]),
        ).train(choose([True, True, False]))
        for _ in range(2):
            layouts = [choose([torch.Tensor.contiguous, channels_last]) for _ in range(3)]
            x, dy, z = (layout(torch.randn(shape).to(dtype)) for layout in layouts)
            fused = layer.fuse_relu or dtype == torch.float32
            compare(layer, device, x, dy, choose([z, None]) if fused else z)


def test_unaligned_strided_and_broadcast_tensors(device):
    torch.manual_seed(0)
    memory = torch.randn(1 + 4 * 8 * 64, device=device)
    unaligned = memory[1:].view(4, 8, 64)
    for x in (unaligned, unaligned[:, :, ::2], unaligned.transpose(0, 2)):
        x.requires_grad_()
        exact_x = x.detach().cpu().double().requires_grad_()
        layer = random_layer(8, fuse_relu=True)
        exact = reference_for(layer)(exact_x).relu()
        y = layer.to(device)(x)
        assert_near(y, exact, 1e-5)
        gradients = [torch.autograd.grad(a.sum(), b)[0] for a, b in ((y, x), (exact, exact_x))]
        assert_near(*gradients, 1e-5)
        x.requires_grad_(False)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_a_large_mean_does_not_swamp_the_variance(device, layout):
    torch.manual_seed(0)
    x = layout(torch.randn(16, 4, 64, 64) + 10_000)
    layer = SyncBatchNorm(4, momentum=1).to(device)
    layer(x.to(device))
    assert_near(layer.running_var, x.double().var((0, 2, 3)), 1e-3)


def test_channel_last_takes_the_last_dimension(device):
    torch.manual_seed(0)
    x, z = torch.randn(2, 4, 5, 6, 8, device=device)
    first, last = (SyncBatchNorm(8, channel_last=on, device=device) for on in (False, True))
    for training in (True, False):
        y = last.train(training)(x, z)
        assert y.is_contiguous()
        expected = first.train(training)(x.movedim(-1, 1).contiguous(), z.movedim(-1, 1))
        torch.testing.assert_close(y, expected.movedim(1, -1))


def test_every_run_gives_the_same_bits(device):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    for layout in (torch.Tensor.contiguous, channels_last):
        x = layout(torch.randn(16, 16, 56, 56, device=device)).requires_grad_()
        results = []
        for count in (1, 3, threads):
            torch.set_num_threads(count)
            layer = SyncBatchNorm(16, device=device)
            y = layer(x)
            gradients = torch.autograd.grad(y, [x, layer.weight], x.detach().sin())
            results.append([y, *gradients, layer.running_var])
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_an_empty_batch_changes_no_statistics(device):
    for shape in ((0, 3, 8, 8), (2, 3, 0)):
        layer = SyncBatchNorm(3, device=device)
        layer(torch.empty(shape, device=device)).sum().backward()
        assert layer.running_mean.tolist() == layer.weight.grad.tolist() == [0, 0, 0]
        assert layer.running_var.tolist() == [1, 1, 1]


def test_a_nan_stays_in_its_channel(device):
    x = torch.randn(4, 2, 8, device=device)
    x[1, 0, 3] = torch.nan
    y = SyncBatchNorm(2, fuse_relu=True, device=device)(x)
    assert y[:, 0].isnan().all() and y[:, 1].isfinite().all()


def test_bad_input_is_refused_and_changes_nothing(device):
    layer = SyncBatchNorm(3, device=device)
    with torch.device(device):
        for arguments, message in [
            ([torch.ones(3)], "at least 2 dimensions"),
            ([torch.ones(4, 5)], "has 5 channels"),
            ([torch.ones(1, 3)], "more than 1 value"),
            ([torch.ones(4, 3).double()], "cannot be float64"),
            ([torch.ones(4, 3).to_sparse()], "sparse"),
            ([torch.ones(4, 3), torch.ones(3)], "like the input"),
            ([torch.ones(4, 3, device="meta")], "meta"),
        ]:
            with pytest.raises(gpumemd.Error, match=message):
                layer(*arguments)
        assert layer.num_batches_tracked == 0
        x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(gpumemd.Error, match="second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_follows_changes_to_the_layer_between_calls(device):
    torch.manual_seed(0)
    layer = random_layer(4)
    x, dy = torch.randn(2, 6, 4, 5).bfloat16()
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32):
        compare(layer.to(dtype), device, x, dy)
    layer.momentum, layer.eps = 0.5, 0.5
    compare(layer, device, x, dy)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    expected = nn.functional.batch_norm(
        x.to(device).float(), None, None, layer.weight, layer.bias, True, eps=0.5
    )
    torch.testing.assert_close(layer(x.to(device).float()), expected)


def test_converting_keeps_tensors_mode_hooks_and_sharing():
    torch.manual_seed(0)
    shared = nn.BatchNorm2d(4, momentum=None)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), shared, nn.Sequential(nn.SyncBatchNorm(4).eval(), shared)
    )
    model.append(nn.InstanceNorm2d(4))
    original, parameters, calls = copy.deepcopy(model), list(model.parameters()), []
    shared.register_forward_hook(lambda layer, *_: calls.append(type(layer)))

    assert convert_syncbn_model(model) is model
    assert model[1] is model[2][1] and not model[2][0].training
    assert isinstance(model[2][0], SyncBatchNorm) and isinstance(model[3], nn.InstanceNorm2d)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(5, 2, 3, 3)
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), original.state_dict())
    assert calls == [SyncBatchNorm] * 2
    alone = SyncBatchNorm.convert_sync_batchnorm(nn.SyncBatchNorm(2, process_group="its own"))
    assert isinstance(alone, SyncBatchNorm) and alone.process_group == "its own"
    with pytest.raises(ValueError, match="by keyword"):
        SyncBatchNorm(2, 1e-5, 0.1, True, True, None, "cpu")


def test_converting_refuses_what_it_would_break():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    parametrize = nn.utils.parametrize.register_parametrization

    for layer, message in (
        (WithActivation(2), "forward of its own"),
        (nn.LazyBatchNorm1d(), "lazy"),
        (Frozen(2), "train of its own"),
        (parametrize(nn.BatchNorm1d(2), "weight", nn.Tanh()), "Parametrized"),
    ):
        model = nn.Sequential(nn.BatchNorm1d(2), layer)
        with pytest.raises(ValueError, match=message):
            convert_syncbn_model(model)
        assert type(model[0]) is nn.BatchNorm1d


def test_works_under_autocast_and_torch_compile(device):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).to(device)
    model = convert_syncbn_model(copy.deepcopy(plain))
    x = torch.randn(16, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(model(x), plain(x))
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    torch.manual_seed(0)
    layer = SyncBatchNorm(8, momentum=None, device="cuda")
    x = torch.randn(4, 8, 16, 16, device="cuda")
    layer(x)
    eager, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    for _ in range(3):
        x.normal_(3)
        graph.replay()
        assert torch.equal(y, eager(x))
    torch.testing.assert_close(layer.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**28 + 1, 8), (2, 2, 2**29 + 8)])
def test_more_than_2_to_the_31_elements(shape):
    x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    x.view(-1)[-1] = 2**20
    layer = SyncBatchNorm(shape[1], momentum=1, device="cuda")
    last = layer(x).view(-1)[-1].item()
    count = x.numel() / shape[1]
    assert last == pytest.approx(count**0.5, rel=0.01)
    assert layer.running_var[-1].item() == pytest.approx(2**40 / count, rel=1e-3)
    assert layer.running_var[0].item() == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_layer_is_traced_for_evaluation_only():
    layer, x = random_layer(3, fuse_relu=True), torch.randn(4, 3)
    with pytest.raises(gpumemd.Error, match="call eval"):
        torch.jit.trace(layer, x)
    torch.testing.assert_close(torch.jit.trace(layer.eval(), x)(-x), layer(-x))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**10 + 2, 8, 2**18), (2**28 + 2**19, 8)])
def test_sizes_beyond_32_bits(shape):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    # The first half is 1 and the second 5: the mean is 3, and the deviation 2.
    half = shape[0] // 2
    x = torch.ones(shape, dtype=torch.float16, device="cuda")
    x[half:] = 5
    layer = SyncBatchNorm(8, momentum=1).cuda()
    y = layer(x.requires_grad_())
    assert layer.running_mean.tolist() == pytest.approx([3] * 8, rel=1e-3)
    for part, value in (y.detach()[:half], -1), (y.detach()[half:], 1):
        assert [each.item() for each in part.aminmax()] == pytest.approx([value] * 2, abs=2e-3)
    upstream = torch.zeros_like(y)
    upstream[-1] = 1
    y.backward(upstream)
    assert layer.bias.grad.tolist() == [x[-1, 0].numel()] * 8
    assert x.grad[-1].min().item() == pytest.approx(0.5, abs=2e-3)
    del x, y, part, upstream
    torch.cuda.empty_cache()
