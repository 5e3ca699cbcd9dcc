#!/bin/sh
# After a boot, NVIDIA's libraries make the driver's device files on first use, through a setuid
# program. The daemon's sandbox forbids that, so root does it first.
if [ ! -e /dev/nvidiactl ] || [ ! -e /dev/nvidia-uvm ]; then
  if command -v nvidia-smi >/dev/null; then nvidia-smi -L; fi
  if command -v nvidia-modprobe >/dev/null; then nvidia-modprobe -u -c 0; fi
fi
