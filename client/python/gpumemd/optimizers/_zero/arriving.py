"""Parameters whose new values are still being gathered, and that wait for them when first used.

Until then each has a subclass of its own class, which sees every operator. Module hooks would miss
a weight that is used outside its module's forward, as in MultiheadAttention or a moving average.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_WAIT = "_gpumemd_wait"
_BLIND = {
    getattr(getattr(torch.Tensor, name), access)
    for name in ("grad", "requires_grad", "shape", "ndim", "dtype", "device", "is_cuda", "_version")
    for access in ("__get__", "__set__")
} | {getattr(torch.Tensor, name) for name in ("numel", "size", "dim", "stride", "element_size")}


class _Arriving:
    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        values = () if function in _BLIND else tree_leaves((args, kwargs))
        if [value.arrive() for value in values if isinstance(value, _Arriving)]:
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    def arrive(self, wait: bool = True) -> Any:
        self.__class__ = type(self).__bases__[1]
        call = vars(self).pop(_WAIT)
        if wait:
            call()
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.arrive().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.arrive().__reduce_ex__(protocol)


@functools.cache
def _arriving(kind: type) -> type:
    return type(kind.__name__, (_Arriving, kind), {})


def defer(parameter: torch.Tensor, wait: Callable[[], None]) -> None:
    """Calls `wait` before the next operator that uses `parameter`."""
    vars(parameter)[_WAIT] = wait
    parameter.__class__ = _arriving(type(parameter))


def release(parameters: Iterable[torch.Tensor]) -> None:
    """For a caller that has waited for them all."""
    for parameter in parameters:
        if isinstance(parameter, _Arriving):
            parameter.arrive(wait=False)
