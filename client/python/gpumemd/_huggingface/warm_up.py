"""Loads the GPU code that a first forward pass needs, while the model is being built.

cuBLAS, cuDNN and each of PyTorch's kernels are loaded at their first use, one after another. Here
threads call them side by side, on small tensors of zeros. They draw no random numbers, and all
have ended before from_pretrained returns, so none runs during a fork or a graph's capture.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from gpumemd import _log, _torch

_TOKENS = 16

_Zeros = Callable[..., torch.Tensor]
_started: set[tuple[torch.device, torch.dtype]] = set()


def _attend(zeros: _Zeros, config: Any) -> None:
    heads = getattr(config, "num_attention_heads", None)
    if config._attn_implementation != "sdpa" or not isinstance(heads, int):
        return
    size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 64 * heads) // heads
    values = zeros(1, heads, _TOKENS, size)
    functional.scaled_dot_product_attention(values, values, values, is_causal=True)


def _multiply(zeros: _Zeros, _config: Any) -> None:
    functional.linear(zeros(_TOKENS, 512), zeros(512, 512))
    torch.matmul(zeros(1, 64, 1, dtype=torch.float32), zeros(1, 1, _TOKENS, dtype=torch.float32))


def _normalize(zeros: _Zeros, _config: Any) -> None:
    zeros(_TOKENS, 512, dtype=torch.float32).pow(2).mean(-1).rsqrt()


def _combine(zeros: _Zeros, _config: Any) -> None:
    values = zeros(_TOKENS, 512)
    torch.cat([values + values, values * values, -values]).float()


def _embed(zeros: _Zeros, _config: Any) -> None:
    values = functional.embedding(zeros(_TOKENS, dtype=torch.int64), zeros(1, 512))
    for activate in torch.cos, torch.sin, functional.silu:
        activate(values)


_PARTS = (_attend, _multiply, _normalize, _combine, _embed)


def _run(part: Callable[[_Zeros, Any], None], stream: Any, zeros: _Zeros, config: Any) -> None:
    try:
        torch.cuda.set_stream(stream)  # It sets this thread's device too.
        part(zeros, config)
    except Exception as error:  # The model may never need what has failed.
        _log.info(f"the first forward pass will load some of its GPU code itself: {error}")


def _can_run_on(device: torch.device) -> bool:
    return device.type == "cuda" and not _torch.is_capturing(device)


def start(device: torch.device, config: Any) -> list[threading.Thread]:
    """Returns the threads to join. There are none but for the first model of a GPU and dtype."""
    dtype = torch.get_default_dtype()  # transformers sets it while it builds the model.
    if not _can_run_on(device) or (device, dtype) in _started:
        return []
    _started.add((device, dtype))
    zeros = functools.partial(torch.zeros, device=device, dtype=dtype)
    arguments = torch.cuda.current_stream(device), zeros, config
    threads = [threading.Thread(target=_run, args=(part, *arguments)) for part in _PARTS]
    for thread in threads:
        thread.start()
    return threads
