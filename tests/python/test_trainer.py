"""gpumemd.Trainer: alone, on several ranks, under torchrun and in Ray."""

import copy
import datetime
import functools
import importlib.util
import inspect
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trainer_job
from ranks import Crew, in_threads
from trainer_job import batch, make_model

import gpumemd
from gpumemd.optimizers import DistributedFusedAdam, FusedAdam

CPU = {"device": "cpu"}


def test_alone_it_matches_the_reference(caplog):
    with caplog.at_level(logging.INFO, "gpumemd"):
        trainer = gpumemd.Trainer(CPU)
    assert "rank 0 of 1" in caplog.text
    flags = trainer.is_master, trainer.is_dist, trainer.is_mixed, trainer.is_ray
    assert flags == (True, False, False, False)
    (weights,) = trainer.run(trainer_job.train)
    assert weights == pytest.approx(trainer_job.reference(1), abs=1e-5)


def test_three_ranks_match_one_process_with_the_whole_batch():
    found = in_threads(3, lambda comm: trainer_job.train(gpumemd.Trainer(CPU, communicator=comm)))
    assert found[0] == found[1] == found[2] == pytest.approx(trainer_job.reference(3), abs=1e-5)


def train_on_a_gpu(state, directory):
    comm = gpumemd.create_communicator(rank=state["rank"], size=2, rendezvous=directory, timeout=60)
    with gpumemd.Trainer({"gpu_ids": [0, 0]}, communicator=comm) as trainer:
        assert "NCCL" in trainer.summary()
        assert trainer.reduce(torch.tensor(2.0 * comm.rank, device=trainer.device)) == 1
        weights = trainer_job.train(trainer)
        trainer.sync_devices()
    overflow_on_one_rank(comm, {"gpu_ids": [0, 0]}, FusedAdam)
    return weights


@pytest.mark.gpu
def test_two_ranks_on_nccl_match_one_process(tmp_path):
    with Crew(2) as crew:
        first, second = crew.run(train_on_a_gpu, tmp_path)
    assert first == second == pytest.approx(trainer_job.reference(2), abs=1e-4)


def overflow_on_one_rank(comm, config, make_optimizer):
    config = {**config, "mixed_precision": True, "precision": "float16", "lr_scaling": "none"}
    trainer = gpumemd.Trainer({**config, "loss_scaler": {"init_scale": 1024}}, communicator=comm)
    model = torch.nn.ParameterList([torch.ones(2, device=trainer.device)])
    trainer.prepare(model, make_optimizer(model.parameters(), lr=0.1, weight_decay=0))
    for gradient, weight in ((torch.inf if comm.rank == 1 else 1, 1), (1, 0.9)):
        trainer.backward((model[0] * gradient).sum())
        norm = trainer.clip_grad(10)
        trainer.step()
        assert model[0].tolist() == pytest.approx([weight] * 2)
        assert trainer.scaler.get_scale() == 512
    assert norm.item() == pytest.approx(2**0.5)


@pytest.mark.parametrize("kind", [torch.optim.Adam, FusedAdam, DistributedFusedAdam])
def test_an_overflow_on_one_rank_skips_the_step_on_all(kind):
    def body(comm):
        group = {"process_group": comm} if kind is DistributedFusedAdam else {}
        overflow_on_one_rank(comm, CPU, functools.partial(kind, **group))

    in_threads(2, body)


def test_a_sharded_optimizer_trains_as_an_unsharded_one():
    def train(comm, sharded):
        def make_optimizers(model, rate):
            if sharded:
                return DistributedFusedAdam(model.parameters(), rate, process_group=comm)
            return FusedAdam(model.parameters(), rate, weight_decay=0)

        return trainer_job.train(gpumemd.Trainer(CPU, communicator=comm), make_optimizers)

    for sharded, plain in in_threads(2, lambda comm: (train(comm, True), train(comm, False))):
        assert sharded == pytest.approx(plain, abs=1e-4)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_mixed_precision(precision, device):
    trainer = gpumemd.Trainer({"mixed_precision": True, "precision": precision, "device": device})
    model = torch.nn.Linear(4, 4)
    model = trainer.prepare(model, FusedAdam(model.parameters()))
    with trainer.autocast():
        output = model(torch.ones(4, device=trainer.device))
    assert trainer.is_mixed
    assert output.dtype == (torch.float16 if precision == "float16" else torch.bfloat16)
    trainer.backward(output.float().sum() / 1024)
    assert model.bias.grad[0] == (64 if precision == "float16" else 1 / 1024)


def test_optimizers_that_step_apart_share_one_scale():
    scaler = {"init_scale": 4, "growth_interval": 1}
    config = {**CPU, "mixed_precision": True, "precision": "float16", "loss_scaler": scaler}
    trainer = gpumemd.Trainer(config)
    model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    first, second = (torch.optim.SGD([weight], lr=1) for weight in model)
    trainer.prepare(model, [first, second])
    trainer.backward(model[0].sum() + model[1].sum())
    trainer.step(first)
    trainer.step(second)
    for weight, optimizer in zip(model, (first, second), strict=True):
        trainer.backward(weight.sum())
        trainer.step(optimizer)
    assert [weight.item() for weight in model] == [-2, -2]
    assert trainer.state_dict()["scaler"]["scale"] == 4 * 2**3


def scaled_pair(kind=torch.optim.SGD, **scaler):
    config = {**CPU, "mixed_precision": True, "precision": "float16"}
    trainer = gpumemd.Trainer({**config, "loss_scaler": {"init_scale": 4, **scaler}})
    model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizers = [kind([weight], lr=1) for weight in model]
    trainer.prepare(model, optimizers)
    return trainer, model, optimizers


@pytest.mark.parametrize("clips", [False, True])
def test_gradients_still_accumulating_follow_the_scale(clips):
    trainer, model, (first, _) = scaled_pair(growth_interval=1)
    trainer.backward(model[0].sum() + model[1].sum())
    if clips:
        trainer.clip_grad(9)
    trainer.step(first)
    trainer.backward(model[1].sum())
    trainer.step()
    assert [weight.item() for weight in model] == [-1, -2]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdam])
def test_optimizers_that_are_clipped_together_skip_together(kind):
    trainer, model, _ = scaled_pair(kind)
    trainer.backward(model[0].sum() * torch.nan + model[1].sum())
    trainer.clip_grad(1)
    trainer.step()
    assert [weight.item() for weight in model] == [0, 0]


def test_a_step_can_be_dropped_after_clipping():
    trainer, model, _ = scaled_pair()
    trainer.backward(model[0].sum() * torch.inf)
    assert trainer.clip_grad(1).isinf()
    trainer.zero_grad()
    trainer.backward(model[0].sum())
    trainer.step()
    assert (model[0].item(), trainer.scaler.get_scale()) == (-1, 2)


def test_ranks_may_use_different_models_and_heads_around_a_batch_norm():
    def body(comm):
        config = {**CPU, "lr_scaling": "none", "averaging": {"bucket_cap_mb": 1e-5}}
        trainer = gpumemd.Trainer(config, communicator=comm)
        norm = gpumemd.parallel.SyncBatchNorm(1)
        heads = [torch.nn.ParameterList([torch.ones(8)]) for _ in range(2)]
        optimizer = torch.optim.SGD([head[0] for head in heads], lr=1)
        for model in (norm, heads[0]):
            trainer.prepare(model)
        trainer.prepare(heads[1], optimizer)
        x = torch.full((2, 1), 2.0 + 10 * comm.rank, requires_grad=True)
        trainer.backward(norm(x).sum() + heads[comm.rank][0].sum() * (2, 20)[comm.rank])
        trainer.step()
        return [norm.running_mean.item(), heads[0][0][0].item(), heads[1][0][0].item()]

    assert in_threads(2, body) == [pytest.approx([0.7, 0, -9])] * 2


def test_a_sharded_optimizer_of_one_rank_is_refused_and_prepare_can_be_repeated():
    def body(comm):
        trainer, model = gpumemd.Trainer(CPU, communicator=comm), torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.bias], lr=1)
        with pytest.raises(ValueError, match=r"process_group=trainer\.communicator"):
            trainer.prepare(model, [optimizer, DistributedFusedAdam([model.weight])])
        trainer.prepare(model, optimizer)
        again = torch.optim.SGD([model.bias], lr=1)
        again.load_state_dict(optimizer.state_dict())
        gpumemd.Trainer(CPU, communicator=comm).prepare(torch.nn.Identity(), again)
        return [each.param_groups[0]["lr"] for each in (optimizer, again)]

    assert in_threads(2, body) == [[2, 2]] * 2


def test_the_master_switch_turns_everything_off(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    off = {"enabled": False, "mixed_precision": True, "ray": True, "min_world_size": 4}
    trainer = gpumemd.Trainer({**CPU, **off, "base_batch_size": 1})
    assert not (trainer.is_dist or trainer.is_mixed or trainer.is_ray)
    assert rate_after_prepare(trainer, 64) == 1


def rate_after_prepare(trainer, batch_size):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    trainer.prepare(model, optimizer, batch_size)
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("config", "rate"),
    [
        ({}, 2),
        ({"lr_scaling": "none"}, 1),
        ({"base_batch_size": 8}, 9),
        ({"base_batch_size": 8, "lr_scaling": "sqrt"}, 3),
    ],
)
def test_the_learning_rate_follows_the_rule(config, rate):
    def body(comm):
        trainer = gpumemd.Trainer({**CPU, **config}, communicator=comm)
        return rate_after_prepare(trainer, (32, 40)[comm.rank])

    assert in_threads(2, body) == [rate, rate]


def test_reduce():
    def body(comm):
        trainer = gpumemd.Trainer(CPU, communicator=comm)
        own = (0, 2.5)[comm.rank]
        assert [trainer.reduce(own, op) for op in ("mean", "sum", "min", "max")] == [
            1.25,
            2.5,
            0,
            2.5,
        ]
        assert trainer.reduce(2**60 + comm.rank, "sum") == 2**61 + 1
        assert trainer.reduce(torch.tensor([comm.rank])).tolist() == [0.5]
        assert trainer.reduce(torch.tensor([200], dtype=torch.uint8), "sum").tolist() == [400]
        half = torch.tensor(60000.0, dtype=torch.float16, requires_grad=True)
        assert trainer.reduce(half) == 60000
        both = [("a", comm.rank), ("b", (10, [True]))]
        assert trainer.reduce(dict(both[:: 1 - 2 * comm.rank]), "sum") == {"a": 1, "b": (20, [2])}
        with pytest.raises(ValueError, match="use one of mean"):
            trainer.reduce(1, "avg")
        trainer.barrier()
        trainer.sync_devices()

    in_threads(2, body)


def test_a_saved_state_goes_on_with_the_same_bits_and_loads_at_another_size(tmp_path):
    config = {**CPU, "mixed_precision": True, "precision": "float16"}

    def start(comm=None):
        trainer, model = gpumemd.Trainer(config, communicator=comm), make_model(0)
        optimizer = FusedAdam(model.parameters(), lr=0.01)
        return trainer, trainer.prepare(model, optimizer), optimizer

    def train(trainer, model, until):
        while trainer.steps < until:
            trainer.backward(model(batch(0, trainer.steps)).square().mean())
            trainer.step()

    trainer, model, _ = start()
    trainer.scaler.update(128.0)
    train(trainer, model, 2)
    torch.save(trainer.state_dict(), tmp_path / "state.pt")
    train(trainer, model, 4)
    successor, its_model, _ = start()
    successor.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert (successor.steps, successor.scaler.get_scale()) == (2, 128)
    train(successor, its_model, 4)
    torch.testing.assert_close(its_model.state_dict(), model.state_dict(), rtol=0, atol=0)

    def on_two_ranks(comm):
        trainer, _, optimizer = start(comm)
        trainer.load_state_dict(torch.load(tmp_path / "state.pt"))
        return optimizer.param_groups[0]["lr"]

    assert in_threads(2, on_two_ranks) == [0.02, 0.02]
    with pytest.raises(ValueError, match="prepare the same ones first"):
        gpumemd.Trainer(CPU).load_state_dict(trainer.state_dict())
    with pytest.raises(ValueError, match="no Trainer's state"):
        trainer.load_state_dict(model.state_dict())


def test_seed_and_anomaly_detection():
    draws = []
    with torch.autograd.set_detect_anomaly(False):
        for _ in range(2):
            trainer = gpumemd.Trainer({**CPU, "seed": 5, "detect_anomaly": True})
            draws.append(torch.rand(1).item())
        with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="nan values"):
            trainer.backward(torch.tensor(-1.0, requires_grad=True).sqrt())
    assert draws[0] == draws[1]


def test_the_machine_must_fit_the_config():
    with pytest.raises(gpumemd.Error, match="1 ranks, and min_world_size is 2"):
        gpumemd.Trainer({"min_world_size": 2})
    with pytest.raises(gpumemd.Error, match="needs GPU 99"):
        gpumemd.Trainer({"gpu_ids": [99]})
    with pytest.raises(ValueError, match=r"give it to prepare"):
        gpumemd.Trainer(CPU).step()


FILES = {
    "a.toml": '\ufeff# Ünï\r\nseed = 3\r\ndevice = "cpu"\r\n[averaging]\r\nbucket_cap_mb = 5\r\n',
    "b.JSON": '{"model": 1, "trainer": {"seed": 3, "averaging": {"bucket_cap_mb": 5}}}',
    "c.yaml": "seed: 3\ngpu_ids: null\naveraging:\n  bucket_cap_mb: 5\n",
}


@pytest.mark.parametrize("name", FILES)
def test_reads_a_file(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    trainer = gpumemd.Trainer(tmp_path / name)
    assert (trainer.config.seed, trainer.communicator.get_config("bucket_cap_mb")) == (3, 5)


def test_the_resume_table_takes_every_option_of_resume(tmp_path):
    table = {"name": "a", "fresh": False, "go_back": tmp_path, "changed": "keep", "ttl": 0.5}
    assert gpumemd.Trainer(CPU, resume=table).config.resume == table
    gpumemd.Trainer(CPU, resume={"name": "a", "ttl": datetime.timedelta(days=1)})
    for name, parameter in inspect.signature(gpumemd.resume).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not name.startswith("_"):
            gpumemd.Trainer(CPU, resume={"name": "a", name: parameter.default})


RESUME = '[resume]\nname = "a"\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "mixed_precison = true", "did you mean mixed_precision"),
        ("a.toml", 'distributed = "false"', "give true or false"),
        ("a.toml", "seed = true", "a whole number"),
        ("a.toml", "version = 2", "the only one"),
        ("a.toml", "seed = ", "a.toml.*not valid TOML"),
        ("a.toml", "", "has no settings"),
        ("a.toml", "seed = 1\n[trainer]", "outside the trainer table"),
        ("a.toml", 'device = "cpu"\ngpu_ids = [0]', "drop one"),
        ("a.toml", "[loss_scaler]\nscale = 1", "loss_scaler has a wrong setting"),
        ("a.toml", '[averaging]\nallreduce_grad_dtype = "int8"', "use float16"),
        ("a.toml", RESUME + 'fresh = "false"', "resume.fresh is 'false'; give true or false"),
        ("a.toml", RESUME + 'go_back = "False"', "without quotes"),
        ("a.toml", RESUME + "snapshot_evry = 5", "did you mean snapshot_every"),
        ("a.toml", RESUME + "copy_every = 0", "1 or more"),
        ("a.toml", RESUME + 'changed = "yes"', "one of apply, keep"),
        ("a.toml", RESUME + 'ttl = "1h"', "seconds, above zero"),
        ("a.toml", RESUME + 'snapshot = ""', "a file's path"),
        ("a.toml", RESUME + "allow_non_finite = [1]", "a tensor's name"),
        ("a.toml", '[resume]\nnmae = "a"', "did you mean name"),
        ("a.toml", 'resume = ""', "a job's name"),
        ("a.yaml", "resume: {name: 7}", "a job's name"),
        ("a.json", '{"seed": 1, "seed": 2}', "set 2 times"),
        ("a.json", "[1]", "give a table"),
        ("a.yaml", "seed: 1\nseed: 2", "set 2 times"),
        ("a.yaml", "gpu_ids: 0,1", "a list of GPU numbers"),
        ("a.ini", "", "format is unknown"),
    ],
)
def test_refuses_a_bad_file(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        gpumemd.Trainer(str(tmp_path / name))


def run_job(command, directory, **variables):
    command = [*command, Path(trainer_job.__file__), directory]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    ended = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    reports = json.loads((directory / "reports.json").read_text())
    assert [report["rank"] for report in reports] == [0, 1]
    assert reports[0]["weights"] == reports[1]["weights"]
    assert reports[0]["weights"] == pytest.approx(trainer_job.reference(2), abs=1e-5)
    assert reports[0]["draw before"] == reports[1]["draw before"]
    assert reports[0]["draw after"] != reports[1]["draw after"]
    return reports


def test_under_torchrun_it_forms_the_group_again_after_a_kill(tmp_path):
    (tmp_path / "trainer.toml").write_text('device = "cpu"\nseed = 1\nmin_world_size = 2')
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    reports = run_job([*torchrun, *local, "--max-restarts=1"], tmp_path)
    assert [(report["restart"], report["is_ray"]) for report in reports] == [("1", False)] * 2


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray: pip install ray")
def test_it_starts_ray_and_trains_in_actors(tmp_path):
    options = {"address": "local", "num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
    config = {"seed": 1, "ray": True, "ray_workers": 2, "ray_init": options}
    (tmp_path / "trainer.json").write_text(json.dumps({**CPU, **config}))
    # Without a cluster's file Ray asks the clouds' metadata services where it is, even with usage
    # statistics off; and with clusters enabled it finds its address by a route to the internet.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    reports = run_job(
        [sys.executable],
        tmp_path,
        HOME=str(tmp_path),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    assert all(report["is_ray"] for report in reports)
    assert "rank 1 gives up" in (tmp_path / "failure.txt").read_text()


def gan_trainer(config):
    trainer = gpumemd.Trainer({**CPU, **config})
    models = [torch.nn.Linear(2, 1) for _ in range(2)]
    optimizers = [FusedAdam(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        trainer.prepare(model, optimizer)
    return trainer, list(zip(models, optimizers, strict=True))


def test_a_body_with_two_optimizers_is_one_step():
    trainer, parts = gan_trainer({})
    bodies = 0
    for _ in trainer.batches(range(100), 5):
        bodies += 1
        for model, optimizer in parts:
            trainer.backward(model(torch.ones(2)).sum())
            trainer.step(optimizer)
    assert bodies == trainer.steps == 5


@pytest.mark.parametrize("config", [{}, {"resume": "place"}])
@pytest.mark.parametrize(("length", "expected"), [(4, [2, 3, 0]), (5, [0, 1, 2])])
def test_a_checkpoint_keeps_the_place_in_the_data(daemon, tmp_path, config, length, expected):
    def train(loader, steps, state=None):
        trainer, parts = gan_trainer(config)
        if state:
            trainer.load_state_dict(state)
        seen = []
        for item in trainer.batches(loader, steps):
            seen.append(item)
            trainer.backward(sum(model(torch.ones(2)).sum() for model, _ in parts))
            trainer.step()
        torch.save(trainer.state_dict(), tmp_path / "state")
        trainer.finish()
        return seen, torch.load(tmp_path / "state")

    _, state = train(range(4), 6)
    assert train(range(length), 9, state)[0] == expected


def test_a_loaded_checkpoint_replaces_the_job_only_with_go_back(daemon):
    def train(steps, state=None, **options):
        """Returns the step that it started at, and its state at the end."""
        trainer, parts = gan_trainer({"resume": {"name": "back", **options}})
        with trainer:
            if state:
                trainer.load_state_dict(state)
            trainer.start()
            first = trainer.steps
            for _ in trainer.batches(range(4), steps):
                trainer.backward(sum(model(torch.ones(2)).sum() for model, _ in parts))
                trainer.step()
            return first, copy.deepcopy(trainer.state_dict())

    _, early = train(2)
    assert train(5)[0] == 2
    with pytest.raises(ValueError, match="call load_state_dict first"):
        train(6, go_back=True)
    assert train(6, early)[0] == 5
    assert train(3, early, go_back=True)[0] == 2
    assert train(4)[0] == 3


def test_a_scheduler_that_would_undo_the_scaling_is_refused():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    _scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    trainer = gpumemd.Trainer({"base_batch_size": 4, "device": "cpu"})
    with pytest.raises(gpumemd.Error, match="make it afterwards"):
        trainer.prepare(model, optimizer, batch_size=8)
    trainer.prepare(model, optimizer, batch_size=4)
    assert optimizer.param_groups[0]["lr"] == 1


def test_an_optimizer_from_a_scheduled_runs_checkpoint_is_accepted():
    model = torch.nn.Linear(2, 2)
    earlier, optimizer = (torch.optim.SGD(model.parameters(), lr=1) for _ in range(2))
    _scheduler = torch.optim.lr_scheduler.LambdaLR(earlier, lambda _: 0.25)
    optimizer.load_state_dict(earlier.state_dict())
    trainer = gpumemd.Trainer({"base_batch_size": 4, "device": "cpu"})
    trainer.prepare(model, optimizer, batch_size=8)
    assert torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.25).get_last_lr() == [0.5]
