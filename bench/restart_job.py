"""The script that restart.py launches and kills. It logs the end of each phase and each step."""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

STARTED = time.monotonic()


class Log:
    """Lines of a process, a time.monotonic() and an event. A number is a step that has ended."""

    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.write("the rendezvous, and starting the script", STARTED)

    def write(self, event: object, at: float | None = None) -> None:
        os.write(self._file, f"{os.getpid()} {at or time.monotonic()} {event}\n".encode())


def train_by_hand(args: argparse.Namespace, log: Log) -> None:
    import torch  # noqa: PLC0415

    import gpumemd  # noqa: PLC0415

    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    from gpt2 import GPT2, SIZES, VOCABULARY  # noqa: PLC0415

    def done(phase: str) -> None:
        if args.device == "cuda":
            torch.cuda.synchronize()
        log.write(phase)

    log.write("imports")
    torch.zeros(1, device=args.device)
    done("starting the device")
    torch.manual_seed(0)
    with torch.device(args.device):
        model = GPT2(SIZES[args.size])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    done("building the model and the optimizer")
    if args.ddp:
        torch.distributed.init_process_group("nccl" if args.device == "cuda" else "gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        done("starting the process group and DDP")
    else:
        wrapped = model

    run, step, checkpoint = None, 0, args.folder / "checkpoint.pt"
    if not args.checkpoints:
        run = gpumemd.resume(args.folder.name, wrapped, optimizer)
        step = run.step
    elif checkpoint.exists():
        saved = torch.load(checkpoint, mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    done("getting the state back")

    shape = (8, 1025) if args.size != "tiny" and args.device == "cuda" else (1, 33)
    batches = (torch.randint(VOCABULARY, shape, device=args.device) for _ in itertools.count())

    def forward_and_backward(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda):
            logits = wrapped(rows[:, :-1]).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())
        loss.backward()
        return loss

    if args.profile:
        data = torch.randint(VOCABULARY, (4096, shape[1]))
        loader = torch.utils.data.DataLoader(data, shape[0], num_workers=4)
        batches = (rows.to(args.device) for _ in itertools.count() for rows in loader)
        rows = next(batches)
        done("the first batch of a loader with 4 workers")
        for phase in "a first eager pass, which loads kernels", "the same pass again":
            forward_and_backward(rows)
            done(phase)
        for block in model.blocks:
            block.compile()
        forward_and_backward(rows)
        optimizer.zero_grad()
        done("a first compiled pass, from the cache on disk")

    for rows in batches:
        loss = forward_and_backward(rows)
        optimizer.step()
        optimizer.zero_grad()
        if run is not None:
            run.commit()
        loss.item()
        step += 1
        done(str(step))
        if run is None and (args.folder / "save").exists():
            (args.folder / "save").unlink()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step}, args.folder / "partial.pt")
            os.rename(args.folder / "partial.pt", checkpoint)


def train_with_transformers(args: argparse.Namespace, log: Log) -> None:
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    from gpumemd.huggingface import attach  # noqa: PLC0415

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if not hasattr(self, "has_begun"):
                self.has_begun = True
                log.write("building the Trainer, and getting the state back")

        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            if args.device == "cuda":
                torch.cuda.synchronize()
            log.write(state.global_step)

    log.write("imports")
    torch.zeros(1, device=args.device)
    log.write("starting the device")
    is_full = args.size != "tiny"
    sizes = {} if is_full else {"n_layer": 2, "n_embd": 32, "n_head": 2}
    torch.manual_seed(0)
    with torch.device(args.device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    log.write("building the model")
    rows = torch.randint(model.config.vocab_size, (4096, 1024 if is_full else 32))
    settings = transformers.TrainingArguments(
        args.folder / "out",
        max_steps=10**9,
        per_device_train_batch_size=8 if is_full else 1,
        use_cpu=args.device == "cpu",
        bf16=args.device == "cuda",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    data = torch.utils.data.StackDataset(input_ids=rows, labels=rows)
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Steps()])
    attach(trainer, args.folder.name)
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("device")
    parser.add_argument("size")
    parser.add_argument("--ddp", action="store_true")
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--profile", action="store_true", help="add a loader and torch.compile")
    parser.add_argument("--checkpoints", action="store_true", help="torch.save, and no resume")
    args = parser.parse_args()
    (train_with_transformers if args.transformers else train_by_hand)(args, Log(args.folder))


if __name__ == "__main__":
    main()
