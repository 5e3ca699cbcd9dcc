"""What a snapshot costs training, and how fast it comes back, beside the usual checkpoints."""

import gc
import io
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Bench, private_daemon
from safetensors.torch import load_file

import gpumemd
from gpumemd.optimizers import FusedAdam

ROUNDS = 3


def _build(bench: Bench) -> tuple[torch.nn.Module, FusedAdam]:
    model = bench.model(device="meta")
    return model, FusedAdam(model.parameters())


def _initialize(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.normal_()


class _Trainer:
    """Does nothing but update, so that no forward pass hides a delay."""

    def __init__(self, bench: Bench, group: gpumemd.Communicator | None = None) -> None:
        self._bench, self._group = bench, group
        self.model, self.optimizer = _build(bench)
        self.run = gpumemd.resume(
            "bench",
            self.model,
            self.optimizer,
            device=bench.device,
            initialize=_initialize,
            group=group,
        )
        self._gradients = [(p, torch.randn_like(p)) for p in self.model.parameters()]
        self._usual = bench.time(self._step)
        bench.report("a step that only updates", self._usual, "ms")

    def _step(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        self.optimizer.step()
        self.run.commit()

    def report_delay(self, name: str, busy: Callable[[], bool]) -> None:
        """`busy` is timed too, since the call that finds a snapshot done frees its GPU memory."""
        delays: list[float] = []
        going = True

        def step() -> None:
            nonlocal going
            self._step()
            going = busy()

        while going:
            delays.append(self._bench.once(step) - self._usual)
            if self._group is not None:  # Ranks must take the same number of steps.
                going = any(self._group.all_gather_object(going))
        note = f"median {statistics.median(delays):+.2f} ms, of {len(delays)} steps"
        self._bench.report(name, max(delays), "ms", note)

    def report_snapshot(self, path: Path, staging: str, note: str = "") -> None:
        """The pause lasts until the training stream is free; the write has streams of its own."""
        bench = self._bench
        self._step()  # So that ranks start together.
        bench.synchronize()
        start = time.perf_counter()
        snapshot = self.run.snapshot(path, staging=staging)
        returned = (time.perf_counter() - start) * 1e3
        if bench.device == "cuda":
            torch.cuda.current_stream().synchronize()
        paused = (time.perf_counter() - start) * 1e3
        note = f"{returned:.1f} ms in the call{note}"
        bench.report(
            f"pause of run.snapshot, through {snapshot.staging} memory", paused, "ms", note
        )
        self.report_delay(
            "  longest delay of a step, with the freeing", lambda: not snapshot.done()
        )
        snapshot.wait()
        bench.report("  until the file is on disk", time.perf_counter() - start, "s")


def _time_loading(bench: Bench, load: Callable[[], object]) -> float:
    kept = []
    milliseconds = bench.once(lambda: kept.append(load()))
    kept.clear()
    gc.collect()
    torch.cuda.empty_cache()
    return milliseconds


def _report_restore(bench: Bench, path: Path) -> None:
    def load_safetensors() -> object:
        tensors = load_file(path, bench.device)
        # On the host it only maps the file.
        return {k: v.clone() for k, v in tensors.items()} if bench.device == "cpu" else tensors

    def restore() -> float:
        resume = partial(gpumemd.resume, "restored", *_build(bench), device=bench.device)
        runs = []
        milliseconds = bench.once(lambda: runs.append(resume(fallback=path)))
        if runs[0].restored_from is None:
            raise RuntimeError("the snapshot was not used")
        runs[0].finish()
        return milliseconds

    peer = statistics.median(_time_loading(bench, load_safetensors) for _ in range(ROUNDS))
    bench.report("safetensors' load_file", peer, "ms")
    ours = statistics.median(restore() for _ in range(ROUNDS))
    bench.report("resume from the snapshot, checksums included", ours, "ms", f"{peer / ours:.1f}x")


def _report_pinned(bench: Bench, trainer: _Trainer, path: Path) -> None:
    source = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    copy = bench.time(lambda: pinned.copy_(source)) * path.stat().st_size / source.nbytes
    bench.report("one copy of that size to pinned memory", copy, "ms")
    trainer.report_snapshot(path, "host", ", with the pinning")
    trainer.report_snapshot(path, "host")


def _report_outsiders(bench: Bench, trainer: _Trainer, path: Path) -> None:
    into = {name: torch.empty_like(weight) for name, weight in trainer.model.named_parameters()}
    bench.report("copy_weights", bench.time(partial(gpumemd.copy_weights, "bench", into)), "ms")
    command = ["gpumemctl", "snapshot", "bench", str(path)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as writer:
        trainer.report_delay("longest delay by gpumemctl snapshot", lambda: writer.poll() is None)
        errors = writer.communicate()[1]
    if writer.returncode != 0:
        raise RuntimeError(errors.decode())


def measure(bench: Bench) -> None:
    with private_daemon(), tempfile.TemporaryDirectory(prefix="gpumemd-bench-") as folder:
        path, checkpoint = Path(folder, "job.safetensors"), Path(folder, "job.pt")
        trainer = _Trainer(bench)
        trainer.report_snapshot(path, "auto")
        bench.report("the file", path.stat().st_size / 1e9, "GB")
        _report_restore(bench, path)
        if bench.device == "cuda":
            _report_pinned(bench, trainer, path)
        _report_outsiders(bench, trainer, path)
        state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        saving = bench.once(partial(torch.save, state, checkpoint))
        bench.report("pause of torch.save, which does not sync", saving, "ms")
        bench.report("torch.load", _time_loading(bench, partial(torch.load, checkpoint)), "ms")
        trainer.run.finish()


def _replica(rank: int, device: str, folder: str, rows: Any) -> None:
    logging.getLogger("gpumemd").setLevel(logging.WARNING)
    if rank != 0:
        sys.stdout = io.StringIO()
    if device == "cuda" and torch.cuda.device_count() > 1:
        torch.cuda.set_device(rank)
    else:  # NCCL lets ranks share a GPU only if it takes them for two nodes.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    bench = Bench(device, "snapshot-ranks")
    with gpumemd.create_communicator(rank=rank, size=2, rendezvous=folder) as group:
        trainer = _Trainer(bench, group)
        for note in ", the first", "":
            trainer.report_snapshot(Path(folder, "job.safetensors"), "auto", note)
        trainer.run.finish()
    if rank == 0:
        rows.put(bench.rows)


def measure_ranks(bench: Bench) -> None:
    """Two replicas, which compare their tensors and then copy half each."""
    rows = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with private_daemon(), tempfile.TemporaryDirectory(prefix="gpumemd-bench-") as folder:
        torch.multiprocessing.spawn(_replica, (bench.device, folder, rows), nprocs=2)
    bench.rows += rows.get()


SECTIONS = {"snapshot": measure, "snapshot-ranks": measure_ranks}
