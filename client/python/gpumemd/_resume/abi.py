"""The C declarations, as resume uses them."""

from gpumemd._abi import *  # noqa: F403

SOURCES = (None, "live", "host", "snapshot")  # By GPUMEMD_SOURCE_*.
