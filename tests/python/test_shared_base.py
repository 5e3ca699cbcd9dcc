"""LoRA jobs under resume, whose frozen base lies in a shared pool."""

import gc
import os
import signal

import pytest
import torch
from node_harness import MIB
from safetensors.torch import load_file, save_file
from snapshot_jobs import control, pools

import gpumemd
from gpumemd import _shared

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from pretrained_models import CAUSAL, Forks, save_tiny, shared  # noqa: E402

pytestmark = pytest.mark.usefixtures("daemon")

STEPS = 6
VOCABULARY = 200_000  # For a base of 24 MiB.


@pytest.fixture(scope="module")
def forks():
    with Forks() as process:
        yield process


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"), vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def other_base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("other"), seed=1, vocab_size=VOCABULARY)


class Lora:
    def __init__(self, folder, device, seed=0, private=False):
        model = CAUSAL.from_pretrained(folder).to(device) if private else shared(folder, device)
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
        self.model = peft.get_peft_model(model, config).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.forward = self.model

    def resume(self, name="job", **options):
        return gpumemd.resume(name, self.model, self.optimizer, **options)

    def update(self):
        tokens = torch.randint(VOCABULARY, (1, 4)).to(self.model.device)
        self.optimizer.zero_grad()
        self.forward(tokens, labels=tokens).loss.backward()
        self.optimizer.step()

    def train(self, run, until=STEPS):
        while run.step < until:
            self.update()
            run.commit()

    def result(self):
        return [p.tolist() for p in self.model.parameters() if p.requires_grad]

    def is_shared(self):
        return _shared.source_of(self.model.get_input_embeddings().weight) is not None


def unbroken(folder, device, seed=0):
    """With neither gpumemd's loading nor its resume."""
    job = Lora(folder, device, seed, private=True)
    for _ in range(STEPS):
        job.update()
    return job.result()


def delete_base():
    gc.collect()
    control("delete", *(name for name in pools() if name.startswith("huggingface/")))


def live(folder, device, seed, death):
    job = Lora(folder, device, seed)
    run = job.resume(f"job{seed}", copy_every=1)
    found = run.step, run.source
    job.train(run, 3 if death else STEPS)
    if death:
        run.protect()
        if death == "torn":
            job.update()
            job.result()
        os.kill(os.getpid(), signal.SIGKILL)
    run.close()
    return found, job.is_shared(), job.result()


def test_killed_jobs_share_one_base_and_load_it_again(forks, base, device):
    deaths = forks.run(live, (base, device, 0, "clean"), (base, device, 1, "torn"))
    assert deaths == [-signal.SIGKILL] * 2
    sizes = {name: int(pool["sizeBytes"]) for name, pool in pools().items()}
    assert [name[:17] for name, size in sizes.items() if size > 12 * MIB] == ["huggingface/llama"]
    delete_base()
    for path in os.scandir(base):  # So that the new pool has another name.
        os.utime(path)
    assert forks.run(live, *((base, device, seed, None) for seed in (0, 1))) == [
        ((3, source), True, unbroken(base, device, seed))
        for seed, source in enumerate(["live", "host"])
    ]


def leave_a_job(base, device, **options):
    job = Lora(base, device)
    with job.resume(**options) as run:
        job.train(run, 3)


def test_a_successor_with_another_base_is_refused_and_loses_nothing(base, other_base, device):
    leave_a_job(base, device)
    with pytest.raises(gpumemd.Error, match="weight' is shared, and has other values"):
        Lora(other_base, device).resume()
    with pytest.raises(gpumemd.Error, match=r"no copy of .*from_pretrained"):
        Lora(base, device, private=True).resume()
    job = Lora(base, device)
    with job.resume() as run:
        assert run.step == 3
        job.train(run)
    assert job.result() == unbroken(base, device)


@pytest.mark.parametrize("writer", ["job", "job without host copies", "successor", "gpumemctl"])
def test_a_snapshot_holds_the_base_whole(base, other_base, device, tmp_path, writer):
    path = tmp_path / "job.safetensors"
    if writer.startswith("job"):
        leave_a_job(base, device, snapshot=path, snapshot_every=3, host_copies=writer == "job")
    else:
        leave_a_job(base, device)
    if writer == "successor":
        with Lora(base, device).resume() as run:
            run.snapshot(path).wait()
    elif writer == "gpumemctl":
        control("snapshot", "job", path)
    saved = load_file(path)
    for name, weight in Lora(base, "cpu", private=True).model.named_parameters():
        assert weight.requires_grad or torch.equal(saved[name], weight)

    expected = unbroken(base, device)
    with pytest.raises(gpumemd.Error, match=r"other values of .* than the shared pool"):
        Lora(other_base, device).resume("refused", fallback=path)
    # The file alone gives a job with weights of its own the right base.
    for name, job in ("shares", Lora(base, device)), ("own", Lora(other_base, device, 0, True)):
        with job.resume(name, fallback=path) as run:
            assert run.step == 3
            job.train(run)
            assert (job.result(), job.is_shared()) == (expected, name == "shares")


def test_an_outsider_reads_the_base_from_its_pool(base, other_base, device, tmp_path):
    leave_a_job(base, device)
    own = Lora(other_base, device, private=True)
    assert gpumemd.copy_weights("job", own.model) == 3
    sharing = Lora(base, device)
    with pytest.raises(gpumemd.Error, match="pass a dict of the trained tensors"):
        gpumemd.copy_weights("job", sharing.model)
    adapters = {n: p for n, p in sharing.model.named_parameters() if p.requires_grad}
    gpumemd.copy_weights("job", adapters)
    torch.testing.assert_close(own.model.state_dict(), sharing.model.state_dict(), rtol=0, atol=0)
    del sharing
    delete_base()
    assert "must be loaded on this node" in control("snapshot", "job", tmp_path / "f", status=1)
    assert gpumemd.copy_weights("job", adapters) == 3


def test_a_layer_that_is_unshared_midway_becomes_the_jobs_own(base, device):
    def train(job, run, until):
        for step in range(0 if run is None else run.step, until):
            if step == 2:
                gpumemd.unshare(job.model.model.model.layers[1].mlp).requires_grad_()
            job.update()
            if run is not None:
                run.commit()
        return job.result()

    job = Lora(base, device)
    with job.resume() as run:
        train(job, run, 4)
    job = Lora(base, device)
    with job.resume() as run:
        result = train(job, run, STEPS)
        assert job.is_shared()
    assert result == train(Lora(base, device, private=True), None, STEPS)


def rank_main(rank, store, folder, until, private=False):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    job = Lora(folder, "cpu", rank, private)
    gpumemd.create_communicator().broadcast_parameters(job.model)
    job.forward = torch.nn.parallel.DistributedDataParallel(job.model)
    with job.resume("private" if private else "job") as run:
        job.train(run, until)
    return job.result()


def wrap_in_ddp(rank, store, folder):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    try:
        torch.nn.parallel.DistributedDataParallel(Lora(folder, "cpu").model)
    except RuntimeError as error:
        return str(error)


def test_ranks_compare_a_shared_base_where_they_would_overwrite_it(
    forks, base, other_base, tmp_path
):
    def launch(store, *rest):
        return forks.run(rank_main, *((rank, tmp_path / store, base, *rest) for rank in (0, 1)))

    launch("first", 3)
    assert launch("second", STEPS) == launch("reference", STEPS, True)
    errors = forks.run(wrap_in_ddp, (0, tmp_path / "odd", base), (1, tmp_path / "odd", other_base))
    assert "load one model on all ranks" in errors[1]


def forward_with_shared_buffers(rank, store, path):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    frozen = torch.nn.BatchNorm1d(4).eval().requires_grad_(False)
    frozen.load_state_dict(gpumemd.load("norm", path, "cpu").tensors(), assign=True)
    model = torch.nn.Sequential(frozen, torch.nn.Linear(4, 1))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    model.register_buffer("own", torch.tensor(rank + 5.0))
    wrapped(torch.ones(2, 4)).sum().backward()
    return model.own.item()


def test_ddp_broadcasts_only_the_buffers_that_are_not_shared(forks, tmp_path):
    save_file(torch.nn.BatchNorm1d(4).state_dict(), path := tmp_path / "norm.safetensors")
    calls = ((rank, tmp_path / "store", path) for rank in (0, 1))
    assert forks.run(forward_with_shared_buffers, *calls) == [5, 5]


def test_the_trainer_goes_on_with_a_shared_base(base, tmp_path):
    def train(folder, private, stop_at=None):
        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == stop_at:
                    raise KeyboardInterrupt

        job = Lora(base, "cpu", private=private)
        rows = [{"input_ids": [i, 5, 7], "labels": [i, 5, 7]} for i in range(8)]
        arguments = transformers.TrainingArguments(
            tmp_path / folder, 2, max_steps=4, use_cpu=True, save_strategy="no", report_to=[]
        )
        trainer = transformers.Trainer(job.model, arguments, train_dataset=rows, callbacks=[Stop])
        if not private:
            attached = gpumemd.huggingface.attach(trainer, "job")
        try:
            trainer.train()
        except KeyboardInterrupt:
            return attached.run.abort()
        assert private or (attached.run.resumed and job.is_shared())
        return job.result()

    train("out", False, stop_at=2)
    assert train("out", False) == train("reference", True)


def use_native_code(rank, store, folder, case):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    job = Lora(folder, "cpu")
    weight, optimizers = job.model.get_input_embeddings().weight, gpumemd.optimizers
    weight.requires_grad_(case == "thawed")
    try:
        if case == "collective":
            gpumemd.create_communicator().all_reduce(weight.data)
        elif case == "scale":
            gpumemd.multi_tensor.scale([weight], 2)
        elif case == "mask":
            mask = torch.zeros(weight.numel() // 8, dtype=torch.uint8)
            optimizers.FusedAdam([weight]).set_masks({weight: mask})
        else:
            job.optimizer = optimizers.DistributedFusedAdam(job.model.parameters())
            job.update()
    except gpumemd.Error as error:
        return "refused" if "gpumemd.unshare" in str(error) else str(error)
    return "shared" if job.is_shared() else "copied"


@pytest.mark.parametrize("case", ["frozen", "thawed", "collective", "scale", "mask"])
def test_native_code_does_not_write_to_a_shared_weight(forks, base, tmp_path, case):
    results = forks.run(use_native_code, *((n, tmp_path / "store", base, case) for n in (0, 1)))
    assert results == ["shared" if case == "frozen" else "refused"] * 2
