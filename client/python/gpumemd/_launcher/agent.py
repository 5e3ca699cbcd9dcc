"""torchrun's agent, with a supervisor beside it. All that depends on its internals is here."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from typing import Any
from unittest import mock

from torch.distributed import PrefixStore  # type: ignore[attr-defined, unused-ignore]
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.subprocess_handler import handlers
from torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler import (
    SubprocessHandler,
)
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousStoreInfo,
    dynamic_rendezvous,
)
from torch.distributed.launcher import api as launcher

from gpumemd._launcher.supervisor import Supervisor

# When one rank has died, the others get this long after SIGTERM, where torchrun waits 30 s.
_SECONDS_FOR_SURVIVORS = 2.0
# These come from a keyboard, where nobody wants to wait for a file.
_INTERRUPTS = signal.SIGINT, signal.SIGQUIT
_EXCEPTION = re.compile(r"\w*(Error|Exception)(: |$)")


def run(args: argparse.Namespace, supervisor: Supervisor) -> None:
    """Runs torchrun, which has no way to be given an agent or the processes of its ranks."""
    node_rank = _replace_static_rendezvous(args)

    class Agent(_Agent):
        _supervisor, _node_rank = supervisor, node_rank

    class Handler(_Handler):
        _supervisor = supervisor

    with (
        mock.patch.object(launcher, "LocalElasticAgent", Agent),
        mock.patch.object(handlers, "SubprocessHandler", Handler),
        mock.patch.object(torchrun, "run_script_path", _run_path_in_own_group),
        contextlib.ExitStack() as patches,
    ):
        if torchrun.parse_min_max_nnodes(args.nnodes)[1] == 1:
            # The rendezvous sleeps for up to 0.3 s to spread its nodes out, and there is only one.
            patches.enter_context(mock.patch.object(dynamic_rendezvous, "_delay", _short_delay))
        torchrun.run(args)  # type: ignore[no-untyped-call, unused-ignore]


def _short_delay(seconds: object) -> None:
    time.sleep(0.005)


def _replace_static_rendezvous(args: argparse.Namespace) -> int | None:
    """Switches to c10d, at the same address. Returns the node's rank, if the user has fixed it.

    Under the static rendezvous, nodes do not restart together, and new ranks read the addresses
    of dead ones.
    """
    if args.standalone or args.rdzv_backend != "static":
        return None
    _, most = torchrun.parse_min_max_nnodes(args.nnodes)
    if not 0 <= args.node_rank < most:
        raise ValueError(f"--node-rank is {args.node_rank}, but --nnodes is {args.nnodes}")
    address = args.rdzv_endpoint.rpartition(":")[0].strip("[]") or args.master_addr
    if args.node_rank == 0:
        args.local_addr = args.local_addr or address
    args.rdzv_backend = "c10d"
    if most == 1:
        args.rdzv_endpoint = "127.0.0.1:0"
        return None
    if not args.rdzv_endpoint:
        host = f"[{address}]" if ":" in address else address
        args.rdzv_endpoint = f"{host}:{args.master_port or 29500}"
    node_rank, args.node_rank = int(args.node_rank), 0
    args.nnodes = str(most)  # As the static rendezvous takes it.
    # It waits as long for a late first node as the static one, where c10d would wait a minute.
    settings = [f"is_host={node_rank == 0:d}", "read_timeout=600", args.rdzv_conf]
    args.rdzv_conf = ",".join(filter(None, settings))
    return node_rank


_run_script_path = torchrun.run_script_path


def _run_path_in_own_group(*arguments: str) -> None:
    """The entry of a rank under --run-path. Like any other, it leads a process group."""
    os.setsid()
    _run_script_path(*arguments)


class _Handler(SubprocessHandler):
    _supervisor: Supervisor

    def _popen(self, args: Any, env: dict[str, str]) -> "subprocess.Popen[bytes]":
        process, why_cold = self._supervisor.processes.start_rank(
            self.local_rank_id, args, env, self._stdout, self._stderr
        )
        attempt = self._supervisor.attempt
        attempt.why_cold = attempt.why_cold or why_cold
        return process

    def close(self, death_sig: signal.Signals | None = None) -> None:
        super().close(death_sig)
        if not self._supervisor.is_ending:
            timer = threading.Timer(_SECONDS_FOR_SURVIVORS, self.proc.kill)
            timer.daemon = True
            timer.start()


class _Agent(LocalElasticAgent):
    _supervisor: Supervisor
    _node_rank: int | None

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        spec = worker_group.spec
        meet, rank = spec.rdzv_handler.next_rendezvous, self._node_rank

        def meet_as_numbered() -> RendezvousInfo:
            met = meet()
            if rank is None:
                return met
            store = PrefixStore("node-ranks", met.store)
            if store.add(str(rank), 1) > 1:
                raise ValueError(f"two nodes have --node-rank {rank}; give each its own")
            master = RendezvousStoreInfo.build(rank, store, local_addr=spec.local_addr)
            return RendezvousInfo(met.store, rank, met.world_size, master)

        with mock.patch.object(spec.rdzv_handler, "next_rendezvous", meet_as_numbered):
            super()._rendezvous(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        supervisor = self._supervisor
        ranks = (worker.global_rank for worker in worker_group.workers)
        supervisor.begin_attempt(ranks, worker_group.group_world_size or 1)
        # torchrun tells a rank only of the restarts that its own node has caused. One that is told
        # of none may take the attempt for a new launch, and apply `fresh` again.
        as_if_own = worker_group.spec.max_restarts - supervisor.restarts
        with mock.patch.object(self, "_remaining_restarts", as_if_own):
            processes: dict[int, Any] = super()._start_workers(worker_group)
        if not isinstance(worker_group.spec.entrypoint, str):
            supervisor.attempt.why_cold = supervisor.processes.why_cold
            for process in processes.values():
                supervisor.processes.add_rank(process)
        return processes

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        supervisor, now = self._supervisor, time.monotonic()
        result: RunResult = super()._monitor_workers(worker_group)
        if result.state == WorkerState.HEALTHY:
            supervisor.watch()
        elif result.state != WorkerState.SUCCEEDED:
            supervisor.attempt.ended = supervisor.attempt.ended or now
            supervisor.end_attempt(self._cause_of(result))
            if not supervisor.may_restart(self._remaining_restarts):
                self._remaining_restarts = 0
        return result

    def _cause_of(self, result: RunResult) -> str:
        """torchrun lists first the ranks that it found dead, and then those that it has ended."""
        for rank, failure in result.failures.items():
            if failure.exitcode < 0:
                return f"rank {rank} was killed by {failure.signal_name()}"
            cause = f"rank {rank} exited with status {failure.exitcode}"
            # With --redirects, the error would otherwise show in no line of the console.
            assert self._pcontext is not None
            error = _last_error_in(self._pcontext.stderrs[failure.local_rank])
            return f"{cause} ({error})" if error else cause
        return "a rank could not be ended"

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        if worker_group.state == WorkerState.HEALTHY:
            self._supervisor.attempt.ended = self._supervisor.attempt.ended or time.monotonic()
        super()._restart_workers(worker_group)

    def _stop_workers(self, worker_group: WorkerGroup, *more: Any, **options: Any) -> None:
        super()._stop_workers(worker_group, *more, **options)
        self._supervisor.end_attempt("another node restarted or joined")

    def _invoke_run(self, *arguments: Any, **options: Any) -> RunResult:
        try:
            result: RunResult = super()._invoke_run(*arguments, **options)
        except SignalException as stop:
            self._supervisor.is_ending = True
            if stop.sigval not in _INTERRUPTS:
                self._save_and_stop(stop.sigval)
            raise
        except Exception:
            self._save_and_stop(signal.SIGTERM)
            raise
        if result.is_failed():
            self._save_and_stop(signal.SIGTERM)
        return result

    def _save_and_stop(self, number: signal.Signals) -> None:
        """Saves the job, and signals the ranks. A script's own handler gets torchrun's time."""
        _ignore_further_signals()
        supervisor = self._supervisor
        supervisor.is_ending = True
        supervisor.processes.end_spares()
        ranks = [] if self._pcontext is None else list(self._pcontext.pids().values())
        supervisor.ask_ranks_to_save(lambda: all(map(_is_running, ranks)))
        timeout = getattr(self, "_shutdown_timeout", None)
        stopper = threading.Thread(
            target=self._shutdown, args=[number] + [timeout] * (timeout is not None), daemon=True
        )
        stopper.start()
        stopper.join(0.5)
        supervisor.release_ranks()
        stopper.join(_SECONDS_FOR_SURVIVORS)
        if stopper.is_alive():  # The grace may end before they do.
            supervisor.save_from_daemon()
            stopper.join()
        supervisor.end_attempt("the launch ended")
        supervisor.save_from_daemon()


def _ignore_further_signals() -> None:
    """A scheduler may send its signal again. Ctrl-C still ends the wait for a file."""
    for name in os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGHUP").split(","):
        number = getattr(signal, name.strip(), None)
        if number is not None and number not in _INTERRUPTS:
            signal.signal(number, lambda *_: None)


def _is_running(process: int) -> bool:
    """Of a child, which it leaves for torchrun to reap."""
    try:
        return os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def _last_error_in(log: str) -> str:
    """The last line near the end of a rank's log that names an exception."""
    if not log or not os.path.isfile(log):
        return ""
    with open(log, "rb") as file:
        file.seek(max(os.path.getsize(log) - 16384, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return next((each.strip() for each in reversed(lines) if _EXCEPTION.search(each)), "")[:300]
