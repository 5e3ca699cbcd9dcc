"""Several inference processes map one copy of a model's weights, which the first of them loads.

    gpumemctl up
    ./dev python examples/share_weights.py [--processes 4] [--model NAME_OR_FOLDER]

Run it again within the hour, and none of them loads. `gpumemctl pools` shows the one copy.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import AutoModelForCausalLM

import gpumemd.huggingface


def serve(name: str, device: str) -> str:
    model = gpumemd.huggingface.from_pretrained(AutoModelForCausalLM, name, device=device)
    with torch.inference_mode():
        logits = model(torch.arange(8, device=device)[None]).logits
    return f"process {os.getpid()} predicts token {logits[0, -1].argmax().item()}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    args = parser.parse_args()

    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as workers:
        answers = [workers.submit(serve, args.model, args.device) for _ in range(args.processes)]
        for answer in answers:
            print(answer.result())


if __name__ == "__main__":
    main()
