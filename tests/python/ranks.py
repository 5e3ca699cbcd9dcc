"""Ranks for tests: threads where one process will do, and processes that run many cases."""

import contextlib
import os
import socket
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

from processes import Process

import gpumemd


def in_threads(size, body, timeout=60):
    """The results of body(comm) on each rank of a new group."""

    def rank_main(rank, directory):
        options = {"rank": rank, "size": size, "rendezvous": directory, "timeout": timeout}
        with gpumemd.create_communicator(**options) as comm:
            return body(comm)

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(rank_main, rank, directory) for rank in range(size)]
        errors = [error for future in futures if (error := future.exception())]
    # One rank's failure breaks the group for the rest; show the cause.
    for error in sorted(errors, key=lambda error: isinstance(error, gpumemd.Error)):
        raise error
    return [future.result() for future in futures]


@contextlib.contextmanager
def reserved_port():
    """A port that nothing else can take, but on which a group may listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def share_one_gpu(rank):
    """Has NCCL take each rank for a node of its own, unless it can share a GPU as it is."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    if not os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE"):
        os.environ["NCCL_HOSTID"] = f"rank{rank}"


def _serve(pipe, rank):
    share_one_gpu(rank)
    state = {"rank": rank}
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(state, *arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Crew:
    """Processes that each keep a dict, and run function(that dict, *arguments) on request."""

    def __init__(self, size):
        self.processes = [Process(_serve, rank) for rank in range(size)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.__exit__()

    def run(self, function, *arguments, ranks=None):
        chosen = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        for process in chosen:
            process.send((function, arguments))
        answers = [process.receive() for process in chosen]
        failures = [failure for failure, _ in answers if failure]
        assert not failures, "\n".join(failures)
        return [result for _, result in answers]
