"""The parts of gpumemd.trainer."""
