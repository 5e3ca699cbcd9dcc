import math

import pytest
import torch
from ranks import in_threads

import gpumemd
from gpumemd import _tensor_list, multi_tensor
from gpumemd.clip_grad import clip_grad_norm_

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def awkward(device, seed, dense=False):
    """Of every dtype, empty, misaligned, transposed, and unless `dense` with gaps."""
    torch.manual_seed(seed)
    shapes = [(3000, 701), (1,), (2049,), (8192,), (), (37, 129), (4097,), (10, 6), (0,)]
    tensors = [
        torch.randn(shape, device=device).to(DTYPES[(index + seed) % 3])
        for index, shape in enumerate(shapes)
    ]
    tensors[6] = tensors[6][1:]
    tensors[5] = tensors[5].t().contiguous().t() if seed % 2 else tensors[5]
    tensors[7] = tensors[7][:, ::2]
    return [tensor.clone() for tensor in tensors[:-1]] if dense else tensors


def exact(tensors):
    return [tensor.double() for tensor in tensors]


def assert_rounded(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype))


def test_scale_and_axpby(device):
    xs, ys, out = (awkward(device, seed) for seed in range(3))
    expected = [0.5 * x - 3 * y for x, y in zip(exact(xs), exact(ys), strict=True)]
    assert not multi_tensor.axpby(0.5, xs, -3, ys, out)
    assert_rounded(out, expected)
    multi_tensor.axpby(0.5, xs, -3, ys)
    assert_rounded(ys, expected)
    expected = [x / 3 for x in exact(xs)]
    assert not multi_tensor.scale(xs, 1 / 3)
    assert_rounded(xs, expected)
    xs[2][-1] = math.inf
    assert multi_tensor.scale(xs, 1, out)


def test_l2norm(device):
    xs = awkward(device, 0)
    each = torch.stack([x.norm() for x in exact(xs)])
    total, found = multi_tensor.l2norm(xs, per_tensor=True)
    torch.testing.assert_close((total, found), (each.norm().float(), each.float()))
    assert multi_tensor.l2norm(xs) == total
    assert multi_tensor.l2norm([]) == 0


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("norm_type", [2, "inf", 1])
def test_clipping_is_pytorchs(device, norm_type, dense):
    for max_norm in (2.0, 1e9):  # The second time, the list is a known one.
        gradients = awkward(device, 0, dense)
        gradients = [g.float() for g in gradients] if norm_type == 1 else gradients
        ours = [torch.zeros_like(g) for g in gradients]
        theirs = [torch.zeros_like(g) for g in exact(gradients) if g.numel()]
        for p, gradient in zip(ours, gradients, strict=True):
            p.grad = gradient
        for p, gradient in zip(theirs, exact(gradients), strict=False):
            p.grad = gradient
        norm = clip_grad_norm_([*ours, ours[0], torch.ones(1)], max_norm, norm_type)
        expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, float(norm_type))
        assert norm.item() == pytest.approx(expected.item(), rel=1e-3 if norm_type == 1 else 1e-6)
        assert_rounded(gradients[: len(theirs)], [p.grad for p in theirs])


def test_one_plan_clips_whichever_gradients_are_there(device):
    parameters = [torch.nn.Parameter(torch.ones(n * n, device=device)) for n in (70, 3, 4)]
    plans = _tensor_list._plan.cache_info().misses
    for present, norm in [((0, 1, 2), math.hypot(70, 5)), ((1, 2), 5), ((0,), 70)]:
        for index, p in enumerate(parameters):
            p.grad = torch.ones_like(p) if index in present else None
        assert clip_grad_norm_(parameters, 1).item() == pytest.approx(norm)
        assert parameters[present[0]].grad[0].item() == pytest.approx(1 / norm)
    assert _tensor_list._plan.cache_info().misses == plans + 1
    assert all(p._version == 0 and p.eq(1).all() for p in parameters)


@pytest.mark.parametrize("norm_type", [2, math.inf])
def test_a_norm_that_is_not_finite(device, norm_type):
    p = torch.zeros(5000, device=device)
    p.grad = torch.ones_like(p)
    p.grad[77] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(p, 1, norm_type, error_if_nonfinite=True)
    assert p.grad[0] == 1
    assert clip_grad_norm_(p, 1, norm_type).isnan()
    assert p.grad.isnan().all()


def test_gradients_that_a_sharded_optimizer_takes_are_refused():
    def body(comm):
        p = torch.nn.Parameter(torch.ones(4))
        optimizer = gpumemd.optimizers.DistributedFusedAdam([p], process_group=comm)
        p.sum().backward()
        with pytest.raises(gpumemd.Error, match="clip_grad_norm"):
            clip_grad_norm_([p], 1)
        return optimizer.clip_grad_norm(1).item()

    assert in_threads(2, body) == [2, 2]


@pytest.mark.gpu
def test_clipping_across_devices():
    parameters = [torch.zeros(1, device=device) for device in ("cuda", "cpu")]
    for p, value in zip(parameters, (3, 4), strict=True):
        p.grad = torch.full_like(p, value)
    assert clip_grad_norm_(parameters, 1).item() == 5
    assert [p.grad.item() for p in parameters] == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize(
    ("ys", "message"),
    [
        ([], "differ in length"),
        ([torch.ones(3)], r"needs \[3\]"),
        ([torch.ones(2).long()], "int64"),
        ([torch.ones(2).to_sparse()], "sparse"),
    ],
)
def test_lists_that_do_not_fit_are_refused(ys, message):
    with pytest.raises(ValueError, match=message):
        multi_tensor.axpby(1, [torch.ones(2)], 1, ys)
