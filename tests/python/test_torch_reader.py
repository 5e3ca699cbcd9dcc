"""The native reader agrees with PyTorch, and vouches for no tensor that it cannot read."""

import collections
import contextlib
import logging
import sys
import warnings
import weakref

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gpumemd import _torch_reader as reader
from gpumemd import multi_tensor
from gpumemd.optimizers import FusedAdam, FusedSGD

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs PyTorch 2.10"
)


class Subclass(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def complex_ones(*shape):
    return torch.full(shape, 1 + 1j)


UNREADABLE = {
    "sparse": lambda: torch.ones(3).to_sparse(),
    "csr": lambda: torch.ones(3, 3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "meta": lambda: torch.ones(3, device="meta")[1:],
    "subclass": lambda: torch.ones(3).as_subclass(Subclass),
    "lazy": torch.nn.parameter.UninitializedParameter,
    "conjugate": lambda: complex_ones(3).conj(),
    "lazy zeros": lambda: torch._efficientzerotensor(3),
    "freed": freed,
    "no tensor": lambda: 1.0,
}


def trained(*shape, device="cpu"):
    parameter = torch.nn.Parameter(torch.ones(shape, device=device))
    parameter.grad = torch.ones_like(parameter)
    return parameter


def test_addresses_are_pytorchs(device):
    base = torch.ones(4, 6, device=device)
    tensors = [base, base[1:, 2:], base.t(), base[2, 3], base[:1].expand(5, 6), base.bool()]
    tensors += [trained(3, device=device), trained(3, device=device) * 2, base.cfloat()]
    digest, addresses = reader.digest_layouts([*tensors, base[:0], base.new_ones(0)])
    assert digest
    assert list(addresses) == [t.data_ptr() for t in tensors] + 2 * [reader.EMPTY_ADDRESS]


def test_every_layout_has_a_digest_of_its_own(device):
    base = torch.ones(6, device=device)
    views = [base, base[:3], base[::2], base[0], base[:1], base[:0], base.view(2, 3)]
    views += [base.view(3, 2), base.view(3, 2).t(), base.view(1, 6), base.view(6, 1)]
    views += [base.as_strided((1, 6), (9, 1)), base.int(), base.half(), base.bfloat16()]
    digests = [reader.digest_layouts([view])[0] for view in views]
    assert len({0, *digests}) == 1 + len(views)
    assert reader.digest_layouts([base * 2])[0] == digests[0]
    assert (reader.digest_layouts([base.cpu()])[0] == digests[0]) == base.is_cpu


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_cannot_be_read_is_not_vouched_for_and_raises_nothing(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        odd = UNREADABLE[kind]()
    for last, readable in (torch.ones(3), True), (odd, False):
        tensors = [torch.ones(3), last]
        digests = [
            reader.digest_layouts(tensors)[0],
            reader.digest_contents([], [tensors], []),
            reader.digest_contents([], [], tensors),
            reader.digest_state([], {0: dict(enumerate(tensors))}),
            reader.read_gradients(tensors, reader.zeros(2), learn=True),
        ]
        assert list(map(bool, digests)) == 5 * [readable]


def test_each_change_to_an_optimizers_containers_changes_the_digest():
    p, q, moment = trained(2, 2), trained(2, 2), torch.ones(2, 2)
    groups, state = [[p], [q]], collections.defaultdict(dict, {p: {"m": moment}})
    old = moment.data
    seen = {0}
    for change in (
        lambda: None,
        lambda: groups[0].append(groups[1].pop()),
        groups[0].reverse,
        lambda: setattr(moment, "data", old.clone()),
        moment.t_,
        lambda: state[p].update(m=moment.detach()),
        lambda: state[p].update(v=state[p].pop("m")),
        lambda: state.update({q: state.pop(p)}),
        state[p].clear,
    ):
        change()
        digest = reader.digest_state(groups, state)
        assert digest not in seen
        seen.add(digest)
        moment.add_(1)
        assert reader.digest_state(groups, state) == digest
    assert not reader.digest_state([(p,)], state)
    assert not reader.digest_state(groups, collections.UserDict(state))
    assert not reader.digest_state(groups, {p: [moment]})


def test_gradients_may_move_or_go_but_not_change_their_layout(device):
    p, q = parameters = [trained(2, 2, device=device), trained(2, 2, device=device)]
    known, addresses = reader.zeros(2), reader.zeros(2)
    assert reader.read_gradients(parameters, known) is None
    digest = reader.read_parameters(parameters, known, addresses, learn=True)
    p.grad, q.grad = p.grad.clone(), None
    again = reader.read_parameters(parameters, known, addresses)
    assert (again, list(addresses)) == (digest, [p.grad.data_ptr(), 0])
    assert reader.have_dense_gradients(parameters) == b"\1\0"
    q.data = q.data.clone()
    assert reader.read_parameters(parameters, known, addresses) not in (0, digest)
    for other in (p.grad.t(), p.grad.to_sparse(), p.grad.as_subclass(Subclass)):
        p.grad = other
        assert reader.read_gradients(parameters, known) is None
        assert reader.have_dense_gradients(parameters) == bytes([not other.is_sparse, 0])


def test_it_keeps_no_reference():
    p = trained(1)
    objects = [p, p.grad, torch.nn.Parameter, torch.Tensor]
    reader.digest_layouts([p])
    before = [sys.getrefcount(each) for each in objects]
    reader.read_gradients([p], reader.zeros(1), learn=True)
    reader.digest_state([[p]], {p: {"m": p.grad}})
    reader.have_dense_gradients([p])
    assert [sys.getrefcount(each) for each in objects] == before
    watched = weakref.ref(p.grad.untyped_storage())
    del objects, p
    assert watched() is None


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_gradient_that_is_a_negative_view_keeps_its_sign(device, shape):
    ends = []
    for kind in (FusedSGD, torch.optim.SGD):
        real, imaginary = parameters = [trained(*shape, device=device) for _ in range(2)]
        optimizer = kind(parameters, lr=0.25)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        (torch.complex(real, imaginary).conj() * (1 + 2j)).real.sum().backward()
        assert imaginary.grad.is_neg() or imaginary.numel() > 1
        optimizer.step()
        ends.append(parameters)
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_list_with_a_negative_view_keeps_its_sign():
    result = torch.zeros(())
    numbers = complex_ones()
    for source in (numbers.imag, numbers.conj().imag):
        multi_tensor.scale([source], 2.0, [result])
        assert result == 2 * source


def test_a_step_runs_no_python_for_each_tensor_under_a_mode():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    optimizer = FusedAdam([trained(2) for _ in range(100)])
    optimizer.step()
    with Counting() as mode:
        optimizer.step()
    assert mode.calls < 100


def test_without_the_exchange_api_it_says_so_and_steps_alike(monkeypatch, caplog):
    def train():
        p = trained(3)
        optimizer = FusedAdam([p], lr=0.1)
        for _ in range(3):
            optimizer.step()
            p.data = p.data.clone()
        return p, reader.have_dense_gradients([p, torch.ones(1)])

    native = train()
    with contextlib.ExitStack() as stack, caplog.at_level(logging.INFO, "gpumemd"):
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
        reader._reader.cache_clear()
        stack.callback(reader._reader.cache_clear)
        in_python = train()
    assert caplog.text.count("from 2.10 on") == 1
    assert torch.equal(in_python[0], native[0])
    assert in_python[1] == native[1]


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_step_hook_runs(register):
    optimizer, calls = FusedAdam([trained(2)]), []
    optimizer.step()
    with register(optimizer, lambda *_: calls.append(1)):
        optimizer.step()
    optimizer.step()
    assert calls == [1]


def test_a_profile_names_the_step():
    optimizer = FusedAdam([trained(2)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#FusedAdam.step" in {event.name for event in profile.events()}
