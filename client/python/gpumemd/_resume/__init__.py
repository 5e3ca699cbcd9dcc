"""The PyTorch side of gpumemd.resume. The protocol itself is in the C++ worker."""
