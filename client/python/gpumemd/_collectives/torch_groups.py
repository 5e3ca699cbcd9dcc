"""Facts about torch's process groups, which differ between its two NCCL back ends."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

# Has PyTorch register all of its caching allocator's segments with every NCCL communicator.
REGISTER_EVERYTHING = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"

_ANY_GPU = torch.device("cuda")

_expected_gpu: int | None = None
_carriers: "weakref.WeakKeyDictionary[Any, torch.device]" = weakref.WeakKeyDictionary()


def backend_names(group: Any) -> dict[str, str]:
    """By type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def uses_nccl(group: Any) -> bool:
    """Newer versions also know it as "nccl2" and "nccl-lazy"."""
    return backend_names(group).get("cuda", "").startswith("nccl")


def gpu_backends() -> Iterator[tuple[Any, Any]]:
    """Each live group that takes GPU tensors, with its back end for them."""
    for group in list(dist.distributed_c10d._world.pg_map) if dist.is_available() else ():
        try:
            backend = group._get_backend(_ANY_GPU)
        except RuntimeError:
            continue
        yield group, backend


def registers_mem_pools() -> str | None:
    """The name of a group with which PyTorch registers every MemPool unasked, if there is one.

    The newer back end always does. The older one is plain "nccl", and does so only if told to.
    """
    told = os.environ.get(REGISTER_EVERYTHING, "").lower() in ("1", "y", "yes", "t", "true")
    for group, backend in gpu_backends():
        if backend.name().startswith("nccl") and (told or backend.name() != "nccl"):
            return str(group.group_name)
    return None


def bound_gpu(group: Any) -> torch.device | None:
    """The one GPU that an NCCL group takes. The newer back end binds by LOCAL_RANK unless told."""
    return getattr(group, "bound_device_id", None) if uses_nccl(group) else None


def expect_gpu(device: Any) -> None:
    """Tells `gpu_of` where this rank works. Ignores whatever does not name one of its GPUs."""
    global _expected_gpu  # noqa: PLW0603
    with contextlib.suppress(RuntimeError, TypeError):
        named = torch.device(device)
        if named.type == "cuda" and named.index in range(torch.cuda.device_count()):
            _expected_gpu = named.index


def gpu_of(group: Any) -> torch.device:
    """This rank's GPU, to carry the host's data through a group that takes only GPU tensors.

    The current GPU is 0 on every rank of a script that never sets it. If only some ranks then
    need a new communicator for it, they wait for the others for ever.
    """
    if group not in _carriers:
        _carriers[group] = bound_gpu(group) or torch.device("cuda", _likeliest_gpu(group))
    return _carriers[group]


def _likeliest_gpu(group: Any) -> int:
    current, count = torch.cuda.current_device(), torch.cuda.device_count()
    # Asking about any other GPU would make a context on it.
    used = [index for index in range(count) if torch._C._cuda_hasPrimaryContext(index)]
    if joined := [index for index in used if _has_communicator(group, index)]:
        return max(joined, key=lambda index: (index == _expected_gpu, index == current))
    if _expected_gpu is not None:
        return _expected_gpu
    if current != 0:
        return current
    if used:
        # Many calls leave a context on the current GPU, so one on another says more.
        return max(used, key=lambda index: (_allocated_bytes(index), index))
    local_rank = os.environ.get("LOCAL_RANK", "")
    return (int(local_rank) if local_rank.isdecimal() else dist.get_rank()) % count


def _has_communicator(group: Any, index: int) -> bool:
    # An older PyTorch does not say.
    with contextlib.suppress(RuntimeError, AttributeError), torch.cuda.device(index):
        return bool(group._get_backend(_ANY_GPU)._comm_ptr())
    return False


def _allocated_bytes(index: int) -> int:
    with contextlib.suppress(RuntimeError):  # A pluggable allocator has no statistics.
        return torch.cuda.memory_allocated(index)
    return 0
