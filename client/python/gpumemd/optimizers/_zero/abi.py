"""The declarations of c/zero.h, without their prefix."""

from gpumemd import _abi

NO_MASTERS = _abi.ZERO_NO_MASTERS
MASTER_COPY = _abi.ZERO_MASTER_COPY
MASTER_REMAINDERS = _abi.ZERO_MASTER_REMAINDERS
BUFFERS = ("state", "masks", "weights", "exchange")  # From GPUMEMD_ZERO_STATE on.
SLICE_KEYS = ("exp_avg", "exp_avg_sq", "master", "mask", "step")  # By GPUMEMD_ZERO_ARRAY_*.

Allocate = _abi.ZeroOptionsAllocate
Options = _abi.ZeroOptions
Parameter = _abi.ZeroParameter
Place = _abi.ZeroPlace
Slice = _abi.ZeroSlice
State = _abi.ZeroState
