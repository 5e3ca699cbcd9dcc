"""Several inference processes map one copy of a model's weights, loaded once from safetensors.

    gpumemctl up
    ./dev python examples/share_weights.py [--processes 4] [--weights FILE]

FILE holds the state dict of gpt2.py's model. Without one, random weights are saved and used.
"""

import argparse
import multiprocessing.connection
import os
import tempfile
from multiprocessing.synchronize import Barrier
from pathlib import Path

import safetensors.torch
import torch
from gpt2 import GPT2, SIZES

import gpumemd


def serve(weights: Path, size: str, device: str, everyone: Barrier) -> None:
    role = "mapped"

    def load(pool: gpumemd.Pool) -> None:
        nonlocal role
        role = "loaded"
        saved = safetensors.torch.load_file(weights)
        shared = pool.tensors({name: (t.shape, t.dtype) for name, t in saved.items()})
        for name, tensor in saved.items():
            shared[name].copy_(tensor)

    pool = gpumemd.open_shared(f"weights/{weights.stem}", device, load)
    tensors = pool.tensors()
    # The file holds the tied embedding once.
    tied = tensors.get("head.weight", tensors.get("tokens.weight"))
    with torch.device("meta"):
        model = GPT2(SIZES[size])
    model.load_state_dict({"head.weight": tied, "tokens.weight": tied} | tensors, assign=True)

    with torch.inference_mode():
        token = model(torch.arange(8, device=device)[None])[0, -1].argmax().item()
    mebibytes = sum(tensor.nbytes for tensor in tensors.values()) / 2**20
    line = f"process {os.getpid()} {role} {mebibytes:.0f} MiB on {device}, and predicts {token}\n"
    print(line, end="", flush=True)
    # The pool goes with its last reader.
    everyone.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--size", choices=SIZES, default="124M")
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        weights = args.weights or Path(folder, f"random-{os.getpid()}.safetensors")
        if args.weights is None:
            safetensors.torch.save_model(GPT2(SIZES[args.size]), str(weights))
        context = multiprocessing.get_context("spawn")
        everyone = context.Barrier(args.processes, timeout=600)
        servers = [
            context.Process(target=serve, args=(weights, args.size, args.device, everyone))
            for _ in range(args.processes)
        ]
        for server in servers:
            server.start()
        multiprocessing.connection.wait([server.sentinel for server in servers])
        if any(server.exitcode for server in servers):
            everyone.abort()
        for server in servers:
            server.join()
    if any(server.exitcode for server in servers):
        raise SystemExit("a process failed")


if __name__ == "__main__":
    main()
