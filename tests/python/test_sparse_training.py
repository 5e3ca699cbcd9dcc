"""ASP with the fused optimizers, under gpumemd.resume, and on several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import Crew
from test_sparse_asp import example, is_two_of_four, mask_of, mlp, train

import gpumemd
from gpumemd import optimizers
from gpumemd.sparsity import ASP


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("rule", ["Adam", "SGD", "LAMB", "NovoGrad", "Adagrad"])
def test_pruned_gradients_reach_no_weight_master_moment_or_norm(device, rule):
    model = mlp(device).bfloat16()
    options = {"master_weights": True, "max_grad_norm": 1.0, "lr": 0.01}
    options |= {"momentum": 0.9} if rule == "SGD" else {}
    optimizer = getattr(optimizers, f"Fused{rule}")(model.parameters(), **options)
    train(model, optimizer)
    ASP.prune_trained_model(model, optimizer)
    for junk in (1e30, torch.inf, torch.nan):
        optimizer.zero_grad()
        for layer in model[::2]:
            layer.weight.grad = torch.ones_like(layer.weight).masked_fill(~mask_of(layer), junk)
        optimizer.step()
        assert float(optimizer.last_grad_norm) == pytest.approx((48 * 48 / 2) ** 0.5)
        assert not optimizer.last_step_skipped
    for layer in model[::2]:
        state = optimizer.state[layer.weight]
        assert torch.equal(state["master"] != 0, mask_of(layer))
        for tensor in (layer.weight, *state.values()):
            assert tensor.shape != layer.weight.shape or not tensor[~mask_of(layer)].any()


def test_masters_keep_their_low_bits_through_permutation_and_restoring(device):
    model = mlp(device).bfloat16()
    optimizer = optimizers.FusedAdam(model.parameters(), master_weights=True)
    train(model, optimizer)
    masters = optimizer.state[model[2].weight]["master"].clone()
    assert not torch.equal(masters, model[2].weight.float())
    ASP.prune_trained_model(
        model, optimizer, allow_recompute_mask=True, example_inputs=example(model)
    )
    kept = mask_of(model[2]).clone()
    ASP.restore_pruned_weights()
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, 1)
    now = optimizer.state[model[2].weight]["master"]
    assert torch.isin(now[kept], masters).all()
    assert torch.equal(now.bfloat16(), model[2].weight)
    assert torch.equal(now.bfloat16().sort().values, masters.bfloat16().sort().values)


@pytest.mark.parametrize("make", [torch.optim.AdamW, optimizers.FusedAdam])
def test_a_dense_runs_optimizer_state_does_not_undo_the_masks(device, make):
    model = mlp(device)
    optimizer = make(model.parameters())
    train(model, optimizer)
    dense = copy.deepcopy(optimizer.state_dict())
    ASP.prune_trained_model(model, optimizer)
    optimizer.load_state_dict(dense)
    train(model, optimizer)
    assert is_two_of_four(model[0].weight)
    assert is_two_of_four(optimizer.state[model[0].weight]["exp_avg"])


def job(device, prune_first=False):
    model = mlp(device)
    optimizer = optimizers.FusedAdam(model.parameters())
    ASP.init_model_for_pruning(model)
    ASP.init_optimizer_for_pruning(optimizer)
    if prune_first:
        ASP.compute_sparse_masks(model, example_inputs=example(model))
    return model, optimizer, gpumemd.resume("job", model, optimizer)


def commit_a_step(model, optimizer, run):
    train(model, optimizer, 1)
    run.commit()


@pytest.mark.parametrize("prune_first", [False, True])
def test_a_successor_goes_on_with_its_predecessors_masks(daemon, device, prune_first):
    model, optimizer, run = job(device, prune_first)
    with run:
        commit_a_step(model, optimizer, run)
        if not prune_first:
            ASP.compute_sparse_masks(model, example_inputs=example(model))
            run.commit()
        commit_a_step(model, optimizer, run)
        masks = [mask_of(layer).clone() for layer in model[::2]]
    model, optimizer, run = job(device, prune_first)
    with run:
        assert ASP.is_sparsity_enabled(model)
        commit_a_step(model, optimizer, run)
        for layer, mask in zip(model[::2], masks, strict=True):
            assert torch.equal(layer.weight != 0, mask)
            assert is_two_of_four(layer.weight)


@pytest.mark.parametrize("make", [torch.optim.AdamW, optimizers.FusedAdam])
def test_pruning_in_a_run_permutes_and_trains_as_it_does_without_one(daemon, device, make):
    def build():
        torch.manual_seed(0)
        model = mlp(device)
        optimizer = make(model.parameters())
        ASP.init_model_for_pruning(model)
        ASP.init_optimizer_for_pruning(optimizer)
        return model, optimizer

    def iterate(model, optimizer, step):
        torch.manual_seed(step)
        train(model, optimizer, 1)
        if step == 1:
            bias = model[0].bias.detach().clone()
            ASP.compute_sparse_masks(model, example_inputs=example(model))
            assert not torch.equal(model[0].bias, bias)

    plain, optimizer = build()
    for step in range(4):
        iterate(plain, optimizer, step)
    for steps in ([0, 1], [2], [3]):
        model, optimizer = build()
        with gpumemd.resume("job", model, optimizer) as run:
            for step in steps:
                assert run.step == step
                iterate(model, optimizer, step)
                run.commit()
            saved = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0)


def test_pruning_that_was_never_committed_leaves_no_trace(daemon, device):
    model, optimizer, run = job(device)
    commit_a_step(model, optimizer, run)
    run.protect()
    before = copy.deepcopy(model.state_dict())
    ASP.compute_sparse_masks(model, example_inputs=example(model))
    assert is_two_of_four(model[2].weight)
    run.abort()
    model, optimizer, run = job(device)
    with run:
        assert run.source == "host"
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def join(state, store):
    dist.init_process_group("gloo", f"file://{store}", rank=state["rank"], world_size=2)


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    with Crew(2) as ranks:
        ranks.run(join, tmp_path_factory.mktemp("ranks") / "store")
        yield ranks


def under_ddp(state):
    rank = state["rank"]
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    # Alone, one rank would search and the other would not.
    report = ASP.prune_trained_model(
        model, optimizer, seconds=[0.5, 0][rank], example_inputs=example(model)
    )
    versions = mask_of(model.module[2])._version
    for _ in range(2):
        model(torch.full((4, 32), rank + 1.0)).sum().backward()
        optimizer.step()
    assert mask_of(model.module[2])._version == versions
    assert is_two_of_four(model.module[2].weight)
    return report.layers["2.weight"].permuted, model.module[2].weight.tolist()


def test_ranks_agree_on_a_timed_search(crew):
    first, second = crew.run(under_ddp)
    assert first == second
    assert first[0]


def sharded(state, options):
    """Against the unsharded optimizer, through pruning and restoring in mid-training."""
    torch.manual_seed(0)
    model = mlp().to(torch.bfloat16 if options else torch.float32)
    twin, x = copy.deepcopy(model), torch.randn(8, 32).to(model[0].weight)
    ours = optimizers.DistributedFusedAdam(model.parameters(), **options)
    theirs = optimizers.FusedAdam(twin.parameters(), master_weights=True)
    for step in range(7):
        for net, optimizer in ((model, ours), (twin, theirs)):
            if step == 2:
                report = ASP.prune_trained_model(
                    net, optimizer, allow_recompute_mask=True, example_inputs=x
                )
                assert report.layers["2.weight"].permuted
            if step == 5:
                assert is_two_of_four(net[0].weight)
                ASP.restore_pruned_weights(net)
            net(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        ours.param_sync()
        torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
    assert model[2].weight.all()


@pytest.mark.parametrize(
    "options",
    [{}, {"store_params": True}, {"store_params": False, "store_param_remainders": True}],
)
def test_sharded_state_is_permuted_masked_and_restored(crew, options):
    crew.run(sharded, options)
