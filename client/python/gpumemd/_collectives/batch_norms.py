"""Finds out whether backward makes the collectives of a synchronised batch norm.

Ranks that use different parameters fill their buckets at different points of backward. Buckets that
were sent at once would then fall between those collectives in different orders, so they must wait.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from gpumemd._collectives.native import NativeCommunicator

# Those of our layers that have trained on several ranks, by id.
_weights: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def _synchronised(kind: type[object], inherited: bool = False) -> list[type]:
    """PyTorch's, Apex's and ours have one name. Returns those below `kind`, with subclasses."""
    found = inherited or kind.__name__ == "SyncBatchNorm"
    return [kind] * found + [
        k for each in kind.__subclasses__() for k in _synchronised(each, found)
    ]


def note(communicator: NativeCommunicator, weight: torch.Tensor | None) -> None:
    """For each of our layers that trains. It may have no parameters."""
    vars(communicator)["used_in_backward"] = True
    if weight is not None and communicator.size > 1:
        _weights[id(weight)] = weight


def use(communicator: NativeCommunicator | None) -> bool:
    return getattr(communicator, "used_in_backward", False)


def are_among(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether such a layer has one of these, on any group. It may be slow, so keep the answer."""
    vectors = {id(p): p for p in parameters if p.dim() == 1}
    if any(key in _weights for key in vectors):
        return True
    # Other libraries' layers synchronise only on GPUs, and must be searched for.
    on_gpu = any(p.is_cuda for p in vectors.values())
    return on_gpu and not vectors.keys().isdisjoint(map(id, all_parameters()))


def all_parameters() -> Iterator[torch.Tensor | None]:
    """Those of every synchronised batch norm in the process."""
    for layer in gc.get_referrers(*_synchronised(_BatchNorm)):
        if issubclass(type(layer), _BatchNorm):
            yield from vars(layer).get("_parameters", {}).values()
