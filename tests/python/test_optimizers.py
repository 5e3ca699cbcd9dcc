import copy
import functools
import io
import math
import warnings
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import gpumemd
from gpumemd.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD

pytestmark = pytest.mark.filterwarnings("ignore:.*master_weights")

every_optimizer = pytest.mark.parametrize(
    "kind",
    [FusedAdam, functools.partial(FusedSGD, momentum=0.9), FusedLAMB, FusedNovoGrad, FusedAdagrad],
    ids=["adam", "sgd", "lamb", "novograd", "adagrad"],
)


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


def test_without_bias_correction(device):
    p, optimizer = one(device, bias_correction=False)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert p.item() == pytest.approx(1 - 0.1 * 0.1 / math.sqrt(0.001))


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
    assert gpumemd.clip_grad.clip_grad_norm_([p], 2.5).item() == 5
    assert [p.grad[0].item(), p.grad[-1].item()] == [1.5, 2]
    del optimizer
    p.grad.fill_(1)
    FusedAdam([p], lr=0.1).step()
    assert p.min().item() == p.max().item() == pytest.approx(0.9, abs=1e-3)
    del p
    torch.cuda.empty_cache()


def test_a_mask_holds_whatever_the_gradient_and_survives_a_checkpoint(device):
    p = parameter([[1.0, 2, 3, 4] * 4] * 8, device)
    optimizer = FusedAdam([p], lr=0.1, max_grad_norm=100.0)
    optimizer.set_masks({p: torch.full((16,), 0b11001100, dtype=torch.uint8)})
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


@every_optimizer
@pytest.mark.parametrize("moved", ["weights", "state", "masks", "dicts"])
def test_follows_its_tensors_to_other_memory_and_keeps_no_alias(device, kind, moved):
    results = []
    for moves in (False, True):
        ps = random_parameters(device)[3:]
        ps.append(torch.nn.Parameter(torch.randn(300, device=device).bfloat16()))
        ps.append(torch.nn.Parameter(torch.randn(8, 6, device=device)[:, ::2]))
        optimizer = kind(ps, lr=0.1, master_weights=True)
        optimizer.set_masks({ps[2]: torch.full((256,), 0b0110_0101, dtype=torch.uint8)})
        for _ in range(3):
            for p in ps:
                p.grad = torch.randn(p.shape, device=device).to(p.dtype)
            optimizer.step()
            if not moves:
                continue
            states = optimizer.state
            tensors = {
                "weights": ps,
                "masks": [states[ps[2]]["mask"]],
            }.get(moved, [t for state in states.values() for t in state.values()])
            old = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
            if moved == "dicts":
                states.update({p: {k: t.clone() for k, t in states[p].items()} for p in ps})
                tensors = [t for state in states.values() for t in state.values()]
            else:
                for tensor in tensors:
                    tensor.data = tensor.data.clone()
            addresses = [tensor.data_ptr() for tensor in tensors]
            assert all(storage.expired() for storage in old)
            for p in ps:
                p.grad = None
            optimizer.step()
            now = {t.data_ptr() for p in ps for t in (p, *states[p].values())}
            assert now.issuperset(addresses)
        results.append((ps, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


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
        ({"bias_correction": (0.9, 0.95)}, "pass betas by name"),
        ({"max_grad_norm": -1}, "max_grad_norm is -1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FusedAdam([parameter([1.0], "cpu")], **options)


@pytest.mark.parametrize("make", [FusedLAMB, FusedNovoGrad])
def test_a_rule_without_amsgrad_refuses_it(make):
    with pytest.raises(ValueError, match="no amsgrad"):
        make([parameter([1.0], "cpu")], amsgrad=True)


class Opaque(torch.Tensor):
    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("tensor", "gradient", "message"),
    [
        (torch.ones(4).double(), torch.ones(4).double(), "float64"),
        (torch.ones(1).expand(4), torch.ones(4), "overlaps itself"),
        (torch.ones(4), Opaque(torch.ones(4)), "is a Opaque"),
        (torch.ones(4), torch.ones(4).to_sparse(), "sparse"),
    ],
)
def test_tensors_that_cannot_be_stepped_are_refused(tensor, gradient, message):
    p = torch.nn.Parameter(tensor)
    p.grad = gradient
    with pytest.raises(gpumemd.InvalidArgumentError, match=message):
        FusedAdam([p]).step()
    assert p.tolist() == [1] * 4


def fill_gradients(parameters, seed):
    torch.manual_seed(seed)
    for p in parameters:
        p.grad = torch.randn(p.shape, device=p.device).to(getattr(p, "grad_dtype", p.dtype))


def everything(optimizer):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    return [{"weight": p.detach(), **optimizer.state[p]} for p in parameters]


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("accumulate_in_fp32", [False, True])
def test_masters_are_the_float32_run(device, kind, dtype, accumulate_in_fp32):
    narrow = [torch.nn.Parameter(p.detach().to(dtype)) for p in random_parameters(device)]
    wide = [torch.nn.Parameter(p.detach().float()) for p in narrow]
    ours = kind(
        narrow, weight_decay=0.1, master_weights=True, accumulate_in_fp32=accumulate_in_fp32
    )
    theirs = kind(wide, weight_decay=0.1)
    for step in range(4):
        fill_gradients(narrow, step)
        for a, b in zip(narrow, wide, strict=True):
            b.grad = a.grad.float()
        ours.step()
        theirs.step()
    masters = [ours.state[p]["master"] for p in narrow]
    torch.testing.assert_close(masters, wide, rtol=1e-6, atol=1e-7)
    assert_same_bits(narrow, [master.to(dtype) for master in masters])


@pytest.mark.parametrize("forms", [(True, True), (True, False), (False, True)])
def test_remainders_are_masters_in_half_the_room(device, forms):
    torch.manual_seed(0)
    narrow = torch.nn.Parameter(torch.randn(5000, device=device).bfloat16())
    wide = torch.nn.Parameter(narrow.detach().float())
    reference, saved = FusedAdam([wide]), None
    for remainders in forms:
        optimizer = FusedAdam([narrow], master_weights=True, store_param_remainders=remainders)
        if saved:
            optimizer.load_state_dict(saved)
        for _ in range(3):
            narrow.grad = torch.randn_like(narrow)
            wide.grad = narrow.grad.float()
            optimizer.step()
            reference.step()
        saved = optimizer.state_dict()
    state = optimizer.state[narrow]
    assert ("master" in state) != remainders
    if remainders:
        state = {"master": (narrow.float().view(torch.int32) + state["remainder"]).view(wide.dtype)}
    assert_same_bits(state["master"], wide.detach())


@pytest.mark.parametrize("bits", [0x3F808000, 0x3F818000])
def test_a_master_at_a_tie_goes_to_a_remainder_and_back(device, bits):
    master = torch.tensor([bits], dtype=torch.int32, device=device).view(torch.float32)
    p = torch.nn.Parameter(master.bfloat16())
    p.grad = torch.zeros_like(p)
    optimizer = FusedSGD([p], master_weights=True)
    optimizer.state[p]["master"] = master.clone()
    for remainders in (True, False):
        optimizer.store_param_remainders = remainders
        optimizer.step()
    assert_same_bits((optimizer.state[p]["master"], p.detach()), (master, master.bfloat16()))


def test_masters_follow_outside_writes_and_keep_their_other_bits(device):
    model = torch.nn.Linear(3000, 1, bias=False, device=device, dtype=torch.bfloat16)
    p = model.weight
    optimizer = FusedSGD([p], lr=2**-12, master_weights=True)
    p.grad = torch.ones_like(p)
    optimizer.step()
    for write, first, last in [
        (lambda: model.load_state_dict({"weight": torch.ones(1, 3000)}), 1 - 2**-12, 1 - 2**-12),
        (lambda: model.load_state_dict(model.state_dict()), 1 - 2**-11, 1 - 2**-11),
        (lambda: p.data[0, -1].fill_(2), 1 - 3 * 2**-12, 2 - 2**-12),
    ]:
        write()
        optimizer.step()
        assert optimizer.state[p]["master"][0, [0, -1]].tolist() == [first, last]


def test_16_bit_parameters_without_masters_get_one_warning():
    parameters = [parameter([1.0], "cpu", torch.float16) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in (FusedSGD(parameters, master_weights=True), FusedAdam(parameters)):
            for p in parameters:
                p.grad = torch.ones_like(p)
                optimizer.step()
    assert ["master_weights=True" in str(warning.message) for warning in caught] == [True]


def test_gradients_accumulate_in_float32(device):
    p = parameter([0.0], device, torch.bfloat16)
    optimizer = FusedSGD([p], lr=1, master_weights=True, accumulate_in_fp32=True)
    for factor in (256, 1, 1):  # In bfloat16, 256 + 1 is 256.
        (p * factor).sum().backward()
    optimizer.step()
    assert optimizer.state[p]["master"].item() == -258


@every_optimizer
def test_a_checkpoint_loses_no_bit_and_every_run_is_the_same(device, kind):
    ends = []
    for reloads in (False, True):
        dtypes = [torch.bfloat16, torch.float32] * 5
        parameters = [
            torch.nn.Parameter(p.detach().to(dtype))
            for p, dtype in zip(random_parameters(device), dtypes, strict=True)
        ]
        make = functools.partial(kind, parameters, master_weights=True, max_grad_norm=9.0)
        optimizer = make(weight_decay=0.1)
        for step in range(4):
            fill_gradients(parameters, step)
            optimizer.step()
            if reloads:
                file = io.BytesIO()
                torch.save(optimizer.state_dict(), file)
                optimizer = make()
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
        ends.append(everything(optimizer))
    assert_same_bits(*ends)


@pytest.mark.parametrize(
    ("kind", "counterpart", "options"),
    [
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (FusedAdagrad, torch.optim.Adagrad, {}),
    ],
)
def test_checkpoints_of_pytorchs_other_optimizers_load(device, kind, counterpart, options):
    ours, theirs = random_parameters(device), random_parameters(device)
    first, reference = (counterpart(each, lr=0.1, **options) for each in (ours, theirs))
    for step in range(2):
        for optimizer, parameters in ((first, ours), (reference, theirs)):
            fill_gradients(parameters, step)
            optimizer.step()
        saved, first = first.state_dict(), kind(ours)
        first.load_state_dict(saved)
    torch.testing.assert_close(ours, theirs)


def test_apexs_novograd_checkpoint_loads():
    narrow, wide = parameter([1.0], "cpu", torch.float16), parameter([1.0], "cpu")
    optimizer = FusedNovoGrad([wide, narrow])
    norms = [torch.tensor([2.0]), torch.tensor([3.0])]
    group = {"params": [0, 1], "step": 7, "exp_avg_sq": norms}
    states = {index: {"exp_avg": torch.ones(1)} for index in (0, 1)}
    optimizer.load_state_dict({"param_groups": [group], "state": states})
    found = [
        [optimizer.state[p][key].item() for key in ("step", "grad_norm")] for p in (wide, narrow)
    ]
    assert found == [[7, 3], [7, 2]]


@every_optimizer
def test_any_strides_give_the_same_step(device, kind):
    def layouts(tensor):
        spaced = torch.full((40, 150), 7.0, device=device)[:, 1::2]
        return [tensor.clone(), tensor.t().contiguous().t(), spaced.copy_(tensor)]

    torch.manual_seed(0)
    parameters = [t.requires_grad_() for t in layouts(torch.randn(40, 75, device=device))]
    optimizer = kind(parameters, weight_decay=0.1)
    for step in range(4):
        gradients = layouts(torch.randn(40, 75, device=device))
        for index, p in enumerate(parameters):
            p.grad = gradients[(index + step) % 3]
        optimizer.step()
    torch.testing.assert_close(parameters[1:], parameters[:1] * 2, rtol=1e-6, atol=1e-7)
    assert parameters[2]._base[:, ::2].unique().tolist() == [7]


def test_a_change_between_steps_that_look_alike_is_noticed(device):
    p = torch.nn.Parameter(torch.zeros(2, 2, device=device))
    late = parameter([0.0], device)
    optimizer = FusedSGD([p, late], lr=1, momentum=0.5)
    gradient = torch.tensor([[0.0, 1], [0, 0]], device=device)
    state = optimizer.state
    for change, expected in [
        (lambda: setattr(p, "grad", gradient), [0, -1, 0, 0]),
        (lambda: state[p].update(momentum_buffer=torch.zeros_like(p)), [0, -2, 0, 0]),
        (lambda: setattr(state[p]["momentum_buffer"], "data", torch.zeros_like(p)), [0, -3, 0, 0]),
        (gradient.t_, [0, -3.5, -1, 0]),
        (gradient.t_, [0, -4.75, -1.5, 0]),
        (lambda: setattr(late, "grad", torch.ones_like(late)), [0, -6.375, -1.75, 0]),
    ]:
        change()
        optimizer.step()
        assert p.flatten().tolist() == expected
    assert late.item() == -1
    p.data = p.data.t()
    optimizer.step()
    assert p.flatten().tolist() == [0, -1.75 - 1.8125, -6.375 - 0.125, 0]
    p.grad = gradient.t().contiguous().t()
    optimizer.step()
    # This PyTorch's tensors are read natively.
    assert optimizer._planner._digest


def test_momentum_that_is_switched_on_and_off_goes_as_pytorchs(device):
    ends = []
    for kind in (FusedSGD, torch.optim.SGD):
        p = parameter([0.0], device)
        p.grad = torch.ones_like(p)
        optimizer = kind([p], lr=1, dampening=0.5)
        for momentum in (0, 0, 0.5, 0.5, 0, 0, 0.5):
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.step()
        ends.append(p.item())
    assert ends[0] == ends[1]


def test_gradients_that_come_and_go_need_no_new_checks(device, monkeypatch):
    parameters = [p for p in random_parameters(device) if p.is_contiguous()]
    optimizer = FusedAdam(parameters)
    for missing in range(-1, len(parameters)):
        fill_gradients(parameters, 0)
        if missing >= 0:
            parameters[missing].grad = None
            monkeypatch.setattr(gpumemd.optimizers._plan.Plan, "gradients", None)
        optimizer.step()
    assert {int(state["step"]) for state in optimizer.state.values()} == {len(parameters)}


def test_offloaded_tensors_free_their_memory(device):
    p, optimizer = one(device)
    p.grad = torch.ones_like(p)
    optimizer.step()
    state = optimizer.state[p]
    old = [weakref.ref(tensor.untyped_storage()) for tensor in (p, state["exp_avg"])]
    p.data, state["exp_avg"] = p.data.clone(), state["exp_avg"].to("cpu", copy=True)
    assert [storage() for storage in old] == [None, None]
    optimizer.step()
    assert p.item() == pytest.approx(0.8)


def test_a_compiled_function_may_clip_and_step():
    p, optimizer = one("cpu", fused=True)
    p.grad = torch.ones_like(p)

    @torch.compile(backend="eager")
    def step():
        gpumemd.clip_grad.clip_grad_norm_([p], 0.5)
        optimizer.step()

    step()
    step()
    assert [p.item(), p.grad.item()] == pytest.approx([0.8, 0.5], rel=1e-5)


@pytest.mark.parametrize("kind", [FusedAdam, gpumemd.optimizers.DistributedFusedAdam])
def test_a_checkpoint_of_the_other_kind_of_decay_is_refused(kind):
    p = parameter([1.0], "cpu")
    for other in (
        torch.optim.Adam([p], weight_decay=1),
        kind([p], weight_decay=1, adam_w_mode=False),
    ):
        with pytest.raises(ValueError, match="adam_w_mode=False"):
            kind([p]).load_state_dict(other.state_dict())


@pytest.mark.parametrize("kind", [FusedAdam, gpumemd.optimizers.DistributedFusedAdam])
def test_a_checkpoint_loads_where_a_schedule_ended_below_zero(kind):
    optimizer = kind([parameter([1.0], "cpu")])
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = -1e-20
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == -1e-20


def test_sgd_leaves_an_unused_parameter_alone_after_zero_grad():
    p = parameter([1.0], "cpu")
    optimizer = gpumemd.optimizers.FusedSGD([p], lr=0.1, momentum=0.9)
    p.sum().backward()
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
    assert p.item() == pytest.approx(0.9)


def test_a_dense_checkpoint_leaves_masks_in_force(device):
    p = parameter([1.0, 1.0], device)
    p.grad = torch.ones_like(p)
    optimizer = FusedAdam([p], lr=0.1)
    saved = optimizer.state_dict()
    optimizer.set_masks({p: torch.tensor([1], dtype=torch.uint8)})
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert p.tolist() == pytest.approx([0.9, 0])


def test_hooks_see_ordinary_state(device):
    p, optimizer = one(device)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(p.item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(p.item()))
    optimizer.register_state_dict_post_hook(lambda _, s: seen.append(s["state"][0]["step"].item()))
    optimizer.register_load_state_dict_pre_hook(lambda _, s: seen.append(len(s["state"][0])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state[p])))
    p.grad = torch.ones_like(p)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == pytest.approx([1, 0.9, 1, 3, 3])


@every_optimizer
def test_pruned_elements_stay_zero_and_count_in_no_norm(device, kind):
    torch.manual_seed(0)
    whole = torch.nn.Parameter(torch.randn(5000, device=device).bfloat16())
    half = torch.nn.Parameter(whole.detach()[::2].clone())
    options = {"weight_decay": 0.1, "master_weights": True, "max_grad_norm": 1.0}
    masked, dense = kind([whole], **options), kind([half], **options)
    masked.set_masks({whole: torch.full((625,), 0b01010101, dtype=torch.uint8)})
    for _ in range(3):
        half.grad = torch.randn_like(half)
        whole.grad = torch.stack([half.grad, half.grad * math.inf], dim=1).flatten()
        masked.step()
        dense.step()
    torch.testing.assert_close(masked.state[whole]["master"][::2], dense.state[half]["master"])
    for tensor in everything(masked)[0].values():
        assert tensor.shape != whole.shape or not tensor[1::2].any()
    masked.set_masks({whole: None})
    whole.grad = torch.ones_like(whole)
    masked.step()
    assert whole[1::2].all()


def test_a_mask_that_does_not_fit_is_refused():
    p, optimizer = one("cpu")
    with pytest.raises(ValueError, match="needs 1 bytes of uint8"):
        optimizer.set_masks({p: torch.ones(1, dtype=torch.bool)})
    with pytest.raises(ValueError, match="does not train"):
        optimizer.set_masks({torch.ones(1): None})


@pytest.mark.gpu
@every_optimizer
def test_one_optimizer_steps_and_clips_across_devices(kind):
    ends = []
    for second in ("cuda", "cpu"):
        parameters = [parameter([1.0, 2.0], "cuda"), parameter([3.0], second)]
        for p, values in zip(parameters, ([3.0, 0], [4.0]), strict=True):
            p.grad = torch.tensor(values, device=p.device)
        optimizer = kind(parameters, lr=0.1, max_grad_norm=1.0)
        optimizer.step()
        assert optimizer.last_grad_norm.item() == 5
        ends.append(everything(optimizer))
    torch.testing.assert_close(*ends, check_device=False)


@pytest.mark.gpu
@every_optimizer
def test_a_captured_iteration_replays_as_eager_ones_run(kind):
    def train(captures):
        torch.manual_seed(0)
        p = torch.nn.Parameter(torch.randn(5000, device="cuda"))
        x = torch.ones_like(p)
        optimizer = kind([p], lr=0.1, capturable=True, max_grad_norm=5.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = gpumemd.optimizers.LossScaler(growth_interval=2)

        def iterate():
            p.grad = scaler.scale(p.detach() * x)
            gpumemd.clip_grad.clip_grad_norm_([p], 1e6)
            scaler.step(optimizer)
            scaler.update()

        iterate()
        graph = torch.cuda.CUDAGraph()
        if captures:
            with torch.cuda.graph(graph):
                iterate()
        for step in range(12):
            x.normal_().mul_(math.inf if step == 4 else 1)
            (graph.replay if captures and step != 7 else iterate)()
            scheduler.step()
        assert int(optimizer.state[p]["step"]) == 12
        return everything(optimizer), scaler.get_scale()

    assert_same_bits(train(captures=True), train(captures=False))


@pytest.mark.gpu
@pytest.mark.parametrize(("capturable", "message"), [(True, "one step"), (False, "capturable")])
def test_a_capture_that_would_go_wrong_is_refused(capturable, message):
    p, optimizer = one("cuda", capturable=capturable)
    p.grad = torch.ones_like(p)
    if not capturable:
        optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(gpumemd.Error, match=message):
        p.grad.mul_(1)
        optimizer.step()


@pytest.mark.gpu
@every_optimizer
def test_a_step_does_not_wait_for_the_gpu(kind):
    p = parameter([1.0], "cuda", torch.float16)
    optimizer = kind([p], master_weights=True, max_grad_norm=1.0)
    scaler = gpumemd.optimizers.LossScaler(4.0)
    for warm in (False, True):
        torch.cuda._sleep(1_000_000_000 * warm)
        scaler.scale(p.sum()).backward()
        gpumemd.clip_grad.clip_grad_norm_([p], 9)
        scaler.step(optimizer)
        scaler.update()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
