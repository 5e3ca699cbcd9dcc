"""Shows through NVML that a pool reuses freed tensors of 400 MB, and gives all back.

gpumemctl up
./dev python examples/nccl_allocator/cache_reuse.py
"""

import ctypes

import torch

from gpumemd import nccl_allocator

nvml = ctypes.CDLL("libnvidia-ml.so.1")


def used_megabytes() -> int:
    """On the whole GPU, by any process."""
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}".encode()
    gpu, total_free_used = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    if (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(gpu))
        or nvml.nvmlDeviceGetMemoryInfo(gpu, total_free_used)
    ):
        raise SystemExit("NVML does not answer; check nvidia-smi")
    return total_free_used[2] // 10**6


def show(what: str) -> None:
    print(f"{used_megabytes() - start:5} MB more than at the start, {what}")


def allocate(pool: torch.cuda.MemPool, count: int) -> list[torch.Tensor]:
    with nccl_allocator.nccl_mem(pool):
        return [torch.ones(100_000_000, device="cuda") for _ in range(count)]


torch.ones(1, device="cuda")  # The context and the kernel take memory too.
start = used_megabytes()
pool = nccl_allocator.create_nccl_mem_pool()
tensors = allocate(pool, 3)
show("with three tensors")
del tensors
show("after dropping them")
tensors = allocate(pool, 3)
show("with three new ones")
tensors += allocate(pool, 1)
show("with a fourth")
del tensors, pool
show("after dropping the tensors and the pool")
