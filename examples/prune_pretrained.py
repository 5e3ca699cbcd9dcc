"""Prunes pretrained models to 2:4, with and without channel permutation.

    ./dev python examples/prune_pretrained.py resnet18          # needs timm
    ./dev python examples/prune_pretrained.py distilgpt2 TEXT   # needs transformers

distilgpt2 is fine-tuned on the start of TEXT and measured on its end.
"""

import argparse
import copy
import math
import time
from pathlib import Path

import torch
from torch import nn

from gpumemd.optimizers import FusedAdam
from gpumemd.sparsity import ASP

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW = 256


def resnet18(args: argparse.Namespace) -> None:
    import timm  # noqa: PLC0415

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(DEVICE).eval()
    images = torch.randn(4, 3, 224, 224, device=DEVICE)
    with torch.no_grad():
        dense = model(images)
        start = time.perf_counter()
        options = {"effort": args.effort, "example_inputs": images}
        print(ASP.prune_trained_model(model, allow_recompute_mask=True, **options))
        print(f"Pruning took {time.perf_counter() - start:.1f} s.")
        ASP.restore_pruned_weights(model)
        change = (model(images) - dense).norm() / dense.norm()
    print(f"The permutation alone changes the logits by {change:.1e} of their norm.")


@torch.no_grad()
def perplexity(model: nn.Module, windows: torch.Tensor) -> float:
    model.eval()
    losses = [model(window, labels=window).loss.item() for window in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def fine_tune(model: nn.Module, optimizer: FusedAdam, windows: torch.Tensor) -> None:
    torch.manual_seed(0)
    model.train()
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, len(windows))
    for window in windows.split(1):
        model(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def distilgpt2(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: PLC0415

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(args.text, verbose=False).input_ids
    if len(tokens) < (needed := (args.steps + args.held_out) * WINDOW):
        raise SystemExit(f"the text has {len(tokens)} tokens; give one with {needed} or more")
    windows = torch.tensor(tokens[: len(tokens) // WINDOW * WINDOW], device=DEVICE).view(-1, WINDOW)
    held_out = windows[-args.held_out :]
    shuffle = torch.randperm(len(windows) - args.held_out, generator=torch.manual_seed(0))
    training = windows[shuffle[: args.steps]]
    print(f"{training.numel()} tokens to fine-tune on, and {held_out.numel()} held out.")

    def measure(label: str, model: nn.Module) -> None:
        print(f"{label:<42} perplexity {perplexity(model, held_out):8.1f}", flush=True)

    dense = AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    measure("dense", dense)
    plain = copy.deepcopy(dense)
    ASP.prune_trained_model(plain, allow_permutation=False)
    measure("pruned", plain)

    model = copy.deepcopy(dense)
    optimizer = FusedAdam(model.parameters(), lr=args.lr, max_grad_norm=1.0)
    print(
        ASP.prune_trained_model(model, optimizer, effort=args.effort, example_inputs=training[:1])
    )
    measure("pruned with permutation", model)
    fine_tune(model, optimizer, training)
    measure("pruned with permutation, and fine-tuned", model)


def text_of(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8: {error}") from None


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--effort", type=float, default=1.0, help="scales the channel search")
    models = parser.add_subparsers(required=True, metavar="MODEL")
    models.add_parser("resnet18", help="the magnitude kept").set_defaults(run=resnet18)
    language = models.add_parser("distilgpt2", help="the magnitude kept, and perplexity")
    language.set_defaults(run=distilgpt2)
    language.add_argument("text", type=text_of, help="a file of English, in UTF-8")
    language.add_argument("--steps", type=positive, default=64, help=f"of {WINDOW} tokens each")
    language.add_argument("--held-out", type=positive, default=16, help="windows of as many")
    language.add_argument("--lr", type=float, default=2e-4)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
