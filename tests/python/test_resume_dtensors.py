"""PyTorch's own ways to share a model under resume: FSDP2, tensor parallelism and DDP."""

import contextlib
import functools
import os

import loops
import pytest
import torch
import torch.distributed as dist
from loops import Script
from ranks import Crew
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gpumemd
from gpumemd._resume import abort_watch
from gpumemd.optimizers import FusedAdam

RULES = {
    "FusedAdam": functools.partial(FusedAdam, max_grad_norm=0.1),
    "AdamW": torch.optim.AdamW,
}


def join(state, store):
    dist.init_process_group("gloo", f"file://{store}", rank=state["rank"], world_size=4)
    state["grid"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    state["line"] = init_device_mesh("cpu", (4,))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Crew(4) as crew:
        crew.run(join, tmp_path_factory.mktemp("ranks") / "store")
        yield crew


def use_daemon(_, directory):
    os.environ["GPUMEMD_DIR"] = str(directory)


@pytest.fixture
def crew(ranks, daemon):
    ranks.run(use_daemon, daemon)
    return ranks


def layers():
    """Its rows do not divide evenly, and some ranks get none of the last layer's."""
    model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    return model


def script_of(model, rule, same_batches=False):
    optimizer = RULES[rule](model.parameters(), lr=0.1)

    def body(_):
        x = torch.randn(2, 9) + (0 if same_batches else dist.get_rank() / 3)
        optimizer.zero_grad()
        model(x).float().square().sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(x)  # Which leaves FSDP2's root gathered.

    return Script(model, optimizer, body)


def sharded(mesh, rule, _device="cpu"):
    model = layers()
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    script = script_of(model, rule)
    script.extra["average"] = average = {}
    weights, train = dict(model.named_parameters()), script.body

    def body(step):
        train(step)
        for name, weight in weights.items():
            average.setdefault(name, torch.zeros_like(weight)).lerp_(weight.detach(), 0.5)

    script.body = body
    return script


def check_fsdp(state, mesh, rule, folder):
    loops.check(functools.partial(sharded, state[mesh], rule), "cpu", folder)


@pytest.mark.parametrize(("mesh", "rule"), [("grid", "FusedAdam"), ("line", "AdamW")])
def test_fsdp2_has_the_same_bits(crew, tmp_path, mesh, rule):
    crew.run(check_fsdp, mesh, rule, tmp_path)


def check_unfinished_forward(state, is_interrupted, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    def script(_device, is_unfinished=True):
        model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 7), nn.Linear(7, 1))
        fully_shard([model[1], model[2]], mesh=state["line"], reshard_after_forward=False)
        fully_shard(model, mesh=state["line"])
        result = script_of(model, "AdamW")
        with torch.no_grad(), contextlib.suppress(KeyboardInterrupt):
            model(torch.ones(2, 9))
            if is_unfinished and is_interrupted:
                with model[0].register_forward_pre_hook(interrupt):
                    model(torch.ones(2, 9))
            elif is_unfinished:
                model[1](torch.ones(2, 7))
        return result

    expected = loops.without_resume(functools.partial(script, is_unfinished=False), "cpu")
    assert loops.with_resume(script, "cpu", folder)[:2] == (expected, expected)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_fsdp2_resumes_after_a_forward_that_has_not_ended(crew, tmp_path, is_interrupted):
    crew.run(check_unfinished_forward, is_interrupted, tmp_path)


def check_placement(state):
    script = loops.build(functools.partial(sharded, state["grid"], "AdamW"), "cpu")
    weight = script.model[0].weight
    with script.resume() as run:
        script.body(0)
        run.commit()
        moment = script.optimizer.state[weight]["exp_avg"]
        for name, tensor in ("weights/0.weight", weight), ("exp_avg/0.weight", moment):
            assert run.pool.tensor(name).data_ptr() == tensor.to_local().data_ptr()
        script.model(torch.ones(2, 9)).sum().backward()
        with pytest.raises(gpumemd.Error, match="accumulated across a commit"):
            script.optimizer.step()
    with torch.device("meta"):
        blank = sharded(state["grid"], "AdamW")
    with pytest.raises(gpumemd.InvalidArgumentError, match="to_empty"):
        blank.resume("blank")


def test_shards_and_their_state_lie_in_the_pool(crew):
    crew.run(check_placement)


def check_resharding(state, folder):
    def unsharded():
        script = script_of(layers(), "AdamW")
        script.extra["average"] = {}
        return script

    script = sharded(state["line"], "AdamW")
    for number, make in enumerate([functools.partial(sharded, state["grid"], "AdamW"), unsharded]):
        with script.resume(f"from{number}") as run:
            script.body(0)
            run.commit()
            run.snapshot(folder / "file").wait()
        expected, script = script.outcome(), make()
        with script.resume(f"to{number}", fallback=folder / "file"):
            assert script.outcome() == expected


def test_a_snapshot_is_sharded_for_the_present_mesh(crew, tmp_path):
    crew.run(check_resharding, tmp_path)


def leave_sharded_job(state):
    script = loops.build(functools.partial(sharded, state["line"], "AdamW"), "cpu")
    with script.resume() as run:
        script.body(0)
        run.commit()
    weights = script.model.state_dict().items()
    return loops.bits_of({name: each.full_tensor().bfloat16() for name, each in weights})


def test_an_evaluator_of_another_dtype_gets_whole_weights(crew):
    expected, evaluator = crew.run(leave_sharded_job)[0], layers().bfloat16()
    assert gpumemd.copy_weights("job", evaluator) == 1
    assert loops.bits_of(evaluator.state_dict()) == expected


def check_tensor_parallel(state, folder):
    def script(_device):
        model = nn.Sequential(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 3))
        parallelize_module(model, state["line"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return script_of(model, "AdamW", same_batches=True)

    loops.check(script, "cpu", folder)


def test_tensor_parallelism_has_the_same_bits(crew, tmp_path):
    crew.run(check_tensor_parallel, tmp_path)


def check_local_experts(state, folder):
    def script(_device):
        model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 7), nn.Linear(7, 1))
        for layer in (model[0], model[2]):
            fully_shard(layer, mesh=state["line"])
        model[1].weight.detach().add_(dist.get_rank())  # Its bias starts the same on all ranks.
        return script_of(model, "AdamW")

    loops.check(script, "cpu", folder)


def test_plain_weights_that_differ_by_rank_come_back_beside_shards(crew, tmp_path):
    crew.run(check_local_experts, tmp_path)


def check_abort(_):
    events, library = [], gpumemd._native.library
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.ProcessGroup, "abort", lambda _: events.append("abort"))
        patch.setattr(library, "gpumemd_poison_runs", events.append)
        stop = abort_watch.start(torch.device("cuda:3"), ranks=4)
        dist.group.WORLD.abort()
        stop()
    assert events == [b"cuda:3", "abort"]


def test_a_scripts_own_abort_first_poisons_the_queued_commits(crew):
    crew.run(check_abort)


def check_ddp(_, folder):
    def script(_device):
        return script_of(nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=1e-4), "AdamW")

    loops.check(script, "cpu", folder)
    # The control: without the replay of the buckets' order, a successor sums in another order.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpumemd._resume.ddp_buckets.BucketOrder.replay", lambda *_: None)
        gpumemd.resume("broken", nn.Module(), fresh=True).finish()
        (folder / "control").mkdir(exist_ok=True)
        found = loops.with_resume(script, "cpu", folder / "control")[0]
    assert found != loops.without_resume(script, "cpu")


def check_power_sgd(_, folder):
    def script(_device):
        model = nn.parallel.DistributedDataParallel(layers())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        made = script_of(model, "AdamW")
        made.probe = lambda: (state.iter, state.error_dict, state.q_memory_dict)
        return made

    loops.check(script, "cpu", folder)
    model = nn.parallel.DistributedDataParallel(layers())
    with gpumemd.resume("late", model) as run:
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
        with pytest.raises(gpumemd.Error, match=r"register_comm_hook before gpumemd\.resume"):
            run.commit()


def test_the_state_of_a_communication_hook_comes_back(crew, tmp_path):
    crew.run(check_power_sgd, tmp_path)


def test_ddp_has_the_same_bits_although_it_regroups_its_buckets(crew, tmp_path):
    crew.run(check_ddp, tmp_path)
