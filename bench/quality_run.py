"""One training run of quality.py: a model, an optimizer and a seed."""

import contextlib
import copy
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import corpus
import torch
from harness import GPT2, SIZES, Bench
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from gpumemd import optimizers

MAX_NORM = 1.0
DECAY = 0.1
# AdamW's defaults. A second moment that decays this slowly is the hardest to keep in 8 bits.
ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
# With this, one learning rate suits both Muon and AdamW.
MUON = {"adjust_lr_fn": "match_rms_adamw"}
# The learning rate changes only this often, since PyTorch's Muon needs a new graph each time.
STAGES = 100


class Recipe(NamedTuple):
    """Float32 weights compute in bfloat16 under autocast."""

    dtype: torch.dtype
    muon: bool
    options: dict[str, Any] | None = None  # Of gpumemd's optimizer. None means PyTorch's.
    peer: str | None = None


RECIPES = {
    "torch-adamw": Recipe(torch.float32, muon=False),
    "compact-adamw": Recipe(torch.bfloat16, False, {"compact": True}, "torch-adamw"),
    "torch-muon": Recipe(torch.float32, muon=True),
    "muon": Recipe(torch.float32, True, {}, "torch-muon"),
    "compact-muon": Recipe(torch.bfloat16, True, {"compact": True}, "torch-muon"),
    # Controls: what a bfloat16 model costs with exact state, and with no masters at all.
    "masters-adamw": Recipe(torch.bfloat16, False, {"master_weights": True}, "torch-adamw"),
    "torch-adamw-bf16": Recipe(torch.bfloat16, muon=False, peer="torch-adamw"),
}


class WideProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, as a GPU does.

    PyTorch's own products are up to 40 times slower on a CPU without bfloat16 instructions.
    """

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        products = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
        if op in products and args[0].dtype == torch.bfloat16:
            return op(*[each.float() for each in args], **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def widens_products(device: str) -> bool:
    return device == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def new_gpt2(args: Namespace) -> tuple[nn.Module, nn.Module]:
    """The model and its blocks."""
    with torch.device(args.device):
        size = SIZES["124M"]._replace(layers=args.layers, width=args.width, heads=args.width // 64)
        model = GPT2(size)
    embedding = model.tokens.weight.detach()[: corpus.VOCABULARY]
    model.tokens.weight = model.head.weight = nn.Parameter(embedding.clone())
    model.positions.weight = nn.Parameter(model.positions.weight.detach()[: args.length].clone())
    return model, model.blocks


def pretrained_gpt2(args: Namespace) -> tuple[nn.Module, nn.Module]:
    import transformers  # noqa: PLC0415

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # Without dropout, so that a seed gives every optimizer the same problem.
    model = transformers.GPT2LMHeadModel.from_pretrained(args.pretrained).to(args.device).eval()
    blocks = model.transformer.h
    if args.last_blocks:
        model.requires_grad_(False)
        blocks[-args.last_blocks :].requires_grad_(True)
    return model, blocks


def rate_factor(step: int, steps: int) -> float:
    """Rises for 5% of the steps, holds, and falls to 0 over the last 30%."""
    done = (step * STAGES // steps + 0.5) / STAGES
    return min(done / 0.05, 1, (1 - done) / 0.3)


class Run:
    """It needs a process of its own, whose stream and threads it sets."""

    def __init__(self, args: Namespace, name: str, seed: int, graphs: bool) -> None:
        self._args, self._recipe, self._graphs = args, RECIPES[name], graphs
        self._seed = seed
        self._bench = Bench(args.device)
        torch.set_num_threads(args.threads)
        if args.device == "cuda":
            # A graph cannot be captured on the default stream.
            torch.cuda.set_stream(torch.cuda.Stream())
            # cuDNN would compile its attention in each process.
            torch.backends.cuda.enable_cudnn_sdp(False)
            torch.set_float32_matmul_precision("high")
        self._products = WideProducts if widens_products(args.device) else contextlib.nullcontext
        tokens = corpus.tokens_in(args.data, args.pretrained)
        rows = tokens.unfold(0, args.length + 1, args.length + 1)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        self._held_out, rows = rows[: args.held_out], rows[args.held_out :]
        generator, needed = torch.Generator().manual_seed(seed + 1), args.steps * args.batch
        epochs = [
            torch.randperm(len(rows), generator=generator) for _ in range(0, needed, len(rows))
        ]
        self._batches = rows[torch.cat(epochs)[:needed]].unflatten(0, (args.steps, args.batch))
        self._rows = self._batches[0].to(args.device, torch.int64)
        self._start()

    def _start(self) -> None:
        self._step = 0
        self._factor = 0.0
        self._graph: torch.cuda.CUDAGraph | None = None
        torch.manual_seed(self._seed)
        make = pretrained_gpt2 if self._args.pretrained else new_gpt2
        self._model, blocks = make(self._args)
        self._model.to(self._recipe.dtype)
        self._trained = [p for p in self._model.parameters() if p.requires_grad]
        matrices = [p for p in blocks.parameters() if p.requires_grad and p.dim() == 2]
        self._optimizers = self._make_optimizers(matrices)

    def _make_optimizers(self, matrices: list[nn.Parameter]) -> list[torch.optim.Optimizer]:
        muon, options, rate = self._recipe.muon, self._recipe.options, self._args.lr
        taken = set(matrices if muon else ())
        rest = [p for p in self._trained if p not in taken]
        groups = [
            {"params": listed, "weight_decay": decay, **ADAM}
            for dimensions, decay in ((2, DECAY), (1, 0.0))
            if (listed := [p for p in rest if p.dim() == dimensions])
        ]
        shared = {"capturable": True} if self._graphs else {}
        if options is None:
            movable = torch.tensor(rate, device="cuda") if self._graphs else rate
            made = [torch.optim.AdamW(groups, movable, fused=True, **shared)]
            return made + ([torch.optim.Muon(matrices, rate, DECAY, **MUON)] if muon else [])
        shared |= {"max_grad_norm": MAX_NORM, **options}
        if not muon:
            return [optimizers.AdamW(groups, rate, **shared)]
        groups = [{"params": matrices}, *[group | {"use_muon": False} for group in groups]]
        return [optimizers.Muon(groups, rate, DECAY, **MUON, **shared)]

    def _loss(self, model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        logits = model(rows[:, :-1]).logits if self._args.pretrained else model(rows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())

    def _backward(self) -> None:
        mixed = self._recipe.dtype == torch.float32
        with torch.autocast(self._args.device, torch.bfloat16, mixed, cache_enabled=False):
            loss = self._loss(self._model, self._rows)
        loss.backward()

    def _iterate(self) -> None:
        with self._products():
            self._backward()
            if self._recipe.options is None:
                nn.utils.clip_grad_norm_(self._trained, MAX_NORM)
            for optimizer in self._optimizers:
                optimizer.step()
        self._model.zero_grad()

    def _set_rate(self, factor: float) -> None:
        if factor == self._factor:
            return
        self._factor = factor
        for group in (group for each in self._optimizers for group in each.param_groups):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(self._args.lr * factor)
            else:
                group["lr"], self._graph = self._args.lr * factor, None

    def _replay(self) -> None:
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self._iterate()
        self._graph.replay()

    def _take_step(self, rows: torch.Tensor) -> None:
        self._rows.copy_(rows)
        # The first steps make the state and the libraries' workspaces, which a graph must not.
        (self._replay if self._graphs and self._step >= 2 else self._iterate)()
        self._step += 1

    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._trained)

    def _outside_allocator(self) -> int:
        """The GPU's used bytes that PyTorch's allocator does not hold."""
        self._bench.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def speed(self) -> dict[str, float]:
        """Measures whole steps, then starts again. Nothing else may use the device meanwhile."""
        on_gpu = self._args.device == "cuda"
        steps = 30 if on_gpu else 1

        def tokens_a_second(step: Callable[[], None]) -> float:
            step()
            self._bench.synchronize()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            self._bench.synchronize()
            return steps * self._args.batch * self._args.length / (time.perf_counter() - start)

        if on_gpu:
            self._backward()
            self._model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            outside = self._outside_allocator()
        found = {"tokens_a_second": tokens_a_second(self._iterate)}
        if on_gpu:
            # What the optimizer takes outside PyTorch's allocator counts too.
            found["bytes_outside_allocator"] = outside = self._outside_allocator() - outside
            found["peak_bytes"] = torch.cuda.max_memory_allocated() + outside
        else:
            # getrusage would count the parent's peak too.
            status = Path("/proc/self/status").read_text()
            found["peak_bytes"] = int(status.split("VmHWM:")[1].split()[0]) * 1024
        if self._graphs:
            found["tokens_a_second_in_a_graph"] = tokens_a_second(self._replay)
        self._start()
        return found

    def train_until(self, step: int) -> float:
        """Returns the held-out loss, in nats a token."""
        for rows in self._batches[self._step : step].to(self._args.device):
            self._set_rate(rate_factor(self._step, self._args.steps))
            self._take_step(rows)
        parts = self._held_out.to(self._args.device, torch.int64).split(8 * self._args.batch)
        # Every run's weights are judged by the same arithmetic.
        wide = copy.deepcopy(self._model).float().requires_grad_(False)
        return float(sum(self._loss(wide, p) * len(p) for p in parts)) / len(self._held_out)
