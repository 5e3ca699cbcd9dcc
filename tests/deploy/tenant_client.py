"""A client in a tenant's pod that goes on computing, whatever happens to the daemon."""

import concurrent.futures
import contextlib
import itertools

from helm_chart import example_pod
from node_harness import MIB, Actor, eventually


@contextlib.contextmanager
def tenant_actor(machine, tenant="research"):
    """An actor in the example Job's pod."""
    pod = example_pod()
    pod["spec"]["containers"][0] |= {"command": ["node_actor"], "args": []}
    pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = f"gpumemd-{tenant}"
    actor = Actor(machine.prepare(pod).command_line(), None)
    try:
        yield actor
    finally:
        actor.kill()
        actor.process.stdin.close()
        actor.process.stdout.close()


class BusyClient(contextlib.ExitStack):
    """Checks and rewrites a tensor, takes and frees segments, and now and then adds a tensor."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine
        self._device = "cuda:0" if machine.gpus else "host"
        self._rounds = 0
        self._stopping = False
        self._written = {}

    def __enter__(self):
        self._writer = self.enter_context(tenant_actor(self._machine))
        self._writer(f"open job {self._device} durable")
        self._writer.write("w", 0)
        threads = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        self._work = threads.submit(self._compute)
        self.callback(self._stop)
        self.await_progress()
        return self

    def _compute(self):
        for round_ in itertools.count():
            assert self._writer("read w") == str(round_ % 256)
            if self._stopping:
                return
            self._writer(f"fill w {(round_ + 1) % 256}")
            self._writer(f"allocate {20 * MIB}")
            self._writer("trim")
            # Ever more rarely, or a fast machine would fill the fake GPU with them.
            if round_.bit_count() <= (2 if round_ < 128 else 1):
                self._writer.write(f"t{round_}", round_ % 255 + 1)
                self._written[f"t{round_}"] = round_ % 255 + 1
            self._rounds += 1

    def _stop(self):
        self._stopping = True
        self._work.result()

    def await_progress(self):
        rounds = self._rounds
        eventually(lambda: self._work.done() or self._rounds > rounds + 2)
        assert not self._work.done(), self._work.result()

    def check_from_a_new_process(self):
        """Stops computing. A new reader gets its descriptors from the daemon."""
        self.await_progress()
        self._stop()
        expected = self._written | {"w": self._rounds % 256}
        with tenant_actor(self._machine) as reader:
            reader(f"open job {self._device} read_only")
            assert {name: int(reader(f"read {name}")) for name in expected} == expected
