"""Loading a checkpoint and mapping it again, beside safetensors, InstantTensor and transformers."""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from child import Child
from harness import Bench, private_daemon
from safetensors.torch import load_file, save_file

import gpumemd

SHARING, NOT_SHARING, ROUNDS, SHARDS = 8, 3, 5, 4


def write_checkpoint(bench: Bench, folder: Path) -> int:
    """A random Llama in bfloat16, whose layers on a GPU are Llama 3 8B's. Returns its bytes."""
    import transformers  # noqa: PLC0415

    width, layers = (128, 2) if bench.small else (4096, 19) if bench.full_size else (1024, 8)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = [(k, t.shape) for k, t in transformers.LlamaForCausalLM(config).named_parameters()]

    def write(shard: int) -> dict[str, str]:
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        begin, end = (len(shapes) * n // SHARDS for n in (shard, shard + 1))
        tensors = {
            name: (torch.randn(shape, device=bench.device, dtype=torch.bfloat16) / 50).cpu()
            for name, shape in shapes[begin:end]
        }
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(SHARDS) as threads:
        places = {k: file for each in threads.map(write, range(SHARDS)) for k, file in each.items()}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(2 * shape.numel() for _, shape in shapes)


class Worker:
    """A new process that has made its imports and started CUDA. Times are in milliseconds."""

    def __init__(self, bench: Bench, folder: str) -> None:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        from transformers import LlamaForCausalLM  # noqa: PLC0415

        self._bench, self._folder, self._class = bench, folder, LlamaForCausalLM
        self._shared = gpumemd.huggingface.from_pretrained
        self._tokens = torch.arange(8, device=bench.device)[None]
        self._model: Any = None

    def ready(self) -> None:
        pass

    def map_tensors(self) -> float:
        kept, device = [], self._bench.device
        return self._bench.once(
            lambda: kept.append(gpumemd.load("model", self._folder, device).tensors())
        )

    def first_logits(self, shared: bool) -> tuple[float, float, list[float]]:
        """The time of from_pretrained, that of the first forward pass, and the last logits."""
        device, logits = self._bench.device, []

        def load() -> None:
            if shared:
                self._model = self._shared(self._class, self._folder, device=device)
            else:
                self._model = self._class.from_pretrained(self._folder, device_map=device)

        loading = self._bench.once(load)
        with torch.inference_mode():
            forward = self._bench.once(lambda: logits.append(self._model(self._tokens).logits))
        return loading, forward, logits[0][0, -1].tolist()


def control(*arguments: str) -> str:
    return subprocess.check_output(["gpumemctl", *arguments], text=True)


def loaders_of(bench: Bench, folder: Path, size: int) -> dict[str, Callable[[], object]]:
    files, device = sorted(map(str, folder.glob("*.safetensors"))), bench.device

    def library() -> object:
        # On the host it only maps the file, and a copy reads it.
        tensors = (tensor for file in files for tensor in load_file(file, device).values())
        return [tensor.clone() if device == "cpu" else tensor for tensor in tensors]

    loaders = {
        "gpumemd.load, first": lambda: gpumemd.load("model", folder, device).tensors(),
        "safetensors": library,
    }
    if device == "cuda":
        source = torch.empty(size // 16, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(source, device=device)
        loaders["a pinned copy"] = lambda: [target.copy_(source, True) for _ in range(16)]
    if device != "cuda" or importlib.util.find_spec("instanttensor") is None:
        print("  InstantTensor needs a GPU, and `pip install instanttensor`")
        return loaders
    import instanttensor  # noqa: PLC0415

    def instant() -> object:
        # Its other back ends are slower from the page cache, or pass it by.
        with instanttensor.safe_open(files, "pt", 0, backend=instanttensor.Backend.MMAP) as opened:
            return dict(opened.tensors())

    try:
        instant()
    except Exception as error:  # It must not cost the other figures.
        print(f"  InstantTensor failed, and is left out: {error!r}")
        return loaders
    torch.cuda.empty_cache()
    return loaders | {"InstantTensor": instant}


def measure_loaders(bench: Bench, folder: Path, size: int) -> None:
    """They take turns, since the link's speed drifts. Each loads into new memory."""
    loaders = loaders_of(bench, folder, size)
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(ROUNDS):
        for name, load in loaders.items():
            kept: list[object] = []
            times[name].append(bench.once(lambda kept=kept, load=load: kept.append(load())))
            kept.clear()
            torch.cuda.empty_cache()
        control("delete", "model")
    for name, each in times.items():
        median = statistics.median(each)
        note = f"{size / median / 1e6:.1f} GB/s; {min(each):.0f} to {max(each):.0f} ms"
        bench.report(name, median, "ms", note)


def measure_models(bench: Bench, sharing: list[Child], others: list[Child]) -> None:
    def report(name: str, answers: list[Any]) -> None:
        loading = statistics.median(answer[0] for answer in answers)
        total = statistics.median(answer[0] + answer[1] for answer in answers)
        bench.report(f"{name}, until its first logits", total, "ms", f"loading {loading:.0f} ms")

    def free_bytes() -> int:
        return torch.cuda.mem_get_info()[0] if bench.device == "cuda" else 0

    before = free_bytes()
    shared = [child.call("first_logits", True) for child in sharing]
    taken = before - free_bytes()
    own = [child.call("first_logits", False) for child in others]
    report("transformers' from_pretrained", own)
    report("ours, in the first process", shared[:1])
    report("ours, in a later one", shared[1:])
    pooled = sum(int(pool["sizeBytes"]) for pool in json.loads(control("pools", "--json"))["pools"])
    bench.report(f"pools of {len(sharing)} processes with the model", pooled / 1e9, "GB")
    if bench.device == "cuda":
        bench.report("  all that they added on the GPU, with a forward pass", taken / 1e9, "GB")
    if any(answer[2] != own[0][2] for answer in shared):
        raise RuntimeError("a shared model has other logits than transformers' own")


def measure(bench: Bench) -> None:
    counts = (SHARING, NOT_SHARING) if bench.full_size else (2, 1)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpumemd-bench-"))
        stack.enter_context(private_daemon())
        sharing, others = (
            [stack.enter_context(Child(Worker, bench, folder)) for _ in range(count)]
            for count in counts
        )
        size = write_checkpoint(bench, Path(folder))
        bench.report(f"checkpoint, in {SHARDS} shards in the page cache", size / 1e9, "GB")
        for child in (*sharing, *others):
            child.call("ready")
        measure_loaders(bench, Path(folder), size)
        control("load", "model", folder, "--device", bench.device)
        mapping = statistics.median(child.call("map_tensors") for child in others)
        bench.report("gpumemd.load, in a second process", mapping, "ms")
        control("delete", "model")
        measure_models(bench, sharing, others)


SECTIONS = {"load": measure}
