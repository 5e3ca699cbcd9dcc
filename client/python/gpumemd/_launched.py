"""Keeps a rank of a launched job from working alone by accident."""

import os
from typing import Any

from gpumemd._collectives.process_group import default_group
from gpumemd.errors import Error

# Where the launchers that create_communicator knows give the number of ranks.
_SIZES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def require_group(group: Any, user: str) -> None:
    """Refuses the default `group`, None, where that would leave the launcher's other ranks out."""
    if group is not None or default_group() is not None:
        return
    name = next((name for name in _SIZES if name in os.environ), None)
    if name is not None and os.environ[name] != "1":
        raise Error(
            f"{name} is {os.environ[name]}, but {user} has no group and would not see the other "
            "ranks; call torch.distributed.init_process_group first, or pass a communicator as "
            "process_group (gpumemd.create_communicator(size=1) to work alone)"
        )
