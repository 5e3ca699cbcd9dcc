import copy
import io
import math
import random

import pytest
import torch

import gpumemd
from gpumemd.optimizers import FusedAdam


def parameter(values, device, dtype=torch.float32):
    return torch.nn.Parameter(torch.tensor(values, device=device, dtype=dtype))


def one(device, **options):
    p = parameter([1.0], device)
    return p, FusedAdam([p], lr=0.1, **options)


def random_parameters(device, seed=0):
    torch.manual_seed(seed)
    shapes = [(), (0,), (1,), (3,), (2047,), (2048,), (2049,), (37, 129), (130, 1031), (4, 8, 3, 3)]
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    tensors[-1] = tensors[-1].contiguous(memory_format=torch.channels_last)
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def in_two_groups(parameters):
    return [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.03, "eps": 1e-4}]


@pytest.mark.parametrize("max_grad_norm", [None, 30.0])
@pytest.mark.parametrize("reference", [torch.optim.AdamW, torch.optim.Adam])
def test_follows_pytorch_in_float64(device, reference, max_grad_norm):
    ours = random_parameters(device)
    theirs = [torch.nn.Parameter(p.detach().cpu().double()) for p in ours]
    options = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1}
    optimizer = FusedAdam(
        in_two_groups(ours),
        **options,
        adam_w_mode=reference is torch.optim.AdamW,
        max_grad_norm=max_grad_norm,
    )
    expected = reference(in_two_groups(theirs), **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.97) for o in (optimizer, expected)]
    chance = random.Random(1)
    for _ in range(40):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(a.shape, device=device) if chance.random() < 0.8 else None
            b.grad = None if a.grad is None else a.grad.cpu().double()
        optimizer.step()
        if max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_(theirs, max_grad_norm)
            assert optimizer.last_grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        expected.step()
        for scheduler in schedulers:
            scheduler.step()
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a.detach().cpu().double(), b.detach(), rtol=1e-5, atol=5e-6)
        assert int(optimizer.state[a]["step"]) == int(expected.state[b]["step"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_are_the_rounded_float32_update(device, dtype):
    torch.manual_seed(0)
    narrow = torch.nn.Parameter(torch.randn(5003, device=device).to(dtype))
    wide = torch.nn.Parameter(narrow.detach().float())
    optimizer = FusedAdam([narrow, wide], lr=0.05, weight_decay=0.1, max_grad_norm=1.0)
    for _ in range(3):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        optimizer.step()
        assert torch.equal(narrow, wide.to(dtype))
        wide.data.copy_(narrow)
    assert torch.equal(optimizer.state[narrow]["exp_avg_sq"], optimizer.state[wide]["exp_avg_sq"])


def test_a_misaligned_view_leaves_its_neighbours_alone(device):
    storage = torch.ones(11, device=device)
    view = storage[1:10].requires_grad_()
    view.grad = torch.ones(10, device=device)[1:]
    FusedAdam([view], lr=0.1).step()
    assert storage.tolist() == pytest.approx([1] + [0.9] * 9 + [1])


def test_each_parameter_counts_its_own_steps(device):
    a, b = parameter([1.0], device), parameter([1.0], device)
    optimizer = FusedAdam([a, b], lr=0.1)
    for step in range(3):
        a.grad = torch.ones_like(a)
        b.grad = torch.ones_like(b) if step == 2 else None
        optimizer.step()
    assert [a.item(), b.item()] == pytest.approx([0.7, 0.9])


def test_a_step_in_parts_updates_each_parameter_once(device):
    parameters = [torch.ones(size, device=device) for size in [1 << 21] * 2 + [3] * 7]
    groups = [{"params": parameters[:5]}, {"params": parameters[5:], "lr": 0.2}]
    optimizer = FusedAdam(groups, lr=0.1)
    for max_grad_norm in (None, math.inf, None):
        optimizer.max_grad_norm = max_grad_norm
        for p in parameters:
            p.grad = torch.ones_like(p)
        optimizer.step()
    assert [p.unique().item() for p in parameters] == pytest.approx([0.7] * 5 + [0.4] * 4)
    assert len(optimizer._plans) == (3 if device == "cuda" else 1)


def test_without_bias_correction(device):
    p, optimizer = one(device, bias_correction=False)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert p.item() == pytest.approx(1 - 0.1 * 0.1 / math.sqrt(0.001))


def test_an_overflow_skips_the_step_visibly(device):
    p, optimizer = one(device)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for factor, weight, steps in [(math.inf, 1, 0), (1, 0.9, 1)]:
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.last_step_skipped) == (steps == 0)
        assert (p.item(), int(optimizer.state[p]["step"])) == pytest.approx((weight, steps))
        assert scaler.get_scale() == 512


def test_clipping_sees_unscaled_gradients(device):
    p = parameter([1.0, 1.0], device)
    optimizer = FusedAdam([p], lr=0.1, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(p @ torch.tensor([3.0, 4.0], device=device)).backward()
    scaler.step(optimizer)
    assert p.grad.tolist() == [3072, 4096]
    assert optimizer.last_grad_norm.item() == pytest.approx(5)
    assert optimizer.state[p]["exp_avg"].tolist() == pytest.approx([0.06, 0.08], rel=1e-5)


def test_a_norm_that_is_not_finite_skips_the_step(device):
    p, optimizer = one(device, max_grad_norm=1.0)
    p.grad = torch.full_like(p, math.nan)
    optimizer.step()
    assert optimizer.last_step_skipped
    assert p.item() == 1


@pytest.mark.gpu
def test_sizes_beyond_32_bits():
    size = 2**31 + 8
    if torch.cuda.mem_get_info()[0] < 13 * size:
        pytest.skip("needs 26 GiB of free GPU memory")
    p = torch.nn.Parameter(torch.ones(size, dtype=torch.float16, device="cuda"))
    p.grad = torch.zeros_like(p)
    p.grad[0], p.grad[-1] = 3, 4
    optimizer = FusedAdam([p], lr=0, max_grad_norm=math.inf)
    optimizer.step()
    assert optimizer.last_grad_norm.item() == 5
    del optimizer
    p.grad.fill_(1)
    FusedAdam([p], lr=0.1).step()
    assert p.min().item() == p.max().item() == pytest.approx(0.9, abs=1e-3)
    del p
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 1])
def test_pruning_keeps_the_two_largest_and_breaks_ties_low(device, dim, dtype):
    torch.manual_seed(0)
    dense = torch.randint(-3, 4, (132, 52, 3), device=device).to(dtype)
    p = torch.nn.Parameter(dense.clone())
    FusedAdam([p]).prune(p, dim)
    fours = dense.movedim(dim, -1).unflatten(-1, (-1, 4))
    top = fours.abs().argsort(dim=-1, descending=True, stable=True)[..., :2]
    expected = torch.zeros_like(fours).scatter(-1, top, fours.gather(-1, top))
    assert torch.equal(p, expected.flatten(-2).movedim(-1, dim))


def test_a_mask_holds_whatever_the_gradient_and_survives_a_checkpoint(device):
    p = parameter([[1.0, 2, 3, 4] * 4] * 8, device)
    optimizer = FusedAdam([p], lr=0.1, max_grad_norm=100.0)
    optimizer.prune(p)
    for step in range(4):
        if step == 3:
            file = io.BytesIO()
            torch.save(optimizer.state_dict(), file)
            optimizer = FusedAdam([p], max_grad_norm=100.0)
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        p.grad = torch.tensor([[math.nan, math.inf, 1, 1] * 4] * 8, device=device)
        optimizer.step()
        assert optimizer.last_grad_norm.item() == 8
    assert p.view(-1, 4)[:, 2:].flatten().tolist() == pytest.approx([2.6, 3.6] * 32)
    for tensor in (p, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]):
        assert (tensor.view(-1, 4) != 0).tolist() == [[False, False, True, True]] * 32


def test_checkpoints_go_to_adamw_and_back(device):
    def train(kinds):
        parameters = random_parameters(device)
        saved = None
        for kind in kinds:
            optimizer = kind(parameters, lr=0.01, weight_decay=0.1)
            if saved:
                optimizer.load_state_dict(saved)
            for _ in range(3):
                for p in parameters:
                    p.grad = torch.randn(p.shape, device=device)
                optimizer.step()
            saved = optimizer.state_dict()
        return parameters

    adamw = torch.optim.AdamW
    torch.testing.assert_close(train([FusedAdam, adamw, FusedAdam]), train([adamw] * 3))


def test_a_checkpoint_keeps_float32_moments_of_bfloat16_weights(device):
    p = parameter([1.0, 2.0], device, torch.bfloat16)
    p.grad = torch.tensor([0.123, 0.456], device=device, dtype=torch.bfloat16)
    first, second = FusedAdam([p]), FusedAdam([p])
    first.step()
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.state[p]["exp_avg"], first.state[p]["exp_avg"])
    assert second.state[p]["exp_avg"].data_ptr() != first.state[p]["exp_avg"].data_ptr()


def test_follows_changes_to_its_tensors(device):
    p, optimizer = one(device)
    p.grad = torch.ones_like(p)
    optimizer.step()
    p.data = torch.full_like(p, 5)
    optimizer.step()
    assert p.item() == pytest.approx(4.9)
    optimizer.state.clear()
    q = parameter([1.0], device)
    q.grad = torch.ones_like(q)
    optimizer.add_param_group({"params": [q], "lr": 0.5})
    optimizer.step()
    assert [p.item(), q.item(), int(optimizer.state[p]["step"])] == pytest.approx([4.8, 0.5, 1])
    twin = copy.deepcopy(optimizer)
    twin.param_groups[0]["params"][0].grad = torch.ones_like(p)
    twin.step()
    assert [p.item(), twin.param_groups[0]["params"][0].item()] == pytest.approx([4.8, 4.7])


def test_autograd_notices_the_update(device):
    p, optimizer = one(device)
    stale = (p * p).sum()
    assert optimizer.step(lambda: (p * 1).sum().backward() or "loss") == "loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_steps_on_tensors_of_a_pool(daemon, device):
    pool = gpumemd.open_pool("adam", device)
    p = torch.nn.Parameter(pool.tensor("weight", 3).fill_(1))
    p.grad = pool.tensor("gradient", 3).fill_(1)
    optimizer = FusedAdam([p], lr=0.1)
    optimizer.state[p].update({key: pool.tensor(key, 3) for key in ("exp_avg", "exp_avg_sq")})
    optimizer.step()
    assert pool.tensor("weight").tolist() == pytest.approx([0.9] * 3)
    assert pool.tensor("exp_avg").tolist() == pytest.approx([0.1] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr is -1"),
        ({"lr": math.nan}, "lr is nan"),
        ({"betas": (0.9, 1.0)}, "beta2 is 1.0"),
        ({"amsgrad": True}, "no amsgrad"),
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FusedAdam([parameter([1.0], "cpu")], **options)


@pytest.mark.parametrize(
    ("tensor", "gradient", "message"),
    [
        (torch.ones(4).double(), torch.ones(4).double(), "float64"),
        (torch.ones(8)[::2], torch.ones(4), "make it contiguous"),
        (torch.ones(4), torch.ones(4).to_sparse(), "sparse"),
    ],
)
def test_tensors_that_cannot_be_stepped_are_refused(tensor, gradient, message):
    p = torch.nn.Parameter(tensor)
    p.grad = gradient
    with pytest.raises(gpumemd.InvalidArgumentError, match=message):
        FusedAdam([p]).step()
    assert p.tolist() == [1] * 4


def test_a_shape_that_cannot_be_pruned_is_refused():
    p = torch.nn.Parameter(torch.ones(4, 6))
    with pytest.raises(ValueError, match="multiple of 4"):
        FusedAdam([p]).prune(p)
