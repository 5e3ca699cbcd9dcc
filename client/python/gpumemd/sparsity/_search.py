"""The search for the order of one matrix's columns."""

import ctypes
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from gpumemd import _abi, _native, _torch
from gpumemd.errors import InvalidArgumentError


@dataclass(frozen=True)
class ChannelOrder:
    """`matrix[:, order]` keeps `kept_after` of magnitude under 2:4. No order beats `bound`."""

    order: torch.Tensor
    kept_before: float
    kept_after: float
    bound: float

    @property
    def efficacy(self) -> float:
        """The share recovered of the gap between plain 2:4 and each row's larger half."""
        gap = self.bound - self.kept_before
        return (self.kept_after - self.kept_before) / gap if gap > 0 else 0.0


@dataclass(frozen=True)
class SearchSettings:
    seed: int = 0
    effort: float = 1.0
    seconds: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int):
            raise TypeError(f"the seed must be an int, not {type(self.seed).__name__}")
        if not 0 < self.effort < math.inf:
            raise InvalidArgumentError(f"the effort must be a positive number, not {self.effort}")
        if self.seconds is not None and not 0 <= self.seconds < math.inf:
            raise InvalidArgumentError(
                f"the time budget must be finite, and 0 seconds or more, not {self.seconds}"
            )


def search_channel_order(
    matrix: Any,
    *,
    seed: int = 0,
    effort: float = 1.0,
    seconds: float | None = None,
    device: torch.device | str | None = None,
    progress: Callable[[float], object] | None = None,
) -> ChannelOrder:
    """Finds an order of columns in which 2:4 keeps more of a matrix, a tensor or an array.

    The order depends only on the matrix, `seed` and `effort`, which scales the work. With
    `seconds` the search takes that long instead, and the order depends on the machine. It runs on
    `device`, by default the matrix's, and calls `progress` with the share done.
    """
    SearchSettings(seed, effort, seconds)
    matrix = torch.as_tensor(matrix).detach()
    _torch.require_plain(matrix, "the matrix")
    if matrix.dim() != 2 or matrix.is_complex():
        raise InvalidArgumentError(
            f"cannot search {matrix.dtype} of shape {list(matrix.shape)}; pass a real matrix with "
            "a column for each input channel"
        )
    where = torch.device(_native.device_name(device or matrix.device).decode())
    values = matrix.to("cpu", torch.float32).contiguous()
    order = torch.empty(values.shape[1], dtype=torch.int64, device="cpu")
    result = (ctypes.c_double * 3)()
    done, cancelled = 0.0, False

    def on_progress(share: float, _context: None) -> bool:
        nonlocal done
        done = share
        return not cancelled

    options = _abi.SearchOptions(
        seed % 2**64,
        effort,
        -1 if seconds is None else seconds,
        _abi.ProgressCallback(on_progress),
    )
    # In a thread, since neither Ctrl-C nor an error of `progress` can leave a ctypes callback.
    with ThreadPoolExecutor(1, "gpumemd-search") as pool:
        search = pool.submit(
            _native.library.gpumemd_sparse_search,
            _native.device_name(where),
            values.data_ptr(),
            len(values),
            len(order),
            ctypes.byref(options),
            order.data_ptr(),
            result,
            _torch.current_stream(where),
        )
        try:
            while wait([search], timeout=0.1).not_done:
                if progress is not None:
                    progress(done)
        finally:
            cancelled = True
        search.result()
    return ChannelOrder(order.to(matrix.device), *result)
