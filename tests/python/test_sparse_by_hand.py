"""Pruned weights stay zero with no optimizer to hook, and in a model that was unpickled."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Crew, in_threads
from test_sparse_asp import example, mask_of, mlp
from test_sparse_defaults import keeps_its_masks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.testing import assert_close

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam
from gpumemd.sparsity import ASP


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pruned_and_pytorchs(device):
    """The second has the same masks, through torch.nn.utils.prune."""
    ours = mlp(device)
    theirs = copy.deepcopy(ours)
    ASP.prune_trained_model(ours)
    for mine, layer in zip(ours[::2], theirs[::2], strict=True):
        prune.custom_from_mask(layer, "weight", mask_of(mine))
    return ours, theirs


def by_hand(model, loss, _optimizer):
    momenta = [torch.zeros_like(p) for p in model.parameters()]
    for _ in range(5):
        model.zero_grad()
        loss().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        for p, momentum in zip(model.parameters(), momenta, strict=True):
            p.data -= 0.1 * momentum.mul_(0.9).add_(p.grad + 0.01 * p.data)


def by_autograd_grad(model, loss, _optimizer):
    for _ in range(5):
        gradients = torch.autograd.grad(loss(), list(model.parameters()))
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), gradients, alpha=-0.1)


def through_a_flat_copy(model, loss, optimizer):
    """As DeepSpeed does, it gives the script's optimizer a master in place of the weights."""
    master = parameters_to_vector(model.parameters()).detach()
    optimizer.param_groups[0]["params"] = [master]
    for _ in range(5):
        model.zero_grad()
        loss().backward()
        master.grad = parameters_to_vector(p.grad for p in model.parameters())
        optimizer.step()
        vector_to_parameters(master.clone(), model.parameters())


def through_an_optimizer(model, loss, optimizer):
    for _ in range(5):
        optimizer.zero_grad()
        loss().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


def through_meta(model):
    state, device = copy.deepcopy(model.state_dict()), model[0].weight.device
    model.to("meta").to_empty(device=device).load_state_dict(state)
    return model


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arrive", [None, copy.deepcopy, unpickled, assigned, through_meta, swapped]
)
@pytest.mark.parametrize(
    "update", [by_hand, by_autograd_grad, through_a_flat_copy, through_an_optimizer]
)
def test_it_trains_as_under_pytorchs_pruning(device, update, arrive):
    ours, theirs = pruned_and_pytorchs(device)
    ours, x = ours if arrive is None else arrive(ours), example(ours)
    before = ours[0].weight.detach().clone()
    for model in (ours, theirs):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        if model is ours and arrive is None and update is through_a_flat_copy:
            ASP.init_optimizer_for_pruning(optimizer)
        update(model, lambda model=model: model(x).square().mean(), optimizer)
    assert keeps_its_masks(ours)
    assert not torch.equal(ours[0].weight, before)
    assert_close(ours(x), theirs(x))


def test_backward_leaves_the_gradients_of_an_optimizer_that_asp_was_given(device):
    model = mlp(device)
    optimizer = torch.optim.SGD(model.parameters())
    ASP.prune_trained_model(model, optimizer)
    model(example(model)).square().sum().backward()
    assert model[0].weight.grad[~mask_of(model[0])].any()


@pytest.mark.parametrize(("first", "noticed"), [(0, 1), (70, 127)])
def test_compiled_training_that_moves_pruned_weights_is_refused(device, first, noticed):
    model = mlp(device)
    ASP.prune_trained_model(model)
    x, steps, compiled = example(model), [], torch.compile(model, backend="eager", fullgraph=True)

    def train():
        for step in range(200):
            compiled(x).sum().backward()
            steps.append(step)
            if step >= first:
                model[0].weight.data += 1e-3 * torch.randn_like(model[0].weight)

    with pytest.raises(gpumemd.Error, match=r"Linear.weight .* dense again.* after pruning"):
        train()
    assert len(steps) == noticed


def test_a_process_that_only_unpickles_a_model_keeps_its_masks(tmp_path):
    model, theirs = pruned_and_pytorchs("cpu")
    torch.save((model, example(model)), tmp_path / "model.pt")
    script = """if True:
        import torch
        model, x = torch.load("model.pt", weights_only=False)
        model(x).square().sum().backward()
        for p in model.parameters():
            p.data -= 0.01 * p.grad
        torch.save(model, "trained.pt")
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=tmp_path)
    trained = torch.load(tmp_path / "trained.pt", weights_only=False)
    assert keeps_its_masks(trained)
    theirs(x := example(model)).square().sum().backward()
    for p in theirs.parameters():
        p.data -= 0.01 * p.grad
    assert_close(trained(x), theirs(x))


def with_noise(model, x, mask_of_weight):
    """Langevin dynamics, which moves a weight whose gradient is zero. Returns the last output."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        model.zero_grad()
        model(x).square().mean().backward()
        for p in model.parameters():
            noise = torch.randn(p.shape, generator=generator)
            if isinstance(p, DTensor):
                noise = distribute_tensor(noise, p.device_mesh, p.placements)
            p.data -= (0.1 * p.grad + 0.01 * noise) * mask_of_weight(p)
    return model(x)


def sharded_by_hand(state, store):
    dist.init_process_group("gloo", f"file://{store}", rank=state["rank"], world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def fsdp2(model):
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)

    def tensor_parallel(model):
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    for shard in (fsdp2, tensor_parallel):
        torch.manual_seed(0)
        ours, plain = mlp(), mlp()
        ASP.prune_trained_model(ours)
        plain.load_state_dict(ours.state_dict(), strict=False)
        masks = {mine.weight.shape: mask_of(mine) for mine in ours[::2]}
        x = example(ours)
        shard(ours)
        expected = with_noise(plain, x, lambda p, masks=masks: masks.get(p.shape, 1))
        assert_close(with_noise(ours, x, lambda _: 1), expected)
        saved = ours.state_dict()
        for name, p in plain.named_parameters():
            assert_close(saved[name].full_tensor(), p)
        ours.zero_grad()
        ours(x).sum().backward()
        gradient = ours[0].weight.grad.full_tensor()
        assert gradient.any() and not gradient[~masks[gradient.shape]].any()
        torch.optim.SGD(ours.parameters()).step()


def test_dtensors_that_are_updated_by_hand_keep_their_masks(tmp_path):
    with Crew(2) as crew:
        crew.run(sharded_by_hand, tmp_path / "store")


def test_a_job_that_was_built_on_the_meta_device_masks_its_gradients(daemon, device):
    layer = torch.nn.Linear(16, 16, device="meta")
    model = torch.nn.Sequential(layer)
    ASP.init_model_for_pruning(model)

    def initialize(_model):
        layer.reset_parameters()
        mask_of(layer).fill_(True)

    with gpumemd.resume("job", model, None, initialize=initialize, device=device):
        ASP.compute_sparse_masks(model)
        model(torch.ones(16, device=device)).sum().backward()
        assert not mask_of(layer).all()
        assert torch.equal(layer.weight.grad, mask_of(layer).float())


def test_pruning_is_refused_while_a_sharded_optimizer_holds_gradients():
    models = [mlp(), mlp()]

    def body(comm):
        model = models[comm.rank]
        optimizer = DistributedFusedAdam(model.parameters(), process_group=comm)
        model(example(model)).sum().backward()
        with pytest.raises(gpumemd.Error, match="prune after the optimizer's step"):
            ASP.prune_trained_model(model, optimizer, example_inputs=example(model))
        assert model[0].weight.all()

    in_threads(2, body)
