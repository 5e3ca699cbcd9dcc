"""What every rank of a sharded optimizer must see. Each case takes a communicator and a device.

Ranks may be threads, so nothing here uses the global generator.
"""

import contextlib
import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam, LossScaler
from gpumemd.parallel import SyncBatchNorm

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHAPES = [(3,), (16, 16), (0,), (), (7, 5, 2, 3), (1300,), (1,)]
SMALL_BUCKETS = {"bucket_cap_mb": 3000 / 2**20}
REMAINDERS = {"store_params": False, "store_param_remainders": True}
EXACTLY = {"rtol": 0, "atol": 0}


def generator(*seeds):
    return torch.Generator().manual_seed(hash(seeds) % 2**31)


def parameters(device, dtypes=(F32,)):
    values = [torch.randn(shape, generator=generator(i)) for i, shape in enumerate(SHAPES)]
    values[4] = values[4].contiguous(memory_format=torch.channels_last)
    return [nn.Parameter(v.to(device, dtypes[i % len(dtypes)])) for i, v in enumerate(values)]


def groups(ps):
    return [{"params": ps[::2], "lr": 0.02}, {"params": ps[1::2], "weight_decay": 0.1}]


def gradient(p, *seeds):
    """Eighths, whose sums are exact in every dtype and order."""
    return (torch.randint(-8, 9, p.shape, generator=generator(p.numel(), *seeds)) / 8).to(p)


def has_values(p):
    """Whether its `grad` takes memory."""
    return p.grad is not None and p.grad.data_ptr() != 0


def backward(ps, rank, step, scale=lambda loss: loss):
    scale(sum((p * gradient(p, rank, step)).sum().float() for p in ps)).backward()


def train(optimizer, ps, ranks, steps):
    """An unsharded optimizer takes every rank's gradients, and a sharded one its own."""
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            backward(ps, rank, step)
        optimizer.step()


def summing(comm, ps, **options):
    options = {**SMALL_BUCKETS, "average_grad_sync": False, "lr": 0.01, **options}
    return DistributedFusedAdam(groups(ps), process_group=comm, **options)


def unsharded(ps, **options):
    return FusedAdam(groups(ps), lr=0.01, master_weights=True, **options)


def states(optimizer):
    saved = optimizer.state_dict()["state"]
    return {i: {key: value.cpu() for key, value in state.items()} for i, state in saved.items()}


def assert_same_state(ours, theirs, **tolerance):
    ours, theirs = states(ours), states(theirs)
    for i, state in theirs.items():
        if state["exp_avg"].numel():
            assert_close(ours[i], state, **(tolerance or EXACTLY))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def every_buffering_gives_the_unsharded_bits(comm, device):
    for dtypes, options in [
        ((F32,), {}),
        ((F32,), {"bucket_cap_mb": 100, "overlap_grad_sync": False, "grad_sync_dtype": BF16}),
        ((BF16, F32, F16), {"pipeline_size": 1, "overlap_param_sync": True}),
        ((BF16, F32), {"contiguous_param_buffer": True, "overlap_param_sync": True}),
        ((F16,), {"contiguous_grad_buffer": True, "grad_sync_dtype": F16}),
    ]:
        ours, theirs = parameters(device, dtypes), parameters(device, dtypes)
        sharded, whole = summing(comm, ours, **options), unsharded(theirs)
        train(sharded, ours, [comm.rank], range(3))
        train(whole, theirs, range(comm.size), range(3))
        assert_close(ours, theirs, **EXACTLY)
        assert_same_state(sharded, whole)


def network(device, seed):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, device=device)
    for i, p in enumerate(model.parameters()):
        p.detach().copy_(torch.randn(p.shape, generator=generator(seed, i)) / 3)
    return model


def a_model_trains_as_with_pytorch_on_the_whole_batch(comm, device):
    """Ranks start apart. Attention uses out_proj's weight without calling that module."""
    ours, theirs = network(device, seed=comm.rank), network(device, seed=0)
    options = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}
    sharding = {"process_group": comm, "overlap_param_sync": True, "bucket_cap_mb": 0.001}
    optimizers = [
        DistributedFusedAdam(ours.parameters(), **options, **sharding),
        torch.optim.AdamW(theirs.parameters(), **options),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    for step in range(4):
        x, y = torch.randn(2, comm.size, 2, 5, 8, generator=generator(step)).to(device)
        ours.zero_grad()
        theirs.zero_grad()
        nn.functional.mse_loss(ours(x[comm.rank]), y[comm.rank]).backward()
        nn.functional.mse_loss(theirs(x.flatten(0, 1)), y.flatten(0, 1)).backward()
        if comm.size > 1:
            assert not any(map(has_values, ours.parameters()))
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        assert_close(optimizers[0].clip_grad_norm(0.1), norm)
        assert optimizers[0].grad_norm().item() == pytest.approx(0.1, rel=1e-4)
        for each in (*optimizers, *schedules):
            each.step()
    assert_close(copy.deepcopy(ours).state_dict(), theirs.state_dict())
    assert {type(p) for p in ours.parameters()} == {nn.Parameter}


def gradients_accumulate_in_every_way(comm, device):
    for contiguous, greedy in ((False, False), (False, None), (True, True), (True, None)):
        ours, theirs = parameters(device), parameters(device)
        sharded, whole = summing(comm, ours, contiguous_grad_buffer=contiguous), unsharded(theirs)
        for step in range(2):
            backward(ours, comm.rank, -1)
            sharded.zero_grad()
            if greedy is None:
                backward(ours, comm.rank, 10 + step)
            else:
                with sharded.no_sync(greedy_grad_copy=greedy):
                    backward(ours, comm.rank, 10 + step)
                assert (not has_values(ours[0])) == (greedy and (step > 0 or comm.size > 1))
            backward(ours[1:], comm.rank, step)
            if step:
                sharded.grad_sync()
                assert contiguous or comm.size == 1 or not any(map(has_values, ours))
            sharded.step()
            whole.zero_grad()
            for rank in range(comm.size):
                backward(theirs, rank, 10 + step)
                backward(theirs[1:], rank, step)
            whole.step()
        assert_close(ours, theirs, **EXACTLY)


def a_weight_that_checkpointing_reaches_twice(comm, device):
    def twice(p, rank):
        x = gradient(p, rank).requires_grad_()
        inner = checkpoint(lambda x: (x * p).sum(), x, use_reentrant=True)
        (inner + (p * x.detach()).sum()).backward()

    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours), unsharded(theirs)
    sharded.init_params()
    twice(ours[5], comm.rank)
    for rank in range(comm.size):
        twice(theirs[5], rank)
    sharded.step()
    whole.step()
    assert_same_state(sharded, whole)


def gradients_written_into_the_buffer(comm, device):
    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours, contiguous_grad_buffer=True), unsharded(theirs)
    views = [sharded.grad_buffer_view(p) for p in ours]
    assert all(view.data_ptr() % 16 == 0 for view in views)
    ours[5].grad = views[5]
    for step in range(3):
        sharded.zero_grad(set_to_none=step != 1)
        assert (ours[4].grad is None) == (step == 0)
        views[0] += gradient(ours[0], comm.rank, step)
        backward(ours[1:], comm.rank, step)
        sharded.step()
        assert ours[5].grad is views[5]
    assert ours[4].grad.data_ptr() == views[4].data_ptr()
    train(whole, theirs, range(comm.size), range(3))
    assert_close(ours, theirs, **EXACTLY)


def unused_parameters_are_skipped_only_if_no_rank_used_them(comm, device):
    def used(ps, rank, step):
        return [p for i, p in enumerate(ps) if i != step and (i != 5 or rank == comm.size - 1)]

    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours), unsharded(theirs)
    for step in (3, 1, 4):
        sharded.zero_grad()
        whole.zero_grad()
        for rank in range(comm.size):
            if step != 4 or rank == 0:
                backward(used(theirs, rank, step), rank, step)
        if step != 4 or comm.rank == 0:
            backward(used(ours, comm.rank, step), comm.rank, step)
        sharded.step()
        whole.step()
    assert_close(ours, theirs, **EXACTLY)
    assert_same_state(sharded, whole)


def overflow_on_one_rank(comm, device):
    scalers = [LossScaler(1024.0), LossScaler(1024.0)]
    scalers += [torch.amp.GradScaler(device, init_scale=1024.0) for _ in range(2)]
    for scaler, unscales in zip(scalers, (False, True) * 2, strict=True):
        p = nn.Parameter(torch.ones(64, device=device))
        optimizer = DistributedFusedAdam([p], lr=0.1, process_group=comm)
        for overflows in (True, False):
            g = torch.ones(64, device=device)
            g[0] = math.inf if overflows and comm.rank == comm.size - 1 else 1
            optimizer.zero_grad()
            scaler.scale((p * g).sum()).backward()
            if unscales:
                optimizer.unscale_grads(grad_scaler=scaler)
                norm = optimizer.clip_grad_norm(1).item()
                assert norm == (math.inf if overflows else 8)
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 512
            assert optimizer.last_step_skipped.item() == overflows
            assert p.tolist() == pytest.approx([1 if overflows else 0.9] * 64)
        state = optimizer.state_dict()["state"][0]
        assert state["step"] == 1
        assert state["exp_avg"].tolist() == pytest.approx([0.1 / 8 if unscales else 0.1] * 64)


def norms_cover_all_ranks(comm, device):
    ours, theirs = parameters(device), parameters(device)
    sharded = summing(comm, ours, max_grad_norm=0.5)
    whole = unsharded(theirs, max_grad_norm=0.5)
    backward(ours, comm.rank, 0)
    for rank in range(comm.size):
        backward(theirs, rank, 0)
    assert_close(sharded.grad_norm(ours[1]), theirs[1].grad.norm())
    sharded.step()
    whole.step()
    assert_close(sharded.last_grad_norm, whole.last_grad_norm)
    assert_same_state(sharded, whole, rtol=1e-6, atol=0)


def bf16_remainders(comm, device):
    bits = torch.tensor([0x3F808000, 0x3F818000, 0x3F807FFF, -0x407F8000] * 9, dtype=torch.int32)
    p = nn.Parameter(torch.zeros(36, dtype=BF16, device=device))
    optimizer = DistributedFusedAdam([p], lr=0, process_group=comm, **REMAINDERS)
    saved = optimizer.state_dict()
    zeros = torch.zeros(36)
    saved["state"][0] = {"exp_avg": zeros, "exp_avg_sq": zeros, "master": bits.view(F32)}
    optimizer.load_state_dict(saved)
    p.sum().backward()
    optimizer.step()
    assert torch.equal(optimizer.state_dict()["state"][0]["master"].view(torch.int32), bits)

    ours, theirs = parameters(device, (BF16, F32)), parameters(device, (BF16, F32))
    sharded, whole = summing(comm, ours, **REMAINDERS), unsharded(theirs)
    train(sharded, ours, [comm.rank], range(3))
    train(whole, theirs, range(comm.size), range(3))
    assert_same_state(sharded, whole)


def narrow_wires_and_states(comm, device):
    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours, param_sync_dtype=BF16), unsharded(theirs)
    train(sharded, ours, [comm.rank], range(3))
    train(whole, theirs, range(comm.size), range(3))
    rounded = [p.to(BF16).float() for p in theirs] if comm.size > 1 else theirs
    assert_close(ours, rounded, **EXACTLY)

    # The second moments are near 1e-15, far below float16's range.
    options = {"dtype": F16, "grad_sync_dtype": F32, "param_sync_dtype": BF16, "eps": 1e-12}
    ours, theirs = parameters(device, (BF16,)), parameters(device, (BF16,))
    sharded = summing(comm, ours, with_scaled_states=True, **options)
    whole = unsharded(theirs, eps=1e-12)
    for optimizer, ps, ranks in ((sharded, ours, [comm.rank]), (whole, theirs, range(comm.size))):
        for step in range(3):
            optimizer.zero_grad()
            for rank in ranks:
                backward(ps, rank, step, lambda loss: loss / 2**20)
            optimizer.step()
    for mine, exact in zip(states(sharded).values(), states(whole).values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq", "master"):
            assert (mine[key] - exact[key]).norm() <= 2e-3 * exact[key].norm()
    again = summing(comm, parameters(device, (BF16,)), with_scaled_states=True, **options)
    again.load_state_dict(sharded.state_dict())
    assert_same_state(again, sharded)


def a_checkpoint_moves_between_world_sizes_and_optimizers(comm, device):
    dtypes, everyone = (BF16, F32), range(comm.size)
    straight = parameters(device, dtypes)
    train(unsharded(straight), straight, everyone, range(4))

    ps = parameters(device, dtypes)
    optimizer = summing(comm, ps)
    train(optimizer, ps, [comm.rank], [0])
    assert (optimizer.state_dict(gather_on_root=True) is None) == (comm.rank > 0)
    # Ranks 0 and 1 make one group, and the others another.
    with comm.split(comm.rank // 2) as part:
        for step, make, ranks in [
            (1, lambda ps: summing(part, ps, bucket_cap_mb=1), everyone[part.rank :: part.size]),
            (2, unsharded, everyone),
            (3, lambda ps: summing(comm, ps, contiguous_param_buffer=True), [comm.rank]),
        ]:
            weights, saved = saved_and_loaded(([p.detach() for p in ps], optimizer.state_dict()))
            ps = [nn.Parameter(weight) for weight in weights]
            optimizer = make(ps)
            optimizer.load_state_dict(saved)
            with optimizer.no_sync() if step == 1 else contextlib.nullcontext():
                for rank in ranks:
                    backward(ps, rank, step)
            optimizer.step()
    assert_close(saved_and_loaded([p.detach() for p in ps]), straight, **EXACTLY)


def pytorchs_and_apexs_checkpoints_load(comm, device):
    ours, theirs = parameters(device), parameters(device)
    adamw = torch.optim.AdamW(groups(theirs), lr=0.01, weight_decay=0)
    sharded = summing(comm, ours)
    train(sharded, ours, [comm.rank], range(2))
    train(adamw, theirs, range(comm.size), range(2))
    saved = copy.deepcopy(adamw.state_dict())
    adamw.load_state_dict(sharded.state_dict())
    sharded.load_state_dict(saved)
    train(sharded, ours, [comm.rank], [2])
    train(adamw, theirs, range(comm.size), [2])
    assert_close(ours, theirs)

    for state, p in zip(saved["state"].values(), sharded.parameters(), strict=True):
        state["param"] = p.detach()
        del state["step"]
    saved["state"]["step"] = 7
    sharded.load_state_dict({**saved, "format": 2})
    assert states(sharded)[0]["step"] == 7


def masks_hold(comm, device):
    for early in (True, False):
        ours, theirs = parameters(device, (BF16,)), parameters(device, (BF16,))
        sharded, whole = summing(comm, ours, max_grad_norm=1e3), unsharded(theirs)
        for optimizer, ps, ranks in (
            (sharded, ours, [comm.rank]),
            (whole, theirs, range(comm.size)),
        ):
            train(optimizer, ps, ranks, [] if early else [0])
            masks = {
                p: torch.randint(256, (-(-p.numel() // 8),), generator=generator(1)).byte()
                for p in (ps[1], ps[5])
            }
            optimizer.set_masks(masks)
            assert (ps[5] == 0).float().mean().item() == pytest.approx(0.5, abs=0.1)
            train(optimizer, ps, ranks, [1])
            optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
            optimizer.set_masks({ps[1]: None})
            train(optimizer, ps, ranks, [2])
        assert_close(ours, theirs, **EXACTLY)
        assert_same_state(sharded, whole)


def outside_changes_are_followed(comm, device):
    """Weights that are written, state that is edited, a group that is added, a thawed weight."""
    ours, theirs = parameters(device, (BF16,)), parameters(device, (BF16,))
    sharded = DistributedFusedAdam(
        [ours[0].requires_grad_(False), *ours[1:5]], process_group=comm, average_grad_sync=False
    )
    whole = FusedAdam([theirs[0].requires_grad_(False), *theirs[1:5]], master_weights=True)
    for optimizer, ps, ranks in ((sharded, ours, [comm.rank]), (whole, theirs, range(comm.size))):
        train(optimizer, ps[:5], ranks, [0])
        ps[4].detach().fill_(3)
        if optimizer is sharded:
            sharded.edit_state(ps[1], lambda _, whole: whole.copy_(whole.flip(0)))
        else:
            for key in ("master", "exp_avg", "exp_avg_sq"):
                whole.state[ps[1]][key].copy_(whole.state[ps[1]][key].flip(0))
        ps[1].detach().copy_(ps[1].flip(0))
        optimizer.add_param_group({"params": ps[5:], "lr": 0.1})
        train(optimizer, ps, ranks, [1])
        ps[0].requires_grad_()
        train(optimizer, ps, ranks, [2, 3])
    assert_close(ours, theirs, **EXACTLY)
    assert_same_state(sharded, whole)


def chosen_buckets_and_dtypes(comm, device):
    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours), unsharded(theirs)
    sharded.init_params_bucket(ours[:2], grad_sync_dtype=BF16)
    sharded.init_params(ours[6], dtype=BF16)
    sharded.init_param_buffer()
    assert ours[1].data_ptr() - ours[0].data_ptr() == 32
    train(sharded, ours, [comm.rank], range(2))
    train(whole, theirs, range(comm.size), range(2))
    assert_close(ours[:6], theirs[:6], **EXACTLY)
    moment = states(sharded)[3]["exp_avg_sq"]
    assert moment == moment.bfloat16() != states(whole)[3]["exp_avg_sq"]


def shards_by_replicas(comm, device):
    for shards in [n for n in (1, 2) if comm.size % n == 0]:
        with comm.split(comm.rank // shards) as row, comm.split(comm.rank % shards) as column:
            grid = {"distributed_process_group": row, "redundant_process_group": column}
            ours, theirs = parameters(device), parameters(device)
            sharded = summing(comm, ours, average_grad_sync=True, max_grad_norm=1, **grid)
            whole = unsharded(theirs, max_grad_norm=1)
            for step in range(2):
                sharded.zero_grad()
                whole.zero_grad()
                backward(ours[comm.rank :], comm.rank, step)
                for rank in range(comm.size):
                    backward(theirs[rank:], rank, step)
                for p in theirs:
                    p.grad /= comm.size
                sharded.step()
                whole.step()
                assert_close(sharded.last_grad_norm, whole.last_grad_norm)
            assert_close(ours, theirs, rtol=0, atol=1e-6)


def mistakes_raise_on_every_rank(comm, device):
    if comm.size == 1:
        return
    with pytest.raises(ValueError, match="ranks differ in their parameters"):
        DistributedFusedAdam([torch.ones(1 + comm.rank, device=device)], process_group=comm)
    with pytest.raises(ValueError, match="sharding options"):
        summing(comm, parameters(device), pipeline_size=1 + comm.rank).init_params()
    with pytest.raises(ValueError, match="make the groups a grid"):
        summing(comm, parameters(device), redundant_process_group=comm)
    with pytest.raises(ValueError, match="gathered in place"):
        summing(comm, parameters(device), param_sync_dtype=F16).init_param_buffer()

    ps, scaler = parameters(device), torch.amp.GradScaler(device)
    optimizer = summing(comm, ps)
    optimizer.init_params()
    backward(ps, 0, 0, scaler.scale)
    with pytest.raises(gpumemd.Error, match="unscale_grads"):
        scaler.unscale_(optimizer)


def batch_norms_share_the_group_with_a_head_that_one_rank_skips(comm, device):
    stem, head, extra = (nn.Parameter(torch.ones(n, device=device)) for n in (4, 256, 256))
    norm = SyncBatchNorm(4, process_group=comm, device=device)
    optimizer = DistributedFusedAdam(
        [stem, *norm.parameters(), head, extra], lr=0.1, process_group=comm, bucket_cap_mb=2**-11
    )
    for _ in range(3):
        loss = norm(torch.eye(4, device=device) * stem).square().mean() + head.sum()
        (loss + extra.sum() if comm.rank == 0 else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cat([head, extra]).tolist() == pytest.approx([0.7] * 512)


def a_float16_mean_does_not_overflow(comm, device):
    p, q = (nn.Parameter(torch.ones(64, device=device)) for _ in range(2))
    optimizer = DistributedFusedAdam([p, q], lr=0.1, process_group=comm)
    optimizer.init_params(p, grad_sync_dtype=F16)
    (40000 * p + 30000 * q).sum().backward()
    assert optimizer.grad_norm().item() == pytest.approx(8 * 50000, rel=2e-3)
    optimizer.step()
    assert torch.cat([p, q]).tolist() == pytest.approx([0.9] * 128)


def masters_of_rounded_weights_follow_outside_writes(comm, device):
    p = nn.Parameter(torch.ones(64, device=device))
    optimizer = DistributedFusedAdam([p], lr=0.1, process_group=comm, param_sync_dtype=BF16)
    for _ in range(2):
        p.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        p.detach()[::2] = 5
    p.sum().backward()
    optimizer.step()
    assert states(optimizer)[0].get("master", p).tolist() == pytest.approx([4.9, 0.7] * 32)


def a_late_no_sync_may_reach_one_rank_alone(comm, device):
    ours, theirs = parameters(device), parameters(device)
    sharded, whole = summing(comm, ours), unsharded(theirs)
    backward(ours, comm.rank, 0)
    with sharded.no_sync():
        if comm.rank == 0:
            backward(ours[:2], 0, 1)
    for rank in range(comm.size):
        backward(theirs, rank, 0)
    backward(theirs[:2], 0, 1)
    sharded.step()
    whole.step()
    assert_same_state(sharded, whole)


def resharding_refuses_to_lose_gradients(comm, device):
    ps = parameters(device)
    optimizer = summing(comm, ps, contiguous_grad_buffer=True)
    optimizer.init_params()
    with pytest.raises(gpumemd.Error, match="sharded already"):
        optimizer.init_params(ps[0], dtype=BF16)
    backward(ps, 0, 0)
    with pytest.raises(gpumemd.Error, match="drop the reduced gradients"):
        optimizer.add_param_group({"params": [torch.ones(1, device=device)]})
    optimizer.zero_grad()
    optimizer.grad_buffer_view(ps[0])
    with pytest.raises(gpumemd.Error, match="behind grad_buffer_view"):
        optimizer.init_param_buffer()


ALL = [
    every_buffering_gives_the_unsharded_bits,
    a_model_trains_as_with_pytorch_on_the_whole_batch,
    gradients_accumulate_in_every_way,
    a_weight_that_checkpointing_reaches_twice,
    gradients_written_into_the_buffer,
    unused_parameters_are_skipped_only_if_no_rank_used_them,
    overflow_on_one_rank,
    norms_cover_all_ranks,
    bf16_remainders,
    narrow_wires_and_states,
    a_checkpoint_moves_between_world_sizes_and_optimizers,
    pytorchs_and_apexs_checkpoints_load,
    masks_hold,
    outside_changes_are_followed,
    chosen_buckets_and_dtypes,
    shards_by_replicas,
    mistakes_raise_on_every_rank,
    batch_norms_share_the_group_with_a_head_that_one_rank_skips,
    a_float16_mean_does_not_overflow,
    masters_of_rounded_weights_follow_outside_writes,
    a_late_no_sync_may_reach_one_rank_alone,
    resharding_refuses_to_lose_gradients,
]
