"""Trains a GPT-2 with gpumemd's optimizers and PyTorch's, and compares their held-out losses.

A seed fixes the first weights and the order of the text, for every optimizer alike. An optimizer
is within the spread if its mean last loss lies between its peer's lowest and highest.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import corpus
import quality_chart
import torch
from child import Child
from quality_run import RECIPES, Run, widens_products

Key = tuple[str, int]  # An optimizer's name and a seed.


class Experiment:
    """Runs share the device, a process each. If one fails, the others go on."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._began = time.monotonic()
        self._children: dict[Key, Child] = {}
        marks = range(1, args.evaluations + 1)
        self.results: dict[str, Any] = {
            "settings": {k: v for k, v in vars(args).items() if not isinstance(v, Path)},
            "pytorch": torch.__version__,
            "device": torch.cuda.get_device_name() if args.device == "cuda" else "CPU",
            "steps": sorted({math.ceil(args.steps * mark / args.evaluations) for mark in marks}),
            "optimizers": {
                name: {"peer": RECIPES[name].peer, "losses": {}, "in_graphs": {}}
                for name in args.optimizers
            },
        }

    def say(self, words: str) -> None:
        print(f"{time.monotonic() - self._began:5.0f} s  {words}", flush=True)

    def _call(self, keys: list[Key], method: str, *arguments: Any) -> dict[Key, Any]:
        """Of those runs that are alive, all at once. One that fails prints why, and is dropped."""
        asked = [key for key in keys if key in self._children]
        for key in asked:
            with contextlib.suppress(OSError):
                self._children[key].ask(method, *arguments)
        answers = {}
        for key in asked:
            try:
                answers[key] = self._children[key].answer()
            except (EOFError, OSError) as error:
                self.say(f"{key[0]}, seed {key[1]}, FAILED in {method}: {type(error).__name__}")
                self._children.pop(key).kill()
        return answers

    def run(self, keys: list[Key], graphs: bool) -> list[Key]:
        """Returns the runs that failed."""
        records = self.results["optimizers"]
        with contextlib.ExitStack() as stack:
            self._children = {
                key: stack.enter_context(Child(Run, self._args, *key, graphs)) for key in keys
            }
            for count in self._call(keys, "parameters").values():
                self.results["trained_parameters"] = count
            self.say(f"{len(self._children)} started, {'in' if graphs else 'without'} CUDA graphs")
            for key in keys:
                if key[1] == 0 and (found := self._call([key], "speed")):
                    records[key[0]] |= found[key]
                records[key[0]]["losses"][key[1]] = []
                records[key[0]]["in_graphs"][key[1]] = graphs
            for step in self.results["steps"]:
                losses = self._call(keys, "train_until", step)
                for (name, seed), loss in losses.items():
                    records[name]["losses"][seed].append(loss)
                self.say(f"step {step}: " + " ".join(f"{loss:.3f}" for loss in losses.values()))
                self.save()
            return [key for key in keys if key not in self._children]

    def save(self) -> None:
        self._args.json.write_text(json.dumps(self.results, indent=1) + "\n")


def judge(results: dict[str, Any]) -> None:
    """Adds last losses and a verdict to each optimizer whose runs all reached the end."""
    records = results["optimizers"]
    for record in records.values():
        curves = list(record["losses"].values())
        if [len(curve) for curve in curves] == results["settings"]["seeds"] * [
            len(results["steps"])
        ]:
            record["last_losses"] = [curve[-1] for curve in curves]
    for record in records.values():
        ours, theirs = record.get("last_losses"), records.get(record["peer"], {}).get("last_losses")
        if not ours or not theirs:
            continue
        mean = statistics.fmean(ours)
        if not all(map(math.isfinite, ours + theirs)):
            record["verdict"] = "not finite"
        elif min(theirs) <= mean <= max(theirs):
            record["verdict"] = "within the spread"
        else:
            record["verdict"] = "above the spread" if mean > max(theirs) else "below the spread"
        record["difference"] = mean - statistics.fmean(theirs)


def summarize(results: dict[str, Any]) -> None:
    millions = results.get("trained_parameters", 0) / 1e6
    print(f"{millions:.1f}M parameters trained on {results['device']}.")
    for name, record in results["optimizers"].items():
        words = [" ".join(f"{loss:.4f}" for loss in record.get("last_losses", ())) or "unfinished"]
        if "verdict" in record:
            words.append(f"{record['difference']:+.4f} on {record['peer']}, {record['verdict']}")
        if "peak_bytes" in record:
            words.append(f"{record['peak_bytes'] / 2**20:,.0f} MiB")
            words.append(f"{record['tokens_a_second']:,.0f} tokens/s")
        if "tokens_a_second_in_a_graph" in record:
            words.append(f"{record['tokens_a_second_in_a_graph']:,.0f} in a graph")
        print(f"  {name:<17}", "; ".join(words))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    build = Path(__file__).resolve().parents[1] / "build"
    add("json", type=Path, help="where the figures go; the chart goes beside it, as .svg")
    add("--data", type=Path, default=build / "text", help="has text.txt, or gets Linux's manual")
    add("--optimizers", nargs="+", choices=RECIPES, default=list(RECIPES)[:4], help="to compare")
    add("--pretrained", help="a GPT-2 to fine-tune, such as distilbert/distilgpt2")
    add("--last-blocks", type=positive, help="fine-tune only this many blocks")
    add("--lr", type=float, default=6e-4, help="the highest learning rate")
    for name, default, meaning in (
        ("layers", 4, "of a new model"),
        ("width", 640, "of a new model; a multiple of 64"),
        ("steps", 2000, "of each run"),
        ("batch", 8, "rows in a step"),
        ("length", 256, "tokens in a row"),
        ("held-out", 256, "rows that are never trained on"),
        ("evaluations", 20, "points on each curve"),
        ("seeds", 3, "runs of each optimizer"),
        ("processes", 12 if torch.cuda.device_count() else 1, "runs at a time"),
        ("threads", 1, "of each run"),
    ):
        add(f"--{name}", type=positive, default=default, help=meaning)
    add("--no-graphs", action="store_true", help="do without CUDA graphs")
    add("--draw", action="store_true", help="only judge and draw the figures that are there")
    args = parser.parse_args()
    args.device = "cuda" if torch.cuda.device_count() else "cpu"
    return args


def measure(args: argparse.Namespace) -> None:
    corpus.tokens_in(args.data, args.pretrained)
    experiment = Experiment(args)
    experiment.save()
    if widens_products(args.device):
        experiment.say("This CPU has no bfloat16 products, so they run in float32 and are rounded.")
    keys = [(name, seed) for name in args.optimizers for seed in range(args.seeds)]
    graphs = args.device == "cuda" and not args.no_graphs
    for first in range(0, len(keys), args.processes):
        failed = experiment.run(keys[first : first + args.processes], graphs)
        if failed and graphs:
            experiment.run(failed, graphs=False)


def main() -> None:
    args = parse()
    if not args.draw:
        measure(args)
    results = json.loads(args.json.read_text())
    judge(results)
    args.json.write_text(json.dumps(results, indent=1) + "\n")
    summarize(results)
    if any("verdict" in record for record in results["optimizers"].values()):
        args.json.with_suffix(".svg").write_text(quality_chart.draw(results))
    if missed := [
        name
        for name, record in results["optimizers"].items()
        if "last_losses" not in record
        or record.get("verdict") in ("above the spread", "not finite")
    ]:
        sys.exit(f"These did not finish, or did worse than their peers: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
