"""Gradients that share memory, which a loss scale must not divide twice."""

from collections.abc import Iterable

import torch

from gpumemd import _shards


def separate_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Gives a copy to each parameter whose gradient overlaps another's, and returns those.

    Autograd leaves them so where two parameters get views of one result. A native step finds that
    far sooner than this does, and refuses without changing anything, so a step calls this only
    after a refusal. `LossScaler.unscale_` has no such check, and always calls it.
    """
    spans = [
        (own.data_ptr(), own.nbytes, parameter)
        for parameter in parameters
        if parameter.grad is not None
        and (own := _shards.local(parameter.grad)).layout == torch.strided
    ]
    copied, end = [], 0
    for address, size, parameter in sorted(spans, key=lambda span: span[0]):
        if address >= end:
            end = address + size
        elif size:
            assert parameter.grad is not None
            parameter.grad = parameter.grad.clone()
            copied.append(parameter)
    return copied
