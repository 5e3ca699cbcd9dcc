"""Getting weights and moments back: from a pool, and from a file in the page cache."""

import gc
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from harness import Bench, private_daemon

import gpumemd
from gpumemd.optimizers import FusedAdam

KINDS = ("weights", "exp_avg", "exp_avg_sq")


def time_loads(bench: Bench, state: dict[str, torch.Tensor]) -> tuple[float, float]:
    def load_safetensors(path: Path) -> None:
        loaded = safetensors.torch.load_file(path, device=bench.device)
        if bench.device == "cpu":  # There it only maps the file.
            for tensor in loaded.values():
                tensor.clone()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state"
        safetensors.torch.save_file(state, path)
        safe = min(bench.once(lambda: load_safetensors(path)) for _ in range(2))
        path.unlink()
        torch.save(state, path)
        pickled = min(bench.once(lambda: torch.load(path)) for _ in range(2))
    bench.report("safetensors load", safe, "ms")
    bench.report("torch.load", pickled, "ms")
    return safe, pickled


def time_resume(bench: Bench) -> float:
    model = bench.model(device="meta")
    optimizer = FusedAdam(model.parameters())
    runs = []
    gc.collect()
    ms = bench.once(
        lambda: runs.append(gpumemd.resume("bench", model, optimizer, device=bench.device))
    )
    assert runs[0].resumed
    runs[0].close()
    return ms


def create_job(bench: Bench) -> tuple[str, float, float]:
    """Returns the list of tensors for attach_bench, and the times of the loads."""
    model = bench.model()
    with gpumemd.resume("bench", model, FusedAdam(model.parameters())) as run:
        names = [f"{kind}/{name}" for name, _ in model.named_parameters() for kind in KINDS]
        state = {name: run.pool.tensor(name) for name in names}
        for tensor in state.values():
            tensor.normal_()
    bench.report("weights and moments", sum(t.nbytes for t in state.values()) / 1e9, "GB")
    listing = "".join(f"{name} {' '.join(map(str, t.shape))}\n" for name, t in state.items())
    return listing, *time_loads(bench, state)


def measure(bench: Bench) -> None:
    with private_daemon():
        listing, safe, pickled = create_job(bench)
        gc.collect()
        command = ["attach_bench", "bench", bench.device]
        samples = [
            json.loads(subprocess.check_output(command, input=listing, text=True)) for _ in range(9)
        ]
        median = {key: statistics.median(s[key] for s in samples) for key in samples[0]}
        ms = median["attach"]
        bench.report("attach from C++, in a new process", ms, "ms", f"{safe / ms:.0f}x safetensors")
        bench.report("  before that, connecting", median["connect"], "ms")
        bench.report("  before that, loading the driver", median["driver"], "ms")
        ms = statistics.median(time_resume(bench) for _ in range(9))
        bench.report("gpumemd.resume, meta model", ms, "ms", f"{pickled / ms:.0f}x torch.load")


def used_mib() -> int:
    time.sleep(0.5)
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def measure_overhead(bench: Bench) -> None:
    """Must run before this process uses the GPU. The client is a process that has ended."""
    if bench.device != "cuda":
        print("  needs a GPU")
        return
    start = used_mib()
    bench.report("nvidia-smi before gpumemctl up", start, "MiB")
    with private_daemon():
        bench.report("overhead with no pool", used_mib() - start, "MiB")
        command = ["attach_bench", "bench", "cuda"]
        subprocess.check_output(command, input=f"x {2**30}\n", text=True)
        bench.report("overhead beside a 4 GiB pool", used_mib() - start - 4096, "MiB")
    bench.report("nvidia-smi after gpumemctl down", used_mib(), "MiB")


SECTIONS = {"overhead": measure_overhead, "attach": measure}
