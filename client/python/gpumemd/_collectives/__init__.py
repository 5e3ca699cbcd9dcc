"""The parts of gpumemd.communicator."""
