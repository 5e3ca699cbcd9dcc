"""gpumemd-run: torchrun with a daemon, warm restarts, a check for hangs and a last snapshot.

Also `python -m gpumemd.run`. docs/launcher.md describes it.
"""

import argparse
import contextlib
import importlib.util
import io
import math
import os
import signal
import sys
from collections.abc import Sequence
from unittest import mock

from gpumemd._launcher import daemon
from gpumemd._launcher.processes import Processes
from gpumemd._launcher.supervisor import Limits, Supervisor, say, start_daemon
from gpumemd.errors import Error

__all__ = ["main"]

# Where these differ from torchrun's. Its PET_ variables still override them.
_DEFAULTS = {"max_restarts": 1000, "monitor_interval": 0.02}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    if importlib.util.find_spec("torch") is None:
        say("it needs PyTorch; install that with `pip install torch`")
        return 1
    args = _parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # --tee writes the ranks' lines there.
        sys.stdout.reconfigure(line_buffering=True)
    # Each attempt gets a new store, since the old one has the dead ranks' addresses.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    # A rank whose collective fails then ends without aborting NCCL, which would spoil its step.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    try:
        if not daemon.answers():
            start_daemon()
    except Error as error:
        say(f"no daemon serves this user, and none could be started: {error}")
        return 1
    why_no_hook = _why_no_hook(args)
    why_cold = why_no_hook or ("--no-spares was given" if args.no_spares else "")
    processes = Processes(why_cold, is_python=not why_no_hook)
    limits = Limits(args.max_deaths, args.hang_timeout, args.start_timeout, args.monitor_interval)
    supervisor = Supervisor(limits, processes)
    try:
        status = _launch(args, supervisor)
        supervisor.end_attempt("the launch ended")
    finally:
        processes.close()
    supervisor.report_end(has_failed=status != 0)
    return status


def _launch(args: argparse.Namespace, supervisor: Supervisor) -> int:
    from torch.distributed import DistError  # type: ignore[attr-defined, unused-ignore]  # noqa: PLC0415
    from torch.distributed.elastic.multiprocessing import api, errors  # noqa: PLC0415
    from torch.distributed.elastic.rendezvous import RendezvousError  # noqa: PLC0415

    from gpumemd._launcher import agent  # noqa: PLC0415

    try:
        errors.record(agent.run)(args, supervisor)
    except errors.ChildFailedError as error:
        print(error, file=sys.stderr)
    except api.SignalException as stop:
        return 128 + stop.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (RendezvousError, DistError) as error:
        say(f"stopping: another node has ended or cannot be reached ({error!r})")
    except (OSError, ValueError) as error:
        say(str(error))
    else:
        return 0
    return 1


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    from torch.distributed.run import get_args_parser  # noqa: PLC0415

    parser = get_args_parser()
    parser.prog = "gpumemd-run"
    parser.description = (
        "Runs a training script as torchrun does, and restarts it from spare processes when it "
        f"dies, by default up to {_DEFAULTS['max_restarts']} times."
    )
    parser.set_defaults(
        **{
            name: value
            for name, value in _DEFAULTS.items()
            if f"PET_{name.upper()}" not in os.environ
        }
    )
    own = parser.add_argument_group("options that torchrun does not have")
    own.add_argument(
        "--hang-timeout",
        "--hang_timeout",
        type=_seconds,
        metavar="SECONDS",
        help="Print every rank's stack and restart the job if it makes no commit for this long. "
        "Off by default.",
    )
    own.add_argument(
        "--start-timeout",
        "--start_timeout",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="Added to --hang-timeout while no run is open, as before gpumemd.resume has returned "
        "(default: 600).",
    )
    own.add_argument(
        "--max-deaths",
        "--max_deaths",
        type=int,
        default=3,
        metavar="N",
        help="Stop when this many attempts have died at one step (default: 3).",
    )
    own.add_argument(
        "--no-spares",
        "--no_spares",
        action="store_true",
        help="Start every attempt cold, which saves the spares' host memory.",
    )
    args = _parse_up_to_script(parser, list(sys.argv[1:] if arguments is None else arguments))
    if args.max_deaths < 1:
        parser.error(f"--max-deaths is {args.max_deaths}; it must be 1 or more")
    if args.max_restarts < 0:
        parser.error(f"--max-restarts is {args.max_restarts}; it must be 0 or more")
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and hasattr(args, "signals_to_handle"):
        # Under nohup. torchrun would handle the signal all the same, and end at the logout.
        names = args.signals_to_handle.split(",")
        args.signals_to_handle = ",".join(name for name in names if name.strip() != "SIGHUP")
    is_file = not (args.module or args.no_python)
    if is_file and not os.path.exists(args.training_script):
        parser.error(f"there is no script {args.training_script!r}; for a module, add -m")
    return args


def _parse_up_to_script(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """argparse would refuse a script's flag that abbreviates two of ours, as `--max` does."""
    with mock.patch.object(parser, "error", side_effect=ValueError):
        for end in range(1, len(words) + 1):
            with contextlib.suppress(ValueError):
                args = parser.parse_args(words[:end])
                args.training_script_args = words[end:]
                return args
    return parser.parse_args(words)  # Reports the mistake.


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _why_no_hook(args: argparse.Namespace) -> str:
    """Why the launcher cannot get into a rank before its script, or ""."""
    if args.run_path:
        return "--run-path leaves the start to multiprocessing"
    if args.no_python:
        return "--no-python runs a program that cannot be preloaded"
    if os.environ.get("PYTHON_EXEC", sys.executable) != sys.executable:
        return "PYTHON_EXEC names another program"
    return ""


if __name__ == "__main__":
    sys.exit(main())
